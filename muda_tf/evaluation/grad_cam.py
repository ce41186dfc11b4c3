"""Grad-CAM (Selvaraju et al., ICCV 2017) for any Keras classifier of channels-last images."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from muda_tf.backbones.registry import find_transformer_blocks
from muda_tf.errors import UserError
from muda_tf.layers.hooks import hook_layer_call, list_layers

Observer = Callable[[keras.Layer, Any], None]


class MissingFeatureMapError(UserError):
    """The model has no layer with spatial output."""


@dataclasses.dataclass(frozen=True)
class Explanation:
    """N classes, and for each an H x W heatmap whose maximum is 1, unless it is all zero."""

    classes: np.ndarray
    heatmaps: np.ndarray


def grad_cam(
    model: keras.Model,
    images: Any,
    classes: np.ndarray | None = None,
    layer: keras.Layer | str | None = None,
) -> Explanation:
    """Return a heatmap of the regions of each image that raise the score of a class.

    Args:
        model: From N x H x W x C images to a score for each class. It may be frozen or nested.
        images: As the model takes them.
        classes: The class to explain for each image; by default the predicted one.
        layer: The layer, or its name, whose output to weight: a feature map or a token sequence.
            By default the last feature map, or the input of a ViT's or DINOv2's last block.

    Raises:
        MissingFeatureMapError: If the scores depend on no such layer.
        UserError: If the model does not contain `layer`.
    """
    recorded = ForwardPass(model, images, layer)
    scores = recorded.outputs
    classes = np.argmax(scores, axis=1) if classes is None else np.asarray(classes)
    selector = tf.one_hot(classes, scores.shape[1], dtype=scores.dtype)
    return Explanation(classes, recorded.compute_heatmaps(selector))


def compute_score_gradients(
    head: keras.Model, embeddings: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Return the gradient of `head`'s score for each of `classes`, with respect to its input."""
    inputs = tf.constant(embeddings, tf.float32)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        scores = tf.gather(head(inputs, training=False), classes, batch_dims=1)
    return tape.gradient(scores, inputs).numpy()


class ForwardPass:
    """One call of a model, recorded from its feature map on. The arguments are `grad_cam`'s.

    Heads that share an encoder can share its pass, by way of `compute_score_gradients`.
    """

    def __init__(
        self, model: keras.Model, images: Any, layer: keras.Layer | str | None = None
    ) -> None:
        images = tf.cast(images, tf.float32)
        self._image_size, self._features = images.shape[1:3], None
        self._tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with self._tape, _observe_features(model, layer, self._restart_recording):
            self.outputs = model(images, training=False)
        if self._features is None:
            raise MissingFeatureMapError(
                "Grad-CAM needs a feature map or patch tokens; this model computes neither."
            )

    def compute_heatmaps(self, output_gradients: Any) -> np.ndarray:
        """Return N x H x W heatmaps of the score that has these gradients at `outputs`."""
        upstream, size = tf.cast(output_gradients, self.outputs.dtype), self._image_size
        gradients = self._tape.gradient(self.outputs, self._features, upstream)
        if gradients is None:
            raise MissingFeatureMapError(
                "The scores have no gradient at that layer. Name another `layer`."
            )
        weights = tf.reduce_mean(_to_grid(gradients, size), axis=(1, 2), keepdims=True)
        weighted = tf.reduce_sum(weights * _to_grid(self._features, size), axis=-1, keepdims=True)
        maps = tf.image.resize(tf.nn.relu(weighted), size)[..., 0]
        return tf.math.divide_no_nan(maps, tf.reduce_max(maps, axis=(1, 2), keepdims=True)).numpy()

    def _restart_recording(self, _: keras.Layer, features: Any) -> None:
        """Only the last feature map is explained, and no gradient flows to earlier operations."""
        self._tape.reset()
        self._tape.watch(features)
        self._features = features


def _to_grid(values: tf.Tensor, size: tf.TensorShape) -> tf.Tensor:
    """Return a feature map unchanged, or patch tokens as a map, without the prefix tokens."""
    values = tf.cast(values, tf.float32)
    if values.shape.rank == 4:
        return values
    if values.shape.rank != 3:
        raise MissingFeatureMapError(
            f"Expected a feature map or tokens at `layer`. Received: shape {values.shape}."
        )
    (batch_size, token_count, channels), (height, width) = values.shape, size
    rows = math.isqrt(token_count * height // width)
    columns = rows * width // height
    return tf.reshape(values[:, -rows * columns :], [batch_size, rows, columns, channels])


def _observe_features(
    model: keras.Model, layer: keras.Layer | str | None, observer: Observer
) -> contextlib.AbstractContextManager[None]:
    if layer is not None:
        return observe_layers([find_layer(model, layer)], on_output=observer)
    if blocks := find_transformer_blocks(model):
        # A head on the class token gives the last block's output patches no gradient.
        return observe_layers(blocks[-1:], on_input=observer)

    def observe_feature_map(layer: keras.Layer, output: Any) -> None:
        is_map = tf.is_tensor(output) and len(output.shape) == 4 and min(output.shape[1:3]) > 1
        if is_map and not isinstance(layer, keras.layers.Cropping2D):  # A crop omits positions.
            observer(layer, output)

    return observe_layers(_list_layers_outside_attention(model), on_output=observe_feature_map)


def _list_layers_outside_attention(model: keras.Model) -> list[keras.Layer]:
    """Attention's inner tensors also have rank 4, but are not feature maps."""
    layers = list_layers(model)
    types = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
    inner = [part for layer in layers if isinstance(layer, types) for part in list_layers(layer)]
    return [layer for layer in layers if layer not in inner]


def find_layer(model: keras.Model, requested: keras.Layer | str) -> keras.Layer:
    """Return a layer, given as itself or by name, at any depth, or raise `UserError`."""
    for layer in list_layers(model):
        if layer is requested or layer.name == requested:
            return layer
    raise UserError(f"The model has no layer {getattr(requested, 'name', requested)!r}.")


@contextlib.contextmanager
def observe_layers(
    layers: Iterable[keras.Layer],
    on_input: Observer = lambda *_: None,
    on_output: Observer = lambda *_: None,
) -> Iterator[None]:
    """In this context, pass each eager call's first input and its output to the observers.

    Cutting the graph at a layer would not reach into nested or subclassed models.
    """

    def observe_call(
        layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        on_input(layer, keras.tree.flatten([args, list(kwargs.values())])[0])
        output = call(*args, **kwargs)
        on_output(layer, output)
        return output

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(hook_layer_call(layer, functools.partial(observe_call, layer)))
        yield
