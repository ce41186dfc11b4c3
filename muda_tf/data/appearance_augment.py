"""Augmentation of a small image's appearance: its polarity, colours, background and sharpness."""

import functools

import numpy as np
import tensorflow as tf

from muda_tf.data.augment import shift
from muda_tf.data.pipeline import Augment

_RECOLOUR_PROBABILITY = 0.75
_TEXTURE_SIZE = 256
_DISC_COUNT = 1500


def restyle(
    base_augment: Augment,
    add_distractors: bool = False,
    invert: bool = False,
    recolour: bool = False,
    add_texture: bool = False,
    blur: bool = False,
) -> Augment:
    """Return random changes of appearance, for square images with pixels in [0, 255].

    Args:
        base_augment: An augmentation to apply before these, such as `warp()`.
        add_distractors: In half of the images, add parts of the previous image's foreground at
            the left and right edges.
        invert: In half of the images, invert the lightness, preserving the hues.
        recolour: Shuffle the channels, and map black and white to random colours. Without
            `invert`, the polarity is preserved.
        add_texture: Blend a random texture into the background.
        blur: Apply a Gaussian blur, with a deviation of up to 1/16 of the image size.
    """
    changes: list[tuple[bool, Augment]] = [
        (add_distractors, _add_distractors),
        (invert, _invert_lightness),
        (recolour, functools.partial(_randomize_colours, keep_polarity=not invert)),
        (add_texture, _add_texture),
        (blur, _apply_gaussian_blur),
    ]

    def augment(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        images = tf.cast(base_augment(images, seed), tf.float32)
        seeds = tf.random.split(seed, len(changes), alg="philox")
        for index, (is_enabled, change) in enumerate(changes):
            if is_enabled:
                images = change(images, seeds[index])
        return images

    return augment


def get_border_pixels(images: tf.Tensor) -> tf.Tensor:
    """Return the outermost pixels of each image, N x pixels x channels."""
    return tf.concat([images[:, 0], images[:, -1], images[:, 1:-1, 0], images[:, 1:-1, -1]], 1)


def refit(zoom: float = 1.0) -> Augment:
    """Return a rescaling by `zoom` and a random shift of 1 pixel, padded with the background."""
    translate = shift(1, zoom, fill="CONSTANT")

    def augment(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        images = tf.cast(images, tf.float32)
        background = estimate_background_colour(images)[:, None, None]
        return translate(images - background, seed) + background

    return augment


def estimate_background_colour(images: tf.Tensor) -> tf.Tensor:
    """Return the median of each image's border, N x channels."""
    pixels = get_border_pixels(images)
    return tf.sort(pixels, axis=1)[:, pixels.shape[1] // 2]


def _sample_uniform(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Return one uniform random number in [0, 1) for each image."""
    return tf.random.stateless_uniform([tf.shape(images)[0], 1, 1, 1], seed)


def _add_distractors(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    background = estimate_background_colour(images)[:, None, None]
    foregrounds = images - background
    distractors = tf.roll(foregrounds, [1, images.shape[2] // 2], axis=[0, 2])
    is_distractor = (_sample_uniform(images, seed) < 0.5) & (
        tf.abs(distractors) > tf.abs(foregrounds)
    )
    return tf.clip_by_value(background + tf.where(is_distractor, distractors, foregrounds), 0, 255)


def _invert_lightness(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    extremes = tf.reduce_max(images, -1, keepdims=True) + tf.reduce_min(images, -1, keepdims=True)
    return tf.where(_sample_uniform(images, seed) < 0.5, images + 255 - extremes, images)


def _randomize_colours(images: tf.Tensor, seed: tf.Tensor, keep_polarity: bool) -> tf.Tensor:
    count, channels = tf.shape(images)[0], images.shape[-1]
    noise = tf.random.stateless_uniform([4, count, channels], seed)
    order, black, white, selector = tf.unstack(noise)
    if keep_polarity:
        black, white = tf.minimum(black, white), tf.maximum(black, white)
    mixing = tf.one_hot(tf.argsort(order), channels) * (white - black)[:, None]
    pixels = tf.reshape(images, [count, -1, channels]) @ mixing + 255 * black[:, None]
    is_recoloured = selector[:, :1, None, None] < _RECOLOUR_PROBABILITY
    return tf.where(is_recoloured, tf.reshape(pixels, tf.shape(images)), images)


def _add_texture(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """A pixel's background weight is its similarity to the border's colour."""
    count = tf.shape(images)[0]
    boxes, opacity = tf.split(tf.random.stateless_uniform([count, 5], seed), [4, 1], axis=1)
    corners = 0.25 + 0.5 * boxes[:, :2]
    boxes = tf.concat([corners, corners + 0.5 * (boxes[:, 2:] - 0.5)], axis=1)
    texture = _generate_texture()[None, ..., : images.shape[-1]]
    textures = tf.image.crop_and_resize(
        texture, boxes, tf.zeros([count], tf.int32), images.shape[1:3]
    )
    difference = images - estimate_background_colour(images)[:, None, None]
    distance = tf.reduce_max(tf.abs(difference), axis=-1, keepdims=True)
    contrast = tf.reduce_max(distance, axis=[1, 2], keepdims=True)
    background_weight = tf.nn.relu(1 - 1.5 * tf.math.divide_no_nan(distance, contrast))
    # The texture is scaled by the foreground's contrast, so that it cannot hide the foreground.
    alpha = opacity[..., None, None] * contrast / 255 * background_weight
    return images + alpha * (textures - images)


def _apply_gaussian_blur(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Apply a different Gaussian to each image, as one matrix product along each axis."""
    positions = tf.linspace(0.0, 1.0, images.shape[1])
    deviations = (0.1 + 0.9 * _sample_uniform(images, seed)) / 16
    weights = tf.nn.softmax(-0.5 * tf.square((positions[:, None] - positions) / deviations))
    planes = tf.matmul(weights @ tf.transpose(images, [0, 3, 1, 2]), weights, transpose_b=True)
    return tf.transpose(planes, [0, 2, 3, 1])


@functools.cache
def _generate_texture() -> np.ndarray:
    """Return a dead-leaves texture: overlapping discs, with the statistics of a natural image."""
    rng = np.random.RandomState(0)  # NumPy guarantees that this stream never changes.
    rows, columns = np.ogrid[:_TEXTURE_SIZE, :_TEXTURE_SIZE]
    texture = np.full([_TEXTURE_SIZE, _TEXTURE_SIZE, 3], 128.0)
    for rank in range(1, _DISC_COUNT + 1):
        row, column = rng.uniform(0, _TEXTURE_SIZE, 2)
        radius = _TEXTURE_SIZE / 3 / np.sqrt(rank)
        disc = (rows - row) ** 2 + (columns - column) ** 2 < radius**2
        colour = rng.uniform(0, 255) + rng.normal(0, 40, 3)
        texture[disc] += rng.uniform(0.2, 1) * (colour - texture[disc])
    return np.clip(texture + rng.normal(0, 8, texture.shape), 0, 255).astype(np.float32)
