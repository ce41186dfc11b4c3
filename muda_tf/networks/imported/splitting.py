"""Splits a Sequential or functional classifier at its head, at any depth of nesting."""

from typing import Any, NamedTuple

import keras

from muda_tf.errors import UserError
from muda_tf.layers.hooks import list_layers

_HEAD_CLASSES = keras.layers.Dense, keras.layers.Conv2D


class ModelSplit(NamedTuple):
    """The model is `backbone`, `head` and each of `tail` in sequence, on its own layers."""

    backbone: keras.Model
    head: keras.Layer
    tail: list[keras.Model]


class _Call(NamedTuple):
    operation: Any
    inputs: Any
    outputs: Any


def split_at_head(model: keras.Model) -> ModelSplit:
    """Split at the last Dense or Conv2D layer, which computes the class scores.

    Raises:
        UserError: If there is no such layer, or the output does not depend on it alone.
    """
    inputs, calls, outputs = _trace_calls(model)
    head_call = next((call for call in reversed(calls) if _contains_head(call.operation)), None)
    if head_call is None:
        raise UserError(f"The model {model.name!r} needs a Dense or Conv2D layer to score classes.")
    tail = _build_tail(head_call, outputs)
    if isinstance(head_call.operation, _HEAD_CLASSES):
        return ModelSplit(_build_submodel(inputs, head_call.inputs), head_call.operation, tail)
    inner = split_at_head(head_call.operation)
    return ModelSplit(
        _build_submodel(inputs, inner.backbone(head_call.inputs)), inner.head, inner.tail + tail
    )


def _contains_head(operation: Any) -> bool:
    return any(isinstance(layer, _HEAD_CLASSES) for layer in list_layers(operation))


def _build_submodel(inputs: Any, outputs: Any) -> keras.Model:
    return keras.Model(inputs, keras.layers.Identity()(outputs) if outputs is inputs else outputs)


def _build_tail(head: _Call, outputs: Any) -> list[keras.Model]:
    try:
        return [] if head.outputs is outputs else [keras.Model(head.outputs, outputs)]
    except ValueError as error:
        raise UserError(
            f"Part of the model's output bypasses its last layer, {head.operation.name!r}. Pass a "
            "model with one head, such as one member of an ensemble."
        ) from error


def _trace_calls(model: keras.Layer) -> tuple[Any, list[_Call], Any]:
    """Call the model's layers again, because a layer's `input` is only that of its first call."""
    calls = []

    def record_call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = operation(*args, **kwargs)
        calls.append(_Call(operation, args[0] if args else None, outputs))
        return outputs

    if isinstance(model, keras.Sequential):
        inputs = outputs = keras.Input(model.input_shape[1:], dtype=model.inputs[0].dtype)
        for layer in model.layers:
            outputs = record_call(layer, outputs)
        return inputs, calls, outputs
    if not isinstance(model, keras.Function):
        raise UserError(
            f"Cannot search {model.name!r}, a {type(model).__name__}, for the layer that "
            "scores the classes. End a Sequential or functional model with a Dense layer."
        )
    clone = keras.models.clone_model(
        model, clone_function=lambda layer: layer, call_function=record_call
    )
    return clone.input, calls, clone.outputs[0]
