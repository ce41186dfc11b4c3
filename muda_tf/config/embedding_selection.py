"""The config for precomputed embeddings."""

from pathlib import Path
from typing import Any

from muda_tf.config.gin_adapter import Config, load_config
from muda_tf.data.embeddings import load_embedding_task
from muda_tf.errors import UserError
from muda_tf.storage.arguments import AdaptArguments
from muda_tf.storage.run_directory import RunDirectory

_MIN_PRETRAIN_STEPS, _PRETRAIN_STEPS_PER_CLASS = 300, 8


def load_embedding_config(arguments: AdaptArguments) -> Config:
    """Return the config for the embedding files in `arguments`, or raise `UserError`."""
    if arguments.model:
        raise UserError("`model` needs images. Received: embeddings.")
    previous_targets, previous_labels = _list_previous_files(arguments)
    files: dict[str, Any] = {
        "sources": arguments.source,
        "targets": arguments.target,
        "target_labels": arguments.target_labels,
        "labels": [*previous_labels, *arguments.labels],
        "previous_targets": previous_targets,
    }
    task = load_embedding_task(Path(), 0, **files)
    steps = max(_MIN_PRETRAIN_STEPS, _PRETRAIN_STEPS_PER_CLASS * len(task.class_names))
    values = {f"embeddings.{name}": value for name, value in files.items()}
    values["embedding_network.dimension"] = task.target.shape[1]
    values |= {"PRETRAIN_STEPS": steps, "STEPS": 2 * steps}
    return load_config("base/adapt_embeddings", arguments.gin, values)


def _list_previous_files(arguments: AdaptArguments) -> tuple[list[str], list[str]]:
    """Return the target files and the label files of every run that `arguments` updates."""
    if not arguments.update:
        return [], []
    previous = AdaptArguments.read(RunDirectory(Path(arguments.update)))
    targets, labels = _list_previous_files(previous)
    return [*targets, *previous.target], [*labels, *previous.labels]
