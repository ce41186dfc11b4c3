"""The t-SNE of two domains' features, and the distance between the domains."""

import dataclasses

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifierCV
from sklearn.manifold import TSNE
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

_PCA_COMPONENT_COUNT = 50
_FOLD_COUNT = 3


@dataclasses.dataclass(frozen=True)
class Projection:
    """Each domain's N x 2 t-SNE points, and the proxy A-distance of the original features."""

    source: np.ndarray
    target: np.ndarray
    a_distance: float | None


def project(
    source_features: np.ndarray, target_features: np.ndarray, with_distance: bool = True
) -> Projection:
    """Return one t-SNE of both domains. It takes seconds for 1,000 rows, so pass a sample.

    Args:
        source_features, target_features: A row, of any shape, for each input.
        with_distance: Whether to compute the proxy A-distance. Pass False if the domains were
            centred separately, since a linear classifier then fails by construction.
    """
    source, target = _flatten_features(source_features), _flatten_features(target_features)
    # On a busy machine, threads that spin while they wait make this several times slower.
    with threadpool_limits(1):
        points = _compute_tsne(np.concatenate([source, target]))
        distance = compute_proxy_a_distance(source, target) if with_distance else None
    return Projection(points[: len(source)], points[len(source) :], distance)


def compute_proxy_a_distance(source: np.ndarray, target: np.ndarray) -> float | None:
    """Return 2 (1 - 2 e), where e is the cross-validated error of a linear domain classifier.

    It is 0 for indistinguishable domains, 2 for separable ones, and None with too few rows.
    """
    row_count = min(len(source), len(target))
    if row_count < 2 * _FOLD_COUNT:
        return None
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.permutation(domain)[:row_count] for domain in (source, target)])
    classifier = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 4, 5)))
    accuracy = cross_val_score(
        classifier, rows, np.repeat([0, 1], row_count), cv=StratifiedKFold(_FOLD_COUNT)
    ).mean()
    return max(0.0, float(2 * (2 * accuracy - 1)))


def _flatten_features(features: np.ndarray) -> np.ndarray:
    rows = np.asarray(features, np.float32).reshape(len(features), -1)
    return np.nan_to_num(rows, posinf=0, neginf=0)


def _compute_tsne(rows: np.ndarray) -> np.ndarray:
    rows = rows - rows.mean(axis=0)
    if not rows.any():  # A collapsed F, on which t-SNE would divide by zero.
        return np.zeros((len(rows), 2))
    rows = PCA(min(_PCA_COMPONENT_COUNT, *rows.shape), random_state=0).fit_transform(rows)
    if len(rows) < 4 or rows.shape[1] < 2:
        return np.pad(rows, [(0, 0), (0, 1)])[:, :2]
    perplexity = min(30, (len(rows) - 1) / 3)
    coarse = {"max_iter": 400, "angle": 0.8}  # Enough to show clusters, in half of the time.
    return TSNE(perplexity=perplexity, random_state=0, **coarse).fit_transform(rows)
