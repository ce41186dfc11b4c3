"""Atomic writes, which a crash or a full disk cannot corrupt, and hashes of content."""

import contextlib
import csv
import glob
import hashlib
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from filelock import FileLock

from muda_tf.errors import UserError, translate_read_errors

_TEMPORARY_PREFIX = ".partial-muda-"
_TEMPORARY_PATTERN = f"{_TEMPORARY_PREFIX}*/work"
# Apostrophes count too, so that a name which starts with one reads back as it was.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
# `Path` reduces "://" to ":/". A single letter is a Windows drive.
_URL_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")


def require_local_paths(**paths: str | os.PathLike[str] | None) -> None:
    """Raise `UserError` if an argument is a URL, which would become a local directory's name."""
    for parameter, path in paths.items():
        if path and _URL_SCHEME.match(os.fspath(path)):
            url = re.sub(r":[/\\]+", "://", os.fspath(path), count=1)
            raise UserError(
                f"`{parameter}` must be a local path, not the URL {url}. Use a local directory or "
                "a mounted bucket, and copy the result with your storage's own tool."
            )


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "muda_tf"
    return Path(os.environ.get("MUDA_CACHE_DIR") or default)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path of the same name, which then replaces `path`.

    Raises:
        UserError: If the file cannot be written. Any previous version is intact.
    """
    if path.parent.match(_TEMPORARY_PATTERN):
        yield path  # An enclosing writer's temporary path. Its errors name the real file.
        return
    with translate_write_errors(path):
        if path.exists() and not path.is_file():
            raise UserError(f"Cannot write {path}: it is not a regular file.")
        real_path = path.resolve()  # Write through a link rather than over it.
        with create_temporary_directory(real_path.parent) as directory:
            temporary_path = directory / path.name
            yield temporary_path
            flush_to_disk(temporary_path)
            temporary_path.replace(real_path)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `UserError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden, empty directory in `parent`, and remove those of killed processes."""
    parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_directories(parent)
    lock_directory = Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX, dir=parent))
    try:
        with FileLock(lock_directory / "lock"):
            (lock_directory / "work").mkdir()  # Only now, so that it never looks stale.
            yield lock_directory / "work"
    finally:
        shutil.rmtree(lock_directory, ignore_errors=True)


def _remove_stale_directories(parent: Path) -> None:
    for directory in glob.glob(_TEMPORARY_PATTERN, root_dir=parent):
        lock_directory = (parent / directory).parent
        with contextlib.suppress(OSError):
            with FileLock(lock_directory / "lock", timeout=0):
                pass  # A running writer would hold the lock.
            shutil.rmtree(lock_directory)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, remedy: str = "") -> Any:
    with translate_read_errors(path, remedy):
        return json.loads(path.read_text(encoding="utf-8"))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        print_csv(file, header, rows)


def print_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerows(map(escape_cell, row) for row in itertools.chain([header], rows))


def escape_cell(value: Any) -> Any:
    """Keep a spreadsheet from running a name such as `=1+1` as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def unescape_cell(cell: str) -> str:
    """Invert `escape_cell`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def compute_file_checksum(path: Path | str) -> str:
    """Return the SHA-256 of a file in hexadecimal, or raise `OSError` if it cannot be read."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digest(*arrays: np.ndarray) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the arrays' bytes."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(array.tobytes())
    return hasher.hexdigest()[:16]
