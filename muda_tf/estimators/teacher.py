"""The teacher: an ensemble of independent classifiers that labels a sample of the target."""

import dataclasses
from typing import Self

import numpy as np
from scipy.special import softmax

from muda_tf.data.task import UNKNOWN, LabelledDomain
from muda_tf.estimators.base import Estimator
from muda_tf.estimators.members import (
    Member,
    combine_members,
    compute_kappa,
    standardize_logits,
)
from muda_tf.estimators.ridge import encode_centred
from muda_tf.estimators.target_graph import TargetGraph
from muda_tf.estimators.target_labels import fit_member_weights, update_prior
from muda_tf.storage import schemas

# The label of a sampled image that the user has not labelled.
UNLABELLED = UNKNOWN - 1
_PRIOR_MATCHING_ITERATIONS = 10
# Added to a cut, so that the ratio of two cuts near zero decides nothing.
_CUT_TOLERANCE = 0.01
# A difference of this many correct labels between two models is noise.
_LABEL_TOLERANCE = 1


@dataclasses.dataclass(eq=False)
class TeacherEnsemble(Estimator):
    """Weighs its members, estimates the target's class prior, and self-trains under that prior.

    Args:
        target_sample_size, source_sample_size: The images that the large backbone encodes.
        min_images_per_class: It raises both sample sizes when there are many classes.
        merged_share: The share of its patches that the large backbone merges, four times over.
        text_weight: The weight of class names that classify the source perfectly, beside a
            source classifier's 1. Covariate shift biases them least, since they have no source.
        source_penalty, target_penalty: The ridge penalties of the classifiers that are fitted to
            the source, and to the target's pseudo-labels.
        neighbour_count, neighbour_weight: Predictions are smoothed over this many neighbours.
        logit_scale: The deviation of the logits, which sets the pseudo-labels' sharpness.
        rounds: The rounds of self-training.
        self_training_weight: The weight of the pseudo-labels' classifier, beside the members' 1.
        prior_step_size: How far each round moves the prior towards the predicted distribution.
        offset_retention: The fraction of each class's mean logit that self-training under no
            prior keeps. Class imbalance causes that mean, but so does covariate shift.
        offset_text_factor: It multiplies `text_weight` in that mean.
        prior_gain: The factor by which that self-training amplifies the predicted imbalance.
        min_trusted_skill: The text member's skill, or else the kappa of the uncentred classifiers,
            from which the mean logits are evidence of imbalance.
        min_cut_ratio: Given that evidence, the target is class-imbalanced if a uniform prior
            separates this many times as many neighbours as no prior does.
        min_balanced_retention: Without that evidence, the target is class-imbalanced if centring
            keeps less than this fraction of the top logits, as under one dominant class.
        label_penalty: The ridge penalty of the classifier that is fitted to the user's labels.

    Attributes:
        probabilities_: N x K, after self-training.
        initial_labels_: The members' joint prediction, with no adaptation.
        dominance_: From 0, for a target of several classes, to 1, for one dominant class.
        source_weight_: From 0 to 1, how far the user's labels confirm the source.
        held_out_correct_: For each of those labels, whether it is predicted from the others.
    """

    target_sample_size: int = 400
    source_sample_size: int = 200
    min_images_per_class: int = 6
    merged_share: float = 0.3
    text_weight: float = 2.0
    source_penalty: float = 10.0
    target_penalty: float = 0.3
    neighbour_count: int = 5
    neighbour_weight: float = 0.4
    logit_scale: float = 3.0
    rounds: int = 6
    self_training_weight: float = 1.2
    prior_step_size: float = 0.5
    offset_retention: float = 0.8
    offset_text_factor: float = 4.0
    prior_gain: float = 1.25
    min_trusted_skill: float = 0.5
    min_cut_ratio: float = 1.4
    min_balanced_retention: float = 0.6
    label_penalty: float = 0.1

    schema = schemas.TEACHER_ENSEMBLE
    probabilities_: np.ndarray = dataclasses.field(init=False, repr=False)
    initial_labels_: np.ndarray = dataclasses.field(init=False, repr=False)
    dominance_: float = dataclasses.field(init=False, repr=False)
    held_out_correct_: np.ndarray = dataclasses.field(init=False, repr=False)
    source_weight_: float = dataclasses.field(init=False, repr=False)

    def build_graph(self, features: list[np.ndarray], num_classes: int) -> TargetGraph:
        """Return the graph of each backbone's `features`, with fewer neighbours if they are few."""
        class_size = len(features[0]) // num_classes
        return TargetGraph.build(features, min(max(class_size // 2, 2), self.neighbour_count))

    def fit(
        self, classifiers: list[Member], text: Member, graph: TargetGraph, labels: np.ndarray
    ) -> Self:
        """Return the fitted ensemble.

        Args:
            classifiers, text: The members' logits on the sample. `classifiers` may be empty.
            graph: That of the sample.
            labels: The user's training label of each image, `UNKNOWN` or `UNLABELLED`.
        """
        members = [*_weigh_by_source_error(classifiers), text.multiply_weights(self.text_weight)]
        regressor = graph.build_regressor(np.arange(len(labels)), self.target_penalty)
        logits, num_classes = combine_members(members, True), len(text.weights)
        prior = np.full(num_classes, 1 / num_classes)
        probabilities = self._train_under_prior(logits, prior, graph, regressor)
        unconstrained = self._train_without_prior(members, graph, regressor)
        if self._is_imbalanced(members, graph, probabilities, unconstrained):
            probabilities, prior = unconstrained, _count_predictions(unconstrained)
        fitted = self._with_fitted(
            probabilities_=probabilities.astype(np.float32),
            initial_labels_=combine_members(members, False).argmax(axis=1),
            dominance_=_measure_dominance(prior),
            source_weight_=1.0,
            held_out_correct_=np.zeros(0, bool),
        )
        known = LabelledDomain(np.arange(len(labels)), labels).select(labels >= 0)
        if not len(known.labels):
            return fitted
        return fitted._apply_labels(members, graph, regressor, known, prior)

    def _train_under_prior(
        self,
        logits: np.ndarray,
        prior: np.ndarray,
        graph: TargetGraph,
        regressor: np.ndarray,
        known: LabelledDomain | None = None,
    ) -> np.ndarray:
        """Return self-trained probabilities whose mean is near `prior`, from centred `logits`.

        A prior that the `known` labels have not checked moves towards the predictions.
        """
        logits, step_size = standardize_logits(logits), 0 if known else self.prior_step_size

        def predict(scores: np.ndarray) -> np.ndarray:
            scores = self.logit_scale * standardize_logits(scores)
            probabilities = graph.smooth(_match_prior(scores, prior), self.neighbour_weight)
            return _set_labels(probabilities, known) if known else probabilities

        probabilities = predict(logits)
        for _ in range(self.rounds):
            prior = prior + step_size * (_count_predictions(probabilities) - prior)
            held_out = standardize_logits(regressor @ (probabilities - probabilities.mean(axis=0)))
            probabilities = predict(logits + self.self_training_weight * held_out)
        return probabilities

    def _train_without_prior(
        self, members: list[Member], graph: TargetGraph, regressor: np.ndarray
    ) -> np.ndarray:
        """Return self-trained probabilities in which each class takes as many images as it wins."""
        *classifiers, text = members
        weighted = [*classifiers, text.multiply_weights(self.offset_text_factor)]
        offsets = self.offset_retention * combine_members(weighted, False).mean(axis=0)
        logits = standardize_logits(combine_members(members, True) + offsets, False)

        def predict(scores: np.ndarray) -> np.ndarray:
            scores = self.logit_scale * standardize_logits(scores, False)
            return graph.smooth(softmax(scores, axis=1), self.neighbour_weight)

        probabilities = predict(logits)
        for _ in range(self.rounds):
            mean = probabilities.mean(axis=0)
            held_out = regressor @ (probabilities - mean) + self.prior_gain * (mean - mean.mean())
            held_out = standardize_logits(held_out, False)
            probabilities = predict(logits + self.self_training_weight * held_out)
        return probabilities

    def _is_imbalanced(
        self,
        members: list[Member],
        graph: TargetGraph,
        balanced: np.ndarray,
        unconstrained: np.ndarray,
    ) -> bool:
        """A wrong uniform prior must split a class, and so separates similar images.

        Merging classes that are merely hard separates fewer too, so that test needs members whose
        uncentred predictions can be trusted.
        """
        logits, skill = (
            combine_members(members, False),
            members[-1].weights.mean() / max(self.text_weight, 1e-9),
        )
        retained = (logits - logits.mean(axis=0)).max(axis=1).mean()
        if retained < self.min_balanced_retention * logits.max(axis=1).mean():
            return True
        if len(members) > 2:
            skill = max(skill, compute_kappa(*(m.logits.argmax(axis=1) for m in members[:2])))
        cut, least_cut = (graph.measure_cut(p.argmax(axis=1)) for p in (balanced, unconstrained))
        is_split = cut > self.min_cut_ratio * (least_cut + _CUT_TOLERANCE)
        return bool(is_split and skill >= self.min_trusted_skill)

    def _apply_labels(
        self,
        members: list[Member],
        graph: TargetGraph,
        regressor: np.ndarray,
        known: LabelledDomain,
        prior: np.ndarray,
    ) -> Self:
        """Return this fitted ensemble, after the user's labels.

        They make one more member, and so does the result without them. Every member is weighted
        to maximise the labels' likelihood, so a source that misleads gets no weight.
        """
        prior, previous = update_prior(prior, known.labels), self.probabilities_
        from_labels = graph.build_regressor(known.inputs, self.label_penalty) @ encode_centred(
            known.labels, len(prior)
        )
        columns = np.stack(
            [
                standardize_logits(graph.smooth(from_labels, self.neighbour_weight / 2)),
                standardize_logits(regressor @ (previous - previous.mean(axis=0))),
                *(np.minimum(m.weights, 1) * standardize_logits(m.logits) for m in members),
            ]
        )
        weights = fit_member_weights(columns, known, prior, self.logit_scale)
        logits = np.tensordot(weights, columns, 1)
        is_correct, was_correct = (
            scores[known.inputs].argmax(axis=1) == known.labels for scores in (logits, previous)
        )
        # Chosen labels overstate the rare classes, so they must earn a dominated target's change.
        required_count = max(is_correct.sum() - _LABEL_TOLERANCE, len(known.labels) / 2)
        if self.dominance_ == 1 and was_correct.sum() >= required_count:
            return self._with_fitted(
                probabilities_=_set_labels(previous, known), held_out_correct_=was_correct
            )
        probabilities = self._train_under_prior(logits, prior, graph, regressor, known)
        return self._with_fitted(
            probabilities_=probabilities.astype(np.float32),
            dominance_=_measure_dominance(prior),
            source_weight_=float(min(weights[1:].sum() / weights[0], 1)),
            held_out_correct_=is_correct,
        )


def _weigh_by_source_error(members: list[Member]) -> list[Member]:
    """Weigh each by the inverse of its cross-validated error, softened so that 1% is not 2%."""
    errors = [None if m.source_accuracy is None else 1.1 - m.source_accuracy for m in members]
    best = min(filter(None, errors), default=1.0)
    return [
        m.multiply_weights(best / (error or best)) for m, error in zip(members, errors, strict=True)
    ]


def _set_labels(probabilities: np.ndarray, known: LabelledDomain) -> np.ndarray:
    probabilities = probabilities.copy()
    probabilities[known.inputs] = np.eye(probabilities.shape[1])[known.labels]
    return probabilities


def _measure_dominance(prior: np.ndarray) -> float:
    """Return 0 up to a mild imbalance, and 1 if one class has about three quarters of `prior`."""
    concentration = (prior @ prior - prior.mean()) / (1 - prior.mean())
    return float(np.interp(concentration, [0.2, 0.5], [0, 1]))


def _count_predictions(probabilities: np.ndarray) -> np.ndarray:
    counts = np.bincount(probabilities.argmax(axis=1), minlength=probabilities.shape[1])
    return counts / counts.sum()


def _match_prior(logits: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return probabilities whose mean is near `prior`, by Sinkhorn's iteration on a class bias."""
    bias = np.zeros(len(prior))
    for _ in range(_PRIOR_MATCHING_ITERATIONS):
        probabilities = softmax(logits + bias, axis=1)
        bias += np.log((prior + 1e-4) / (probabilities.mean(axis=0) + 1e-4))
    return probabilities
