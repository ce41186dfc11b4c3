"""The two uses of Keras's private API, for which Keras 3.15 has no public equivalent."""

from typing import Any

import keras


class SelfBuildingModel(keras.Model):
    """A model whose `fit` builds it. Keras's build from a first batch fails on several workers."""

    def _maybe_symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        pass


def get_variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """Return the optimiser's index of `variable`, which may be one replica's copy."""
    return optimizer._get_variable_index(variable)
