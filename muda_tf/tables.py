"""Tables for the terminal and for Markdown files."""

import re
from collections.abc import Sequence


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Return a table with aligned columns and escaped cells. The first row is the header."""
    cells = [[_escape_cell(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = [" | ".join(map(str.ljust, row, widths, strict=True)) for row in cells]
    return "".join(f"| {line} |\n" for line in lines)


def _escape_cell(cell: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in cell)
    return re.sub(r"([|<\[\\])", r"\\\1", printable)
