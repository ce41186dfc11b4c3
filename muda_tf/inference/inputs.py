"""Convert the Python objects that hold unlabelled images or vectors."""

import io
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from muda_tf.data.decoding import convert_pil_image
from muda_tf.data.loader import ImageInput
from muda_tf.data.readers.filesystem import has_image_suffix
from muda_tf.data.readers.locations import find_images
from muda_tf.data.tiff_stacks import has_tiff_suffix, warn_of_tiff_stacks
from muda_tf.errors import UserError
from muda_tf.inference.arrays import iterate_array_images

IMAGE_KEYS = "image", "images", "img", "embedding"
LABEL_KEYS = "label", "labels"


def iterate_images(images: Any) -> Iterator[ImageInput]:
    """Yield a path, the content of an image file, or pixels, for each image in order.

    Args:
        images: A file, directory, annotation file, DataFrame, encoded bytes, binary file object,
            PIL image, array, `tf.data.Dataset`, dict with an "image", or any nesting of those.
            Labels are ignored.

    Raises:
        UserError: If `images` has another type, or an array has an invalid shape or range.
    """
    tiff_paths = []
    for image in iterate_nested_images(images):
        if isinstance(image, str) and has_tiff_suffix(image):
            tiff_paths.append(image)
        yield image
    warn_of_tiff_stacks(tiff_paths)


def iterate_nested_images(images: Any, is_batch: bool | None = None) -> Iterator[ImageInput]:
    """As `iterate_images`, without warnings. `is_batch` is that of `iterate_array_images`."""
    if _is_path(images):
        yield from find_images(os.fsdecode(images))
    elif isinstance(images, bytes | bytearray | memoryview):
        yield bytes(images)
    elif isinstance(images, Image.Image):
        yield convert_pil_image(images)
    elif is_dataframe(images):
        column = find_image_column(images)
        yield from find_images(images) if column is None else iterate_members(column, False)
    elif hasattr(images, "read"):
        yield _read_file_object(images)
    elif is_dataset(images):
        is_batched = _is_batched(images) or None
        for element in iterate_dataset(images):
            yield from iterate_nested_images(_drop_labels(element), is_batched)
    elif isinstance(images, Mapping):
        # Hugging Face stores an image as {"bytes": ..., "path": ...}.
        is_encoded = images.keys() == {"bytes", "path"}
        value = images["bytes"] or images["path"] if is_encoded else get_field(images, IMAGE_KEYS)
        yield from iterate_nested_images(value, is_batch)
    elif is_labelled_pair(images):
        yield from iterate_nested_images(images[0], True if np.ndim(images[1]) else None)
    elif hasattr(images, "__array__"):
        if (array := np.asarray(images)).dtype.kind in "biuf":
            yield from iterate_array_images(array, is_batch)
        else:
            yield from iterate_members(array.ravel())
    elif isinstance(images, Iterable):
        yield from iterate_members(images, False if is_batch else None)
    else:
        raise UserError(
            "Expected paths, encoded images, arrays, a DataFrame or a Dataset. "
            f"Received: {type(images).__name__}."
        )


def iterate_members(members: Iterable[Any], is_batch: bool | None = None) -> Iterator[ImageInput]:
    """Yield the images of a collection. A missing file is kept, so that it gets an error row."""
    for member in members:
        if _is_path(member) and has_image_suffix(path := os.fsdecode(member)):
            path = os.path.abspath(os.path.expanduser(path))
            yield from find_images(path) if os.path.isdir(path) else [path]
        else:
            yield from iterate_nested_images(member, is_batch)


