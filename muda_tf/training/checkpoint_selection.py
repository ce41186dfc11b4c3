"""Selecting the checkpoint to serve, without the scoring labels."""

import dataclasses
from collections.abc import Callable, Sequence

from muda_tf.evaluation.unsupervised_metrics import UnsupervisedMetrics


@dataclasses.dataclass(frozen=True)
class CheckpointSelection:
    """The selected step. Step 0 is the source-only model.

    Attributes:
        collapse: How the last checkpoint collapsed, if it did.
        explanation: Why the step was selected.
    """

    step: int
    last_step: int
    collapse: str | None
    explanation: str

    @property
    def model_name(self) -> str:
        """The selected model's key in metrics.json."""
        if self.step == self.last_step:
            return "adapted"
        return "earlier" if self.step else "source_only"


def select_checkpoint(
    get_metrics: Callable[[int], UnsupervisedMetrics],
    detect_collapse: Callable[[UnsupervisedMetrics, UnsupervisedMetrics], str | None],
    steps: Sequence[int],
    last_step: int,
    guard: bool = True,
) -> CheckpointSelection:
    """Select `last_step` unless it collapsed; with `guard`, then the latest step that did not."""
    baseline = get_metrics(0)
    collapse = detect_collapse(baseline, get_metrics(last_step))
    if not collapse:
        return CheckpointSelection(last_step, last_step, None, "It passed the checks for collapse.")
    problem = f"The adapted model degraded: {collapse}."
    if not guard:
        return CheckpointSelection(
            last_step, last_step, collapse, f"{problem} Recipe.guard is off."
        )
    for step in sorted((step for step in steps if 0 < step < last_step), reverse=True):
        if not detect_collapse(baseline, get_metrics(step)):
            explanation = f"{problem} At step {step} it had not."
            return CheckpointSelection(step, last_step, collapse, explanation)
    return CheckpointSelection(0, last_step, collapse, f"{problem} So had every earlier step.")
