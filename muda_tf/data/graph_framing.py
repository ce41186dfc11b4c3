"""`Framing` as TensorFlow operations, for exported graphs and tf.data."""

import tensorflow as tf

from muda_tf.data.framing import PADDING_VALUE, Framing


def resize_in_graph(framing: Framing, pixels: tf.Tensor) -> tf.Tensor:
    """Return what `Framing.resize` returns for one image."""
    with tf.device("CPU:0"):  # The antialiased resize has no GPU kernel.
        return _resize_and_pad(framing, pixels)


def _resize_and_pad(framing: Framing, pixels: tf.Tensor) -> tf.Tensor:
    side = framing.size + framing.margin
    content_shape = tf.constant([side, side])
    if framing.max_stretch:
        shape = tf.shape(pixels)[-3:-1]
        content_shape = tf.clip_by_value(side * framing.max_stretch * shape // shape[::-1], 1, side)
    pixels = tf.image.resize(pixels, content_shape, antialias=True)
    if pixels.shape[-1] != framing.channels:
        is_grey = framing.channels == 1
        pixels = (tf.image.rgb_to_grayscale if is_grey else tf.image.grayscale_to_rgb)(pixels)
    pixels = tf.round(pixels)
    if framing.max_stretch:  # This operation pads with zeros.
        pixels = tf.image.resize_with_crop_or_pad(pixels - PADDING_VALUE, side, side)
        pixels += PADDING_VALUE
    return tf.saturate_cast(pixels, tf.uint8)


def crop_in_graph(framing: Framing, pixels: tf.Tensor) -> tf.Tensor:
    """Return a network's float32 input, from resized images."""
    return tf.cast(framing.crop(pixels), tf.float32)
