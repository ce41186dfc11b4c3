"""A fitted model as one ONNX or LiteRT file."""

import functools
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

from muda_tf.data.graph_framing import crop_in_graph
from muda_tf.errors import UserError, get_first_line
from muda_tf.evaluation.result import OPTIONAL_OUTPUT_NAMES, OUTPUT_NAMES
from muda_tf.mc_prediction import use_constant_masks
from muda_tf.networks.fitted_model import FittedModel, Outputs
from muda_tf.onnx_conversion.builder import UnsupportedOperationError
from muda_tf.onnx_conversion.converter import convert_function
from muda_tf.storage import schemas
from muda_tf.storage.files import write_json
from muda_tf.storage.outputs import write_output

SUFFIXES = {"onnx": ".onnx", "litert": ".tflite", "litert_int8": ".int8.tflite"}
_TF2ONNX_OPSET = 18


def export_file(model: FittedModel, format: str, path: Path) -> Path:
    """Write the model to `path`, and its class names and input shape to PATH.json.

    Args:
        model: The model to export.
        format: A key of `SUFFIXES`.
        path: The file, which is returned.

    Raises:
        UserError: If the model cannot be converted, or a file cannot be replaced.
    """
    spec, metadata_path = _get_input_spec(model), path.with_name(f"{path.name}.json")
    metadata = {"class_names": model.class_names, "input_shape": spec.shape[1:].as_list()}
    metadata |= {"framing": schemas.FRAMING.dump(model.framing)} if model.framing else {}
    convert = (
        _convert_to_onnx
        if format == "onnx"
        else functools.partial(_convert_to_litert, quantize=format == "litert_int8")
    )
    with write_output(path, "export") as file, write_output(metadata_path, "export") as json_file:
        try:
            with use_constant_masks(model.head):
                content = convert(model, spec)
        except Exception as error:  # The converters raise many types.
            raise UserError(
                f"This model cannot be converted to {format} ({get_first_line(error)[:200]}). "
                "Its SavedModel is not affected."
            ) from error
        file.write_bytes(content)
        write_json(json_file, metadata)
    return path


def _get_input_spec(model: FittedModel) -> tf.TensorSpec:
    if model.framing is None:
        return tf.TensorSpec([None, *model.input_shape], tf.float32, "inputs")
    return tf.TensorSpec([None, *model.framing.resized_shape], tf.uint8, "images")


def _predict(model: FittedModel, inputs: tf.Tensor) -> Outputs:
    """Without `encode_in_graph`, whose fused kernels the converters do not support."""
    if model.framing:
        inputs = crop_in_graph(model.framing, tf.cast(inputs, tf.float32))
    if model.encoder:
        inputs = model.encoder.optimized_model(inputs, training=False)
    outputs = model.run_head_in_graph(inputs)
    return {name: outputs[name] for name in OUTPUT_NAMES + OPTIONAL_OUTPUT_NAMES if name in outputs}


def _convert_to_onnx(model: FittedModel, spec: tf.TensorSpec) -> bytes:
    predict = functools.partial(_predict, model)
    stages = [model.head, *([model.encoder.optimized_model] if model.encoder else [])]
    try:
        converted = convert_function(predict, spec, stages)
    except UnsupportedOperationError as error:
        if not importlib.util.find_spec("tf2onnx"):
            raise UserError(f"run pip install '.[onnx]' in your clone: {error}") from error
        converted = _convert_with_tf2onnx(predict, spec)
    onnx.helper.set_model_props(converted, {"class_names": json.dumps(model.class_names)})
    return converted.SerializeToString()


def _convert_with_tf2onnx(predict: Callable[[tf.Tensor], Outputs], spec: tf.TensorSpec) -> Any:
    import tf2onnx

    function = tf.function(predict, autograph=False)
    handlers: dict[str, Any] = {"Erfc": (_translate_erfc, [])}
    converted, _ = tf2onnx.convert.from_function(
        function, [spec], opset=_TF2ONNX_OPSET, custom_op_handlers=handlers
    )
    # The converter leaves constants that the function captured as inputs.
    graph, captures = converted.graph, function.get_concrete_function(spec).graph.captures
    constants = {inner.name: value for value, inner in captures}
    for value in [value for value in graph.input if value.name in constants]:
        graph.input.remove(value)
        array = constants[value.name].numpy()
        graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    onnx.checker.check_model(converted)  # The converter only logs an unsupported operation.
    return converted


def _translate_erfc(graph: Any, node: Any, name: str, _: Any) -> Any:
    """TensorFlow's GELU uses erfc, which tf2onnx does not support."""
    one = graph.make_const(f"{name}_one", np.ones((), np.float32))
    erf = graph.make_node("Erf", list(node.input))
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
    node.type = "Sub"
    return node


def _convert_to_litert(model: FittedModel, spec: tf.TensorSpec, quantize: bool) -> bytes:
    """The batch size is 1, because LiteRT's fast kernels need static shapes."""
    static_spec = tf.TensorSpec([1, *spec.shape[1:]], spec.dtype, spec.name)
    function = tf.function(functools.partial(_predict, model), autograph=False)
    traced, module = function.get_concrete_function(static_spec), tf.Module()
    module.weights = list(traced.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], module)
    if quantize:  # Dynamic range: int8 weights, and no calibration images.
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    return converter.convert()
