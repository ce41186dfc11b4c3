"""Reader for CSV, TSV and whitespace-delimited `path label` files."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from muda_tf.data.readers.annotation_file import (
    LABEL_COLUMNS,
    PATH_COLUMNS,
    Row,
    Table,
    normalize_column_name,
    read_utf8,
)
from muda_tf.data.readers.filesystem import IMAGE_SUFFIXES, has_image_suffix
from muda_tf.data.readers.table_reader import TableReader

MAX_HEADER_LINES = 20

_DELIMITERS = "\t;,"
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_IMAGE_NAME = re.compile(rf'[^\s*](?:{_SUFFIX})(?:[\s,;"]|$)', re.IGNORECASE)
_PATH_AND_LABEL = re.compile(rf'"?(.*(?:{_SUFFIX}))"?(?:\s+(.*))?', re.IGNORECASE)


class DelimitedReader(TableReader):
    def accepts(self, location: Any) -> bool:
        return isinstance(location, str) and os.path.isfile(location)

    def read_table(self, location: str) -> Table:
        content = read_utf8(location)
        first_line, delimiter, table = _detect_layout(content, location)
        lines = _iterate_lines(content, first_line, keep_comments=table.is_verbatim)
        if not delimiter:
            return table.load_rows(_split_on_whitespace(lines, first_line))
        rows = _parse_csv(lines, first_line, delimiter, not table.is_verbatim, table)
        # In a generated file, a quoted name may contain a line that looks like a comment.
        return table.load_rows(r for r in rows if not (table.is_verbatim and r[1][0][:2] == "# "))


def _iterate_lines(content: bytes, start: int = 1, keep_comments: bool = False) -> Iterator[str]:
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline="")
    for line in itertools.islice(text, start - 1, None):
        yield "\n" if line.startswith("# ") and not keep_comments else line


def _split_on_whitespace(lines: Iterable[str], start: int) -> Iterator[Row]:
    for number, line in enumerate(map(str.strip, lines), start):
        if line:
            match = _PATH_AND_LABEL.fullmatch(line)
            yield number, list(match.groups("")) if match else [line, ""]


def _parse_csv(
    lines: Iterable[str], start: int, delimiter: str, skip_spaces: bool, table: Table | None = None
) -> Iterator[Row]:
    """Yield the non-empty rows. Malformed quoting is an error only when loading a `table`."""
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=skip_spaces, strict=bool(table)
    )
    number = start
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells
            number = start + reader.line_num
    except csv.Error as error:
        if table:
            raise table.create_error(number, f"{error}. Check the quotes.") from None


def _detect_layout(content: bytes, path: str) -> tuple[int, str, Table]:
    """Return the first data line, the delimiter ("" for whitespace) and the empty table."""

    def read_head(delimiter: str, skip_spaces: bool) -> list[Row]:
        rows = _parse_csv(_iterate_lines(content), 1, delimiter, skip_spaces)
        return list(itertools.islice(rows, 2 * MAX_HEADER_LINES))

    for delimiter in _DELIMITERS:
        for number, cells in read_head(delimiter, skip_spaces=False):
            if (table := Table(path, cells, is_verbatim=True)).is_generated:
                return number + 1, delimiter, table
    heads = {delimiter: read_head(delimiter, skip_spaces=True) for delimiter in _DELIMITERS}
    lines = (pair for pair in enumerate(_iterate_lines(content), 1) if pair[1].strip(" \t\r\n,;"))
    for number, line in itertools.islice(lines, MAX_HEADER_LINES + 1):
        if not _IMAGE_NAME.search(line):
            continue
        # If the whole line is an existing path, its commas are not delimiters.
        if not os.path.exists(os.path.join(os.path.dirname(path), line.strip().replace("\\", "/"))):
            for delimiter, rows in heads.items():
                *preamble, (start, cells) = [r for r in rows if r[0] <= number] or [(number, [])]
                if len(cells) > 1 and any(has_image_suffix(cell.strip()) for cell in cells):
                    header = _find_header([row[1] for row in preamble], len(cells))
                    return start, delimiter, Table(path, header)
        return number, "", Table(path, [], is_whitespace_delimited=True)
    # No extensions, so the file holds ids. Prefer a delimiter that yields a header.
    candidates = [
        (_is_header(cells), len(cells), number, delimiter, cells)
        for delimiter, rows in heads.items()
        for number, cells in [row for row in rows if _is_header(row[1])][:1] or rows[:1]
    ]
    if not candidates:
        return 1, ",", Table(path, [])
    has_header, _, number, delimiter, cells = max(candidates, key=lambda entry: entry[:2])
    return number + has_header, delimiter, Table(path, cells if has_header else [])


def _find_header(preamble: list[list[str]], width: int) -> list[str]:
    """Return the last row with a known column name, or else the last that fills every column."""
    headers = [cells for cells in preamble if len(cells) > 1 and _is_header(cells)]
    return (headers or [c for c in preamble if len(c) == width and all(c)] or [[]])[-1]


def _is_header(cells: list[str]) -> bool:
    return any(normalize_column_name(cell) in PATH_COLUMNS + LABEL_COLUMNS for cell in cells)
