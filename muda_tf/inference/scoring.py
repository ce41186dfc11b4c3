"""Scoring a model on labelled images."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from muda_tf.data.labels import encode_labels
from muda_tf.data.task import UNKNOWN
from muda_tf.errors import UserError
from muda_tf.estimators.review import ReviewThresholds
from muda_tf.evaluation import metrics
from muda_tf.evaluation.result import PredictionResult
from muda_tf.inference.labelled_inputs import collect_labelled


@dataclasses.dataclass(frozen=True)
class LabelledPredictions:
    """A model's result on labelled images, with a label, or `UNKNOWN`, for each row."""

    result: PredictionResult
    labels: np.ndarray
    is_trained_on: np.ndarray

    @property
    def is_usable(self) -> np.ndarray:
        return self.result.readable & ~self.is_trained_on

    def describe_exclusions(self) -> dict[str, Any]:
        """Return the count of training images, and the unreadable files with their errors."""
        errors = enumerate(zip(self.result.paths, self.result.errors, strict=True))
        return {
            "trained_on": int(self.is_trained_on.sum()),
            "skipped": {path or f"row {row}": error for row, (path, error) in errors if error},
        }


def predict_labelled(
    predict: Callable[[Any], PredictionResult],
    class_names: list[str],
    training_hashes: Collection[str],
    images: Any,
) -> LabelledPredictions:
    """Predict any input of `iterate_labelled`.

    Raises:
        UserError: If no image is readable, of a known class and not trained on.
    """
    inputs, names = collect_labelled(images, class_names)
    domain, _ = encode_labels([("", name) for name in names], class_names)
    location = images if isinstance(images, str | Path) else "the labelled data"
    result = predict(inputs)
    if not result.readable.any():
        raise UserError(
            f"No image in {location} can be read. {result.paths[0] or 'Row 0'}: {result.errors[0]}"
        )
    is_trained_on = np.array(
        [any(content_id in training_hashes for content_id in ids) for ids in result.content_ids]
    )
    labelled = LabelledPredictions(result, domain.labels, is_trained_on)
    if (labelled.is_usable & (domain.labels != UNKNOWN)).any():
        return labelled
    if is_trained_on.any():
        raise UserError(
            f"The model was trained on every image in {location}, so they say nothing of its "
            "accuracy. Label other images."
        )
    raise UserError(
        f"No image in {location} is of one of the model's classes. Label some that are."
    )


def score_predictions(labelled: LabelledPredictions) -> dict[str, Any]:
    """Return every metric, on the images of known classes that were not trained on.

    `unknown` and, for a calibrated model, `review` describe the outputs of those names.
    """
    result, labels, is_usable = labelled.result, labelled.labels, labelled.is_usable
    is_known, is_ood = is_usable & (labels != UNKNOWN), is_usable & (labels == UNKNOWN)
    names, predictions = result.class_names, result.predictions
    scores = {
        **metrics.compute_metrics(predictions.select(is_known), labels[is_known], names),
        "unknown": {
            "strangers": int(is_ood.sum()),
            "strangers_flagged": int(result.unknown[is_ood].sum()),
            "known_flagged": int(result.unknown[is_known].sum()),
        },
        **labelled.describe_exclusions(),
    }
    if result.review is not None:
        scores["review"] = metrics.compute_review_metrics(
            predictions.select(is_usable), result.review[is_usable], labels[is_usable], names
        )
    return scores


def fit_review_thresholds(
    labelled: LabelledPredictions, min_recall: Mapping[str, float], min_accuracy: float | None
) -> tuple[ReviewThresholds, dict[str, Any]]:
    """Return the thresholds, and a description of the sample. Duplicates count once."""
    result, usable_rows = labelled.result, np.flatnonzero(labelled.is_usable)
    by_content = {result.content_ids[row][:1] or row: row for row in usable_rows}
    rows, names = np.array(list(by_content.values())), result.class_names
    predictions, labels = result.predictions.select(rows), labelled.labels[rows]
    outputs = predictions.probabilities, result.unknown[rows]
    thresholds = ReviewThresholds.fit(*outputs, labels, names, min_recall, min_accuracy)
    review = thresholds.apply(*outputs, names)
    return thresholds, {
        "review": metrics.compute_review_metrics(predictions, review, labels, names),
        "duplicates": len(usable_rows) - len(rows),
        **labelled.describe_exclusions(),
    }
