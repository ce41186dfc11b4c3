"""The ONNX translation of each supported TensorFlow operation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from muda_tf.onnx_conversion.builder import GraphBuilder, UnsupportedOperationError, Value

# Returns a value for each of the operation's outputs.
type Translator = Callable[[GraphBuilder, tf.Operation], Value | list[str]]

TRANSLATORS: dict[str, Translator] = {}

_SAME_NAME = "Abs Erf Exp Log Neg Relu Sigmoid Softmax Sqrt Tanh Sub Mul Pow Equal Greater Less"
_ONE_TO_ONE = {name: name for name in _SAME_NAME.split()} | {
    "AddV2": "Add",
    "BiasAdd": "Add",
    "RealDiv": "Div",
    "Maximum": "Max",
    "Minimum": "Min",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalOr": "Or",
    "LogicalNot": "Not",
    "SelectV2": "Where",
    "Range": "Range",
}
# `tf.vectorized_map` shifts axes with these operations, which `tf.get_static_value` does not fold.
_AXIS_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Cast": np.asarray,
    "ConcatV2": lambda *inputs: np.concatenate(inputs[:-1], inputs[-1]),
    "GreaterEqual": np.greater_equal,
}
_MAX_INDEX = np.iinfo(np.int64).max


def _register(*op_types: str) -> Callable[[Translator], Translator]:
    def add_translator(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(op_types, translator))
        return translator

    return add_translator


def _require(is_supported: object) -> None:
    if not is_supported:
        raise UnsupportedOperationError


def _get_static_value(tensor: tf.Tensor) -> Any:
    if tensor.op.type in _AXIS_ARITHMETIC:
        value = _AXIS_ARITHMETIC[tensor.op.type](*map(_get_static_value, tensor.op.inputs))
        return np.asarray(value, tensor.dtype.as_numpy_dtype).tolist()
    value = tf.get_static_value(tensor)
    _require(value is not None)
    return np.asarray(value).tolist()


def _to_indices(values: Any) -> np.ndarray:
    return np.array(values, np.int64).reshape(-1)


def _create_scalar(value: float, op: tf.Operation) -> np.ndarray:
    return np.array(value, op.outputs[0].dtype.as_numpy_dtype)


@_register(*_ONE_TO_ONE)
def _translate_one_to_one(graph: GraphBuilder, op: tf.Operation) -> Value:
    _require(op.type != "BiasAdd" or op.get_attr("data_format") == b"NHWC")
    return graph.add(_ONE_TO_ONE[op.type], *op.inputs)


@_register("Identity", "ReadVariableOp", "StopGradient", "EnsureShape")
def _translate_identity(graph: GraphBuilder, op: tf.Operation) -> Value:
    return op.inputs[0]


@_register("Const")
def _translate_constant(graph: GraphBuilder, op: tf.Operation) -> Value:
    return tf.make_ndarray(op.get_attr("value"))


@_register("Cast")
def _translate_cast(graph: GraphBuilder, op: tf.Operation) -> Value:
    return graph.cast(op.inputs[0], op.outputs[0].dtype)


@_register("Square", "SquaredDifference")
def _translate_square(graph: GraphBuilder, op: tf.Operation) -> Value:
    base = op.inputs[0] if op.type == "Square" else graph.add("Sub", *op.inputs)
    return graph.add("Mul", base, base)


@_register("NotEqual")
def _translate_not_equal(graph: GraphBuilder, op: tf.Operation) -> Value:
    return graph.add("Not", graph.add("Equal", *op.inputs))


@_register("Rsqrt")
def _translate_rsqrt(graph: GraphBuilder, op: tf.Operation) -> Value:
    return graph.add("Reciprocal", graph.add("Sqrt", op.inputs[0]))


@_register("Erfc")
def _translate_erfc(graph: GraphBuilder, op: tf.Operation) -> Value:
    return graph.add("Sub", _create_scalar(1, op), graph.add("Erf", op.inputs[0]))


@_register("Relu6")
def _translate_relu6(graph: GraphBuilder, op: tf.Operation) -> Value:
    return graph.add("Clip", op.inputs[0], _create_scalar(0, op), _create_scalar(6, op))


@_register("FloorMod", "FloorDiv")
def _translate_integer_division(graph: GraphBuilder, op: tf.Operation) -> Value:
    """ONNX's Div truncates, so the remainder is subtracted first."""
    _require(op.outputs[0].dtype.is_integer)
    remainder = graph.add("Mod", *op.inputs)
    if op.type == "FloorMod":
        return remainder
    return graph.add("Div", graph.add("Sub", op.inputs[0], remainder), op.inputs[1])


