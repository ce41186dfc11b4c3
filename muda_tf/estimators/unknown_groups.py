"""Clustering the target images that are flagged as unknown, so that a person can name them."""

import numpy as np

from muda_tf.estimators.neighbours import normalize_rows


def group_unknown_images(
    embeddings: np.ndarray,
    is_unknown: np.ndarray,
    max_group_count: int = 8,
    min_mean_group_size: int = 4,
) -> list[np.ndarray]:
    """Return the row indices of each k-means cluster, for the k with the best silhouette.

    The largest group is first, and each is ordered by distance from its centroid. The silhouette
    needs k >= 2, so one class may be split. That only costs the person a repeated name.

    Args:
        embeddings: N x D, of the whole target.
        is_unknown: N flags that select the rows to cluster.
        max_group_count: The largest k.
        min_mean_group_size: A further limit on k, for few unknown images.
    """
    from sklearn.cluster import KMeans  # Slow to import.
    from sklearn.decomposition import PCA
    from sklearn.metrics import silhouette_score

    indices = np.flatnonzero(is_unknown)
    points = normalize_rows(embeddings[indices] - embeddings.mean(axis=0))
    distinct_count = len(np.unique(points, axis=0))
    max_count = min(max_group_count, distinct_count // min_mean_group_size)
    if max_count < 2:
        return [indices] if len(indices) else []
    # k centroids span k - 1 dimensions. The other dimensions add noise to every distance.
    points = PCA(min(2 * max_group_count, *points.shape), random_state=0).fit_transform(points)
    best = max(
        (KMeans(count, n_init=3, random_state=0).fit(points) for count in range(2, max_count + 1)),
        key=lambda fit: silhouette_score(points, fit.labels_, sample_size=2000, random_state=0),
    )
    order = np.argsort(best.transform(points).min(axis=1), kind="stable")
    groups = [indices[order][best.labels_[order] == label] for label in np.unique(best.labels_)]
    return sorted(groups, key=len, reverse=True)
