"""The labels and the target of a previous run, identified by content and not by path."""

import contextlib
import dataclasses
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from muda_tf.data.framing import Framing
from muda_tf.data.loader import ImageLoader
from muda_tf.data.readers.locations import find_images
from muda_tf.errors import UserError
from muda_tf.storage import migrations, schemas
from muda_tf.storage.arguments import AdaptArguments
from muda_tf.storage.image_store import ImageCatalog, ImageRecord, ImageStore, read_checksum
from muda_tf.storage.run_directory import RunDirectory

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TargetLabel:
    """The user's label of a target image.

    Attributes:
        path: The path in the user's annotation file.
        content_path: A file that holds the labelled image: `path`, or a run's copy.
        purpose: The annotation file's `purpose` column, which `suggest` writes.
    """

    path: str
    content_path: str
    name: str
    purpose: str = ""


class PreviousRun:
    """The images of a run that a new one updates, or whose next labelling round it is.

    Args:
        path: The run directory.
        labelled_paths: The paths that `resolve_labels` will receive.
    """

    def __init__(self, path: str, labelled_paths: Collection[str] = ()) -> None:
        self._run = RunDirectory(Path(path))
        self._store = ImageStore(self._run)
        catalog = self._store.read_catalog()
        self._has_copies = catalog is not None
        self._catalog = catalog or _reconstruct_catalog(self._run, labelled_paths)

    def list_labels(self) -> list[TargetLabel]:
        """Return the run's labels, without those whose images no longer exist."""
        pairs = [(record, self._find_content(record)) for record in self._catalog.labels]
        self._warn_of_lost_images([record.path for record, path in pairs if not path])
        return [TargetLabel(r.path, path, str(r.label)) for r, path in pairs if path]

    def list_targets(self, target: Collection[str], labelled: Mapping[str, str]) -> list[str]:
        """Return the run's copies of its targets, or the remaining files if it has no copies.

        Args:
            target: The new target's paths. An image that is still among them is omitted.
            labelled: By checksum, labelled files, which replace downscaled copies.
        """
        if not self._has_copies:
            return self._list_remaining_targets()
        paths = (
            labelled.get(record.checksum) or self._find_content(record)
            for record in self._catalog.targets
            if record.checksum in self._catalog.copies or record.checksum in labelled
            if record.path not in target or not _is_unchanged(record)
        )
        return list(dict.fromkeys(filter(None, paths)))

    def resolve_labels(
        self, labels: Sequence[TargetLabel], annotation_file: str, is_previous_round: bool
    ) -> list[TargetLabel]:
        """Return `labels`, with each whose file has been replaced moved to the original image.

        A label is of the original if this run had the same label for that path, or suggested it.

        Raises:
            UserError: If a label is older than its replaced file, and may be of either image.
        """
        records: dict[tuple[str, str | None], list[ImageRecord]] = defaultdict(list)
        for record in [*self._catalog.labels, *self._catalog.targets]:
            records[record.path, record.label].append(record)

        def find_original(label: TargetLabel) -> ImageRecord | None:
            candidates = records[label.path, label.name] or records[label.path, None]
            if not candidates or any(map(_is_unchanged, candidates)):
                return None
            if candidates[-1].label or (label.purpose and is_previous_round):
                return candidates[-1]
            if not os.path.exists(label.path):
                return candidates[-1]
            # Unlike its mtime, a file's ctime is not carried over by copying.
            if os.path.getctime(label.path) <= os.path.getmtime(annotation_file):
                return None
            if label.purpose:
                return candidates[-1]
            raise UserError(
                f"{label.path} has changed since {self._run.path} read it, and is newer than "
                f"{annotation_file}. If the labels are of the current images, save that file again."
            )

        resolved, moved_paths, lost_paths = [], [], []
        for label in labels:
            if not (original := find_original(label)):
                resolved.append(label)
            elif content_path := self._find_content(original):
                resolved.append(dataclasses.replace(label, content_path=content_path))
                moved_paths.append(label.path)
            else:
                lost_paths.append(label.path)
        if moved_paths:
            _log.warning(
                "%d files in %s were replaced or deleted, such as %s. Their labels apply to the "
                "copies in %s. To label a replacement, give it a new file name.",
                *(len(moved_paths), annotation_file, moved_paths[0], self._run.path),
            )
        self._warn_of_lost_images(lost_paths)
        return resolved

    def _find_content(self, record: ImageRecord) -> str | None:
        copy = self._store.find_copy(self._catalog.copies.get(record.checksum))
        return copy or (record.path if _is_unchanged(record) else None)

    def _list_remaining_targets(self) -> list[str]:
        """Unlabelled images are valid training data even if they have been replaced."""
        arguments, paths = AdaptArguments.read(self._run), []
        for location in [*arguments.previous_targets, *arguments.target]:
            with contextlib.suppress(UserError):
                paths += find_images(location)
        return paths

    def _warn_of_lost_images(self, paths: Sequence[str]) -> None:
        if paths:
            _log.warning(
                "Ignoring %d labels, such as that of %s: the file is no longer the one that %s "
                "read, and the run has no copy of it.",
                *(len(paths), paths[0], self._run.path),
            )


def is_run_directory(location: str) -> bool:
    return RunDirectory(Path(location)).has_started


def _is_unchanged(record: ImageRecord) -> bool:
    return read_checksum(record.path) == record.checksum


def _reconstruct_catalog(run: RunDirectory, labelled_paths: Collection[str]) -> ImageCatalog:
    """For a run without copies. A file that may have changed gets a checksum that none matches."""
    history, manifest = migrations.read_image_history(run), run.manifest
    target_paths = [path for path in labelled_paths if path in history.pixel_hashes]
    min_decode_size = None
    if manifest["framing"] and manifest["data_policy"]["downscale_on_decode"]:
        min_decode_size = schemas.FRAMING.load(Framing, manifest["framing"]).min_decode_size
    loader = ImageLoader(write_cache=False)
    loader.validate([*history.labels, *target_paths], min_decode_size)

    def create_record(path: str, label: str | None = None) -> ImageRecord:
        content = loader.pixel_hashes.get(path), loader.get_content_ids(path)
        checksum = history.is_unchanged(path, *content) and read_checksum(path)
        return ImageRecord(path, checksum or "", label)

    labels = [create_record(path, label) for path, label in history.labels.items()]
    return ImageCatalog(labels, list(map(create_record, target_paths)))
