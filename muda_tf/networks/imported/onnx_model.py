"""An ONNX classifier, restricted to the standard operators."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import Message

from muda_tf.errors import UserError
from muda_tf.networks.imported.base import ImportedGraph, select_output_name
from muda_tf.storage.files import compute_digest, write_atomically

# Other domains have operators that load native code or call Python, such as EPContext.
_STANDARD_DOMAINS = "", "ai.onnx", "ai.onnx.ml"


class ImportedOnnxModel(ImportedGraph):
    """Runs in ONNX Runtime from memory, so that the runtime never resolves a path.

    Raises:
        UserError: If an operator is not standard, or the graph is not an image classifier.
    """

    suffix = ".onnx"

    def __init__(self, path: Path) -> None:
        try:
            import onnx
            import onnxruntime
        except ImportError as error:
            raise UserError(
                "An ONNX model requires the onnx extra. In your clone, run: pip install '.[onnx]'"
            ) from error
        # This inlines external data, and rejects any that is outside the file's directory.
        model = onnx.load(path, format="protobuf")
        _validate_operators(model, path)
        self._content = model.SerializeToString()
        self._session = onnxruntime.InferenceSession(
            self._content, providers=["CPUExecutionProvider"]
        )
        if len(inputs := self._session.get_inputs()) != 1:
            names = [tensor.name for tensor in inputs]
            raise UserError(f"Expected {path} to have one image input. Received: {names}.")
        self._input_name = inputs[0].name
        shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        if shape[1:] == [None] * 3:  # Hugging Face exports NCHW with every dimension dynamic.
            shape[1] = 3
        (declaration,) = (value for value in model.graph.input if value.name == self._input_name)
        element_type = declaration.type.tensor_type.elem_type
        super().__init__(shape, onnx.helper.tensor_dtype_to_np_dtype(element_type))
        outputs = self._session.get_outputs()
        self._output_name = select_output_name(
            {o.name: o.shape for o in outputs if o.type.startswith(("tensor(float", "tensor(dou"))}
        )

    @functools.cached_property
    def digest(self) -> str:
        return compute_digest(np.frombuffer(self._content, np.uint8))

    def run_graph(self, inputs: np.ndarray) -> np.ndarray:
        return self._session.run([self._output_name], {self._input_name: inputs})[0]

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(self._content)


def _validate_operators(model: Any, path: Path) -> None:
    """Check every node and tensor, including those of subgraphs and functions."""
    import onnx

    local_functions = {(function.domain, function.name) for function in model.functions}
    for message in _iterate_messages(model):
        if isinstance(message, onnx.NodeProto) and message.domain not in _STANDARD_DOMAINS:
            # ONNX Runtime prefers its own operator to a local function of the same name.
            is_runtime_domain = message.domain.startswith(("com.microsoft", "org.pytorch"))
            if is_runtime_domain or (message.domain, message.op_type) not in local_functions:
                raise UserError(
                    f"{path} uses the non-standard operator {message.domain}.{message.op_type}, "
                    "which could run code. Export the model with standard ONNX operators only."
                )
        if isinstance(message, onnx.TensorProto) and message.data_location == message.EXTERNAL:
            raise UserError(
                f"The tensor {message.name!r} of {path} refers to another file, and is not a "
                "dense weight. Save the model as a single file."
            )


def _iterate_messages(message: Any) -> Iterator[Any]:
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            value = getattr(message, field.name)
            is_single = isinstance(value, Message)
            for child in [value] * message.HasField(field.name) if is_single else value:
                yield from _iterate_messages(child)
