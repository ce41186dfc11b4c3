"""Reader for JSON and JSON Lines annotation files."""

import json
from typing import Any

from muda_tf.data.readers.annotation_file import (
    PATH_COLUMNS,
    Table,
    format_cell,
    normalize_column_name,
    read_utf8,
)
from muda_tf.data.readers.filesystem import has_image_suffix
from muda_tf.data.readers.table_reader import TableReader
from muda_tf.errors import UserError, translate_read_errors

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_EXPECTED = 'Expected records such as {"path": "1.jpg", "label": "cat"}, or {"1.jpg": "cat"}.'


class JsonReader(TableReader):
    def accepts(self, location: Any) -> bool:
        return isinstance(location, str) and location.lower().endswith(JSON_SUFFIXES)

    def read_table(self, location: str) -> Table:
        with translate_read_errors(location, _EXPECTED):
            values = _decode_values(read_utf8(location).decode("utf-8-sig"))
            records = _extract_records(values[0]) if len(values) == 1 else values
        if all(isinstance(record, dict) for record in records):
            names = list(dict.fromkeys(key for record in records for key in record))
            rows = [[record.get(name) for name in names] for record in records]
        elif any(isinstance(record, dict) for record in records):
            raise UserError(f"{location} mixes objects with other values. {_EXPECTED}")
        else:
            names, rows = [], [row if isinstance(row, list) else [row] for row in records]
        cells = (list(map(format_cell, row)) for row in rows)
        return Table(location, names, "record").load_rows(enumerate(cells, 1))


def _decode_values(text: str) -> list[Any]:
    """Decode consecutive JSON values, which covers both a document and JSON Lines."""
    decoder, values, offset = json.JSONDecoder(object_pairs_hook=_create_object), [], 0
    while offset < len(text):
        if text[offset].isspace():
            offset += 1
        else:
            value, offset = decoder.raw_decode(text, offset)
            values.append(value)
    return values


def _create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"the key {key!r} has two values")
    return result


def _extract_records(document: Any) -> list[Any]:
    """Accept an array, an object that wraps one array, one record, or an object keyed by path."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    arrays = [
        value
        for value in document.values()
        if isinstance(value, list) and value and isinstance(value[0], dict | list)
    ]
    if len(arrays) > 1:
        raise ValueError("it has several arrays of records")
    if arrays:
        return arrays[0]
    if any(normalize_column_name(key) in PATH_COLUMNS for key in document) or any(
        isinstance(value, str) and has_image_suffix(value) for value in document.values()
    ):
        return [document]
    return [
        {**value, "path": key} if isinstance(value, dict) else {"path": key, "label": value}
        for key, value in document.items()
    ]
