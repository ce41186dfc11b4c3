"""Whether a new model is shown to be no worse than the served one. Confidence is never used.

Two models differ in accuracy only on their disagreements. One without a label counts against the
new model, as far as the labelled disagreements leave that possible.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

# The largest decreases that the evidence may leave possible, on each target.
MAX_ACCURACY_DECREASE, MAX_RECALL_DECREASE = 0.05, 0.15
MIN_IMAGE_COUNT = 20
# Without the served model's own target, a class with fewer images than this is untested.
MIN_CLASS_IMAGE_COUNT = 5
_SIGNIFICANCE_LEVEL = 0.05
_MAX_CLASSES_NAMED = 5


@dataclasses.dataclass(frozen=True)
class PairedPredictions:
    """Class names for the images of one target, as string arrays in which "" means absent.

    Attributes:
        served, new: The predictions of the two models.
        labels: The true classes.
        teacher: The predictions of an ensemble whose accuracy has independent support.
    """

    paths: np.ndarray
    served: np.ndarray
    new: np.ndarray
    labels: np.ndarray
    teacher: np.ndarray


@dataclasses.dataclass(frozen=True)
class TargetComparison:
    """The two models on one target.

    Attributes:
        labelled_count: The disagreements that have a label.
        served_correct, new_correct: On how many of those each model is correct.
        min_accuracy_change: A lower bound on the new accuracy less the served accuracy.
        recall_decreases: By class, an upper bound on the decrease, where it exceeds the limit.
        class_image_counts: By class, the images labelled as it, or else predicted so by both.
        paths_to_label: The unlabelled disagreements behind each bound that exceeds its limit.
    """

    image_count: int
    disagreement_count: int
    labelled_count: int
    served_correct: int
    new_correct: int
    min_accuracy_change: float
    recall_decreases: dict[str, float]
    class_image_counts: dict[str, int]
    paths_to_label: list[str]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The outcome over all targets.

    Attributes:
        targets: Under "new" and, if there are any, "previous".
        rejection_reason: Why the new model must not replace the served one, or None.
        paths_to_label: The images whose labels would settle it, in random order.
    """

    targets: dict[str, TargetComparison]
    rejection_reason: str | None
    paths_to_label: list[str]


def compare_models(
    pairs: dict[str, PairedPredictions],
    required_classes: Sequence[str] = (),
    min_new_accuracy: float = 0.0,
) -> Comparison:
    """Return whether the evidence permits replacing the served model.

    Args:
        pairs: Under "new", and "previous" if there are previous targets.
        required_classes: Those that must each be represented among the images.
        min_new_accuracy: A lower bound on the new model's accuracy on the new target.
    """
    targets = {
        name: _compare_on_target(pair, min_new_accuracy if name == "new" else 0.0)
        for name, pair in pairs.items()
    }
    paths = [path for target in targets.values() for path in target.paths_to_label]
    if reason := _check_image_counts(targets):
        return Comparison(targets, reason, [])
    if reason := _check_labelled_disagreements(targets):
        paths = [path for pair in pairs.values() for path in pair.paths[_mask_unresolved(pair)]]
    reason = reason or _check_bounds(targets) or _check_class_coverage(targets, required_classes)
    shuffled = np.random.default_rng(0).permutation([path for path in paths if path])
    return Comparison(targets, reason, shuffled.tolist())


def _mask_unresolved(pair: PairedPredictions) -> np.ndarray:
    return (pair.served != pair.new) & (pair.labels == "")


def _compare_on_target(pair: PairedPredictions, min_new_accuracy: float) -> TargetComparison:
    is_unresolved, image_count = _mask_unresolved(pair), len(pair.paths)
    is_resolved = (pair.served != pair.new) & ~is_unresolved
    labelled_count, unresolved_count = int(is_resolved.sum()), int(is_unresolved.sum())
    losses = int(np.sum(is_resolved & (pair.served == pair.labels)))
    wins = int(np.sum(is_resolved & (pair.new == pair.labels)))
    win_rate, loss_rate = (
        _bound_rate(wins, labelled_count)[0],
        _bound_rate(losses, labelled_count)[1],
    )
    unresolved_gain = unresolved_count * (win_rate - loss_rate)
    if losses > wins:  # Labels outrank the estimate and the teacher.
        pair = dataclasses.replace(pair, teacher=np.full(image_count, ""))
    else:  # At worst, all of the new model's errors are on these images.
        max_errors = (1 - min_new_accuracy) * image_count
        unresolved_gain = max(unresolved_gain, unresolved_count - 2 * max_errors)
    min_change = (wins - losses + unresolved_gain) / max(image_count, 1)
    classes = np.where(pair.labels != "", pair.labels, np.where(is_unresolved, "", pair.new))
    class_counts = {name: int(np.sum(classes == name)) for name in np.unique(pair.served).tolist()}
    decreases = {
        name: decrease
        for name, count in class_counts.items()
        if (decrease := _bound_recall_decrease(pair, name, count)) > MAX_RECALL_DECREASE
    }
    is_relevant = np.isin(pair.served, list(decreases)) | np.isin(pair.new, list(decreases))
    to_label = is_unresolved & (is_relevant | (min_change < -MAX_ACCURACY_DECREASE))
    return TargetComparison(
        image_count=image_count,
        disagreement_count=labelled_count + unresolved_count,
        labelled_count=labelled_count,
        served_correct=losses,
        new_correct=wins,
        min_accuracy_change=min_change,
        recall_decreases=decreases,
        class_image_counts=class_counts,
        paths_to_label=pair.paths[to_label].tolist(),
    )


