"""The error that the command line shows as one line, without a traceback."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class UserError(ValueError):
    """A problem with the user's files or settings. The message names the cause."""


def get_first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextlib.contextmanager
def translate_read_errors(path: Path | str, remedy: str = "") -> Iterator[None]:
    """Convert any exception of a parser to a `UserError` that names `path` and ends in `remedy`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = (
            f"{get_first_line(error).rstrip('.')}. {remedy}" if remedy else get_first_line(error)
        )
        raise UserError(f"Cannot read {path}: {cause}") from error


@contextlib.contextmanager
def translate_setting_errors() -> Iterator[None]:
    """Convert a factory's `TypeError` or `ValueError`, which a setting caused, to `UserError`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UserError(get_first_line(error)) from error
