import numpy as np
import pytest
from scipy import stats

from muda_tf.estimators.accuracy import (
    AccuracyEstimate,
    estimate_without_evidence,
    update_with_labels,
)
from muda_tf.estimators.calibration import apply_temperature, fit_temperature
from muda_tf.estimators.verdict import compute_verdict, count_labels_needed
from muda_tf.evaluation.metrics import compute_wilson_interval
from muda_tf.evaluation.predictions import Predictions
from muda_tf.evaluation.summary import format_verdict_headline
from muda_tf.evaluation.unsupervised_metrics import CollapseDetector, UnsupervisedMetrics
from muda_tf.training.checkpoint_selection import select_checkpoint

STRONG = AccuracyEstimate(0.92, 0.82, 1.0, "Evidence.")


def create_predictions(classes):
    return Predictions(np.eye(4)[classes] * 0.996 + 0.001, np.zeros(len(classes)))


def create_metrics(classes, source_accuracy=1.0):
    return UnsupervisedMetrics(create_predictions(classes), source_accuracy)


def test_confidence_alone_is_never_good():
    predictions = create_predictions(np.arange(200) % 4)
    verdict = compute_verdict(estimate_without_evidence(predictions, predictions, 1.0), 4, 200)
    assert verdict["status"] == "unsure" and "cannot be known without labels" in verdict["why"]
    assert "Label 30 images" in verdict["advice"]
    assert format_verdict_headline({"verdict": verdict}) == "Verdict: unsure."


@pytest.mark.parametrize(
    ("measured", "status"), [((19, 40), "bad"), ((39, 40), "good"), ((29, 40), "unsure")]
)
def test_labels_outrank_the_estimate_once_they_are_enough(measured, status):
    assert compute_verdict(STRONG, 4, 200, measured=measured)["status"] == status


def test_one_error_in_six_labels_barely_moves_the_lower_bound():
    assert update_with_labels(STRONG, 5, 6).low > 0.7


def test_labels_make_a_run_without_evidence_good():
    estimate = AccuracyEstimate(0.5, 0.1, 1.0, "None.", has_evidence=False)
    assert compute_verdict(estimate, 4, 200, measured=(39, 40))["status"] == "good"


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, "good"),
        ({"target_size": 29}, "unsure"),
        ({"warning": "It collapsed."}, "unsure"),
        ({"source": (3, 12)}, "bad"),
        ({"source": (1, 5)}, "good"),
    ],
)
def test_verdict_depends_on_sample_sizes_and_warnings(options, status):
    assert (
        compute_verdict(STRONG, **{"num_classes": 4, "target_size": 200, **options})["status"]
        == status
    )


@pytest.mark.parametrize("accuracy", [0.2, 0.6, 0.9])
def test_posterior_interval_covers_the_truth_even_with_a_wrong_prior(accuracy):
    estimates = [update_with_labels(STRONG, correct, 60) for correct in range(61)]
    is_covered = [estimate.low <= accuracy <= estimate.high for estimate in estimates]
    assert stats.binom.pmf(range(61), 60, accuracy) @ is_covered > 0.87


@pytest.mark.parametrize("accuracy", [0.82, 0.9, 0.97])
def test_advised_label_count_settles_the_verdict(accuracy):
    count = count_labels_needed(accuracy)
    assert compute_wilson_interval(round(accuracy * count), count)[0] > 0.74


@pytest.mark.parametrize("accuracy", [0.4, 0.7, 0.85])
def test_temperature_matches_mean_confidence_to_accuracy(accuracy):
    probabilities = np.random.default_rng(0).dirichlet(np.full(4, 0.3), 500)
    scaled = apply_temperature(probabilities, fit_temperature(probabilities, accuracy))
    assert scaled.max(axis=1).mean() == pytest.approx(accuracy, abs=0.002)
    assert (scaled.argmax(axis=1) == probabilities.argmax(axis=1)).all()


@pytest.mark.parametrize(
    ("collapsed_from", "guard", "expected"),
    [
        (99, True, (30, "adapted")),
        (20, True, (10, "earlier")),
        (10, True, (0, "source_only")),
        (10, False, (30, "adapted")),
    ],
)
def test_selection_takes_the_latest_checkpoint_that_did_not_collapse(
    collapsed_from, guard, expected
):
    def get_metrics(step):
        return create_metrics(np.arange(40) % (4 if step < collapsed_from else 1))

    selection = select_checkpoint(
        get_metrics, CollapseDetector().detect, [0, 10, 20, 30], 30, guard
    )
    assert (selection.step, selection.model_name) == expected
    assert bool(selection.collapse) == (collapsed_from <= 30)


@pytest.mark.parametrize(("source_count", "is_collapse"), [(10, False), (100, True)])
def test_collapse_detector_ignores_a_fall_of_two_source_images(source_count, is_collapse):
    before, after = (create_metrics(np.arange(40) % 4, accuracy) for accuracy in (1.0, 0.8))
    assert bool(CollapseDetector().detect(before, after, source_count)) == is_collapse
