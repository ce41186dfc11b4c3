"""GPDA: Kim et al., CVPR 2019.

"Unsupervised Visual Domain Adaptation: A Deep Max-Margin Gaussian Process Approach".

Checked against seqam-lab/GPDA. Here one joint update replaces eight, and logits are sampled, not
kernels. Deviations start at 0.05, not 1, and the margin has a far larger weight. C must be a
`Sequential` that ends in `Dense`.
"""

import math
from typing import Any

import keras
import tensorflow as tf

from muda_tf.errors import UserError
from muda_tf.methods.base import Logs, Method, sum_regularization_losses

_INITIAL_DEVIATION = 0.05
_Z_95 = 1.96  # The half-width of a 95% interval, in standard deviations.


@keras.saving.register_keras_serializable("muda_tf")
class GPDA(Method):
    """Keeps a Gaussian posterior over C's last kernel, and maximises its margin on the target.

    C must be a Sequential that ends in a Dense layer. That layer's kernel is the posterior's mean,
    so C is the maximum a posteriori classifier.

    Args:
        source_size: The number of source examples, which weights the likelihood against the prior.

    Raises:
        UserError: If C has another structure, or `source_size` is less than 1.
    """

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        source_size: int = 2000,
        weight: float = 0.3,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_extractor, classifier, weight=weight, **kwargs)
        last = classifier.layers[-1] if isinstance(classifier, keras.Sequential) else None
        if not isinstance(last, keras.layers.Dense):
            raise UserError("`classifier` must be a Sequential that ends in a Dense layer.")
        if source_size < 1:
            raise UserError(f"`source_size` must be >= 1. Received: source_size={source_size}.")
        self.source_size = source_size
        self.seed_generator = keras.random.SeedGenerator()

    def build(self, input_shape: Any) -> None:
        self.trace(input_shape)
        initializer = keras.initializers.Constant(math.log(_INITIAL_DEVIATION))
        shape = self.classifier.layers[-1].kernel.shape
        self.log_deviation = self.add_weight(shape, initializer, name="log_deviation")

    def adaptation_step(self, data: Any) -> Logs:
        source_x, source_y, target_views = self.begin_step(data)
        with tf.GradientTape(persistent=True) as tape:
            source_features, target_features = self.extract_features(source_x, target_views[0])
            logits, deviation = self.compute_logit_posterior(source_features, trainable=True)
            source_loss = self.compute_expected_cross_entropy(source_y, logits, deviation)
            source_loss += sum_regularization_losses(self.feature_extractor, self.classifier)
            margin = compute_margin_loss(
                *self.compute_logit_posterior(target_features, trainable=False)
            )
            loss = source_loss + self.compute_prior_divergence() / self.source_size
            loss += self.compute_adaptation_weight() * margin
        self.update_both(tape, loss)
        return self.end_step(source_y, logits, source_loss, margin)

    def compute_logit_posterior(
        self, features: tf.Tensor, trainable: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the logits' mean and deviation. With `trainable`, the last layer has gradients."""
        *hidden_layers, last = self.classifier.layers
        for layer in hidden_layers:
            features = layer(features, training=True)
        features = tf.cast(features, tf.float32)
        read_weight = tf.identity if trainable else tf.stop_gradient
        bias = read_weight(last.bias) if last.use_bias else 0.0
        mean = features @ read_weight(last.kernel) + bias
        variance = tf.square(features) @ tf.exp(2 * read_weight(self.log_deviation))
        return mean, tf.sqrt(variance + 1e-12)

    def compute_expected_cross_entropy(
        self, labels: tf.Tensor, mean: tf.Tensor, deviation: tf.Tensor
    ) -> tf.Tensor:
        """Average over M samples of the logits, which has the expectation of sampling kernels."""
        mean, deviation = (tf.repeat(part, self.mc_samples, axis=0) for part in (mean, deviation))
        noise = keras.random.normal(keras.ops.shape(mean), seed=self.seed_generator)
        labels = tf.repeat(labels, self.mc_samples, axis=0)
        return self.compute_classification_loss(labels, mean + deviation * noise)

    def compute_prior_divergence(self) -> tf.Tensor:
        """Return the KL divergence from the posterior to a standard normal prior."""
        mean, log_variance = self.classifier.layers[-1].kernel, 2 * self.log_deviation
        return tf.reduce_sum(tf.exp(log_variance) + tf.square(mean) - log_variance - 1) / 2


def compute_margin_loss(mean: tf.Tensor, deviation: tf.Tensor) -> tf.Tensor:
    """Return a hinge loss on the top-two logit margin, at 1 plus the largest interval."""
    best, second = tf.unstack(tf.math.top_k(mean, k=2).values, axis=1)
    min_margin = 1 + _Z_95 * tf.reduce_max(deviation, axis=1)
    return tf.reduce_mean(tf.nn.relu(min_margin - (best - second)))
