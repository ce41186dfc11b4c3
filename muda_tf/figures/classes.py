"""Figures with a row for each class. With too many classes, they show a ranked subset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from muda_tf.evaluation import metrics
from muda_tf.evaluation.predictions import Predictions
from muda_tf.figures.canvas import (
    GREEN,
    VERMILION,
    add_legend,
    create_chart,
    create_figure,
    create_percent_formatter,
    get_literal_text_style,
    get_model_style,
    shorten_name,
)

_MAX_ROW_COUNT = 45
_TRUNCATED_ROW_COUNT = 25
_MAX_ANNOTATED_CLASS_COUNT = 12
_MATRIX_SIZE_POINTS = 290
_PRECISION_RECALL_STYLES: tuple[dict[str, Any], ...] = (
    {"label": "Precision", "color": GREEN, "marker": "D", "markersize": 4},
    {"label": "Recall", "color": VERMILION, "marker": "o", "markersize": 5},
)


def plot_class_mix(distributions: Mapping[str, np.ndarray], class_names: Sequence[str]) -> Figure:
    """Return the predicted class distributions. `distributions` maps a model's title to its own."""
    fractions = np.array(list(distributions.values()))
    change = np.ptp(fractions, axis=0) if len(distributions) > 1 else fractions[0]
    indices, subtitle = _select_classes(
        change, "that changed most" if len(distributions) > 1 else "predicted most"
    )
    figure, axes = _create_dot_chart(
        f"Predicted class distribution{subtitle}", distributions, class_names, indices
    )
    axes.set(
        xlabel="Fraction of the target", xlim=np.array([-0.03, 1.08]) * fractions[:, indices].max()
    )
    return figure


def plot_class_accuracy(accuracies: Mapping[str, np.ndarray], class_names: Sequence[str]) -> Figure:
    """Return each model's recall by class. It is NaN for a class that the target lacks."""
    indices, subtitle = _select_classes(-list(accuracies.values())[-1], "with the lowest recall")
    figure, axes = _create_dot_chart(f"Recall by class{subtitle}", accuracies, class_names, indices)
    axes.set(xlabel="Recall on the target", xlim=(-0.03, 1.03))
    return figure


def plot_precision_recall(
    confusion: np.ndarray, class_names: Sequence[str], title: str = ""
) -> Figure:
    """Return each class's precision and recall, with 95% Wilson intervals.

    `confusion` holds counts, with a row for each true class, as in `Run.evaluate`'s result.
    """
    correct = np.diagonal(confusion)
    totals = np.array([np.sum(confusion, axis) for axis in (0, 1)])
    values = correct / np.where(totals, totals, np.nan)
    indices, subtitle = _select_classes(-np.fmin(*values), "that score lowest")
    figure, axes = _create_class_chart(f"{title}{subtitle}", class_names, indices, 0.26, 1)
    handles = []
    for axis, style in enumerate(_PRECISION_RECALL_STYLES):
        intervals = [
            metrics.compute_wilson_interval(count, total) if total else (np.nan, np.nan)
            for count, total in zip(correct[indices], totals[axis, indices], strict=True)
        ]
        positions = np.arange(len(indices)) + 0.36 * (axis - 0.5)
        axes.hlines(positions, *np.transpose(intervals), color=style["color"])
        handles += axes.plot(values[axis, indices], positions, linestyle="", **style)
    axes.set(xlabel="Value and 95% interval", xlim=(-0.03, 1.03))
    add_legend(figure, handles)
    return figure


