"""What the estimators share: parameters are dataclass fields, and fitted state ends in `_`."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from muda_tf.errors import UserError, translate_read_errors
from muda_tf.storage.run_directory import save_arrays
from muda_tf.storage.schemas import Schema


@dataclasses.dataclass(eq=False)
class Estimator:
    """An object whose `fit` returns a fitted copy, so that a recipe's instance never changes."""

    schema: ClassVar[Schema]

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the fitted state, by stored key."""
        return {key: np.asarray(value) for key, value in self.schema.dump(self).items()}

    def with_state(self, state: Mapping[str, np.ndarray]) -> Self:
        """Return a copy with the fitted state that `get_state` returned."""
        attributes = self.schema.rename(state)
        return self._with_fitted(
            **{n: v.item() if v.ndim == 0 else v for n, v in attributes.items()}
        )

    def _with_fitted(self, **attributes: object) -> Self:
        fitted = copy.copy(self)
        vars(fitted).update(attributes)
        return fitted


def save_estimators(estimators: Mapping[str, Estimator], path: Path, **arrays: np.ndarray) -> None:
    """Write the fitted state of named estimators, and further `arrays`, to one .npz file."""
    states = {name: estimator.get_state() for name, estimator in estimators.items()}
    save_arrays(
        {f"{n}/{key}": v for n, state in states.items() for key, v in state.items()} | arrays, path
    )


def load_estimators(estimators: Mapping[str, Estimator], path: Path) -> dict[str, Any] | None:
    """Return fitted copies of `estimators`, or None if the file is missing or damaged."""
    with contextlib.suppress(UserError), translate_read_errors(path), np.load(path) as arrays:
        return {
            name: estimator.with_state(
                {k: arrays[f"{name}/{k}"] for k in estimator.schema.attributes}
            )
            for name, estimator in estimators.items()
        }
    return None
