"""Opening a finished run or an exported version, without importing TensorFlow for the former."""

import os
from pathlib import Path
from typing import Any

from muda_tf.run import Run
from muda_tf.serving.versions import (
    VersionInfo,
    describe_versions,
    find_latest_version,
)
from muda_tf.storage.files import require_local_paths
from muda_tf.storage.run_directory import RunDirectory

type PathLike = str | os.PathLike[str]


def load(path: PathLike) -> Any:
    """Open a run directory as a `Run`, or a version or its base path as a `ServedModel`.

    Raises:
        UserError: If `path` is neither, or the run has not finished.
    """
    directory = RunDirectory(Path(path).expanduser())
    candidates = (
        () if directory.has_started else (directory.path, find_latest_version(directory.path))
    )
    for version in candidates:
        if version and (version / "saved_model.pb").exists():
            from muda_tf.serving.served_model import ServedModel

            return ServedModel(version)
    return open_run(path)


def versions(base_path: PathLike) -> list[VersionInfo]:
    """List the versions under a model base path, oldest first, with their runs and verdicts.

    Raises:
        UserError: If there is none.
    """
    require_local_paths(base_path=base_path)
    return describe_versions(Path(base_path).expanduser())


def open_run(path: PathLike) -> Run:
    """Open a run directory, or raise `UserError` if it is none or has not finished."""
    directory = RunDirectory(Path(path).expanduser())
    directory.require_file(directory.metrics_file)
    return Run(directory)
