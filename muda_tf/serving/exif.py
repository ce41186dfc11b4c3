"""Read and apply the EXIF orientation inside a graph, as TensorFlow has no op for it.

In the patterns here, `\\C` is RE2's name for any byte.
"""

import tensorflow as tf

_ORIENTATION_TAG = 0x0112
_ENTRY_BYTES = 12
_JPEG_START_OF_SCAN = 0xFFDA
_JPEG_APP1 = 0xFFE1
_EXIF_PREFIX = b"Exif\0\0"


def read_bytes(data: tf.Tensor, offset: tf.Tensor | int, size: tf.Tensor | int) -> tf.Tensor:
    """Slice a string. Past the end the result is truncated, where `substr` would fail."""
    start = tf.minimum(tf.cast(offset, tf.int64), get_length(data))
    return tf.strings.substr(data, start, tf.cast(size, tf.int64))


def get_length(data: tf.Tensor) -> tf.Tensor:
    """Return the number of bytes in a string, as int64."""
    return tf.cast(tf.strings.length(data), tf.int64)


def read_uint(
    data: tf.Tensor, offset: tf.Tensor | int, size: int, big_endian: bool = False
) -> tf.Tensor:
    """Read an unsigned integer of up to 4 bytes, as int64. Bytes past the end count as 0."""
    digits = tf.io.decode_raw(read_bytes(data, offset, size), tf.uint8, fixed_length=size)
    weights = [256**power for power in range(size)]
    return tf.reduce_sum(tf.cast(digits, tf.int64) * (weights[::-1] if big_endian else weights))


def find_in_jpeg(jpeg: tf.Tensor) -> tf.Tensor:
    """Return a JPEG's EXIF block, or bytes that are not one."""

    def can_skip(offset: tf.Tensor) -> tf.Tensor:
        marker = read_uint(jpeg, offset, 2, big_endian=True)
        has_prefix = tf.equal(read_bytes(jpeg, offset + 4, len(_EXIF_PREFIX)), _EXIF_PREFIX)
        is_exif = tf.equal(marker, _JPEG_APP1) & has_prefix
        return (marker > 0xFF00) & tf.not_equal(marker, _JPEG_START_OF_SCAN) & ~is_exif

    def skip_segment(offset: tf.Tensor) -> list[tf.Tensor]:
        is_padding = tf.equal(read_bytes(jpeg, offset + 1, 1), b"\xff")
        segment_end = offset + 2 + read_uint(jpeg, offset + 2, 2, big_endian=True)
        return [tf.where(is_padding, offset + 1, segment_end)]

    [offset] = tf.while_loop(can_skip, skip_segment, [tf.constant(2, tf.int64)])
    return read_bytes(jpeg, offset + 4 + len(_EXIF_PREFIX), 0xFFFF)


def find_in_png(png_header: tf.Tensor) -> tf.Tensor:
    """As `find_in_jpeg`, for the bytes before a PNG's pixel data."""
    return _find_chunk(png_header, "eXIf")


def find_in_webp(webp: tf.Tensor) -> tf.Tensor:
    """As `find_in_jpeg`, for a WebP file."""
    return _find_chunk(webp, r"EXIF\C{4}")


def _find_chunk(data: tf.Tensor, chunk_start: str) -> tf.Tensor:
    return tf.strings.regex_replace(data, rf"^\C*?{chunk_start}(?:Exif\x00\x00)?", "")


def apply_orientation(pixels: tf.Tensor, exif: tf.Tensor) -> tf.Tensor:
    """Apply the orientation in an EXIF block, if it is valid, to H x W x C pixels."""
    magic = tf.strings.substr(exif, 0, 4)
    is_big_endian = tf.equal(magic, b"MM\0*")

    def transform() -> tf.Tensor:
        orientation = _read_orientation(exif, is_big_endian)
        is_transposed, *is_flipped = (
            tf.reduce_any(tf.equal(orientation, tf.constant(values, tf.int64)))
            for values in ([5, 6, 7, 8], [3, 4, 7, 8], [2, 3, 6, 7])
        )
        transposed = tf.transpose(pixels, tf.where(is_transposed, [1, 0, 2], [0, 1, 2]))
        row_step, column_step = (tf.where(flag, -1, 1) for flag in is_flipped)
        return transposed[::row_step, ::column_step]

    oriented = tf.cond(is_big_endian | tf.equal(magic, b"II*\0"), transform, lambda: pixels)
    return tf.ensure_shape(oriented, [None, None, pixels.shape[-1]])


def _read_orientation(exif: tf.Tensor, is_big_endian: tf.Tensor) -> tf.Tensor:
    """Return the orientation tag's value, or 0 where it is absent or the block is damaged."""

    def read_number(offset: tf.Tensor | int, size: int) -> tf.Tensor:
        big, little = (read_uint(exif, offset, size, order) for order in (True, False))
        return tf.where(is_big_endian, big, little)

    directory = read_number(4, 4)
    table = read_bytes(exif, directory + 2, read_number(directory, 2) * _ENTRY_BYTES)
    table = read_bytes(table, 0, get_length(table) // _ENTRY_BYTES * _ENTRY_BYTES)
    words = tf.cast(tf.io.decode_raw(table, tf.uint16), tf.int64)
    words = tf.where(is_big_endian, words % 256 * 256 + words // 256, words)
    # An entry is six 16-bit words: tag, type, count (two) and value (two).
    entries = tf.reshape(words, [-1, 6])
    # The value belongs in the first word; writers that use 32 bits leave one of the two zero.
    values = tf.where(entries[:, 4] > 0, entries[:, 4], entries[:, 5])
    return tf.reduce_sum(values * tf.cast(tf.equal(entries[:, 0], _ORIENTATION_TAG), tf.int64))
