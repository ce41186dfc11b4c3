"""A self-contained page on which a person labels the suggested images."""

import base64
import hashlib
import io
import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from muda_tf.data.decoding import ImageDecodeError, read_image
from muda_tf.data.labels import NONE_OF_THESE
from muda_tf.estimators.sample_selection import Suggestion
from muda_tf.storage.run_directory import RunDirectory

_MAX_IMAGE_SIZE, _MAX_LOSSLESS_SIZE, _EXAMPLE_SIZE = 640, 80, 96
_SCRIPT_FILES = "class_names.js", "page.js"
# Names that the readers take as "none of these" or as no label, so they cannot name a new class.
_NONE_ALIASES = ["none", "other", "others", "unknown"]
_MISSING_VALUES = ["-", "-1", "?", "na", "n/a", "<na>", "#n/a", "nan", "null"]


def render_labelling_page(
    suggestions: Sequence[Suggestion], run: RunDirectory, csv_path: Path
) -> str:
    """Return the page's HTML. It downloads a CSV with the columns path, label, guess and purpose.

    Args:
        suggestions: The images to label, by absolute path, since the CSV may be saved anywhere.
        run: The run that supplies the classes and an example image of each.
        csv_path: The file that the download is meant to replace.
    """
    examples, run_path = run.metrics.get("class_examples") or {}, run.path.resolve()
    rows = list(map(_build_row, suggestions))
    # Browsers may give all local pages one storage area, so each run has its own key in it.
    run_id = _compute_hash([str(run_path), run.identity])
    job = {
        "csvPath": _to_text(os.path.abspath(csv_path)),
        "csvStem": _to_text(csv_path.stem),
        "storageKey": f"muda-labels-{run_id}",
        "pageId": _compute_hash([os.path.abspath(csv_path), [row["path"] for row in rows]]),
        "classes": [
            {"name": name, "example": _encode_example(examples.get(name))}
            for name in run.class_names
            if name != NONE_OF_THESE
        ],
        "noneLabel": NONE_OF_THESE,
        "noneAliases": _NONE_ALIASES,
        "missingValues": _MISSING_VALUES,
        "rows": rows,
    }
    files = resources.files("muda_tf.labelling")
    source = files.joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(
        job=job,
        run_name=_to_text(run_path.name),
        run_path=_to_text(str(run_path)),
        csv_name=_to_text(csv_path.name),
        hue=int(run_id, 16) % 360,
        script="\n".join(files.joinpath(name).read_text("utf-8") for name in _SCRIPT_FILES),
    )


def _build_row(suggestion: Suggestion) -> dict[str, Any]:
    return {
        "path": _to_text(suggestion.path),
        # A guess would bias the labels that measure the model, so the page never holds one.
        "guess": "" if suggestion.purpose == "measure" else suggestion.guess,
        "purpose": suggestion.purpose,
        **_encode_image(suggestion.path, _MAX_IMAGE_SIZE),
    }


def _encode_example(path: str | None) -> str:
    return _encode_image(path, _EXAMPLE_SIZE)["uri"] if path else ""


def _encode_image(path: str, max_size: int) -> dict[str, Any]:
    try:
        image = Image.fromarray(read_image(path, max_size))
    except ImageDecodeError as error:
        return {"uri": "", "isSmall": False, "error": str(error)}
    image.thumbnail((max_size, max_size))
    is_small = max(image.size) <= _MAX_LOSSLESS_SIZE
    image_format, encoded = "png" if is_small else "jpeg", io.BytesIO()
    image.save(encoded, image_format, quality=85)
    uri = f"data:image/{image_format};base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return {"uri": uri, "isSmall": is_small, "error": ""}


def _to_text(path: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, as `write_csv` does."""
    return path.encode(errors="backslashreplace").decode()


def _compute_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
