"""Limits the size of each domain before any image is read, so that a job's time levels off."""

import dataclasses
import logging
from collections.abc import Iterable

import numpy as np

from muda_tf.data.index import DatasetIndex
from muda_tf.data.sampling import sample_indices
from muda_tf.data.task import LabelledDomain, Task, to_path_array

_log = logging.getLogger(__name__)

# `adapt`'s limits. Heads on a frozen backbone draw about 20,000 images of a domain in all.
MAX_IMAGES_TO_ENCODE, MAX_IMAGES_TO_TRAIN_ON = 20_000, 100_000


def limit_domains(index: DatasetIndex | Task, limit: int) -> DatasetIndex | Task:
    """Apply `sample_index` and log its effect. `limit=0`, or a `Task`, changes nothing."""
    if not (limit and isinstance(index, DatasetIndex)):
        return index
    sampled = sample_index(index, limit)
    sizes = {
        "source": (len(sampled.source.inputs), len(index.source.inputs)),
        "target": (len(sampled.target), len(index.target)),
    }
    for name, (used, total) in sizes.items():
        if used < total:
            _log.info("Using %d of %d %s images (Recipe.max_images_per_domain).", used, total, name)
    return sampled


def select_limit(index: DatasetIndex, is_frozen: bool) -> dict[str, int]:
    """Return `adapt`'s setting, which is absent if it would remove nothing from `index`."""
    limit = MAX_IMAGES_TO_ENCODE if is_frozen else MAX_IMAGES_TO_TRAIN_ON
    size = max(map(len, [index.source.inputs, index.target, index.previous_targets]))
    return {"Recipe.max_images_per_domain": limit} if size > limit else {}


def sample_index(index: DatasetIndex, limit: int) -> DatasetIndex:
    """Return `index` with at most `limit` images in each domain, besides the user's target labels.

    The source loses images from its largest classes only. The target's classes are unknown, so its
    sample is uniform. No seed applies, so runs with different seeds share cached features.
    """
    labelled = filter(None, [index.target_train, index.target_validation])
    required = {path for domain in labelled for path in domain.inputs}
    priorities = _draw_priorities(len(index.target), seed=0)
    target = _select_paths(index.target, priorities, limit, required)
    previous = to_path_array(index.previous_targets)
    previous = _select_paths(previous, _draw_priorities(len(previous), seed=0), limit, required)
    test = index.target_test
    if test and len(test.inputs) > limit:
        # With the target's priorities, the images that are scored are already encoded.
        known = dict(zip(index.target, priorities.tolist(), strict=True))
        defaults = _draw_priorities(len(test.inputs), seed=1)
        test_priorities = np.fromiter(map(known.get, test.inputs, defaults, strict=True), float)
        test = test.select(np.sort(np.argsort(test_priorities)[:limit]))
    source = _cap_classes(index.source, limit)
    return dataclasses.replace(
        index, source=source, target=target, target_test=test, previous_targets=list(previous)
    )


def _draw_priorities(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random(count)


def _select_paths(
    paths: np.ndarray, priorities: np.ndarray, limit: int, required: Iterable[str]
) -> np.ndarray:
    is_kept = np.fromiter(map(set(required).__contains__, paths), bool, len(paths))
    is_kept[np.argsort(priorities)[:limit]] = True
    return paths[is_kept]


def _cap_classes(domain: LabelledDomain, limit: int) -> LabelledDomain:
    """Smallest class first, each gets an equal share of what remains, and at least one image."""
    if len(domain.labels) <= limit:
        return domain
    order = np.argsort(domain.labels, kind="stable")
    classes = np.split(order, np.flatnonzero(np.diff(domain.labels[order])) + 1)
    kept, remaining = [], limit
    for rank, indices in enumerate(sorted(classes, key=len)):
        kept.append(
            indices[sample_indices(len(indices), max(1, remaining // (len(classes) - rank)))]
        )
        remaining -= len(kept[-1])
    return domain.select(np.sort(np.concatenate(kept)))
