"""Listing a model's layers at any depth, and intercepting their calls."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras


def list_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the model and all its nested layers. `Model.layers` stops at the first level."""
    layers: dict[int, keras.Layer] = {}
    pending: list[Any] = [model]
    while pending:
        item = pending.pop()
        if isinstance(item, keras.Layer) and id(item) not in layers:
            layers[id(item)] = item
            pending.extend(vars(item).values())
        elif isinstance(item, Mapping):
            pending.extend(item.values())
        elif isinstance(item, list | tuple):
            pending.extend(item)
    return list(layers.values())


class _CallHooks:
    """Replaces a layer's `call`. Hooks are per thread, since replicas trace in separate threads."""

    def __init__(self, layer: keras.Layer) -> None:
        self.call, self.instance_call = layer.call, vars(layer).get("call")
        self.wrappers: list[tuple[int, Callable[..., Any]]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.call
        for thread, wrapper in self.wrappers:
            if thread == threading.get_ident():
                call = functools.partial(wrapper, call)
        return call(*args, **kwargs)


@contextlib.contextmanager
def hook_layer_call(layer: keras.Layer, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this context and thread, the layer's `call(...)` becomes `wrapper(call, ...)`."""
    attributes, entry = vars(layer), (threading.get_ident(), wrapper)
    if not isinstance(attributes.get("call"), _CallHooks):
        attributes["call"] = _CallHooks(layer)
    hooks = attributes["call"]
    hooks.wrappers.append(entry)
    try:
        yield
    finally:
        hooks.wrappers.remove(entry)
        if not hooks.wrappers:
            del attributes["call"]
            if hooks.instance_call:
                attributes["call"] = hooks.instance_call
