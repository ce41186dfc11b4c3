"""The part of `Reader` that all tabular formats share."""

import abc
from collections.abc import Collection
from typing import Any

from muda_tf.data.readers.annotation_file import Table
from muda_tf.data.readers.annotation_labels import extract_labels
from muda_tf.data.readers.annotation_paths import resolve_paths
from muda_tf.data.readers.base import LabelledImages, Reader


class TableReader(Reader):
    @abc.abstractmethod
    def read_table(self, location: Any) -> Table:
        """Parse `location` into text cells."""

    def read_paths(self, location: Any) -> list[str]:
        return resolve_paths(self.read_table(location))

    def read_labels(
        self, location: Any, class_names: Collection[str], allow_unlabelled: bool
    ) -> LabelledImages:
        return extract_labels(self.read_table(location), class_names, allow_unlabelled)
