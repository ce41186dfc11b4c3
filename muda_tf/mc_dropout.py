"""Running any Keras model with dropout on and BatchNorm in inference mode."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from muda_tf.layers.hooks import hook_layer_call, list_layers
from muda_tf.uncertainty import softmax

_DROPOUT_LAYERS = (keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout)


def has_dropout(model: keras.Layer) -> bool:
    """Return whether the model has a dropout layer, recurrent dropout or a custom random layer."""
    return any(_is_dropout(layer) for layer in list_layers(model))


def _is_dropout(layer: keras.Layer) -> bool:
    if isinstance(layer, _DROPOUT_LAYERS):
        return layer.rate > 0
    if _is_augmentation(layer):
        return False
    if type(layer).__module__.startswith("keras."):
        rates = (getattr(layer, name, 0) for name in ("dropout", "recurrent_dropout"))
        return any(isinstance(rate, float) and rate > 0 for rate in rates)
    return any(isinstance(value, keras.random.SeedGenerator) for value in vars(layer).values())


def _is_augmentation(layer: keras.Layer) -> bool:
    """Return whether this is a Keras noise or augmentation layer, which perturbs only inputs."""
    is_preprocessing = any(".preprocessing." in base.__module__ for base in type(layer).__mro__)
    has_training_argument = "training" in inspect.signature(type(layer).call).parameters
    return isinstance(layer, keras.layers.GaussianNoise) or (
        is_preprocessing and has_training_argument
    )


def get_seed_states(model: keras.Layer) -> list[keras.Variable]:
    """Return the (seed, counter) variable of each random layer."""
    return [variable for variable in model.variables if variable.name == "seed_generator_state"]


@contextlib.contextmanager
def enable_dropout_sampling(model: keras.Layer, seed: int | tf.Tensor = 0) -> Iterator[None]:
    """In this context, `training=True` draws dropout masks from `seed` and updates no variable.

    `training=True` alone would also normalise by the batch and augment the inputs.
    """
    states = [
        (state, tf.stack([tf.cast(index, state.dtype), tf.cast(seed, state.dtype)]))
        for index, state in enumerate(get_seed_states(model))
    ]
    with restrict_training_to_dropout(model), keras.StatelessScope(state_mapping=states):
        yield


def restrict_training_to_dropout(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """In this context, BatchNorm and augmentation layers run with `training=False`."""
    return _force_inference_mode(
        layer
        for layer in list_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) or _is_augmentation(layer)
    )


def disable_dropout(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """In this context, dropout layers run with `training=False`."""
    return _force_inference_mode(
        layer for layer in list_layers(model) if isinstance(layer, _DROPOUT_LAYERS)
    )


@contextlib.contextmanager
def _force_inference_mode(layers: Iterable[keras.Layer]) -> Iterator[None]:
    def call_for_inference(call: Callable[..., Any], inputs: Any, *_: Any, **kwargs: Any) -> Any:
        return call(inputs, **{**kwargs, "training": False})

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(hook_layer_call(layer, call_for_inference))
        yield


def sample_with_shared_masks(
    model: keras.Layer, inputs: Any, count: int, from_logits: bool = True
) -> tf.Tensor:
    """Return `count` x N x K probabilities, from fixed dropout masks that every row shares.

    A row's result is therefore independent of the rest of its batch.
    """

    def sample_row(row: Any) -> tf.Tensor:
        copies = keras.tree.map_structure(lambda part: tf.stack([part] * count), row)
        with enable_dropout_sampling(model):
            return model(copies, training=True)

    outputs = tf.transpose(tf.vectorized_map(sample_row, inputs, warn=False), [1, 0, 2])
    return softmax(outputs) if from_logits else tf.cast(outputs, tf.float32)
