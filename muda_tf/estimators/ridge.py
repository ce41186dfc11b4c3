"""Weighted ridge regression with closed-form leave-one-out predictions."""

from typing import NamedTuple

import numpy as np


class RidgeFit(NamedTuple):
    """The D x K `kernel`, and each row's prediction by the model fitted without that row."""

    kernel: np.ndarray
    held_out: np.ndarray


def fit_ridge(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float
) -> RidgeFit:
    """Minimise the squared error under positive row `weights`, plus `penalty` times the norm."""
    roots = np.sqrt(weights, dtype=np.float32)[:, None]
    rows, values = features * roots, targets.astype(np.float32) * roots
    count, dimension = rows.shape
    if count <= dimension:
        inverse = np.linalg.inv(rows @ rows.T + penalty * np.eye(count, dtype=np.float32))
        dual = inverse @ values
        return RidgeFit(rows.T @ dual, (values - dual / inverse.diagonal()[:, None]) / roots)
    inverse = np.linalg.inv(rows.T @ rows + penalty * np.eye(dimension, dtype=np.float32))
    kernel, leverage = inverse @ (rows.T @ values), np.sum(rows @ inverse * rows, axis=1)[:, None]
    return RidgeFit(kernel, (rows @ kernel - leverage * values) / (1 - leverage) / roots)


def compute_balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Return row weights that sum to 1, with an equal share for each class that is present."""
    counts = np.bincount(labels)
    return 1 / counts[labels] / np.count_nonzero(counts)


def encode_centred(labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Return one-hot rows less their mean, the regression targets of a classifier."""
    return (labels[:, None] == np.arange(num_classes)) - np.float32(1 / num_classes)
