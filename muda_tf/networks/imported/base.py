"""The interface that every model format implements."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.special import softmax

from muda_tf.data.batches import iterate_model_inputs, run_batches
from muda_tf.data.framing import Framing
from muda_tf.errors import UserError, get_first_line
from muda_tf.networks.imported.preprocessing import InputLayout, Preprocessing

MIN_PROBABILITY = 1e-30
_PREFERRED_OUTPUT_NAMES = "logits", "probabilities"


class ImportedModel(abc.ABC):
    """A user's classifier with one image input, as a function from images to class scores.

    Attributes:
        suffix: That of the path which `save` takes.
        layout: The input tensor.
        declared_pixel_scale: The scale that the model's own preprocessing implies, if it has any.
    """

    suffix: str
    layout: InputLayout
    declared_pixel_scale: str | None = None

    @abc.abstractmethod
    def run_batch(self, inputs: np.ndarray) -> np.ndarray:
        """Return the N x K outputs for float32 inputs in `layout`."""

    @abc.abstractmethod
    def save(self, path: Path) -> None:
        """Atomically write a copy that `import_model` loads."""

    @property
    @abc.abstractmethod
    def digest(self) -> str:
        """A digest of the weights, which `save` preserves."""

    @property
    def framing(self) -> Framing:
        """The images that `predict_logits` takes."""
        return self.layout.get_framing()

    @property
    def num_classes(self) -> int:
        """Two for a single output unit, which scores the second class."""
        return max(2, self._probe_outputs.shape[1])

    @property
    def is_trainable(self) -> bool:
        """Whether a run can write a drop-in replacement."""
        return False

    @property
    def outputs_probabilities(self) -> bool:
        """Whether the model ends in a softmax or a sigmoid, and not in logits."""
        return are_probabilities(self._probe_outputs)

    def predict_logits(
        self, images: np.ndarray, preprocessing: Preprocessing, bit_depth: int | None = None
    ) -> np.ndarray:
        """Return N x `num_classes` logits, for paths or for images that `framing` has resized.

        `bit_depth` is that of the run's `Framing`, and applies to paths.
        """

        def predict_batch(pixels: np.ndarray) -> np.ndarray:
            return self.run_batch(np.asarray(self.layout.convert_pixels(pixels, preprocessing)))

        if not len(images):
            return np.zeros((0, self.num_classes), np.float32)
        framing = dataclasses.replace(self.framing, bit_depth=bit_depth)
        outputs = run_batches(predict_batch, iterate_model_inputs(images, framing))
        return convert_to_logits(outputs, self.outputs_probabilities)

    def predict_probabilities(self, images: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
        """Return the softmax of `predict_logits`."""
        return softmax(self.predict_logits(images, preprocessing), axis=1)

    @functools.cached_property
    def _probe_outputs(self) -> np.ndarray:
        """Outputs for noise of both signs and several magnitudes, which moves logits off [0, 1]."""
        noise = np.random.default_rng(0).normal(size=(6, *self.framing.shape))
        noise *= np.reshape([1, -1, 10, -10, 255, -255], (-1, 1, 1, 1))
        inputs = self.layout.convert_pixels(noise.astype(np.float32), Preprocessing("0-255"))
        try:
            outputs = self.run_batch(np.asarray(inputs))
        except Exception as error:  # Each runtime has its own exception types.
            raise UserError(
                f"The model fails on inputs of shape {tuple(inputs.shape)}: {get_first_line(error)}"
            ) from error
        if outputs.ndim != 2 or len(outputs) != len(noise):
            raise UserError(
                f"The model's output has shape {outputs.shape} for {len(noise)} images. Expected "
                "(batch, classes). Pass a classifier, including its head."
            )
        return outputs


def are_probabilities(outputs: np.ndarray) -> bool:
    """Return whether all finite `outputs` are in [0, 1].

    Raises:
        UserError: If they are, but are independent scores that do not sum to 1.
    """
    outputs = outputs[np.isfinite(outputs).all(axis=1)]
    if not (len(outputs) and outputs.min() >= 0 and outputs.max() <= 1):
        return False
    if outputs.shape[1] > 1 and not np.allclose(outputs.sum(axis=1), 1, atol=0.02):
        raise UserError(
            "The model's class scores are in [0, 1] but do not sum to 1, as in multi-label "
            "classification. If each image has one class, end the model in a softmax or in logits."
        )
    return True


def convert_to_logits(outputs: np.ndarray, from_probabilities: bool) -> np.ndarray:
    """Return finite logits for two or more classes. A non-finite row becomes uniform."""
    outputs = outputs.astype(np.float32)
    if outputs.shape[1] == 1:
        outputs = np.hstack([1 - outputs if from_probabilities else 0 * outputs, outputs])
    logits = np.log(np.maximum(outputs, MIN_PROBABILITY)) if from_probabilities else outputs
    return np.where(np.isfinite(logits).all(axis=1, keepdims=True), logits, 0)


def select_output_name(shapes: Mapping[str, Sequence[object] | None]) -> str:
    """Return which of a graph's floating-point outputs has the class scores.

    Raises:
        UserError: If no output, or more than one, could be (batch, classes).
    """
    names = [name for name, shape in shapes.items() if not shape or len(shape) == 2]
    names = [name for name in _PREFERRED_OUTPUT_NAMES if name in names][:1] or names
    if len(names) != 1:
        raise UserError(
            "Expected one floating-point output of shape (batch, classes), or one named 'logits' "
            f"or 'probabilities'. Received: {dict(shapes)}."
        )
    return names[0]


class ImportedGraph(ImportedModel):
    """A serialised inference graph, whose weights cannot be trained.

    Args:
        input_shape: Including the batch dimension, which an export may have fixed.
        input_dtype: Floating point, or uint8 for a graph that takes raw pixels.
    """

    def __init__(self, input_shape: Sequence[int | None], input_dtype: np.dtype) -> None:
        if input_dtype.kind != "f" and input_dtype != np.uint8:
            raise UserError(
                f"The model's input has dtype {input_dtype}. Export it with an input of decoded "
                "pixels, as float32 or uint8."
            )
        self.layout = InputLayout.from_shape(input_shape[1:])
        self.declared_pixel_scale = "0-255" if input_dtype == np.uint8 else None
        self._batch_size, self._input_dtype = input_shape[0], input_dtype

    @abc.abstractmethod
    def run_graph(self, inputs: np.ndarray) -> np.ndarray:
        """Return the outputs for a batch of the graph's own dtype and batch size."""

    def run_batch(self, inputs: np.ndarray) -> np.ndarray:
        if self._input_dtype == np.uint8:
            inputs = np.clip(np.round(inputs), 0, 255)
        batch_size = self._batch_size or len(inputs)
        padded_count = -(-len(inputs) // batch_size) * batch_size
        padded = np.resize(inputs, (padded_count, *inputs.shape[1:])).astype(self._input_dtype)
        batches = np.split(padded, padded_count // batch_size)
        return np.concatenate([self.run_graph(batch) for batch in batches])[: len(inputs)]
