"""The similarities among the sampled target images."""

import dataclasses
from typing import Self

import numpy as np

from muda_tf.estimators.members import compute_scale
from muda_tf.estimators.neighbours import find_nearest_neighbours, normalize_rows, spread_labels

_SPREADING_ITERATIONS = 3


@dataclasses.dataclass(frozen=True)
class TargetGraph:
    """The structure of the target sample in every backbone's features, which needs no labels.

    Attributes:
        kernel: N x N mean cosine similarities.
        neighbours: The indices of each image's nearest neighbours.
    """

    kernel: np.ndarray
    neighbours: np.ndarray

    @classmethod
    def build(cls, features: list[np.ndarray], neighbour_count: int) -> Self:
        blocks = [normalize_rows((x - x.mean(axis=0)) / compute_scale(x)) for x in features]
        joint = np.concatenate(blocks, axis=1) / np.float32(len(blocks) ** 0.5)
        count = min(neighbour_count, len(joint) - 1)
        neighbours = find_nearest_neighbours(joint, count) if count else np.zeros((1, 1), int)
        return cls(joint @ joint.T, neighbours)

    def build_regressor(self, indices: np.ndarray, penalty: float) -> np.ndarray:
        """Return the matrix from values at `indices` to each image's kernel ridge prediction.

        An image's own value never enters its prediction, so a wrong label cannot confirm itself.
        """
        identity = np.eye(len(indices), dtype=np.float32)
        inverse = np.linalg.inv(self.kernel[np.ix_(indices, indices)] + penalty * identity)
        regressor = self.kernel[:, indices] @ inverse
        regressor[indices] = identity - inverse / inverse.diagonal()[:, None]
        return regressor

    def smooth(self, values: np.ndarray, alpha: float) -> np.ndarray:
        return spread_labels(values, self.neighbours, alpha, _SPREADING_ITERATIONS)

    def measure_cut(self, labels: np.ndarray) -> float:
        """Return the fraction of the edges to neighbours that join two different `labels`."""
        return float(np.mean(labels[self.neighbours] != labels[:, None]))
