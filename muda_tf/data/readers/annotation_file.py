"""The format-independent form of an annotation file."""

import dataclasses
import itertools
import json
import os
import re
import sys
from array import array
from collections.abc import Iterable, MutableSequence
from pathlib import Path
from typing import Any

from muda_tf.data.readers.filesystem import describe_unsupported, has_image_suffix
from muda_tf.errors import UserError

MAX_FILE_BYTES = 128 * 2**20

# Normalized column names, in order of preference.
PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img"),
    *("imageid", "imgid", "fileid", "idcode", "id"),
)
LABEL_COLUMNS = (
    *("label", "labels", "class", "classname", "classid"),
    *("category", "target", "choice"),
)
PREDICT_HEADER = ["path", "label", "confidence", "uncertainty"]
SUGGEST_HEADER = ["path", "label", "guess", "purpose"]

_SUMMARY_ROW = re.compile(r"(grand |sub)?totals?:?|sum", re.I)
_SYSTEM_FILE = re.compile(r"(^|[/\\])(__MACOSX[/\\]|(\._|\.DS_Store|Thumbs\.db)[^/\\]*$)")

# A line or record number, and the cells.
type Row = tuple[int, list[str]]


@dataclasses.dataclass
class Table:
    """Text cells, stored by column because an object per row would take gigabytes.

    Attributes:
        origin: The file's path, or a description. Relative paths resolve against its directory.
        row_unit: What `row_numbers` count, for error messages.
        is_verbatim: Whether `predict` or `suggest` wrote the file, so whitespace is significant.
        has_ids: Whether the path column holds file names without extensions.
    """

    origin: str
    column_names: list[str]
    row_unit: str = "line"
    is_whitespace_delimited: bool = False
    is_verbatim: bool = False
    has_ids: bool = False
    path_column: int = 0
    row_numbers: MutableSequence[int] = dataclasses.field(default_factory=lambda: array("L"))
    columns: list[list[str]] = dataclasses.field(default_factory=list)

    @property
    def keys(self) -> list[str]:
        return list(map(normalize_column_name, self.column_names))

    @property
    def is_predictions(self) -> bool:
        return self.is_verbatim and self.column_names[:4] == PREDICT_HEADER

    @property
    def is_generated(self) -> bool:
        return self.column_names[:4] in (PREDICT_HEADER, SUGGEST_HEADER)

    def create_error(self, row_number: int, message: str) -> UserError:
        return UserError(f"{self.origin}, {self.row_unit} {row_number}: {message}")

    def load_rows(self, rows: Iterable[Row]) -> Table:
        """Store `rows` and return `self`. The first row determines the path column."""
        rows = iter(rows)
        if (first_row := next(rows, None)) is None:
            return self
        self._select_path_column(*first_row)
        width = max(len(self.column_names or first_row[1]), self.path_column + 1)
        self.columns = [[] for _ in range(width)]
        allows_any_path = self.has_ids or self.is_predictions
        for number, cells in itertools.chain([first_row], rows):
            if "".join(cells[width:]).strip():
                raise self.create_error(number, f"over {width} columns. Quote cells with commas.")
            cells += [""] * (width - len(cells))
            if _SYSTEM_FILE.search(path := cells[self.path_column].strip()):
                continue
            if not has_image_suffix(path):
                remedy = "" if self.is_predictions else describe_unsupported([path])
                if remedy or not (path and allows_any_path) or _SUMMARY_ROW.fullmatch(path):
                    message = f"expected an image path, found {path[:80]!r}. {remedy}"
                    raise self.create_error(number, message.strip())
            self.row_numbers.append(number)
            for index, column in enumerate(self.columns):
                column.append(path if index == self.path_column else sys.intern(cells[index]))
        return self

    def _select_path_column(self, row_number: int, cells: list[str]) -> None:
        if self.is_generated:
            return
        indices = [index for index, cell in enumerate(cells) if has_image_suffix(cell.strip())]
        keys = self.keys
        named_indices = [keys.index(key) for key in PATH_COLUMNS if key in keys]
        if not indices:
            self.has_ids, indices = True, named_indices or [0]
        elif len(indices) > 1:
            indices = [index for index in named_indices if index in indices]
        if not indices:
            raise self.create_error(row_number, "several columns hold images. Name one 'path'.")
        self.path_column = indices[0]


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def format_cell(value: Any) -> str:
    """Return a JSON or DataFrame value as a text cell. A one-element list is unwrapped."""
    match value.tolist() if hasattr(value, "tolist") else value:
        case None | []:
            return ""
        case [element]:
            return format_cell(element)
        case float(number) if number.is_integer():
            return str(int(number))
        case list() | tuple() | dict() as container:
            return json.dumps(container, ensure_ascii=False, default=str)
        case scalar:
            return str(scalar)


def read_utf8(path: str) -> bytes:
    """Return the file's bytes, or raise `UserError` if it is too large or not UTF-8."""
    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        content = Path(path).read_bytes()
        content.decode()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = len(content[: error.start + 1].splitlines())
        raise UserError(f'{path}, line {line}: not UTF-8. Save as UTF-8 ("CSV UTF-8").') from None
    return content
