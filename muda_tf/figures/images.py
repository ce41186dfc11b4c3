"""Figures that are grids of images."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from muda_tf.data.framing import MAX_SMALL_IMAGE_SIZE
from muda_tf.evaluation.predictions import Predictions
from muda_tf.figures.canvas import WIDTH, create_figure, get_literal_text_style, shorten_name

if TYPE_CHECKING:
    from muda_tf.evaluation.grad_cam import Explanation

_COLUMN_COUNT = 4
_HEATMAP_OPACITY = 0.6
# In inches.
_HEADER_HEIGHT, _LINE_HEIGHT, _GAP = 0.42, 0.16, 0.08


def plot_grad_cam(
    images: np.ndarray, explanations: Mapping[str, Explanation], class_names: Sequence[str]
) -> Figure:
    """Return a row for each image: the image, then each model's heatmap above its class."""
    titles = ["Image", *explanations]
    grid = _ImageGrid(len(images), len(titles), caption_line_count=1)
    for column, title in enumerate(titles):
        grid.add_title(title.replace(" (", "\n("), (column + 0.5) / len(titles), font_size=10)
    for row, pixels in enumerate(map(_to_rgb, images)):
        grid.add_image(row, 0, pixels)
        background = (1 - _HEATMAP_OPACITY) * pixels.mean(axis=-1, keepdims=True)
        for column, explanation in enumerate(explanations.values(), start=1):
            heatmap = matplotlib.colormaps["inferno"](explanation.heatmaps[row], bytes=True)
            name = shorten_name(class_names[explanation.classes[row]], 18)
            grid.add_image(row, column, background + _HEATMAP_OPACITY * heatmap[..., :3], name)
    return grid.figure


def plot_uncertain_images(
    images: np.ndarray, predictions: Predictions, class_names: Sequence[str]
) -> Figure:
    """Return numbered images, each with its predicted class and its uncertainty."""
    pairs = zip(predictions.classes, predictions.uncertainty, strict=True)
    captions = [[class_names[index], f"±{value:.2f}"] for index, value in pairs]
    return _plot_gallery("The most uncertain target images", images, captions)


def plot_novel_images(images: np.ndarray, novelty: np.ndarray, unknown: np.ndarray) -> Figure:
    """Return numbered images, each with its novelty and whether it is flagged as unknown."""
    pairs = zip(unknown, novelty, strict=True)
    captions = [["unknown" if flag else "not flagged", f"{value:.2f}"] for flag, value in pairs]
    return _plot_gallery("The target images with the highest novelty", images, captions)


def plot_unknown_group(images: np.ndarray, title: str) -> Figure:
    """Return numbered images from one cluster of unknown images."""
    return _plot_gallery(title, images, [[""]] * len(images))


def plot_label_issues(
    images: np.ndarray, labels: Sequence[str], suggested_labels: Sequence[str]
) -> Figure:
    """Return numbered images, each with its given and its suggested class name."""
    pairs = zip(labels, suggested_labels, strict=True)
    captions = [[label, f"→ {suggested}", ""] for label, suggested in pairs]
    return _plot_gallery("Suspected wrong source labels", images, captions)


def _plot_gallery(title: str, images: np.ndarray, captions: Sequence[Sequence[str]]) -> Figure:
    """Each caption is a list of lines. The last line is prefixed with the image's rank."""
    row_count = math.ceil(len(images) / _COLUMN_COUNT)
    grid = _ImageGrid(row_count, _COLUMN_COUNT, max(map(len, captions), default=0))
    grid.add_title(title, 0.5, font_size=12)
    for index, (image, (*names, value)) in enumerate(zip(images, captions, strict=True)):
        lines = [*(shorten_name(name, 15) for name in names), f"#{index + 1}  {value}".strip()]
        grid.add_image(*divmod(index, _COLUMN_COUNT), _to_rgb(image), "\n".join(lines))
    return grid.figure


class _ImageGrid:
    """Square cells at computed positions. Constrained layout of an Axes each is far slower."""

    def __init__(self, row_count: int, column_count: int, caption_line_count: int) -> None:
        self._column_width = WIDTH / column_count
        self._row_height = self._column_width + caption_line_count * _LINE_HEIGHT + _GAP / 2
        self._height = _HEADER_HEIGHT + row_count * self._row_height
        self.figure = create_figure(self._height)
        self.figure.set_layout_engine("none")
        self._axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(self._height, 0))
        self._axes.set_autoscale_on(False)
        self._axes.set_axis_off()

    def add_title(self, text: str, width_fraction: float, font_size: float) -> None:
        style = {"va": "center", "fontsize": font_size, "fontweight": "bold"}
        self._add_text(width_fraction * WIDTH, _HEADER_HEIGHT / 2, text, style)

    def add_image(self, row: int, column: int, pixels: np.ndarray, caption: str = "") -> None:
        """Draw H x W x 3 `pixels` in [0, 255] as large as the cell allows."""
        shape = np.array(pixels.shape[:2])
        height, width = (self._column_width - _GAP) * shape / shape.max()
        centre, top = (column + 0.5) * self._column_width, _HEADER_HEIGHT + row * self._row_height
        left, is_small = centre - width / 2, shape.max() <= MAX_SMALL_IMAGE_SIZE
        # Pillow resamples bytes faster than Matplotlib, which converts them to float RGBA.
        resized = Image.fromarray(pixels.astype(np.uint8)).resize(
            (round(width * self.figure.dpi), round(height * self.figure.dpi)),
            Image.Resampling.NEAREST if is_small else Image.Resampling.BICUBIC,
        )
        extent = left, left + width, top + height, top
        self._axes.imshow(resized, extent=extent, aspect="auto", interpolation="nearest")
        border = Rectangle((left, top), width, height, fill=False, edgecolor="#cccccc", lw=0.8)
        self._axes.add_artist(border)
        self._add_text(centre, top + height + _GAP / 2, caption, {"va": "top", "fontsize": 9})

    def _add_text(self, x: float, y: float, text: str, style: dict[str, Any]) -> None:
        self._axes.text(x, y, text, ha="center", **style, **get_literal_text_style())


def _to_rgb(image: np.ndarray) -> np.ndarray:
    """Return H x W x 3 values in [0, 255]. Floats may have any scale, so they are normalised."""
    if image.dtype != np.uint8:
        image = 255 * ((image - image.min()) / (np.ptp(image) or 1))
    return image if image.shape[-1] == 3 else image.mean(axis=-1, keepdims=True).repeat(3, axis=-1)
