"""Converts square RGB or greyscale images in [0, 255] to an imported model's input."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from muda_tf.data.framing import Framing
from muda_tf.errors import UserError

# The mean and standard deviation of pixels in [0, 1], in RGB order. The commonest is first.
PIXEL_SCALES = {
    "0-1": "0/1",
    "0-255": f"0/{1 / 255}",
    "-1-1": "0.5/0.5",
    "imagenet": "0.485,0.456,0.406/0.229,0.224,0.225",
    "caffe": f"{123.68 / 255},{116.779 / 255},{103.939 / 255}/{1 / 255}",
}
DEFAULT_IMAGE_SIZE = 224


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """What a model's training code did to its pixels.

    Attributes:
        pixel_scale: A key of `PIXEL_SCALES`, or MEAN/DEVIATION of pixels in [0, 1].
        channel_order: "rgb" or "bgr". None is "bgr" for the scale "caffe", and otherwise "rgb".
    """

    pixel_scale: str
    channel_order: str | None = None

    def __post_init__(self) -> None:
        if self.channel_order not in (None, "rgb", "bgr"):
            raise UserError(
                f"--channel_order must be rgb or bgr. Received: {self.channel_order!r}."
            )

    def __str__(self) -> str:
        return f"--pixel_scale={self.pixel_scale} --channel_order={'bgr' if self.is_bgr else 'rgb'}"

    @property
    def is_bgr(self) -> bool:
        if self.channel_order is None:
            return self.pixel_scale == "caffe"
        return self.channel_order == "bgr"

    @property
    def has_default_order(self) -> bool:
        return self.is_bgr == (self.pixel_scale == "caffe")

    def reverse_channels(self) -> Self:
        """Return the same scale with the other channel order."""
        return dataclasses.replace(self, channel_order="rgb" if self.is_bgr else "bgr")


@dataclasses.dataclass(frozen=True)
class InputLayout:
    """The tensor that a model takes. A `height` or `width` of None is dynamic.

    Attributes:
        shape: Without the batch dimension.
    """

    shape: tuple[int | None, ...]
    height: int | None
    width: int | None
    channels: int
    is_channels_first: bool = False

    @classmethod
    def from_shape(cls, shape: Sequence[int | None]) -> Self:
        """Return the layout of one image's `shape`, or raise `UserError` if it is no image's."""
        match shape := tuple(shape):
            case (height, width, 1 | 3 as channels):
                return cls(shape, height, width, channels)
            case (1 | 3 as channels, height, width):
                return cls(shape, height, width, channels, is_channels_first=True)
            case (int(height), int(width)):
                return cls(shape, height, width, 1)
            case (int(value_count),):
                for channels in (1, 3):
                    size = math.isqrt(value_count // channels)
                    if channels * size**2 == value_count:
                        return cls(shape, size, size, channels)
        raise UserError(
            f"The model's input has shape {(None, *shape)}, which is not that of greyscale or RGB "
            "images. Expected (batch, height, width, channels) with 1 or 3 channels."
        )

    def get_framing(self, default_size: int = DEFAULT_IMAGE_SIZE) -> Framing:
        """Return a square of the longer side, or of `default_size` if both sides are dynamic."""
        return Framing(max(self.height or 0, self.width or 0) or default_size, self.channels)

    def convert_pixels(self, pixels: Any, preprocessing: Preprocessing) -> Any:
        """Return the model's float32 input for framed pixels, which may be symbolic."""
        mean, deviation = parse_pixel_scale(preprocessing.pixel_scale, self.channels)
        scale, offset = (1 / 255 / deviation).tolist(), (-mean / deviation).tolist()
        values = keras.layers.Rescaling(scale, offset, dtype="float32")(pixels)
        if preprocessing.is_bgr:
            values = keras.ops.flip(values, axis=-1)
        if self.height and self.width and self.height != self.width:
            values = keras.layers.Resizing(self.height, self.width, dtype="float32")(values)
        if self.is_channels_first:
            return keras.ops.transpose(values, (0, 3, 1, 2))
        return values if len(self.shape) == 3 else keras.ops.reshape(values, [-1, *self.shape])


def list_pixel_scales(channels: int) -> list[str]:
    """Return the named scales that apply to images with this many channels."""
    return [name for name, numbers in PIXEL_SCALES.items() if channels == 3 or "," not in numbers]


def format_pixel_scale(scale: Any, offset: Any) -> str:
    """Return the MEAN/DEVIATION form of `pixels * scale + offset`, for pixels in [0, 255]."""
    deviation = 1 / 255 / np.atleast_1d(scale)
    statistics = 0.0 - np.atleast_1d(offset) * deviation, deviation
    return "/".join(",".join(f"{value:.6g}" for value in values) for values in statistics)


def parse_pixel_scale(pixel_scale: str, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean and standard deviation, or raise `UserError`."""
    try:
        mean, deviation = (
            np.broadcast_to(np.array(numbers.split(","), float), channels)
            for numbers in PIXEL_SCALES.get(pixel_scale, pixel_scale).split("/")
        )
        if np.isfinite([mean, deviation]).all() and deviation.min() > 0:
            return mean, deviation
    except ValueError:
        pass
    raise UserError(
        f"--pixel_scale must be {', '.join(list_pixel_scales(channels))}, or MEAN/DEVIATION of "
        f"pixels in [0, 1], such as 0.13/0.31. Received: {pixel_scale!r}."
    )
