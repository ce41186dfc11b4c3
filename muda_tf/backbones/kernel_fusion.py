"""DINOv2's layers in the forms that TensorFlow fuses into fast CPU kernels, for the SavedModel.

The graph optimiser matches these exact expressions, so time any change with benchmarks/runtimes.py.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from muda_tf.backbones.dinov2 import is_converted_dinov2
from muda_tf.layers.hooks import hook_layer_call


@contextlib.contextmanager
def use_fused_kernels(encoder: keras.Model) -> Iterator[None]:
    """Inside, a converted DINOv2 in `encoder` traces faster kernels with the same results."""
    with contextlib.ExitStack() as stack:
        for layer in (
            part for body in filter(is_converted_dinov2, encoder.layers) for part in body.layers
        ):
            if isinstance(layer, keras.layers.Dense):
                dense = functools.partial(_call_fused_dense, layer)
                stack.enter_context(hook_layer_call(layer, dense))
            elif isinstance(layer, keras.layers.LayerNormalization):
                stack.enter_context(
                    hook_layer_call(layer, functools.partial(_call_fused_layer_norm, layer))
                )
        yield


def _call_fused_dense(layer: keras.Layer, _: Any, tokens: tf.Tensor, **__: Any) -> tf.Tensor:
    _, length, width = tokens.shape
    rows = tf.nn.bias_add(tf.reshape(tokens, [-1, width]) @ layer.kernel, layer.bias)
    if layer.activation is keras.activations.gelu:
        rows = (tf.math.erf(rows * 0.5**0.5) + 1) * 0.5 * rows
    return tf.reshape(rows, [-1, length, layer.units])


def _call_fused_layer_norm(layer: keras.Layer, _: Any, tokens: tf.Tensor) -> tf.Tensor:
    """As BatchNorm over an image whose channels are the tokens."""
    _, length, width = tokens.shape
    count = tf.shape(tokens)[0] * length
    normed, _, _ = tf.compat.v1.nn.fused_batch_norm(
        tf.reshape(tokens, [1, count, width, 1]),
        tf.fill([count], 1.0),
        tf.fill([count], 0.0),
        epsilon=layer.epsilon,
        data_format="NCHW",
    )
    return tf.reshape(normed, tf.shape(tokens)) * layer.gamma + layer.beta
