"""Convert the Python objects that hold labelled images or vectors."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from muda_tf.data.loader import ImageInput
from muda_tf.data.readers.class_names import match_class
from muda_tf.data.readers.locations import find_labelled, find_pooled
from muda_tf.errors import UserError
from muda_tf.inference.arrays import CHANNEL_COUNTS
from muda_tf.inference.inputs import (
    IMAGE_KEYS,
    LABEL_KEYS,
    convert_to_vectors,
    drop_label_columns,
    find_image_column,
    get_field,
    is_dataframe,
    is_dataset,
    iterate_dataset,
    iterate_members,
    iterate_nested_images,
)

_log = logging.getLogger(__name__)

_MISSING_LABELS = {"None", "nan", "<NA>", "-1", "-1.0"}
_EXPECTED_FORMS = (
    "Expected labelled images: class directories, an annotation file, a DataFrame, a tuple "
    "(images, labels), or a data set of (image, label) pairs or of dicts with those keys."
)


def collect_labelled(
    labelled: Any, class_names: Sequence[str] = ()
) -> tuple[list[ImageInput], list[str]]:
    """Return the inputs of `iterate_labelled`, which `predict` accepts, and their class names."""
    pairs = list(iterate_labelled(labelled, class_names))
    return [image for image, _ in pairs], [name for _, name in pairs]


def iterate_labelled(
    labelled: Any, class_names: Sequence[str] = ()
) -> Iterator[tuple[ImageInput, str]]:
    """Yield each image, or one-dimensional vector, with its class name.

    Args:
        labelled: Class directories or an annotation file, or a list of those; a DataFrame; a tuple
            (images, labels); or a data set, batched or not, of (image, label) pairs or dicts.
        class_names: The known classes. They determine the spelling of labels. Integer and one-hot
            labels index them, unless the data set names its classes or a known name is a number.

    Raises:
        UserError: If `labelled` has another form, or has no label. Rows whose label is missing
            (None, NaN, "" or -1) are skipped with a warning.
    """
    if isinstance(labelled, str | os.PathLike) or is_path_table(labelled):
        yield from find_labelled(labelled, class_names)
        return
    if is_location_list(labelled):
        yield from find_pooled(labelled, class_names)
        return
    labelled, index_names = _find_index_names(labelled)
    if not (index_names or any(name.isdecimal() for name in class_names)):
        index_names = class_names
    row_count = labelled_count = 0
    for image, label in _iterate_rows(labelled):
        row_count += 1
        if name := _format_label(label, index_names, class_names):
            labelled_count += 1
            yield image, match_class(name, class_names)
    if not labelled_count:
        raise UserError(f"Expected labelled images. Received {row_count} rows, none with a label.")
    if labelled_count < row_count:
        _log.warning(
            "Skipping %d of %d rows without a label.", row_count - labelled_count, row_count
        )


def is_location_list(value: Any) -> bool:
    """Return whether `value` is a non-empty list or tuple of paths."""
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(isinstance(item, str | os.PathLike) for item in value)


def is_path_table(value: Any) -> bool:
    """Return whether `value` is a DataFrame that names image files."""
    return is_dataframe(value) and find_image_column(value) is None and not is_vector_table(value)


def is_vector_table(frame: Any) -> bool:
    """Return whether a DataFrame has several columns besides its labels, all of them floats."""
    dtypes = drop_label_columns(frame).dtypes
    return len(dtypes) > 1 and all(dtype.kind == "f" for dtype in dtypes)


def _find_index_names(labelled: Any) -> tuple[Any, Sequence[str]]:
    """Return the data set, and the class names that Keras, TFDS or Hugging Face stores with it."""
    info = labelled
    is_pair = isinstance(labelled, tuple) and len(labelled) == 2
    if is_pair and is_dataset(labelled[0]) and hasattr(labelled[1], "features"):
        labelled, info = labelled  # The result of tfds.load(..., with_info=True).
    if is_dataframe(labelled):
        return labelled, ()
    features = getattr(getattr(info, "dataset_info", info), "features", None) or {}
    names = getattr(features["label"], "names", None) if "label" in features else None
    return labelled, list(map(str, names or getattr(labelled, "class_names", None) or ()))


def _iterate_rows(labelled: Any) -> Iterator[tuple[ImageInput, Any]]:
    if is_dataframe(labelled):
        column, labels = find_image_column(labelled), get_field(labelled, LABEL_KEYS)
        inputs = convert_to_vectors(labelled) if column is None else column
        yield from _zip_batch(inputs, labels)
    elif isinstance(labelled, Mapping) or (isinstance(labelled, tuple) and len(labelled) == 2):
        yield from _zip_batch(*_split_element(labelled))
    elif hasattr(labelled, "__array__") or not isinstance(labelled, Iterable):
        raise UserError(f"{_EXPECTED_FORMS} Received: {type(labelled).__name__}.")
    else:
        for element in iterate_dataset(labelled) if is_dataset(labelled) else labelled:
            inputs, labels = _split_element(element)
            is_batch = _is_batch(inputs, labels)
            yield from _zip_batch(inputs, labels) if is_batch else _zip_batch([inputs], [labels])


def _split_element(element: Any) -> tuple[Any, Any]:
    if isinstance(element, Mapping):
        return get_field(element, IMAGE_KEYS), get_field(element, LABEL_KEYS)
    if isinstance(element, tuple | list) and len(element) in (2, 3):  # The third is a weight.
        return element[0], element[1]
    raise UserError(f"{_EXPECTED_FORMS} Received an element of type {type(element).__name__}.")


def _is_batch(inputs: Any, labels: Any) -> bool:
    """One-dimensional labels are those of a batch, or else one input's one-hot label."""
    if np.ndim(labels) != 1:
        return np.ndim(labels) > 1
    if not hasattr(inputs, "shape"):
        return isinstance(inputs, list | tuple)
    shape = np.shape(inputs)
    if len(shape) == 1:
        return np.asarray(inputs).dtype.kind not in "biuf"
    is_one_hot = np.asarray(labels).dtype.kind == "f" and np.sum(labels) == 1
    is_one_image = len(shape) == 3 and (
        shape[-1] in CHANNEL_COUNTS or (is_one_hot and shape[0] in CHANNEL_COUNTS)
    )
    return shape[:1] == np.shape(labels) and not is_one_image


