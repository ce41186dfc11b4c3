"""Splitting a model at its first stochastic layer, so that dropout samples share the prefix."""

import itertools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from muda_tf.layers.fused import FusedBatchNorm

type ForwardPass = Callable[[tf.Tensor], tf.Tensor]

# Matched by exact type: a subclass, such as a Dense with DropConnect, may be stochastic.
_DETERMINISTIC_TYPES = (
    keras.layers.Dense,
    keras.layers.BatchNormalization,
    FusedBatchNorm,
    keras.layers.ReLU,
)


def split_deterministic_prefix(model: keras.Model) -> tuple[ForwardPass, ForwardPass]:
    """Return a training-mode forward pass as two functions, of which the first is deterministic."""
    layers = model.layers if type(model) is keras.Sequential else []
    prefix = list(itertools.takewhile(lambda layer: type(layer) in _DETERMINISTIC_TYPES, layers))
    if not prefix:
        return _chain_layers([]), _chain_layers([model])
    return _chain_layers(prefix), _chain_layers(layers[len(prefix) :])


def _chain_layers(layers: Sequence[keras.Layer]) -> ForwardPass:
    def call_layers(values: tf.Tensor) -> tf.Tensor:
        for layer in layers:
            values = layer(values, training=True)
        return values

    return call_layers
