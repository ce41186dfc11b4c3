"""Networks that train from scratch: the paper's four, and one for any small images."""

from collections.abc import Sequence

import keras
from keras import layers

from muda_tf.data.framing import Framing
from muda_tf.errors import UserError
from muda_tf.layers.fourier import FourierConv2D
from muda_tf.layers.fused import FusedBatchNorm, TableDropout
from muda_tf.networks.network import (
    Network,
    attach_classifier,
    build_feature_extractor,
    build_hidden_block,
)


def build_usps_network(class_names: Sequence[str]) -> Network:
    """Return the paper's network for MNIST and USPS."""
    body = [
        *_build_conv_block(32, 5, padding="valid"), _create_channel_dropout(),
        *_build_conv_block(48, 5, padding="valid"),
    ]  # fmt: skip
    head = [
        TableDropout(0.4), *build_hidden_block(100),
        TableDropout(0.4), *build_hidden_block(100),
        TableDropout(0.4),
    ]  # fmt: skip
    return _build_image_network(Framing(28, 1), [*body, layers.Flatten()], head, len(class_names))


def build_svhn_network(class_names: Sequence[str], width: int = 64) -> Network:
    """Return the paper's network for SVHN to MNIST. A smaller `width` narrows every layer."""
    body = [
        *_build_conv_block(width, 5), _create_channel_dropout(),
        *_build_conv_block(width, 5), _create_channel_dropout(),
        *_build_conv_block(2 * width, 5, pool=False), _create_channel_dropout(),
        layers.Flatten(), *build_hidden_block(48 * width),
    ]  # fmt: skip
    head = [TableDropout(0.4), *build_hidden_block(32 * width), TableDropout(0.4)]
    return _build_image_network(Framing(32), body, head, len(class_names))


def build_signs_network(class_names: Sequence[str]) -> Network:
    """Return the paper's network for traffic signs."""
    body = [
        *_build_conv_block(96, 5), _create_channel_dropout(),
        *_build_conv_block(144, 3), _create_channel_dropout(),
        *_build_conv_block(256, 5), _create_channel_dropout(),
        layers.Flatten(),
    ]  # fmt: skip
    return _build_image_network(
        Framing(40), body, [*build_hidden_block(512), TableDropout(0.4)], len(class_names)
    )


def build_moons_network(class_names: Sequence[str]) -> Network:
    """Return the paper's network for two moons."""
    body = [*build_hidden_block(15), *build_hidden_block(15), *build_hidden_block(15)]
    return attach_classifier(
        build_feature_extractor([2], body),
        [*build_hidden_block(15), TableDropout(0.5)],
        len(class_names),
    )


def build_compact_network(
    class_names: Sequence[str],
    size: int = 32,
    channels: int = 3,
    width: int = 32,
    class_imbalanced: bool = False,
) -> Network:
    """Return a light network that standardises each image by its own mean and deviation.

    Args:
        class_names: The classes, in output order.
        size: The height and width of the input.
        channels: 1 for greyscale, or 3 for RGB.
        width: The number of filters in the first convolution, which scales every other layer.
        class_imbalanced: Whether the features have LayerNorm in place of BatchNorm. BatchNorm
            spreads a batch over the classes, which harms a target that is mostly one class.

    Raises:
        UserError: If `size` is less than 8.
    """
    if size < 8:
        raise UserError(f"`compact_network.size` must be >= 8. Received: size={size}.")
    framing = Framing(size, channels)
    dense, norm, relu = build_hidden_block(8 * width)
    if class_imbalanced:
        norm = layers.LayerNormalization(epsilon=1e-5)
    body = [
        layers.Reshape([size * size * channels]),
        layers.LayerNormalization(center=False, scale=False, epsilon=1.0),
        layers.Reshape(framing.shape),
        *_build_light_conv_block(width),
        *_build_light_conv_block(2 * width),
        *_build_light_conv_block(4 * width),
        layers.Flatten(), dense, norm, relu,
    ]  # fmt: skip
    return attach_classifier(
        build_feature_extractor(framing.shape, body), [TableDropout(0.5)], len(class_names), framing
    )


def _build_image_network(
    framing: Framing, body: Sequence[keras.Layer], head: Sequence[keras.Layer], num_classes: int
) -> Network:
    features = build_feature_extractor(
        framing.shape, [layers.Rescaling(1 / 127.5, offset=-1), *body]
    )
    return attach_classifier(features, head, num_classes, framing)


def _build_conv_block(
    filters: int, size: int, padding: str = "same", pool: bool = True
) -> list[keras.Layer]:
    he_normal = keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
    conv = FourierConv2D(
        filters, size, padding=padding, use_bias=False, kernel_initializer=he_normal
    )
    # Max pooling commutes with ReLU, and going first leaves it a quarter of the work.
    return [conv, FusedBatchNorm(), *([layers.MaxPooling2D()] if pool else []), layers.ReLU()]


def _build_light_conv_block(filters: int) -> list[keras.Layer]:
    """Pools before BatchNorm too, which on a CPU costs as much as these small convolutions."""
    conv, norm, pool, relu = _build_conv_block(filters, 3)
    return [conv, pool, norm, relu]


def _create_channel_dropout() -> keras.Layer:
    return TableDropout(0.1, noise_shape=(None, 1, 1, None))
