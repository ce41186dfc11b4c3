"""Write in-memory inputs of `adapt` to the cache directory, so that every stage reads files.

Files are named by their content. The same data, in any order, gives the same paths.
"""

import hashlib
import io
import logging
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from muda_tf.data.decoding import find_header
from muda_tf.data.embeddings import EMBEDDING_SUFFIX, encode_embeddings, is_embedding_file
from muda_tf.data.loader import ImageInput
from muda_tf.data.readers.locations import find_annotations
from muda_tf.errors import UserError
from muda_tf.inference.inputs import convert_to_vectors, is_dataframe, iterate_images
from muda_tf.inference.labelled_inputs import (
    is_location_list,
    is_path_table,
    is_vector,
    is_vector_table,
    iterate_labelled,
)
from muda_tf.storage.files import get_cache_directory, print_csv

_log = logging.getLogger(__name__)


def store_labelled(labelled: Any, class_names: Sequence[str] = ()) -> list[str]:
    """Return absolute paths that hold any input of `iterate_labelled`, or none for None."""
    if (paths := _get_given_paths(labelled)) is not None:
        return paths
    if isinstance(labelled, list) and all(map(is_dataframe, labelled)):
        return [path for frame in labelled for path in store_labelled(frame, class_names)]
    if is_path_table(labelled):
        return [_store_table(["path", "label", "purpose"], find_annotations(labelled, class_names))]
    rows, vectors, labels = set(), [], []
    for image, name in iterate_labelled(labelled, class_names):
        if is_vector(image):
            vectors.append(image)
            labels.append(name)
        else:
            rows.add((_store_image(image), name))
    if vectors:
        return [
            _store_bytes(encode_embeddings(convert_to_vectors(vectors), labels), EMBEDDING_SUFFIX)
        ]
    label_counts = Counter(path for path, _ in rows)
    if conflict_count := sum(count > 1 for count in label_counts.values()):
        _log.warning("Skipping %d images that each have several different labels.", conflict_count)
    return [_store_table(["path", "label"], (row for row in rows if label_counts[row[0]] == 1))]


def store_unlabelled(images: Any, source_paths: Sequence[str] = ()) -> list[str]:
    """Return absolute paths that hold any input of `predict`, or none for None.

    `images` holds vectors if it is an N x D array, or if `source_paths` are embedding files.
    """
    if (paths := _get_given_paths(images)) is not None:
        return paths
    is_matrix = (
        is_vector_table(images) if is_dataframe(images) else len(getattr(images, "shape", ())) == 2
    )
    if is_matrix or any(map(is_embedding_file, source_paths)):
        return [_store_bytes(encode_embeddings(convert_to_vectors(images)), EMBEDDING_SUFFIX)]
    rows = {(_store_image(image),) for image in iterate_images(images)}
    if not rows:
        raise UserError("`target` has no images.")
    return [_store_table(["path"], rows)]


def _get_given_paths(value: Any) -> list[str] | None:
    """Return the absolute paths in `value`, or None if it is not a path or a list of paths."""
    if value is None or (isinstance(value, list | tuple) and not value):
        return []
    paths = [value] if isinstance(value, str | os.PathLike) else value
    return (
        [os.path.abspath(os.path.expanduser(p)) for p in paths] if is_location_list(paths) else None
    )


def _store_table(column_names: list[str], rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    print_csv(text, column_names, sorted(map(tuple, rows)))
    return _store_bytes(text.getvalue().encode(errors="backslashreplace"), ".csv")


def _store_image(image: ImageInput) -> str:
    if isinstance(image, str):
        return image
    if isinstance(image, np.ndarray):
        return _store_bytes(_encode_png(image), ".png")
    header = find_header(io.BytesIO(image))
    image_format = header.format if header and header.format != "MPO" else "JPEG"
    return _store_bytes(image, f".{image_format.lower()}")


def _encode_png(pixels: np.ndarray) -> bytes:
    if pixels.dtype == np.uint16:
        import tensorflow as tf  # Pillow cannot write 16-bit colour.

        return tf.io.encode_png(pixels, compression=1).numpy()
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _store_bytes(content: bytes, suffix: str) -> str:
    """`write_atomically` would sync each file. A torn one is rewritten by the next call."""
    directory = Path(os.path.abspath(get_cache_directory() / "inputs"))
    path = directory / (hashlib.sha256(content).hexdigest()[:32] + suffix)
    try:
        if not (path.is_file() and path.read_bytes() == content):
            directory.mkdir(0o700, parents=True, exist_ok=True)
            temporary_path = directory / f".{uuid.uuid4().hex}"
            try:
                temporary_path.write_bytes(content)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write the in-memory inputs to {directory}: {error.strerror}. "
            "Set MUDA_CACHE_DIR to another directory."
        ) from error
    return str(path)
