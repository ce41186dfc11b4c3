"""MC moments and L_div. `samples` is always M x N x K: M softmax vectors for each of N inputs."""

import tensorflow as tf

# The square root's gradient is infinite at zero, which is the variance of confident samples.
_VARIANCE_FLOOR = 1e-12


def softmax(logits: tf.Tensor) -> tf.Tensor:
    """Return the softmax in float32, because half precision rounds small variances to zero."""
    return tf.nn.softmax(tf.cast(logits, tf.float32))


def compute_moments(samples: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the mean and the per-class variance over the M samples, each N x K."""
    mean = tf.reduce_mean(samples, axis=0)
    return mean, tf.reduce_mean(tf.square(samples - mean), axis=0)


def compute_uncertainty(samples: tf.Tensor) -> tf.Tensor:
    """Return the L2 norm of each input's per-class standard deviations."""
    _, variance = compute_moments(samples)
    return tf.sqrt(tf.reduce_sum(variance, axis=-1) + _VARIANCE_FLOOR)


def compute_divergence_loss(samples: tf.Tensor) -> tf.Tensor:
    """Return L_div: the batch mean of the uncertainty."""
    return tf.reduce_mean(compute_uncertainty(samples))


def entropy(probabilities: tf.Tensor) -> tf.Tensor:
    """Return the entropy along the last axis, in nats."""
    return -tf.reduce_sum(probabilities * tf.math.log(probabilities + 1e-8), axis=-1)
