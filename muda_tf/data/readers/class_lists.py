"""Readers for a model's ordered class names and for class descriptions."""

import csv
import difflib
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from muda_tf.data.readers.annotation_file import normalize_column_name
from muda_tf.data.readers.class_names import is_integer_name, match_class, normalize_class_name
from muda_tf.errors import UserError, translate_read_errors
from muda_tf.storage.files import unescape_cell

_INDEXED_LINE = re.compile(r"(\d+)(?:\s*[:,;]\s*|\s+)(.+)")
_CLASS_COLUMNS = ("class", "classname", "name", "label", "category")
_TITLES = ("classes", "classnames", "classlist", "classlabels", "labels", "categories")


def read_class_names(
    path_or_sequence: str | os.PathLike[str] | Sequence[str] | Mapping[Any, Any],
) -> list[str]:
    """Return the class names in output order.

    Args:
        path_or_sequence: The names, a mapping between names and indices in either direction, a
            JSON file of either, or a text file with `name` or `index name` on each line.
            Names in JSON are verbatim, so a run's `class_names.json` round-trips.

    Raises:
        UserError: If there are no names, a name is duplicated, or an index is missing.
    """
    if isinstance(path_or_sequence, str | os.PathLike):
        origin = os.path.expanduser(path_or_sequence)
        with translate_read_errors(origin, "Expected JSON, or UTF-8 text with one name per line."):
            text = Path(origin).read_text(encoding="utf-8-sig")
            suffix = Path(origin).suffix.lower()
            parse = _parse_name_table if suffix in (".csv", ".tsv") else _parse_name_lines
            entries = json.loads(text) if suffix == ".json" else parse(text, origin)
    elif isinstance(path_or_sequence, Mapping | Set):
        origin, entries = "class_names", path_or_sequence
    else:
        origin, entries = "class_names", _strip_names(path_or_sequence)
    if isinstance(entries, Mapping):
        entries = _sort_mapping(entries.get("id2label", entries), origin)
    if not (entries and isinstance(entries, list) and all(map(_is_name, entries))):
        raise UserError(f"{origin} must be an ordered list of names. Received: {entries!r:.80}")
    names = list(map(str, entries))
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UserError(f"{origin} has {name!r} twice. Class names must be unique.")
    return names


def read_class_descriptions(
    path_or_mapping: str | os.PathLike[str] | Mapping[str, str], class_names: Sequence[str]
) -> dict[str, str]:
    """Return the non-empty descriptions, keyed and ordered as in `class_names`.

    Args:
        path_or_mapping: A CSV file with the columns `class` and `description`, or a mapping.
        class_names: The model's classes. A class need not have a description.

    Raises:
        UserError: If a class is not in `class_names`, or has two different descriptions.
    """
    if isinstance(path_or_mapping, Mapping):
        rows = [("class_descriptions", *item) for item in path_or_mapping.items()]
    else:
        path = os.path.expanduser(path_or_mapping)
        with translate_read_errors(path, 'Save it as "CSV UTF-8".'):
            rows = list(_parse_descriptions(Path(path).read_text(encoding="utf-8-sig"), path))
    descriptions: dict[str, str] = {}
    for origin, raw_name, raw_description in rows:
        name = match_class(str(raw_name), class_names)
        if name not in class_names:
            by_key = {candidate.casefold(): candidate for candidate in class_names}
            nearest = difflib.get_close_matches(name.casefold(), by_key, n=1, cutoff=0)
            hint = f" Did you mean {by_key[nearest[0]]!r}?" if nearest else ""
            raise UserError(f"{origin}: {name!r} is not a class.{hint}")
        if not isinstance(raw_description, str):
            raise UserError(f"{origin}: expected text for {name!r}. Received: {raw_description!r}")
        description = " ".join(raw_description.split())
        if description and descriptions.setdefault(name, description) != description:
            raise UserError(f"{origin}: {name!r} has two descriptions. Keep one.")
    return {name: descriptions[name] for name in class_names if name in descriptions}


def _is_name(value: Any) -> bool:
    return isinstance(value, str | int) and value != ""


