"""The `review` output: which predictions to hand to a person, to meet a recall or an accuracy."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from muda_tf.errors import UserError, translate_read_errors
from muda_tf.evaluation import risk_control
from muda_tf.storage import schemas
from muda_tf.storage.files import read_json, write_json
from muda_tf.storage.run_directory import RunDirectory

_log = logging.getLogger(__name__)
# A class threshold that no probability reaches.
_UNREACHABLE = 2.0
# Lowers a class threshold, so that rounding in another runtime keeps the image that defines it.
_ROUNDING_FACTOR = 0.999


@dataclasses.dataclass(frozen=True)
class ReviewThresholds:
    """The requirements given to `calibrate`, and the thresholds that meet them.

    Attributes:
        min_recall: By class name, the fraction of its images to label correctly or to review.
        min_accuracy: The accuracy of the predictions that are not reviewed, if one is required.
        class_thresholds: By class name, the probability from which another label is reviewed.
            A class whose recall is certified without review is absent.
        min_confidence: The confidence below which a prediction is reviewed.
    """

    min_recall: dict[str, float]
    min_accuracy: float | None
    class_thresholds: dict[str, float]
    min_confidence: float = 0.0

    @classmethod
    def fit(
        cls,
        probabilities: np.ndarray,
        unknown: np.ndarray,
        labels: np.ndarray,
        class_names: Sequence[str],
        min_recall: Mapping[str, float],
        min_accuracy: float | None,
    ) -> Self:
        """Return thresholds under which each requirement holds with 95% confidence.

        Args:
            probabilities: N x K, for a random sample of images that the model was not trained on.
            unknown: The model's flag of that name, for each image.
            labels: Indices into `class_names`, or `UNKNOWN`, which no prediction matches.
            class_names: In the order of the columns.
            min_recall: See the attribute.
            min_accuracy: See the attribute.

        Raises:
            UserError: If the labels cannot certify a requirement. It says how many are needed.
        """
        min_recall = {name: float(value) for name, value in min_recall.items()}
        required = {
            class_names.index(name): risk_control.compute_min_sample_count(value)
            for name, value in min_recall.items()
        }
        _require_class_counts(labels, required, class_names, min_recall)
        for_recall, for_accuracy = _split_sample(labels, required, min_accuracy is not None)
        class_thresholds = {}
        for name, value in min_recall.items():
            label = class_names.index(name)
            rows = for_recall[labels[for_recall] == label]
            is_recalled = (probabilities[rows].argmax(axis=1) == label) | unknown[rows]
            scores = np.where(is_recalled, _UNREACHABLE, probabilities[rows, label])
            threshold = risk_control.find_recall_threshold(scores, value)
            assert threshold is not None
            if threshold < _UNREACHABLE:
                class_thresholds[name] = threshold * _ROUNDING_FACTOR
        thresholds = cls(min_recall, None, class_thresholds)
        if min_accuracy is None:
            return thresholds
        is_reviewed = thresholds.apply(probabilities, unknown, class_names)
        rows = for_accuracy[~is_reviewed[for_accuracy]]
        min_confidence = _fit_min_confidence(probabilities[rows], labels, rows, min_accuracy)
        return cls(min_recall, float(min_accuracy), class_thresholds, min_confidence)

    def apply(
        self, probabilities: Any, unknown: Any, class_names: Sequence[str], ops: Any = np
    ) -> Any:
        """Return `compute_review` for probabilities whose columns are `class_names`."""
        by_column = [self.class_thresholds.get(name, _UNREACHABLE) for name in class_names]
        thresholds = np.array(by_column, np.float32)
        return compute_review(probabilities, unknown, thresholds, self.min_confidence, ops)


def compute_review(
    probabilities: Any, unknown: Any, class_thresholds: Any, min_confidence: float, ops: Any = np
) -> Any:
    """Return whether each image needs review, in the namespace `ops`: NumPy or Keras.

    It does if it is `unknown`, if its confidence is below `min_confidence`, or if a class other
    than its label has a probability of at least that class's entry in `class_thresholds`.
    """
    # Keras's `argmax` does not convert to LiteRT. In a tie, either class may be the other one.
    confidence = ops.max(probabilities, axis=1, keepdims=True)
    is_tied = ops.sum(probabilities >= confidence, axis=1, keepdims=True) > 1
    is_rival = ((probabilities < confidence) | is_tied) & (probabilities >= class_thresholds)
    return unknown | ops.any(is_rival | (confidence < min_confidence), axis=1)


def validate_requirements(
    class_names: Sequence[str], min_recall: Mapping[str, float], min_accuracy: float | None
) -> None:
    """Raise `UserError` unless there is a requirement, and each is a fraction for a known class."""
    if not isinstance(min_recall, Mapping):
        raise UserError(f"`min_recall` must map class names to fractions. Received: {min_recall}.")
    if not min_recall and min_accuracy is None:
        raise UserError("Give --min_recall CLASS=0.95, --min_accuracy 0.95, or both.")
    for name in min_recall:
        if name not in class_names:
            raise UserError(
                f"`min_recall` names {name!r}, which is not a class. The classes begin "
                f"{list(class_names[:10])}."
            )
    values = [("min_recall", value) for value in min_recall.values()]
    values += [] if min_accuracy is None else [("min_accuracy", min_accuracy)]
    for parameter, value in values:
        if not (isinstance(value, float | np.floating) and 0 < value < 1):
            raise UserError(
                f"`{parameter}` must be above 0 and below 1, such as 0.95. Received: {value!r}."
            )


def save_review_thresholds(thresholds: ReviewThresholds, run: RunDirectory) -> None:
    """Store the thresholds with the digest of the run's model, for which alone they hold."""
    record = schemas.REVIEW_THRESHOLDS.dump(thresholds)
    write_json(run.thresholds_file, {"model_digest": run.metrics["model_digest"], **record})


