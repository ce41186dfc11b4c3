"""Selection of the column, or the one-hot columns, that hold a table's labels."""

import os
import re
from collections.abc import Iterator

from muda_tf.data.readers.annotation_file import LABEL_COLUMNS, PATH_COLUMNS, Table
from muda_tf.data.readers.class_names import SPLIT_NAME, normalize_class_name

_ONE_HOT_VALUES = ({"0", "1", ""}, {"false", "true", ""})
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def select_raw_labels(table: Table) -> list[str]:
    """Return each row's label cell, or raise `UserError` if the label column is ambiguous."""
    if not table.row_numbers:
        return []
    if table.is_whitespace_delimited:
        return _select_label_field(table)
    keys = dict(enumerate(table.keys))
    candidates = [
        index
        for index, cells in enumerate(table.columns)
        if index != table.path_column
        and keys.get(index) not in ("guess", "purpose")
        and (keys.get(index) in LABEL_COLUMNS or any(map(str.strip, set(cells))))
    ]
    named = [index for index in candidates if keys.get(index) in LABEL_COLUMNS]
    if one_hot := _find_one_hot_columns(table, candidates, named):
        return list(_decode_one_hot(table, one_hot))
    indices = [index for index in named if keys[index] == "label"] or named or candidates
    columns = [table.columns[index] for index in indices]
    if len(columns) > 1 and not keys:
        columns = _drop_auxiliary_columns(columns) or columns
    if len(columns) > 1:
        message = "cannot tell which column is the class. Add a header that names it 'label'."
        raise table.create_error(table.row_numbers[0], message)
    return columns[0] if columns else [""] * len(table.row_numbers)


def _drop_auxiliary_columns(columns: list[list[str]]) -> list[list[str]]:
    """Drop split names, row numbers, and class indices that duplicate a column of names."""
    columns = [cells for cells in columns if not _are_split_names(set(cells))]
    text_columns = [cells for cells in columns if not all(map(_NUMBER.fullmatch, set(cells)))]

    def is_redundant(cells: list[str]) -> bool:
        row_numbers = (list(map(str, range(start, start + len(cells)))) for start in (0, 1))
        pair_count = len(set(zip(cells, text_columns[0], strict=True)))
        return cells in row_numbers or pair_count == len(set(cells)) == len(set(text_columns[0]))

    # A column of unique strings may be ids or captions, so it cannot identify the others.
    if len(text_columns) == 1 and len(set(text_columns[0])) < len(text_columns[0]):
        return [cells for cells in columns if cells is text_columns[0] or not is_redundant(cells)]
    return columns


def _are_split_names(values: set[str]) -> bool:
    return all(SPLIT_NAME.fullmatch(v) or v in ("", "unassigned") for v in _normalize_all(values))


def _normalize_all(values: set[str]) -> set[str]:
    return set(map(normalize_class_name, values))


def _select_label_field(table: Table) -> list[str]:
    """Return the text after each path, without a trailing split name or constant field."""
    labels = table.columns[1]
    fields = {label: label.split() for label in dict.fromkeys(labels) if label}
    numeric = [k for k, v in fields.items() if len(v) > 1 and all(map(_NUMBER.fullmatch, v))]
    is_multi_field = all(len(words) > 1 for words in fields.values())
    last_words = {words[-1] for words in fields.values()}
    is_synsigns = os.path.basename(table.origin) == "train_labelling.txt"
    if (is_multi_field and len(last_words) > 1 and _are_split_names(last_words)) or (
        numeric and all(w[1:] == ["0"] or (is_synsigns and len(w) == 2) for w in fields.values())
    ):
        return [label and label.rsplit(maxsplit=1)[0] for label in labels]
    has_numbers = is_multi_field and all(any(map(_NUMBER.fullmatch, w)) for w in fields.values())
    if ambiguous := numeric or (list(fields) if has_numbers else []):
        raise table.create_error(
            table.row_numbers[labels.index(ambiguous[0])],
            f"{ambiguous[0][:80]!r} has several fields, but an image takes one label. "
            "Use a CSV with the header 'path,label'.",
        )
    return labels


def _find_one_hot_columns(table: Table, candidates: list[int], named: list[int]) -> list[int]:
    names, keys = table.column_names, table.keys
    candidates = [index for index in candidates if index < len(keys) and names[index].strip()]
    for values in _ONE_HOT_VALUES:
        indices = [i for i in candidates if _normalize_all(set(table.columns[i])) <= values]
        if len(indices) < 2 or not set(named) <= set(indices):
            continue
        if all(len(active) == 1 for active in _iterate_active_names(table, indices)):
            return indices
        if all(i in indices or keys[i] in PATH_COLUMNS for i in candidates) and "label" not in keys:
            if named:
                raise table.create_error(
                    table.row_numbers[0],
                    f"{names[named[0]]!r} could be one class or the label column. Mark one class "
                    "in each row, or name that column 'label'.",
                )
            return indices
    return []


def _iterate_active_names(table: Table, indices: list[int]) -> Iterator[list[str]]:
    columns = [table.columns[index] for index in indices]
    active = {cell for cell in set().union(*columns) if normalize_class_name(cell) in ("1", "true")}
    for cells in zip(*columns, strict=True):
        yield [table.column_names[i] for i, c in zip(indices, cells, strict=True) if c in active]


def _decode_one_hot(table: Table, indices: list[int]) -> Iterator[str]:
    for number, names in zip(table.row_numbers, _iterate_active_names(table, indices), strict=True):
        if len(names) > 1:
            message = f"both {names[0]!r} and {names[1]!r} are set, but an image takes one label."
            raise table.create_error(number, message)
        yield names[0] if names else ""
