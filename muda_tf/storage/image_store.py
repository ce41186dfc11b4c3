"""A run's copies of its target images, which outlive the user's files."""

import contextlib
import dataclasses
import hashlib
from pathlib import Path

from muda_tf.errors import translate_read_errors
from muda_tf.storage import schemas
from muda_tf.storage.files import (
    compute_file_checksum,
    read_json,
    translate_write_errors,
    write_json,
)
from muda_tf.storage.run_directory import REBUILD_REMEDY, RunDirectory


@dataclasses.dataclass(frozen=True)
class ImageRecord:
    """The user's path, the SHA-256 that its file had, and the user's label if there is one."""

    path: str
    checksum: str
    label: str | None = None


@dataclasses.dataclass(frozen=True)
class ImageCatalog:
    """What a run read.

    Attributes:
        copies: By the checksum of an original, the file name of its copy, which may be downscaled.
    """

    labels: list[ImageRecord] = dataclasses.field(default_factory=list)
    targets: list[ImageRecord] = dataclasses.field(default_factory=list)
    copies: dict[str, str] = dataclasses.field(default_factory=dict)


class ImageStore:
    """The directory RUN/images. Each copy is named by its own SHA-256, which verifies it."""

    def __init__(self, run: RunDirectory) -> None:
        self._directory = run.image_directory.absolute()
        self._catalog_file = self._directory / "catalog.json"

    def read_catalog(self) -> ImageCatalog | None:
        """Return the catalog or None if there is none, or raise `UserError` if it is corrupt."""
        if not self._catalog_file.exists():
            return None
        stored = read_json(self._catalog_file, REBUILD_REMEDY)
        with translate_read_errors(self._catalog_file, REBUILD_REMEDY):
            labels, targets = (
                [schemas.IMAGE_RECORD.load(ImageRecord, record) for record in stored[key]]
                for key in ("labels", "targets")
            )
            return ImageCatalog(labels, targets, stored["copies"])

    def write_catalog(self, catalog: ImageCatalog) -> None:
        """Replace the catalog, and delete the copies that it does not list."""
        stored = {
            "labels": list(map(schemas.IMAGE_RECORD.dump, catalog.labels)),
            "targets": list(map(schemas.IMAGE_RECORD.dump, catalog.targets)),
            "copies": catalog.copies,
        }
        write_json(self._catalog_file, stored)
        listed_names = set(catalog.copies.values())
        for path in self._directory.glob("[0-9a-f]" * 64 + "*"):
            if path.name not in listed_names:
                path.unlink()

    def add_copy(self, content: bytes, suffix: str) -> str:
        """Write an encoded image and return its file name, or raise `UserError`."""
        path = self._directory / f"{hashlib.sha256(content).hexdigest()}{suffix}"
        with translate_write_errors(path):
            self._directory.mkdir(exist_ok=True)
            path.write_bytes(content)
        return path.name

    def find_copy(self, name: str | None) -> str | None:
        """Return the path of a copy, or None if it is missing or corrupt."""
        path = name and self._directory / Path(name).name
        return str(path) if path and read_checksum(path) == path.stem else None


def read_checksum(path: Path | str) -> str | None:
    """Return a file's SHA-256, or None if it is not a readable regular file."""
    with contextlib.suppress(OSError):
        return compute_file_checksum(path) if Path(path).is_file() else None
    return None
