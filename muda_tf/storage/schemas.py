"""The stored form of every record. Stored keys never change, so Python names are free to.

docs/runs.md describes the files. Formats that a previous release wrote are in `migrations`.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from muda_tf.storage.files import compute_digest

FORMAT_VERSION = 3


@dataclasses.dataclass(frozen=True)
class Schema:
    """Maps the keys of a stored record to the attributes of its Python class."""

    attributes: Mapping[str, str]

    def dump(self, instance: object) -> dict[str, Any]:
        """Return the record of `instance`."""
        return {key: getattr(instance, name) for key, name in self.attributes.items()}

    def load[Instance](
        self, factory: Callable[..., Instance], record: Mapping[str, Any]
    ) -> Instance:
        """Call `factory` with the record's values. A missing key leaves the factory's default."""
        return factory(**self.rename(record))

    def rename(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Return the record's values by attribute name."""
        return {name: record[key] for key, name in self.attributes.items() if key in record}


def _define(*keys: str, **renamed: str) -> Schema:
    """`keys` are stored under their attribute's name; `renamed` maps a key to its attribute."""
    return Schema({key: key for key in keys} | renamed)


# manifest.json
FRAMING = _define("size", "channels", "margin", "bit_depth", "max_stretch")
DATA_POLICY = _define("downscale_on_decode", "drop_label_conflicts", "drop_source_overlap")
ARGUMENTS = _define(
    *("source", "target", "labels", "target_labels", "gin", "update"),
    *("model", "class_names", "pixel_scale", "class_descriptions", "labels_add_classes"),
    "channel_order",
    "previous_round",
    earlier_targets="previous_targets",
    earlier_labels="previous_labels",
)
DATA_DIGESTS = Schema(
    {
        "class names": "class_names",
        "source size": "source_size",
        "source images": "source_images",
        "source labels": "source_labels",
        "held-out source size": "source_validation_size",
        "target size": "target_size",
        "target images": "target_images",
        "frozen weights": "frozen_weights",
        "the set of target labels": "target_labels",
        "the set of strangers": "ood_samples",
        "the set of earlier targets": "previous_targets",
    }
)

# images/catalog.json, under "labels" and "targets"
IMAGE_RECORD = _define("path", "checksum", "label")

# metrics.json
ACCURACY_ESTIMATE = _define("accuracy", "low", "high", "has_evidence", why="explanation")

# checkpoints/latest.npz, as JSON under the key "note"
HISTORY = _define("points", "seconds")

# model.keras: the names of the first and the last layer, where the model has them
ENCODER_LAYER, CALIBRATED_LAYER = "encoder", "calibrated"

# head.onnx: its metadata properties
HEAD_METADATA = _define("model_digest", "encoder_cache_name")

# references.npz
OOD_DETECTOR = _define(centre="mean_", anchors="reference_embeddings_", threshold="threshold_")

# thresholds.json, beside "model_digest"
REVIEW_THRESHOLDS = _define("min_recall", "min_accuracy", "class_thresholds", "min_confidence")

# target.npz
TARGET_SAMPLE = _define(
    *("paths", "embeddings", "probabilities", "novelty", "unknown", "image_statistics"),
    fingerprints="pixel_hashes",
    labelled="is_labelled",
)

# estimators.npz, with each key behind the estimator's name and a slash
FEATURE_ALIGNER = _define(
    source_mean="source_mean_",
    source_scale="source_scale_",
    target_mean="target_mean_",
    target_scale="target_scale_",
    class_balance="class_balance_",
)
LINEAR_PROBE = _define(kernel="kernel_", bias="bias_")

# teacher.npz, in the same form
TEACHER_ENSEMBLE = _define(
    probabilities="probabilities_",
    initial_labels="initial_labels_",
    dominance="dominance_",
    source_weight="source_weight_",
    held_out_correct="held_out_correct_",
)
OPEN_SET_LABELLER = _define(is_unknown="is_unknown_")
LABEL_ISSUE_DETECTOR = _define(
    indices="indices_", suggested_labels="suggested_labels_", scores="scores_"
)
ACCURACY_ESTIMATOR = _define(
    agreement="agreement_",
    source_accuracy="source_accuracy_",
    relevance="relevance_",
    is_independent="is_independent_",
    is_confirmed="is_confirmed_",
)


def compute_run_identity(manifest: Mapping[str, Any]) -> str:
    """Return the digest of a manifest's settings and data, which its `identity` key stores."""
    return compute_digest(np.array(json.dumps([manifest["settings"], manifest["data"]])))
