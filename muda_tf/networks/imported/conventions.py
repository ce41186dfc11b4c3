"""Selects a model's preprocessing and class order by agreement with reference predictions."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize, special

from muda_tf.errors import UserError
from muda_tf.networks.imported.base import ImportedModel
from muda_tf.networks.imported.preprocessing import Preprocessing, list_pixel_scales

_log = logging.getLogger(__name__)

# From a candidate's N x K logits to the N x K probabilities that they should predict.
type Reference = Callable[[np.ndarray], np.ndarray]

# Priors, in nats. Covariate shift changes the best temperature by a factor of a few, not of 255.
_LOG_TEMPERATURE_DEVIATION = 1.5
_UNCOMMON_SCALE_PENALTY, _UNCOMMON_ORDER_PENALTY = 1.0, 3.0
# A Bayes factor of 150, which is conventionally very strong evidence.
_MIN_DECISIVE_LOG_ODDS = 5.0
_MIN_AGREEMENT = 0.95


@dataclasses.dataclass(frozen=True)
class _Candidate:
    preprocessing: Preprocessing
    classes: np.ndarray
    is_correct: np.ndarray
    log_posterior: float


def select_preprocessings(
    imported: ImportedModel,
    images: np.ndarray,
    reference: Reference,
    stated_scale: str | None = None,
    stated_order: str | None = None,
    is_ground_truth: bool = False,
) -> list[Preprocessing]:
    """Return the preprocessing under which the model best predicts `reference`, and alternatives.

    Those are the others that the evidence does not exclude, and that no stated setting does.

    Args:
        imported: The model.
        images: A few dozen, resized by `imported.framing`.
        reference: Source labels, or the predictions of independent models.
        stated_scale, stated_order: The user's settings, which are always kept.
        is_ground_truth: Whether `reference` is labels. Only those can contradict a stated setting
            or the model's own preprocessing.

    Raises:
        UserError: If labels contradict a stated setting.
    """

    def evaluate(preprocessing: Preprocessing) -> _Candidate:
        return _evaluate_candidate(imported, images, reference, preprocessing)

    known_scale = stated_scale or imported.declared_pixel_scale
    scales = [known_scale] if known_scale else []
    if is_ground_truth or not known_scale:
        scales += list_pixel_scales(imported.framing.channels)
    candidates = [evaluate(Preprocessing(scale, stated_order)) for scale in dict.fromkeys(scales)]
    if np.ptp(images, axis=-1).any() and (is_ground_truth or not stated_order):
        # A wrong order rarely hides the right scale, so only the leading scales are reversed.
        leaders = [max(candidates, key=_get_log_posterior), *candidates[: bool(known_scale)]]
        reversed_orders = dict.fromkeys(c.preprocessing.reverse_channels() for c in leaders)
        candidates += map(evaluate, reversed_orders)

    def list_allowed(scale: str | None, order: str | None) -> list[_Candidate]:
        """Return those with the given settings, the most probable first."""
        allowed = (
            candidate
            for candidate in candidates
            if scale in (None, candidate.preprocessing.pixel_scale)
            and order in (None, candidate.preprocessing.channel_order)
        )
        return sorted(allowed, key=_get_log_posterior, reverse=True)

    allowed, best = list_allowed(known_scale, stated_order), list_allowed(None, None)[0]
    if is_significantly_better(best.is_correct, allowed[0].is_correct):
        allowed = list_allowed(stated_scale, stated_order)
    if is_significantly_better(best.is_correct, allowed[0].is_correct):
        raise _create_contradiction_error(allowed[0], best)
    _warn_of_alternatives(allowed[0], candidates)
    return [c.preprocessing for c in allowed if _is_plausible(c, allowed[0])]


def create_label_reference(labels: np.ndarray) -> Reference:
    """Return one-hot `labels`, in the class order that best matches each candidate."""

    def encode_labels(logits: np.ndarray) -> np.ndarray:
        order = _match_classes(logits.argmax(axis=1), labels, logits.shape[1])
        return np.eye(len(order))[np.argsort(order)[labels]]

    return encode_labels


def select_class_order(
    predicted: np.ndarray, labels: np.ndarray, class_names: Sequence[str], is_stated: bool
) -> list[str]:
    """Return `class_names` in the model's output order.

    Args:
        predicted: The index of the model's highest output, for each of some source images.
        labels: Their indices in `class_names`.
        class_names: In the stated order, or else in natural order.
        is_stated: Whether the user gave the order.

    Raises:
        UserError: If the labels contradict the stated order.
    """
    order = np.arange(len(class_names))
    if not is_stated:  # Keras and torchvision sort directory names as strings: 1, 10, 2.
        lexicographic = np.argsort(np.array(class_names))
        order = max(order, lexicographic, key=lambda o: np.sum(o[predicted] == labels))
    matched = _match_classes(predicted, labels, len(order))
    is_correct = matched[predicted] == labels
    # Matching also improves a model that is at chance, but not to a majority.
    if is_correct.mean() > 0.5 and is_significantly_better(is_correct, order[predicted] == labels):
        if is_stated:
            raise UserError(
                f"The model's classes are not in the order {list(class_names[:12])}: the source "
                f"labels indicate {[class_names[i] for i in matched[:12]]}. Correct --class_names."
            )
        order = matched
    return [class_names[index] for index in order.tolist()]


def is_significantly_better(is_correct: np.ndarray, is_baseline_correct: np.ndarray) -> bool:
    """Return the result of a sign test, at two standard errors, on the discordant images."""
    gain = int(is_correct.sum()) - int(is_baseline_correct.sum())
    return gain > 2 * math.sqrt(np.sum(is_correct != is_baseline_correct))


def _match_classes(predicted: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Return the label of each output under the most accurate assignment; ties keep the order."""
    counts = np.eye(num_classes) / (num_classes + 1)
    np.add.at(counts, (predicted, labels), 1)
    return optimize.linear_sum_assignment(counts, maximize=True)[1]


