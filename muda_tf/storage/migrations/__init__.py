"""Everything that is known about previous formats: 1 is e791736, and 2 is 11bfa8f.

Reading changes nothing on disk. A run that trains further is rewritten, one whole file at a time.
"""

import ast
import contextlib
import csv
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.linalg import norm

from muda_tf.errors import UserError, translate_read_errors
from muda_tf.storage.files import compute_digest, unescape_cell, write_atomically
from muda_tf.storage.schemas import FORMAT_VERSION, compute_run_identity

type Record = dict[str, Any]

# Format 1 did not record the user's bindings. Any value but these defaults came from one.
_FORMAT_1_DEFAULTS = {
    "SEED": ["0"],
    "Recipe.method": ["@MUDA"],
    "BACKBONE": ["'hf://facebook/dinov2-small'", "'hf://facebook/dinov2-base'"],
}
# Parameters of replaced estimators, which a stored config.gin still binds.
REMOVED_SETTINGS = {
    "TeacherEnsemble": "dominated_retention balanced_retention imbalanced_retention "
    "trusted_agreement label_prior_strength",
    "Distiller": "head_step_count head_learning_rate",
    "OpenSetLabeller": "threshold neighbour_weight",
    "AccuracyEstimator": "chance_agreement full_agreement unconfirmed_full_agreement "
    "unconfirmed_half_width",
}
_ADDED_IN_FORMAT_2 = "references.npz", "target.npz"


class _StoredRun(Protocol):
    labels_file: Path
    references_file: Path
    report_samples_file: Path
    target_file: Path

    @property
    def metrics(self) -> Record: ...

    def read_arrays(self, path: Path) -> dict[str, np.ndarray]: ...


def migrate_manifest(stored: Record) -> Record:
    """Return manifest.json in the current format."""
    if stored["format_version"] == 1:
        stored = _migrate_manifest_from_1(stored)
    if stored["format_version"] == 2:
        stored = _migrate_manifest_from_2(stored)
    return stored


def _migrate_manifest_from_1(stored: Record) -> Record:
    raw = stored["settings"]
    settings = {name: raw.get(v[1:], v) if v[:1] == "%" else v for name, v in raw.items()}
    precision = ast.literal_eval(settings.pop("Recipe.precision"))
    if "MUDA.sharpening" in settings:
        settings["MUDA.mix_weight"] = "0.0"
    request = None
    if "folders.sources" in settings:
        source, target = (ast.literal_eval(settings[f"folders.{n}"]) for n in ("sources", "target"))
        request = {"source": [source] if isinstance(source, str) else source, "target": [target]}
        request["gin"] = [
            f"{name} = {settings[name]}"
            for name, defaults in _FORMAT_1_DEFAULTS.items()
            if settings.get(name, defaults[0]) not in defaults
        ]
    return {
        **stored,
        "format_version": 2,
        "settings": {name: v for name, v in settings.items() if not name.startswith("folders.")},
        "precision": None if precision == "auto" else precision,
        "request": request,
        # Its digests are of images decoded at full size, and include those with two labels.
        "lenient_data": True,
    }


def _migrate_manifest_from_2(stored: Record) -> Record:
    manifest = {
        "identity": compute_run_identity(stored),
        **stored,
        "format_version": FORMAT_VERSION,
    }
    policy_keys = "downscale_on_decode", "drop_label_conflicts", "drop_source_overlap"
    manifest["data_policy"] = dict.fromkeys(policy_keys, not manifest.pop("lenient_data"))
    return manifest


def migrate_config(text: str) -> str:
    """Return a gin config without its bindings of `REMOVED_SETTINGS`."""
    for owner, names in REMOVED_SETTINGS.items():
        text = re.sub(rf"(?m)^(muda_tf\.)?{owner}\.({names.replace(' ', '|')}) = .*$", "", text)
    return text


def migrate_metrics(stored: Record) -> Record:
    """Return metrics.json with every current key. `format_version` still names its writer."""
    if stored["format_version"] == 1:
        stored = _migrate_metrics_from_1(stored)
    if stored["format_version"] <= 2:
        shipped, why = stored["shipped"], stored["shipped"]["why"]
        stored = {**stored, "shipped": {**shipped, "collapsed": "degraded" in why}}
        stored["verdict"] = {**stored["verdict"], "has_evidence": stored["format_version"] == 2}
    return stored


