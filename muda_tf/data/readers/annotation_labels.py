"""Conversion of a table's label cells to class names."""

import os
import re
import unicodedata
from collections.abc import Collection
from itertools import compress

from muda_tf.data.readers.annotation_file import Table
from muda_tf.data.readers.annotation_paths import resolve_paths
from muda_tf.data.readers.base import LabelledImages
from muda_tf.data.readers.class_names import (
    UNLABELLED_NAME,
    group_equivalent_names,
    is_integer_name,
    is_known_class,
    normalize_class_name,
)
from muda_tf.data.readers.label_columns import select_raw_labels
from muda_tf.storage.files import unescape_cell

# What pandas, R, databases, spreadsheets and annotation tools write for a missing value.
_MISSING_VALUES = {
    *("", "nan", "na", "n/a", "<na>", "null", "-1", "-", "?"),
    *("#n/a", "#name?", "#ref!", "#value!"),
}
_CONTAINER_LITERAL = re.compile(r"\[.*,.*\]|\{.*:.*\}")


def extract_labels(
    table: Table, class_names: Collection[str], allow_unlabelled: bool
) -> LabelledImages:
    """Return the rows that have a label. With `allow_unlabelled`, empty labels are expected."""
    raw_labels = select_raw_labels(table)
    if allow_unlabelled and not any(map(str.strip, raw_labels)):
        return LabelledImages([], [], [], [])
    paths = resolve_paths(table)
    if not (allow_unlabelled or table.column_names) and "" in raw_labels:
        row = raw_labels.index("")
        raise table.create_error(table.row_numbers[row], f"{paths[row]!r} has no label")
    names = {raw: unicodedata.normalize("NFC", unescape_cell(raw)) for raw in set(raw_labels)}
    multi_labels = set()
    if not table.is_predictions:
        directory_names = set(map(_get_directory_name, paths))
        names = _clean_names(names, class_names, directory_names)
        multi_labels = _find_multi_labels(set(names.values()), class_names) - directory_names
    labels = [names[raw] for raw in raw_labels]
    _validate_single_label(table, paths, labels, multi_labels)
    skipped = [
        row
        for row, label in enumerate(labels)
        if not label and (raw_labels[row].strip() or not allow_unlabelled)
    ]
    warnings = [
        f"{table.origin}: skipped {len(skipped):,} of {len(labels):,} rows with no label, such as "
        f"{table.row_unit} {table.row_numbers[row]} ({raw_labels[row]!r})."
        for row in skipped[:1]
    ]
    cells = dict(zip(table.keys, table.columns, strict=False)).get("purpose", [""] * len(labels))
    purposes = [cell.strip().lower() for cell in compress(cells, labels)]
    paths, labels = list(compress(paths, labels)), list(filter(None, labels))
    return LabelledImages(paths, _name_integers(paths, labels, class_names), purposes, warnings)


def _clean_names(
    names: dict[str, str], class_names: Collection[str], directory_names: set[str]
) -> dict[str, str]:
    """Strip the names, map missing values to "", and merge the spellings of an integer."""
    names = {raw: name if name in class_names else name.strip() for raw, name in names.items()}
    keys = {name: normalize_class_name(name) for name in names.values()}
    missing = {name for name, key in keys.items() if key in _MISSING_VALUES}
    present = {keys[name] for name in keys.keys() - missing if not UNLABELLED_NAME.fullmatch(name)}
    if present == {"1"} or "-2" in present:  # The classes are signed integers.
        missing = {name for name in missing if keys[name] != "-1"}
    if len(present) > 1 and all(map(is_integer_name, present - {"none"})):
        missing.add("None")
    missing = (missing - directory_names) | set(filter(UNLABELLED_NAME.fullmatch, keys))
    replacements = {
        name: min(group, key=len)
        for group in group_equivalent_names(filter(is_integer_name, keys))
        if not set(group) <= directory_names
        for name in group
        if name not in class_names
    }
    replacements |= {name: "" for name in missing if not is_known_class(name, class_names)}
    return {raw: replacements.get(name, name) for raw, name in names.items()}


def _find_multi_labels(names: set[str], class_names: Collection[str]) -> set[str]:
    """Return the names that are lists, or that join other classes with a separator."""
    keys = set(map(normalize_class_name, names.union(class_names)))

    def is_multi_label(name: str) -> bool:
        # Spaces and commas also occur inside names, so there every part must be a class.
        for separator, quantifier in (("[;|]", any), (",", all), (r"[\s,]+", all)):
            parts = set(map(normalize_class_name, re.split(separator, name))) - {""}
            if len(parts) > 1 and quantifier(part in keys for part in parts):
                return not is_integer_name(name)  # `1,0` has a decimal comma.
        return bool(_CONTAINER_LITERAL.fullmatch(name))

    return {n for n in names if is_multi_label(n) and not is_known_class(n, class_names)}


def _validate_single_label(
    table: Table, paths: list[str], labels: list[str], multi_labels: set[str]
) -> None:
    first_labels: dict[str, str] = {}
    for number, path, label in compress(zip(table.row_numbers, paths, labels, strict=True), labels):
        if label in multi_labels:
            raise table.create_error(
                number,
                f"{label[:80]!r} holds several labels, but an image takes one label. Keep one or, "
                "if this is a single class, join its words with '_'.",
            )
        first = first_labels.setdefault(path, label)
        if first != label and normalize_class_name(first) != normalize_class_name(label):
            raise table.create_error(number, f"{path!r} is both {first!r} and {label!r}")


def _name_integers(paths: list[str], labels: list[str], class_names: Collection[str]) -> list[str]:
    """Replace integers that map one-to-one to directories, so that classes match by name."""
    distinct = set(labels)
    are_integers = all(label.removeprefix("-").isdecimal() for label in distinct)
    if not are_integers or all(is_known_class(label, class_names) for label in distinct):
        return labels
    pairs = set(zip(labels, map(_get_directory_name, paths), strict=True))
    if any(directory.isdecimal() and int(directory) != int(label) for label, directory in pairs):
        return labels
    directories = dict(pairs)
    is_one_to_one = len(pairs) == len(set(directories.values())) == len(distinct)
    if is_one_to_one and (len(pairs) > 1 or is_known_class(directories[labels[0]], class_names)):
        return [directories[label] for label in labels]
    return labels


def _get_directory_name(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.basename(os.path.dirname(path)))
