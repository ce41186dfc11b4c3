"""Splitting a user's model into F and C, and merging the adapted weights back."""

import keras
import numpy as np
import pytest
from helpers import assert_same_arrays
from imported_models import (
    BUILDERS,
    PIXELS,
    build_convolutional,
    build_model,
    build_sequential,
    compute_probabilities,
)
from keras import layers
from scipy.special import softmax

from muda_tf.backbones.encoder import Encoder
from muda_tf.data.framing import Framing
from muda_tf.errors import UserError
from muda_tf.mc_dropout import has_dropout
from muda_tf.networks.imported.compilation import compile_graph
from muda_tf.networks.imported.formats import import_model
from muda_tf.networks.imported.graph import CallGraph
from muda_tf.networks.imported.network import (
    build_imported_network,
    can_train_whole_model,
    merge_adapted_weights,
)


def run_network(network, pixels=PIXELS):
    values = pixels.astype("float32")
    for part in filter(None, [network.encoder, network.feature_extractor, network.classifier]):
        values = part(values, training=False)
    return softmax(values, axis=1)


def perturb_weights(network):
    for weight in (
        network.feature_extractor.trainable_weights + network.classifier.trainable_weights
    ):
        weight.assign_add(np.random.default_rng(0).normal(0, 0.05, weight.shape))


@pytest.mark.parametrize(
    ("kind", "frozen"),
    [*((kind, False) for kind in BUILDERS), ("nested", True), ("convolutional_head", True)],
)
def test_drop_in_matches_network_after_training(kind, frozen):
    model = build_model(kind)
    weights, expected = model.get_weights(), compute_probabilities(kind, model)
    network = build_imported_network("abc"[: expected.shape[1]], model, "0-1", frozen)
    assert has_dropout(network.classifier) and network.feature_extractor.trainable_weights
    np.testing.assert_allclose(run_network(network), expected, atol=1e-5)

    perturb_weights(network)
    drop_in = merge_adapted_weights(network)
    actual = compute_probabilities(kind, drop_in)
    np.testing.assert_allclose(actual, run_network(network), atol=1e-5)
    assert not np.allclose(actual, expected, atol=1e-4)
    assert [layer.name for layer in drop_in.layers] == [layer.name for layer in model.layers]
    assert len(drop_in.trainable_weights) == len(model.trainable_weights)
    assert_same_arrays(weights, model.get_weights())


def test_network_merges_lora_weights_into_head():
    model = build_model("logits")
    model.layers[-1].enable_lora(2)
    model.layers[-1].lora_kernel_b.assign(np.arange(6).reshape(2, 3))
    network = build_imported_network("abc", model, "0-1", frozen=True)
    expected = compute_probabilities("logits", model)
    np.testing.assert_allclose(run_network(network), expected, atol=1e-5)
    perturb_weights(network)
    actual = compute_probabilities("logits", merge_adapted_weights(network))
    np.testing.assert_allclose(actual, run_network(network), atol=1e-5)


def test_network_is_float32_while_drop_in_keeps_mixed_precision():
    stack = layers.Conv2D(4, 3, dtype="mixed_float16"), layers.Flatten(), layers.Dense(3)
    network = build_imported_network("abc", build_sequential(*stack), "0-1")
    assert "float16" not in str(network.feature_extractor.get_config())
    assert merge_adapted_weights(network).layers[0].compute_dtype == "float16"


def build_two_heads():
    features = layers.Flatten()(pixels := keras.Input([8, 8, 3]))
    return keras.Model(pixels, layers.Dense(3)(features) + layers.Dense(3)(features))


def test_can_train_whole_model_requires_small_images_and_one_head():
    def build_pooling(size, width=8):
        stack = layers.Conv2D(width, 5), layers.GlobalAveragePooling2D(), layers.Dense(2)
        return build_sequential(*stack, shape=[size, size, 3])

    assert can_train_whole_model(import_model(build_pooling(32)))
    for model in build_pooling(None), build_pooling(64, width=256), build_two_heads():
        assert not can_train_whole_model(import_model(model))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_convolutional(layers.Dense(3, "sigmoid")), "do not sum to 1"),
        (lambda: build_convolutional(layers.Dense(4)), "has 4 classes, and the task has 3"),
        (build_two_heads, "bypasses its last layer"),
    ],
)
def test_build_imported_network_rejects_unsupported_head(build, message):
    with pytest.raises(UserError, match=message):
        build_imported_network("abc", build(), "0-1")


def test_cache_name_differs_for_architecture_and_channel_order():
    def get_cache_name(pooling=layers.GlobalAveragePooling2D, channel_order=None):
        keras.utils.set_random_seed(0)
        model = build_sequential(layers.Conv2D(4, 3), pooling(), layers.Dense(3))
        network = build_imported_network("abc", model, "0-1", True, channel_order)
        return Encoder(network.encoder, network.framing).cache_name

    name = get_cache_name()
    assert name == get_cache_name(channel_order="rgb")
    assert name not in (
        get_cache_name(layers.GlobalMaxPooling2D),
        get_cache_name(channel_order="bgr"),
    )


@pytest.mark.parametrize("activation", ["relu", "softsign"])  # Only the first converts to ONNX.
def test_compile_graph_matches_keras_in_either_runtime(activation):
    keras.utils.set_random_seed(0)
    stack = layers.Conv2D(4, 3, activation=activation), layers.Flatten(), layers.Dense(3)
    model = keras.Sequential([keras.Input([8, 8, 3]), *stack])
    inputs = np.random.default_rng(0).normal(size=(5, 8, 8, 3)).astype("float32")
    compiled = compile_graph(CallGraph.trace(model), inputs.shape[1:], Framing(8))
    np.testing.assert_allclose(compiled(inputs), model(inputs), atol=1e-5)
