"""A command replaces only its own earlier, unedited output.

Each output has an empty marker in the cache, named by a hash of its command, path and content.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from muda_tf.errors import UserError, translate_read_errors
from muda_tf.storage.files import get_cache_directory, require_local_paths, write_atomically

_log = logging.getLogger(__name__)


def require_replaceable(path: Path, kind: str) -> None:
    """Raise `UserError` unless the command `kind` can write `path` without data loss."""
    require_local_paths(output=path)
    _require_writable(path)
    with translate_read_errors(path):
        has_content = path.exists() and path.stat().st_size > 0
        if has_content and not os.path.exists(_get_marker_path(path, kind, content=path)):
            raise UserError(
                f"{path} exists, and is not the unedited output of an earlier `muda {kind}`. "
                "Choose another name, or delete the file."
            )


@contextlib.contextmanager
def write_output(path: Path, kind: str) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the command `kind` may still replace it."""
    require_replaceable(path, kind)
    with write_atomically(path) as temporary_path:
        yield temporary_path
        # The marker comes first, so that neither a crash nor a second writer finds it missing.
        _write_marker(path, kind, content=temporary_path)
        require_replaceable(path, kind)


def _require_writable(path: Path) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        description = "a directory" if os.path.isdir(path) else "not a regular file"
        raise UserError(f"Cannot write {path}: it is {description}. Name a file.")
    directory = next(filter(os.path.exists, Path(os.path.realpath(path)).parents))
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise UserError(f"Cannot write {path}: {directory} is not a writable directory.")


def _get_marker_path(path: Path, kind: str, content: Path) -> Path:
    with content.open("rb") as file:
        hasher = hashlib.file_digest(file, "sha256")
    hasher.update(b"\0".join([b"", kind.encode(), os.fsencode(path.resolve())]))
    return get_cache_directory() / "outputs" / hasher.hexdigest()


def _write_marker(path: Path, kind: str, content: Path) -> None:
    marker = _get_marker_path(path, kind, content)
    try:
        get_cache_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
        marker.parent.mkdir(exist_ok=True)
        marker.touch()
    except OSError as error:
        _log.warning(
            "Cannot write to the cache %s (%s), so a later `muda %s` will not replace %s.",
            *(get_cache_directory(), error.strerror, kind, path),
        )
