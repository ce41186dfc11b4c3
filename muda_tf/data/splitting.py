"""From a dataset index to a task's splits, with no image both trained on and evaluated."""

import dataclasses
import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from muda_tf.data.index import DatasetIndex, drop_if_empty
from muda_tf.data.sampling import split_validation
from muda_tf.data.task import UNKNOWN, LabelledDomain, Task, concatenate_domains, to_path_array
from muda_tf.errors import UserError, translate_read_errors

_log = logging.getLogger(__name__)

type PixelHashes = Mapping[str, str]


def hash_by_size(paths: Sequence[str]) -> dict[str, str]:
    """Return the cheapest identifier that copies of a file within a class directory share."""
    with translate_read_errors("an image"):
        return {
            path: f"{os.path.basename(os.path.dirname(path))}-{os.stat(path).st_size}"
            for path in paths
        }


def find_label_conflicts(source: LabelledDomain, pixel_hashes: PixelHashes) -> list[str]:
    """Return the source paths whose image appears under more than one class."""
    classes = defaultdict(set)
    for path, label in zip(source.inputs, source.labels, strict=True):
        if path in pixel_hashes:
            classes[pixel_hashes[path]].add(label)
    return [path for path in source.inputs if len(classes[pixel_hashes.get(path, "")]) > 1]


def build_task(
    index: DatasetIndex,
    pixel_hashes: PixelHashes,
    skipped: Mapping[str, str],
    seed: int,
    drop_source_overlap: bool = True,
) -> Task:
    """Return the task without its `skipped` files, and with a source validation split.

    Args:
        index: The files.
        pixel_hashes: By path, an identifier that duplicates share.
        skipped: By path, why the file cannot be used.
        seed: Decides the validation split.
        drop_source_overlap: Whether to remove source images from the target, where they would
            inflate the accuracy estimate.

    Raises:
        UserError: If a split or a source class has no usable image.
    """

    def mask_usable(paths: np.ndarray, description: str) -> np.ndarray:
        mask = np.array([path not in skipped for path in paths], bool)
        if len(paths) and not mask.any():
            raise UserError(f"No image {description} can be used. {paths[0]}: {skipped[paths[0]]}")
        return mask

    def filter_usable(domain: LabelledDomain | None, description: str) -> LabelledDomain | None:
        return domain and domain.select(mask_usable(domain.inputs, description))

    source = index.source.select(mask_usable(index.source.inputs, "in the source"))
    for label in np.setdiff1d(index.source.labels, source.labels):
        class_paths = index.source.inputs[index.source.labels == label]
        mask_usable(class_paths, f"of the class {index.class_names[label]!r}")
    target = index.target[mask_usable(index.target, "in the target")]
    source_hashes = [pixel_hashes[path] for path in source.inputs]
    if index.validate_images:
        is_overlap = _mask_by_hash(target, set(source_hashes), pixel_hashes)
        if is_overlap.all():
            raise UserError(
                "Every target image is also in the source, so there is nothing to adapt to."
            )
        if is_overlap.any() and drop_source_overlap:
            _log.warning("Leaving %d source images out of the target.", is_overlap.sum())
            target = target[~is_overlap]
    task = Task(
        index.class_names,
        *split_validation(source, seed, source_hashes),
        target,
        filter_usable(index.target_test, "with a target label"),
        filter_usable(index.target_train, "in the labels"),
        filter_usable(index.target_validation, "labelled to measure"),
    )
    if not index.validate_images:
        return task
    previous = to_path_array([path for path in index.previous_targets if path not in skipped])
    return _add_previous_targets(_separate_labels(task, pixel_hashes), previous, pixel_hashes)


def _separate_labels(task: Task, pixel_hashes: PixelHashes) -> Task:
    """Exclude training images from evaluation, and out-of-distribution images from training."""
    train, validation = _reassign_foreign_validation(task, pixel_hashes)
    labelled = filter(None, [train, validation])
    ood_paths = [path for domain in labelled for path in domain.inputs[domain.labels == UNKNOWN]]
    train = train and drop_if_empty(train.select(train.labels != UNKNOWN))
    training_hashes = {pixel_hashes[p] for d in (task.source, train) if d for p in d.inputs}

    def filter_unseen(domain: LabelledDomain | None) -> LabelledDomain | None:
        if domain is None:
            return None
        is_unseen = ~_mask_by_hash(domain.inputs, training_hashes, pixel_hashes)
        return drop_if_empty(domain.select(is_unseen & (domain.labels != UNKNOWN)))

    ood_hashes = {pixel_hashes[path] for path in ood_paths}
    target = task.target[~_mask_by_hash(task.target, ood_hashes, pixel_hashes)]
    if not len(target):
        raise UserError("Every target image is labelled as of no class. Give another target.")
    test = task.target_test
    ood_test = test.inputs[test.labels == UNKNOWN] if test else target[:0]
    ood_test = ood_test[~_mask_by_hash(ood_test, ood_hashes | training_hashes, pixel_hashes)]
    return dataclasses.replace(
        task,
        target=target,
        ood_test=ood_test if len(ood_test) else None,
        target_test=filter_unseen(task.target_test),
        target_train=train,
        target_validation=filter_unseen(validation),
        ood_samples=to_path_array(ood_paths) if ood_paths else None,
    )


def _reassign_foreign_validation(
    task: Task, pixel_hashes: PixelHashes
) -> tuple[LabelledDomain | None, LabelledDomain | None]:
    """Return the training and validation labels. A sample of another target can only train."""
    train, validation = task.target_train, task.target_validation
    if validation is None:
        return train, None
    target_hashes = {pixel_hashes[path] for path in task.target}
    is_in_target = _mask_by_hash(validation.inputs, target_hashes, pixel_hashes)
    if is_in_target.all():
        return train, validation
    _log.warning(
        "%d images labelled to measure are not in the target, so they are used for training.",
        sum(~is_in_target),
    )
    train = concatenate_domains(*filter(None, [train, validation.select(~is_in_target)]))
    return train, drop_if_empty(validation.select(is_in_target))


def _add_previous_targets(task: Task, paths: np.ndarray, pixel_hashes: PixelHashes) -> Task:
    ood_paths = () if task.ood_samples is None else task.ood_samples
    used = [*task.target, *task.source.inputs, *task.source_validation.inputs, *ood_paths]
    paths = paths[~_mask_by_hash(paths, {pixel_hashes[path] for path in used}, pixel_hashes)]
    if not len(paths):
        return task
    hashes, train = {pixel_hashes[path] for path in paths}, task.target_train
    is_previous = _mask_by_hash(train.inputs, hashes, pixel_hashes) if train else None
    return dataclasses.replace(task, previous_targets=paths, is_previous_label=is_previous)


def _mask_by_hash(paths: np.ndarray, hashes: set[str], pixel_hashes: PixelHashes) -> np.ndarray:
    return np.array([pixel_hashes[path] in hashes for path in paths], bool)
