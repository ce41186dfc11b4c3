"""Versions that formats 1 and 2 exported. They have neither checksums nor provenance."""

import contextlib
from pathlib import Path

from muda_tf.errors import UserError, translate_read_errors
from muda_tf.storage.files import read_json

# Format 2 wrote the size of each file, and a hash of each training image.
_SIZES_FILE, _TRAINING_HASHES_FILE = OBSOLETE_FILES = "file_sizes.json", "trained_on.json"


def is_intact(version: Path, metadata_directory: str) -> bool:
    """Return whether the files have their recorded sizes or, without those, the graph parses."""
    with contextlib.suppress(UserError), translate_read_errors(version):
        if (path := version / metadata_directory / _SIZES_FILE).exists():
            sizes = read_json(path).items()
            return all((version / name).stat().st_size == size for name, size in sizes)
        from tensorflow.core.protobuf.saved_model_pb2 import SavedModel  # Imports TensorFlow.

        return bool(SavedModel.FromString((version / "saved_model.pb").read_bytes()).meta_graphs)
    return False


def read_training_hashes(version: Path, metadata_directory: str) -> list[str] | None:
    """Return the content ids of the training images, if the version holds them."""
    path = version / metadata_directory / _TRAINING_HASHES_FILE
    return read_json(path) if path.exists() else None
