"""Decode image files with Pillow."""

import contextlib
import os
import re
import stat
import struct
import sys
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from muda_tf.data.pixel_formats import convert_to_rgb
from muda_tf.errors import UserError

# Below the size at which Pillow warns of a decompression bomb.
MAX_PIXELS = 80_000_000
# JPEG's own limit. Resizing takes memory in proportion to the width, whatever the height.
MAX_SIDE = 65_535
# The served model returns these error messages too.
EMPTY = "empty file"
DAMAGED = "truncated or damaged image"
TOO_LARGE = f"image has over {MAX_PIXELS:,} pixels"
TOO_LONG = f"image has a side of over {MAX_SIDE:,} pixels"

_UNKNOWN_FORMAT = "not a JPEG, PNG, BMP, GIF, WebP, TIFF, PPM, AVIF or HEIC image"
_UNSUPPORTED_TIFF = "damaged TIFF, or one with multispectral bands; save it as greyscale or RGB"
_PILLOW_FORMATS = "JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF"
_TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_ASSOCIATED_ALPHA = (1,)
_SEPARATE_PLANES = 2
_DEEP_COLOUR_RAW_MODE = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A path, or a seekable binary file object.
type ImageFile = str | bytes | os.PathLike[str] | BinaryIO


class ImageDecodeError(UserError):
    """A file cannot be decoded. The message is the cause, without the path."""


class ImageHeader(NamedTuple):
    """What is known about a file without decoding it.

    Attributes:
        format: Pillow's name, such as "JPEG".
        size: The width and height after the EXIF orientation is applied.
        is_16_bit: Whether `decode_image` returns uint16.
        has_alpha: Whether it has a transparent colour or an alpha channel.
        is_stack: Whether it is a TIFF with a second page of the same size.
    """

    format: str
    size: tuple[int, int]
    is_16_bit: bool
    has_alpha: bool
    is_stack: bool


def read_image(
    file: ImageFile, min_decode_size: int | None = None, bit_depth: int | None = None
) -> np.ndarray:
    """As `decode_image`, but always uint8 RGB. `bit_depth` is that of `convert_to_rgb`."""
    return convert_to_rgb(decode_image(file, min_decode_size), bit_depth)


def decode_image(file: ImageFile, min_decode_size: int | None = None) -> np.ndarray:
    """Return the first frame, with its EXIF orientation applied.

    Args:
        file: The image.
        min_decode_size: A JPEG is decoded at 1/2, 1/4 or 1/8 scale if no side falls below this.

    Returns:
        uint8 H x W x 3 or, for a 16-bit file, uint16 H x W x C for `convert_to_rgb`.

    Raises:
        ImageDecodeError: If the file is missing, damaged, too large or of an unsupported format.
    """
    with _open_image(file) as image:
        if min_decode_size and image.format in ("JPEG", "MPO"):
            image.draft(None, (min_decode_size, min_decode_size))
        return _load_pixels(image)


def convert_pil_image(image: Image.Image) -> np.ndarray:
    """Return what `decode_image` returns, for the current frame of an open image."""
    with _translate_errors():
        _validate_size(image)
        return _load_pixels(image)


def read_header(file: ImageFile) -> ImageHeader:
    """Return the file's header, or raise `ImageDecodeError`."""
    with _open_image(file) as image:
        size = (image.height, image.width) if _get_orientation(image) >= 5 else image.size
        is_16_bit = image.mode.startswith("I") or bool(_match_deep_colour(image))
        has_alpha = image.has_transparency_data
        return ImageHeader(image.format or "", size, is_16_bit, has_alpha, _is_stack(image))


def find_header(file: ImageFile) -> ImageHeader | None:
    """As `read_header`, but return None for an unreadable file."""
    with contextlib.suppress(ImageDecodeError):
        return read_header(file)
    return None


def read_image_size(file: ImageFile) -> tuple[int, int]:
    """Return `read_header(file).size`."""
    return read_header(file).size


@contextlib.contextmanager
def _open_image(file: ImageFile) -> Iterator[Image.Image]:
    """Parse the header. Any failure, here or in the caller's block, raises `ImageDecodeError`."""
    with _translate_errors(), contextlib.ExitStack() as stack:
        if isinstance(file, str | bytes | os.PathLike):
            if not stat.S_ISREG(os.stat(file).st_mode):  # Opening a pipe would block.
                raise ImageDecodeError("not a regular file")
            file = stack.enter_context(open(file, "rb"))
        image = stack.enter_context(_identify_image(file))
        _validate_size(image)
        yield image


def _identify_image(file: BinaryIO) -> Image.Image:
    with contextlib.suppress(UnidentifiedImageError):
        return Image.open(file, formats=_PILLOW_FORMATS)
    file.seek(0)
    signature = file.read(8)
    if signature[4:] == b"ftyp":
        # Registering the plug-in would change `Image.open` for the whole process.
        from pillow_heif import HeifImageFile

        file.seek(0)
        return HeifImageFile(file)
    if signature.startswith(_TIFF_SIGNATURES):
        raise ImageDecodeError(_UNSUPPORTED_TIFF)
    raise ImageDecodeError(_UNKNOWN_FORMAT if signature else EMPTY)


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except ImageDecodeError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise ImageDecodeError(_describe_error(error)) from error


