"""Runs a frozen backbone, once for each image."""

import dataclasses
import functools
import logging
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from muda_tf.backbones.base import VARIANT_PREFIX
from muda_tf.backbones.kernel_fusion import use_fused_kernels
from muda_tf.backbones.registry import optimize_for_inference
from muda_tf.data.batches import iterate_model_inputs, run_batches
from muda_tf.data.framing import Framing
from muda_tf.inference.accelerators import list_accelerators
from muda_tf.inference.onnx_session import EncoderSession, store_encoder
from muda_tf.onnx_conversion.converter import convert_function
from muda_tf.storage.files import compute_digest

_log = logging.getLogger(__name__)

# Increment this when decoding, resizing or pooling changes an encoder's input or output.
_PREPROCESSING_VERSION = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    """The `ImageEncoder` of a Keras model from pixels in [0, 255] to vectors.

    It computes in float32, as the exports do. On a CPU, ONNX Runtime runs the model if it can be
    converted. Otherwise, and on a GPU, TensorFlow does.
    """

    model: keras.Model
    framing: Framing

    @property
    def feature_dimension(self) -> int:
        return self.model.output_shape[-1]

    def encode(self, resized: np.ndarray) -> np.ndarray:
        """Return float32 vectors for any number of resized images."""
        if not len(resized):
            return np.empty((0, self.feature_dimension), np.float32)
        if self._session:
            return self._session.encode(resized)
        return run_batches(self._compiled, iterate_model_inputs(resized, self.framing))

    def encode_in_graph(self, inputs: tf.Tensor) -> tf.Tensor:
        """Return the vectors of cropped float32 pixels, from the weights of `optimized_model`."""
        with use_fused_kernels(self.optimized_model):
            return self.optimized_model(inputs, training=False)

    @functools.cached_property
    def optimized_model(self) -> keras.Model:
        with tf.init_scope():
            return optimize_for_inference(self.model)

    @functools.cached_property
    def weights_digest(self) -> str:
        return compute_digest(*self.model.get_weights())

    @functools.cached_property
    def cache_name(self) -> str:
        layers = self.model.layers
        variant = [(s.scale, s.offset) for s in layers if isinstance(s, keras.layers.Rescaling)]
        variant += [layer.name for layer in layers if layer.name.startswith(VARIANT_PREFIX)]
        framing = self.framing.shape, self.framing.margin
        is_bfloat16 = False  # Part of the names of existing caches.
        settings = _PREPROCESSING_VERSION, framing, is_bfloat16, self.feature_dimension, variant
        return f"features-{compute_digest(np.array([repr(settings), self.weights_digest]))}"

    def convert_to_onnx(self) -> bytes:
        """Return the content of an `EncoderSession`, or raise `UnsupportedOperationError`."""
        model, spec = (
            self.optimized_model,
            tf.TensorSpec([None, *self.framing.shape], name="pixels"),
        )
        converted = convert_function(
            lambda x: {"features": model(x, training=False)}, spec, [model]
        )
        return converted.SerializeToString()

    @functools.cached_property
    def _session(self) -> EncoderSession | None:
        """None if TensorFlow runs the model."""
        if list_accelerators():
            return None
        try:
            if session := EncoderSession.load(self.cache_name, self.framing):
                return session
            session = EncoderSession(content := self.convert_to_onnx(), self.framing)
        except Exception as error:  # ONNX Runtime's errors have no common base class.
            _log.debug(
                "TensorFlow runs %s, because ONNX Runtime cannot: %s", self.model.name, error
            )
            return None
        store_encoder(self.cache_name, content)
        return session

    @functools.cached_property
    def _compiled(self) -> Callable[[np.ndarray], tf.Tensor]:
        signature = [tf.TensorSpec(self.model.input_shape)]
        return tf.function(self.encode_in_graph, input_signature=signature, autograph=False)
