"""The dataset index: a task's image files and labels, before any image is opened."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from muda_tf.data.labels import encode_labels, extend_class_names
from muda_tf.data.previous_run import PreviousRun, TargetLabel, is_run_directory
from muda_tf.data.readers.class_names import match_class
from muda_tf.data.readers.locations import find_annotations, find_images, find_labelled, find_pooled
from muda_tf.data.task import UNKNOWN, LabelledDomain, to_path_array
from muda_tf.errors import UserError
from muda_tf.storage.image_store import read_checksum


@dataclasses.dataclass(frozen=True)
class DatasetIndex:
    """The paths of each split of a `Task`.

    Attributes:
        target_train, target_validation: The user's target labels, `UNKNOWN` among them.
        validate_images: Whether to decode each file before training. Otherwise its size
            identifies it.
        labels: The rows of `target_train` and `target_validation`, as the user gave them.
    """

    class_names: list[str]
    source: LabelledDomain
    target: np.ndarray
    target_test: LabelledDomain | None = None
    target_train: LabelledDomain | None = None
    target_validation: LabelledDomain | None = None
    previous_targets: Sequence[str] = ()
    validate_images: bool = True
    labels: Sequence[TargetLabel] = ()

    def __post_init__(self) -> None:
        if len(self.class_names) < 2:
            raise UserError(
                f"The source has only the class {self.class_names[0]!r}; it needs at least two."
            )

    @property
    def paths(self) -> list[str]:
        """Every distinct path."""
        labelled = filter(None, [self.target_test, self.target_train, self.target_validation])
        labelled_paths = (path for domain in labelled for path in domain.inputs)
        paths = [*self.source.inputs, *self.target, *self.previous_targets, *labelled_paths]
        return list(dict.fromkeys(paths))


def build_index(
    data_dir: Path,
    seed: int,
    sources: Sequence[str],
    target: str | Sequence[str],
    target_labels: str | None = None,
    labels: Sequence[str] = (),
    previous_labels: Sequence[str] = (),
    class_names: Sequence[str] | None = None,
    previous_targets: Sequence[str] = (),
    labels_add_classes: bool = False,
    previous_round: str | None = None,
) -> DatasetIndex:
    """Index a user's images. This is the task factory that configs call `folders`.

    Args:
        data_dir: Unused. Every task factory receives it.
        seed: Unused. Every task factory receives it.
        sources: Labelled directories or annotation files, which are pooled.
        target: Directories or lists of unlabelled images, which are pooled.
        target_labels: Labels for scoring only.
        labels: Target labels for training or, where their purpose is "measure", for validation.
        previous_labels: Previous runs or their labels. They cannot validate, so all train.
        class_names: The classes in output order. By default, the source's.
        previous_targets: Previous runs or their targets, for training and never for evaluation.
        labels_add_classes: Whether a new name in `labels` adds a class.
        previous_round: A run that suggested or used `labels`, and has copies of their images.

    Raises:
        UserError: If a location cannot be read, or a source class is not in `class_names`.
    """
    pairs = find_pooled(_to_sequence(sources), class_names or ())
    source, names = encode_labels(pairs, class_names)
    if (source.labels == UNKNOWN).any():
        path = source.inputs[source.labels == UNKNOWN][0]
        raise UserError(f"The model has no class for {path}. Its classes begin {names[:5]}.")
    rows = _read_target_labels(_to_sequence(labels), previous_labels, previous_round, names)
    if labels_add_classes:
        names = extend_class_names((row.name for row in rows), names)
    paths = [path for location in _to_sequence(target) for path in find_images(location)]
    test = encode_labels(find_labelled(target_labels, names), names)[0] if target_labels else None
    train, validation = _split_target_labels(rows, names)
    previous = [p for x in previous_targets for p in _find_previous_targets(x, paths, rows)]
    return DatasetIndex(
        names, source, to_path_array(paths), test, train, validation, previous, labels=rows
    )


def drop_if_empty(domain: LabelledDomain) -> LabelledDomain | None:
    return domain if len(domain.inputs) else None


def _to_sequence(locations: str | Sequence[str]) -> Sequence[str]:
    return [locations] if isinstance(locations, str) else locations


def _read_target_labels(
    current: Sequence[str],
    previous: Sequence[str],
    previous_round: str | None,
    class_names: list[str],
) -> list[TargetLabel]:
    """Return one label for each file. Where locations disagree, the later one takes precedence."""
    run_paths = list(filter(is_run_directory, previous))
    by_location = {
        location: _read_annotations(location, class_names, location in current)
        for location in [*previous, *current]
        if location not in run_paths
    }
    paths = {label.path for labels in by_location.values() for label in labels}
    runs = [PreviousRun(path, paths) for path in run_paths]
    has_round = bool(paths and previous_round and is_run_directory(previous_round))
    # The previous round has the labels of the run that it updated, too.
    for run in [PreviousRun(str(previous_round), paths)] if has_round else runs[-1:]:
        # In a class directory, the label is of whatever file is there now.
        for location in filter(os.path.isfile, by_location):
            by_location[location] = run.resolve_labels(by_location[location], location, has_round)
    given = {label.content_path: label for labels in by_location.values() for label in labels}
    checksums = set(map(read_checksum, given))
    inherited = {
        label.content_path: label
        for run in runs
        for label in run.list_labels()
        if read_checksum(label.content_path) not in checksums
    }
    return [*inherited.values(), *given.values()]


def _read_annotations(location: str, class_names: list[str], is_current: bool) -> list[TargetLabel]:
    annotations = find_annotations(location, class_names)
    if not annotations:
        raise UserError(
            f"No row of {location} has a label. The labelling page saves to the browser's "
            f"download directory, as {Path(location).stem}-N-of-M-*.csv. Move that file over "
            "this one, or fill in this one's 'label' column."
        )
    return [
        TargetLabel(a.path, a.path, a.name, a.purpose if is_current else "") for a in annotations
    ]


def _split_target_labels(
    labels: Sequence[TargetLabel], class_names: list[str]
) -> tuple[LabelledDomain | None, LabelledDomain | None]:
    """Return the training and the validation labels."""
    spellings = {name: match_class(name, class_names) for name in {label.name for label in labels}}
    pairs = [(label.content_path, spellings[label.name]) for label in labels]
    labelled, _ = encode_labels(pairs, class_names)
    is_validation = np.array([label.purpose == "measure" for label in labels], bool)
    train, validation = labelled.select(~is_validation), labelled.select(is_validation)
    return drop_if_empty(train), drop_if_empty(validation)


def _find_previous_targets(
    location: str, target: Sequence[str], labels: Sequence[TargetLabel]
) -> list[str]:
    if not is_run_directory(location):
        return find_images(location)
    labelled = {read_checksum(label.content_path) or "": label.content_path for label in labels}
    return PreviousRun(location).list_targets(set(target), labelled)
