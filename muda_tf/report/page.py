"""Writing report.html, with every image embedded, and each figure as a file beside it."""

import base64
import io
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from muda_tf.errors import UserError, get_first_line
from muda_tf.evaluation.summary import format_verdict_headline, format_verdict_sentences
from muda_tf.figures.canvas import render_figure
from muda_tf.networks.fitted_model import FittedModel
from muda_tf.report.report_data import ReportData
from muda_tf.report.sections import ReportFigure, build_sections
from muda_tf.storage.files import write_atomically, write_text
from muda_tf.storage.run_directory import RunDirectory

# The figures that a run can lose when it is extended or scored again.
_OPTIONAL_FIGURE_PATTERNS = (
    "embedding_domains_after",
    "embedding_classes_after",
    "confusion_before",
    "confusion_after",
    "class_accuracy",
    "precision_recall",
    "reliability",
    "coverage",
    "novel_images",
    "unknown_group_[0-9]",
    "label_issues",
)
_FRAME_MS, _PAUSE_MS = 200, 1200


def write_report(run: RunDirectory, model: FittedModel | None = None) -> Path:
    """Write report.html and figures/ for a finished run, and return the page's path.

    Args:
        run: The run's directory, which holds every input of the report.
        model: The run's served model, to avoid loading it.

    Raises:
        UserError: If a file of the run is missing or damaged.
    """
    data = ReportData(run, model)
    try:
        summary, sections = _build_summary(data), list(build_sections(data))
    except UserError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {get_first_line(error)}"
        raise UserError(f"{run.path} has damaged or mismatched files ({cause}).") from error
    figures = [figure for section in sections for figure in section.figures]
    images = {figure.name: _save_figure(figure, run.figures_directory) for figure in figures}
    page = _load_template().render(sections=sections, images=images, **summary)
    write_text(run.report_file, page)
    for pattern in _OPTIONAL_FIGURE_PATTERNS:
        for path in run.figures_directory.glob(f"{pattern}.png"):
            if path.stem not in images:
                path.unlink()
    return run.report_file


def _build_summary(data: ReportData) -> dict[str, Any]:
    metrics = data.metrics
    return {
        "name": data.run.path.resolve().name,
        "method": metrics["method"],
        "seed": metrics["seed"],
        "steps": metrics["adapted"]["step"],
        "skipped": metrics["skipped_images"],
        "selected": data.selected,
        "status": metrics["verdict"]["status"],
        "headline": format_verdict_headline(metrics),
        "sentences": format_verdict_sentences(metrics),
        "before": metrics["source_only"],
        "after": metrics[data.selected],
        "comparison": [["", *data.titles.values()], *data.comparison_rows],
    }


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = resources.files("muda_tf.report").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(source)


def _save_figure(item: ReportFigure, directory: Path) -> dict[str, str | None]:
    """Write the figure's file, and return the data URIs of its main and narrow forms."""
    if not isinstance(item.figure, Figure):
        path = _save_animation(item.figure, directory / f"{item.name}.gif")
        return {"main": _to_data_uri("gif", path.read_bytes()), "narrow": None}
    image = render_figure(item.figure)
    with write_atomically(directory / f"{item.name}.png") as temporary_path:
        image.save(temporary_path)
    narrow = _encode_webp(render_figure(item.narrow)) if item.narrow else None
    return {"main": _encode_webp(image), "narrow": narrow}


def _save_animation(frames: list[Image.Image], path: Path) -> Path:
    durations = [_FRAME_MS] * len(frames)
    durations[0] = durations[-1] = _PAUSE_MS
    palette = frames[0].quantize(64, Image.Quantize.FASTOCTREE)  # Shared, so nothing flickers.
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    with write_atomically(path) as temporary_path:
        first.save(temporary_path, save_all=True, append_images=rest, duration=durations, loop=0)
    return path


def _encode_webp(image: Image.Image) -> str:
    """Return a data URI. As PNG, the figures of photos would take megabytes."""
    encoded = io.BytesIO()
    image.save(encoded, "webp", quality=90, method=2)
    return _to_data_uri("webp", encoded.getvalue())


def _to_data_uri(image_format: str, content: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
