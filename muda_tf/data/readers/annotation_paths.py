"""Resolution of a table's path column to files."""

import contextlib
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from urllib.parse import unquote

from muda_tf.data.readers.annotation_file import Table
from muda_tf.data.readers.filesystem import count_common_prefix, has_image_suffix, scan_directory
from muda_tf.errors import UserError
from muda_tf.storage.files import unescape_cell

_log = logging.getLogger(__name__)

ANNOTATION_DIRECTORY = re.compile(r"(label|annotation|list|split|csv)s?|meta(data)?", re.I)
_MAX_SEARCH_DEPTH = 3
_LABEL_STUDIO_URL = re.compile(r"(?:https?://[^/]+)?/data/(?:upload/\d+/|local-files/\?d=)(.+)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


def resolve_paths(table: Table) -> list[str]:
    """Return an absolute path per row, or raise `UserError` if no image exists.

    One rule resolves all rows, so a missing file is never replaced by another of the same name.
    """
    if not table.row_numbers:
        raise UserError(f"{table.origin} lists no images")
    directory = os.path.dirname(os.path.abspath(table.origin))
    raw_paths = [_decode_path(cell, directory) for cell in table.columns[table.path_column]]
    if not table.has_ids and (paths := _join_if_any_exists(directory, raw_paths)):
        return paths
    paths = next(filter(None, _iterate_fallbacks(table, raw_paths, directory)), [])
    # Without a header, only an existing first image shows that the file holds ids at all.
    if table.has_ids and not table.column_names and not (paths and os.path.exists(paths[0])):
        raise UserError(f"{table.origin} lists no images. Expected rows such as 'cat/1.jpg,cat'.")
    if not paths:
        raise UserError(
            f"None of the images in {table.origin} exists, such as {raw_paths[0]!r} ("
            f"{table.row_unit} {table.row_numbers[0]}). Relative paths start from {directory}."
        )
    _log.info("%s: resolving paths such as %s to %s.", table.origin, raw_paths[0], paths[0])
    return paths


def _decode_path(cell: str, directory: str) -> str:
    """Return the variant of `cell` that exists, or else its normalized form."""
    path = unescape_cell(cell)
    if path.isascii() and "\\" not in path:
        return path
    # A backslash is literal, `predict`'s escape for a non-UTF-8 byte, or a Windows separator.
    unescaped = _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), path)
    posix_path = path.replace("\\", "/")
    composed = unicodedata.normalize("NFC", posix_path)
    variants = (path, unescaped, posix_path, composed, unicodedata.normalize("NFD", posix_path))
    return next((v for v in variants if os.path.lexists(os.path.join(directory, v))), composed)


def _join_if_any_exists(directory: str, paths: list[str]) -> list[str]:
    if not any(os.path.exists(os.path.join(directory, path)) for path in paths):
        return []
    return [os.path.abspath(os.path.join(directory, path)) for path in paths]


def _iterate_fallbacks(table: Table, paths: list[str], directory: str) -> Iterator[list[str]]:
    """Yield the result of each rule in order of precedence: empty if it matches no file."""
    if all(map(_LABEL_STUDIO_URL.fullmatch, paths)):
        paths = [unquote(_LABEL_STUDIO_URL.sub(r"\1", url)) for url in paths]
        yield _search_by_suffix(table, [_UPLOAD_PREFIX.sub("", p) for p in paths], directory)
    for separator in re.finditer("/+", paths[0][: count_common_prefix(paths)]):
        suffixes = [_decode_path(path[separator.end() :], directory) for path in paths]
        yield _join_if_any_exists(directory, suffixes)
    parent, name = os.path.split(directory)
    if "/" in paths[0]:
        yield _join_if_any_exists(parent, paths)
    yield _search_by_suffix(table, paths, directory)
    if ANNOTATION_DIRECTORY.fullmatch(name):
        yield _search_by_suffix(table, paths, parent)
    if table.has_ids and all(path.endswith(".0") for path in paths):  # Ids saved as floats.
        yield from _iterate_fallbacks(table, [path[:-2] for path in paths], directory)


def _search_by_suffix(table: Table, paths: list[str], root: str) -> list[str]:
    """Match names or ids, preferring `root`, then `train_images/` for `train.csv`."""
    requested = set(paths)
    words = _split_words(os.path.splitext(os.path.basename(table.origin))[0]) - {"image", "images"}
    matches: dict[int, list[tuple[str, str]]] = {}
    for image in _iterate_images(root, _MAX_SEARCH_DEPTH):
        subdirectory = os.path.dirname(relative_path := os.path.relpath(image, root))
        for suffix in requested.intersection(_iterate_suffixes(relative_path)):
            rank = int(bool(words & _split_words(subdirectory))) if subdirectory else 2
            matches.setdefault(rank, []).append((suffix, image))
    if not matches:
        return []
    resolved: dict[str, str] = {}
    for suffix, image in matches[max(matches)]:
        if resolved.setdefault(suffix, image) != image:
            raise table.create_error(
                table.row_numbers[paths.index(suffix)],
                f"{suffix!r} could be {resolved[suffix]} or {image}. Write the full path.",
            )
    return [resolved.get(path) or os.path.join(root, path) for path in paths]


def _iterate_images(directory: str, depth: int) -> Iterator[str]:
    with contextlib.suppress(UserError):  # An unreadable directory may be unrelated to the table.
        for entry in scan_directory(directory)[0]:
            if has_image_suffix(entry.name):
                yield entry.path
            elif depth and os.path.isdir(entry):
                yield from _iterate_images(entry.path, depth - 1)


def _iterate_suffixes(path: str) -> Iterator[str]:
    """Yield `a/b.jpg`, `a/b`, `b.jpg` and `b`."""
    components = unicodedata.normalize("NFC", path).split(os.sep)
    for start in range(len(components)):
        yield (suffix := "/".join(components[start:]))
        yield os.path.splitext(suffix)[0]


def _split_words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
