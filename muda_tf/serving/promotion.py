"""The outcome of exporting a run to a base path that may already serve a model."""

import dataclasses
from pathlib import Path

from muda_tf.serving.comparison import Comparison


@dataclasses.dataclass(frozen=True)
class PromotionResult:
    """Where a run's model was exported, and what is served as a result.

    Attributes:
        version: The model's version. None if it was rejected and RUN/export is not empty.
        base_path: The requested destination.
        previous_version: The version that was served from there before, if any was.
        rejection_reason: Why the model did not replace that one, if it was rejected.
        comparison: With that one, if they were compared.
        labels_file: A CSV of the images whose labels would settle the comparison, if any would.
    """

    version: Path | None
    base_path: Path
    previous_version: Path | None = None
    rejection_reason: str | None = None
    comparison: Comparison | None = None
    labels_file: Path | None = None

    @property
    def is_published(self) -> bool:
        """Whether this call changed which version is served from `base_path`."""
        if self.rejection_reason or not self.version:
            return False
        previous = self.previous_version
        return not previous or int(self.version.name) > int(previous.name)
