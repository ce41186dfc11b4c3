"""The served model. A run's metrics, `predict` and every export use this one graph."""

import dataclasses
import functools
import json
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from muda_tf.backbones.encoder import Encoder
from muda_tf.data.batches import iterate_model_inputs, run_batches
from muda_tf.data.framing import Framing
from muda_tf.estimators.ood_detection import OODDetector, compute_novelty
from muda_tf.estimators.review import ReviewThresholds
from muda_tf.mc_prediction import predict_batch
from muda_tf.storage import schemas
from muda_tf.storage.files import compute_digest

Outputs = dict[str, tf.Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class FittedModel:
    """The Keras `LocalModel`.

    Attributes:
        head: Gives a score for each class, from the encoder's vectors if there is an encoder.
        framing: How an image becomes an input. None for a model over vectors.
        ood_detector: Without one, no image is unknown.
        training_hashes: Content ids of the labelled training images, to exclude from scores.
        temperature: The divisor of the logits, which calibrates the probabilities.
        review_thresholds: With them, the outputs include `review`. They are not in `digest`.
    """

    head: keras.Model
    class_names: list[str]
    framing: Framing | None = None
    encoder: Encoder | None = None
    ood_detector: OODDetector | None = None
    training_hashes: frozenset[str] = frozenset()
    temperature: float = 1.0
    from_logits: bool = True
    review_thresholds: ReviewThresholds | None = None

    @property
    def weights(self) -> list[keras.Variable]:
        encoder_weights = self.encoder.optimized_model.weights if self.encoder else []
        return [*encoder_weights, *self.head.weights]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input of `predict_in_graph`."""
        return self.framing.shape if self.framing else self.head.layers[0].input_shape[1:]

    def predict_in_graph(self, inputs: tf.Tensor) -> Outputs:
        """Return `OUTPUT_NAMES` and others, for cropped float32 pixels or vectors."""
        encoded = self.encoder.encode_in_graph(inputs) if self.encoder else inputs
        return self.run_head_in_graph(encoded)

    def run_head_in_graph(self, inputs: tf.Tensor) -> Outputs:
        """As `predict_in_graph`, for the encoder's output if there is an encoder.

        If the head is F and C, `features` is C's input, and `embedding` is what novelty is
        computed from: the encoder's output, or else `features`.
        """
        outputs = predict_batch(self.head, inputs, self.from_logits, temperature=self.temperature)
        if "features" in outputs:
            outputs["features"] = _flatten(outputs["features"])
            outputs["embedding"] = _flatten(inputs) if self.encoder else outputs["features"]
        outputs |= self._detect_ood(outputs)
        if self.review_thresholds:
            outputs["review"] = self.review_thresholds.apply(
                outputs["probabilities"], outputs["unknown"], self.class_names, keras.ops
            )
        return outputs

    def _detect_ood(self, outputs: Outputs) -> Outputs:
        if self.ood_detector is None:
            novelty = tf.zeros_like(outputs["uncertainty"])
            return {"novelty": novelty, "unknown": novelty > 0}
        detector = self.ood_detector
        novelty = compute_novelty(outputs["embedding"], detector.mean_, self._references, keras.ops)
        return {"novelty": novelty, "unknown": novelty > detector.threshold_}

    def run_head(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Run `run_head_in_graph` in batches, on inputs as `stages.encode` returns them."""
        if not len(inputs):
            specs = self._compiled_head.structured_outputs
            return {name: np.zeros((0, *spec.shape[1:])) for name, spec in specs.items()}
        batches = iterate_model_inputs(inputs, None if self.encoder else self.framing)
        return run_batches(lambda batch: self._compiled_head(tf.constant(batch)), batches)

    def to_keras(self) -> keras.Sequential:
        """Return a model from cropped pixels, or vectors, to logits: [encoder,] F, C."""
        *body, last = [self.encoder.model, *self.head.layers] if self.encoder else self.head.layers
        if self.temperature != 1:
            scale = keras.layers.Rescaling(1 / self.temperature)
            layers = [keras.Input(last.input_shape[1:]), last, scale]
            last = keras.Sequential(layers, name=schemas.CALIBRATED_LAYER)
        return keras.Sequential([keras.Input(self.input_shape), *body, last])

    @functools.cached_property
    def digest(self) -> str:
        """A digest of everything that determines a prediction."""
        layers = [layer for stage in self.head.layers for layer in getattr(stage, "layers", [])]
        scales = [layer.scale for layer in layers if isinstance(layer, keras.layers.Rescaling)]
        encoder = self.encoder and self.encoder.cache_name
        framing = self.framing and schemas.FRAMING.dump(self.framing)
        settings = [self.class_names, framing, self.from_logits, scales, encoder, self.temperature]
        detector = self.ood_detector.get_state().values() if self.ood_detector else ()
        text = np.array(json.dumps(settings, default=str))
        return compute_digest(text, *self.head.get_weights(), *detector)

    @functools.cached_property
    def _references(self) -> tf.Tensor:
        assert self.ood_detector
        with tf.init_scope():  # One tensor, which an export stores once for all of its signatures.
            return tf.constant(self.ood_detector.reference_embeddings_.T)

    @functools.cached_property
    def _compiled_head(self) -> Any:
        shape = [self.encoder.feature_dimension] if self.encoder else self.input_shape
        function = tf.function(self.run_head_in_graph, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([None, *shape]))


def _flatten(features: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(features, [-1, features.shape[1:].num_elements()]), tf.float32)
