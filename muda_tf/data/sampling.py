"""Seeded samples and splits of a domain."""

from collections.abc import Sequence

import numpy as np

from muda_tf.data.task import LabelledDomain
from muda_tf.errors import UserError

_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_SIZE = 2000


def sample_indices(count: int, max_count: int, seed: int = 0) -> np.ndarray:
    """Return at most `max_count` random indices below `count`, sorted."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:max_count])


def sample_per_class(labels: np.ndarray, max_count: int) -> np.ndarray:
    """Return about `max_count` random indices, sorted, divided equally among the classes."""
    by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    quota = -(-max_count // len(by_class))
    return np.sort(np.concatenate([group[sample_indices(len(group), quota)] for group in by_class]))


def split_validation(
    domain: LabelledDomain, seed: int, groups: Sequence[str] | None = None
) -> tuple[LabelledDomain, LabelledDomain]:
    """Return a training split, and a validation split with a tenth of each class.

    Rows with the same value in `groups`, such as duplicates of an image, stay in one split, and
    every class keeps at least one group for training.
    """
    if not len(domain.inputs):
        return domain, domain
    group_ids = np.arange(len(domain.inputs))
    if groups is not None:
        group_ids = np.unique(np.array(groups), return_inverse=True)[1]
    fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_SIZE / len(group_ids))
    rng = np.random.default_rng(seed)
    validation_ids: list[int] = []
    training_ids = []
    for label in np.unique(domain.labels):
        ids = rng.permutation(np.unique(group_ids[domain.labels == label]))
        validation_ids.extend(ids[1 : 1 + max(round(fraction * len(ids)), len(ids) >= 5)])
        training_ids.append(ids[0])
    is_validation = np.isin(group_ids, np.setdiff1d(validation_ids, training_ids))
    return domain.select(~is_validation), domain.select(is_validation)


def resample_classes(domain: LabelledDomain, num_classes: int, prior: str) -> LabelledDomain:
    """Subsample a benchmark's target: to `half` of its classes, or `skewed` 10 to 1."""
    rank = np.random.default_rng(0).permutation(num_classes)
    fractions = {
        "all": np.ones(num_classes),
        "half": (rank < num_classes // 2).astype(float),
        "skewed": 10.0 ** (-rank / (num_classes - 1)),
    }
    if prior not in fractions:
        raise UserError(f"TARGET_MIX must be one of {', '.join(fractions)}. Received: {prior!r}.")
    is_kept = np.zeros(len(domain.labels), bool)
    for label, fraction in enumerate(fractions[prior]):
        indices = np.flatnonzero(domain.labels == label)
        is_kept[indices[sample_indices(len(indices), int(np.ceil(fraction * len(indices))))]] = True
    return domain.select(is_kept)
