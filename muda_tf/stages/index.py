"""Stage 1: validate the indexed files, and split them into a task."""

import dataclasses
import logging

import numpy as np

from muda_tf.data.index import DatasetIndex
from muda_tf.data.splitting import build_task, find_label_conflicts, hash_by_size
from muda_tf.data.task import UNKNOWN, LabelledDomain, Task, are_paths
from muda_tf.data.tiff_stacks import warn_of_tiff_stacks
from muda_tf.errors import UserError
from muda_tf.stages.job import Job
from muda_tf.storage.files import compute_digest
from muda_tf.storage.manifest import DataPolicy

_log = logging.getLogger(__name__)
_MAX_SKIPPED_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class IndexedTask:
    """A task whose files are all readable.

    Attributes:
        pixel_hashes: By path. Empty if the task's inputs are arrays.
        skipped: By path, why a file is not in the task.
    """

    task: Task
    pixel_hashes: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)

    def digest_inputs(self, inputs: np.ndarray | None) -> str | None:
        return None if inputs is None else compute_digest(self._get_content(inputs))

    def digest_labels(self, domain: LabelledDomain | None) -> str | None:
        return compute_digest(self._get_content(domain.inputs), domain.labels) if domain else None

    def _get_content(self, inputs: np.ndarray) -> np.ndarray:
        return np.array([self.pixel_hashes[p] for p in inputs]) if are_paths(inputs) else inputs


def index_task(job: Job, policy: DataPolicy) -> IndexedTask:
    """Return the job's task without the files that cannot be used.

    Raises:
        UserError: If a split has no usable image, or the method needs a source that is absent.
    """
    data = job.data
    indexed = IndexedTask(data) if isinstance(data, Task) else _validate_files(job, data, policy)
    if not (len(indexed.task.source.inputs) or job.method.is_source_free or job.recipe.teacher):
        name = type(job.method).__name__
        raise UserError(
            f"{name} needs source images here. Give --source, or leave out --method and TEACHER."
        )
    return indexed


def separate_ood_validation(job: Job, task: Task) -> Task:
    """Return the task with the randomly drawn images of no class moved out of training."""
    validation = job.data.target_validation
    if task.ood_samples is None or validation is None:
        return task
    is_random = np.isin(task.ood_samples, validation.inputs[validation.labels == UNKNOWN])
    train, held_out = (task.ood_samples[m] if m.any() else None for m in (~is_random, is_random))
    return dataclasses.replace(task, ood_samples=train, ood_validation=held_out)


def _validate_files(job: Job, index: DatasetIndex, policy: DataPolicy) -> IndexedTask:
    loader, framing = job.loader, job.network.framing
    assert framing
    if index.validate_images:
        min_decode_size = framing.min_decode_size if policy.downscale_on_decode else None
        loader.validate(index.paths, min_decode_size, job.preload_framing, job.encoder)
        warn_of_tiff_stacks(index.paths)
        pixel_hashes, skipped = loader.pixel_hashes, dict(loader.errors)
        if policy.drop_label_conflicts:
            conflicts = find_label_conflicts(index.source, pixel_hashes)
            skipped |= dict.fromkeys(conflicts, "the same image is under another class")
    else:
        pixel_hashes, skipped = hash_by_size(index.paths), {}
    skipped = dict(sorted(skipped.items()))
    if skipped:
        shown = list(skipped.items())[:_MAX_SKIPPED_SHOWN]
        lines = "".join(f"\n  {path}: {cause}" for path, cause in shown)
        _log.warning("Skipping %d images (see skipped.csv):%s", len(skipped), lines)
    task = build_task(index, pixel_hashes, skipped, job.recipe.seed, policy.drop_source_overlap)
    return IndexedTask(task, pixel_hashes, skipped)
