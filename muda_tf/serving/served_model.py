"""Predictions from an exported version, through its serving signatures."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from muda_tf.data.batches import run_batches
from muda_tf.data.decoding import DAMAGED
from muda_tf.data.loader import ImageLoader
from muda_tf.errors import UserError, translate_read_errors
from muda_tf.evaluation.result import OPTIONAL_OUTPUT_NAMES, OUTPUT_NAMES, PredictionResult
from muda_tf.inference.predictor import Predictor
from muda_tf.inference.scoring import LabelledPredictions
from muda_tf.serving.versions import find_training_hashes, read_metadata, require_intact
from muda_tf.storage.files import compute_file_checksum

_log = logging.getLogger(__name__)
_BATCH_SIZE = 16


class ServedModel(Predictor):
    """The `Predictor` of an exported version, which gives the predictions that are served."""

    def __init__(self, path: Path) -> None:
        require_intact(path)
        super().__init__(SavedModelBackend(path))
        self.path = path
        graph_checksum = compute_file_checksum(path / "saved_model.pb")
        self.model_id = f"{read_metadata(path, 'model_digest')} {graph_checksum}"

    def predict_labelled(self, labelled: str | Path) -> LabelledPredictions:
        """A version has no record of its training images, so its run supplies that."""
        if (hashes := find_training_hashes(self.path)) is None:
            _log.warning(
                "The run that exported %s was not found, so the scores cannot leave out its "
                "training images.",
                self.path,
            )
        self.training_hashes = hashes or frozenset()
        return super().predict_labelled(labelled)


class SavedModelBackend:
    """The `Backend` that calls a version's signatures, as a client of TF Serving does."""

    chunk_size = _BATCH_SIZE

    def __init__(self, path: Path) -> None:
        self.class_names: list[str] = read_metadata(path, "class_names")
        if not self.class_names:
            raise UserError(f"{path} has no class names, so muda_tf did not export it.")
        with translate_read_errors(path, remedy="Write a new version with `muda export`."):
            self._model = tf.saved_model.load(str(path))
        _, specs = self._model.signatures["serving_default"].structured_input_signature
        self.vector_dimension = specs["inputs"].shape[-1] if "inputs" in specs else None

    def predict_chunk(
        self, inputs: Sequence[str | np.ndarray] | np.ndarray, embeddings: bool
    ) -> PredictionResult:
        if self.vector_dimension:
            no_errors = np.full(len(inputs), b"")
            responses = [
                {**self._run_signature("serving_default", np.asarray(inputs)), "error": no_errors}
            ]
        else:
            responses = self._request_images(list(inputs))
        errors = [error.decode() for response in responses for error in response["error"]]
        parts = {
            name: [r[name][r["error"] == b""] for r in responses if name in r]
            for name in OUTPUT_NAMES + OPTIONAL_OUTPUT_NAMES
        }
        outputs = {name: np.concatenate(values) for name, values in parts.items() if values}
        if "review" in self._model.signatures["serving_default"].structured_outputs:
            outputs.setdefault("review", np.zeros(0, bool))  # No request may have succeeded.
        paths = [item if isinstance(item, str) else "" for item in inputs]
        loader = ImageLoader(write_cache=False)
        keys = paths if self.vector_dimension else list(map(loader.register_image, inputs))
        loader.validate(filter(None, keys), min_decode_size=448)
        content_ids = list(map(loader.get_content_ids, keys))
        return PredictionResult.from_outputs(self.class_names, outputs, paths, errors, content_ids)

    def _request_images(self, images: list[Any]) -> list[dict[str, np.ndarray]]:
        """Send one request for all, or else one for each."""
        if not images:
            return []
        try:
            if not any(isinstance(x, np.ndarray) and x.dtype == np.uint8 for x in images):
                contents = np.array(list(map(_encode_input, images)), object)
                return [self._run_signature("serving_default", contents)]
            if len(images) == 1:
                return [self._run_signature("serving_pixels", images[0][None])]
        except (tf.errors.OpError, OSError) as error:
            if len(images) == 1:
                cause = getattr(error, "strerror", None) or DAMAGED
                return [{"error": np.array([cause.lower().encode()])}]
        return [response for image in images for response in self._request_images([image])]

    def _run_signature(self, name: str, batch: np.ndarray) -> dict[str, np.ndarray]:
        return run_batches(lambda x: self._model.signatures[name](tf.constant(x)), [batch])


def _encode_input(image: str | bytes | np.ndarray) -> bytes:
    if isinstance(image, np.ndarray):  # `serving_pixels` does not take 16-bit pixels.
        return tf.io.encode_png(image).numpy()
    return _read_file_bytes(image) if isinstance(image, str) else image


def _read_file_bytes(path: str) -> bytes:
    """Return no bytes for a named pipe, because reading it would block."""
    return Path(path).read_bytes() if Path(path).is_file() or not Path(path).exists() else b""
