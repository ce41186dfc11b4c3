"""The t-SNE figures."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from muda_tf.figures.canvas import (
    BLUE,
    MARKERS,
    ORANGE,
    PALETTE,
    add_legend,
    create_figure,
    get_class_style,
    get_literal_text_style,
    remove_ticks,
    shorten_name,
)
from muda_tf.figures.projection import Projection

_STYLE_COUNT = len(PALETTE) * len(MARKERS)
_TRUNCATED_STYLE_COUNT = 2 * len(PALETTE)
_CHARACTERS_PER_LEGEND_ROW = 66


def plot_embedding_by_domain(projection: Projection, title: str = "") -> Figure:
    """Return the t-SNE coloured by domain, with the proxy A-distance if `projection` has one."""
    figure, axes = _create_scatter_chart(title, legend_rows=1)
    if projection.a_distance is not None:
        axes.set_title(f"Proxy A-distance {projection.a_distance:.2f}", fontsize=11)
    handles = [
        _draw_points(axes, projection.source, color=ORANGE, marker="o", label="Source", alpha=0.8),
        _draw_points(axes, projection.target, color=BLUE, marker="^", label="Target", alpha=0.8),
    ]
    add_legend(figure, handles, markerscale=1.8)
    return figure


def plot_embedding_by_class(
    projection: Projection,
    source_classes: np.ndarray,
    target_classes: np.ndarray,
    class_names: Sequence[str],
    title: str = "",
) -> Figure:
    """Return the t-SNE coloured by class index: hollow markers for the source, else solid."""
    styled = _select_styled_classes(source_classes, len(class_names))
    names = [shorten_name(class_names[index], 18) for index in styled]
    groups = [([index], get_class_style(rank)) for rank, index in enumerate(styled)]
    if others := sorted(set(range(len(class_names))) - set(styled)):
        names.append(f"{len(others)} other classes")
        groups.append((others, {"color": "#c8c8c8", "marker": ".", "zorder": 1}))
    columns = min(len(names), _CHARACTERS_PER_LEGEND_ROW // (max(map(len, names)) + 4))
    figure, axes = _create_scatter_chart(title, legend_rows=math.ceil(len(names) / columns))
    axes.set_title("Hollow: source. Solid: target.", fontsize=11)
    handles = []
    for name, (members, style) in zip(names, groups, strict=True):
        source = projection.source[np.isin(source_classes, members)]
        target = projection.target[np.isin(target_classes, members)]
        _draw_points(axes, source, markerfacecolor="none", alpha=0.6, **style)
        handles.append(_draw_points(axes, target, label=name, **style))
    spacing = {"columnspacing": 0.8, "handletextpad": 0.3, "handlelength": 1, "labelspacing": 0.3}
    add_legend(figure, handles, columns, markerscale=1.6, fontsize=9, **spacing)
    return figure


def _select_styled_classes(source_classes: np.ndarray, class_count: int) -> list[int]:
    """Return every class if each can have a unique style, or else the most frequent ones."""
    if class_count <= _STYLE_COUNT:
        return list(range(class_count))
    by_frequency = np.argsort(-np.bincount(source_classes, minlength=class_count), kind="stable")
    return sorted(by_frequency[:_TRUNCATED_STYLE_COUNT].tolist())


def _create_scatter_chart(title: str, legend_rows: int) -> tuple[Figure, Axes]:
    figure = create_figure(4.6 + 0.17 * legend_rows)
    figure.suptitle(title, fontweight="bold", **get_literal_text_style())
    return figure, remove_ticks(figure.subplots())


def _draw_points(axes: Axes, points: np.ndarray, **style: object) -> Line2D:
    line = Line2D(*points.T, linestyle="", markersize=4, markeredgewidth=0.5)
    line.set(**style)
    axes.add_line(line)
    axes.autoscale_view()
    return line
