"""Convert 16-bit and transparent pixels to 8-bit RGB. `serving.decoding` does so in TensorFlow."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

# The numbers of significant bits that cameras store in 16-bit files.
BIT_DEPTHS = 8, 10, 12, 14, 16
# Without a data set's bit depth, an image gets the lowest of these that holds its maximum.
PER_IMAGE_BIT_DEPTHS = 8, 12, 16
# The background is black if the value range is below the first on white, and reaches the second.
MIN_CONTRAST_ON_WHITE, MIN_CONTRAST_ON_BLACK = 32, 64

_HOT_PIXEL_FRACTION = 0.001
_OUTLIER_IMAGE_FRACTION = 0.01


def convert_to_rgb(pixels: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """Return uint8 H x W x 3 pixels.

    Args:
        pixels: uint8 or uint16, H x W x C, where C is 1 (greyscale), 3 (RGB) or 4 (RGBA).
        bit_depth: The number of significant bits in uint16 colour values. Larger values saturate.
            By default, it is selected from `PER_IMAGE_BIT_DEPTHS`.
    """
    if pixels.dtype == np.uint16:
        colour, alpha = pixels[..., :3], pixels[..., 3:]
        bit_depth = bit_depth or next(d for d in PER_IMAGE_BIT_DEPTHS if colour.max() < 2**d)
        pixels = np.dstack([np.minimum(colour >> (bit_depth - 8), 255), alpha >> 8])
        pixels = pixels.astype(np.uint8)
    if pixels.shape[-1] == 4:
        return _composite_alpha(Image.fromarray(pixels))
    return pixels.repeat(3, axis=-1) if pixels.shape[-1] == 1 else pixels


def estimate_bit_depth(images: Iterable[np.ndarray]) -> int | None:
    """Return the lowest of `BIT_DEPTHS` that holds the uint16 images, or None if there are none.

    Hot pixels and rare outlier images are ignored, so that they cannot darken a data set.
    """
    peaks = [
        np.quantile(pixels[..., :3].max(axis=-1), 1 - _HOT_PIXEL_FRACTION, method="lower")
        for pixels in images
        if pixels.dtype == np.uint16
    ]
    if not peaks:
        return None
    peak = int(np.quantile(peaks, 1 - _OUTLIER_IMAGE_FRACTION, method="higher"))
    return next(depth for depth in BIT_DEPTHS if peak <= 2**depth)


def _composite_alpha(image: Image.Image) -> np.ndarray:
    """Composite over white, or over black if the content is visible only there."""

    def composite_over(colour: str) -> np.ndarray:
        background = Image.new("RGBA", image.size, colour)
        return np.array(Image.alpha_composite(background, image).convert("RGB"))

    on_white = composite_over("white")
    if np.ptp(on_white) >= MIN_CONTRAST_ON_WHITE:
        return on_white
    on_black = composite_over("black")
    return on_black if np.ptp(on_black) >= MIN_CONTRAST_ON_BLACK else on_white