def _describe_error(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return TOO_LARGE
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    # Pillow's decoders report their own failed allocations as an OSError.
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        return "not enough memory to decode the image"
    return DAMAGED


def _validate_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ImageDecodeError(TOO_LARGE)
    if max(image.size) > MAX_SIDE:
        raise ImageDecodeError(TOO_LONG)
    if min(image.size) == 0:
        raise ImageDecodeError("image has no pixels")


def _is_stack(image: Image.Image) -> bool:
    """Thumbnails and pyramid levels are further pages too, but smaller. This seeks in `image`."""
    if image.format != "TIFF":
        return False
    first_page_size = image.size
    try:
        image.seek(1)
    except Exception:  # The second page is absent or damaged.
        return False
    return image.size == first_page_size


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation to apply, 1 to 8. Pillow applies that of a TIFF itself.

    `Image.getexif` would decode a whole PNG, and apply XMP tags that the served model ignores.
    """
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif") or b"")
        orientation = exif.get(ExifTags.Base.Orientation)
    except SyntaxError, ValueError, struct.error, Warning:  # The pixels may still be valid.
        return 1
    return int(orientation) if orientation in _TRANSPOSE_BY_ORIENTATION else 1


def _load_pixels(image: Image.Image) -> np.ndarray:
    transpose = _TRANSPOSE_BY_ORIENTATION.get(_get_orientation(image))

    def to_array(frame: Image.Image) -> np.ndarray:
        return np.atleast_3d(np.array(frame if transpose is None else frame.transpose(transpose)))

    if _has_deep_colour_planes(image):
        raise ImageDecodeError("16-bit TIFF with separate colour planes; save it interleaved")
    if image.mode.startswith(("I", "F")):
        pixels = _convert_to_uint16(to_array(image))
    elif low_bytes := _load_low_bytes(image):
        pixels = to_array(image).astype(np.uint16) << 8 | to_array(low_bytes)
    else:
        pixels = to_array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    if _has_spectral_band(image, pixels):
        pixels = np.ascontiguousarray(pixels[..., :3])
    if pixels.dtype == np.uint8:
        return convert_to_rgb(pixels)
    if "transparency" not in image.info:
        return pixels
    alpha = (pixels != image.info["transparency"]).any(axis=-1) * np.uint16(0xFFFF)
    return np.dstack([np.broadcast_to(pixels, (*alpha.shape, 3)), alpha])


def _convert_to_uint16(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 0xFFFF:
        raise ImageDecodeError("pixels are not 8-bit or 16-bit unsigned integers")
    return values.astype(np.uint16)


def _has_deep_colour_planes(image: Image.Image) -> bool:
    """Pillow would read the planes as 8-bit ones, or drop their low bytes."""
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    return is_planar and tags.get(ExifTags.Base.BitsPerSample, ())[:2] == (16, 16)


def _match_deep_colour(image: Image.Image) -> re.Match[str] | None:
    """Match the raw mode of a 16-bit colour file that is not loaded yet."""
    tiles = getattr(image, "tile", None)
    return _DEEP_COLOUR_RAW_MODE.search(str(tiles[0].args)) if tiles else None


def _load_low_bytes(image: Image.Image) -> Image.Image | None:
    """Return the low byte of each value of a 16-bit colour file, or None for another file.

    Pillow keeps only the high bytes. Decoding in the opposite byte order gives the low ones.
    """
    if not (match := _match_deep_colour(image)):
        return None
    channels, byte_order = match.groups()
    # Pillow has no such mode for greyscale with alpha, whose four bytes are read as RGBA.
    raw_mode = "RGBA" if channels == "LA" else f"{channels};16{_OPPOSITE_BYTE_ORDER[byte_order]}"
    copy = Image.open(image.fp, formats=_PILLOW_FORMATS)  # type: ignore[attr-defined]
    copy.seek(image.tell())
    copy.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in copy.tile
    ]
    copy.load()
    if channels == "LA":
        _, grey, _, alpha = copy.split()
        return Image.merge("RGBA", [grey, grey, grey, alpha])
    return copy


def _has_spectral_band(image: Image.Image, pixels: np.ndarray) -> bool:
    """Return whether a TIFF's last band is a measurement, such as near infrared, and not alpha.

    GDAL and tifffile tag any fourth band as alpha, so its values decide: an alpha channel is
    mostly opaque where it is not zero, or it draws a shape in one colour.
    """
    if image.format != "TIFF" or image.mode not in ("RGBA", "LA"):
        return False
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.ExtraSamples) == _ASSOCIATED_ALPHA:
        return False
    band = pixels[..., 3]
    visible = pixels[band > 0]
    if not len(visible):
        return True
    is_mostly_opaque = np.mean(visible[:, 3] == np.iinfo(band.dtype).max) >= 0.5
    is_shape = np.ptp(band) > 0 and (visible[:, :3] == visible[0, :3]).all()
    return not (is_mostly_opaque or is_shape)
