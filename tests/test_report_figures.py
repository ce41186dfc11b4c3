import itertools

import numpy as np
import pytest
from matplotlib.text import Text
from scipy.stats import norm

from muda_tf import report
from muda_tf.estimators.unknown_groups import group_unknown_images
from muda_tf.evaluation.grad_cam import Explanation
from muda_tf.evaluation.predictions import Predictions

NAMES = ["<script>", "$x_", "$x_$", "_hidden"]
CLASSES = np.arange(4)
PERFECT = Predictions(np.eye(4), np.zeros(4))
IMAGES = np.zeros((4, 8, 8, 3), np.uint8)
POINTS = np.arange(8.0).reshape(4, 2)


@pytest.mark.parametrize(
    "plot",
    [
        lambda: report.plot_class_mix({"Model": np.full(4, 0.25)}, NAMES),
        lambda: report.plot_label_issues(IMAGES, NAMES, NAMES),
        lambda: report.plot_confusion(PERFECT, CLASSES, NAMES),
        lambda: report.plot_uncertain_images(IMAGES, PERFECT, NAMES),
        lambda: report.plot_grad_cam(IMAGES, {"M": Explanation(CLASSES, IMAGES[..., 0])}, NAMES),
        lambda: report.plot_embedding_by_class(
            report.Projection(POINTS, POINTS, None), CLASSES, CLASSES, NAMES
        ),
    ],
)
def test_figures_draw_class_names_literally(plot):
    figure = plot()
    report.render_figure(figure)  # As a formula, "$x_$" would raise.
    assert set(NAMES) <= {text.get_text().split("\n")[0] for text in figure.findobj(Text)}


def test_plot_class_accuracy_shows_the_worst_of_345_classes_without_overlap():
    names = [f"a very long name that ends in the number {index}" for index in range(345)]
    accuracy = np.full(345, 0.9)
    accuracy[[300, 7, 5]] = 0.1, 0.2, np.nan
    figure = report.plot_class_accuracy({"Model": accuracy}, names)
    report.render_figure(figure)
    labels = figure.axes[0].get_yticklabels()
    assert [label.get_text().split()[-1] for label in labels[:2]] == ["300", "7"]
    boxes = [label.get_window_extent() for label in labels]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
    assert min(box.x0 for box in boxes) >= 0


@pytest.mark.parametrize("count", [12, 31, 345])
def test_plot_confusion_fits_long_names_without_overlap(count):
    names = [f"desktop_computer_{index}" for index in range(count)]
    predictions = Predictions(np.eye(count), np.zeros(count))
    figure = report.plot_confusion(predictions, np.arange(count), names, "Adapted")
    report.render_figure(figure)
    for labels in (figure.axes[0].get_xticklabels(), figure.axes[0].get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_plot_confusion_has_a_row_for_each_true_class():
    predictions = Predictions(np.eye(2)[[0, 1, 1, 1, 1]], np.zeros(5))
    figure = report.plot_confusion(predictions, np.array([0, 0, 0, 0, 1]), ["a", "b"])
    assert figure.axes[0].images[0].get_array().tolist() == [[0.25, 0.75], [0, 1]]


@pytest.mark.parametrize("gap", [0, 2, 20])
def test_proxy_a_distance_matches_the_bayes_error_of_two_gaussians(gap):
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(3000, 3)), rng.normal(size=(1000, 3)) + [gap, 0, 0]
    expected = 2 * (1 - 2 * norm.cdf(-gap / 2))
    assert report.compute_proxy_a_distance(source, target) == pytest.approx(expected, abs=0.12)


@pytest.mark.parametrize("features", [np.ones((9, 5)), np.full((9, 5), np.nan), np.eye(2)[:1]])
def test_project_accepts_constant_nan_or_single_features(features):
    projection = report.project(features, 2 * features[:, ::-1])
    assert projection.source.shape == projection.target.shape == (len(features), 2)
    assert np.isfinite(projection.source).all()


def test_plot_precision_recall_draws_each_defined_interval():
    confusion = np.array([[2, 0, 0], [1, 1, 0], [0, 0, 0]])
    axes = report.plot_precision_recall(confusion, ["a", "b", "absent"]).axes[0]
    np.testing.assert_allclose(axes.lines[0].get_xdata(), [2 / 3, 1, np.nan])
    np.testing.assert_allclose(axes.lines[1].get_xdata(), [1, 0.5, np.nan])
    # Wilson's intervals for 2 of 3, and for 1 of 2.
    precision, recall = (lines.get_segments() for lines in axes.collections)
    np.testing.assert_allclose(precision[0][:, 0], [0.208, 0.939], atol=1e-3)
    np.testing.assert_allclose(recall[1][:, 0], [0.095, 0.905], atol=1e-3)


@pytest.mark.parametrize("class_count", [2, 3, 6])
def test_group_unknown_images_recovers_separated_classes(class_count):
    rng = np.random.default_rng(class_count)
    labels = rng.permutation(np.repeat(range(class_count + 2), 12 + 3 * np.arange(class_count + 2)))
    embeddings = rng.normal(size=(class_count + 2, 200))[labels]
    embeddings += rng.normal(5, 1.5, embeddings.shape)
    groups = group_unknown_images(embeddings, labels < class_count)
    expected = [np.flatnonzero(labels == label).tolist() for label in reversed(range(class_count))]
    assert [sorted(group) for group in groups] == expected


@pytest.mark.parametrize(("unknown_count", "sizes"), [(0, []), (1, [1]), (30, [30])])
def test_group_unknown_images_accepts_few_or_identical_images(unknown_count, sizes):
    groups = group_unknown_images(np.ones((40, 3)), np.arange(40) < unknown_count)
    assert list(map(len, groups)) == sizes
