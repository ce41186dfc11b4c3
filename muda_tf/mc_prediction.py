"""Probabilities and MC-dropout uncertainty for one batch, as a graph that every backend shares."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from muda_tf.layers.hooks import hook_layer_call, list_layers
from muda_tf.mc_dropout import enable_dropout_sampling, has_dropout, sample_with_shared_masks
from muda_tf.uncertainty import compute_uncertainty, softmax

MC_SAMPLES = 10


def predict_batch(
    model: keras.Model,
    inputs: Any,
    from_logits: bool = True,
    mc_samples: int = MC_SAMPLES,
    temperature: float = 1.0,
) -> dict[str, tf.Tensor]:
    """Return `probabilities` and `uncertainty` for a batch of `inputs`.

    A Sequential that ends in a model C also gives `features` (C's input) and its first stage's
    `embedding`. If that C has dropout, it alone is sampled, so a backbone runs once.
    `temperature` does not scale the samples: a high one would give the most confident images the
    highest uncertainty.
    """
    *body, head = _split_stages(model)
    stages = [inputs]
    for stage in body:
        stages.append(stage(stages[-1], training=False))
    outputs = head(stages[-1], training=False)
    sampled = (head, stages[-1]) if get_sampled_stage(model) is head else (model, inputs)
    return {
        "probabilities": softmax(outputs / temperature)
        if from_logits
        else tf.cast(outputs, tf.float32),
        "uncertainty": compute_uncertainty(
            sample_with_shared_masks(*sampled, mc_samples, from_logits)
        ),
        **({"features": stages[-1], "embedding": stages[1]} if body else {}),
    }


def get_sampled_stage(model: keras.Model) -> keras.Model:
    """Return the part of a model whose dropout gives its uncertainty."""
    head = _split_stages(model)[-1]
    return head if has_dropout(head) else model


@contextlib.contextmanager
def use_constant_masks(model: keras.Model) -> Iterator[None]:
    """Inside, `predict_batch` traces its dropout masks as constants, with no random operation."""
    stage = get_sampled_stage(model)
    masks: dict[keras.Layer, list[tf.Tensor]] = {
        layer: [] for layer in list_layers(stage) if isinstance(layer, keras.layers.Dropout)
    }

    def record_mask(
        drawn: list[Any], call: Callable[..., Any], inputs: Any, training: bool = False
    ) -> Any:
        if training:
            drawn.append(call(tf.ones_like(inputs), training=True))
        return inputs

    def apply_mask(drawn: Iterator[Any], _: Any, inputs: Any, training: bool = False) -> Any:
        return inputs * next(drawn) if training else inputs

    with contextlib.ExitStack() as stack, enable_dropout_sampling(stage):
        for layer, drawn in masks.items():
            stack.enter_context(hook_layer_call(layer, functools.partial(record_mask, drawn)))
        stage(tf.zeros([MC_SAMPLES, *stage.input_shape[1:]]), training=True)
    with contextlib.ExitStack() as stack:
        for layer, drawn in masks.items():
            hook = functools.partial(apply_mask, itertools.cycle(drawn))
            stack.enter_context(hook_layer_call(layer, hook))
        yield


def compile_prediction(model: keras.Model, **options: Any) -> Callable[[Any], dict[str, tf.Tensor]]:
    """Return `predict_batch` on this model, compiled once for all batch sizes."""
    compiled: dict[str, Any] = {}

    def get_batch_spec(part: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, *part.shape[1:]], part.dtype)

    def predict(inputs: Any) -> dict[str, tf.Tensor]:
        spec = keras.tree.map_structure(get_batch_spec, inputs)
        if repr(spec) not in compiled:
            compiled[repr(spec)] = tf.function(
                lambda x: predict_batch(model, x, **options),
                input_signature=[spec],
                autograph=False,
            )
        return compiled[repr(spec)](inputs)

    return predict


def are_logits(outputs: tf.Tensor) -> bool:
    """Return False for the outputs of a model that ends in a softmax."""
    values = tf.cast(outputs, tf.float32).numpy()
    if values.ndim < 2 or values.shape[-1] < 2:
        raise ValueError(
            f"Expected N x K outputs with K >= 2 classes. Received: shape={values.shape}."
        )
    return not (values.min() >= 0 and abs(values.sum(axis=-1) - 1).max() < 0.02)


def _split_stages(model: keras.Model) -> list[keras.Model]:
    last = model.layers[-1] if isinstance(model, keras.Sequential) else None
    return model.layers if isinstance(last, keras.Model) else [model]
