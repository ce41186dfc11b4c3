"""The verdict: whether to rely on a model, and what to do next."""

import dataclasses
import math
from typing import Any

from muda_tf.estimators.accuracy import AccuracyEstimate, update_with_labels
from muda_tf.evaluation.metrics import compute_wilson_interval
from muda_tf.storage import schemas

# A run is good if its whole range is above the first, and bad if its estimate is under the second.
GOOD_ACCURACY, BAD_ACCURACY = 0.75, 0.55
# A model is near chance if its skill, from 0 at chance to 1, is under this.
_NEAR_CHANCE_SKILL = 0.3
# With fewer images than these, one or two errors are the whole difference between verdicts.
_MIN_TARGET_SIZE, _MIN_SOURCE_VALIDATION_SIZE = 30, 6
_MIN_ADVISED_LABELS, _MAX_ADVISED_LABELS = 30, 300

type Counts = tuple[int, int]


def compute_verdict(
    estimate: AccuracyEstimate,
    num_classes: int,
    target_size: int,
    source: Counts | None = None,
    measured: Counts | None = None,
    warning: str | None = None,
) -> dict[str, Any]:
    """Return the entry in metrics.json.

    Args:
        estimate: From the label-free evidence.
        num_classes, target_size: Those of the task.
        source: The correct predictions on the source validation split, and its size.
        measured: The same for labelled target images, which outrank all other evidence.
        warning: A reason why the run cannot be good without labels.
    """
    advice = None
    if source and source[1] >= _MIN_SOURCE_VALIDATION_SIZE:
        source_accuracy, chance_accuracy = source[0] / source[1], 1 / num_classes
        if source_accuracy < chance_accuracy + _NEAR_CHANCE_SKILL * (1 - chance_accuracy):
            explanation = (
                "It is near chance on its own source: {} of {} held-out images right.".format(
                    *source
                )
            )
            accuracy, high = (
                min(source_accuracy, estimate.accuracy),
                compute_wilson_interval(*source)[1],
            )
            estimate = AccuracyEstimate(accuracy, 0, high, explanation)
            advice = (
                "Do not deploy it. Check the source's labels, and that its classes look different."
            )
    if target_size < _MIN_TARGET_SIZE:
        warning = warning or f"{target_size} target images are too few to estimate its accuracy."
    if warning and not advice:
        low = min(estimate.low, 1 / num_classes)
        estimate = dataclasses.replace(estimate, low=low, explanation=warning)
    if measured:
        estimate = update_with_labels(estimate, *measured)
    is_bad = (estimate.has_evidence and estimate.accuracy < BAD_ACCURACY) or (
        advice and not measured
    )
    status = "good" if estimate.low >= GOOD_ACCURACY else "bad" if is_bad else "unsure"
    return {
        "status": status,
        **schemas.ACCURACY_ESTIMATE.dump(estimate),
        "advice": advice if advice and is_bad else _advise(status, estimate, num_classes, measured),
        "measured": measured and _describe_measurement(*measured),
    }


def count_labels_needed(accuracy: float) -> int:
    """Return the random labels whose 95% interval would put this accuracy above `GOOD_ACCURACY`."""
    margin = max(accuracy - GOOD_ACCURACY, 1e-3)
    count = 1.96**2 * GOOD_ACCURACY * (1 - GOOD_ACCURACY) / margin**2
    return min(max(10 * math.ceil(count / 10), _MIN_ADVISED_LABELS), _MAX_ADVISED_LABELS)


def _advise(
    status: str, estimate: AccuracyEstimate, num_classes: int, measured: Counts | None
) -> str:
    if status == "good":
        return (
            "Use it."
            if measured
            else "Use it. To confirm the figure, label images with `muda suggest`."
        )
    count = max(_MIN_ADVISED_LABELS, math.ceil(2.5 * num_classes))
    if measured and estimate.accuracy > GOOD_ACCURACY:
        count = max(count_labels_needed(estimate.accuracy) - measured[1], 10)
    more = "more " if measured else ""
    step = f"Label {count} {more}images with `muda suggest --count {count}`, "
    step += "and adapt again with --labels."
    return f"Do not deploy it. {step}" if status == "bad" else step


def _describe_measurement(correct: int, count: int) -> dict[str, Any]:
    return {
        "correct": correct,
        "images": count,
        "interval": compute_wilson_interval(correct, count),
    }
