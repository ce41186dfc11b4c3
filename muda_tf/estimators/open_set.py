"""Finds the sampled target images that belong to no class, with the teacher's backbone."""

import dataclasses
from typing import Self

import numpy as np

from muda_tf.data.task import UNKNOWN, LabelledDomain
from muda_tf.estimators.base import Estimator
from muda_tf.estimators.linear_probe import compute_class_means
from muda_tf.estimators.members import Member, combine_members, compute_scale
from muda_tf.estimators.neighbours import normalize_rows
from muda_tf.estimators.target_graph import TargetGraph
from muda_tf.estimators.teacher import TeacherEnsemble
from muda_tf.storage import schemas

_MAD_TO_DEVIATION = 1.4826
_MIN_NULL_SIZE = 3
# Both are above the unknown images, unless those are most of the target.
_BULK_QUANTILES = 0.65, 0.95


@dataclasses.dataclass(eq=False)
class OpenSetLabeller(Estimator):
    """Places each image between the typical images of its class (1) and those of the others (0).

    It does so by similarity to the class's name and to its source images, and by the members'
    logits. An image of an unknown class resembles its nearest class little more than the other
    classes' images do.

    Args:
        unknown_position: An image below this position is unknown.
        typical_quantile: The quantile of a class's similarities that stands for its typical image.
        min_separation: In deviations of the other classes' similarities. Where a class is
            separated by less, the distance is taken to be this, so that noise flags no image.
        member_weight: That of the members' logits, beside 1 for each similarity.
        smoothing_weight: Positions are smoothed over neighbours with this weight.
        dominated_deviations: Under one dominant class, too few images place the other classes.
            An unknown image must then also lie below the bulk, by this many times its spread.

    Attributes:
        is_unknown_: For each sampled image.
    """

    unknown_position: float = 0.58
    typical_quantile: float = 0.9
    min_separation: float = 5.0
    member_weight: float = 0.5
    smoothing_weight: float = 0.8
    dominated_deviations: float = 2.5

    schema = schemas.OPEN_SET_LABELLER
    is_unknown_: np.ndarray = dataclasses.field(init=False, repr=False)

    def fit(
        self,
        source: LabelledDomain | None,
        target: np.ndarray,
        text_embeddings: np.ndarray,
        members: list[Member],
        teacher: TeacherEnsemble,
        graph: TargetGraph,
        labels: np.ndarray,
    ) -> Self:
        """Return the fitted labeller.

        Args:
            source, target: The teacher's image embeddings, normalised.
            text_embeddings: That of each class's name.
            members: The teacher's, with the text member last.
            teacher: The fitted ensemble, which gives each target image its nearest class.
            graph: That of the sample.
            labels: The user's labels, which overrule the result.
        """
        predictions = teacher.probabilities_.argmax(axis=1)
        weighted = [
            (members[-1].weights[predictions] + 1e-6, target @ normalize_rows(text_embeddings).T),
            (np.full(len(target), self.member_weight), combine_members(members, True)),
        ]
        if source:
            similarities = _compare_with_source(source, target, predictions, len(text_embeddings))
            weighted.append((np.ones(len(target)), similarities))
        positions = np.average(
            [self._compute_positions(scores, predictions) for _, scores in weighted],
            axis=0,
            weights=[weights for weights, _ in weighted],
        )
        positions = graph.smooth(positions, self.smoothing_weight)
        bulk, top = np.quantile(positions, _BULK_QUANTILES)
        limit = bulk - teacher.dominance_ * self.dominated_deviations * (top - bulk)
        is_unknown = positions < min(self.unknown_position, limit)
        return self._with_fitted(is_unknown_=(is_unknown & (labels < 0)) | (labels == UNKNOWN))

    def _compute_positions(self, similarities: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        positions = np.ones(len(predictions))
        for label in np.unique(predictions):
            own, null = (
                similarities[mask, label] for mask in (predictions == label, predictions != label)
            )
            if len(null) >= _MIN_NULL_SIZE:
                typical, centre = np.quantile(own, self.typical_quantile), np.median(null)
                deviation = _MAD_TO_DEVIATION * np.median(np.abs(null - centre))
                separation = max(typical - centre, self.min_separation * deviation, 1e-6)
                positions[predictions == label] = 1 - (typical - own) / separation
        return positions


def _compare_with_source(
    source: LabelledDomain, target: np.ndarray, predictions: np.ndarray, num_classes: int
) -> np.ndarray:
    """Return each target image's cosine to each class's mean, without the covariate shift."""
    means, scale = compute_class_means(source), compute_scale(source.inputs)
    prototypes = np.zeros((num_classes, target.shape[1]), np.float32)
    prototypes[np.unique(source.labels)] = means - means.mean(axis=0)
    shift = (target - prototypes[predictions]).mean(axis=0)
    return normalize_rows((target - shift) / scale) @ normalize_rows(prototypes / scale).T
