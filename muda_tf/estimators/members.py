"""The teacher's members: each source of knowledge about the target, as class logits."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from muda_tf.data.task import LabelledDomain
from muda_tf.estimators.linear_probe import compute_class_means
from muda_tf.estimators.neighbours import normalize_rows
from muda_tf.estimators.ridge import compute_balanced_weights, encode_centred, fit_ridge


@dataclasses.dataclass(frozen=True)
class Member:
    """One classifier's view of the target, before any adaptation.

    Attributes:
        logits: N x K, with a mean of zero in each row.
        weights: For each class, from 0 to 1, how far the evidence supports that column.
        source_accuracy: The balanced accuracy on source images that it was not fitted to.
    """

    logits: np.ndarray
    weights: np.ndarray
    source_accuracy: float | None = None

    def multiply_weights(self, factor: float) -> Member:
        return dataclasses.replace(self, weights=factor * self.weights)


class SourceClassifier(NamedTuple):
    """A class-balanced ridge classifier, and its leave-one-out logits on the source."""

    predict_logits: Callable[[np.ndarray], np.ndarray]
    held_out: np.ndarray


def fit_source_classifier(
    source: LabelledDomain, num_classes: int, ridge_penalty: float
) -> SourceClassifier:
    mean, scale = compute_class_means(source).mean(axis=0), compute_scale(source.inputs)
    targets, weights = (
        encode_centred(source.labels, num_classes),
        compute_balanced_weights(source.labels),
    )
    kernel, held_out = fit_ridge((source.inputs - mean) / scale, targets, weights, ridge_penalty)
    return SourceClassifier(lambda features: (features - mean) / scale @ kernel, held_out)


def fit_source_member(
    source: LabelledDomain, target: np.ndarray, num_classes: int, ridge_penalty: float
) -> Member:
    """Return a ridge classifier on one backbone's features of the source."""
    predict_logits, held_out = fit_source_classifier(source, num_classes, ridge_penalty)
    is_present = np.isin(np.arange(num_classes), source.labels)
    accuracy = compute_balanced_weights(source.labels) @ (held_out.argmax(axis=1) == source.labels)
    return Member(predict_logits(target), is_present.astype(float), float(accuracy))


def fit_text_member(
    source: LabelledDomain | None, target: np.ndarray, text_embeddings: np.ndarray
) -> Member:
    """Return the zero-shot classifier of the class names, weighted by its skill on the source.

    A name that is arbitrary or wrong does not select its own class there, so it gets no weight.
    """
    num_classes, texts = len(text_embeddings), normalize_rows(text_embeddings)
    member = create_member(normalize_rows(target) @ texts.T)
    if source is None:
        return member
    similarities = source.map_inputs(lambda x: create_member(normalize_rows(x) @ texts.T).logits)
    # Some names are nearer to every image than others are, in any domain.
    name_bias = compute_class_means(similarities).mean(axis=0)
    centred = similarities.inputs - name_bias
    accuracy = compute_balanced_weights(source.labels) @ (centred.argmax(axis=1) == source.labels)
    skill = max(0, (accuracy - 1 / num_classes) / (1 - 1 / num_classes))
    # One wrong name among right ones ranks its own class's images no higher than the others.
    ranks, separation = (
        (centred.argsort(axis=0).argsort(axis=0) + 0.5) / len(centred),
        np.ones(num_classes),
    )
    for label in np.unique(source.labels):
        is_own = source.labels == label
        separation[label] = 2 * (ranks[is_own, label].mean() - ranks[~is_own, label].mean())
    return Member(member.logits - name_bias, skill * np.clip(2 * separation, 0, 1), float(accuracy))


def create_member(logits: np.ndarray) -> Member:
    """Return a member of full weight, from any classifier's logits."""
    return Member(logits - logits.mean(axis=1, keepdims=True), np.ones(logits.shape[1]))


def combine_members(members: list[Member], centre: bool) -> np.ndarray:
    """Return the weighted mean of the members' logits, each scaled to unit deviation.

    With `centre`, each class's mean over the target is removed first: covariate shift adds a
    bias to every class, but so does a class-imbalanced target.
    """
    scaled = [m.weights * standardize_logits(m.logits, centre) for m in members]
    return sum(scaled) / np.maximum(sum(member.weights for member in members), 1e-6)


def standardize_logits(logits: np.ndarray, centre: bool = True) -> np.ndarray:
    logits = logits - logits.mean(axis=0) * centre
    return logits / max(float(np.sqrt(np.mean(logits**2))), 1e-9)


def compute_scale(features: np.ndarray) -> np.ndarray:
    """Return each feature's standard deviation, bounded away from zero."""
    deviation = features.std(axis=0)
    return deviation + 1e-3 * deviation.mean() + 1e-9


def compute_kappa(first: np.ndarray, second: np.ndarray) -> float:
    """Return Cohen's kappa of two label arrays, which is 0 where chance agreement is certain."""
    size = max(first.max(), second.max()) + 1
    chance_agreement = (
        np.bincount(first, minlength=size) @ np.bincount(second, minlength=size) / len(first) ** 2
    )
    return float((np.mean(first == second) - chance_agreement) / (1 - chance_agreement + 1e-9))


def measure_relevance(
    source: LabelledDomain | None, target: np.ndarray, text_embeddings: np.ndarray
) -> float:
    """Return how far the target resembles any class at all: 0 if unrelated, and otherwise 1.

    Classifiers must choose some class, and can agree on it, however unrelated the images are. So
    the target's best similarity to a name is placed between the source's similarities to its own
    classes (1) and to the other classes (0). Half way is enough, since covariate shift costs some.
    """
    if source is None:
        return 1.0
    texts = normalize_rows(text_embeddings)
    similarities, is_own = source.inputs @ texts.T, source.labels[:, None] == np.arange(len(texts))
    own, others = np.median(similarities[is_own]), similarities[~is_own]
    if own - np.median(others) < others.std():  # The names do not describe the images.
        return 1.0
    position = (np.median((target @ texts.T).max(axis=1)) - np.median(others)) / (
        own - np.median(others)
    )
    return float(np.interp(position, [0.3, 0.55], [0, 1]))
