"""Reader for directory trees, with one subdirectory per class or an annotation file inside."""

import contextlib
import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from muda_tf.data.readers.annotation_file import LABEL_COLUMNS
from muda_tf.data.readers.annotation_labels import extract_labels
from muda_tf.data.readers.annotation_paths import ANNOTATION_DIRECTORY
from muda_tf.data.readers.base import LabelledImages
from muda_tf.data.readers.class_names import SPLIT_NAME, UNLABELLED_NAME, is_known_class
from muda_tf.data.readers.delimited import DelimitedReader
from muda_tf.data.readers.filesystem import (
    DirectoryTree,
    count_common_prefix,
    describe_unsupported,
    scan_tree,
)
from muda_tf.data.readers.json_file import JSON_SUFFIXES, JsonReader
from muda_tf.errors import UserError

_log = logging.getLogger(__name__)

_DATE = re.compile(r"(19|20)\d\d([-_.]?\d\d){0,2}")
_SHARD = re.compile(r"(.*[ _-])?((image|img)s[ _-]?(part)?|shard|chunk)[ _-]?\d+", re.I)
# More directories than this, each with fewer subdirectories, are classes grouped by camera or site.
_MAX_SPLIT_COUNT = 5


class DirectoryReader:
    def accepts(self, location: Any) -> bool:
        return isinstance(location, str) and os.path.isdir(location)

    def read_paths(self, location: str, store: Any = None) -> list[str]:
        tree, warnings = _scan_images(location, store)
        for warning in warnings:
            _log.warning("%s", warning)
        return tree.images

    def read_labels(
        self, location: str, class_names: Collection[str], allow_unlabelled: bool
    ) -> LabelledImages:
        tree, warnings = _scan_images(location)
        files = dict(_read_annotation_files(location, tree, class_names, allow_unlabelled))
        try:
            result = _label_by_directory(location, tree, class_names)
        except UserError:
            if not files:
                raise
            result = LabelledImages([], [], [], [])
        directory_labels = dict(zip(result.paths, result.labels, strict=True)) if files else {}
        conflicts = [path for path in files if not _is_consistent(files[path], directory_labels)]
        if conflicts and len(files) == 1 and len(set(result.labels)) < 2:
            result = files[conflicts[0]]
            counts = f"{len(result.paths):,} of the {len(tree.images):,} images"
            warnings.append(f"Using {conflicts[0]}, which labels {counts} in {location}.")
        elif conflicts:
            raise UserError(
                f"The labels in {', '.join(conflicts[:3])} differ from the subdirectories of "
                f"{location}. Pass that file instead, or move it away to use the subdirectories."
            )
        return result._replace(warnings=warnings + result.warnings)


def _scan_images(root: str, store: Any = None) -> tuple[DirectoryTree, list[str]]:
    tree = scan_tree(root, store)
    unsupported = describe_unsupported(tree.other_files)
    if not tree.images:
        raise UserError(f"No images in {root}. {unsupported}".strip())
    warnings = [f"Skipped files in {root}. {unsupported}"] if unsupported else []
    if tree.masks:
        warnings.append(
            f"Skipped {len(tree.masks):,} files or directories of segmentation masks, such as "
            f"{tree.masks[0]}. If they are samples, pass a file that lists their paths."
        )
    return tree, warnings


def _read_annotation_files(
    root: str, tree: DirectoryTree, class_names: Collection[str], allow_unlabelled: bool
) -> Iterator[tuple[str, LabelledImages]]:
    """Yield the files that label images of `tree`, from above the images or from `labels/`."""
    common_prefix = tree.images[0][: count_common_prefix(tree.images)]
    # A sidecar such as `1.json` beside `1.jpg` describes only that image.
    image_stems = {path.rpartition(".")[0] for path in tree.images}
    for path in (p for p in tree.other_files if p.rpartition(".")[0] not in image_stems):
        directory, name = os.path.split(path)
        if not name.lower().endswith((".csv", ".tsv", *JSON_SUFFIXES)) or not (
            common_prefix.startswith(os.path.join(directory, ""))
            or ANNOTATION_DIRECTORY.fullmatch(os.path.relpath(directory, root))
        ):
            continue
        reader = JsonReader() if JsonReader().accepts(path) else DelimitedReader()
        with contextlib.suppress(UserError):  # Most such files are not annotations.
            table = reader.read_table(path) if os.path.isfile(path) else None
            if not table or table.is_generated:
                continue
            if not table.keys or not set(table.keys).isdisjoint(LABEL_COLUMNS):
                labelled = extract_labels(table, class_names, allow_unlabelled)
                if not set(labelled.paths).isdisjoint(tree.images):
                    yield path, labelled


