"""The supported backbone families, and loading one by name."""

import sys
from pathlib import Path
from typing import Any

import keras

from muda_tf.backbones.base import Backbone, Normalization
from muda_tf.backbones.dinov2 import DINOv2, convert_dinov2
from muda_tf.backbones.hub import download_model, read_normalization
from muda_tf.backbones.resnet import ResNet
from muda_tf.backbones.transformer import ViT
from muda_tf.errors import UserError, get_first_line
from muda_tf.layers.hooks import list_layers

FAMILIES: list[type[Backbone]] = [ResNet, DINOv2, ViT]


def load_backbone(name: str, image_size: int) -> Backbone:
    """Load a directory, a keras-hub preset, or hf://OWNER/MODEL with an optional @REVISION.

    Raises:
        UserError: If the files cannot be loaded, or their family is not in `FAMILIES`.
    """
    import keras_hub  # Slow to import, and small networks never need it.

    preset = str(download_model(name)) if name.startswith("hf://") else name
    try:
        shape = image_size, image_size, 3
        model = keras_hub.models.Backbone.from_preset(preset, image_shape=shape)
        normalization = read_normalization(Path(preset))
        if not Path(preset).is_dir():  # One of keras-hub's own presets.
            converter = keras_hub.layers.ImageConverter.from_preset(preset)
            if converter.scale:
                normalization = Normalization(converter.scale, converter.offset or [0.0])
    except Exception as error:  # The hubs' clients raise many types.
        raise UserError(
            f"Cannot load the backbone {name!r} ({get_first_line(error)[:200]}). Set BACKBONE to a "
            "hub name that this machine can reach, or to a directory that holds the weights."
        ) from error
    if backbone := wrap_backbone(model, normalization):
        return backbone
    families = ", ".join(family.__name__ for family in FAMILIES)
    raise UserError(f"{name} is a {type(model).__name__}. The supported families are {families}.")


def wrap_backbone(
    model: keras.Layer, normalization: Normalization | None = None
) -> Backbone | None:
    """Return the adapter of a keras-hub model of a supported family, or else None."""
    for family in FAMILIES if "keras_hub" in sys.modules else ():
        if isinstance(model, family.get_model_class()):
            return family(model, normalization or family.default_normalization)
    return None


def find_transformer_blocks(model: keras.Layer) -> list[keras.Layer]:
    """Return the blocks of the keras-hub transformer inside `model`, first to last."""
    backbones = filter(None, map(wrap_backbone, list_layers(model)))
    return [block for backbone in backbones for block in backbone.blocks]


def optimize_for_inference(encoder: keras.Model) -> keras.Model:
    """Return an equivalent frozen encoder, with any keras-hub DINOv2 in built-in layers."""

    def is_convertible(layer: keras.Layer) -> bool:
        return isinstance(backbone := wrap_backbone(layer), DINOv2) and backbone.is_convertible

    def call_layer(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if is_convertible(layer):
            return convert_dinov2(layer)(args[0]["images"])
        return layer(*args, **kwargs)

    if not any(map(is_convertible, encoder.layers)):
        return encoder
    return keras.models.clone_model(encoder, clone_function=lambda x: x, call_function=call_layer)
