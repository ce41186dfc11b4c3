"""The training curves."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from muda_tf.figures.canvas import (
    BLUE,
    GREY,
    VERMILION,
    add_grid,
    add_legend,
    create_figure,
    create_percent_formatter,
)

_TITLES = {
    "loss": "Source loss",
    "accuracy": "Source accuracy",
    "adaptation_loss": "Adaptation loss",
}


def plot_training_curves(
    history: Sequence[Mapping[str, float]], adaptation_start: int, selected_step: int | None = None
) -> Figure:
    """Return a panel for each metric in `history`. Both steps include those of pre-training."""
    names = list(dict.fromkeys(name for point in history for name in point if name != "step"))
    figure = create_figure(0.8 + 1.15 * len(names))
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for axes, name in zip(map(add_grid, panels), names, strict=True):
        steps, values = zip(*((p["step"], p[name]) for p in history if name in p), strict=True)
        axes.plot(steps, values, color=BLUE, marker="." if len(steps) < 20 else "")
        axes.set_title(_TITLES.get(name, name), loc="left", fontsize=10, fontweight="bold")
        if name == "accuracy":
            axes.yaxis.set_major_formatter(create_percent_formatter())
        handles = [axes.axvline(adaptation_start, color=GREY, ls="--", label="Adaptation starts")]
        if selected_step is not None:
            handles.append(axes.axvline(selected_step, color=VERMILION, ls=":", label="Selected"))
    panels[-1].set_xlabel("Step")
    add_legend(figure, handles)
    return figure
