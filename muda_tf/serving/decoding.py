"""Decode an image inside a graph, to the same pixels as `read_image`.

Each format's header is checked first, and each decoder runs under `_run_with_fallback`, so that
one bad image never fails the rest of its batch. Every branch of a `tf.cond` is a function to
trace, load and optimise, so formats share their last steps, and cheap choices use `tf.where`.
In the patterns here, `\\C` is RE2's name for any byte.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from muda_tf.data.decoding import (
    DAMAGED,
    EMPTY,
    MAX_PIXELS,
    MAX_SIDE,
    TOO_LARGE,
    TOO_LONG,
)
from muda_tf.data.pixel_formats import (
    MIN_CONTRAST_ON_BLACK,
    MIN_CONTRAST_ON_WHITE,
    PER_IMAGE_BIT_DEPTHS,
)
from muda_tf.serving import exif
from muda_tf.serving.exif import get_length, read_bytes, read_uint

# uint8 H x W x C pixels, which are empty on failure; the EXIF block; and any error in the header.
type _Decoded = tuple[tf.Tensor, tf.Tensor, tf.Tensor]

_NOT_AN_IMAGE = "not a JPEG, PNG, BMP, GIF or WebP image"
_UNSUPPORTED_BMP = "unsupported BMP variant; send PNG or JPEG"
_ANIMATED_WEBP = "animated WebP; send one frame"

_JPEG_START = b"\xff\xd8\xff"
_JPEG_RATIOS = (1, 2, 4, 8)
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_WEBP_START = r"RIFF\C{4}WEBPVP8[ LX]\C*"
_GIF_START = r"GIF8[79]a\C*"
_BMP_START = r"BM\C{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00{3}\C*"  # The known header sizes.
_BMP_BGR_MASKS = b"\0\0\xff\0" + b"\0\xff\0\0" + b"\xff\0\0\0"


def decode_or_error(
    encoded: tf.Tensor, min_decode_size: int, bit_depth: int | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return uint8 H x W x 3 pixels and "", or a 1 x 1 placeholder and an error message.

    `encoded` is a scalar string. The other arguments are those of `read_image`.
    """
    start = tf.strings.substr(encoded, 0, 18)
    matches = [
        tf.equal(tf.strings.substr(start, 0, len(_JPEG_START)), _JPEG_START),
        tf.equal(tf.strings.substr(start, 0, len(_PNG_START)), _PNG_START),
        tf.strings.regex_full_match(start, _WEBP_START),
        tf.strings.regex_full_match(start, _GIF_START),
        tf.strings.regex_full_match(start, _BMP_START),
        True,
    ]
    decoders = [
        lambda: _decode_jpeg(encoded, min_decode_size),
        lambda: _decode_png(encoded, bit_depth),
        lambda: _decode_webp(encoded),
        lambda: _decode_gif(encoded),
        lambda: _decode_bmp(encoded),
        lambda: _create_error(tf.where(tf.equal(start, ""), EMPTY, _NOT_AN_IMAGE)),
    ]
    first_match = tf.argmax(tf.stack(matches), output_type=tf.int32)
    pixels, exif_block, error = tf.switch_case(first_match, decoders)
    is_empty = tf.equal(tf.size(pixels), 0)
    pixels = tf.cond(is_empty, lambda: tf.zeros([1, 1, 3], tf.uint8), lambda: pixels)
    error = tf.where(is_empty & tf.equal(error, ""), DAMAGED, error)
    return exif.apply_orientation(to_rgb(pixels), exif_block), tf.ensure_shape(error, [])


def to_rgb(pixels: tf.Tensor) -> tf.Tensor:
    """Convert uint8 H x W x C (greyscale, greyscale and alpha, RGB or RGBA) to RGB."""
    # Hide a known channel count, which would make the branch not taken fail to trace.
    pixels = tf.compat.v1.placeholder_with_default(pixels, [None, None, None])
    height, width, channels = tf.unstack(tf.shape(pixels))
    has_alpha = tf.equal(channels, 2) | tf.equal(channels, 4)
    colour = tf.cond(has_alpha, lambda: _composite_alpha(pixels), lambda: pixels)
    return tf.ensure_shape(tf.broadcast_to(colour, [height, width, 3]), [None, None, 3])


