"""An ensemble of small heads, each on one named output of a frozen backbone.

Heads that read different features err on different images; heads that differ only in seed do not.
"""

import keras
import numpy as np
from keras import layers

from muda_tf.estimators.linear_probe import LinearProbe
from muda_tf.layers.builtin import clone_with_builtin_layers
from muda_tf.layers.fused import FusedBatchNorm, TableDropout
from muda_tf.networks.network import Network, build_feature_extractor, create_paper_initializer


def build_parallel_heads(
    feature_dimension: int,
    num_classes: int,
    head_count: int,
    width: int,
    input_dropout: float,
    initializer: str | None,
) -> Network:
    """Return the heads as one F and one C. They share no weight, so each trains independently."""

    def build_dense(units: int, use_bias: bool) -> list[keras.Layer]:
        dense = layers.EinsumDense(
            "nhi,hio->nho",
            (head_count, units),
            bias_axes="ho" if use_bias else None,
            kernel_initializer=initializer or create_paper_initializer(),
        )
        return [layers.Reshape((head_count, -1)), dense]

    hidden = [*build_dense(width, False), layers.Flatten(), FusedBatchNorm(), layers.ReLU()]
    output = [keras.Input([head_count * width]), TableDropout(0.5), *build_dense(num_classes, True)]
    return Network(
        build_feature_extractor([feature_dimension], [TableDropout(input_dropout), *hidden]),
        keras.Sequential(output, name="classifier"),
        head_count=head_count,
    )


def build_ensemble_model(
    heads: keras.Sequential,
    probe: LinearProbe,
    mean: np.ndarray,
    scale: np.ndarray,
    weights: np.ndarray,
    member_dropout_rate: float,
) -> keras.Sequential:
    """Return a new model from backbone features to log-probabilities.

    Args:
        heads: The F and C of `build_parallel_heads`, which are copied.
        probe: A fitted probe, which is the last member.
        mean, scale: They standardise the features.
        weights: The ensemble weight of each head, and then of the probe.
        member_dropout_rate: The probability that a dropout sample omits a head.
    """
    (dimension, num_classes), head_count = probe.kernel_.shape, len(weights) - 1
    aligned = keras.Input([dimension])
    head_logits = keras.Sequential(clone_with_builtin_layers(heads).layers, name="heads")(aligned)
    probe_layer = layers.Dense(num_classes, name="probe")
    probe_logits = probe_layer(layers.Dropout(0.3)(aligned))
    drop_heads = layers.Dropout(member_dropout_rate, noise_shape=(None, head_count, 1))
    probe_member = layers.Reshape((1, num_classes))(layers.Softmax()(probe_logits))
    members = layers.Concatenate(axis=1)([drop_heads(layers.Softmax()(head_logits)), probe_member])
    weighted_sum = layers.EinsumDense("nvk,v->nk", [num_classes], name="ensemble_weights")
    ensemble = keras.Model(aligned, keras.ops.log(weighted_sum(members) + 1e-12), name="classifier")
    standardize = layers.BatchNormalization(center=False, scale=False, epsilon=1e-12)
    alignment = keras.Sequential([keras.Input([dimension]), standardize], name="alignment")
    alignment.set_weights([mean, scale**2])
    probe_layer.set_weights([probe.kernel_, probe.bias_])
    weighted_sum.set_weights([weights])
    return keras.Sequential([alignment, ensemble])
