"""Finds the target images that resemble no class, for a run that has no teacher."""

import dataclasses

import numpy as np

from muda_tf.data.sampling import sample_indices
from muda_tf.data.task import LabelledDomain
from muda_tf.estimators.neighbours import normalize_rows
from muda_tf.estimators.ood_detection import compute_novelty
from muda_tf.storage.feature_store import transform_rows

_MAX_FIT_SIZE = 5000


@dataclasses.dataclass(frozen=True)
class NoveltyFilter:
    """Scores an embedding as one less its cosine similarity to the nearest known embedding.

    Each class's similarities are scaled so that its most typical target images have 1. Covariate
    shift lowers every cosine, and some classes are tighter than others; this allows for both.

    Args:
        threshold: The score above which an image is unknown. It is high, because the hardest
            images of known classes need adaptation most.
        max_references: The limit on the known embeddings.
    """

    threshold: float = 0.6
    max_references: int = 2000

    def find_unknown(
        self,
        known: LabelledDomain,
        target: np.ndarray,
        shift: np.ndarray | float = 0.0,
        labelled: np.ndarray | None = None,
        ood_samples: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return whether each target embedding is unknown, which at most half are.

        Args:
            known: Embeddings of each class.
            target: Target embeddings.
            shift: What covariate shift adds to an embedding.
            labelled, ood_samples: Embeddings that the user gave a class, and no class. The
                threshold moves above 95% of the former, and then below the latter.
        """
        references = _fit_references(
            known, target[sample_indices(len(target), _MAX_FIT_SIZE)], shift
        )

        def score(embeddings: np.ndarray) -> np.ndarray:
            return compute_novelty(embeddings, 0.0, references.T)

        threshold, scores = self.threshold, transform_rows(score, target)
        if labelled is not None:
            floor = float(np.quantile(score(labelled), 0.95, method="higher"))
            threshold = max(threshold, floor + 1e-3)
            ood_scores = score(target[:0] if ood_samples is None else ood_samples)
            threshold = min(
                threshold, (floor + ood_scores[ood_scores > floor].min(initial=np.inf)) / 2
            )
        return scores > max(threshold, np.median(scores))


def _fit_references(
    known: LabelledDomain, target: np.ndarray, shift: np.ndarray | float
) -> np.ndarray:
    """Return `known` and, for each class, the mean of the target images most similar to it."""
    known_units, target_units = normalize_rows(known.inputs), normalize_rows(target)
    unshifted = normalize_rows(target - shift) @ known_units.T
    classes, references = np.unique(known.labels), []
    class_size = len(target) // len(classes)
    for label in classes:
        mask = known.labels == label
        typical = np.argsort(-unshifted[:, mask].max(axis=1))[: max(2, class_size // 2)]
        prototype = normalize_rows(target_units[typical].mean(axis=0, keepdims=True))
        for group in known_units[mask], prototype:
            highest = np.sort((target_units @ group.T).max(axis=1))[-max(1, class_size // 4) :]
            references.append(group / max(highest.mean(), 0.05))
    return np.vstack(references).astype(np.float32)
