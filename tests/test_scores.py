"""Metrics with and without labels, and checkpoint selection, on simulated predictions."""

import numpy as np
import pytest

from muda_tf.evaluation import metrics, unsupervised_metrics
from muda_tf.evaluation.predictions import Predictions
from muda_tf.evaluation.unsupervised_metrics import CollapseDetector, UnsupervisedMetrics
from muda_tf.training.checkpoint_selection import select_checkpoint


def create_confident_predictions(classes, class_count=6):
    return Predictions(np.eye(class_count)[classes] * 0.994 + 0.001, np.zeros(len(classes)))


VARIED = create_confident_predictions(np.arange(60) % 6)
CONSTANT = create_confident_predictions(np.zeros(60, int))
UNIFORM = Predictions(VARIED.probabilities * 0.01 + 0.99 / 6, np.zeros(60))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("class_count", "image_count"), [(2, 200), (4, 200), (100, 40)])
def test_compute_metrics_matches_definitions(class_count, image_count):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(class_count), image_count).astype("float32")
    predictions = Predictions(probabilities, rng.random(image_count))
    labels, predicted = rng.integers(0, class_count, image_count), predictions.classes
    result = metrics.compute_metrics(predictions, labels, list(map(str, range(class_count))))
    confusion = np.zeros((class_count, class_count), int)
    np.add.at(confusion, (labels, predicted), 1)
    assert result["confusion"] == confusion.tolist()
    assert result["accuracy"] == np.mean(labels == predicted)
    recall = [np.mean(predicted[labels == label] == label) for label in np.unique(labels)]
    assert result["mean_class_accuracy"] == pytest.approx(np.mean(recall))
    log_likelihoods = np.log(probabilities[np.arange(image_count), labels])
    assert result["negative_log_likelihood"] == pytest.approx(-log_likelihoods.mean(), abs=1e-5)
    is_kept = predictions.uncertainty < np.median(predictions.uncertainty)
    assert result["accuracy_at_coverage"]["0.5"] == np.mean((predicted == labels)[is_kept])


def test_precision_and_recall_are_none_without_denominator():
    predictions = create_confident_predictions([0, 0, 0, 0, 2], 3)
    result = metrics.compute_metrics(predictions, np.array([0, 0, 0, 1, 1]), "abc")
    assert result["class_precision"] == {"a": 0.75, "b": None, "c": 0.0}
    assert result["class_recall"] == result["class_accuracy"] == {"a": 1.0, "b": 0.0, "c": None}
    assert result["class_precision_interval"]["a"] == pytest.approx((0.3006, 0.9544), abs=1e-4)
    assert result["class_recall_interval"]["a"] == pytest.approx((0.4385, 1), abs=1e-4)
    assert result["class_precision_interval"]["b"] is result["class_recall_interval"]["c"] is None


def test_calibration_error_matches_worked_example():
    predictions = Predictions(np.array([[0.9, 0.1]] * 2 + [[0.55, 0.45]] * 2), np.zeros(4))
    assert metrics.compute_calibration_error(predictions, np.array([0, 1, 0, 0])) == pytest.approx(
        (0.4 + 0.45) / 2
    )


def test_mutual_information_is_log_class_count_for_one_hot_predictions():
    assert unsupervised_metrics.compute_mutual_information(
        Predictions(np.eye(4), np.zeros(4))
    ) == pytest.approx(np.log(4), abs=1e-6)


def select_model_name(models, validation_count):
    return select_checkpoint(
        lambda step: UnsupervisedMetrics(*models[step]),
        lambda before, after: CollapseDetector().detect(before, after, validation_count),
        list(models),
        last_step=10,
    ).model_name


@pytest.mark.parametrize(
    ("middle", "last", "source_accuracy", "expected"),
    [
        (VARIED, VARIED, 0.9, "adapted"),
        (VARIED, CONSTANT, 0.9, "earlier"),
        (CONSTANT, CONSTANT, 0.9, "source_only"),
        (UNIFORM, UNIFORM, 0.9, "source_only"),
        (VARIED, VARIED, 0.5, "source_only"),
    ],
)
def test_select_checkpoint_skips_collapsed_steps(middle, last, source_accuracy, expected):
    models = {0: (VARIED, 0.9), 5: (middle, source_accuracy), 10: (last, source_accuracy)}
    assert select_model_name(models, validation_count=99) == expected


@pytest.mark.parametrize(("error_count", "expected"), [(2, "adapted"), (3, "source_only")])
def test_select_checkpoint_tolerates_two_validation_errors(error_count, expected):
    models = {0: (VARIED, 1.0), 10: (VARIED, 1 - error_count / 6)}
    assert select_model_name(models, validation_count=6) == expected


@pytest.mark.parametrize(("correct", "count"), [(0, 5), (27, 28), (10, 10), (431, 600)])
def test_wilson_interval_matches_formula(correct, count):
    z = 1.959964
    centre = correct + z**2 / 2
    radius = z * np.sqrt(correct * (count - correct) / count + z**2 / 4)
    expected = np.array([centre - radius, centre + radius]) / (count + z**2)
    assert metrics.compute_wilson_interval(correct, count) == pytest.approx(expected, abs=1e-6)


def score_ranked_errors(is_error):
    confidence = np.linspace(0.99, 0.6, len(is_error))
    predictions = Predictions(np.column_stack([confidence, 1 - confidence]), 1 - confidence)
    return metrics.compute_metrics(predictions, is_error.astype(int), "ab"), confidence


def test_confidence_thresholds_are_withheld_for_small_error_free_sample():
    result, _ = score_ranked_errors(np.zeros(50, bool))
    assert result["thresholds"] == {"0.95": None, "0.99": None}
    assert result["thresholds_required_images"] == {"0.95": 59, "0.99": 299}


def test_confidence_threshold_excludes_low_confidence_errors():
    result, confidence = score_ranked_errors(np.arange(400) >= 300)
    threshold = result["thresholds"]["0.95"]
    assert 250 < threshold["images"] == np.sum(confidence >= threshold["confidence"]) <= 300
    assert threshold["accuracy"] == 1 and result["thresholds"]["0.99"] is None
