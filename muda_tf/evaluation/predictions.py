"""A model's predictions on a set of inputs."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class Predictions:
    """N x K probabilities with dropout off, and the N MC-dropout uncertainties."""

    probabilities: np.ndarray
    uncertainty: np.ndarray

    @classmethod
    def from_outputs(cls, outputs: Mapping[str, np.ndarray]) -> Self:
        return cls(outputs["probabilities"], outputs["uncertainty"])

    @property
    def classes(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1)

    @property
    def confidence(self) -> np.ndarray:
        return self.probabilities.max(axis=1)

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(self.probabilities[indices], self.uncertainty[indices])
