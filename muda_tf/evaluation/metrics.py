"""Metrics that need labels. SciPy and scikit-learn are slow to import, so they load on use."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from muda_tf.evaluation import risk_control
from muda_tf.evaluation.predictions import Predictions

_BINS = 15
_REQUIRED_ACCURACIES = (0.95, 0.99)
_MIN_PROBABILITY = 1e-12
_COVERAGES = (1.0, 0.9, 0.8, 0.7, 0.5, 0.25)


def compute_accuracy(predictions: Predictions, labels: np.ndarray) -> float:
    return float(np.mean(predictions.classes == labels))


def compute_wilson_interval(correct: int, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a proportion."""
    from scipy import stats

    interval = stats.binomtest(int(correct), int(count)).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


def find_confidence_thresholds(
    predictions: Predictions, labels: np.ndarray
) -> dict[str, dict[str, Any] | None]:
    """Return, for each required accuracy, the confidence from which it is certified, or None."""
    confidence, is_correct = predictions.confidence, predictions.classes == labels

    def describe_threshold(min_accuracy: float) -> dict[str, Any] | None:
        threshold = risk_control.find_confidence_threshold(confidence, is_correct, min_accuracy)
        if threshold is None:
            return None
        accepted = is_correct[confidence >= threshold]
        return {
            "confidence": threshold,
            "images": len(accepted),
            "share": len(accepted) / len(labels),
            "accuracy": float(accepted.mean()),
            "interval": compute_wilson_interval(accepted.sum(), len(accepted)),
        }

    return {str(accuracy): describe_threshold(accuracy) for accuracy in _REQUIRED_ACCURACIES}


def compute_confusion_matrix(predictions: Predictions, labels: np.ndarray) -> np.ndarray:
    """Return counts, with a row for each true class and a column for each predicted one."""
    from sklearn.metrics import confusion_matrix

    with _allow_many_classes():
        return confusion_matrix(labels, predictions.classes, labels=_list_classes(predictions))


def compute_precision_recall(
    predictions: Predictions, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's precision (NaN if never predicted) and recall (NaN if never labelled)."""
    from sklearn.metrics import precision_recall_fscore_support

    with _allow_many_classes():
        return precision_recall_fscore_support(
            labels,
            predictions.classes,
            labels=_list_classes(predictions),
            average=None,
            zero_division=np.nan,
        )[:2]


def compute_reliability_bins(
    predictions: Predictions, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean confidence, accuracy and count of each confidence bin that is not empty."""
    confidence = predictions.confidence
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    counts = np.bincount(bins)
    used = counts > 0
    means = [
        np.bincount(bins, x)[used] / counts[used]
        for x in (confidence, predictions.classes == labels)
    ]
    return means[0], means[1], counts[used]


def compute_calibration_error(predictions: Predictions, labels: np.ndarray) -> float:
    """Return the expected calibration error."""
    confidence, correct, counts = compute_reliability_bins(predictions, labels)
    return float(np.average(np.abs(confidence - correct), weights=counts))


def compute_log_loss(predictions: Predictions, labels: np.ndarray) -> float:
    from sklearn.metrics import log_loss

    clipped = np.maximum(predictions.probabilities.astype(np.float64), _MIN_PROBABILITY)
    normalized = clipped / clipped.sum(axis=1, keepdims=True)
    with _allow_many_classes():
        return float(log_loss(labels, normalized, labels=_list_classes(predictions)))


def compute_coverage_curve(predictions: Predictions, labels: np.ndarray) -> np.ndarray:
    """Entry i is the accuracy on the i + 1 most certain examples."""
    correct = (predictions.classes == labels)[np.argsort(predictions.uncertainty, kind="stable")]
    return np.cumsum(correct) / np.arange(1, len(labels) + 1)


def compute_metrics(
    predictions: Predictions, labels: np.ndarray, names: Sequence[str]
) -> dict[str, Any]:
    """Return every metric, ready for JSON.

    The `class_` entries are by class name, with None where the denominator is zero. Intervals
    are Wilson's, at 95%. `class_accuracy` is the earlier name of `class_recall`.
    """
    precision, recall = compute_precision_recall(predictions, labels)
    confusion = compute_confusion_matrix(predictions, labels)
    curve = compute_coverage_curve(predictions, labels)
    thresholds = find_confidence_thresholds(predictions, labels)
    sample = predictions.confidence, predictions.classes == labels

    def map_names_to_values(values: np.ndarray) -> dict[str, float | None]:
        return {n: None if np.isnan(v) else float(v) for n, v in zip(names, values, strict=True)}

    def map_names_to_intervals(totals: np.ndarray) -> dict[str, tuple[float, float] | None]:
        return {
            name: compute_wilson_interval(correct, total) if total else None
            for name, correct, total in zip(names, confusion.diagonal(), totals, strict=True)
        }

    return {
        "images": len(labels),
        "accuracy": compute_accuracy(predictions, labels),
        "accuracy_interval": compute_wilson_interval(
            int(np.sum(predictions.classes == labels)), len(labels)
        ),
        "confidence": float(predictions.confidence.mean()),
        "thresholds": thresholds,
        "thresholds_required_images": {
            key: risk_control.estimate_required_sample_count(*sample, float(key))
            for key, threshold in thresholds.items()
            if threshold is None
        },
        "mean_class_accuracy": float(np.nanmean(recall)),
        "calibration_error": compute_calibration_error(predictions, labels),
        "negative_log_likelihood": compute_log_loss(predictions, labels),
        "accuracy_at_coverage": {
            str(coverage): float(curve[max(round(coverage * len(curve)), 1) - 1])
            for coverage in _COVERAGES
        },
        "class_accuracy": map_names_to_values(recall),
        "class_precision": map_names_to_values(precision),
        "class_precision_interval": map_names_to_intervals(confusion.sum(axis=0)),
        "class_recall": map_names_to_values(recall),
        "class_recall_interval": map_names_to_intervals(confusion.sum(axis=1)),
        "confusion": confusion.tolist(),
    }


def compute_review_metrics(
    predictions: Predictions, review: np.ndarray, labels: np.ndarray, names: Sequence[str]
) -> dict[str, Any]:
    """Return counts that describe the `review` output. `labels` may include `UNKNOWN`.

    In `classes`, an image is `recalled` if it is labelled correctly or is reviewed.
    """
    is_correct = predictions.classes == labels
    return {
        "images": len(labels),
        "accepted": int(np.sum(~review)),
        "accepted_correct": int(np.sum(is_correct & ~review)),
        "classes": {
            name: {"images": int(mask.sum()), "recalled": int((is_correct | review)[mask].sum())}
            for label, name in enumerate(names)
            if (mask := labels == label).any()
        },
    }


def _list_classes(predictions: Predictions) -> np.ndarray:
    return np.arange(predictions.probabilities.shape[1])


@contextlib.contextmanager
def _allow_many_classes() -> Iterator[None]:
    """With under two labels a class, scikit-learn warns that they may be regression targets."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes", UserWarning)
        yield
