"""The reader registry, and the functions that list a location's images and labels.

A location is a directory, an annotation file or a DataFrame. Invalid input raises `UserError`.
"""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from muda_tf.data.path_store import PathStore
from muda_tf.data.readers.base import LabelledImages, Reader
from muda_tf.data.readers.class_names import group_equivalent_names, match_class, unify_spellings
from muda_tf.data.readers.dataframe import DataFrameReader
from muda_tf.data.readers.delimited import DelimitedReader
from muda_tf.data.readers.directory import DirectoryReader
from muda_tf.data.readers.filesystem import describe_unsupported, has_image_suffix
from muda_tf.data.readers.json_file import JsonReader
from muda_tf.errors import UserError

if TYPE_CHECKING:
    import pandas

_log = logging.getLogger(__name__)

type Location = str | os.PathLike[str] | pandas.DataFrame

# The first reader that accepts a location reads it.
READERS: tuple[Reader, ...] = DataFrameReader(), DirectoryReader(), JsonReader(), DelimitedReader()


class Annotation(NamedTuple):
    """A labelled image. `purpose` is the lower-cased text of a `purpose` column, or ""."""

    path: str
    name: str
    purpose: str


def find_images(location: Location) -> list[str]:
    """Return absolute paths: sorted for a directory, in row order for a table, or of one image."""
    reader, location = _select_reader(location)
    return [str(location)] if _is_image_file(location) else reader.read_paths(location)


def iterate_image_paths(location: Location) -> Iterator[str]:
    """As `find_images`, with the paths of a directory tree on disk and not in memory."""
    reader, path = _select_reader(location)
    if isinstance(reader, DirectoryReader):
        return iter(reader.read_paths(str(path), PathStore()))
    return iter(find_images(location))


def find_labelled(location: Location, known: Collection[str] = ()) -> list[tuple[str, str]]:
    """Return (absolute path, class name) pairs, in the order of `find_images`.

    The class names in `known` determine the spelling of labels and resolve ambiguous input.
    """
    labelled = _finalize_labels(location, _read_labels(location, known), known)
    return list(zip(labelled.paths, labelled.labels, strict=True))


def find_annotations(location: Location, known: Collection[str] = ()) -> list[Annotation]:
    """As `find_labelled`, for a partially labelled location. The result may be empty."""
    labelled = _finalize_labels(location, _read_labels(location, known, True), known)
    return list(map(Annotation, labelled.paths, labelled.labels, labelled.purposes, strict=True))


def find_pooled(
    locations: Sequence[Location], known: Collection[str] = ()
) -> list[tuple[str, str]]:
    """As `find_labelled`, for several sources. Each source's classes are known to the others."""
    if isinstance(locations, str | os.PathLike) or DataFrameReader().accepts(locations):
        locations = [locations]
    sources = [_read_labels(location, known) for location in locations]
    for index, location in enumerate(locations):
        if others := {name for s in sources[:index] + sources[index + 1 :] for name in s.labels}:
            sources[index] = _read_labels(location, others.union(known))
    classes = [set(source.labels) for source in sources]
    names = {name: match_class(first, known) for name, first in unify_spellings(classes).items()}
    is_numeric = [[names[label].isdecimal() for label in labels] for labels in classes]
    if any(map(all, is_numeric)) and not all(map(any, is_numeric)):
        raise UserError("One source numbers its classes and another names them. Use one scheme.")
    return [
        (path, names[label])
        for location, source in zip(locations, sources, strict=True)
        for path, label in zip(*_finalize_labels(location, source, ())[:2], strict=True)
    ]


def _select_reader(location: Location) -> tuple[Reader, Location]:
    """Return the reader, and `location` as an absolute path if it is a path."""
    if isinstance(location, str | os.PathLike):
        if not os.path.exists(path := os.path.expanduser(location)):
            raise UserError(f"No such file or directory: {str(location)!r}")
        location = os.path.abspath(path)
        if not os.path.isdir(location):
            if not os.path.isfile(location):
                raise UserError(f"{location} is neither a directory nor a regular file")
            if remedy := describe_unsupported([location]):
                raise UserError(f"Cannot read {location}. {remedy}")
    for reader in READERS:
        if reader.accepts(location):
            return reader, location
    raise UserError(f"Expected a path or a DataFrame. Received: {type(location).__name__}")


def _is_image_file(location: Location) -> bool:
    return isinstance(location, str) and has_image_suffix(location) and os.path.isfile(location)


def _read_labels(
    location: Location, class_names: Collection[str], allow_unlabelled: bool = False
) -> LabelledImages:
    reader, location = _select_reader(location)
    if _is_image_file(location):
        raise UserError(f"{location} is one image. Expected class directories or a label file.")
    labelled = reader.read_labels(location, class_names, allow_unlabelled)
    if not (labelled.paths or allow_unlabelled):
        name = _describe_location(location)
        raise UserError(f"No row of {name} has a label. Fill in its 'label' column.")
    return labelled


def _finalize_labels(
    location: Location, labelled: LabelledImages, class_names: Collection[str]
) -> LabelledImages:
    """Spell the labels as in `class_names`, and log the warnings."""
    names = {label: match_class(label, class_names) for label in set(labelled.labels)}
    for warning in labelled.warnings:
        _log.warning("%s", warning)
    for group in group_equivalent_names(set(names.values()).difference(class_names)):
        _log.warning("%s has %s as different classes.", _describe_location(location), group)
    return labelled._replace(labels=[names[label] for label in labelled.labels])


def _describe_location(location: Location) -> str:
    return str(location) if isinstance(location, str | os.PathLike) else "the DataFrame"
