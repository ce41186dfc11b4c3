"""Exclusive use of a run directory."""

import contextlib
from collections.abc import Iterator

import filelock

from muda_tf.errors import UserError
from muda_tf.storage.run_directory import RunDirectory


def validate_output_directory(run: RunDirectory) -> None:
    """Raise `UserError` unless the path is unused, an empty directory, or a run."""
    if run.path.exists() and not run.path.is_dir():
        raise UserError(f"{run.path} is a file. Choose another --output_dir.")
    contents = (path for path in run.path.glob("[!.]*") if not path.is_dir() or any(path.iterdir()))
    if not run.has_started and any(contents):
        raise UserError(f"{run.path} holds files and is not a run. Choose another --output_dir.")


@contextlib.contextmanager
def lock_run(run: RunDirectory) -> Iterator[None]:
    """Create the directory and lock it, or raise `UserError` if another process holds the lock."""
    validate_output_directory(run)
    run.path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run.path / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is using {run.path}.") from None
    try:
        yield
    finally:
        lock.release()
