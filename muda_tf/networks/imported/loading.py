"""Loads or copies a Keras model without executing code from a file."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from muda_tf.errors import UserError
from muda_tf.layers.hooks import list_layers
from muda_tf.layers.weights import assign_weights
from muda_tf.networks.imported.graph import inline_lambdas
from muda_tf.networks.imported.keras2_config import OPERATION_CLASSES, build_keras2_model

_UNSAFE_CLASSES = "Lambda", "TFSMLayer", "TorchModuleWrapper"
_MODEL_CLASSES = "Functional", "Model", "Sequential"
_HALF_PRECISION_POLICIES = "mixed_float16", "mixed_bfloat16", "float16", "bfloat16"


def load_keras_archive(path: Path) -> keras.Model:
    """Return the model in a Keras 3 archive, or raise `UserError` if a layer is not safe."""
    with zipfile.ZipFile(path) as archive:
        _validate_layers(json.loads(archive.read("config.json")))
    with tempfile.TemporaryDirectory() as directory:
        if path.suffix != ".keras":  # Keras selects a format by the suffix.
            path = shutil.copyfile(path, Path(directory) / "model.keras")
        return keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)


def load_hdf5_model(path: Path) -> keras.Model:
    """Return the model in an HDF5 file, or raise `UserError` if a layer is not safe."""
    with h5py.File(path) as file:
        attributes = dict(file.attrs)
    if "model_config" not in attributes:
        raise UserError(f"{path} has weights but no architecture. Write it with model.save().")
    config, version = json.loads(attributes["model_config"]), attributes.get("keras_version", "2")
    _validate_layers(config)
    for layer_config in _iterate_layer_configs(config):
        # Keras 2 wrote this default for convolutions that do not accept it in Keras 3.
        if "Conv" in layer_config["class_name"] and layer_config["config"].get("groups") == 1:
            del layer_config["config"]["groups"]
    with tempfile.TemporaryDirectory() as directory:
        path = shutil.copyfile(path, Path(directory) / "model.h5")
        if isinstance(version, str) and version.startswith("3"):
            with h5py.File(path, "r+") as file:
                file.attrs["model_config"] = json.dumps(config)
            return keras.saving.load_model(path, compile=False, safe_mode=True)
        model = build_keras2_model(config)
        model.load_weights(path)
    return model


def rebuild_model(model: keras.Model) -> keras.Model:
    """Return a copy that loads in safe mode, with each Lambda replaced by its operations.

    Raises:
        Exception: Of any type, if a layer or a Lambda's function is not built from Keras's own.
    """
    model = inline_lambdas(model)
    _validate_layers(keras.saving.serialize_keras_object(model))
    return copy_model(model)


def copy_model(model: keras.Model, as_float32: bool = False) -> keras.Model:
    """Return an uncompiled copy that shares nothing, with LoRA weights merged into the kernels."""

    def convert_config(config: Any) -> Any:
        if isinstance(config, list | tuple):
            return type(config)(map(convert_config, config))
        if not isinstance(config, dict):
            return "float32" if as_float32 and _is_half_precision(config) else config
        excluded = "compile_config", "lora_rank", "lora_alpha"
        return {key: convert_config(value) for key, value in config.items() if key not in excluded}

    copy = keras.saving.deserialize_keras_object(
        convert_config(keras.saving.serialize_keras_object(model))
    )
    merged_kernels = {
        id(weight): layer.kernel
        for layer in list_layers(model)
        if getattr(layer, "lora_enabled", False) and hasattr(layer, "kernel")
        for weight in layer.weights
        if weight.name == "kernel"
    }
    weights = [merged_kernels.get(id(w), w) for w in model.weights if "lora_" not in w.name]
    assign_weights(copy, list(map(keras.ops.convert_to_numpy, weights)))
    return copy


def _is_half_precision(value: Any) -> bool:
    return isinstance(value, str) and value in _HALF_PRECISION_POLICIES


def _validate_layers(config: dict[str, Any]) -> None:
    """Keras's safe mode rejects these too, but does not name the layer."""
    for layer_config in _iterate_layer_configs(config):
        name, class_name = layer_config["config"]["name"], layer_config["class_name"]
        if class_name in _UNSAFE_CLASSES:
            raise UserError(
                f"The layer {name!r} is a {class_name}, whose code is not safe to load. If you "
                "trust the file, load it in Python and pass the object to muda_tf.adapt."
            )
        if "module" in layer_config:
            is_builtin = (layer_config["module"] or "").partition(".")[0] in ("keras", "keras_hub")
        else:  # HDF5 has class names only.
            is_builtin = hasattr(keras.layers, class_name) or "Policy" in class_name
        registered_name = layer_config.get("registered_name") or class_name
        if not (
            is_builtin
            or class_name in (*_MODEL_CLASSES, *OPERATION_CLASSES)
            or keras.saving.get_registered_object(registered_name)
        ):
            raise UserError(
                f"The layer {name!r} has the custom class {class_name}. Register it with "
                "keras.saving.register_keras_serializable, and call muda_tf.adapt from Python."
            )


def _iterate_layer_configs(config: Any) -> Iterator[dict[str, Any]]:
    """Yield the serialised layers at any depth. Losses and metrics are never loaded."""
    if isinstance(config, dict):
        arguments = config.get("config")
        if "class_name" in config and isinstance(arguments, dict) and "name" in arguments:
            yield config
        config = [value for key, value in config.items() if key != "compile_config"]
    if isinstance(config, list | tuple):
        for item in config:
            yield from _iterate_layer_configs(item)
