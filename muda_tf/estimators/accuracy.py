"""Estimates the served model's accuracy on the target, from evidence that adaptation cannot make.

A model's confidence is no such evidence: self-training makes it confident of its errors too.
"""

import dataclasses
from typing import Self

import numpy as np
from scipy import special

from muda_tf.estimators.base import Estimator
from muda_tf.estimators.members import Member, compute_kappa, standardize_logits
from muda_tf.estimators.teacher import TeacherEnsemble
from muda_tf.evaluation.predictions import Predictions
from muda_tf.evaluation.unsupervised_metrics import compute_changed_fraction
from muda_tf.storage import schemas

_NO_EVIDENCE = "No independent model can check it, so its accuracy cannot be known without labels."
# The probability that the label-free evidence misleads altogether. It lets a few labels overrule.
_MISLEADING_PROBABILITY = 0.1
# Agreement cannot show the few errors that every model shares, such as wrong labels.
_MAX_ESTIMATE = 0.97


@dataclasses.dataclass(frozen=True)
class AccuracyEstimate:
    """Target accuracy as a fraction, its likely range, and the evidence in a sentence."""

    accuracy: float
    low: float
    high: float
    explanation: str
    has_evidence: bool = True


@dataclasses.dataclass(eq=False)
class AccuracyEstimator(Estimator):
    """Maps the agreement of independent classifiers, before self-training, to an accuracy.

    Args:
        midpoint, slope: Those of the logistic function from the agreement to the accuracy.
            docs/method.md says how they were fitted.
        min_text_skill: The skill on the source from which the class names confirm the backbones.
        min_half_width, error_half_width: The range extends by the first, plus the second times
            the estimated error rate.
        unconfirmed_margin: How much lower the range reaches without that confirmation, since two
            backbones can agree on a wrong assignment of the classes.
        expected_unknown_fraction: The fraction of false unknown flags. Any excess also lowers the
            range, since more images of that kind will have gone unflagged.

    Attributes:
        agreement_: From 0, at chance level, to 1.
        source_accuracy_: The best member's cross-validated accuracy on the source, or else 1.
        relevance_: From 0 to 1, how far the target resembles any class at all.
        is_independent_: Whether the agreement is evidence. It is none if there is one classifier,
            nor on an unconfirmed dominant class, on which unrelated images would agree too.
        is_confirmed_: Whether the class names are among the classifiers that agree.
    """

    midpoint: float = 0.28
    slope: float = 5.78
    min_text_skill: float = 0.5
    min_half_width: float = 0.06
    error_half_width: float = 0.7
    unconfirmed_margin: float = 0.13
    expected_unknown_fraction: float = 0.03

    schema = schemas.ACCURACY_ESTIMATOR
    agreement_: float = dataclasses.field(init=False, repr=False)
    source_accuracy_: float = dataclasses.field(init=False, repr=False)
    relevance_: float = dataclasses.field(init=False, repr=False)
    is_independent_: bool = dataclasses.field(init=False, repr=False)
    is_confirmed_: bool = dataclasses.field(init=False, repr=False)

    def fit(
        self, classifiers: list[Member], text: Member, teacher: TeacherEnsemble, relevance: float
    ) -> Self:
        """Return the fitted estimator, from the members other than `text`, which may be none."""
        num_classes, text_skill = text.logits.shape[1], float(text.weights.mean())
        is_confirmed = text_skill >= self.min_text_skill
        # Kappa is undefined on one class, so there the uncentred predictions must agree.
        dominance = teacher.dominance_ * is_confirmed

        def predict(member: Member, centre: bool) -> np.ndarray:
            return standardize_logits(member.logits, centre).argmax(axis=1)

        def measure_skill(first: np.ndarray, second: np.ndarray) -> float:
            return float((np.mean(first == second) - 1 / num_classes) / (1 - 1 / num_classes))

        final = teacher.probabilities_.argmax(axis=1)
        uncentred, centred = (
            measure_skill(final, predict(text, centre)) for centre in (False, True)
        )
        agreement = dominance * uncentred + (1 - dominance) * max(uncentred, centred)
        if classifiers:
            pair = [*classifiers, text][:2]
            mutual = (1 - dominance) * compute_kappa(*(predict(member, True) for member in pair))
            mutual += dominance * measure_skill(*(predict(member, False) for member in pair))
            agreement = float(
                np.average([mutual, agreement], weights=[1, text_skill * is_confirmed])
            )
        # An imported model whose classes have no usable names has nothing to be compared with.
        is_alone = len(classifiers) == 1 and not text_skill
        if is_alone:
            agreement = measure_skill(final, predict(classifiers[0], False))
        accuracies = [
            m.source_accuracy for m in [*classifiers, text] if m.source_accuracy is not None
        ]
        return self._with_fitted(
            agreement_=agreement,
            source_accuracy_=max(accuracies, default=1.0),
            relevance_=relevance,
            is_independent_=bool(classifiers)
            and not is_alone
            and (is_confirmed or teacher.dominance_ < 0.5),
            is_confirmed_=is_confirmed,
        )

    def estimate(
        self,
        num_classes: int,
        sample_size: int,
        fidelity: float,
        unknown_fraction: float,
        is_low_resolution: bool = False,
    ) -> AccuracyEstimate:
        """Return the estimate for a model that agrees with the teacher on `fidelity` of a sample.

        `unknown_fraction` of the sample seems to be of no class. With `is_low_resolution`, every
        backbone may lack the same detail, so the class names confirm nothing.
        """
        chance_accuracy, is_confirmed = (
            1 / num_classes,
            self.is_confirmed_ and not is_low_resolution,
        )
        expected = max(
            special.expit(self.slope * (self.agreement_ - self.midpoint)), chance_accuracy
        )
        supported = min(expected, self.source_accuracy_, _MAX_ESTIMATE)
        accuracy = float(supported * self.relevance_ * (1 + fidelity) / 2)
        if self.relevance_ < 1:
            explanation = "The target's images resemble the classes far less than the source's do."
        elif not self.is_independent_:
            return AccuracyEstimate(accuracy, 0.0, 1.0, _NO_EVIDENCE, has_evidence=False)
        else:
            explanation = (
                "Before adaptation, independent models agree on the target at "
                f"{max(self.agreement_, 0):.2f}, where 0 is chance and 1 is always."
            )
        half_width = np.hypot(
            self.min_half_width + self.error_half_width * (1 - accuracy),
            2 * np.sqrt(accuracy * (1 - accuracy) / sample_size),
        )
        low = accuracy - half_width - self.unconfirmed_margin * (not is_confirmed)
        low -= max(unknown_fraction - self.expected_unknown_fraction, 0)
        high = min(float(accuracy + half_width), 1)
        return AccuracyEstimate(accuracy, max(float(low), 0), high, explanation)


