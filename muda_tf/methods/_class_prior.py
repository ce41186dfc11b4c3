"""The class prior towards which the target predictions are regularised.

Without one, predictions collapse to a few classes. A uniform prior corrects a biased model, but
harms an accurate one on a class-imbalanced target. The error of the predicted distribution is at
most the error rate, so the prior is uniform only if errors can explain the predicted imbalance.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

# Under covariate shift, the error rate is up to about 3 times (1 - mean confidence).
_OVERCONFIDENCE = 3.0
# Above this, a weak model on balanced classes resembles a good one on half of the classes.
_MAX_ERROR_RATE = 0.4
_DOMINANCE_THRESHOLD = 0.6


def estimate_class_prior(views: Sequence[np.ndarray]) -> np.ndarray:
    """Return a uniform or the predicted distribution, from each view's N x K probabilities."""
    first, *others = views
    counts = np.bincount(first.argmax(axis=1), minlength=first.shape[1]) + 0.1
    predicted = counts / counts.sum()
    confidence = first.max(axis=1).mean()
    disagreements = [np.mean(first.argmax(axis=1) != other.argmax(axis=1)) for other in others]
    error_rate = min(_OVERCONFIDENCE * (1 - confidence), _MAX_ERROR_RATE, *disagreements)
    return (
        np.full_like(predicted, 1 / len(counts))
        if compute_imbalance(predicted) < error_rate
        else predicted
    )


def compute_imbalance(prior: np.ndarray | tf.Tensor) -> tf.Tensor:
    """Return the normalised L1 distance from uniform: 0 if uniform, and 1 for a single class."""
    uniform = 1 / prior.shape[0]
    return tf.reduce_sum(tf.abs(prior - uniform)) / (2 - 2 * uniform)


def is_dominated(prior: np.ndarray | tf.Tensor) -> tf.Tensor:
    """Return whether a few classes hold most of the target."""
    return compute_imbalance(prior) > _DOMINANCE_THRESHOLD


def compute_prior_loss(probabilities: tf.Tensor, prior: tf.Tensor) -> tf.Tensor:
    """Return the KL divergence of a batch's mean prediction from `prior`."""
    mean = tf.reduce_mean(probabilities, axis=0)
    return tf.reduce_sum(mean * tf.math.log((mean + 1e-8) / prior))