def _zip_batch(inputs: Any, labels: Any) -> Iterator[tuple[ImageInput, Any]]:
    if is_dataset(labels):
        labels = list(iterate_dataset(labels))
    if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
        raise UserError(f"Expected a label for each image. Received: labels={labels!r}.")
    remaining, input_count = _iterate_inputs(inputs), 0
    labels = list(np.asarray(labels) if hasattr(labels, "__array__") else labels)
    for label, image in zip(labels, remaining, strict=False):
        input_count += 1
        yield image, label
    if (input_count := input_count + sum(1 for _ in remaining)) != len(labels):
        raise UserError(
            f"Expected equal counts. Received {input_count} images and {len(labels)} labels."
        )


def _iterate_inputs(inputs: Any) -> Iterator[ImageInput]:
    """Yield the images of a batch, or its rows if they are vectors."""
    if is_dataframe(inputs) and not is_path_table(inputs) and find_image_column(inputs) is None:
        inputs = convert_to_vectors(inputs)
    if hasattr(inputs, "__array__") and not is_dataframe(inputs):
        inputs = np.asarray(inputs)
        if inputs.ndim == 2 and inputs.dtype.kind in "biuf":
            return iter(convert_to_vectors(inputs))
        if inputs.ndim == 1 and inputs.dtype.kind not in "biuf":
            inputs = list(inputs)
    if not isinstance(inputs, list | tuple):
        return iterate_nested_images(inputs, is_batch=None if is_dataset(inputs) else True)
    if inputs and is_vector(inputs[0]):
        return iter(convert_to_vectors(list(inputs)))
    return iterate_members(inputs, is_batch=False)


def is_vector(value: Any) -> bool:
    """Return whether `value` is a one-dimensional array or list of numbers."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], int | float)
    return len(getattr(value, "shape", ())) == 1 and np.asarray(value).dtype.kind in "biuf"


def _format_label(label: Any, index_names: Sequence[str], class_names: Sequence[str]) -> str:
    """Return the class name, or "" for a missing label."""
    values = np.asarray(label)
    if values.size != 1:
        if (
            values.ndim != 1
            or values.dtype.kind not in "biuf"
            or not values.sum() == 1 == values.max()
        ):
            raise UserError(f"Expected one class for each image. Received: label={label!r}.")
        # A position in a one-hot vector is an index even where the class names are numbers.
        index_names, values = index_names or class_names, np.asarray(values.argmax())
    value = values.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if str(value) in _MISSING_LABELS:
        return ""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value).strip()
    if not float(value).is_integer():
        raise UserError(f"Expected a class name or an integer. Received: label={value}.")
    return index_names[int(value)] if 0 <= value < len(index_names) else str(int(value))
