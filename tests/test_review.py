"""Review thresholds, and their guarantee, on simulated predictions."""

import numpy as np
import pytest
from scipy.special import softmax

from muda_tf import UserError
from muda_tf.estimators.review import ReviewThresholds, compute_review, validate_requirements
from muda_tf.evaluation import risk_control

NAMES = ["ok", "scratch", "dent"]


def simulate_predictions(rng, count, margin=2.5):
    """Return overconfident probabilities, `unknown` flags and class-imbalanced labels."""
    labels = rng.choice(3, count, p=[0.6, 0.2, 0.2])
    logits = margin * np.eye(3)[labels] + rng.normal(size=(count, 3))
    return softmax(2 * logits, axis=1).astype("float32"), np.zeros(count, bool), labels


def test_compute_review_flags_rival_class_low_confidence_and_unknown():
    probabilities = np.array(
        [[0.9, 0.05, 0.05], [0.8, 0.2, 0], [0.1, 0.9, 0], [0.55, 0, 0.45], [1, 0, 0]], "float32"
    )
    review = compute_review(probabilities, np.arange(5) == 4, np.float32([2, 0.2, 2]), 0.6)
    assert review.tolist() == [False, True, False, True, True]


@pytest.mark.parametrize(("count", "expected"), [(58, None), (59, 0), (92, 0), (93, 1), (124, 2)])
def test_recall_threshold_matches_wilks_sample_sizes(count, expected):
    assert risk_control.find_recall_threshold(np.arange(count)[::-1], 0.95) == expected


@pytest.mark.parametrize(
    ("min_recall", "min_accuracy"), [({"dent": 0.95}, None), ({}, 0.97), ({"dent": 0.95}, 0.97)]
)
def test_thresholds_meet_requirements_on_population(min_recall, min_accuracy):
    rng = np.random.default_rng(0)
    probabilities, unknown, labels = simulate_predictions(rng, 20_000)
    is_correct, outcomes = probabilities.argmax(axis=1) == labels, []
    assert is_correct.mean() < 0.94
    for _ in range(50):
        sample = simulate_predictions(rng, 3000)
        thresholds = ReviewThresholds.fit(*sample, NAMES, min_recall, min_accuracy)
        review = thresholds.apply(probabilities, unknown, NAMES)
        recall, accuracy = (is_correct | review)[labels == 2].mean(), is_correct[~review].mean()
        outcomes.append([recall >= min_recall.get("dent", 0), accuracy >= (min_accuracy or 0)])
        assert review.mean() < 0.5
    assert np.mean(outcomes, axis=0).min() >= 0.9


def test_confidence_threshold_is_rarely_certified_just_below_requirement():
    rng = np.random.default_rng(0)
    thresholds = [
        risk_control.find_confidence_threshold(rng.random(400), rng.random(400) < 0.949, 0.95)
        for _ in range(300)
    ]
    assert np.mean([threshold is not None for threshold in thresholds]) <= 0.05


def test_confidence_threshold_does_not_split_ties():
    is_correct = np.arange(400) < 300
    assert risk_control.find_confidence_threshold(np.ones(400, "f4"), is_correct, 0.95) is None


def test_fit_needs_no_thresholds_for_error_free_model():
    sample = simulate_predictions(np.random.default_rng(0), 600, margin=20)
    thresholds = ReviewThresholds.fit(*sample, NAMES, {"dent": 0.95}, 0.95)
    assert (thresholds.class_thresholds, thresholds.min_confidence) == ({}, 0)


def test_fit_counts_unflagged_images_of_no_class_as_errors():
    probabilities, unknown, labels = simulate_predictions(np.random.default_rng(0), 600, margin=20)
    labels[::4] = -1
    with pytest.raises(UserError, match="No confidence threshold reaches .* 450 of 600"):
        ReviewThresholds.fit(probabilities, unknown, labels, NAMES, {}, 0.95)
    thresholds = ReviewThresholds.fit(probabilities, labels == -1, labels, NAMES, {}, 0.95)
    assert thresholds.min_confidence == 0


@pytest.mark.parametrize(
    ("min_recall", "min_accuracy", "message"),
    [
        ({"dent": 0.95}, None, "needs at least 59 images of 'dent', and there are 1"),
        ({}, 0.99, "50 of 50 predictions are correct, .* about 299 are needed"),
    ],
)
def test_fit_states_required_label_count(min_recall, min_accuracy, message):
    sample = simulate_predictions(np.random.default_rng(0), 50, margin=20)
    with pytest.raises(UserError, match=message):
        ReviewThresholds.fit(*sample, NAMES, min_recall, min_accuracy)


@pytest.mark.parametrize(
    ("min_recall", "min_accuracy", "message"),
    [
        ({}, None, "Give --min_recall"),
        (0.95, None, "must map class names"),
        ({"dnet": 0.9}, None, "'dnet', which is not a class"),
        ({"dent": 95}, None, "`min_recall` must be above 0 and below 1"),
        ({}, 1.0, "`min_accuracy` must be"),
        ({}, float("nan"), "`min_accuracy` must be"),
    ],
)
def test_validate_requirements_names_invalid_argument(min_recall, min_accuracy, message):
    with pytest.raises(UserError, match=message):
        validate_requirements(NAMES, min_recall, min_accuracy)
