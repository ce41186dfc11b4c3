"""The graph that TF Serving runs."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from muda_tf.data.graph_framing import crop_in_graph, resize_in_graph
from muda_tf.evaluation.result import OPTIONAL_OUTPUT_NAMES
from muda_tf.layers.hooks import list_layers
from muda_tf.networks.fitted_model import FittedModel, Outputs
from muda_tf.serving.decoding import decode_or_error, to_rgb


class Servable(tf.Module):
    """A model with decoding, resizing and class names around it.

    `served_names` gives the class ids. It holds all of the model's `class_names`, in any order,
    and any removed classes, whose probability is zero.
    """

    def __init__(self, model: FittedModel, served_names: Sequence[str]) -> None:
        super().__init__()
        # Only the variables are tracked, not the model, so that each weight is stored once.
        self.weights = [weight.value for weight in model.weights]
        column_indices = {name: column for column, name in enumerate(model.class_names)}
        columns = [column_indices.get(name, len(column_indices)) for name in served_names]

        # Some kernels fail on an empty batch, so it is padded. So is one image for a convolutional
        # network, for the reason given in `run_batches`.
        framing, min_batch_size = model.framing, 2 if _has_convolution(model) else 1

        @tf.function(autograph=False)  # Traced once, for both signatures.
        def predict(inputs: tf.Tensor) -> Outputs:
            row_count = tf.shape(inputs)[0]
            padding = tf.zeros([tf.maximum(min_batch_size - row_count, 0), *inputs.shape[1:]])
            outputs = model.predict_in_graph(tf.concat([inputs, padding], axis=0))
            padded = tf.pad(outputs["probabilities"][:row_count], [[0, 0], [0, 1]])
            probabilities = tf.gather(padded, columns, axis=1)
            class_id = tf.argmax(probabilities, axis=1)
            names = "uncertainty", "novelty", "unknown", *OPTIONAL_OUTPUT_NAMES
            return {
                "label": tf.gather(tf.constant(served_names), class_id),
                "class_id": class_id,
                "probabilities": probabilities,
                **{name: outputs[name][:row_count] for name in names if name in outputs},
            }

        self._predict = lambda inputs: predict(inputs)  # As an attribute, it would be saved twice.
        self._framing = framing
        self._frame_spec = framing and tf.TensorSpec(framing.shape)

    def trace_signatures(self, input_shape: Sequence[int]) -> dict[str, object]:
        """Return the concrete function of each signature, by name."""
        signatures: dict[str, tuple[Callable[..., Outputs], str, Sequence[int | None], tf.DType]]
        if self._framing is None:
            signatures = {"serving_default": (self._predict, "inputs", input_shape, tf.float32)}
        else:
            signatures = {
                "serving_default": (self._predict_from_bytes, "image_bytes", [], tf.string),
                "serving_pixels": (self._predict_from_pixels, "images", [None] * 3, tf.uint8),
            }
        return {
            key: tf.function(function, autograph=False).get_concrete_function(
                tf.TensorSpec([None, *shape], dtype, name)
            )
            for key, (function, name, shape, dtype) in signatures.items()
        }

    def _predict_from_bytes(self, image_bytes: tf.Tensor) -> Outputs:
        def decode(encoded: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            assert self._framing
            pixels, error = decode_or_error(
                encoded, self._framing.min_decode_size, self._framing.bit_depth
            )
            return self._apply_framing(pixels), error

        signature = self._frame_spec, tf.TensorSpec([], tf.string)
        inputs, errors = tf.map_fn(decode, image_bytes, fn_output_signature=signature)
        outputs, is_decoded = self._predict(inputs), errors == ""
        return {
            "label": tf.where(is_decoded, outputs["label"], ""),
            "class_id": tf.where(is_decoded, outputs["class_id"], tf.constant(-1, tf.int64)),
            "probabilities": tf.where(is_decoded[:, None], outputs["probabilities"], 0.0),
            "uncertainty": tf.where(is_decoded, outputs["uncertainty"], 1.0),
            "novelty": tf.where(is_decoded, outputs["novelty"], 0.0),
            "unknown": is_decoded & outputs["unknown"],
            **({"review": ~is_decoded | outputs["review"]} if "review" in outputs else {}),
            "error": errors,
        }

    def _predict_from_pixels(self, images: tf.Tensor) -> Outputs:
        inputs = tf.map_fn(
            lambda image: self._apply_framing(to_rgb(image)),
            images,
            fn_output_signature=self._frame_spec,
        )
        return {**self._predict(inputs), "error": tf.fill(tf.shape(images)[:1], "")}

    def _apply_framing(self, pixels: tf.Tensor) -> tf.Tensor:
        assert self._framing
        return crop_in_graph(
            self._framing, resize_in_graph(self._framing, tf.ensure_shape(pixels, [None, None, 3]))
        )


def _has_convolution(model: FittedModel) -> bool:
    parts = [model.head, *([model.encoder.optimized_model] if model.encoder else [])]
    types = keras.layers.Conv2D, keras.layers.DepthwiseConv2D, keras.layers.SeparableConv2D
    return any(isinstance(layer, types) for part in parts for layer in list_layers(part))