def _strip_names(values: Iterable[Any]) -> list[str]:
    return [name for value in values if (name := str(value).strip())]


def _parse_name_table(text: str, path: str) -> list[str]:
    """Parse a column of names, which may follow a column of indices."""
    lines = [line for line in text.splitlines() if not line.startswith(("# ", "sep="))]
    lines = [line for line in lines if line.strip(' \t;,"')]
    for delimiter in ",;\t":  # A single column has none, so its names may contain `,` and `;`.
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        if all(len(cells) > 1 for cells in rows):
            break
    rows = list(filter(None, map(_strip_names, rows)))
    if rows and any(normalize_column_name(cell) in _CLASS_COLUMNS for cell in rows[0]):
        raise UserError(f"{path} has the header {lines[0]!r}. Expected only one name per line.")
    if all(len(cells) == 1 for cells in rows):
        return _parse_name_lines("\n".join(cells[0] for cells in rows), path)
    for cells in rows:
        if len(cells) != 2 or not is_integer_name(cells[0]):
            raise UserError(f"{path} has the row {cells}. Expected only 'name' or 'index,name'.")
    return _sort_by_index(rows, path)


def _parse_name_lines(text: str, path: str) -> list[str]:
    lines = [line for line in _strip_names(text.splitlines()) if not line.startswith("# ")]
    if lines and (lines[0].endswith(":") or normalize_column_name(lines[0]) in _TITLES):
        raise UserError(
            f"{path} begins with {lines[0]!r}, which looks like a title. Delete that line or, if "
            "it is a class, use a JSON list."
        )
    pairs = [match.groups() for match in map(_INDEXED_LINE.fullmatch, lines) if match]
    # Numbers with a shared unit (`1 star`, `2 stars`) are part of the names.
    has_unit = 2 * len({name.removesuffix("s") for _, name in pairs}) <= len(pairs)
    if len(pairs) < len(lines) or has_unit or min(int(index) for index, _ in pairs) > 1:
        return lines
    return _sort_by_index(pairs, path)


def _sort_mapping(mapping: Mapping[Any, Any], origin: str) -> list[Any]:
    """Integer values are the indices, as in Keras's `class_indices`, unless only the keys fit."""
    keys, values = list(mapping), list(mapping.values())
    key_indices, value_indices = (
        set(map(str, side)) == set(map(str, range(len(side)))) for side in (keys, values)
    )
    if all(str(key).isdecimal() for key in keys) and (
        not value_indices or (key_indices and isinstance(next(iter(values), ""), str))
    ):
        return _sort_by_index(list(mapping.items()), origin)
    return _sort_by_index(list(zip(values, keys, strict=True)), origin)


def _sort_by_index(pairs: Sequence[Sequence[Any]], origin: str) -> list[Any]:
    keyed = ((normalize_class_name(str(index)), name) for index, name in pairs)
    names = {int(key): name for key, name in keyed if key.isdecimal()}
    start = 0 if 0 in names else 1
    indices = range(start, start + len(pairs))
    if missing := [index for index in indices if index not in names]:
        raise UserError(
            f"{origin} has no class with index {missing[0]}. Use consecutive indices, or a JSON "
            "list of the names in order."
        )
    return [names[index] for index in indices]


def _parse_descriptions(text: str, path: str) -> Iterator[tuple[str, str, str]]:
    """Yield (origin, class, description) for each row below the header."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for header in reader:
            keys = [normalize_column_name(cell) for cell in header]
            class_columns = [keys.index(key) for key in _CLASS_COLUMNS if key in keys]
            if not (class_columns and "description" in keys):
                continue
            start = keys.index("description")
            # Unquoted delimiters in the last column are part of the description.
            stop = start + 1 if any(keys[start + 1 :]) else None
            for cells in reader:
                if "".join(cells).strip() and not cells[0].startswith("# "):
                    name = unescape_cell((cells + [""] * len(keys))[class_columns[0]])
                    description = f"{delimiter} ".join(filter(None, cells[start:stop]))
                    yield f"{path}, line {reader.line_num}", name, description
            return
    raise UserError(f"{path} needs the header 'class,description'.")
