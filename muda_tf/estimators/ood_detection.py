"""The served model's out-of-distribution (OOD) detector: it flags images of no known class."""

import dataclasses
from typing import Any, Self

import numpy as np

from muda_tf.data.sampling import sample_indices
from muda_tf.data.task import LabelledDomain
from muda_tf.estimators.base import Estimator
from muda_tf.estimators.neighbours import normalize_rows
from muda_tf.estimators.ridge import fit_ridge
from muda_tf.storage import schemas


@dataclasses.dataclass(eq=False)
class OODDetector(Estimator):
    """Scores an embedding as one less its largest product with a class's reference vector.

    Each reference is a ridge regression to 1 on its class's embeddings and to 0 on the unknown
    ones. An unrelated image also scores near 0, because it lies outside their span. There is one
    vector a class, so an export holds no image's embedding.

    Args:
        threshold: The score above which an image is unknown.
        false_positive_rate: The threshold rises until no more known images than this pass it.
        ridge_penalty: For embeddings of unit length.
        max_images_per_class: The limit on known images, and on unknown ones, in each regression.
    """

    threshold: float = 0.45
    false_positive_rate: float = 0.01
    ridge_penalty: float = 0.3
    max_images_per_class: int = 200

    schema = schemas.OOD_DETECTOR
    mean_: np.ndarray = dataclasses.field(init=False, repr=False)
    reference_embeddings_: np.ndarray = dataclasses.field(init=False, repr=False)
    threshold_: float = dataclasses.field(init=False, repr=False)

    def fit(
        self, known: LabelledDomain, unknown: np.ndarray, mean: np.ndarray | None = None
    ) -> Self:
        """Return the fitted detector. Embeddings are normalised about `mean`, or about zero."""
        mean = np.zeros(known.inputs.shape[1], np.float32) if mean is None else mean
        negatives, limit = normalize_rows(unknown - mean), self.max_images_per_class
        references, held_out = [], []
        for label in np.unique(known.labels):
            members = np.flatnonzero(known.labels == label)
            positives = normalize_rows(
                known.inputs[members[sample_indices(len(members), limit)]] - mean
            )
            nearest = negatives[np.argsort(-negatives @ positives.mean(axis=0))[:limit]]
            targets = np.repeat([[1], [0]], [len(positives), len(nearest)], axis=0)
            rows = np.concatenate([positives, nearest])
            fit = fit_ridge(rows, targets, np.ones(len(rows)), self.ridge_penalty)
            references.append(fit.kernel[:, 0])
            held_out.append(1 - fit.held_out[: len(positives) * (len(positives) > 1), 0])
        scores = np.concatenate([[0], *held_out])
        return self._with_fitted(
            mean_=mean.astype(np.float32),
            reference_embeddings_=np.stack(references).astype(np.float32),
            threshold_=max(
                self.threshold, float(np.quantile(scores, 1 - self.false_positive_rate))
            ),
        )

    def aggregate(self, group_count: int, target: np.ndarray, is_unknown: np.ndarray) -> Self:
        """Return a detector with a reference for each cluster of these references and `target`."""
        from sklearn.cluster import KMeans  # Slow to import.

        known = np.concatenate([self.reference_embeddings_ + self.mean_, target[~is_unknown]])
        units = normalize_rows(known - self.mean_)
        groups = KMeans(min(group_count, len(units)), random_state=0).fit_predict(units)
        fitted = self.fit(LabelledDomain(known, groups), target[is_unknown], self.mean_)
        return fitted if np.isfinite(self.threshold_) else fitted._with_fitted(threshold_=np.inf)

    def score(self, embeddings: np.ndarray) -> np.ndarray:
        """Return each embedding's novelty, which is 0 or more."""
        return compute_novelty(embeddings, self.mean_, self.reference_embeddings_.T)


def compute_novelty(embeddings: Any, mean: Any, references: Any, ops: Any = np) -> Any:
    """`OODDetector.score` with `references` as columns, in the namespace `ops`: NumPy or Keras."""
    centred = embeddings - mean
    norms = ops.sqrt(ops.maximum(ops.sum(centred * centred, axis=1, keepdims=True), 1e-12))
    return ops.maximum(1 - ops.max((centred / norms) @ references, axis=1), 0.0)
