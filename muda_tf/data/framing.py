"""Resizing an image to a network's input. `graph_framing` gives the same pixels in TensorFlow."""

import dataclasses

import numpy as np
from PIL import Image

from muda_tf.data.pixel_formats import BIT_DEPTHS
from muda_tf.errors import UserError

# Images up to this side are "small images", and larger ones are "photos".
MAX_SMALL_IMAGE_SIZE = 64
PADDING_VALUE = 128
# Those of `tf.image.rgb_to_grayscale`.
_LUMA_WEIGHTS = np.array([[0.2989], [0.5870], [0.1140]], np.float32)


@dataclasses.dataclass(frozen=True)
class Framing:
    """Stretches the whole image to a square of `size + margin`, then crops the central `size`.

    Args:
        size: The side of the network's input.
        channels: 1 for greyscale, or 3 for RGB.
        margin: The extra pixels within which training may move its crop.
        bit_depth: The number of significant bits in 16-bit images: 8, 10, 12, 14 or 16. By
            default, each image is scaled from the lowest of 8, 12 and 16 that holds its maximum.
        max_stretch: The largest factor by which the aspect ratio changes. A more elongated image
            is stretched by this factor, centred and padded with grey. By default, unlimited.
    """

    size: int
    channels: int = 3
    margin: int = 0
    bit_depth: int | None = None
    max_stretch: int | None = None

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise UserError(f"`channels` must be 1 or 3. Received: channels={self.channels}.")
        if self.bit_depth not in (None, *BIT_DEPTHS):
            raise UserError(f"`bit_depth` must be in {BIT_DEPTHS}. Received: {self.bit_depth}.")
        if self.max_stretch is not None and self.max_stretch < 1:
            raise UserError(f"`max_stretch` must be at least 1. Received: {self.max_stretch}.")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one cropped image."""
        return self.size, self.size, self.channels

    @property
    def resized_shape(self) -> tuple[int, int, int]:
        """The shape of one resized image."""
        return self.size + self.margin, self.size + self.margin, self.channels

    @property
    def min_decode_size(self) -> int:
        """The smallest side at which a JPEG may be decoded with a negligible effect on `resize`."""
        return 2 * (self.size + self.margin)

    def compute_content_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width to which an image is resized, before any padding."""
        side = self.size + self.margin
        if self.max_stretch is None:
            return side, side
        limit = side * self.max_stretch
        lengths = limit * height // width, limit * width // height
        return min(side, max(1, lengths[0])), min(side, max(1, lengths[1]))

    def resize(self, pixels: np.ndarray) -> np.ndarray:
        """Return uint8 pixels of `resized_shape`, for one greyscale or RGB image or a batch."""
        values, side = np.asarray(pixels), self.size + self.margin
        height, width = self.compute_content_shape(*values.shape[-3:-1])
        values = _resize_axis(_resize_axis(values, -2, width), -3, height)
        if values.shape[-1] != self.channels:
            values = values @ _LUMA_WEIGHTS if self.channels == 1 else values.repeat(3, axis=-1)
        resized = np.full((*values.shape[:-3], *self.resized_shape), PADDING_VALUE, np.uint8)
        top, left = (side - height) // 2, (side - width) // 2
        resized[..., top : top + height, left : left + width, :] = np.clip(np.round(values), 0, 255)
        return resized

    def crop[Array](self, pixels: Array) -> Array:
        """Return the central `size` pixels of resized images, as an array or a tensor."""
        centre = slice(self.margin // 2, self.margin // 2 + self.size)
        return pixels[..., centre, centre, :]  # type: ignore[index]


def _resize_axis(values: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Antialiased bilinear resampling in float32. Pillow's 8-bit path rounds between axes."""
    lines = np.moveaxis(values, axis, -1)
    plane = lines.astype(np.float32, order="C").reshape(-1, lines.shape[-1])
    if len(plane) and plane.shape[1] != length:
        image = Image.fromarray(plane).resize((length, len(plane)), Image.Resampling.BILINEAR)
        plane = np.asarray(image)
    return np.moveaxis(plane.reshape(*lines.shape[:-1], length), -1, axis)
