"""The manifest, whose settings and data digests decide whether two jobs are the same run."""

import contextlib
import dataclasses
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from muda_tf.errors import UserError
from muda_tf.storage import schemas
from muda_tf.storage.files import compute_digest
from muda_tf.storage.run_directory import RunDirectory

# More steps extend a run, and precision and replicas depend on the machine.
_MUTABLE_SETTINGS = {"STEPS", "Recipe.steps", "Recipe.precision", "Recipe.replicas"}
# Files are identified by their content, not by their path.
_PATH_SETTINGS = "folders.", "embeddings.", "own_network.model"
_MAX_DIFFERENCES_SHOWN = 4


@dataclasses.dataclass(frozen=True)
class DataPolicy:
    """How files are hashed and filtered. A run keeps the policy that it started with."""

    downscale_on_decode: bool = True
    drop_label_conflicts: bool = True
    drop_source_overlap: bool = True


@dataclasses.dataclass(frozen=True)
class DataDigests:
    """Sizes and digests of everything that training reads. None stands for an absent split."""

    class_names: str
    source_size: int
    source_images: str | None
    source_labels: str
    source_validation_size: int
    target_size: int
    target_images: str | None
    frozen_weights: str
    target_labels: str | None
    ood_samples: str | None
    previous_targets: str | None


def filter_identity_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Return the settings that cannot change within a run, macros first."""
    names = (n for n in settings if not (n in _MUTABLE_SETTINGS or n.startswith(_PATH_SETTINGS)))
    return {name: settings[name] for name in sorted(names, key=lambda name: ("." in name, name))}


def find_default_directory(
    config_name: str, manifest: dict[str, Any], defaults: Collection[str]
) -> RunDirectory:
    """Return the directory under runs/ that holds this run, or else one named by its digest."""
    for path in sorted(Path("runs").glob(f"{config_name}-*")):
        with contextlib.suppress(UserError):
            if not _list_differences(RunDirectory(path).manifest, manifest, defaults):
                return RunDirectory(path)
    content = json.dumps([manifest["settings"], manifest["data"], manifest["precision"]])
    return RunDirectory(Path("runs") / f"{config_name}-{compute_digest(np.array(content))[:8]}")


def require_same_run(
    run: RunDirectory, manifest: dict[str, Any], defaults: Collection[str]
) -> None:
    """Raise `UserError` if the directory holds a run with other settings or data."""
    if run.has_started and (differences := _list_differences(run.manifest, manifest, defaults)):
        raise UserError(
            f"{run.path} holds a different run: {'; '.join(differences[:_MAX_DIFFERENCES_SHOWN])}. "
            "Choose another --output_dir."
        )


def _list_differences(
    stored: dict[str, Any], current: dict[str, Any], defaults: Collection[str]
) -> list[str]:
    """A setting that the stored run lacks is no difference, if it is among `defaults`."""

    def flatten(manifest: dict[str, Any]) -> dict[str, Any]:
        data = schemas.DATA_DIGESTS.rename(manifest["data"])
        return manifest["settings"] | {name.replace("_", " "): data[name] for name in data}

    old, new = flatten(stored), flatten(current)
    if "Recipe.precision" not in defaults and stored["precision"]:
        old["Recipe.precision"], new["Recipe.precision"] = stored["precision"], current["precision"]
    return [
        f"{name} was {old.get(name) or 'unset'} and is now {value or 'unset'}"
        for name, value in new.items()
        if name in old or name not in defaults
        if "".join(str(old.get(name)).split()) != "".join(str(value).split())
    ]
