"""Builds a Keras 3 model from the config in a Keras 2 HDF5 file.

Keras's own legacy loader rejects arguments that it has since removed, TensorFlow operations, and
most nested models.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras

from muda_tf.errors import UserError

type LayerConfig = dict[str, Any]

OPERATION_CLASSES = "TFOpLambda", "SlicingOpLambda"
_TRAINING_SUFFIXES = "_initializer", "_regularizer", "_constraint"
_REMEDY = "Save the model as a SavedModel in Keras 2, and pass that directory."
# By TensorFlow symbol, with its parameter names. A function in the file is never imported.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "__operators__.add": lambda x, y: x + y,
    "math.add": lambda x, y: x + y,
    "math.subtract": lambda x, y: x - y,
    "math.multiply": lambda x, y: x * y,
    "math.truediv": lambda x, y: x / y,
    "nn.bias_add": lambda x, bias, data_format=None: x + _convert_constant(bias),
    "cast": lambda x, dtype: keras.ops.cast(x, dtype),
    "__operators__.getitem": lambda x, slice_spec: _apply_slice(x, slice_spec),
}


def build_keras2_model(layer_config: LayerConfig) -> Any:
    """Return the model, or the layer, without its trained weights.

    Raises:
        UserError: If a layer or an operation has no equivalent in Keras 3.
    """
    class_name, config = layer_config["class_name"], layer_config["config"]
    if class_name == "Sequential":
        return _build_sequential(config)
    if class_name in ("Functional", "Model"):
        return _build_functional(config)
    if class_name == "InputLayer":
        return _build_input(config, config["name"])
    if class_name in OPERATION_CLASSES and config["function"] in _OPERATIONS:
        return lambda x, name=None, **kwargs: _OPERATIONS[config["function"]](x, **kwargs)
    layer_class: Any = keras.saving.get_registered_object(class_name)
    layer_class = layer_class or getattr(keras.layers, class_name, None)
    # Keras 3 changed the slope of hard_sigmoid.
    if not hasattr(layer_class, "from_config") or config.get("activation") == "hard_sigmoid":
        raise UserError(f"The layer {config['name']!r} has no equivalent in Keras 3. {_REMEDY}")
    return layer_class.from_config(_convert_arguments(class_name, config))


def _convert_arguments(class_name: str, config: LayerConfig) -> LayerConfig:
    arguments = {
        name: value
        for name, value in config.items()
        if name not in ("batch_input_shape", "rng_type") and not name.endswith(_TRAINING_SUFFIXES)
    }
    arguments["name"] = _convert_name(config["name"])
    if class_name == "BatchNormalization" and isinstance(arguments["axis"], list):
        (arguments["axis"],) = arguments["axis"]
    if class_name == "LeakyReLU":
        arguments["negative_slope"] = arguments.pop("alpha")
    if isinstance(policy := arguments.get("dtype"), dict):
        arguments["dtype"] = policy["config"]["name"]
    return arguments


def _convert_name(name: str) -> str:
    return name.replace("/", "_")


def _build_input(config: LayerConfig, name: str | None = None) -> keras.KerasTensor:
    return keras.Input(config["batch_input_shape"][1:], name=name and _convert_name(name))


def _build_sequential(config: LayerConfig) -> keras.Sequential:
    layers, first = list(map(build_keras2_model, config["layers"])), config["layers"][0]
    if first["class_name"] != "InputLayer" and "batch_input_shape" in first["config"]:
        layers.insert(0, _build_input(first["config"]))
    return keras.Sequential(layers, name=_convert_name(config["name"]))


def _build_functional(config: LayerConfig) -> keras.Model:
    """A tensor reference is [layer name, node index, tensor index]."""
    layer_configs = {layer["name"]: layer for layer in config["layers"]}
    layers = {name: build_keras2_model(layer) for name, layer in layer_configs.items()}
    outputs: dict[str, list[Any]] = defaultdict(list)

    def resolve_tensors(value: Any) -> Any:
        match value:
            case ["_CONSTANT_VALUE", -1, constant, *_]:
                return constant
            case [str(name), int(node_index), int(tensor_index), *_] if name in layers:
                # A nested model's node 0 is its own construction, which is not serialised.
                is_offset = _has_construction_node(layer_configs[name])
                return keras.tree.flatten(outputs[name][node_index - is_offset])[tensor_index]
            case list():
                tensors = list(map(resolve_tensors, value))
                return tensors[0] if len(tensors) == 1 else tensors
            case dict():
                return {key: resolve_tensors(item) for key, item in value.items()}
        return value

    def call_layer(name: str, node: list[Any]) -> Any:
        first = node if isinstance(node[0], str) else node[0]
        keywords = dict(first[3]) if len(first) > 3 else {}
        if "y" in keywords:
            keywords["y"] = _convert_constant(resolve_tensors(keywords["y"]))
        return layers[name](resolve_tensors(node), **keywords)

    pending = [(name, node) for name in layers for node in layer_configs[name]["inbound_nodes"]]
    for name, layer in layers.items():
        if isinstance(layer, keras.KerasTensor):
            outputs[name].append(layer)
    while pending:  # A shared layer's later calls may depend on layers that follow it.
        deferred: list[tuple[str, Any]] = []
        for name, node in pending:
            try:
                if any(name == deferred_name for deferred_name, _ in deferred):
                    raise IndexError(name)
                outputs[name].append(call_layer(name, node))
            except IndexError:
                deferred.append((name, node))
        if len(deferred) == len(pending):
            raise UserError(f"The layer {deferred[0][0]!r} has an undefined input. {_REMEDY}")
        pending = deferred
    inputs, final_outputs = (resolve_tensors(config[k]) for k in ("input_layers", "output_layers"))
    return keras.Model(inputs, final_outputs, name=_convert_name(config["name"]))


def _has_construction_node(layer_config: LayerConfig) -> bool:
    if layer_config["class_name"] == "Sequential":
        return "batch_input_shape" in layer_config["config"]["layers"][0]["config"]
    return layer_config["class_name"] in ("Functional", "Model")


def _convert_constant(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value, "float32") if isinstance(value, list) else value


def _apply_slice(tensor: keras.KerasTensor, slice_spec: Any) -> keras.KerasTensor:
    """Only the channel reversal of `preprocess_input` is supported."""
    items = slice_spec["items"] if isinstance(slice_spec, dict) else slice_spec
    get_bounds = operator.itemgetter("start", "stop", "step")
    match items:
        case [{"class_name": "__ellipsis__"}, dict(last)] if get_bounds(last) == (None, None, -1):
            return keras.ops.flip(tensor, axis=-1)
    raise UserError(f"The model slices a tensor with a TensorFlow operation. {_REMEDY}")