def _evaluate_candidate(
    imported: ImportedModel, images: np.ndarray, reference: Reference, preprocessing: Preprocessing
) -> _Candidate:
    """The likelihood is taken at the best temperature, so that confidence alone gains nothing."""
    logits = imported.predict_logits(images, preprocessing).astype(np.float64)
    expected = reference(logits)

    def compute_loss(log_temperature: float) -> float:
        log_likelihood = np.sum(expected * special.log_softmax(logits / np.exp(log_temperature), 1))
        return (log_temperature / _LOG_TEMPERATURE_DEVIATION) ** 2 / 2 - log_likelihood

    loss = optimize.minimize_scalar(compute_loss, bounds=(-8, 12), method="bounded").fun
    loss += _UNCOMMON_SCALE_PENALTY * (preprocessing.pixel_scale != "0-1")
    loss += _UNCOMMON_ORDER_PENALTY * (not preprocessing.has_default_order)
    classes = logits.argmax(axis=1)
    return _Candidate(preprocessing, classes, classes == expected.argmax(axis=1), -loss)


def _get_log_posterior(candidate: _Candidate) -> float:
    return candidate.log_posterior


def _is_plausible(candidate: _Candidate, selected: _Candidate) -> bool:
    return candidate.log_posterior > selected.log_posterior - _MIN_DECISIVE_LOG_ODDS


def _warn_of_alternatives(selected: _Candidate, candidates: Sequence[_Candidate]) -> None:
    alternatives = [
        str(candidate.preprocessing)
        for candidate in candidates
        if _is_plausible(candidate, selected)
        and np.mean(candidate.classes == selected.classes) < _MIN_AGREEMENT
    ]
    if alternatives:
        _log.warning(
            "Using %s, but the model might expect %s. Pass the correct flags.",
            *(selected.preprocessing, " or ".join(alternatives)),
        )


def _create_contradiction_error(stated: _Candidate, best: _Candidate) -> UserError:
    return UserError(
        f"The model's source accuracy is {stated.is_correct.mean():.0%} with "
        f"{stated.preprocessing}, and {best.is_correct.mean():.0%} with {best.preprocessing}. "
        "Correct the flags."
    )
