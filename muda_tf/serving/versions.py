"""The numbered versions under a model base path: their metadata, checksums and rollback."""

import contextlib
import dataclasses
import datetime
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

import filelock

from muda_tf.errors import UserError, translate_read_errors
from muda_tf.storage.files import (
    compute_file_checksum,
    create_temporary_directory,
    read_json,
    require_local_paths,
    write_json,
)
from muda_tf.storage.migrations import exports as export_migrations
from muda_tf.storage.run_directory import RunDirectory

METADATA_DIRECTORY = "assets.extra"
_CHECKSUMS_FILE = f"{METADATA_DIRECTORY}/checksums.json"
_CLASS_NAMES_FILE = f"{METADATA_DIRECTORY}/class_names.json"
_VERDICT_KEYS = "status", "accuracy", "low", "high"


@dataclasses.dataclass(frozen=True)
class VersionInfo:
    """One exported version. A field is None where the version does not record it.

    Attributes:
        is_served: Whether it has the highest number, which TF Serving selects.
        run: The run directory, if it is found, or else its recorded name.
        date: When the version was written, in ISO 8601.
        verdict: The run's `status`, `accuracy`, `low` and `high` at the export.
        rollback_of: The number of the version of which it is a copy.
        rollback_command: What serves it again. None if it is served or is damaged.
    """

    number: int
    path: Path
    is_served: bool
    is_damaged: bool
    run: str | None
    date: str | None
    verdict: dict[str, Any] | None
    rollback_of: int | None
    rollback_command: str | None


def list_versions(base_path: Path) -> list[Path]:
    numbered = [path for path in base_path.glob("*") if path.name.isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name))


def find_latest_version(base_path: Path) -> Path | None:
    """Return the version that TF Serving serves, if there is any."""
    return next(reversed(list_versions(base_path)), None)


def find_version_by_digest(base_path: Path, model_digest: str) -> Path | None:
    """Return the latest version of a model, if there is any."""
    for version in reversed(list_versions(base_path)):
        if read_optional_metadata(version, "model_digest") == model_digest:
            return version
    return None


def read_metadata(version: Path | None, name: str) -> Any:
    """Return a version's metadata, or None if it has none. Raise `UserError` if unreadable."""
    path = version and version / METADATA_DIRECTORY / f"{name}.json"
    return read_json(path) if path and path.exists() else None


def read_optional_metadata(version: Path, name: str) -> Any:
    """Return a version's metadata, or None if it is absent or unreadable."""
    with contextlib.suppress(UserError):
        return read_metadata(version, name)
    return None


def read_assigned_class_names(base_path: Path) -> list[str]:
    """Return the classes that have ids, in order. After a rollback, the latest may lack some."""
    names: list[str] = []
    for version in reversed(list_versions(base_path)):
        if _has_expected_checksums(version, only=_CLASS_NAMES_FILE):
            names += read_optional_metadata(version, "class_names") or []
    return list(dict.fromkeys(names))


def describe_origin(run: RunDirectory | None, base_path: Path) -> dict[str, Any]:
    """Return the metadata that names a new version's run, by a path relative to `base_path`."""
    provenance: dict[str, Any] = {"date": _get_timestamp()}
    if run:
        provenance["run"] = run.path.name
        with contextlib.suppress(ValueError):  # They are on different Windows drives.
            relative_path = os.path.relpath(run.path.resolve(), base_path.resolve())
            provenance["run_path"] = Path(relative_path).as_posix()
        provenance["verdict"] = {key: run.metrics["verdict"][key] for key in _VERDICT_KEYS}
    return {"origin": run and run.identity, "provenance": provenance}


def find_origin_run(version: Path) -> RunDirectory | None:
    """Return the run that exported a version, if it is where it was and has the same identity."""
    provenance = read_optional_metadata(version, "provenance") or {}
    base_path = version.resolve().parent
    for path in base_path / provenance.get("run_path", ".."), base_path.parent:
        run = RunDirectory(path.resolve())
        with contextlib.suppress(UserError, OSError):
            if run.identity == read_metadata(version, "origin") and run.metrics:
                return run
    return None


