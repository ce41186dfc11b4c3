"""MobileNetV3-Large in built-in layers, from timm's weights, as the student of a small model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy
from keras import layers

from muda_tf.backbones.base import IMAGENET_NORMALIZATION
from muda_tf.backbones.hub import download_model
from muda_tf.data.framing import Framing
from muda_tf.errors import translate_read_errors
from muda_tf.storage import schemas

DEFAULT_STUDENT = "hf://timm/mobilenetv3_large_100.ra_in1k@96f46a1c52932f27492dff66c72378eb99b443a7"
# The stride of each stage's first block, and the stage's activation. Widths come from the weights.
_STAGES = (
    (1, "relu"),
    (2, "relu"),
    (2, "relu"),
    (2, "hard_silu"),
    (1, "hard_silu"),
    (2, "hard_silu"),
)
_BATCH_NORM_EPSILON = 1e-5
_DROPOUT_RATE = 0.3


def build_mobilenet_classifier(backbone: str, framing: Framing, num_classes: int) -> keras.Model:
    """Return a Sequential of an encoder, F and an untrained C, from pixels in [0, 255] to logits.

    Args:
        backbone: hf://OWNER/MODEL, or a directory with timm's `model.safetensors`.
        framing: The images that the model takes.
        num_classes: The number of logits.

    Raises:
        UserError: If the weights cannot be downloaded, or are not MobileNetV3-Large's.
    """
    directory = (
        download_model(backbone, "Recipe.student")
        if backbone.startswith("hf://")
        else Path(backbone)
    )
    path = directory / "model.safetensors"
    with translate_read_errors(path, "Expected timm's weights of MobileNetV3-Large."):
        encoder = _build_encoder(safetensors.numpy.load_file(path), framing)
    shape = encoder.output_shape[1:]
    features = keras.Sequential([keras.Input(shape), layers.Identity()], name="feature_extractor")
    head = [layers.Dropout(_DROPOUT_RATE), layers.Dense(num_classes, kernel_initializer="zeros")]
    classifier = keras.Sequential([keras.Input(shape), *head], name="classifier")
    return keras.Sequential([keras.Input(framing.shape), encoder, features, classifier])


def _build_encoder(weights: Mapping[str, np.ndarray], framing: Framing) -> keras.Model:
    def convolve(
        x: Any, name: str, norm: str | None, activation: str | None, stride: int = 1
    ) -> Any:
        """Apply the convolution `name`, with the BatchNorm `norm` folded into it."""
        kernel, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        if norm:
            deviation = np.sqrt(weights[f"{norm}.running_var"] + _BATCH_NORM_EPSILON)
            scale = weights[f"{norm}.weight"] / deviation
            kernel = kernel * scale[:, None, None, None]
            bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        size, padding = kernel.shape[-1], "same"
        if stride > 1:  # PyTorch pads both sides equally, and "same" does not.
            x, padding = layers.ZeroPadding2D(size // 2)(x), "valid"
        options = {"padding": padding, "activation": activation, "name": name.replace(".", "_")}
        if name.endswith("conv_dw"):
            layer = layers.DepthwiseConv2D(size, stride, depthwise_initializer="zeros", **options)
            kernel = kernel.transpose(2, 3, 0, 1)
        else:
            layer = layers.Conv2D(len(kernel), size, stride, kernel_initializer="zeros", **options)
            kernel = kernel.transpose(2, 3, 1, 0)
        outputs = layer(x)
        layer.set_weights([kernel, bias])
        return outputs

    def apply_block(inputs: Any, name: str, stride: int, activation: str) -> Any:
        if f"{name}.conv_pwl.weight" not in weights:  # The first block has no expansion.
            x = convolve(inputs, f"{name}.conv_dw", f"{name}.bn1", activation, stride)
            x = convolve(x, f"{name}.conv_pw", f"{name}.bn2", None)
        else:
            x = convolve(inputs, f"{name}.conv_pw", f"{name}.bn1", activation)
            x = convolve(x, f"{name}.conv_dw", f"{name}.bn2", activation, stride)
            if f"{name}.se.conv_reduce.weight" in weights:
                gate = layers.GlobalAveragePooling2D(keepdims=True)(x)
                gate = convolve(gate, f"{name}.se.conv_reduce", None, "relu")
                gate = convolve(gate, f"{name}.se.conv_expand", None, "hard_sigmoid")
                x = layers.Multiply()([x, gate])
            x = convolve(x, f"{name}.conv_pwl", f"{name}.bn3", None)
        return layers.Add()([inputs, x]) if stride == 1 and x.shape == inputs.shape else x

    pixels = keras.Input(framing.shape)
    x = convolve(IMAGENET_NORMALIZATION.create_layer()(pixels), "conv_stem", "bn1", "hard_silu", 2)
    stage_outputs = []
    for stage, (stride, activation) in enumerate(_STAGES):
        prefix = f"blocks.{stage}."
        block_count = len({key.split(".")[2] for key in weights if key.startswith(prefix)})
        for index in range(block_count):
            x = apply_block(x, f"{prefix}{index}", 1 if index else stride, activation)
        stage_outputs.append(x)
    # Earlier layers are less specific to ImageNet's classes, so the head reads three depths.
    x = convolve(x, "blocks.6.0.conv", "blocks.6.0.bn1", "hard_silu")
    means = [layers.GlobalAveragePooling2D(keepdims=True)(m) for m in (stage_outputs[-2], x)]
    means.append(convolve(means[-1], "conv_head", None, "hard_silu"))
    parts = [layers.UnitNormalization()(layers.Flatten()(mean)) for mean in means]
    return keras.Model(pixels, layers.Concatenate()(parts), name=schemas.ENCODER_LAYER)
