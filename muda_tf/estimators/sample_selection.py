"""Selecting the target images that are most worth labelling."""

from typing import NamedTuple

import numpy as np

from muda_tf.estimators.neighbours import normalize_rows
from muda_tf.evaluation.target_sample import TargetSample

# Random labels can only confirm a model that is probably accurate enough. Below this estimated
# accuracy every label trains, and above it half of them measure.
_MIN_MEASURED_ACCURACY, _MEASURING_FRACTION = 0.75, 0.5
# A search for one class considers this many times `count` of its most probable images.
_CLASS_SEARCH_FACTOR = 2


class Suggestion(NamedTuple):
    """An image to label. One that is to "measure" has no guess, which would bias the label."""

    path: str
    guess: str
    purpose: str


def select_samples(
    sample: TargetSample,
    class_names: list[str],
    count: int,
    estimated_accuracy: float | None = None,
    class_index: int | None = None,
) -> list[Suggestion]:
    """Return at most `count` unlabelled images, shuffled so that stopping early keeps both kinds.

    Args:
        sample: The served model's outputs on the target.
        class_names: The model's classes.
        count: The number of images.
        estimated_accuracy: The verdict's, which decides how many images measure.
        class_index: A class to search for. Every image is then for training.
    """
    rng = np.random.default_rng(int(sample.is_labelled.sum()))
    _, distinct = np.unique(sample.pixel_hashes, return_index=True)
    candidates = rng.permutation(distinct[~sample.is_labelled[distinct]])
    count = min(count, len(candidates))
    is_measurable = estimated_accuracy is None or estimated_accuracy >= _MIN_MEASURED_ACCURACY
    measuring_count = (
        int(_MEASURING_FRACTION * count) if is_measurable and class_index is None else 0
    )
    # These are drawn first, or they would be a sample of the atypical images.
    measuring, candidates = np.split(candidates, [measuring_count])
    if class_index is None:
        training = _cover_classes(sample, candidates, count - measuring_count)
    else:
        order = np.argsort(-sample.probabilities[candidates, class_index], kind="stable")
        training = _find_medoids(sample, candidates[order[: _CLASS_SEARCH_FACTOR * count]], count)
    guesses = sample.probabilities.argmax(axis=1)
    selected = [Suggestion(str(sample.paths[index]), "", "measure") for index in measuring]
    selected += [
        Suggestion(str(sample.paths[i]), class_names[guesses[i]], "teach") for i in training
    ]
    return [selected[index] for index in rng.permutation(len(selected))]


def _cover_classes(sample: TargetSample, candidates: np.ndarray, count: int) -> list[int]:
    """Return medoids, with the most probable image of each class that they would miss.

    Such an image replaces a medoid of the class that has the most.
    """
    selected, predictions = (
        _find_medoids(sample, candidates, count),
        sample.probabilities.argmax(axis=1),
    )
    covered = predictions[[*selected, *np.flatnonzero(sample.is_labelled)]]
    for label in np.setdiff1d(predictions[candidates], covered) if selected else ():
        counts = np.bincount(predictions[selected])
        if counts.max() > 1:
            matches = candidates[predictions[candidates] == label]
            position = np.flatnonzero(predictions[selected] == counts.argmax())[-1]
            selected[position] = int(matches[sample.probabilities[matches, label].argmax()])
    return selected


def _find_medoids(sample: TargetSample, candidates: np.ndarray, count: int) -> list[int]:
    """Return the image nearest to the centre of each k-means cluster.

    The model's uncertainty is ignored: where labels matter most, it is confidently wrong.
    """
    from sklearn.cluster import KMeans  # Slow to import.

    if count >= len(candidates) or count == 0:
        return candidates[:count].tolist()
    embeddings = sample.embeddings.astype(np.float32)
    units = normalize_rows(embeddings[candidates] - embeddings.mean(axis=0))
    positions: list[int] = []
    for similarities in (
        KMeans(count, n_init=3, random_state=0).fit(units).cluster_centers_ @ units.T
    ):
        similarities[positions] = -np.inf
        positions.append(int(similarities.argmax()))
    return candidates[positions].tolist()