def _bound_recall_decrease(pair: PairedPredictions, name: str, undisputed_count: int) -> float:
    """Return an upper bound on a class's decrease in recall. A net loss of one image is noise."""
    is_labelled, is_member = pair.labels != "", pair.labels == name
    is_served, is_new = pair.served == name, pair.new == name
    is_removed, is_added = is_served & ~is_new, is_new & ~is_served
    is_open = is_removed & ~is_labelled
    open_count = float(is_open.sum())
    # The new model learns from the teacher, so both may miss a class. Only labels excuse that.
    if 2 * is_new.sum() >= is_served.sum():
        has_vote = is_open & (pair.teacher != "")
        opposed_count, vote_count = np.sum(has_vote & (pair.teacher != pair.new)), has_vote.sum()
        max_opposed_rate = _bound_rate(opposed_count, vote_count)[1]
        open_count = opposed_count + (open_count - vote_count) * max_opposed_rate
    losses, wins = np.sum(is_removed & is_member), np.sum(is_added & is_member)
    max_losses = open_count * _bound_rate(losses, np.sum(is_removed & is_labelled))[1]
    min_win_rate = _bound_rate(wins, np.sum(is_added & is_labelled))[0]
    min_wins = np.sum(is_added & ~is_labelled) * min_win_rate
    net_loss = losses + max_losses - wins - min_wins
    return float(net_loss / (undisputed_count + max_losses + min_wins)) if net_loss > 1 else 0.0


def _bound_rate(count: int, total: int) -> tuple[float, float]:
    """Return Clopper and Pearson's one-sided lower and upper bounds on a proportion."""
    from scipy.special import betaincinv  # Slow to import.

    low = betaincinv(count, total - count + 1, _SIGNIFICANCE_LEVEL) if count else 0
    high = betaincinv(count + 1, total - count, 1 - _SIGNIFICANCE_LEVEL) if count < total else 1
    return float(low), float(high)


def _check_image_counts(targets: dict[str, TargetComparison]) -> str | None:
    for name, target in targets.items():
        if not target.image_count:
            return f"no image of the {name} target could be compared"
    count = sum(target.image_count for target in targets.values())
    if count < MIN_IMAGE_COUNT:
        return f"only {count} images could be compared, and {MIN_IMAGE_COUNT} are needed"
    return None


def _check_labelled_disagreements(targets: dict[str, TargetComparison]) -> str | None:
    losses = sum(target.served_correct for target in targets.values())
    wins = sum(target.new_correct for target in targets.values())
    if losses > wins:
        return (
            f"on the labelled disagreements, the served model is correct {losses} times and the "
            f"new one {wins}"
        )
    return None


def _check_bounds(targets: dict[str, TargetComparison]) -> str | None:
    for name, target in targets.items():
        verb = "may be" if target.paths_to_label else "is"
        if (decrease := -target.min_accuracy_change) > MAX_ACCURACY_DECREASE:
            return f"its accuracy on the {name} target {verb} {100 * decrease:.0f} points lower"
        if decreases := list(target.recall_decreases.items())[:_MAX_CLASSES_NAMED]:
            classes = ", ".join(f"{n!r} by {100 * value:.0f} points" for n, value in decreases)
            return f"its recall on the {name} target {verb} lower: {classes}"
    return None


def _check_class_coverage(
    targets: dict[str, TargetComparison], required_classes: Sequence[str]
) -> str | None:
    untested = [
        name
        for name in required_classes
        if sum(t.class_image_counts.get(name, 0) for t in targets.values()) < MIN_CLASS_IMAGE_COUNT
    ]
    if untested:
        return (
            f"the served model's own target is unavailable, and the classes "
            f"{untested[:_MAX_CLASSES_NAMED]} have under {MIN_CLASS_IMAGE_COUNT} images here; "
            "label some of each in --target_labels"
        )
    return None