def iterate_chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Yield consecutive lists of up to `size` items. There is always at least one list."""
    remaining = iter(items)
    yield list(itertools.islice(remaining, size))
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def convert_to_vectors(inputs: Any, dimension: int | None = None) -> np.ndarray:
    """Return a float32 N x D array, from an array, a DataFrame, a Dataset or a list of rows.

    Raises:
        UserError: If a value is not a finite number, or D differs from a given `dimension`.
    """
    if is_dataset(inputs):
        inputs = [row for x in iterate_dataset(inputs) for row in np.atleast_2d(_drop_labels(x))]
    elif is_dataframe(inputs):
        column = find_image_column(inputs)
        inputs = drop_label_columns(inputs) if column is None else list(column)
    elif is_labelled_pair(inputs) and np.ndim(inputs[0]) == 2:
        inputs = inputs[0]
    if isinstance(inputs, Sequence) and dimension and not len(inputs):
        return np.empty((0, dimension), np.float32)
    expected = f"Expected vectors of {dimension or 'D'} numbers, and not images."
    try:
        vectors = np.atleast_2d(np.asarray(inputs, np.float32))
    except (TypeError, ValueError) as error:
        raise UserError(f"{expected} Received: {type(inputs).__name__}.") from error
    if vectors.ndim != 2 or vectors.shape[1] != (dimension or vectors.shape[1]):
        raise UserError(f"{expected} Received: shape={vectors.shape}.")
    if len(invalid_rows := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
        raise UserError(f"Vector {invalid_rows[0]} has a NaN or infinite value.")
    return vectors


def is_dataset(value: Any) -> bool:
    """A caller that holds a `tf.data.Dataset` has already imported TensorFlow."""
    return "tensorflow" in sys.modules and isinstance(value, sys.modules["tensorflow"].data.Dataset)


def is_dataframe(value: Any) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def is_labelled_pair(value: Any) -> bool:
    """Return whether `value` is (image, label) or (images, labels), and not two image inputs."""
    if not (isinstance(value, tuple) and len(value) == 2):
        return False
    images, labels = value
    if _is_path(images) and _is_path(labels):
        return has_image_suffix(os.fsdecode(images)) and not _is_location(labels)
    if hasattr(labels, "__array__"):
        labels = np.asarray(labels)
        if labels.ndim == 2 and labels.dtype.kind in "biuf":  # A column of labels, or one-hot.
            is_per_row = hasattr(images, "__len__") and len(images) == len(labels)
            return is_per_row and (labels.shape[1] == 1 or bool((labels.sum(axis=1) == 1).all()))
        labels = labels.tolist() if labels.ndim < 2 else None
    label = labels[0] if isinstance(labels, list) and labels else labels
    if isinstance(label, str):
        return not (has_image_suffix(label) or os.sep in label)
    return isinstance(label, int | float | np.number | np.bool)


def iterate_dataset(dataset: Any) -> Iterator[Any]:
    """Yield the elements as NumPy values, or raise `UserError` if `dataset` is infinite."""
    if dataset.cardinality() == sys.modules["tensorflow"].data.INFINITE_CARDINALITY:
        raise UserError("The Dataset is infinite. Pass a finite part of it, with take().")
    return dataset.as_numpy_iterator()


def get_field(record: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Return the value of the first of `keys` that `record` has, or raise `UserError`."""
    for key in keys:
        if key in record:
            return record[key]
    raise UserError(
        f"Expected the key {keys[0]!r}. Received the keys {list(record)}. If these are the splits "
        "of a data set, pass one of them."
    )


def find_image_column(frame: Any) -> Any:
    """Return the DataFrame's column of in-memory images or vectors, or None if it has none."""
    for _, column in frame.items():
        first = next(iter(column.dropna()), None)
        is_array = isinstance(first, np.ndarray | list) and column.name in IMAGE_KEYS
        is_encoded = isinstance(first, Mapping) and "bytes" in first
        is_image = isinstance(first, bytes | Image.Image) or np.ndim(np.array(first, object)) > 1
        if is_array or is_encoded or is_image:
            return column
    return None


def drop_label_columns(frame: Any) -> Any:
    return frame.drop(columns=list(LABEL_KEYS), errors="ignore")


def _is_location(path: str | bytes | os.PathLike[str]) -> bool:
    name = os.fsdecode(path)
    return has_image_suffix(name) or os.sep in name or os.path.exists(name)


def _is_path(value: Any) -> bool:
    """`tf.data` yields both paths and encoded images as bytes."""
    if isinstance(value, bytes):
        return b"\0" not in value and (
            os.path.exists(value) or has_image_suffix(os.fsdecode(value))
        )
    return isinstance(value, str | os.PathLike)


def _is_batched(dataset: Any) -> bool:
    """Return whether the elements have a batch axis, where their shape alone is ambiguous."""
    shape = getattr(_drop_labels(dataset.element_spec), "shape", None)
    return shape is not None and shape.rank == 3 and shape[0] is None and (shape[2] or 0) > 4


def _drop_labels(element: Any) -> Any:
    first = element[0] if isinstance(element, tuple) else element
    return get_field(first, IMAGE_KEYS) if isinstance(first, Mapping) else first


def _read_file_object(file: Any) -> bytes:
    """Read from the start, as Pillow does, so that a buffer that was just written is complete."""
    if isinstance(file, io.TextIOBase):
        raise UserError("Expected a binary file object. Open the image with mode 'rb'.")
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return file.read()