@_register("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")
def _translate_reduction(graph: GraphBuilder, op: tf.Operation) -> Value:
    axes, keepdims = _to_indices(_get_static_value(op.inputs[1])), int(op.get_attr("keep_dims"))
    if not len(axes):
        return op.inputs[0]
    if op.type == "Mean" and op.inputs[0].shape.rank == 4 and axes.tolist() == [1, 2]:
        # Unlike ReduceMean, this keeps the runtime's blocked memory layout between convolutions.
        maps = graph.add("Transpose", op.inputs[0], perm=[0, 3, 1, 2])
        pooled = graph.add("Transpose", graph.add("GlobalAveragePool", maps), perm=[0, 2, 3, 1])
        return pooled if keepdims else graph.add("Squeeze", pooled, axes)
    kind = {"Any": "Max", "All": "Min"}.get(op.type, op.type)
    return graph.add(f"Reduce{kind}", op.inputs[0], axes, keepdims=keepdims)


@_register("ArgMax")
def _translate_argmax(graph: GraphBuilder, op: tf.Operation) -> Value:
    indices = graph.add("ArgMax", op.inputs[0], axis=_get_static_value(op.inputs[1]), keepdims=0)
    return graph.cast(indices, op.outputs[0].dtype)


@_register("TopKV2")
def _translate_top_k(graph: GraphBuilder, op: tf.Operation) -> list[str]:
    count = _to_indices(_get_static_value(op.inputs[1]))
    values, indices = graph.add_multiple("TopK", 2, op.inputs[0], count)
    return [values, graph.cast(indices, op.outputs[1].dtype)]


@_register("Cumsum")
def _translate_cumsum(graph: GraphBuilder, op: tf.Operation) -> Value:
    attributes = {name: int(op.get_attr(name)) for name in ("exclusive", "reverse")}
    return graph.add("CumSum", *op.inputs, **attributes)


@_register("MatMul", "BatchMatMulV2", "BatchMatMulV3")
def _translate_matmul(graph: GraphBuilder, op: tf.Operation) -> Value:
    def transpose_matrices(tensor: tf.Tensor) -> str:
        *batch_axes, rows, columns = range(tensor.shape.rank)
        return graph.add("Transpose", tensor, perm=[*batch_axes, columns, rows])

    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    pairs = zip(op.inputs, map(op.get_attr, flags), strict=True)
    return graph.add("MatMul", *(transpose_matrices(x) if flag else x for x, flag in pairs))


@_register("Einsum")
def _translate_einsum(graph: GraphBuilder, op: tf.Operation) -> Value:
    return graph.add("Einsum", *op.inputs, equation=op.get_attr("equation"))


@_register("Shape")
def _translate_shape(graph: GraphBuilder, op: tf.Operation) -> Value:
    return graph.cast(graph.add("Shape", op.inputs[0]), op.outputs[0].dtype)


@_register("Reshape")
def _translate_reshape(graph: GraphBuilder, op: tf.Operation) -> Value:
    """A constant shape lets the runtime fuse the neighbouring nodes."""
    shape = op.outputs[0].shape
    if shape.rank and shape.as_list().count(None) <= 1 and 0 not in shape:
        return graph.add("Reshape", op.inputs[0], _to_indices([size or -1 for size in shape]))
    return graph.add("Reshape", op.inputs[0], graph.cast(op.inputs[1], tf.int64), allowzero=1)


@_register("Transpose")
def _translate_transpose(graph: GraphBuilder, op: tf.Operation) -> Value:
    axes = _get_static_value(op.inputs[1])
    return graph.add("Transpose", op.inputs[0], perm=[axis % len(axes) for axis in axes])


@_register("ExpandDims")
def _translate_expand_dims(graph: GraphBuilder, op: tf.Operation) -> Value:
    return graph.add("Unsqueeze", op.inputs[0], _to_indices(_get_static_value(op.inputs[1])))


@_register("Squeeze")
def _translate_squeeze(graph: GraphBuilder, op: tf.Operation) -> Value:
    axes = op.get_attr("squeeze_dims")
    return graph.add("Squeeze", op.inputs[0], *([_to_indices(axes)] if axes else []))


@_register("ConcatV2")
def _translate_concat(graph: GraphBuilder, op: tf.Operation) -> Value:
    *parts, axis = op.inputs
    return graph.add("Concat", *parts, axis=_get_static_value(axis))


@_register("Pack")
def _translate_pack(graph: GraphBuilder, op: tf.Operation) -> Value:
    axis = op.get_attr("axis")
    parts = [graph.add("Unsqueeze", part, _to_indices(axis)) for part in op.inputs]
    return graph.add("Concat", *parts, axis=axis)


@_register("Unpack")
def _translate_unpack(graph: GraphBuilder, op: tf.Operation) -> list[str]:
    indices, axis = np.arange(len(op.outputs)), op.get_attr("axis")
    return [graph.add("Gather", op.inputs[0], np.asarray(index), axis=axis) for index in indices]


@_register("Split")
def _translate_split(graph: GraphBuilder, op: tf.Operation) -> list[str]:
    axis, count = _get_static_value(op.inputs[0]), len(op.outputs)
    return graph.add_multiple("Split", count, op.inputs[1], axis=axis, num_outputs=count)


@_register("Tile", "BroadcastTo")
def _translate_repetition(graph: GraphBuilder, op: tf.Operation) -> Value:
    op_type = "Tile" if op.type == "Tile" else "Expand"
    return graph.add(op_type, op.inputs[0], graph.cast(op.inputs[1], tf.int64))


