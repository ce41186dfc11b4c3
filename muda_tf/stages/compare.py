"""Runs a new and a served model on the same images, for the export stage's decision.

Training is over and its model is selected, so the scoring labels may count here.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from muda_tf.data.decoding import ImageDecodeError, decode_image
from muda_tf.data.labels import NONE_OF_THESE, encode_labels
from muda_tf.data.readers.locations import find_annotations
from muda_tf.data.sampling import sample_indices
from muda_tf.data.task import UNKNOWN, Task, are_paths
from muda_tf.errors import UserError
from muda_tf.evaluation.target_sample import load_target_sample
from muda_tf.inference.predictor import Predictor
from muda_tf.run import Run
from muda_tf.serving import versions
from muda_tf.serving.comparison import (
    MIN_IMAGE_COUNT,
    Comparison,
    PairedPredictions,
    compare_models,
)
from muda_tf.serving.served_model import ServedModel
from muda_tf.storage.files import write_csv

_log = logging.getLogger(__name__)
_MAX_IMAGES_PER_TARGET, _MAX_LABELS_PER_SPLIT = 500, 1000
_LABELS_FILE_NAME = "disagreements.csv"


@dataclasses.dataclass
class _Sample:
    """One image, or vector, of the comparison.

    Attributes:
        input: A path or an array.
        pixel_hash: The content that the path must still have, if that is not certain.
    """

    input: Any
    target_name: str = "new"
    label: str = ""
    pixel_hash: str = ""
    new_prediction: str = ""

    @property
    def path(self) -> str:
        return self.input if isinstance(self.input, str) else ""


def compare_with_served(run: Run, version: Path, task: Task) -> Comparison:
    """Compare the run's model with a version, on samples of the new and the previous targets.

    Raises:
        UserError: If the version is damaged or takes other inputs, or a label cannot be read.
    """
    _log.info("Comparing the new model with %s.", version)
    served, verdict = ServedModel(version), run.metrics["verdict"]
    # Only a good verdict has support that is independent of the model's confidence.
    is_good = verdict["status"] == "good"
    teacher = _get_teacher_predictions(run) if is_good else {}
    samples = [
        *_sample_targets(task, version, teacher),
        *_sample_labels(task),
        *_read_requested_labels(run, [*run.class_names, *served.class_names], task),
    ]
    samples, has_served_target = _predict_distinct_samples(run, samples)
    served_predictions = predict_labels(served, [sample.input for sample in samples])
    table = [
        (s.target_name, s.path, prediction, s.new_prediction, s.label, teacher.get(s.path, ""))
        for s, prediction in zip(samples, served_predictions, strict=True)
        if prediction
    ]
    target_names, *columns = np.array(table, str).reshape(-1, 6).T
    has_previous = task.previous_targets is not None or "previous" in target_names
    pairs = {
        name: PairedPredictions(*(column[target_names == name] for column in columns))
        for name in (["new", "previous"] if has_previous else ["new"])
    }
    shared_classes = [name for name in served.class_names if name in run.class_names]
    is_extension = versions.read_optional_metadata(version, "origin") == run.directory.identity
    required_classes = [] if has_previous or has_served_target or is_extension else shared_classes
    return compare_models(pairs, required_classes, verdict["low"] if is_good else 0.0)


def predict_labels(served: Predictor, inputs: list[Any]) -> list[str]:
    """Return a label, or "", for each input. A file that it cannot decode is sent as pixels."""
    labels = served.predict(inputs).labels if inputs else []
    for index, path in enumerate(inputs):
        if not labels[index] and isinstance(path, str):
            try:
                labels[index] = served.predict(decode_image(path)).labels[0]
            except ImageDecodeError:
                continue
    return labels


def request_labels(run: Run, paths: list[str]) -> Path:
    """Write `paths` for the user to label, after the labels already there, and return the file."""
    file = run.path / _LABELS_FILE_NAME
    labelled = find_annotations(file, run.class_names) if file.exists() else []
    rows = [*([row.path, row.name] for row in labelled), *([path, ""] for path in paths)]
    write_csv(file, ["path", "label"], rows)
    return file


def _get_teacher_predictions(run: Run) -> dict[str, str]:
    """Return the teacher's class for each path of its sample, if the run has a teacher."""
    if not (teacher := run.teacher_predictions):
        return {}
    paths, probabilities = teacher
    names = np.array(run.class_names)[probabilities.argmax(axis=1)]
    return dict(zip(paths, names.tolist(), strict=True))