def find_training_hashes(version: Path) -> frozenset[str] | None:
    """Return the content ids of a version's training images, or None if its run is not found."""
    if run := find_origin_run(version):
        with contextlib.suppress(UserError):
            if hashes := run.read_references()["trained_on"].tolist():
                return frozenset(hashes)
    stored = export_migrations.read_training_hashes(version, METADATA_DIRECTORY)
    return frozenset(stored or ()) if run or stored is not None else None


def write_metadata(version: Path, **metadata: Any) -> None:
    """Write each value as NAME.json, and then the checksum of every file of the version."""
    for name, value in metadata.items():
        write_json(version / METADATA_DIRECTORY / f"{name}.json", value)
    files = (path for path in sorted(version.rglob("*")) if path.is_file())
    checksums = {p.relative_to(version).as_posix(): compute_file_checksum(p) for p in files}
    checksums.pop(_CHECKSUMS_FILE, None)
    write_json(version / _CHECKSUMS_FILE, checksums)


def is_intact(version: Path) -> bool:
    """Return whether a version's files are those that were written."""
    if (version / _CHECKSUMS_FILE).exists():
        return _has_expected_checksums(version)
    is_current_format = (version / METADATA_DIRECTORY / "provenance.json").exists()
    return not is_current_format and export_migrations.is_intact(version, METADATA_DIRECTORY)


def require_intact(version: Path) -> None:
    """Raise `UserError`, with the remedy, unless `is_intact`."""
    if not is_intact(version):
        raise UserError(
            f"{version} is damaged: its files differ from those that were exported. Repeat its "
            "run's command to rebuild it, or write a new version with `muda export`."
        )


def describe_versions(base_path: Path) -> list[VersionInfo]:
    """Return every version, oldest first, or raise `UserError` if there is none."""
    paths = list_versions(base_path)
    if not paths:
        raise UserError(f"{base_path} has no numbered version. Name a base path, as RUN/export.")
    return [_describe_version(path, is_served=path == paths[-1]) for path in paths]


def roll_back(base_path: str | os.PathLike[str], number: int) -> Path:
    """Serve an earlier version again, by copying it to the next number, and return the copy.

    Raises:
        UserError: If that version is absent, damaged or already served, or cannot be copied.
    """
    require_local_paths(base_path=base_path)
    base_path = Path(base_path).expanduser()
    numbers = [int(path.name) for path in list_versions(base_path)]
    if number not in numbers[:-1]:
        raise UserError(
            f"Cannot roll back to version {number}: the versions before the served one in "
            f"{base_path} are {numbers[:-1]}."
        )
    version = list_versions(base_path)[numbers.index(number)]
    require_intact(version)
    provenance = read_metadata(version, "provenance") or {}
    provenance |= {"date": _get_timestamp(), "rollback_of": number}
    excluded = shutil.ignore_patterns(*export_migrations.OBSOLETE_FILES)
    try:
        with (
            create_temporary_directory(base_path) as temporary_directory,
            filelock.FileLock(base_path / ".lock"),
        ):
            copy = shutil.copytree(version, temporary_directory / "model", ignore=excluded)
            write_metadata(copy, provenance=provenance)
            return copy.rename(base_path / str(int(list_versions(base_path)[-1].name) + 1))
    except OSError as error:
        raise UserError(f"Cannot copy {version}: {error.strerror or error}.") from error


def _describe_version(version: Path, is_served: bool) -> VersionInfo:
    provenance = read_optional_metadata(version, "provenance") or {}
    run, is_damaged = find_origin_run(version), not is_intact(version)
    command = ["muda", "versions", str(version.parent), "--rollback", version.name]
    return VersionInfo(
        number=int(version.name),
        path=version,
        is_served=is_served,
        is_damaged=is_damaged,
        run=str(run.path) if run else provenance.get("run"),
        date=provenance.get("date"),
        verdict=provenance.get("verdict"),
        rollback_of=provenance.get("rollback_of"),
        rollback_command=None if is_served or is_damaged else shlex.join(command),
    )


def _has_expected_checksums(version: Path, only: str | None = None) -> bool:
    with contextlib.suppress(UserError), translate_read_errors(version):
        checksums = read_metadata(version, "checksums") or {}
        return all(
            compute_file_checksum(version / name) == checksum
            for name, checksum in checksums.items()
            if only in (None, name)
        )
    return False


def _get_timestamp() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
