"""The size, colours and text style that all figures share, and rasterisation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from PIL import Image

from muda_tf.figures import fonts

# In inches. At this width, 10-point text is still legible when the figure fills a phone.
WIDTH = 5.0
_DPI = 170

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers are redundant.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PALETTE = (BLUE, ORANGE, GREEN, "#CC79A7", "#56B4E9", VERMILION, "#000000")
MARKERS = ("o", "^", "s", "X", "D", "v", "*")
GREY = "#767676"


def create_figure(height: float, width: float = WIDTH) -> Figure:
    return Figure((width, height), dpi=_DPI, layout="constrained", facecolor="white")


def create_chart(title: str, height: float = 3.5) -> tuple[Figure, Axes]:
    figure = create_figure(height)
    figure.suptitle(title, fontweight="bold", **get_literal_text_style())
    return figure, add_grid(figure.subplots())


def add_grid(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    return axes


def remove_ticks(axes: Axes) -> Axes:
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_color("#cccccc")
    return axes


def create_percent_formatter() -> FuncFormatter:
    return FuncFormatter(lambda fraction, _: f"{round(100 * fraction, 4):g}%")


def get_model_style(index: int) -> dict[str, Any]:
    """Return the line style of the first, second or third model in a comparison."""
    return {
        "color": (ORANGE, BLUE, "#000000")[index % 3],
        "marker": ("s", "o", "x")[index % 3],
        "linestyle": ("--", "-", ":")[index % 3],
    }


def get_class_style(index: int) -> dict[str, Any]:
    """Return a colour and a marker. The pair is unique among the first 49 classes."""
    cycle, colour = divmod(index, len(PALETTE))
    return {"color": PALETTE[colour], "marker": MARKERS[(cycle + colour) % len(MARKERS)]}


def add_legend(figure: Figure, handles: Sequence[Artist], columns: int = 2, **options: Any) -> None:
    """Add a legend below the axes."""
    # Labels are set afterwards, because Matplotlib may drop one that starts with an underscore.
    legend = figure.legend(
        handles,
        ["label"] * len(handles),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        **options,
    )
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), **get_literal_text_style())


def get_literal_text_style() -> dict[str, Any]:
    """Return text properties for `shorten_name`'s output: its fonts, and no mathtext parsing."""
    return {"parse_math": False, "usetex": False, "fontfamily": fonts.get_families()}


def shorten_name(name: str, max_length: int = 22) -> str:
    """Return `name` on one line, truncated in the middle, since similar names differ at an end.

    A character that no font has is replaced by its escape sequence.
    """
    name = "".join(char if fonts.can_draw(char) else ascii(char)[1:-1] for char in name)
    head = max_length // 2
    return name if len(name) <= max_length else f"{name[:head]}…{name[head + 1 - max_length :]}"


def render_figure(figure: Figure) -> Image.Image:
    """Return the figure as an RGB image."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