def _composite_alpha(pixels: tf.Tensor) -> tf.Tensor:
    values = tf.cast(pixels, tf.int32)
    colour, alpha = values[..., :-1], values[..., -1:]

    def composite_over(background: int) -> tf.Tensor:
        return tf.cast((colour * alpha + background * (255 - alpha) + 127) // 255, tf.uint8)

    return _select_background(composite_over)


def _select_background(composite_over: Callable[[int], tf.Tensor]) -> tf.Tensor:
    """Return the composite over white, or over black if the content is visible only there."""

    def compute_contrast(pixels: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reduce_max(pixels), tf.int32) - tf.cast(tf.reduce_min(pixels), tf.int32)

    def try_black() -> tf.Tensor:
        on_black = composite_over(0)
        is_visible = compute_contrast(on_black) >= MIN_CONTRAST_ON_BLACK
        return tf.where(is_visible, on_black, on_white)

    on_white = composite_over(255)
    return tf.cond(compute_contrast(on_white) < MIN_CONTRAST_ON_WHITE, try_black, lambda: on_white)


def _create_error(error: tf.Tensor) -> _Decoded:
    return tf.zeros([0, 0, 3], tf.uint8), tf.constant(""), error


def _run_with_fallback(
    operation: Callable[[tf.Tensor], tf.Tensor], data: tf.Tensor, fallback: tf.Tensor
) -> tf.Tensor:
    """Return the result, or `fallback` on failure, which in a graph only a dataset can catch.

    Limit it to one op: control flow in a dataset's function is optimised again at every call.
    """
    result = tf.data.Dataset.from_tensors(data).map(operation).ignore_errors()
    return result.concatenate(tf.data.Dataset.from_tensors(fallback)).take(1).get_single_element()


def _decode_or_empty(
    decoder: Callable[..., tf.Tensor], data: tf.Tensor, depth: tf.DType = tf.uint8, **options: Any
) -> tf.Tensor:
    return _run_with_fallback(
        lambda encoded: decoder(encoded, **options), data, tf.zeros([0, 0, 3], depth)
    )


def _decode_if_valid(
    decode: Callable[[], tuple[tf.Tensor, tf.Tensor]],
    height: tf.Tensor,
    width: tf.Tensor,
    header_error: tf.Tensor | str = "",
) -> _Decoded:
    """`decode` returns the pixels and the EXIF block."""
    area = tf.cast(height, tf.float64) * tf.cast(width, tf.float64)  # Integers could overflow.
    is_too_long = tf.maximum(height, width) > MAX_SIDE
    checks = [tf.not_equal(header_error, ""), area <= 0, area > MAX_PIXELS, is_too_long, True]
    error = tf.gather([header_error, DAMAGED, TOO_LARGE, TOO_LONG, ""], tf.argmax(tf.stack(checks)))
    return tf.cond(tf.equal(error, ""), lambda: (*decode(), error), lambda: _create_error(error))


def _decode_jpeg(jpeg: tf.Tensor, min_decode_size: int) -> _Decoded:
    def decode_at(ratio: int) -> tf.Tensor:
        # Pillow uses the accurate DCT; TensorFlow's default is the fast one.
        return _decode_or_empty(
            tf.io.decode_jpeg, jpeg, channels=3, ratio=ratio, dct_method="INTEGER_ACCURATE"
        )

    def decode() -> tuple[tf.Tensor, tf.Tensor]:
        is_large_enough = (
            tf.minimum(height, width) // tf.constant(_JPEG_RATIOS[1:]) >= min_decode_size
        )
        decoders = [functools.partial(decode_at, ratio) for ratio in _JPEG_RATIOS]
        pixels = tf.switch_case(tf.math.count_nonzero(is_large_enough, dtype=tf.int32), decoders)
        return pixels, exif.find_in_jpeg(jpeg)

    height, width, _ = tf.unstack(
        _run_with_fallback(tf.io.extract_jpeg_shape, jpeg, tf.zeros(3, tf.int32))
    )
    return _decode_if_valid(decode, height, width)


def _decode_png(png: tf.Tensor, bit_depth: int | None) -> _Decoded:
    header = tf.strings.regex_replace(png, r"IDAT\C*", "")
    is_16_bit = tf.equal(read_uint(png, 24, 1), 16)

    def decode_as(depth: tf.DType, channels: int) -> tf.Tensor:
        pixels = _decode_or_empty(tf.io.decode_png, png, depth, channels=channels, dtype=depth)
        return pixels if depth == tf.uint8 else _reduce_bit_depth(pixels, bit_depth)

    def decode() -> tuple[tf.Tensor, tf.Tensor]:
        # A transparent colour is applied only when an alpha channel is requested.
        has_transparent_colour = tf.strings.regex_full_match(header, r"\C*tRNS\C*")
        decoders = [
            functools.partial(decode_as, depth, channels)
            for depth in (tf.uint8, tf.uint16)
            for channels in (0, 4)
        ]
        index = 2 * tf.cast(is_16_bit, tf.int32) + tf.cast(has_transparent_colour, tf.int32)
        return tf.switch_case(index, decoders), exif.find_in_png(header)

    width, height = read_uint(png, 16, 4, big_endian=True), read_uint(png, 20, 4, big_endian=True)
    is_complete = tf.strings.regex_full_match(png, r"\C*IDAT\C*\x00{4}IEND\C{4}\C*")
    return _decode_if_valid(decode, height, width, tf.where(is_complete, "", DAMAGED))


def _reduce_bit_depth(pixels: tf.Tensor, bit_depth: int | None) -> tf.Tensor:
    """Scale uint16 colour values from `bit_depth` bits to 8, and alpha values from 16."""
    values = tf.cast(pixels, tf.int32)
    colour_count = tf.where(tf.shape(values)[-1] < 3, 1, 3)
    colour, alpha = values[..., :colour_count], values[..., colour_count:]
    limits = [2**depth for depth in ([bit_depth] if bit_depth else PER_IMAGE_BIT_DEPTHS)]
    index = tf.math.count_nonzero(tf.reduce_max(colour) >= tf.constant(limits[:-1], tf.int32))
    colour = tf.minimum(colour // (tf.gather(limits, index) // 256), 255)
    return tf.cast(tf.concat([colour, alpha // 256], axis=-1), tf.uint8)


def _decode_webp(webp: tf.Tensor) -> _Decoded:
    def decode() -> tuple[tf.Tensor, tf.Tensor]:
        pixels = _decode_or_empty(tf.io.decode_image, webp, expand_animations=False)
        return pixels, exif.find_in_webp(webp)

    height, width = _read_webp_size(webp)
    is_complete = get_length(webp) >= read_uint(webp, 4, 4) + 8
    # An animation aborts the whole process in TensorFlow 2.20 and 2.21.
    is_animated = tf.equal(read_bytes(webp, 12, 4), "VP8X") & (read_uint(webp, 20, 1) // 2 % 2 > 0)
    error = tf.where(is_animated, _ANIMATED_WEBP, tf.where(is_complete, "", DAMAGED))
    return _decode_if_valid(decode, height, width, error)


def _read_webp_size(webp: tf.Tensor) -> list[tf.Tensor]:
    chunk_type, bits = read_bytes(webp, 12, 4), read_uint(webp, 21, 4)
    lossy = tf.stack([read_uint(webp, 28, 2), read_uint(webp, 26, 2)]) % 2**14
    lossless = tf.stack([bits // 2**14, bits]) % 2**14 + 1
    extended = tf.stack([read_uint(webp, 27, 3), read_uint(webp, 24, 3)]) + 1
    other = tf.where(tf.equal(chunk_type, "VP8L"), lossless, extended)
    return tf.unstack(tf.where(tf.equal(chunk_type, "VP8 "), lossy, other), 2)


def _decode_gif(gif: tf.Tensor) -> _Decoded:
    def decode() -> tuple[tf.Tensor, tf.Tensor]:
        replace_transparency = _prepare_gif_transparency(gif)

        def decode_over(background: int) -> tf.Tensor:
            opaque = replace_transparency(background)
            return _decode_or_empty(tf.io.decode_image, opaque, channels=3, expand_animations=False)

        return _select_background(decode_over), tf.constant("")

    is_complete = tf.strings.regex_full_match(gif, r"\C{13}\C*\x00;[\s\x00]*")
    height, width = read_uint(gif, 8, 2), read_uint(gif, 6, 2)
    return _decode_if_valid(decode, height, width, tf.where(is_complete, "", DAMAGED))


def _prepare_gif_transparency(gif: tf.Tensor) -> Callable[[int], tf.Tensor]:
    """Return a function that replaces the first frame's transparent colour with a grey level."""
    frame, control = _find_first_gif_frame(gif)
    has_local_palette = read_uint(gif, frame + 9, 1) >= 0x80
    palette = tf.where(has_local_palette, frame + 10, 13)
    palette_bytes = _read_gif_palette_size(gif, tf.where(has_local_palette, frame + 9, 10))
    entry = 3 * read_uint(gif, control + 6, 1)
    is_transparent = (control > 0) & tf.equal(read_uint(gif, control + 3, 1) % 2, 1)
    opaque = _overwrite_bytes(gif, control + 3, b"\0")

    def replace_transparency(background: int) -> tf.Tensor:
        patched = _overwrite_bytes(opaque, palette + entry, bytes([background] * 3))
        return tf.where(is_transparent & (entry < palette_bytes), patched, gif)

    return replace_transparency


def _find_first_gif_frame(gif: tf.Tensor) -> list[tf.Tensor]:
    """Return the offsets of the first frame and of its control block (0 if it has none)."""

    def skip_extension(offset: tf.Tensor, control: tf.Tensor) -> list[tf.Tensor]:
        is_control = tf.equal(read_bytes(gif, offset + 1, 1), b"\xf9")
        [terminator] = tf.while_loop(
            lambda block: read_uint(gif, block, 1) > 0,
            lambda block: [block + 1 + read_uint(gif, block, 1)],
            [offset + 2],
        )
        return [terminator + 1, tf.where(is_control, offset, control)]

    return tf.while_loop(
        lambda offset, _: tf.equal(read_bytes(gif, offset, 1), "!"),
        skip_extension,
        [13 + _read_gif_palette_size(gif, 10), tf.constant(0, tf.int64)],
    )


def _read_gif_palette_size(gif: tf.Tensor, flags_offset: tf.Tensor | int) -> tf.Tensor:
    flags = read_uint(gif, flags_offset, 1)
    return flags // 0x80 * 3 * 2 ** (flags % 8 + 1)


def _overwrite_bytes(data: tf.Tensor, offset: tf.Tensor, patch: bytes) -> tf.Tensor:
    rest = read_bytes(data, offset + len(patch), get_length(data))
    return tf.strings.join([read_bytes(data, 0, offset), patch, rest])


def _decode_bmp(bmp: tf.Tensor) -> _Decoded:
    """Read the rows directly, because TensorFlow's decoder ignores palettes."""
    start, depth = read_uint(bmp, 10, 4), read_uint(bmp, 28, 2)
    width = read_uint(bmp, 18, 4)
    signed_height = tf.cast(tf.cast(read_uint(bmp, 22, 4), tf.int32), tf.int64)
    height = tf.abs(signed_height)
    row_bytes = (width * depth + 31) // 32 * 4

    def decode() -> tuple[tf.Tensor, tf.Tensor]:
        raster = tf.io.decode_raw(read_bytes(bmp, start, height * row_bytes), tf.uint8)
        rows = tf.reshape(raster, [height, row_bytes])[:: -tf.sign(signed_height)]
        pixels = tf.cond(
            depth <= 8,
            lambda: _decode_bmp_palette_rows(bmp, rows, width, depth),
            lambda: _decode_bmp_direct_rows(bmp, rows, width, depth),
        )
        return pixels, tf.constant("")

    error = tf.where(
        _is_supported_bmp(bmp, depth),
        tf.where(get_length(bmp) < start + height * row_bytes, DAMAGED, ""),
        tf.where(get_length(bmp) < 54, DAMAGED, _UNSUPPORTED_BMP),
    )
    return _decode_if_valid(decode, height, width, error)


def _is_supported_bmp(bmp: tf.Tensor, depth: tf.Tensor) -> tf.Tensor:
    known_depth = tf.reduce_any(tf.equal(depth, tf.constant([1, 4, 8, 24, 32], tf.int64)))
    is_uncompressed = tf.equal(read_uint(bmp, 30, 4), 0) & known_depth
    return (read_uint(bmp, 14, 4) >= 40) & (
        is_uncompressed | (_has_bgr_masks(bmp) & tf.equal(depth, 32))
    )


def _has_bgr_masks(bmp: tf.Tensor) -> tf.Tensor:
    return tf.equal(read_uint(bmp, 30, 4), 3) & tf.equal(read_bytes(bmp, 54, 12), _BMP_BGR_MASKS)


def _decode_bmp_palette_rows(
    bmp: tf.Tensor, rows: tf.Tensor, width: tf.Tensor, depth: tf.Tensor
) -> tf.Tensor:
    table = read_bytes(bmp, 14 + read_uint(bmp, 14, 4), 1024)
    palette = tf.reshape(tf.io.decode_raw(table, tf.uint8, fixed_length=1024), [256, 4])
    bits = tf.cast(depth, tf.int32)
    shifted = tf.cast(rows, tf.int32)[..., None] // 2 ** tf.range(8 - bits, -1, -bits)
    indices = tf.reshape(shifted % 2**bits, [tf.shape(rows)[0], -1])[:, : tf.cast(width, tf.int32)]
    return tf.gather(palette[:, 2::-1], indices)


def _decode_bmp_direct_rows(
    bmp: tf.Tensor, rows: tf.Tensor, width: tf.Tensor, depth: tf.Tensor
) -> tf.Tensor:
    row_bytes = tf.cast(width * depth // 8, tf.int32)
    bgra = tf.reshape(rows[:, :row_bytes], [-1, width, depth // 8])
    # The fourth byte is padding, unless the header has a mask for alpha.
    has_alpha = _has_bgr_masks(bmp) & (read_uint(bmp, 14, 4) >= 56) & (read_uint(bmp, 66, 4) > 0)
    return tf.gather(bgra, tf.constant([2, 1, 0, 3])[: tf.where(has_alpha, 4, 3)], axis=2)