def load_review_thresholds(run: RunDirectory) -> ReviewThresholds | None:
    """Return the thresholds of the run's current model, or None if it has not been calibrated."""
    if not run.thresholds_file.exists():
        return None
    try:
        with translate_read_errors(run.thresholds_file):
            record = read_json(run.thresholds_file)
            digest = record["model_digest"]
            thresholds = schemas.REVIEW_THRESHOLDS.load(ReviewThresholds, record)
    except UserError as error:
        raise UserError(f"{error}. Delete it, and run `muda calibrate` again.") from error
    if digest == run.metrics["model_digest"]:
        return thresholds
    _log.warning(
        "The model has changed since %s was written, so there is no `review` output. "
        "Run `muda calibrate` again.",
        run.thresholds_file,
    )
    return None


def _require_class_counts(
    labels: np.ndarray,
    required: Mapping[int, int],
    class_names: Sequence[str],
    min_recall: Mapping[str, float],
) -> None:
    shortfalls = [
        f"min_recall={min_recall[class_names[label]]:g} needs at least {min_count} images of "
        f"{class_names[label]!r}, and there are {count}"
        for label, min_count in required.items()
        if (count := np.sum(labels == label)) < min_count
    ]
    if shortfalls:
        raise UserError(f"Too few labels: {'; '.join(shortfalls)}. Label more, or require less.")


def _split_sample(
    labels: np.ndarray, required: Mapping[int, int], needs_accuracy: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices that set the class thresholds, and those that set `min_confidence`.

    Class thresholds are placed to catch the errors in their sample, so accuracy is tested on
    other images. They take half, or as many more as gives each class its `required` count.
    """
    order = np.random.default_rng(0).permutation(len(labels))
    if not (required and needs_accuracy):
        return order, order
    ends = [np.flatnonzero(labels[order] == label)[n - 1] + 1 for label, n in required.items()]
    split_index = max(len(labels) // 2, *ends)
    return order[:split_index], order[split_index:]


def _fit_min_confidence(
    probabilities: np.ndarray, labels: np.ndarray, rows: np.ndarray, min_accuracy: float
) -> float:
    """`probabilities` are those of `rows`, the indices into `labels` that can be tested."""
    sample = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels[rows]
    threshold = risk_control.find_confidence_threshold(*sample, min_accuracy)
    if threshold is not None:
        return threshold
    observed = f"{sample[1].sum()} of {len(rows)} predictions are correct"
    if len(rows) < len(labels):
        observed += f" ({len(labels) - len(rows)} more are unknown, or are used by min_recall)"
    required_count = risk_control.estimate_required_sample_count(*sample, min_accuracy)
    if required_count is None:
        raise UserError(
            f"No confidence threshold reaches min_accuracy={min_accuracy:g}: {observed}, and the "
            "most confident are not accurate enough. Require less, or adapt with --labels."
        )
    raise UserError(
        f"Too few labels for min_accuracy={min_accuracy:g}: {observed}, and at this error rate "
        f"about {required_count} are needed. Label more, or require less."
    )