def _migrate_metrics_from_1(stored: Record) -> Record:
    counts = dict.fromkeys(["source_images", "target_images", "confidence"])
    models = {m: counts | stored[m] for m in stored if m in ("source_only", "earlier", "adapted")}
    verdict = {
        "status": "unsure",
        **dict.fromkeys(["accuracy", "low", "high", "measured"]),
        "why": "This run was finished by a release that made no estimate.",
        "advice": "Measure it with `muda evaluate`, or adapt again in a new directory.",
    }
    absent = dict.fromkeys(["unknown_share", "measured_on", "places", "model_digest"])
    return {**stored, **models, **absent, "verdict": verdict, "left_out_of_scores": 0}


def filter_result_files(files: list[Path], metrics: Record) -> list[Path]:
    """Return those of a finished run's `files` that its format has."""
    return [f for f in files if metrics["format_version"] > 1 or f.name not in _ADDED_IN_FORMAT_2]


def read_references(run: _StoredRun) -> dict[str, np.ndarray]:
    """Return references.npz. Format 1's novelty was a cosine distance, with no threshold."""
    if run.metrics["format_version"] > 1:
        return run.read_arrays(run.references_file)
    embeddings = run.read_arrays(run.report_samples_file)["reference"]
    centred = embeddings - embeddings.mean(axis=0)
    return {
        "centre": embeddings.mean(axis=0),
        "anchors": centred / np.maximum(norm(centred, axis=1, keepdims=True), 1e-12),
        "threshold": np.array(np.inf),
        "trained_on": np.array([], str),
    }


def has_per_image_references(metrics: Record) -> bool:
    """Return whether the OOD references are training images' embeddings, which no export holds."""
    return bool(metrics["format_version"] <= 2)


@dataclasses.dataclass(frozen=True)
class ImageHistory:
    """What format 2, which stored no copies, recorded of its images. Format 1 recorded nothing.

    Attributes:
        labels: Class names, by path.
        pixel_hashes: Of a sample of the target, by path.
        training_ids: The content ids of the labelled training images.
    """

    labels: dict[str, str]
    pixel_hashes: dict[str, str]
    training_ids: frozenset[str]
    labels_file: Path

    def is_unchanged(self, path: str, pixel_hash: str | None, content_ids: Iterable[str]) -> bool:
        """Return whether the file at `path`, which has these hashes, is the one the run read."""
        if path in self.pixel_hashes or pixel_hash is None:
            return pixel_hash is not None and self.pixel_hashes[path] == pixel_hash
        is_older = Path(path).stat().st_ctime < self.labels_file.stat().st_mtime
        return is_older or not self.training_ids.isdisjoint(content_ids)


def read_image_history(run: _StoredRun) -> ImageHistory:
    """Return the history of a run without copies. An unfinished one has no hashes."""
    labels, pixel_hashes, training_ids = {}, {}, []
    if run.labels_file.exists():
        with (
            translate_read_errors(run.labels_file),
            run.labels_file.open(encoding="utf-8", newline="") as file,
        ):
            labels = {r["path"]: unescape_cell(r["label"]) for r in csv.DictReader(file)}
    with contextlib.suppress(UserError):
        sample = run.read_arrays(run.target_file)
        pixel_hashes = dict(
            zip(sample["paths"].tolist(), sample["fingerprints"].tolist(), strict=True)
        )
        training_ids = run.read_arrays(run.references_file)["trained_on"].tolist()
    return ImageHistory(labels, pixel_hashes, frozenset(training_ids), run.labels_file)


def iterate_export_digests(metrics: Record, load_model: Callable[[], Any]) -> Iterator[str]:
    """Yield each `model_digest` under which the run's `FittedModel` may have been exported."""
    if metrics["model_digest"]:
        yield metrics["model_digest"]
    if metrics["format_version"] == 1:
        model = load_model()
        yield compute_digest(np.array(model.class_names), *model.to_keras().get_weights())
    if metrics["format_version"] < FORMAT_VERSION:
        yield load_model().digest


def migrate_checkpoints(
    directory: Path, state_names: Iterable[str], weight_names: Iterable[str]
) -> None:
    """Rewrite format 1's checkpoints, which hold the same arrays in order, without names."""
    for path in directory.glob("[!.]*.npz"):
        with translate_read_errors(path), np.load(path, allow_pickle=False) as arrays:
            if "arr_0" not in arrays:
                continue
            names = state_names if path.stem == "latest" else weight_names
            values = [arrays[f"arr_{index}"] for index in range(len(arrays) - 1)]
            named = {**dict(zip(names, values, strict=True)), "note": arrays["note"]}
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **named)


def migrate_muda_config(config: Record) -> Record:
    """Return the Keras config of a `MUDA`. Format 1 trained without `mix_weight`."""
    return {"mix_weight": 0.0, **config}