def _is_consistent(labelled: LabelledImages, directory_labels: dict[str, str]) -> bool:
    """Return whether the file's labels map one-to-one to the class directories."""
    rows = zip(labelled.paths, labelled.labels, strict=True)
    pairs = {(directory_labels[path], label) for path, label in rows if path in directory_labels}
    return 0 < len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})


def _label_by_directory(
    root: str, tree: DirectoryTree, class_names: Collection[str]
) -> LabelledImages:
    prefix = os.path.join(root, "")
    components = {path: path.removeprefix(prefix).split(os.sep)[:-1] for path in tree.images}
    depth = _find_class_depth(list(components.values()), class_names)
    unlabelled = {
        name
        for name in {parts[depth] for parts in components.values() if parts[depth:]}
        if UNLABELLED_NAME.fullmatch(name) and not is_known_class(name, class_names)
    }
    warnings = []
    if unlabelled:
        components = {k: v for k, v in components.items() if unlabelled.isdisjoint(v[depth:][:1])}
        if not components:
            raise UserError(f"{root} has no class directories, only {sorted(unlabelled)}.")
        depth = _find_class_depth(list(components.values()), class_names)
        skipped_count = len(tree.images) - len(components)
        warnings.append(f"{root}: skipped {skipped_count:,} images in {sorted(unlabelled)}.")
    parent = os.path.join(root, *next(iter(components.values()))[:depth])
    _reject_partitions(parent, [p[depth:] for p in components.values() if p[depth:]], class_names)
    for path, parts in components.items():
        if len(parts) <= depth:
            raise UserError(f"{path} has no class. Use class directories or an annotation file.")
    names = {name: _decode_name(name) for name in {parts[depth] for parts in components.values()}}
    warnings += [
        f"Skipped the class directory {directory}, which has no images."
        for directory in sorted(tree.directories)
        if directory != parent == os.path.dirname(directory)
        and os.path.basename(directory) not in names.keys() | unlabelled
    ]
    labels = [names[parts[depth]] for parts in components.values()]
    return LabelledImages(list(components), labels, [""] * len(labels), warnings)


def _decode_name(name: str) -> str:
    if name.encode(errors="replace").decode() != name:
        raise UserError(f"The name of the class directory {name!a} is not UTF-8. Rename it.")
    return unicodedata.normalize("NFC", name)


def _find_class_depth(components: list[list[str]], class_names: Collection[str]) -> int:
    """Return the number of wrapper directories above the class directories."""
    depth, children = _find_first_branch(components)
    # A known class with subdirectories, or a single directory, is the only class.
    is_single_class = not children or (
        depth
        and is_known_class(components[0][depth - 1], class_names)
        and not any(is_known_class(name, class_names) for name in children)
    )
    return max(depth - 1, 0) if is_single_class else depth


def _find_first_branch(components: list[list[str]]) -> tuple[int, set[str]]:
    """Return the length of the common prefix, and the directory names that follow it."""
    depth = count_common_prefix(components)
    return depth, {parts[depth] for parts in components if len(parts) > depth}


def _reject_partitions(
    parent: str, components: list[list[str]], class_names: Collection[str]
) -> None:
    """Raise `UserError` if the subdirectories of `parent` are splits or shards."""
    groups = defaultdict(list)
    for name, *remainder in components:
        groups[name].append(remainder)
    names = sorted(groups)
    has_known_class = any(is_known_class(name, class_names) for name in names)
    children = [_find_first_branch(group)[1] for group in groups.values()]
    if _differ_by_split_name(names) or (_share_classes(children) and not has_known_class):
        example = max(names, key=lambda name: ("train" in name.lower(), len(groups[name])))
        raise UserError(
            f"{parent} holds the splits {names[:6]}, not classes. Pass one of them, such as "
            f"{os.path.join(parent, example)}. If they are classes, pass a 'path,label' file."
        )
    if len(names) > 1 and all(map(_SHARD.fullmatch, names)) and not has_known_class:
        raise UserError(f"{parent} holds the shards {names[:6]}. Pass a 'path,label' file.")


def _differ_by_split_name(names: Collection[str]) -> bool:
    remainders = {SPLIT_NAME.sub("", name) for name in names}
    return len(names) > 1 and len(remainders) == 1 and all(map(SPLIT_NAME.search, names))


def _share_classes(children: Sequence[set[str]]) -> bool:
    """Return whether most directories have the same subdirectories, which could be classes."""
    counts = Counter(name for names in children for name in names)
    repeated = {name for name, count in counts.items() if count > 1}
    similar_count = sum(len(names & repeated) > 1 for names in children)
    if 2 * similar_count < len(children) or 2 * len(repeated) < len(counts):
        return False
    if _differ_by_split_name(repeated) or all(map(_DATE.fullmatch, repeated)):
        return False
    return similar_count <= max(len(repeated), _MAX_SPLIT_COUNT)
