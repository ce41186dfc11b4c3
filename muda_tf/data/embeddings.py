"""Tasks over precomputed embeddings, stored as .npz files of `embeddings` and `labels`."""

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from muda_tf.data.labels import encode_labels
from muda_tf.data.sampling import split_validation
from muda_tf.data.task import UNKNOWN, LabelledDomain, Task
from muda_tf.errors import UserError, translate_read_errors

EMBEDDING_SUFFIX = ".npz"


def is_embedding_file(path: str) -> bool:
    return path.lower().endswith(EMBEDDING_SUFFIX)


def encode_embeddings(vectors: np.ndarray, labels: Sequence[str] = ()) -> bytes:
    """Return the content of an embedding file. It does not depend on the order of the rows."""
    keys = _get_row_keys(vectors)
    order = sorted(range(len(keys)), key=lambda row: (keys[row], labels[row] if labels else ""))
    buffer = io.BytesIO()
    np.savez(
        buffer, embeddings=vectors[order], labels=np.array(labels, str)[order if labels else []]
    )
    return buffer.getvalue()


def load_embedding_task(
    data_dir: Path,
    seed: int,
    sources: Sequence[str],
    targets: Sequence[str],
    target_labels: str | None = None,
    labels: Sequence[str] = (),
    previous_targets: Sequence[str] = (),
) -> Task:
    """Return a task of vectors. This is the task factory that configs call `embeddings`.

    Args:
        data_dir: Unused. Every task factory receives it.
        seed: Determines the source validation split.
        sources: Files with labels, which are pooled.
        targets: Files whose labels, if any, are ignored.
        target_labels: A file with labels for scoring only. Training rows are excluded from it.
        labels: Files with target labels for training.
        previous_targets: Further unlabelled files for training.

    Raises:
        UserError: If a file is invalid, the dimensions differ, or the source has one class.
    """
    source, class_names = _read_labelled(sources)
    if len(class_names) < 2:
        raise UserError(f"The source needs at least two classes. Received: {class_names}.")
    dimension = source.inputs.shape[1]
    training_source, validation = split_validation(source, seed, _get_row_keys(source.inputs))
    train = _read_labelled(labels, class_names, dimension)[0] if labels else None
    test = _read_labelled([target_labels], class_names, dimension)[0] if target_labels else None
    if test:
        trained = {key for d in (training_source, train) if d for key in _get_row_keys(d.inputs)}
        test = test.select(np.array([key not in trained for key in _get_row_keys(test.inputs)]))
    is_ood = train.labels == UNKNOWN if train else np.zeros(0, bool)
    return Task(
        class_names,
        training_source,
        validation,
        _read_files(targets, dimension)[0],
        _filter_known(test),
        _filter_known(train),
        ood_samples=train.inputs[is_ood] if train and is_ood.any() else None,
        previous_targets=_read_files(previous_targets, dimension)[0] if previous_targets else None,
    )


def _filter_known(domain: LabelledDomain | None) -> LabelledDomain | None:
    known = domain and domain.select(domain.labels != UNKNOWN)
    return known if known and len(known.labels) else None


def _get_row_keys(vectors: np.ndarray) -> list[str]:
    return [hashlib.sha256(row.tobytes()).hexdigest()[:16] for row in vectors]


def _read_labelled(
    paths: Sequence[str], class_names: Sequence[str] | None = None, dimension: int | None = None
) -> tuple[LabelledDomain, list[str]]:
    vectors, names = _read_files(paths, dimension)
    if len(names) != len(vectors):
        raise UserError(f"{paths[0]} has {len(vectors)} embeddings and {len(names)} labels.")
    domain, class_names = encode_labels([("", name) for name in names], class_names)
    return LabelledDomain(vectors, domain.labels), class_names


def _read_files(paths: Sequence[str], dimension: int | None) -> tuple[np.ndarray, list[str]]:
    parts, names = [], list[str]()
    for path in paths:
        if not is_embedding_file(path):
            raise UserError(f"Expected embeddings in every input, or in none. Received: {path}.")
        with translate_read_errors(path), np.load(path, allow_pickle=False) as arrays:
            parts.append(vectors := arrays["embeddings"].astype(np.float32))
            names += map(str, arrays["labels"]) if "labels" in arrays else []
        if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
            raise UserError(f"Expected finite N x D embeddings. Received: shape={vectors.shape}.")
        if vectors.shape[1] != (dimension := dimension or vectors.shape[1]):
            raise UserError(
                f"Expected embeddings of dimension {dimension}. Received: shape={vectors.shape}."
            )
    if not parts:
        raise UserError("Embeddings need both a labelled `source` and a `target`.")
    return np.concatenate(parts), names
