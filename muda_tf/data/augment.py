"""Augmentation of small images: different for each image, and a pure function of the seed."""

import math

import tensorflow as tf

from muda_tf.data.pipeline import Augment


def shift(pixels: int = 2, zoom: float = 1.0, fill: str = "NEAREST") -> Augment:
    """Return a random crop. The paper's crop of 28 from 32 is `shift(2, 32 / 28)`.

    Args:
        pixels: The largest translation along each axis.
        zoom: The factor by which the image is enlarged before it is translated.
        fill: The padding: "NEAREST" repeats the edge, and "CONSTANT" is zero.
    """

    def augment(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        count = tf.shape(images)[0]
        shifts = tf.random.stateless_uniform([count, 2], seed, -pixels, pixels + 1, tf.int32)
        translations = tf.cast(shifts, tf.float32) / zoom
        matrices = tf.eye(2, batch_shape=[count]) / zoom
        # Integer translations need no interpolation, which is most of the cost.
        interpolation = "NEAREST" if zoom == 1 else "BILINEAR"
        return _apply_affine(images, matrices, translations, interpolation, fill)

    return augment


def warp(
    degrees: float = 15.0,
    zoom: float = 1.35,
    distortion: float = 0.15,
    translation: float = 0.08,
    gamma: float = 2.0,
) -> Augment:
    """Return a random affine warp with gamma correction, for pixels in [0, 255].

    Args:
        degrees: The largest rotation.
        zoom: The largest zoom factor, in or out.
        distortion: The largest shear or stretch.
        translation: The largest translation, as a fraction of the image size.
        gamma: The largest exponent of the gamma correction, or its inverse.
    """

    def augment(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        noise = tf.random.stateless_uniform([tf.shape(images)[0], 9], seed, -1.0, 1.0)
        angle, scale, skew, offset, log_gamma = tf.split(noise, [1, 1, 4, 2, 1], axis=1)
        cos, sin = tf.cos(angle * math.radians(degrees)), tf.sin(angle * math.radians(degrees))
        matrices = (tf.concat([cos, -sin, sin, cos], axis=1) + distortion * skew) * zoom**scale
        translations = offset * translation * images.shape[1]
        images = _apply_affine(images, tf.reshape(matrices, [-1, 2, 2]), translations, "BILINEAR")
        exponents = gamma ** log_gamma[..., None, None]
        return 255 * tf.exp(tf.math.log(images / 255 + 1e-6) * exponents)

    return augment


def _apply_affine(
    images: tf.Tensor,
    matrices: tf.Tensor,
    translations: tf.Tensor,
    interpolation: str,
    fill: str = "NEAREST",
) -> tf.Tensor:
    """Sample each image at `matrix @ (position - centre) + centre + translation`."""
    height, width = images.shape[1:3]
    centre = tf.constant([(width - 1) / 2, (height - 1) / 2])
    offsets = centre + translations - tf.reduce_sum(matrices * centre, axis=-1)
    rows = tf.reshape(tf.concat([matrices, offsets[..., None]], axis=-1), [-1, 6])
    warped = tf.raw_ops.ImageProjectiveTransformV3(
        images=tf.cast(images, tf.float32),
        transforms=tf.pad(rows, [[0, 0], [0, 2]]),
        output_shape=[height, width],
        fill_value=0.0,
        interpolation=interpolation,
        fill_mode=fill,
    )
    return tf.ensure_shape(warped, images.shape)
