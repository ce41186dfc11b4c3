"""Assigning weights to a copy of a model."""

from collections.abc import Sequence

import keras
import numpy as np

from muda_tf.layers.hooks import list_layers


def assign_weights(model: keras.Layer, weights: Sequence[np.ndarray]) -> None:
    """`set_weights`, which also refreshes the snapshot that a `Normalization` computes from."""
    model.set_weights(weights)
    for layer in list_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
