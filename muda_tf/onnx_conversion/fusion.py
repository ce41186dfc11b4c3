"""Layers that TensorFlow traces as many operations, and that ONNX has as one."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from muda_tf.layers.hooks import hook_layer_call, list_layers
from muda_tf.onnx_conversion.builder import GraphBuilder

_LAYER_NORM_MARKER = "onnx_layer_norm"
_GELU_SCOPE = re.compile(r"(.*/)?Gelu(_\d+)?/")
# By the operations that `tf.nn.gelu` traces, besides constants: ONNX's `approximate` attribute.
_GELU_FORMS = {
    ("Erfc", "Mul", "Mul", "Mul", "Neg"): "none",
    ("AddV2", "AddV2", "Mul", "Mul", "Mul", "Mul", "Pow", "Tanh"): "tanh",
}


@contextlib.contextmanager
def use_onnx_forms(model: keras.Layer) -> Iterator[None]:
    """Inside, `model` traces in fewer operations, as a graph that is valid only once translated."""
    with contextlib.ExitStack() as stack:
        for layer in list_layers(model):
            if _is_standard_layer_norm(layer):
                stack.enter_context(hook_layer_call(layer, functools.partial(_trace_marker, layer)))
            elif type(layer) is keras.layers.Dense and not layer.quantization_mode:
                stack.enter_context(hook_layer_call(layer, functools.partial(_trace_dense, layer)))
        yield


def _trace_marker(layer: keras.Layer, _: Any, inputs: tf.Tensor) -> tf.Tensor:
    """An identity, which `find_fusions` replaces with the layer normalisation."""
    weights = map(keras.ops.convert_to_tensor, [layer.gamma, layer.beta])
    return tf.identity_n([inputs, *weights, layer.epsilon], name=_LAYER_NORM_MARKER)[0]


def _trace_dense(layer: keras.Layer, _: Any, inputs: tf.Tensor, **__: Any) -> tf.Tensor:
    """Keras uses `tensordot` on sequences, whose dynamic reshapes prevent the runtime's fusions."""
    outputs = tf.matmul(inputs, keras.ops.convert_to_tensor(layer.kernel))
    return layer.activation(outputs + layer.bias if layer.use_bias else outputs)


def _is_standard_layer_norm(layer: keras.Layer) -> bool:
    return (
        type(layer) is keras.layers.LayerNormalization
        and layer.axis in (-1, [-1])
        and layer.center
        and layer.scale
        and not layer.rms_scaling
    )


def find_fusions(
    operations: Iterable[tf.Operation],
) -> dict[str, Callable[[GraphBuilder], str]]:
    """Return, by tensor name, a function that adds the one node that computes the tensor."""
    fusions: dict[str, Callable[[GraphBuilder], str]] = {}
    for scope, members in itertools.groupby(operations, _get_gelu_scope):
        group = [op for op in members if op.type not in ("Const", "Cast")]
        if scope and (form := _GELU_FORMS.get(tuple(sorted(op.type for op in group)))):
            fusions[group[-1].outputs[0].name] = functools.partial(_add_gelu, group[0], form)
        for op in group:
            if op.type == "IdentityN" and _LAYER_NORM_MARKER in op.name:
                fusions[op.outputs[0].name] = functools.partial(_add_layer_norm, op)
            elif (features := _match_hard_sigmoid(op)) is not None:
                fusions[op.outputs[0].name] = functools.partial(_add_hard_sigmoid, features)
    return fusions


def _get_gelu_scope(op: tf.Operation) -> str | None:
    return match[0] if (match := _GELU_SCOPE.match(op.name)) else None


def _match_hard_sigmoid(op: tf.Operation) -> tf.Tensor | None:
    """Return x if `op` ends `relu6(x + 3) / 6`, which the runtime fuses into a convolution."""

    def has_operand(op: tf.Operation, op_type: str, constant: float) -> bool:
        return op.type == op_type and np.array_equal(tf.get_static_value(op.inputs[1]), constant)

    if has_operand(op, "RealDiv", 6) and (clip := op.inputs[0].op).type == "Relu6":
        addition = clip.inputs[0].op
        return addition.inputs[0] if has_operand(addition, "AddV2", 3) else None
    return None


def _add_hard_sigmoid(features: tf.Tensor, graph: GraphBuilder) -> str:
    return graph.add("HardSigmoid", features, alpha=1 / 6, beta=0.5)


def _add_gelu(first: tf.Operation, approximate: str, graph: GraphBuilder) -> str:
    """Both forms begin with `0.5 * features`."""
    return graph.add("Gelu", first.inputs[1], approximate=approximate)


def _add_layer_norm(marker: tf.Operation, graph: GraphBuilder) -> str:
    *operands, epsilon = marker.inputs
    return graph.add("LayerNormalization", *operands, epsilon=float(tf.get_static_value(epsilon)))
