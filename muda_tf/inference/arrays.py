"""Infer the layout and the value range of images that are passed as arrays."""

from collections.abc import Iterator

import numpy as np

from muda_tf.data.decoding import MAX_PIXELS, TOO_LARGE
from muda_tf.data.pixel_formats import convert_to_rgb
from muda_tf.errors import UserError

CHANNEL_COUNTS = 1, 3, 4
# Bicubic and Lanczos resampling overshoot at edges. Normalisation moves most of the values.
# Both are fractions of the range: the limits for any one value, and for the mean.
_MAX_OVERSHOOT, _MAX_MEAN_OVERSHOOT = 0.4, 0.03
# ImageNet's normalisation gives values up to 2.64.
_MAX_NORMALIZED_VALUE = 3


def iterate_array_images(array: np.ndarray, is_batch: bool | None = None) -> Iterator[np.ndarray]:
    """Yield each image of a numeric array, as `decode_image` would return it.

    Args:
        array: [N x] H x W [x C] or [N x] C x H x W, where C is 1, 3 or 4.
        is_batch: Whether the first axis is N, if the caller knows.

    Raises:
        UserError: If the layout or the value range is invalid or ambiguous.
    """
    if array.ndim in (3, 4) and not len(array):
        return
    if is_batch is None:
        is_batch = _has_batch_axis(array.shape)
    for image in array if is_batch else [array]:
        pixels = _move_channels_last(image, array.shape)
        if pixels.dtype.kind == "u" and pixels.itemsize == 2:
            yield pixels.astype(np.uint16, order="C")
        else:  # A copy, because a generator may reuse its buffer.
            yield convert_to_rgb(_scale_to_uint8(pixels).astype(np.uint8, order="C"))


def _has_batch_axis(shape: tuple[int, ...]) -> bool:
    if len(shape) != 3 or shape[-1] in CHANNEL_COUNTS:
        return len(shape) > 3
    if shape[0] in (3, 4):
        raise UserError(
            f"An array of shape {shape} is ambiguous. Pass `array[None]` for one channels-first "
            f"image, or `array[..., None]` for {shape[0]} greyscale images."
        )
    return True


def _move_channels_last(image: np.ndarray, array_shape: tuple[int, ...]) -> np.ndarray:
    if image.ndim == 2:
        image = image[..., None]
    elif image.ndim == 3 and image.shape[-1] not in CHANNEL_COUNTS:
        image = np.moveaxis(image, 0, -1)
    if image.ndim != 3 or image.shape[-1] not in CHANNEL_COUNTS or not image.size:
        raise UserError(
            "Expected images of shape [N x] H x W [x C] or N x C x H x W, where C is 1, 3 or 4. "
            f"Received: shape={array_shape}."
        )
    if image.shape[0] * image.shape[1] > MAX_PIXELS:
        raise UserError(f"The {TOO_LARGE}. Received: shape={array_shape}.")
    return image


def _scale_to_uint8(image: np.ndarray) -> np.ndarray:
    """The range is inferred for each image, so that it does not depend on the rest of a batch."""
    if image.dtype == np.uint8:
        return image
    values, is_integer = image.astype(np.float32), image.dtype.kind in "iu"
    low, high = float(values.min()), float(values.max())
    scale = 1 if not is_integer and high <= 1 + _MAX_OVERSHOOT else 255
    clipped = np.clip(values, 0, scale)
    overshoot = np.abs(values - clipped) / scale
    is_valid = overshoot.max() <= _MAX_OVERSHOOT and overshoot.mean() <= _MAX_MEAN_OVERSHOOT
    # A normalised image is within the overshoot of the larger range, but not of its own maximum.
    is_valid &= -low <= _MAX_OVERSHOOT * max(high, 1) and not (is_integer and overshoot.any())
    is_ambiguous = scale == 255 and high < _MAX_NORMALIZED_VALUE and np.any(values % 1)
    if not is_valid or is_ambiguous:
        raise UserError(
            f"Expected pixel values from 0 to 255, or floats from 0 to 1. Received an image with "
            f"values from {low:g} to {high:g}. Pass it as uint8, or uint16 for more than 8 bits, "
            "without normalisation."
        )
    return np.round(clipped * (255 / scale))
