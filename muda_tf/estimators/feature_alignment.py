"""Standardises each domain's frozen features, while preserving the target's class prior.

The target's mean differs from the source's by covariate shift, which should be removed, and by its
class prior, which should not. Centring the target removes both. That is most of the gain on a
balanced target, but it spreads a single-class target over every class.
"""

import dataclasses
from typing import Self

import numpy as np
from scipy.special import softmax

from muda_tf.data.sampling import sample_indices
from muda_tf.data.task import LabelledDomain
from muda_tf.estimators.base import Estimator
from muda_tf.estimators.linear_probe import LinearProbe, compute_class_means
from muda_tf.estimators.members import compute_scale
from muda_tf.estimators.neighbours import find_nearest_neighbours, spread_labels
from muda_tf.storage import schemas
from muda_tf.storage.feature_store import transform_rows

_MAX_PRIOR_SAMPLE_SIZE = 5000


@dataclasses.dataclass(eq=False)
class FeatureAligner(Estimator):
    """A mean and a scale for each domain.

    Args:
        neighbour_count: The neighbours whose predictions are compared with an image's.
        min_balance_score, max_balance_score: The balance score is near 0 for one class and near
            1 for several. `class_balance_` rises from 0 to 1 between these two values.
        max_prior_offset: The fraction of a class-imbalanced target's estimated prior that is
            preserved. The rest is taken as uniform, which leaves room for rare classes.
        distilled_prior_offset: The same where a teacher has labelled the target. Its labels hold a
            dominant class together, so more room can be left for the others.
        shrinkage_count: The target size at which its variance and the source's weigh the same.

    Attributes:
        class_balance_: From 0, for a target that looks like one class, to 1, for several.
    """

    neighbour_count: int = 5
    min_balance_score: float = 0.5
    max_balance_score: float = 0.8
    max_prior_offset: float = 0.8
    distilled_prior_offset: float = 0.4
    shrinkage_count: int = 10

    schema = schemas.FEATURE_ALIGNER
    source_mean_: np.ndarray = dataclasses.field(init=False, repr=False)
    source_scale_: np.ndarray = dataclasses.field(init=False, repr=False)
    target_mean_: np.ndarray = dataclasses.field(init=False, repr=False)
    target_scale_: np.ndarray = dataclasses.field(init=False, repr=False)
    class_balance_: float = dataclasses.field(init=False, repr=False)

    def fit(self, source: LabelledDomain, target: np.ndarray, probe: LinearProbe) -> Self:
        """Return the fitted aligner. `probe`, which need not be fitted, estimates the prior."""
        standardize = self._fit_source(source).transform_source
        classes, labels = np.unique(source.labels, return_inverse=True)
        probe = probe.fit(LabelledDomain(standardize(source.inputs), labels), len(classes))
        sample = standardize(target[sample_indices(len(target), _MAX_PRIOR_SAMPLE_SIZE)])
        balance, prior = self._estimate_class_prior(sample, probe)
        preserved_prior = self.max_prior_offset * (1 - balance) * prior
        return self._fit_target(source, target, preserved_prior, balance)

    def fit_to_prior(
        self, source: LabelledDomain, target: np.ndarray, prior: np.ndarray, balance: float
    ) -> Self:
        """Return the fitted aligner, given a teacher's `prior` over the source's classes."""
        return self._fit_target(source, target, self.distilled_prior_offset * prior, balance)

    def _fit_target(
        self,
        source: LabelledDomain,
        target: np.ndarray,
        preserved_prior: np.ndarray,
        balance: float,
    ) -> Self:
        fitted = self._fit_source(source)
        class_means, source_scale = compute_class_means(source), fitted.source_scale_
        offset = preserved_prior @ fitted.transform_source(class_means)
        # A small or class-imbalanced target says little about the variance of all classes.
        weight = balance * len(target) / (len(target) + self.shrinkage_count)
        scale = np.sqrt(weight * target.var(axis=0) + (1 - weight) * source_scale**2)
        mean = target.mean(axis=0) - offset * scale
        return fitted._with_fitted(target_mean_=mean, target_scale_=scale, class_balance_=balance)

    @property
    def shift(self) -> np.ndarray:
        """What covariate shift adds to a target feature vector."""
        return self.target_mean_ - self.source_mean_

    def transform_source(self, features: np.ndarray) -> np.ndarray:
        return _standardize(features, self.source_mean_, self.source_scale_)

    def transform_target(self, features: np.ndarray) -> np.ndarray:
        return _standardize(features, self.target_mean_, self.target_scale_)

    def inverse_transform_target(self, aligned: np.ndarray) -> np.ndarray:
        return (aligned * self.target_scale_ + self.target_mean_).astype(np.float32)

    def _fit_source(self, source: LabelledDomain) -> Self:
        mean, scale = compute_class_means(source).mean(axis=0), compute_scale(source.inputs)
        return self._with_fitted(source_mean_=mean, source_scale_=scale)

    def _estimate_class_prior(
        self, target: np.ndarray, probe: LinearProbe
    ) -> tuple[float, np.ndarray]:
        """Return the class balance, and the prior on the assumption of no covariate shift."""
        logits = probe.predict_logits(target)
        if len(target) < 2:
            return 0.0, softmax(logits[0])
        num_classes = logits.shape[1]
        count = int(np.clip(len(target) // num_classes // 2, 1, self.neighbour_count))
        neighbours, centred = find_nearest_neighbours(target, count), logits - logits.mean(axis=0)
        # With several classes, centring preserves the logits, and neighbours share predictions.
        preserved = centred.max(axis=1).mean() / max(logits.max(axis=1).mean(), 1e-9)
        agreement = _compute_neighbour_agreement(centred.argmax(axis=1), neighbours)
        score = (min(preserved, 1) + agreement) / 2
        balance = np.interp(score, [self.min_balance_score, self.max_balance_score], [0, 1])
        labels = spread_labels(softmax(logits, axis=1), neighbours, alpha=0.8).argmax(axis=1)
        return float(balance), np.bincount(labels, minlength=num_classes) / len(labels)


def _standardize(features: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return transform_rows(lambda rows: ((rows - mean) / scale).astype(np.float32), features)


def _compute_neighbour_agreement(labels: np.ndarray, neighbours: np.ndarray) -> float:
    """Return how often neighbours share a label: 0 at chance level, and 1 if always."""
    chance_agreement = np.sum((np.bincount(labels) / len(labels)) ** 2)
    return float(
        (np.mean(labels[neighbours] == labels[:, None]) - chance_agreement)
        / (1 - chance_agreement + 1e-9)
    )