@_register("Fill")
def _translate_fill(graph: GraphBuilder, op: tf.Operation) -> Value:
    return graph.add("Expand", op.inputs[1], graph.cast(op.inputs[0], tf.int64))


@_register("ZerosLike", "OnesLike")
def _translate_fill_like(graph: GraphBuilder, op: tf.Operation) -> Value:
    value = _create_scalar(op.type == "OnesLike", op)
    return graph.add("Expand", value, graph.add("Shape", op.inputs[0]))


@_register("Pad", "PadV2")
def _translate_pad(graph: GraphBuilder, op: tf.Operation) -> Value:
    values, paddings, *fill_value = op.inputs
    pads = _to_indices(np.transpose(_get_static_value(paddings)))
    return graph.add("Pad", values, pads, *fill_value)


@_register("GatherV2")
def _translate_gather(graph: GraphBuilder, op: tf.Operation) -> Value:
    values, indices, axis = op.inputs[0], op.inputs[1], _get_static_value(op.inputs[2])
    if not op.get_attr("batch_dims"):
        return graph.add("Gather", values, indices, axis=axis)
    _require(
        op.get_attr("batch_dims") == axis == 1 and values.shape.rank == indices.shape.rank == 2
    )
    return graph.add("GatherElements", values, indices, axis=1)


@_register("StridedSlice")
def _translate_strided_slice(graph: GraphBuilder, op: tf.Operation) -> Value:
    """A Slice, then a Squeeze of the axes with an integer index, then an Unsqueeze of new axes."""
    value, *bounds = op.inputs
    _require(value.shape.rank)
    entries = list(zip(*map(_get_static_value, bounds), strict=True))
    kinds = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    masks = {kind: op.get_attr(f"{kind}_mask") for kind in kinds}
    slices, removed_axes, new_axes = [], list[int](), list[int]()
    axis = 0
    for index, (start, stop, step) in enumerate(entries):
        flags = {kind for kind, mask in masks.items() if mask >> index & 1}
        if "ellipsis" in flags:
            axis += value.shape.rank - (len(entries) - 1 - masks["new_axis"].bit_count())
            continue
        if "new_axis" in flags:
            new_axes.append(axis - len(removed_axes) + len(new_axes))
            continue
        if "shrink_axis" in flags:
            slices.append((start, start + 1 or _MAX_INDEX, axis, 1))
            removed_axes.append(axis)
        else:
            first, last = (0, _MAX_INDEX) if step > 0 else (-1, -_MAX_INDEX)
            start, stop = first if "begin" in flags else start, last if "end" in flags else stop
            slices.append((start, stop, axis, step))
        axis += 1
    if slices:
        value = graph.add("Slice", value, *np.array(slices, np.int64).T)
    for op_type, axes in ("Squeeze", removed_axes), ("Unsqueeze", new_axes):
        value = graph.add(op_type, value, _to_indices(axes)) if axes else value
    return value


@_register("Conv2D", "DepthwiseConv2dNative")
def _translate_convolution(graph: GraphBuilder, op: tf.Operation) -> Value:
    images, kernel = op.inputs
    height, width, input_channels, _ = kernel.shape
    dilations, group_count = op.get_attr("dilations")[1:3], images.shape[3] // input_channels
    if op.type == "DepthwiseConv2dNative":
        kernel = graph.add("Reshape", kernel, _to_indices([height, width, 1, -1]))
        group_count = input_channels
    kernel = graph.add("Transpose", kernel, perm=[3, 2, 0, 1])
    extent = (np.array([height, width]) - 1) * dilations + 1
    return _add_window_node(
        graph, op, "Conv", extent, kernel, dilations=dilations, group=group_count
    )


@_register("MaxPool", "AvgPool")
def _translate_pooling(graph: GraphBuilder, op: tf.Operation) -> Value:
    op_type, size = "MaxPool" if op.type == "MaxPool" else "AveragePool", op.get_attr("ksize")[1:3]
    return _add_window_node(graph, op, op_type, np.array(size), kernel_shape=size)


def _add_window_node(
    graph: GraphBuilder,
    op: tf.Operation,
    op_type: str,
    extent: np.ndarray,
    *weights: Value,
    **attributes: Any,
) -> Value:
    """ONNX is channels-first. The runtime cancels the transposes between consecutive layers."""
    sizes, strides = op.inputs[0].shape[1:3], op.get_attr("strides")[1:3]
    _require(op.get_attr("data_format") == b"NHWC" and op.get_attr("padding") != b"EXPLICIT")
    _require(sizes.is_fully_defined())
    covered = (np.array(op.outputs[0].shape[1:3].as_list()) - 1) * strides + extent
    padding = np.maximum(covered - sizes.as_list(), 0)
    pads = np.concatenate([padding // 2, padding - padding // 2]).tolist()
    images = graph.add("Transpose", op.inputs[0], perm=[0, 3, 1, 2])
    output = graph.add(op_type, images, *weights, strides=strides, pads=pads, **attributes)
    return graph.add("Transpose", output, perm=[0, 2, 3, 1])
