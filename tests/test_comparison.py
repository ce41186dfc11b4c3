"""The evidence that a new model needs to replace a served one, on simulated predictions."""

import dataclasses

import numpy as np
import pytest

from muda_tf.serving.comparison import PairedPredictions, compare_models

TRUTH = np.array(["ok"] * 200 + ["scratch"] * 176 + ["rare"] * 24, "U10")


def add_errors(rows, name="ok"):
    predictions = TRUTH.copy()
    predictions[rows] = name
    return predictions


def create_pair(served, new, labelled=slice(0), teacher=None):
    labels = np.full_like(TRUTH, "")
    labels[labelled] = TRUTH[labelled]
    paths = np.arange(len(TRUTH)).astype(str)
    teacher = np.full_like(TRUTH, "") if teacher is None else teacher
    return PairedPredictions(paths, served, new, labels, teacher)


def select_rows(pair, rows):
    return PairedPredictions(*(column[rows] for column in dataclasses.astuple(pair)))


POOR = add_errors(slice(200, 340))


def test_near_agreement_passes_without_labels():
    comparison = compare_models({"new": create_pair(TRUTH, add_errors(slice(200, 208)))})
    assert comparison.rejection_reason is None and not comparison.paths_to_label
    assert comparison.targets["new"].min_accuracy_change == -8 / 400


@pytest.mark.parametrize(
    ("served", "new", "is_better"), [(POOR, TRUTH, True), (TRUTH, POOR, False)]
)
def test_requested_labels_settle_disagreement(served, new, is_better):
    unlabelled = compare_models({"new": create_pair(served, new)})
    assert "accuracy on the new target may be 35 points lower" in unlabelled.rejection_reason
    rows = list(map(int, unlabelled.paths_to_label))
    assert sorted(rows) == list(range(200, 340)) != rows
    for labelled in (rows[:15], rows):
        comparison = compare_models({"new": create_pair(served, new, labelled)})
        assert (comparison.rejection_reason is None) == is_better
    assert not comparison.paths_to_label


def test_regression_on_previous_target_blocks_update():
    one_class = select_rows(create_pair(TRUTH, TRUTH), slice(200))
    previous = create_pair(TRUTH, POOR)
    comparison = compare_models({"new": one_class, "previous": previous}, min_new_accuracy=0.99)
    assert "previous target" in comparison.rejection_reason


def test_class_absent_from_all_images_blocks_update():
    one_class = select_rows(create_pair(TRUTH, TRUTH), slice(200))
    assert "['rare']" in compare_models({"new": one_class}, ["ok", "rare"]).rejection_reason


def test_lost_rare_class_blocks_update_despite_verdict_and_teacher():
    served, new = add_errors(slice(386, 400)), add_errors(slice(376, 400))
    comparison = compare_models({"new": create_pair(served, new, teacher=new)}, (), 0.9)
    assert "'rare' by 100 points" in comparison.rejection_reason
    assert sorted(map(int, comparison.paths_to_label)) == list(range(376, 386))


def test_lost_class_blocks_update_with_higher_labelled_accuracy():
    pair = create_pair(POOR, add_errors(slice(376, 400)), labelled=slice(None))
    assert "recall on the new target is lower" in compare_models({"new": pair}).rejection_reason


@pytest.mark.parametrize(
    ("min_new_accuracy", "teacher", "is_published"),
    [
        (0.9, TRUTH, True),
        (0.9, np.where(np.arange(400) % 2, TRUTH, ""), True),
        (0.9, None, False),
        (0.9, POOR, False),
        (0.76, TRUTH, False),
    ],
)
def test_verdict_and_teacher_together_replace_labels(min_new_accuracy, teacher, is_published):
    pair = create_pair(POOR, TRUTH, teacher=teacher)
    comparison = compare_models({"new": pair}, (), min_new_accuracy)
    assert (comparison.rejection_reason is None) == is_published


def test_labels_outrank_verdict_and_teacher():
    pair = create_pair(TRUTH, POOR, labelled=slice(200, 203), teacher=POOR)
    assert "correct 3 times" in compare_models({"new": pair}, (), 0.99).rejection_reason


@pytest.mark.parametrize("counts", [{"new": 0}, {"new": 19}, {"new": 400, "previous": 0}])
def test_comparison_on_too_few_images_never_passes(counts):
    pairs = {name: select_rows(create_pair(TRUTH, TRUTH), slice(n)) for name, n in counts.items()}
    assert "could be compared" in compare_models(pairs, (), 1.0).rejection_reason


def test_worse_model_rarely_passes_on_random_labels():
    rng, pass_count = np.random.default_rng(0), 0
    for _ in range(40):
        served, new = (add_errors(rng.random(400) < rate, "other") for rate in (0.1, 0.2))
        pair = create_pair(served, new, labelled=rng.permutation(400)[:40])
        pass_count += compare_models({"new": pair}).rejection_reason is None
    assert pass_count <= 2