def _sample_inputs(inputs: Any, max_count: int) -> list[Any]:
    return [inputs[index] for index in sample_indices(len(inputs), max_count)]


def _sample_targets(task: Task, version: Path, teacher_paths: Collection[str]) -> Iterator[_Sample]:
    """Without `--update`, the previous target is that of the served version's run, if found."""
    order = np.random.default_rng(0).permutation(len(task.target))
    if teacher_paths:  # Its sample is random too, so it can come first.
        order = order[np.argsort([p not in teacher_paths for p in task.target[order]], stable=True)]
    yield from map(_Sample, task.target[order[:_MAX_IMAGES_PER_TARGET]])
    if task.previous_targets is not None:
        for path in _sample_inputs(task.previous_targets, _MAX_IMAGES_PER_TARGET):
            yield _Sample(path, "previous")
    elif are_paths(task.target) and (origin := versions.find_origin_run(version)):
        stored, new_paths = None, set(task.target)
        with contextlib.suppress(UserError):  # Without it, every class must be in the new target.
            stored = load_target_sample(origin)
        pairs = list(zip(stored.paths, stored.pixel_hashes, strict=True)) if stored else []
        for path, pixel_hash in _sample_inputs(pairs, _MAX_IMAGES_PER_TARGET):
            if Path(path).is_file():
                target_name = "new" if path in new_paths else "previous"
                yield _Sample(str(path), target_name, pixel_hash=str(pixel_hash))


def _sample_labels(task: Task) -> Iterator[_Sample]:
    for split in filter(None, [task.target_validation, task.target_test]):
        selected = split.select(sample_indices(len(split.inputs), _MAX_LABELS_PER_SPLIT))
        yield from _create_labelled_samples(
            selected.inputs, selected.labels, task.class_names, task
        )


def _read_requested_labels(run: Run, class_names: list[str], task: Task) -> Iterator[_Sample]:
    file, names = run.path / _LABELS_FILE_NAME, list(dict.fromkeys(class_names))
    if file.exists() and (rows := find_annotations(file, names)):
        split, _ = encode_labels([(row.path, row.name) for row in rows], names)
        yield from _create_labelled_samples(split.inputs, split.labels, names, task)


def _create_labelled_samples(
    inputs: np.ndarray, labels: np.ndarray, class_names: list[str], task: Task
) -> Iterator[_Sample]:
    previous = () if task.previous_targets is None else task.previous_targets
    previous_paths = {path for path in previous if isinstance(path, str)}
    for item, label in zip(inputs, labels, strict=True):
        is_previous = isinstance(item, str) and item in previous_paths
        name = NONE_OF_THESE if label == UNKNOWN else class_names[label]
        yield _Sample(item, "previous" if is_previous else "new", name)


def _predict_distinct_samples(run: Run, samples: list[_Sample]) -> tuple[list[_Sample], bool]:
    """Return one predicted sample for each content, without those that the run was trained on.

    The second value is whether enough of the served version's own target is among them.
    """
    keys = [sample.path or sample.input.tobytes() for sample in samples]
    inputs = dict(zip(keys, (sample.input for sample in samples), strict=True))
    result = run.predict(list(inputs.values()))
    outputs = dict(zip(inputs, zip(result.labels, result.content_ids, strict=True), strict=True))
    distinct: dict[Any, _Sample] = {}
    verified_count = 0
    for key, sample in zip(keys, samples, strict=True):
        sample.new_prediction, content_ids = outputs[key]
        if sample.pixel_hash and not sample.pixel_hash.endswith(content_ids):
            continue
        verified_count += bool(sample.pixel_hash)
        is_trained_on = any(name in run.predictor.training_hashes for name in content_ids)
        if sample.new_prediction and not is_trained_on:
            first = distinct.setdefault(content_ids[:1] or key, sample)
            first.label = sample.label or first.label
    return list(distinct.values()), verified_count >= MIN_IMAGE_COUNT
