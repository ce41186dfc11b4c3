"""Converting a model to built-in Keras layers, so that it loads without this package."""

import json
import re
from typing import Any

import keras

from muda_tf.layers.fourier import FourierConv2D
from muda_tf.layers.fused import FusedBatchNorm, TableDropout
from muda_tf.layers.weights import assign_weights

_BUILTIN_EQUIVALENTS = {
    FourierConv2D: keras.layers.Conv2D,
    FusedBatchNorm: keras.layers.BatchNormalization,
    TableDropout: keras.layers.Dropout,
}


def clone_with_builtin_layers(model: keras.Model) -> keras.Model:
    """Return an uncompiled copy with the same weights, and built-in layers for the custom ones."""
    config = _replace_custom_layers(keras.saving.serialize_keras_object(model))
    copy = keras.saving.deserialize_keras_object(config)
    assign_weights(copy, model.get_weights())
    return copy


def serialize_architecture(model: keras.Model) -> str:
    """Return the model's config without the names, ids and seeds, which differ between builds."""
    config = {**keras.saving.serialize_keras_object(model), "compile_config": None}
    text = re.sub(r'"(shared_object_id|seed)": \d+', "", json.dumps(config, default=str))
    names = dict.fromkeys(re.findall(r'"name": ("[^"]*")', text))
    name_indices = {name: str(index) for index, name in enumerate(names)}
    return re.sub(r'"[^"]*"', lambda match: name_indices.get(match[0], match[0]), text)


def _replace_custom_layers(config: Any) -> Any:
    if isinstance(config, list | tuple):
        return type(config)(map(_replace_custom_layers, config))
    if not isinstance(config, dict):
        return config
    config = {k: _replace_custom_layers(v) for k, v in config.items() if k != "compile_config"}
    for custom, builtin in _BUILTIN_EQUIVALENTS.items():
        if config.get("registered_name") == keras.saving.get_registered_name(custom):
            config.update(module="keras.layers", class_name=builtin.__name__, registered_name=None)
    return config
