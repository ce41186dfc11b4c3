"""A Keras model as a flat list of calls, which can be split anywhere and run in parts."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from muda_tf.layers.hooks import hook_layer_call, list_layers


class Call(NamedTuple):
    """One application of a layer or an operation to symbolic tensors."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Any


@dataclasses.dataclass(frozen=True)
class CallGraph:
    """Calls in topological order from one tensor to another, on the model's own layers.

    A `keras.Model` cannot hold them, because layers of different nested models may share a name.
    """

    input: keras.KerasTensor
    calls: Sequence[Call]
    output: keras.KerasTensor

    @classmethod
    def trace(cls, model: keras.Model) -> Self:
        """Return the graph of a model with one input and one output, with nested models inlined."""
        calls = []

        def record_call(operation: Any, *args: Any, **kwargs: Any) -> Any:
            if is_graph_model(operation) and args:
                return call_layers(operation, args[0], record_call)
            kwargs.pop("training", None)
            calls.append(Call(operation, args, kwargs, operation(*args, **kwargs)))
            return calls[-1].outputs

        inputs = keras.Input(model.inputs[0].shape[1:])
        (outputs,) = keras.tree.flatten(call_layers(model, inputs, record_call))
        return cls(inputs, calls, outputs)

    def __call__(self, inputs: Any) -> Any:
        """Return the output in inference mode."""
        values = {id(self.input): keras.ops.convert_to_tensor(inputs)}
        for call in self.calls:
            _run_call(call, values)
        return values[id(self.output)]

    @property
    def layers(self) -> list[keras.Layer]:
        """The distinct layers at any depth."""
        nested = (layer for call in self.calls for layer in list_layers(call.operation))
        return list({id(layer): layer for layer in nested}.values())

    def split(self, index: int) -> tuple[Self, Self]:
        """Return the graphs before and from `calls[index]`, for an index of `find_boundaries`."""
        tensor = self.find_boundaries()[index]
        before, after = self.calls[:index], self.calls[index:]
        return type(self)(self.input, before, tensor), type(self)(tensor, after, self.output)

    def find_boundaries(self) -> dict[int, keras.KerasTensor]:
        """Return, by call index, the only earlier tensor that the remaining calls read."""
        boundaries, live_tensors = {}, {id(self.output): self.output}
        for index, call in reversed(list(enumerate(self.calls))):
            for tensor in _list_tensors(call.outputs):
                live_tensors.pop(id(tensor), None)
            live_tensors |= {id(t): t for t in _list_tensors([call.args, call.kwargs])}
            if len(live_tensors) == 1:
                (boundaries[index],) = live_tensors.values()
        return dict(sorted(boundaries.items()))

    def count_multiplications(self, inputs: np.ndarray) -> np.ndarray:
        """Return each call's multiply-accumulates per image: kernel size times output positions."""
        counts = np.zeros(len(self.calls))

        def count_layer(size: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            counts[index] += size * math.prod(outputs.shape[1:-1])
            return outputs

        values = {id(self.input): keras.ops.convert_to_tensor(inputs)}
        with contextlib.ExitStack() as hooks:
            for layer in self.layers:
                if size := get_kernel_size(layer):
                    counter = functools.partial(count_layer, size)
                    hooks.enter_context(hook_layer_call(layer, counter))
            for index in range(len(self.calls)):
                _run_call(self.calls[index], values)
        return counts


def get_kernel_size(layer: keras.Layer) -> int:
    """Return the number of kernel weights in the layer itself, excluding its sublayers."""
    kernels = (getattr(layer, name, None) for name in ("kernel", "pointwise_kernel"))
    return sum(math.prod(kernel.shape) for kernel in kernels if kernel is not None)


def is_graph_model(operation: Any) -> bool:
    """Return whether `operation` is a Sequential or functional model, whose calls are known."""
    return isinstance(operation, keras.Model) and isinstance(
        operation, keras.Sequential | keras.Function
    )


def call_layers(model: keras.Model, inputs: Any, call_function: Callable[..., Any]) -> Any:
    """Return the model's symbolic outputs, with `call_function(layer, ...)` for each call."""
    if isinstance(model, keras.Sequential):
        return functools.reduce(lambda x, layer: call_function(layer, x), model.layers, inputs)
    results: dict[int, Any] = {}

    def call_on_actual_inputs(operation: Any, *args: Any, **kwargs: Any) -> Any:
        """The clone is built on placeholders, so that it never validates the caller's graph."""
        placeholders = operation(*args, **kwargs)
        args, kwargs = _substitute_tensors((args, kwargs), results)
        outputs = call_function(operation, *args, **kwargs)
        keys = map(id, _list_tensors(placeholders))
        results.update(zip(keys, _list_tensors(outputs), strict=True))
        return placeholders

    placeholders = keras.tree.map_structure(
        lambda t: keras.Input(batch_shape=t.shape, dtype=t.dtype, name=t.name), model.input
    )
    if isinstance(inputs, dict) and isinstance(placeholders, dict):
        inputs = {name: inputs[name] for name in placeholders}
    results.update(zip(map(id, _list_tensors(placeholders)), _list_tensors(inputs), strict=True))
    clone = keras.models.clone_model(
        model, placeholders, clone_function=lambda layer: layer, call_function=call_on_actual_inputs
    )
    return _substitute_tensors(clone.output, results)


def inline_lambdas(model: keras.Model) -> keras.Model:
    """Return the model on the same weights, with each Lambda's function traced as operations."""

    def has_lambda(operation: Any) -> bool:
        return any(isinstance(layer, keras.layers.Lambda) for layer in list_layers(operation))

    def call_inlined(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, keras.layers.Lambda):
            return operation.call(*args)
        return (inline_lambdas(operation) if is_graph_model(operation) else operation)(
            *args, **kwargs
        )

    if not has_lambda(model):
        return model
    (tensor,) = model.inputs
    inputs = keras.Input(tensor.shape[1:], dtype=tensor.dtype, name=tensor.name)
    if not isinstance(model, keras.Sequential):
        inputs = keras.tree.pack_sequence_as(model.input, [inputs])
    return keras.Model(inputs, call_layers(model, inputs, call_inlined), name=model.name)


def _run_call(call: Call, values: dict[int, Any]) -> None:
    args, kwargs = _substitute_tensors((call.args, call.kwargs), values)
    if isinstance(call.operation, keras.Layer):
        kwargs = {**kwargs, "training": False}
    outputs = keras.tree.flatten(call.operation(*args, **kwargs))
    values.update(zip(map(id, keras.tree.flatten(call.outputs)), outputs, strict=True))


def _list_tensors(structure: Any) -> list[keras.KerasTensor]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, keras.KerasTensor)]


def _substitute_tensors(structure: Any, values: dict[int, Any]) -> Any:
    return keras.tree.map_structure(
        lambda leaf: values[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf, structure
    )