def estimate_without_evidence(
    before: Predictions, after: Predictions, source_accuracy: float | None
) -> AccuracyEstimate:
    """Return a rough estimate for a run with no teacher, in a range that excludes nothing.

    The uncertainty that survives adaptation stands for a few times as many errors, and a
    prediction that adaptation changed is usually, but not always, corrected.
    """
    chance_accuracy = 1 / after.probabilities.shape[1]
    accuracy = float(after.confidence.mean()) ** 3 * (
        1 - compute_changed_fraction(before, after) / 4
    )
    accuracy = min(
        max(accuracy, chance_accuracy), 1.0 if source_accuracy is None else source_accuracy
    )
    return AccuracyEstimate(accuracy, 0.0, 1.0, _NO_EVIDENCE, has_evidence=False)


def update_with_labels(prior: AccuracyEstimate, correct: float, count: float) -> AccuracyEstimate:
    """Return the posterior mean and 95% interval, given labels of images that were not trained on.

    The prior is a beta distribution as wide as the given range, mixed with a uniform one.
    """
    grid, mean = np.linspace(0, 1, 2001)[1:-1], np.clip(prior.accuracy, 0.02, 0.98)
    strength = max(mean * (1 - mean) / (max(prior.high - prior.low, 0.04) / 3.3) ** 2 - 1, 2)

    def compute_log_density(successes: float, failures: float) -> np.ndarray:
        return successes * np.log(grid) + failures * np.log1p(-grid)

    beta = special.softmax(compute_log_density(mean * strength - 1, (1 - mean) * strength - 1))
    density = (1 - _MISLEADING_PROBABILITY) * beta * len(grid) + _MISLEADING_PROBABILITY
    posterior = special.softmax(np.log(density) + compute_log_density(correct, count - correct))
    low, high = np.interp([0.025, 0.975], np.cumsum(posterior), grid)
    explanation = f"It is right on {correct} of {count} labelled images that it was not trained on."
    return AccuracyEstimate(
        float(grid @ posterior), float(low), 1 if correct == count else float(high), explanation
    )


def update_with_training_labels(
    prior: AccuracyEstimate, is_correct: np.ndarray
) -> AccuracyEstimate:
    """Return the estimate given leave-one-out predictions of the user's training labels.

    Each counts as half a label, since typical images are chosen and not random ones.
    """
    if not len(is_correct):
        return prior
    estimate = update_with_labels(prior, is_correct.sum() / 2, len(is_correct) / 2)
    explanation = (
        f"{is_correct.sum()} of your {len(is_correct)} labels are predicted from the others."
    )
    return dataclasses.replace(estimate, explanation=explanation)
