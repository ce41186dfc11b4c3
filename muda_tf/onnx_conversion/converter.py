"""Traces a function, and translates its graph."""

import contextlib
from collections.abc import Callable, Iterable, Mapping

import keras
import onnx
import tensorflow as tf

from muda_tf.onnx_conversion.builder import GraphBuilder, UnsupportedOperationError
from muda_tf.onnx_conversion.fusion import find_fusions, use_onnx_forms
from muda_tf.onnx_conversion.operations import TRANSLATORS

_DTYPES = tf.float32, tf.int32, tf.int64, tf.uint8, tf.bool
# ONNX Runtime takes a model in memory as one protocol buffer, and the cache as one SQLite value.
_MAX_WEIGHT_BYTES = 900 * 10**6


def convert_function(
    function: Callable[[tf.Tensor], Mapping[str, tf.Tensor]],
    spec: tf.TensorSpec,
    models: Iterable[keras.Layer] = (),
) -> onnx.ModelProto:
    """Return `function` as an ONNX model, with the current values of its variables.

    Args:
        function: From one batch to batches by output name.
        spec: The batch's shape and dtype, and the input's name.
        models: Those that `function` calls, whose dense and normalisation layers are fused.

    Raises:
        UnsupportedOperationError: If an output needs an operation that has no translation, or the
            weights exceed 900 MB.
    """
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(use_onnx_forms(model))
        traced = tf.function(function, autograph=False).get_concrete_function(spec)
    if sum(v.shape.num_elements() * v.dtype.size for v in traced.variables) > _MAX_WEIGHT_BYTES:
        raise UnsupportedOperationError(f"the weights exceed {_MAX_WEIGHT_BYTES} bytes")
    graph, operations = GraphBuilder(), traced.graph.get_operations()
    values = {id(variable.handle): variable for variable in traced.variables}
    sources = {inner.name: values.get(id(outer), outer) for outer, inner in traced.graph.captures}
    fusions = find_fusions(operations)
    for op in operations:
        output = op.outputs[0] if op.outputs else None
        if output is None:
            continue
        if output is traced.inputs[0]:
            graph.bind(output, spec.name)
        elif output.name in sources and sources[output.name].dtype in _DTYPES:
            graph.bind(output, sources[output.name].numpy())
        elif output.name in fusions and output.dtype == tf.float32:
            graph.bind(output, fusions[output.name](graph))
        else:
            _translate_operation(graph, op)
    outputs = tf.nest.pack_sequence_as(traced.structured_outputs, traced.outputs)
    return graph.build_model({spec.name: traced.inputs[0]}, outputs)


def _translate_operation(graph: GraphBuilder, op: tf.Operation) -> None:
    try:
        if op.type not in TRANSLATORS or any(tensor.dtype not in _DTYPES for tensor in op.outputs):
            raise UnsupportedOperationError
        result = TRANSLATORS[op.type](graph, op)
    except UnsupportedOperationError:
        for tensor in op.outputs:
            graph.bind_unsupported(tensor)
        return
    values = result if isinstance(result, list) else [result]
    for tensor, value in zip(op.outputs, values, strict=True):
        graph.bind(tensor, value)
