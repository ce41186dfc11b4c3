"""Nearest neighbours among frozen features, by cosine similarity."""

import numpy as np

# A mutual neighbour has the row among this many times `count` of its own nearest rows.
_MUTUAL_SEARCH_FACTOR = 4
# Searching within random groups of this size keeps the time linear in the number of rows.
_GROUP_SIZE = 20_000


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def find_nearest_neighbours(features: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of each row's `count` nearest other rows, by cosine about the mean."""
    from sklearn.neighbors import NearestNeighbors  # Slow to import, and prediction never needs it.

    mean, order = features.mean(axis=0), np.random.default_rng(0).permutation(len(features))
    nearest = np.empty((len(features), count), np.int64)
    for group in np.array_split(order, -(-len(features) // _GROUP_SIZE)):
        search = NearestNeighbors(n_neighbors=count, algorithm="brute", metric="cosine")
        nearest[group] = group[search.fit(features[group] - mean).kneighbors(return_distance=False)]
    return nearest


def find_mutual_neighbours(features: np.ndarray, count: int, num_classes: int) -> np.ndarray:
    """Return the indices of up to `count` mutual nearest neighbours of each row.

    A neighbour that is not mutual is replaced by the row itself. Otherwise a rare class, whose
    nearest rows must lie in other classes, would be pulled into them. For the same reason, a
    target with few images a class gets few neighbours, or none.
    """
    indices = np.arange(len(features))[:, None]
    class_size = min(len(features), _GROUP_SIZE // 2) // num_classes
    search_count = min(_MUTUAL_SEARCH_FACTOR * count, class_size)
    count = min(count, class_size // 2)
    if count == 0:
        return indices
    nearest = find_nearest_neighbours(features, search_count)
    candidates = nearest[:, :count]
    return np.where((nearest[candidates] == indices[..., None]).any(axis=-1), candidates, indices)


def spread_labels(
    probabilities: np.ndarray, neighbours: np.ndarray, alpha: float, iterations: int = 20
) -> np.ndarray:
    """Label spreading (Zhou et al., NeurIPS 2003), in which the neighbours weigh `alpha`."""
    smoothed = probabilities
    for _ in range(iterations):
        smoothed = (1 - alpha) * probabilities + alpha * smoothed[neighbours].mean(axis=1)
    return smoothed
