"""Figures of the models' uncertainty and calibration."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from muda_tf.evaluation import metrics
from muda_tf.evaluation.predictions import Predictions
from muda_tf.figures.canvas import (
    GREY,
    add_legend,
    create_chart,
    create_percent_formatter,
    get_model_style,
)

_CURVE_POINT_COUNT = 200


def plot_uncertainty(models: Mapping[str, Predictions]) -> Figure:
    """Return a histogram of each model's uncertainty. `models` maps a title to its predictions."""
    figure, axes = create_chart("Uncertainty on the target", height=4.25)
    max_uncertainty = max(float(np.nan_to_num(each.uncertainty).max()) for each in models.values())
    edges, handles = np.linspace(0, max(max_uncertainty, 0.01), 31), []
    for index, (title, predictions) in enumerate(models.items()):
        style = get_model_style(index)
        fractions = np.histogram(predictions.uncertainty, edges)[0] / len(predictions.uncertainty)
        label = f"{title}: mean {predictions.uncertainty.mean():.3f}"
        axes.stairs(fractions, edges, color=style["color"], fill=True, alpha=0.15)
        outline = {"color": style["color"], "linestyle": style["linestyle"], "linewidth": 1.8}
        handles.append(axes.stairs(fractions, edges, label=label, **outline))
    axes.set(xlabel="Standard deviation of the dropout samples", ylabel="Fraction of the target")
    axes.yaxis.set_major_formatter(create_percent_formatter())
    add_legend(figure, handles, columns=1)
    return figure


def plot_reliability(models: Mapping[str, Predictions], labels: np.ndarray) -> Figure:
    """Return each model's accuracy on `labels` against confidence. Marker size is bin count."""
    figure, axes = create_chart("Reliability", height=4.25)
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1)
    handles = []
    for index, (title, predictions) in enumerate(models.items()):
        style = get_model_style(index)
        confidence, accuracy, counts = metrics.compute_reliability_bins(predictions, labels)
        error = metrics.compute_calibration_error(predictions, labels)
        label = f"{title}: calibration error {error:.1%}"
        handles += axes.plot([], [], label=label, **{**style, "linestyle": ""})
        sizes = 10 + 250 * np.sqrt(counts / counts.sum())
        axes.scatter(confidence, accuracy, sizes, style["color"], marker=style["marker"], alpha=0.7)
    axes.set(xlabel="Confidence", ylabel="Accuracy")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(create_percent_formatter())
    add_legend(figure, handles, columns=1)
    return figure


def plot_coverage(models: Mapping[str, Predictions], labels: np.ndarray) -> Figure:
    """Return each model's accuracy on `labels` as its most uncertain predictions are rejected."""
    figure, axes = create_chart("Accuracy against coverage", height=4.25)
    accepted_counts = np.unique(
        np.ceil(np.linspace(0.02, 1, _CURVE_POINT_COUNT) * len(labels)).astype(int)
    )
    handles = []
    for index, (title, predictions) in enumerate(models.items()):
        accuracy = metrics.compute_coverage_curve(predictions, labels)[accepted_counts - 1]
        style = {**get_model_style(index), "markevery": [-1]}
        handles += axes.plot(accepted_counts / len(labels), accuracy, label=title, **style)
    axes.set(xlabel="Fraction accepted, least uncertain first", ylabel="Accuracy of those accepted")
    axes.set_ylim(min(axes.get_ylim()[0], 0.98), min(axes.get_ylim()[1], 1.01))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(create_percent_formatter())
    add_legend(figure, handles, columns=1)
    return figure
