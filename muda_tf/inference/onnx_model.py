"""A frozen-backbone run's model in ONNX Runtime, which needs no TensorFlow.

The head is a file in the run. The encoder is in the cache, where every run on it shares one copy.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from muda_tf.data.batches import get_batch_size, split_batches
from muda_tf.data.framing import Framing
from muda_tf.data.loader import ImageEncoder
from muda_tf.errors import UserError, translate_read_errors
from muda_tf.estimators.review import ReviewThresholds
from muda_tf.inference.onnx_session import EncoderSession, create_session
from muda_tf.storage import schemas
from muda_tf.storage.run_directory import RunDirectory

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HeadMetadata:
    """The properties of head.onnx.

    Attributes:
        model_digest: That of the `FittedModel` that it was converted from.
        encoder_cache_name: The `cache_name` of the encoder whose vectors it takes.
    """

    model_digest: str
    encoder_cache_name: str


@dataclasses.dataclass(frozen=True, eq=False)
class CachedEncoder:
    """An `ImageEncoder` that is loaded only if an image's vector is not cached.

    Attributes:
        load_keras_encoder: Called if the cache lacks the encoder too. Its result caches it again.
    """

    cache_name: str
    feature_dimension: int
    framing: Framing
    load_keras_encoder: Callable[[], Any]

    def encode(self, resized: np.ndarray) -> np.ndarray:
        if not len(resized):
            return np.empty((0, self.feature_dimension), np.float32)
        return self._runner.encode(resized)

    @functools.cached_property
    def _runner(self) -> EncoderSession | ImageEncoder:
        return EncoderSession.load(self.cache_name, self.framing) or self.load_keras_encoder()


@dataclasses.dataclass(frozen=True, eq=False)
class OnnxModel:
    """The ONNX Runtime `LocalModel`."""

    head: Any
    class_names: list[str]
    framing: Framing
    encoder: CachedEncoder
    review_thresholds: ReviewThresholds | None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.framing.shape

    def run_head(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Return each output of the head, for any number of the encoder's vectors."""
        names = [output.name for output in self.head.get_outputs()]
        # Some kernels fail on an empty batch.
        vectors = inputs if len(inputs) else np.zeros((1, *inputs.shape[1:]), np.float32)
        batches = split_batches(vectors, get_batch_size(None))
        results = [self.head.run(names, {"inputs": batch}) for batch in batches]
        columns = (np.concatenate(parts)[: len(inputs)] for parts in zip(*results, strict=True))
        outputs = dict(zip(names, columns, strict=True))
        if self.review_thresholds:  # They change after head.onnx is written.
            outputs["review"] = self.review_thresholds.apply(
                outputs["probabilities"], outputs["unknown"], self.class_names
            )
        return outputs


def load_onnx_model(
    run: RunDirectory, thresholds: ReviewThresholds | None, load_keras_encoder: Callable[[], Any]
) -> OnnxModel | None:
    """Return the run's model, or None if the run has no intact head.onnx of its current model."""
    if not run.head_file.is_file():
        return None
    try:
        with translate_read_errors(run.head_file):
            head = create_session(run.verify_file(run.head_file).read_bytes())
            properties = head.get_modelmeta().custom_metadata_map
            metadata = schemas.HEAD_METADATA.load(HeadMetadata, properties)
    except UserError:
        _log.warning("%s is corrupt, so the slower %s is used.", run.head_file, run.model_file.name)
        return None
    if metadata.model_digest != run.metrics["model_digest"]:
        return None
    framing = schemas.FRAMING.load(Framing, run.manifest["framing"])
    _, dimension = head.get_inputs()[0].shape
    encoder = CachedEncoder(metadata.encoder_cache_name, dimension, framing, load_keras_encoder)
    return OnnxModel(head, run.class_names, framing, encoder, thresholds)
