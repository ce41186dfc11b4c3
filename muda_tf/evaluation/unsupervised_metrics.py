"""Metrics that need no target labels, and the collapse test that uses them.

Uncertainty is not among them: it is zero for a constant prediction, whether one-hot or uniform.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from muda_tf.evaluation.predictions import Predictions


class UnsupervisedMetrics(NamedTuple):
    """A model's predictions on the target, and its accuracy on the source validation split."""

    target: Predictions
    source_accuracy: float | None


def compute_class_distribution(predictions: Predictions) -> np.ndarray:
    """Return the fraction of the inputs that is assigned to each class."""
    counts = np.bincount(predictions.classes, minlength=predictions.probabilities.shape[1])
    return counts / counts.sum()


def count_effective_classes(predictions: Predictions) -> float:
    """Return the exponential of the entropy of the predicted class distribution."""
    return float(np.exp(entr(compute_class_distribution(predictions)).sum()))


def compute_mutual_information(predictions: Predictions) -> float:
    """Return that of input and prediction, in nats. It is high if confident and varied."""
    probabilities = predictions.probabilities.astype(np.float64)
    return float(entr(probabilities.mean(axis=0)).sum() - entr(probabilities).sum(axis=1).mean())


def compute_changed_fraction(before: Predictions, after: Predictions) -> float:
    return float(np.mean(before.classes != after.classes))


@dataclasses.dataclass(frozen=True)
class CollapseDetector:
    """Compares a model with an earlier state of itself.

    Args:
        max_source_drop: The largest permitted fall in source validation accuracy.
        min_new_errors: The new source validation errors below which a fall is sampling noise.
        min_class_ratio: The fraction of the effective number of classes that must remain.
        min_information_ratio: The fraction of the mutual information that must remain.
    """

    max_source_drop: float = 0.1
    min_new_errors: float = 2.5
    min_class_ratio: float = 0.4
    min_information_ratio: float = 0.8

    def detect(
        self, before: UnsupervisedMetrics, after: UnsupervisedMetrics, source_count: int = 0
    ) -> str | None:
        """Return a description of the collapse, or None. `source_count` is the split's size."""
        old, new = before.source_accuracy, after.source_accuracy
        if source_count and old is not None and new is not None:  # noqa: SIM102
            if old - new > max(self.max_source_drop, self.min_new_errors / source_count):
                return f"its held-out source accuracy fell from {old:.1%} to {new:.1%}"
        if not np.isfinite(after.target.probabilities).all():
            return "its predictions are not finite"
        old, new = count_effective_classes(before.target), count_effective_classes(after.target)
        if new < self.min_class_ratio * old:
            return f"its predictions narrowed from {old:.1f} effective classes to {new:.1f}"
        old, new = map(compute_mutual_information, (before.target, after.target))
        if new < self.min_information_ratio * old - 0.01:
            return f"its information score fell from {old:.2f} to {new:.2f}"
        return None
