"""A user's Keras classifier, whose weights can be trained."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from muda_tf.data.framing import Framing
from muda_tf.errors import UserError
from muda_tf.layers.hooks import list_layers
from muda_tf.layers.weights import assign_weights
from muda_tf.networks.imported.base import ImportedModel
from muda_tf.networks.imported.compilation import compile_graph
from muda_tf.networks.imported.graph import CallGraph, get_kernel_size, is_graph_model
from muda_tf.networks.imported.loading import copy_model
from muda_tf.networks.imported.preprocessing import (
    DEFAULT_IMAGE_SIZE,
    InputLayout,
    Preprocessing,
    format_pixel_scale,
)
from muda_tf.networks.model_files import save_model
from muda_tf.storage.files import compute_digest

# Standardised pixels are within about 3 of zero.
_MAX_NORMALIZED_VALUE = 10.0


class ImportedKerasModel(ImportedModel):
    """A Sequential or functional model with one image input and one output.

    Args:
        model: A model that this instance owns.

    Attributes:
        model: In the user's dtype policies. It is never trained.

    Raises:
        UserError: If the model is not an image classifier.
    """

    suffix = ".keras"

    def __init__(self, model: keras.Model) -> None:
        _validate_signature(model)
        self.model, self.layout = model, InputLayout.from_shape(model.inputs[0].shape[1:])
        # A keras-hub task applies its preprocessor in `predict`, outside its graph.
        self._converter = getattr(getattr(model, "preprocessor", None), "image_converter", None)

    @property
    def framing(self) -> Framing:
        image_size = getattr(self._converter, "image_size", None)
        return self.layout.get_framing(max(image_size or [DEFAULT_IMAGE_SIZE]))

    @property
    def num_classes(self) -> int:
        return max(2, self.model.outputs[0].shape[-1])

    @property
    def is_trainable(self) -> bool:
        """Whether the model has kernels, and none of them is quantised."""
        layers = list_layers(self.model)
        is_quantized = any(layer.quantization_mode for layer in layers)
        return not is_quantized and any(map(get_kernel_size, layers))

    @functools.cached_property
    def digest(self) -> str:
        return compute_digest(*self.model.get_weights())

    @functools.cached_property
    def declared_pixel_scale(self) -> str | None:  # type: ignore[override]
        if self._converter:
            scale, offset = self._converter.scale, self._converter.offset
            return format_pixel_scale(scale or 1.0, offset or 0.0)
        return "0-255" if self._normalizes_raw_pixels() else None

    @functools.cached_property
    def multiplication_counts(self) -> np.ndarray:
        """The multiply-accumulates per image of each call in the model's `CallGraph`."""
        return self._graph.count_multiplications(self._create_black_and_white_inputs())

    def copy_for_training(self) -> keras.Model:
        """Return a copy in float32, which LiteRT converts and a CPU computes fastest."""
        copy = copy_model(self.model, as_float32=True)
        for layer in list_layers(copy):
            if type(layer) is keras.layers.Conv2D and layer.groups > 1 == layer.kernel.shape[2]:
                layer.convolution_op = functools.partial(_convolve_depthwise, layer)
        return copy

    def create_drop_in(self, trained_copy: keras.Model) -> keras.Model:
        """Return the user's architecture, dtypes and `trainable` flags, with new weights."""
        drop_in = copy_model(self.model)
        assign_weights(drop_in, trained_copy.get_weights())
        return drop_in

    def run_batch(self, inputs: np.ndarray) -> np.ndarray:
        return self._compiled_graph(inputs)

    def save(self, path: Path) -> None:
        save_model(self.model, path)

    @functools.cached_property
    def _graph(self) -> CallGraph:
        return CallGraph.trace(self.copy_for_training())

    @functools.cached_property
    def _compiled_graph(self) -> Callable[[np.ndarray], np.ndarray]:
        shape = self._create_black_and_white_inputs().shape[1:]
        return compile_graph(self._graph, shape, self.framing)

    def _create_black_and_white_inputs(self) -> np.ndarray:
        pixels = np.stack([np.full(self.framing.shape, value, np.float32) for value in (0, 255)])
        return np.asarray(self.layout.convert_pixels(pixels, Preprocessing("0-255")))

    def _normalizes_raw_pixels(self) -> bool:
        """Whether the calls before the first trained layer shrink or centre the range [0, 255]."""
        for index, call in enumerate(self._graph.calls):
            layers = list_layers(call.operation)
            if any(get_kernel_size(layer) or hasattr(layer, "moving_mean") for layer in layers):
                prefix = CallGraph(self._graph.input, self._graph.calls[:index], call.args[0])
                break
        else:
            return False
        if not isinstance(prefix.output, keras.KerasTensor):
            return False
        black, white = np.asarray(prefix(self._create_black_and_white_inputs()))
        low, high = float(black.mean()), float(white.mean())
        is_centred = abs(low + high) < (high - low) / 2
        return high > low and (is_centred or max(-low, high) < _MAX_NORMALIZED_VALUE)


def _convolve_depthwise(layer: keras.layers.Conv2D, inputs: Any, kernel: Any) -> Any:
    """Keras runs a grouped convolution through XLA, which is many times slower on a CPU."""
    kernel = keras.ops.reshape(kernel, [*layer.kernel_size, layer.groups, -1])
    options = layer.strides, layer.padding, layer.data_format, layer.dilation_rate
    return keras.ops.depthwise_conv(inputs, kernel, *options)


def _validate_signature(model: keras.Model) -> None:
    if not is_graph_model(model):
        raise UserError(
            f"The model {model.name!r} is a subclass of keras.Model, whose layers have no known "
            "order. Pass it to muda_tf.adapt as an object, or export it as a SavedModel."
        )
    for role, tensors in (("inputs", model.inputs), ("outputs", model.outputs)):
        if len(tensors) != 1:
            raise UserError(
                f"The model has {len(tensors)} {role}. Pass a keras.Model from the image to the "
                "class scores only."
            )
    if len(shape := model.outputs[0].shape) != 2:
        raise UserError(
            f"The layer {model.layers[-1].name!r} has output shape {shape}. Expected (batch, "
            "classes). Pass a classifier, including its head."
        )
