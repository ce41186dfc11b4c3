"""How often `muda calibrate`'s thresholds meet their requirement: python benchmarks/thresholds.py

An overconfident three-class model is simulated. Each trial fits thresholds to a new labelled
sample, and scores them on a large population. A refusal sets no threshold, so it is not a miss.
"""

import argparse

import numpy as np
from scipy.special import softmax

from muda_tf import UserError
from muda_tf.estimators.review import ReviewThresholds
from muda_tf.tables import format_markdown_table

CLASS_NAMES, CLASS_PRIOR = ["ok", "scratch", "dent"], [0.6, 0.2, 0.2]
POPULATION_SIZE = 30_000
# The number of labels, the required recall of "dent", and the required accuracy.
CONDITIONS = [
    *((count, 0.95, None) for count in (400, 2000)),
    *((count, None, 0.95) for count in (300, 2000)),
    *((count, None, 0.99) for count in (50, 2000)),
    (2000, 0.95, 0.95),
]


def simulate_predictions(rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
    """Return probabilities, `unknown` flags and labels."""
    labels = rng.choice(len(CLASS_NAMES), count, p=CLASS_PRIOR)
    logits = 2.2 * np.eye(len(CLASS_NAMES))[labels] + rng.normal(size=(count, len(CLASS_NAMES)))
    return softmax(2 * logits, axis=1).astype(np.float32), np.zeros(count, bool), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    trial_count, rng = parser.parse_args().trials, np.random.default_rng(0)
    probabilities, unknown, labels = simulate_predictions(rng, POPULATION_SIZE)
    probabilities = np.asfortranarray(probabilities)  # Reductions over a short row are faster.
    is_correct = probabilities.argmax(axis=1) == labels
    print(f"Without review, accuracy is {is_correct.mean():.1%}.")
    rows = [["Labels", "min_recall", "min_accuracy", "Refused", "Missed", "Reviewed"]]
    for count, recall, accuracy in CONDITIONS:
        min_recall, miss_count, review_rates = {"dent": recall} if recall else {}, 0, []
        for _ in range(trial_count):
            sample = simulate_predictions(rng, count)
            try:
                thresholds = ReviewThresholds.fit(*sample, CLASS_NAMES, min_recall, accuracy)
            except UserError:
                continue
            review = thresholds.apply(probabilities, unknown, CLASS_NAMES)
            misses_recall = (is_correct | review)[labels == 2].mean() < (recall or 0)
            miss_count += misses_recall or is_correct[~review].mean() < (accuracy or 0)
            review_rates.append(review.mean())
        fractions = 1 - len(review_rates) / trial_count, miss_count / trial_count
        reviewed = f"{np.mean(review_rates):.0%}" if review_rates else ""
        requirements = (str(value or "") for value in (count, recall, accuracy))
        rows.append([*requirements, *(f"{x:.1%}" for x in fractions), reviewed])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
