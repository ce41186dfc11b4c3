"""An ONNX graph under construction."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from onnx import helper

_OPSET = helper.make_opsetid("", 20)  # The first with Gelu.

# The name of an ONNX value, a TensorFlow tensor that has been translated, or a constant.
type Value = str | tf.Tensor | np.ndarray


class UnsupportedOperationError(Exception):
    """A function needs an operation, or a form of one, that has no translation."""


class GraphBuilder:
    """Collects nodes in topological order, and keeps those that the outputs depend on."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._names: dict[str, str] = {}
        self._unsupported: dict[str, str] = {}

    def bind(self, tensor: tf.Tensor, value: Value) -> None:
        """Record that `value` is the translation of `tensor`."""
        self._names[tensor.name] = self._get_name(value)

    def bind_unsupported(self, tensor: tf.Tensor) -> None:
        """Record that `tensor` has no translation, which is an error only if an output needs it."""
        self.bind(tensor, tensor.name)
        self._unsupported[tensor.name] = tensor.op.type

    def add(self, op_type: str, *inputs: Value, **attributes: Any) -> str:
        """Add a node with one output, and return the output's name."""
        return self.add_multiple(op_type, 1, *inputs, **attributes)[0]

    def add_multiple(
        self, op_type: str, output_count: int, *inputs: Value, **attributes: Any
    ) -> list[str]:
        """Add a node, and return the names of its outputs."""
        outputs = [f"{op_type}_{len(self._nodes)}_{index}" for index in range(output_count)]
        input_names = list(map(self._get_name, inputs))
        self._nodes.append(helper.make_node(op_type, input_names, outputs, **attributes))
        return outputs

    def cast(self, value: Value, dtype: tf.DType) -> str:
        return self.add("Cast", value, to=_get_element_type(dtype))

    def build_model(
        self, inputs: Mapping[str, tf.Tensor], outputs: Mapping[str, tf.Tensor]
    ) -> onnx.ModelProto:
        """Return the model. Each of `inputs` must have been bound to its name.

        Raises:
            UnsupportedOperationError: If an output depends on a tensor without a translation.
        """
        renames = [
            helper.make_node("Identity", [self._get_name(t)], [n]) for n, t in outputs.items()
        ]
        required, nodes = set(outputs), []
        for node in reversed(self._nodes + renames):
            if not required.isdisjoint(node.output):
                required.update(node.input)
                nodes.append(node)
        if missing := {op_type for name, op_type in self._unsupported.items() if name in required}:
            raise UnsupportedOperationError(f"no translation of {', '.join(sorted(missing))}")
        input_infos, output_infos = (
            [_describe_tensor(name, tensor) for name, tensor in tensors.items()]
            for tensors in (inputs, outputs)
        )
        model = helper.make_model(
            helper.make_graph(nodes[::-1], "muda_tf", input_infos, output_infos),
            opset_imports=[_OPSET],
            ir_version=helper.find_min_ir_version_for([_OPSET]),
        )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name)
            for name, array in self._constants.items()
            if name in required
        )
        return model

    def _get_name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, tf.Tensor):
            return self._names[value.name]
        name = f"constant_{len(self._constants)}"
        self._constants[name] = np.asarray(value)
        return name


def _get_element_type(dtype: tf.DType) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype.as_numpy_dtype))


def _describe_tensor(name: str, tensor: tf.Tensor) -> onnx.ValueInfoProto:
    shape = [tensor.shape[0] or "batch", *tensor.shape[1:]]
    return helper.make_tensor_value_info(name, _get_element_type(tensor.dtype), shape)
