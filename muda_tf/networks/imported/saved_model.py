"""A SavedModel classifier, restricted to operations that only compute.

`tf.saved_model.load` would run the file's initialisers, and a graph may read or write files or call
Python. So only the signature and the variables' restore operation are imported, after validation.
"""

import weakref
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from muda_tf.errors import UserError
from muda_tf.networks.imported.base import ImportedGraph, select_output_name
from muda_tf.storage.files import compute_digest, write_atomically

GRAPH_FILE_NAME = "saved_model.pb"
# These are stateful or take a string, but access nothing outside the session.
_SAFE_OPERATIONS = frozenset(
    {
        *("VarHandleOp", "ReadVariableOp", "AssignVariableOp", "ResourceGather"),
        *("VariableV2", "Assign", "RestoreV2"),
        *("PartitionedCall", "StatefulPartitionedCall", "If", "While", "Case", "Enter"),
        *("Assert", "CheckNumerics", "Einsum", "RandomUniform", "RandomStandardNormal"),
    }
)
_STRING_TYPE = tf.string.as_datatype_enum


class ImportedSavedModel(ImportedGraph):
    """Runs the default signature, or else the only one, in a session of its own.

    Args:
        directory: It may be deleted afterwards.

    Raises:
        UserError: If an operation could access files or Python, or the signature is not that of
            an image classifier.
    """

    suffix = ".zip"

    def __init__(self, directory: Path) -> None:
        self._files = {
            path.relative_to(directory): path.read_bytes()
            for path in [directory / GRAPH_FILE_NAME, *directory.glob("variables/variables.*")]
        }
        meta_graph = SavedModel.FromString(self._files[Path(GRAPH_FILE_NAME)]).meta_graphs[0]
        signature = _select_signature(meta_graph, directory)
        (input_tensor,) = signature.inputs.values()
        dtype = np.dtype(tf.as_dtype(input_tensor.dtype).as_numpy_dtype)
        super().__init__(_get_shape(input_tensor) or [None], dtype)
        floating = {n: t for n, t in signature.outputs.items() if tf.as_dtype(t.dtype).is_floating}
        output = floating[select_output_name({n: _get_shape(t) for n, t in floating.items()})]
        self._input_name, self._output_name = input_tensor.name, output.name

        saver, checkpoint = meta_graph.saver_def, str(directory.resolve() / "variables/variables")
        restore_names = [saver.restore_op_name, saver.filename_tensor_name]
        has_variables = bool(saver.restore_op_name) and len(self._files) > 1
        root_names = [input_tensor.name, output.name, *(restore_names if has_variables else [])]
        graph_def = _extract_subgraph(meta_graph.graph_def, root_names, directory)
        _bind_checkpoint_path(graph_def, checkpoint)
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(graph_def, name="")
        self._session = tf.compat.v1.Session(graph=graph)
        weakref.finalize(self, self._session.close)
        if has_variables:
            self._session.run(saver.restore_op_name, {saver.filename_tensor_name: checkpoint})
        tensors = _iterate_tensors(graph_def, checkpoint if has_variables else None)
        self._tensor_digests = set(map(compute_digest, tensors))

    @property
    def digest(self) -> str:
        """Two exports of one model differ in their generated names, so only values are hashed."""
        return compute_digest(np.array(sorted(self._tensor_digests)))

    def run_graph(self, inputs: np.ndarray) -> np.ndarray:
        return self._session.run(self._output_name, {self._input_name: inputs})

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as file:
            for name, content in self._files.items():
                file.writestr(name.as_posix(), content)


def _select_signature(meta_graph: Any, directory: Path) -> Any:
    names = [name for name in meta_graph.signature_def if not name.startswith("__")]
    names = ["serving_default"] if "serving_default" in names else names
    if len(names) != 1:
        raise UserError(f"Expected {directory} to have a 'serving_default' signature: {names}.")
    signature = meta_graph.signature_def[names[0]]
    if len(signature.inputs) != 1:
        raise UserError(
            f"Expected {directory} to have one image input. Received: {sorted(signature.inputs)}."
        )
    return signature


