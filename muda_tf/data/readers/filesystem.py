"""Directory traversal, and the classification of files by name."""

import contextlib
import dataclasses
import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from muda_tf.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".avif"),
)
_UNSUPPORTED_FORMATS = {
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "DICOM"),
    **dict.fromkeys((".jp2", ".j2k", ".j2c", ".jpf", ".jpx"), "JPEG 2000"),
    **dict.fromkeys((".arw", ".cr2", ".cr3", ".crw", ".dng", ".nef", ".nrw"), "camera RAW"),
    **dict.fromkeys((".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"), "camera RAW"),
    **{".jxl": "JPEG XL", ".exr": "OpenEXR", ".psd": "Photoshop", ".tga": "TGA", ".nii": "NIfTI"},
}
_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
_RUN_FILES = {"manifest.json", "config.gin"}
_IMAGE_DIRECTORY = re.compile(r"(image|img)s?", re.I)
_MASK_DIRECTORY = re.compile(r"(.*[ _-])?masks?|segmentations?|ground[ _-]?truth", re.I)
_MASK_FILE = re.compile(r"(.+)[ _.-](?:mask|seg|segmentation|gt)(?:[ _-]?\d+)?\.\w+", re.I)


@dataclasses.dataclass
class DirectoryTree:
    """Paths below a root directory. `masks` holds both files and directories."""

    directories: list[str] = dataclasses.field(default_factory=list)
    images: list[str] = dataclasses.field(default_factory=list)
    masks: list[str] = dataclasses.field(default_factory=list)
    other_files: list[str] = dataclasses.field(default_factory=list)


def has_image_suffix(name: str) -> bool:
    """Return whether `name` has an image extension, ignoring case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def describe_unsupported(paths: Iterable[str]) -> str:
    """Return the counts of unsupported image formats in `paths` with the remedy, or ""."""
    counts = Counter(map(_identify_unsupported_format, paths))
    summary = ", ".join(f"{count:,} {name}" for name, count in counts.most_common() if name)
    return summary and f"Unsupported files: {summary}. Convert them to PNG or JPEG."


def _identify_unsupported_format(path: str) -> str | None:
    suffix = os.path.splitext(path)[1].lower()
    # Scanners name a DICOM file by a counter or a UID, as in IM0001 or 1.2.840.113619.
    if not suffix.strip(".0123456789") and os.path.isabs(path) and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return "DICOM" if file.read(132)[128:] == b"DICM" else None
    return _UNSUPPORTED_FORMATS.get(suffix)


def count_common_prefix(sequences: Sequence[str] | Sequence[list[str]]) -> int:
    """Return the number of leading elements that all `sequences` share."""
    first, last = min(sequences), max(sequences)
    return next((i for i in range(len(first)) if first[i] != last[i]), len(first))


def scan_tree(root: str, images: Any = None) -> DirectoryTree:
    """Visit each directory once. Symlinks come last, so a directory keeps its real name.

    `images` is an empty `PathStore` to use in place of a list.
    """
    # A symlink to an ancestor of `root` would loop and include the siblings of `root`.
    visited = {str(parent) for parent in Path(root).resolve().parents}
    tree, pending = DirectoryTree(images=[] if images is None else images), deque([root])
    while pending:
        directory = pending.popleft()
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_path)
        entries, masks = scan_directory(directory)
        if directory != root and {entry.name for entry in entries} >= _RUN_FILES:
            continue
        tree.directories.append(directory)
        tree.masks += masks
        for entry in entries:
            if entry.is_symlink() and os.path.isdir(entry):
                pending.append(entry.path)
            elif entry.is_dir(follow_symlinks=False):
                pending.appendleft(entry.path)
            else:
                files = tree.images if has_image_suffix(entry.name) else tree.other_files
                files.append(entry.path)
    tree.images.sort()
    return tree


def scan_directory(directory: str) -> tuple[list[os.DirEntry[str]], list[str]]:
    """Return the sorted visible entries and, separately, the paths of segmentation masks.

    A mask needs its image beside it, so a class or a photo that is only named `mask` is kept.
    """
    try:
        with os.scandir(directory) as iterator:
            entries = {e.name: e for e in iterator if e.name[0] != "."}
    except OSError as error:
        raise UserError(f"Cannot read {directory}: {error.strerror}") from None
    stems = {name.rpartition(".")[0] for name in entries if has_image_suffix(name)}
    matches = filter(None, map(_MASK_FILE.fullmatch, entries))
    masks = {match[0] for match in matches if match[1] in stems and has_image_suffix(match[0])}
    if any(map(_IMAGE_DIRECTORY.fullmatch, entries)):
        masks.update(filter(_MASK_DIRECTORY.fullmatch, entries))
    names = sorted(entries.keys() - masks - _SYSTEM_DIRECTORIES)
    return [entries[name] for name in names], [entries[name].path for name in sorted(masks)]
