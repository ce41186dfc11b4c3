"""The files of a run, read in the current format whichever release wrote them."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from muda_tf.errors import UserError, translate_read_errors
from muda_tf.storage import migrations
from muda_tf.storage.files import (
    compute_digest,
    compute_file_checksum,
    create_temporary_directory,
    flush_to_disk,
    read_json,
    translate_write_errors,
    write_atomically,
)
from muda_tf.storage.schemas import DATA_DIGESTS, FORMAT_VERSION

REBUILD_REMEDY = "Repeat the run's command to write it (for a sweep, with --export)."


@dataclasses.dataclass
class RunDirectory:
    """The paths of a run's files, which docs/runs.md describes, and their readers."""

    path: Path

    def __post_init__(self) -> None:
        self.path = Path(self.path)
        self.config_file = self.path / "config.gin"
        self.manifest_file = self.path / "manifest.json"
        self.class_names_file = self.path / "class_names.json"
        self.skipped_file = self.path / "skipped.csv"
        self.labels_file = self.path / "target_labels_used.csv"
        self.metrics_file = self.path / "metrics.json"
        self.history_file = self.path / "history.json"
        self.report_samples_file = self.path / "evidence.npz"
        self.references_file = self.path / "references.npz"
        self.target_file = self.path / "target.npz"
        self.estimators_file = self.path / "estimators.npz"
        self.thresholds_file = self.path / "thresholds.json"
        self.teacher_file = self.path / "teacher.npz"
        self.label_issues_file = self.path / "label_issues.csv"
        self.model_file = self.path / "model.keras"
        self.head_file = self.path / "head.onnx"
        self.source_only_file = self.path / "source_only.keras"
        self.drop_in_file = self.path / "adapted.keras"
        self.report_file = self.path / "report.html"
        self.figures_directory = self.path / "figures"
        self.export_directory = self.path / "export"
        self.checkpoint_directory = self.path / "checkpoints"
        self.image_directory = self.path / "images"
        self.log_directory = self.path / "logs"

    @property
    def original_file(self) -> Path:
        """The run's copy of an imported model: Keras, ONNX, or a zipped SavedModel."""
        paths = [self.path / f"original{suffix}" for suffix in (".keras", ".onnx", ".zip")]
        return next(filter(Path.exists, paths), paths[0])

    @property
    def has_started(self) -> bool:
        return self.manifest_file.is_file()

    @property
    def manifest(self) -> dict[str, Any]:
        if not self.has_started:
            raise UserError(f"{self.path} is not a run directory: it has no manifest.json.")
        manifest = read_json(self.manifest_file)
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{self.manifest_file} has format {version}; this release reads formats up to "
                f"{FORMAT_VERSION}. Upgrade muda_tf."
            )
        with translate_read_errors(self.manifest_file):
            return migrations.migrate_manifest(manifest)

    @property
    def metrics(self) -> dict[str, Any]:
        with translate_read_errors(self.require_file(self.metrics_file)):
            return migrations.migrate_metrics(read_json(self.metrics_file, REBUILD_REMEDY))

    @property
    def class_names(self) -> list[str]:
        names = read_json(self.require_file(self.class_names_file), REBUILD_REMEDY)
        expected = DATA_DIGESTS.rename(self.manifest.get("data", {})).get("class_names")
        with translate_read_errors(self.class_names_file, REBUILD_REMEDY):
            if expected and compute_digest(np.array(names)) != expected:
                raise ValueError("it does not list the classes that the model was trained on")
        return names

    @property
    def has_config(self) -> bool:
        return self.config_file.is_file() and bool(self.config_file.read_bytes().strip(b"\0 \r\n"))

    @property
    def identity(self) -> str:
        """A digest that this run keeps when it is extended, and that no other run has."""
        return self.manifest["identity"]

    @property
    def result_files(self) -> list[Path]:
        """The archives that a finished run holds."""
        files = [self.model_file, self.source_only_file, self.report_samples_file]
        files += [self.references_file, self.target_file]
        return migrations.filter_result_files(files, self.metrics)

    def read_references(self) -> dict[str, np.ndarray]:
        """Return the OOD state, and `trained_on`, the content ids of the training images."""
        return migrations.read_references(self)

    def read_arrays(self, path: Path) -> dict[str, np.ndarray]:
        """Return the arrays of an .npz file, or raise `UserError` if it is missing or corrupt."""
        self.verify_file(path)
        with translate_read_errors(path, REBUILD_REMEDY), np.load(path) as arrays:
            return dict(arrays)

    def require_file(self, path: Path) -> Path:
        """Return `path`, or raise `UserError` if the run has not written that file."""
        if self.manifest and not path.is_file():
            raise UserError(f"{self.path} has no {path.name} yet. {REBUILD_REMEDY}")
        return path

    def verify_file(self, path: Path) -> Path:
        """Return `path`, or raise `UserError` if the file is missing or corrupt.

        An archive that has no checksum in metrics.json is tested against its own CRCs.
        """
        self.require_file(path)
        checksums = self.metrics.get("checksums", {}) if self.metrics_file.exists() else {}
        with translate_read_errors(path, REBUILD_REMEDY):
            if path.name in checksums:
                is_corrupt = compute_file_checksum(path) != checksums[path.name]
            else:
                is_corrupt = path.suffix in (".keras", ".npz") and not is_valid_archive(path)
            if is_corrupt:
                raise ValueError("it does not match its checksum")
        return path

    @contextlib.contextmanager
    def replace_results(self) -> Iterator[RunDirectory]:
        """Yield an empty directory. Its files, which include metrics.json, then replace the run's.

        Raises:
            UserError: If a file cannot be written. The previous results are then intact.
        """
        with translate_write_errors(self.path), create_temporary_directory(self.path) as directory:
            yield RunDirectory(directory)
            files = sorted(directory.iterdir(), key=lambda f: f.name == self.metrics_file.name)
            for file in files:
                flush_to_disk(file)
            # Renaming needs no disk space. metrics.json never describes another result's files.
            self.metrics_file.unlink(missing_ok=True)
            for file in files:
                file.replace(self.path / file.name)


def is_valid_archive(path: Path) -> bool:
    """Return whether a ZIP file exists and matches its CRCs, which Keras does not check."""
    with contextlib.suppress(UserError), translate_read_errors(path), zipfile.ZipFile(path) as file:
        return file.testzip() is None
    return False


def save_arrays(arrays: dict[str, Any], path: Path) -> None:
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)
