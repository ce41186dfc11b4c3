"""The sample of its target that a run stores."""

import dataclasses
from typing import Self

import numpy as np

from muda_tf.data.sampling import sample_indices
from muda_tf.storage import schemas
from muda_tf.storage.run_directory import RunDirectory, save_arrays

_MAX_ROWS, _MAX_EMBEDDING_VALUES = 5000, 6_000_000


@dataclasses.dataclass(frozen=True)
class TargetSample:
    """The served model's outputs on a random part of the target, for `suggest` and `drift`.

    Attributes:
        paths: Empty strings, if the target was not files.
        pixel_hashes: Shared by duplicates of an image.
        is_labelled: Whether the run was given a label for the image.
        image_statistics: The `measure_images` of the images. None for vectors, and in old runs.
    """

    paths: np.ndarray
    pixel_hashes: np.ndarray
    is_labelled: np.ndarray
    embeddings: np.ndarray
    probabilities: np.ndarray
    novelty: np.ndarray
    unknown: np.ndarray
    image_statistics: np.ndarray | None = None

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(**{name: x[indices] for name, x in vars(self).items() if x is not None})

    def limit_size(self) -> Self:
        max_count = min(_MAX_ROWS, _MAX_EMBEDDING_VALUES // max(self.embeddings.shape[1], 1))
        return self.select(sample_indices(len(self.paths), max_count))


def save_target_sample(sample: TargetSample, run: RunDirectory) -> None:
    record = schemas.TARGET_SAMPLE.dump(sample)
    save_arrays({key: x for key, x in record.items() if x is not None}, run.target_file)


def load_target_sample(run: RunDirectory) -> TargetSample | None:
    """Return the run's sample, or None if it stores none. Raise `UserError` if it is damaged."""
    if run.target_file not in run.result_files:
        return None
    return schemas.TARGET_SAMPLE.load(TargetSample, run.read_arrays(run.target_file))
