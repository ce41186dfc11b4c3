"""The pixels that a client sends to an export. This module does not import TensorFlow."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muda_tf.data.decoding import ImageDecodeError
from muda_tf.data.framing import Framing
from muda_tf.data.loader import decode_input
from muda_tf.errors import UserError, translate_read_errors
from muda_tf.inference.inputs import iterate_images
from muda_tf.serving.versions import find_latest_version, read_metadata
from muda_tf.storage import schemas
from muda_tf.storage.files import read_json
from muda_tf.storage.run_directory import RunDirectory

_log = logging.getLogger(__name__)

_UNSERVED_FORMATS = {
    **dict.fromkeys([".tif", ".tiff"], "TIFF"),
    **dict.fromkeys([".ppm", ".pgm", ".pbm", ".pnm"], "PPM"),
    **dict.fromkeys([".heic", ".heif"], "HEIC"),
    ".avif": "AVIF",
}


def read_pixels(image: Any, model: str | os.PathLike[str] | Framing) -> np.ndarray:
    """Return one image as the uint8 H x W x C pixels that `predict` gives to the model.

    They are a row of the `images` input of an ONNX or LiteRT export, or of `serving_pixels`.

    Args:
        image: One image, in any form that `predict` accepts.
        model: An ONNX or LiteRT file, a run directory, a SavedModel version or its base path, or
            a `Framing`.

    Raises:
        UserError: If `image` is unreadable, or `model` is not a model over images.

    Example:
        images = muda_tf.read_pixels("photo.heic", "model.onnx")[None]
    """
    framing = model if isinstance(model, Framing) else _read_framing(Path(model).expanduser())
    inputs = list(itertools.islice(iterate_images(image), 2))
    if len(inputs) != 1:
        raise UserError(f"Expected one image. Received: {'several' if inputs else 'none'}.")
    try:
        return framing.resize(decode_input(inputs[0], framing))
    except ImageDecodeError as error:
        name = image if isinstance(image, str | os.PathLike) else "the image"
        raise UserError(f"Cannot read {name}: {error}") from error


def warn_of_unserved_formats(target_paths: Sequence[str], version: Path) -> None:
    """Log what to send to a SavedModel version, if it cannot decode some of the target's files."""
    suffixes = (os.path.splitext(path)[1].lower() for path in target_paths)
    if counts := Counter(filter(None, map(_UNSERVED_FORMATS.get, suffixes))):
        _log.warning(
            "The SavedModel cannot decode %s, the format of %d of %d sampled target images. Send "
            "`muda_tf.read_pixels(path, %r)` to its `serving_pixels` signature, or convert the "
            "files to PNG for `serving_default`. `muda predict RUN` reads them directly.",
            " or ".join(sorted(counts)),
            counts.total(),
            len(target_paths),
            str(version),
        )


def _read_framing(path: Path) -> Framing:
    with translate_read_errors(path):
        if not path.is_dir():
            record = read_json(path.with_name(f"{path.name}.json")).get("framing")
        elif RunDirectory(path).has_started:
            record = RunDirectory(path).manifest["framing"]
        else:
            record = read_metadata(find_latest_version(path) or path, "framing")
        if not record:
            raise UserError(
                f"{path} records no image size. If it takes images, run `muda export` again."
            )
        return schemas.FRAMING.load(Framing, record)
