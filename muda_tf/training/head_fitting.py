"""Fits a classifier's last layer to class probabilities, in closed form."""

import keras
import numpy as np
from scipy import optimize, special

from muda_tf.estimators.ridge import fit_ridge

_MAX_LOGIT_SCALE = 100.0


def can_fit_head(layer: object, class_count: int) -> bool:
    """Return whether `layer` gives the class scores as one linear map of each position's input."""
    if not isinstance(layer, keras.layers.Dense | keras.layers.Conv2D):
        return False
    return max(layer.kernel.shape[-1], 2) == class_count and getattr(layer, "groups", 1) == 1


def pool_head_inputs(layer: keras.Layer, inputs: np.ndarray) -> np.ndarray:
    """Return the N x D vectors that `layer`'s kernel multiplies, averaged over any positions."""
    if isinstance(layer, keras.layers.Conv2D):
        maps = np.moveaxis(inputs, 1, -1) if layer.data_format == "channels_first" else inputs
        options = layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding
        inputs = np.asarray(keras.ops.image.extract_patches(maps, *options, "channels_last"))
    return inputs.reshape(len(inputs), -1, inputs.shape[-1]).mean(axis=1)


def fit_head(
    layer: keras.Layer, features: np.ndarray, probabilities: np.ndarray, penalty: float
) -> None:
    """Assign a ridge regression, plus a multiple of the layer's present weights, to `layer`.

    Leave-one-out predictions select that multiple, so a head that is already accurate is kept and
    a misleading one is discarded. They also select the scale of the logits.

    Args:
        layer: One that `can_fit_head` accepts.
        features: The result of `pool_head_inputs`.
        probabilities: The N x K targets.
        penalty: The ridge penalty, relative to the features' total variance.
    """
    kernel = layer.kernel.numpy().reshape(features.shape[1], -1)
    if is_binary := kernel.shape[1] == 1:  # The one unit is the difference of two logits.
        kernel = np.hstack([0 * kernel, kernel])
    kernel = kernel - kernel.mean(axis=1, keepdims=True)
    mean = features.mean(axis=0) * layer.use_bias
    prior = probabilities.mean(axis=0) if layer.use_bias else 1 / probabilities.shape[1]
    deviation = max(float(np.linalg.norm(features - mean)) / len(features) ** 0.5, 1e-6)
    targets = np.hstack([probabilities - prior, (features - mean) @ kernel])
    fit = fit_ridge((features - mean) / deviation, targets, np.ones(len(targets)), penalty)
    errors, present_errors = np.hsplit(targets - fit.held_out, 2)
    retention = max(0.0, np.sum(errors * present_errors) / (np.sum(present_errors**2) + 1e-12))
    fitted, fitted_present = np.hsplit(fit.kernel / deviation, 2)
    kernel = fitted + retention * (kernel - fitted_present)
    scale = _fit_logit_scale(probabilities - errors + retention * present_errors, probabilities)
    weights = [kernel, prior - mean @ kernel][: 1 + layer.use_bias]
    for variable, values in zip(layer.weights, weights, strict=True):
        values = np.diff(values) if is_binary else values
        variable.assign(scale * values.reshape(variable.shape))


def _fit_logit_scale(scores: np.ndarray, probabilities: np.ndarray) -> float:
    def compute_cross_entropy(scale: float) -> float:
        return -np.sum(probabilities * special.log_softmax(scale * scores, axis=1))

    return optimize.minimize_scalar(compute_cross_entropy, bounds=(1, _MAX_LOGIT_SCALE)).x