def plot_confusion(
    predictions: Predictions, labels: np.ndarray, class_names: Sequence[str], title: str = ""
) -> Figure:
    """Return the confusion matrix of `predictions`, normalised by true class in `labels`."""
    counts = metrics.compute_confusion_matrix(predictions, labels)
    errors = counts - np.diag(counts.diagonal())
    indices, subtitle = _select_classes(errors.sum(axis=0) + errors.sum(axis=1), "confused most")
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    counts, fractions = counts[np.ix_(indices, indices)], fractions[np.ix_(indices, indices)]
    figure = create_figure(5.7 if len(indices) > 5 else 4.2)
    figure.suptitle(f"{title}{subtitle}", fontweight="bold", **get_literal_text_style())
    axes = figure.subplots()
    # The square root keeps a low error rate visible beside the diagonal.
    shading = axes.imshow(fractions, cmap="Blues", norm=PowerNorm(0.5, 0, 1), aspect="auto")
    _set_matrix_labels(axes, [shorten_name(class_names[row], 18) for row in indices])
    if len(indices) <= _MAX_ANNOTATED_CLASS_COUNT:
        _annotate_counts(axes, counts, fractions)
    figure.colorbar(
        shading,
        location="bottom",
        label="Fraction of the true class",
        ticks=[0, 0.05, 0.25, 0.5, 1],
        format=create_percent_formatter(),
        aspect=35,
        pad=0.02,
    )
    return figure


def _select_classes(priority: np.ndarray, reason: str) -> tuple[np.ndarray, str]:
    """Return the indices of the classes to show, and a subtitle if some are omitted."""
    if len(priority) <= _MAX_ROW_COUNT:
        return np.arange(len(priority)), ""
    indices = np.argsort(-priority, kind="stable")[:_TRUNCATED_ROW_COUNT]
    return indices, f"\nthe {len(indices)} of {len(priority)} classes {reason}"


def _create_dot_chart(
    title: str, models: Mapping[str, np.ndarray], class_names: Sequence[str], indices: np.ndarray
) -> tuple[Figure, Axes]:
    figure, axes = _create_class_chart(title, class_names, indices, 0.18, len(models))
    values, positions = (
        np.array([each[indices] for each in models.values()]),
        np.arange(len(indices)),
    )
    axes.hlines(positions, values.min(axis=0), values.max(axis=0), color="#999999")
    handles = []
    for index, (name, row) in enumerate(zip(models, values, strict=True)):
        style = {**get_model_style(index), "linestyle": "", "markersize": 5 if index else 7}
        handles += axes.plot(row, positions, label=name, **style)
    add_legend(figure, handles, columns=1)
    return figure, axes


def _create_class_chart(
    title: str,
    class_names: Sequence[str],
    indices: np.ndarray,
    row_height: float,
    legend_row_count: int,
) -> tuple[Figure, Axes]:
    """Return empty axes with a row for each of `indices`, and percentages along x."""
    height = 1.5 + row_height * max(len(indices), 5) + 0.2 * legend_row_count
    figure, axes = create_chart(title, height)
    names = [shorten_name(class_names[index]) for index in indices]
    axes.set_yticks(range(len(indices)), names, **get_literal_text_style())
    axes.set_ylim(len(indices) - 0.4, -0.6)
    axes.locator_params(axis="x", nbins=5)
    axes.xaxis.set_major_formatter(create_percent_formatter())
    return figure, axes


def _set_matrix_labels(axes: Axes, names: list[str]) -> None:
    max_length = max(map(len, names))
    # A side of the figure holds a line of text for each class, and the length of one name.
    ems = 1.1 * len(names) + 0.6 * max_length
    text = {"fontsize": min(10, _MATRIX_SIZE_POINTS / ems), **get_literal_text_style()}
    fits_upright = len(names) * max_length <= 30
    axes.set_xticks(range(len(names)), names, rotation=0 if fits_upright else 90, **text)
    axes.set_yticks(range(len(names)), names, **text)
    axes.tick_params(length=2, pad=2)
    axes.set(xlabel="Predicted class", ylabel="True class")


def _annotate_counts(axes: Axes, counts: np.ndarray, fractions: np.ndarray) -> None:
    size = min(12, 90 / len(counts))
    for row, column in np.argwhere(counts):
        colour = "white" if fractions[row, column] > 0.4 else "black"
        count = str(counts[row, column])
        axes.text(column, row, count, color=colour, ha="center", va="center", fontsize=size)
