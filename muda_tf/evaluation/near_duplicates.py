"""Near-duplicate frames, as from video or bursts, which are not independent samples."""

import numpy as np

from muda_tf.data.sampling import sample_indices

# Near-duplicates are closer than this fraction of the median distance within a predicted class.
_RADIUS_FRACTION = 0.35
_MAX_SAMPLE_SIZE = 1000
_MIN_RADIUS = 1e-5


def estimate_duplicate_radius(units: np.ndarray, classes: np.ndarray) -> float:
    """Return the cosine distance below which two of the unit vectors are near-duplicates."""
    rows = sample_indices(len(units), _MAX_SAMPLE_SIZE)
    distances = 1 - units[rows] @ units[rows].T
    is_same_class = np.triu(classes[rows, None] == classes[rows], k=1)
    if not is_same_class.any():
        return _MIN_RADIUS
    return max(_RADIUS_FRACTION * float(np.median(distances[is_same_class])), _MIN_RADIUS)


def group_near_duplicates(units: np.ndarray, radius: float) -> np.ndarray:
    """Return for each unit vector the index of its group's first member (leader clustering)."""
    leaders = np.full(len(units), -1)
    for start in range(0, len(units), _MAX_SAMPLE_SIZE):
        is_near = 1 - units[start : start + _MAX_SAMPLE_SIZE] @ units.T < radius
        for index, mask in enumerate(is_near, start):
            if leaders[index] < 0:
                leaders[mask & (leaders < 0)] = leaders[index] = index
    return leaders


def count_effective_samples(groups: np.ndarray) -> float:
    """Return Kish's effective sample size, taking the members of a group to be identical."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / np.sum(sizes**2))
