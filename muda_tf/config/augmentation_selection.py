"""Selecting the settings of base/adapt_small.gin for a user's small images.

An appearance attribute is randomised in training if the target has values outside the source's
range, and the attribute does not predict the class in the source.
"""

import dataclasses

import numpy as np
import tensorflow as tf
from sklearn.linear_model import RidgeClassifier

from muda_tf.data.appearance_augment import estimate_background_colour, get_border_pixels

_BATCH_SIZE = 64
# Adaptation takes this many epochs of the larger domain, within these bounds in steps.
_EPOCH_COUNT, _MIN_STEPS, _MAX_STEPS = 30, 600, 3000
# Every attribute has a range of about 1. The smallest visible difference, and a large one.
_VISIBLE_DIFFERENCE, _LARGE_DIFFERENCE = 0.03, 0.1
# The fraction of a domain that justifies an augmentation, and the fraction treated as outliers.
_MIN_SHIFTED_FRACTION, _OUTLIER_FRACTION = 0.1, 0.02
_FOREGROUND_PIXEL_COUNT = 20
_MIN_CENTRED_FRACTION = 0.8


@dataclasses.dataclass(frozen=True)
class _Appearance:
    """Shape-independent attributes, each with one row for each image.

    Attributes:
        polarity: 1 for light on dark, and -1 for dark on light.
        colour: The chroma of the foreground, of the most saturated pixels and of the background.
        background: Its clutter and its chroma.
        clutter: The background's variation, as a fraction of the foreground's contrast.
        sharpness: The largest gradient, as a fraction of that contrast.
        centring: The fraction of the foreground that is in the middle half of the width.
    """

    polarity: np.ndarray
    colour: np.ndarray
    background: np.ndarray
    clutter: np.ndarray
    sharpness: np.ndarray
    centring: np.ndarray


