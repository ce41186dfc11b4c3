"""Decision boundaries of a model over the plane, as in the paper's two-moons figure."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from muda_tf.figures.canvas import (
    add_legend,
    create_figure,
    get_class_style,
    remove_ticks,
    render_figure,
    shorten_name,
)


@dataclasses.dataclass(frozen=True)
class Plane:
    """The points of both domains, and the G x G x 2 grid on which probabilities are given."""

    grid: np.ndarray
    source: np.ndarray
    source_labels: np.ndarray
    target: np.ndarray
    class_names: Sequence[str]


def plot_boundaries(
    plane: Plane, panels: dict[str, np.ndarray], side_by_side: bool = True
) -> Figure:
    """Return a panel for each title in `panels`: G x G x K probabilities, or M samples of them."""
    count = len(panels)
    figure = create_figure(3.3, 3.3 * count) if side_by_side else create_figure(0.5 + 3.4 * count)
    grid = figure.subplots(*((1, count) if side_by_side else (count, 1)), squeeze=False)
    for axes, (title, probabilities) in zip(grid.flat, panels.items(), strict=True):
        handles = _draw_points(axes, plane)
        if probabilities.ndim == 3:
            _draw_regions(axes, plane, probabilities)
            _draw_boundary(axes, plane, probabilities, linewidths=1.8)
        else:
            for sample in probabilities:
                _draw_boundary(axes, plane, sample, linewidths=0.7, alpha=0.5)
        axes.set_title(title, fontweight="bold")
    add_legend(figure, handles, columns=3, markerscale=2.2, columnspacing=1, handletextpad=0.2)
    return figure


def animate_boundary(plane: Plane, steps: Sequence[int], frames: np.ndarray) -> list[Image.Image]:
    """Return an image for each of `steps`, from its G x G x K probabilities in `frames`."""
    images = []
    for step, probabilities in zip(steps, frames, strict=True):
        figure = plot_boundaries(plane, {f"Adaptation step {step}": probabilities}, False)
        figure.set_dpi(120)
        images.append(render_figure(figure))
    return images


def _draw_points(axes: Axes, plane: Plane) -> list[Line2D]:
    marker_style: dict[str, Any] = {"linestyle": "", "markersize": 3, "markeredgewidth": 0}
    handles = []
    for index, name in enumerate(plane.class_names):
        points, label = (
            plane.source[plane.source_labels == index],
            f"Source: {shorten_name(name, 12)}",
        )
        handles += axes.plot(*points.T, label=label, **get_class_style(index), **marker_style)
    handles += axes.plot(
        *plane.target.T, label="Target", color="#555555", marker="P", **marker_style
    )
    remove_ticks(axes)
    return handles


def _draw_regions(axes: Axes, plane: Plane, probabilities: np.ndarray) -> None:
    for index, margin in enumerate(_compute_margins(probabilities)):
        colour = get_class_style(index)["color"]
        axes.contourf(*_get_coordinates(plane), margin, levels=[0, 2], colors=[colour], alpha=0.13)


def _draw_boundary(axes: Axes, plane: Plane, probabilities: np.ndarray, **style: Any) -> None:
    # The other classes' boundaries already include the last one's.
    for margin in _compute_margins(probabilities)[:-1]:
        axes.contour(
            *_get_coordinates(plane), margin, levels=[0], colors="black", zorder=3, **style
        )


def _compute_margins(probabilities: np.ndarray) -> np.ndarray:
    """Return K x G x G: each class's probability less the highest other one; 0 on its boundary."""
    ranked = np.sort(probabilities, axis=-1)
    best, second = ranked[..., -1:], ranked[..., -2:-1]
    return np.moveaxis(probabilities - np.where(probabilities == best, second, best), -1, 0)


def _get_coordinates(plane: Plane) -> tuple[np.ndarray, np.ndarray]:
    return plane.grid[..., 0], plane.grid[..., 1]
