"""The base class and the losses that several comparison methods share."""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from muda_tf.methods.base import Logs, Method

_BANDWIDTH_FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0)


class Outputs(NamedTuple):
    """The outputs of F (N x D) and of C (N x K) for one domain's batch, in float32."""

    features: tf.Tensor
    logits: tf.Tensor


class SingleLossMethod(Method):
    """A method that updates all variables in one step, on L_cls plus `adaptation_term`."""

    def adaptation_term(self, source: Outputs, target: Outputs) -> tf.Tensor:
        """Return the scalar adaptation loss. Its gradient into F and C is scaled by `weight`."""
        raise NotImplementedError

    def adaptation_step(self, data: Any) -> Logs:
        source_x, source_y, target_views = self.begin_step(data)
        with tf.GradientTape(persistent=True) as tape:
            source_features, target_features = self.extract_features(source_x, target_views[0])
            source_loss, source_logits = self.compute_source_loss(source_features, source_y)
            target_logits = self.convert_to_logits(self.classifier(target_features, training=True))
            term = self.adaptation_term(
                self._scale_output_gradients(source_features, source_logits),
                self._scale_output_gradients(target_features, target_logits),
            )
            loss = source_loss + term
        self.update_both(tape, loss)
        return self.end_step(source_y, source_logits, source_loss, term)

    def _scale_output_gradients(self, features: tf.Tensor, logits: tf.Tensor) -> Outputs:
        """Scale the gradient into F and C only, so that a discriminator's is not weighted."""
        weight = self.compute_adaptation_weight()
        return Outputs(*(scale_gradient(flatten_batch(x), weight) for x in (features, logits)))


def flatten_batch(batch: tf.Tensor) -> tf.Tensor:
    """Return one float32 vector for each example."""
    return tf.reshape(tf.cast(batch, tf.float32), [-1, get_flat_size(batch)])


def get_flat_size(batch: tf.Tensor | keras.KerasTensor) -> int:
    return math.prod(batch.shape[1:])


def scale_gradient(values: tf.Tensor, factor: tf.Tensor | float) -> tf.Tensor:
    """Return the same values, with the gradient through them multiplied by `factor`."""
    detached = tf.stop_gradient(values)
    return detached + factor * (values - detached)


def reverse_gradient(values: tf.Tensor) -> tf.Tensor:
    return scale_gradient(values, -1.0)


def build_discriminator(feature_dimension: int, width: int) -> keras.Model:
    """Return a model from a feature vector to the logit of the source domain."""
    hidden = [keras.layers.Dense(width, "leaky_relu") for _ in range(2)]
    layers = [keras.Input([feature_dimension]), *hidden, keras.layers.Dense(1)]
    return keras.Sequential(layers, name="discriminator")


def compute_domain_loss(source_logits: tf.Tensor, target_logits: tf.Tensor) -> tf.Tensor:
    """Return a discriminator's binary cross-entropy, with both domains weighted equally."""
    return (
        compute_source_label_loss(source_logits) + compute_source_label_loss(-target_logits)
    ) / 2


def compute_source_label_loss(logits: tf.Tensor) -> tf.Tensor:
    """Return the mean of -log D: binary cross-entropy against the label "source"."""
    return tf.reduce_mean(tf.nn.softplus(-tf.cast(logits, tf.float32)))


def compute_squared_distances(source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Return the matrix of squared distances between all rows, with the source's rows first."""
    rows = tf.concat([source, target], axis=0)
    norms = tf.reduce_sum(tf.square(rows), axis=1)
    return tf.nn.relu(norms[:, None] + norms - 2 * tf.matmul(rows, rows, transpose_b=True))


def compute_multi_kernel(source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Return the sum of five Gaussian kernels, with bandwidths around the mean squared distance."""
    distances = compute_squared_distances(source, target)
    bandwidth = tf.stop_gradient(_compute_off_diagonal_mean(distances)) + 1e-8
    return sum(tf.exp(-distances / (factor * bandwidth)) for factor in _BANDWIDTH_FACTORS)


def compute_squared_mmd(kernel: tf.Tensor, source_count: tf.Tensor) -> tf.Tensor:
    """Return the unbiased estimate, from a kernel matrix whose first rows are the source's."""
    source, target = slice(None, source_count), slice(source_count, None)
    within_source = _compute_off_diagonal_mean(kernel[source, source])
    within_target = _compute_off_diagonal_mean(kernel[target, target])
    return within_source + within_target - 2 * tf.reduce_mean(kernel[source, target])


def _compute_off_diagonal_mean(matrix: tf.Tensor) -> tf.Tensor:
    count = tf.cast(tf.shape(matrix)[0], tf.float32)
    total = tf.reduce_sum(matrix) - tf.linalg.trace(matrix)
    return tf.math.divide_no_nan(total, count * (count - 1))
