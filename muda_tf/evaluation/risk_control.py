"""Thresholds with a finite-sample guarantee, from exact binomial tests.

Given a random sample, a threshold misses its requirement on further images of the same
distribution with a probability of at most `SIGNIFICANCE_LEVEL`. No calibration is assumed.
"""

import math

import numpy as np

SIGNIFICANCE_LEVEL = 0.05
# The ratio of consecutive numbers of accepted images that are tested, and the limit on the tests.
_CANDIDATE_RATIO, _MAX_CANDIDATES = 0.85, 16


def compute_min_sample_count(requirement: float, level: float = SIGNIFICANCE_LEVEL) -> int:
    """Return the fewest samples that can certify a success rate, which is when all succeed."""
    return math.ceil(math.log(level) / math.log(requirement))


def find_recall_threshold(scores: np.ndarray, min_recall: float) -> float | None:
    """Return the highest score that `min_recall` of the population is certified to reach.

    This is a distribution-free tolerance limit. It is None if there are too few `scores`.
    """
    from scipy import stats  # Slow to import.

    p_values = stats.binom.cdf(np.arange(len(scores)), len(scores), 1 - min_recall)
    certified_count = int(np.sum(p_values <= SIGNIFICANCE_LEVEL))
    return float(np.sort(scores)[certified_count - 1]) if certified_count else None


def find_confidence_threshold(
    confidence: np.ndarray, is_correct: np.ndarray, min_accuracy: float
) -> float | None:
    """Return the lowest candidate confidence from which `min_accuracy` is certified, or None.

    The candidates are order statistics, above which the samples are again independent. Accuracy
    need not grow with confidence, so each is tested, with a Bonferroni correction.
    """
    from scipy import stats  # Slow to import.

    descending = np.sort(confidence)[::-1]
    counts = _list_candidate_counts(len(confidence), min_accuracy)
    for count in counts:
        threshold = np.nextafter(descending[count], 2) if count < len(confidence) else 0.0
        accepted = is_correct[confidence >= threshold]
        p_value = stats.binom.cdf(np.sum(~accepted), len(accepted), 1 - min_accuracy)
        if p_value <= SIGNIFICANCE_LEVEL / len(counts):
            return float(threshold)
    return None


def estimate_required_sample_count(
    confidence: np.ndarray, is_correct: np.ndarray, min_accuracy: float
) -> int | None:
    """Return about how many samples would certify `min_accuracy` at the observed error rates.

    It is None if a hundred times the minimum, or the present number, would not.
    """
    from scipy import stats  # Slow to import.

    errors = np.cumsum(~is_correct[np.argsort(-confidence, kind="stable")])
    first_total = max(len(errors) + 1, compute_min_sample_count(min_accuracy))
    if not len(errors):
        return first_total
    for total in np.geomspace(first_total, 100 * first_total, 50).round().astype(int):
        counts = np.array(_list_candidate_counts(total, min_accuracy))
        observed_counts = np.ceil(counts / total * len(errors)).astype(int)
        expected_errors = np.ceil(errors[observed_counts - 1] / observed_counts * counts)
        p_values = stats.binom.cdf(expected_errors, counts, 1 - min_accuracy)
        if p_values.min() <= SIGNIFICANCE_LEVEL / len(counts):
            return int(total)
    return None


def _list_candidate_counts(total: int, min_accuracy: float) -> list[int]:
    """Return the numbers of accepted images to test, largest first. They depend on no label."""
    counts = (int(total * _CANDIDATE_RATIO**index) for index in range(_MAX_CANDIDATES))
    return [
        count
        for test_count, count in enumerate(counts, 1)
        if count >= compute_min_sample_count(min_accuracy, SIGNIFICANCE_LEVEL / test_count)
    ]