def select_small_image_settings(
    source: np.ndarray, labels: np.ndarray, target: np.ndarray, image_size: int, image_count: int
) -> dict[str, object]:
    """Return the values for base/adapt_small.gin, by setting name.

    Args:
        source: A sample of uint8 RGB images, of every class.
        labels: The class of each.
        target: A sample of the target, in the same form.
        image_size: The smaller of the domains' median image sizes, before sampling.
        image_count: The number of images in the larger domain.
    """
    source_appearance, target_appearance = _measure_appearance(source), _measure_appearance(target)

    def should_randomize(source_values: np.ndarray, target_values: np.ndarray) -> bool:
        return _is_out_of_range(source_values, target_values) and not _predicts_class(
            source_values, labels
        )

    ignore_colour = should_randomize(source_appearance.colour, target_appearance.colour)
    if ignore_colour:  # Greyscale conversion is exactly invariant to it.
        use_colour = _has_colour(target) and (
            _loses_contrast_in_greyscale(source) or _loses_contrast_in_greyscale(target)
        )
    else:  # Colour that only one domain has cannot transfer.
        use_colour = _has_colour(source) and _has_colour(target)
    # Only a uniform background can be segmented, and so be replaced.
    is_uniform = bool(np.median(source_appearance.clutter) < _LARGE_DIFFERENCE)
    add_texture = is_uniform and should_randomize(
        source_appearance.background, target_appearance.background
    )
    # Distractors go at the edges, so the labelled foreground must be central.
    is_centred = bool(np.median(source_appearance.centring) > _MIN_CENTRED_FRACTION)
    invert = should_randomize(source_appearance.polarity, target_appearance.polarity)
    # The linear model's estimate of the class prior is unreliable under an appearance shift.
    has_shift = invert or ignore_colour or add_texture
    is_balanced = not has_shift and _is_class_balanced(source, labels, target)
    min_class_sharpness = _compute_class_quantiles(source_appearance.sharpness, labels, 0.5).min()
    blur = bool(np.median(target_appearance.sharpness) < min_class_sharpness - _LARGE_DIFFERENCE)
    return {
        "compact_network.size": 32 if image_size <= 40 else 48,
        "compact_network.channels": 3 if use_colour else 1,
        "compact_network.lopsided": not is_balanced,
        "STEPS": min(max(_EPOCH_COUNT * image_count // _BATCH_SIZE, _MIN_STEPS), _MAX_STEPS),
        "restyle.invert": invert,
        "restyle.recolour": ignore_colour and use_colour,
        "restyle.backdrop": add_texture,
        "source/restyle.crowd": add_texture and is_centred,
        "source/restyle.blur": blur,
    }


def _is_out_of_range(source_values: np.ndarray, target_values: np.ndarray) -> bool:
    """Return whether many target images lie well outside the source's range, in any column."""
    low, high = np.quantile(source_values, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], axis=0)
    outside = (target_values < low - _LARGE_DIFFERENCE) | (target_values > high + _LARGE_DIFFERENCE)
    return bool(outside.any(axis=1).mean() > _MIN_SHIFTED_FRACTION)


def _predicts_class(values: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether, in any column, the interquartile ranges of two classes are separated."""
    lower, upper = (_compute_class_quantiles(values, labels, q) for q in (0.25, 0.75))
    return bool(np.any(lower.max(axis=0) - upper.min(axis=0) > _VISIBLE_DIFFERENCE))


def _compute_class_quantiles(values: np.ndarray, labels: np.ndarray, q: float) -> np.ndarray:
    return np.array([np.quantile(values[labels == k], q, axis=0) for k in np.unique(labels)])


def _is_class_balanced(source: np.ndarray, labels: np.ndarray, target: np.ndarray) -> bool:
    """Return whether no class dominates the predictions of a linear model on edge features."""
    model = RidgeClassifier(alpha=0.1, class_weight="balanced")
    model.fit(_compute_edge_features(source), labels)
    _, counts = np.unique(model.predict(_compute_edge_features(target)), return_counts=True)
    # Errors hide much of a dominant class, so the threshold is the geometric mean of 1 / K and 1.
    return bool(counts.max() / len(target) < len(model.classes_) ** -0.5)


def _compute_edge_features(images: np.ndarray) -> np.ndarray:
    """Return unit vectors of the gradient magnitudes in four directions, on a 6 x 6 grid."""
    dy, dx = np.gradient(images.mean(axis=-1, dtype=np.float32), axis=(1, 2))
    magnitudes = np.abs(np.stack([dy, dx, dy + dx, dy - dx], axis=-1))
    with tf.device("CPU"):  # The antialiased resize has no GPU kernel.
        cells = tf.image.resize(magnitudes, (6, 6), antialias=True).numpy()
        return tf.math.l2_normalize(cells.reshape(len(images), -1), axis=1).numpy()


def _has_colour(images: np.ndarray) -> bool:
    return bool(np.ptp(images, axis=-1).any())


def _loses_contrast_in_greyscale(images: np.ndarray) -> bool:
    """Return whether greyscale halves the best channel's contrast, other than in outliers."""
    pixels = images.astype(np.float32)
    grey_contrast = tf.image.rgb_to_grayscale(pixels).numpy().std(axis=(1, 2, 3))
    best_contrast = pixels.std(axis=(1, 2)).max(axis=-1)
    return bool(np.mean(grey_contrast < best_contrast / 2) > _OUTLIER_FRACTION)


def _measure_appearance(images: np.ndarray) -> _Appearance:
    """The background is estimated from the border. The foreground differs most from it."""
    images = images.astype(np.float32) / 255
    background = estimate_background_colour(images).numpy()
    difference = images - background[:, None, None]
    distance = np.abs(difference).max(axis=-1)
    foreground = _average_top_pixels(images, distance)
    saturated = _average_top_pixels(images, np.ptp(difference, axis=-1))
    contrast = distance.max(axis=(1, 2)) + 1 / 255
    clutter = np.median(get_border_pixels(distance), axis=1) / contrast
    columns = np.square(distance).sum(axis=1) + 1e-6
    quarter = columns.shape[1] // 4
    return _Appearance(
        polarity=np.sign((foreground - background).sum(axis=1, keepdims=True)),
        colour=np.hstack(
            [_compute_chroma(foreground), _compute_chroma(saturated), _compute_chroma(background)]
        ),
        # Even a background of pure noise has a clutter of only about a third.
        background=np.column_stack([3 * clutter, _compute_chroma(background)]),
        clutter=clutter,
        sharpness=2 * np.hypot(*np.gradient(images, axis=(1, 2))).max(axis=(1, 2, 3)) / contrast,
        centring=columns[:, quarter:-quarter].sum(axis=1) / columns.sum(axis=1),
    )


def _average_top_pixels(images: np.ndarray, scores: np.ndarray) -> np.ndarray:
    order = np.argsort(scores.reshape(len(images), -1), kind="stable")
    indices = order[:, -_FOREGROUND_PIXEL_COUNT:, None]
    return np.take_along_axis(images.reshape(len(images), -1, 3), indices, axis=1).mean(axis=1)


def _compute_chroma(colours: np.ndarray) -> np.ndarray:
    return colours - colours.mean(axis=-1, keepdims=True)
