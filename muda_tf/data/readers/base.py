"""The interface that every input format implements."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol


class LabelledImages(NamedTuple):
    """Parallel columns, plus warnings that the caller logs once even if it reads twice."""

    paths: list[str]
    labels: list[str]
    purposes: list[str]
    warnings: list[str]


class Reader(Protocol):
    """A `location` is an existing absolute path or an in-memory object."""

    def accepts(self, location: Any) -> bool:
        """Return whether `location` has this reader's format."""

    def read_paths(self, location: Any) -> list[str]:
        """Return the absolute image paths, ignoring any labels."""

    def read_labels(
        self, location: Any, class_names: Collection[str], allow_unlabelled: bool
    ) -> LabelledImages:
        """Return the labelled images. `class_names` resolves ambiguous input."""