def _get_shape(tensor_info: Any) -> list[int | None] | None:
    shape = tf.TensorShape(tensor_info.tensor_shape)
    return None if shape.rank is None else shape.as_list()


def _extract_subgraph(graph_def: Any, root_names: Iterable[str], directory: Path) -> Any:
    """Return the nodes and functions that `root_names` depend on, each one validated."""
    nodes = {node.name: node for node in graph_def.node}
    functions = {function.signature.name: function for function in graph_def.library.function}
    subgraph, registry = tf.compat.v1.GraphDef(versions=graph_def.versions), tf.Graph()

    def add_dependencies(node: Any) -> None:
        node.device = ""
        node.attr.pop("_class", None)  # A colocation constraint may name a node that is pruned.
        if not (node.op in functions or _is_safe_operation(registry, node.op)):
            raise _create_unsafe_error(directory, node.op)
        for name in _iterate_function_names(node.op, node.attr):
            if _find_operation(registry, name):  # A function attribute may name an operation.
                if not _is_safe_operation(registry, name):
                    raise _create_unsafe_error(directory, name)
            elif name not in added_functions:
                added_functions.add(name)
                for inner_node in functions[name].node_def:
                    add_dependencies(inner_node)
                subgraph.library.function.append(functions[name])

    added_functions: set[str] = set()
    pending = list(root_names)
    while pending:
        if (node := nodes.pop(pending.pop().removeprefix("^").partition(":")[0], None)) is not None:
            add_dependencies(node)
            subgraph.node.append(node)
            pending.extend(node.input)
    return subgraph


def _iterate_function_names(name: str, attributes: Any) -> Iterator[str]:
    yield name
    for value in attributes.values():
        for function in [*value.list.func, *([value.func] if value.HasField("func") else [])]:
            yield from _iterate_function_names(function.name, function.attr)


def _find_operation(registry: tf.Graph, name: str) -> Any:
    try:
        return registry.op_def_for_type(name)
    except RuntimeError, tf.errors.NotFoundError:
        return None


def _is_safe_operation(registry: tf.Graph, name: str) -> bool:
    """A side effect needs state, and a path or a Python callback needs a free-form string."""
    definition = _find_operation(registry, name)
    if definition is None or name in _SAFE_OPERATIONS:
        return definition is not None
    return not (
        definition.is_stateful
        or any(argument.type == _STRING_TYPE for argument in definition.input_arg)
        or any("string" in a.type and not a.HasField("allowed_values") for a in definition.attr)
    )


def _create_unsafe_error(directory: Path, operation_name: str) -> UserError:
    return UserError(
        f"{directory} uses the operation {operation_name}, which could access files or run code. "
        "Export a signature that only maps pixels to class scores."
    )


def _bind_checkpoint_path(graph_def: Any, checkpoint: str) -> None:
    """Make every RestoreV2 read the model's own checkpoint, whichever path the graph supplies."""
    name = "muda_checkpoint_path"
    constant = tf.compat.v1.NodeDef(name=name, op="Const")
    constant.attr["dtype"].type = _STRING_TYPE
    constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(checkpoint))
    bodies = [(function.node_def, f"{name}:output:0") for function in graph_def.library.function]
    for nodes, tensor_name in [(graph_def.node, name), *bodies]:
        restore_nodes = [node for node in nodes if node.op == "RestoreV2"]
        for node in restore_nodes:
            node.input[0] = tensor_name
        if restore_nodes:
            nodes.append(constant)  # A graph that already has this name fails to import.


def _iterate_tensors(graph_def: Any, checkpoint: str | None) -> Iterator[np.ndarray]:
    """Yield the values of the numeric constants and variables."""
    for nodes in [graph_def.node, *(function.node_def for function in graph_def.library.function)]:
        for node in nodes:
            if node.op == "Const" and node.attr["dtype"].type != _STRING_TYPE:
                yield tf.make_ndarray(node.attr["value"].tensor)
    if checkpoint:
        reader = tf.train.load_checkpoint(checkpoint)
        for name, dtype in reader.get_variable_to_dtype_map().items():
            if dtype.is_floating:
                yield np.asarray(reader.get_tensor(name))
