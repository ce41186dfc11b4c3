"""MCD: Saito et al., "Maximum Classifier Discrepancy for Unsupervised Domain Adaptation".

CVPR 2018.

Checked against mil-tokyo/MCD_DA. Here only the first classifier predicts. Pre-training fits both,
so the source-only model differs slightly from that of other methods.
"""

from typing import Any

import keras
import tensorflow as tf

from muda_tf.methods.base import Logs, Method, sum_regularization_losses
from muda_tf.uncertainty import softmax


@keras.saving.register_keras_serializable("muda_tf")
class MCD(Method):
    """Trains two classifiers to maximise their discrepancy on the target, and F to minimise it.

    The second classifier is a clone of C with its own initial weights. Only C predicts.

    Args:
        feature_updates: The number of updates of F on the discrepancy in each step.
    """

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        feature_updates: int = 4,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_extractor, classifier, **kwargs)
        self.feature_updates = feature_updates

    def build(self, input_shape: Any) -> None:
        features, _ = self.trace(input_shape)
        self.second_classifier = keras.models.clone_model(self.classifier)
        self.second_classifier(features)

    def adaptation_step(self, data: Any) -> Logs:
        source_x, source_y, (target_x, *_) = self.begin_step(data)
        source_loss, source_logits = self._fit_source(source_x, source_y, target_x)
        discrepancy = self._maximise_discrepancy(source_x, source_y, target_x)
        for _ in range(self.feature_updates):
            self._minimise_discrepancy(source_x, target_x)
        return self.end_step(source_y, source_logits, source_loss, discrepancy)

    def compute_source_loss(
        self, features: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the sum of both classifiers' losses, which pre-trains both, and C's logits."""
        loss, logits = super().compute_source_loss(features, labels, weights)
        second_logits = self.convert_to_logits(self.second_classifier(features, training=True))
        second_loss = self.compute_classification_loss(labels, second_logits, weights)
        return loss + second_loss + sum_regularization_losses(self.second_classifier), logits

    def compute_discrepancy(self, features: tf.Tensor) -> tf.Tensor:
        """Return the mean absolute difference between the two classifiers' probabilities."""
        first = softmax(self.convert_to_logits(self.classifier(features, training=True)))
        second = softmax(self.convert_to_logits(self.second_classifier(features, training=True)))
        return tf.reduce_mean(tf.abs(first - second))

    def _fit_source(
        self, source_x: Any, source_y: tf.Tensor, target_x: Any
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape(persistent=True) as tape:
            features = self._extract_domain(source_x, other_batch=target_x)
            loss, logits = self.compute_source_loss(features, source_y)
        self.update_both(tape, loss)
        return loss, logits

    def _maximise_discrepancy(self, source_x: Any, source_y: tf.Tensor, target_x: Any) -> tf.Tensor:
        source_features, target_features = self.extract_features(source_x, target_x)
        with tf.GradientTape() as tape:
            source_loss, _ = self.compute_source_loss(source_features, source_y)
            discrepancy = self.compute_discrepancy(target_features)
            loss = source_loss - self.compute_adaptation_weight() * discrepancy
        self.update_classifier(tape, loss)
        return discrepancy

    def _minimise_discrepancy(self, source_x: Any, target_x: Any) -> None:
        with tf.GradientTape() as tape:
            features = self._extract_domain(target_x, other_batch=source_x)
            loss = self.compute_adaptation_weight() * self.compute_discrepancy(features)
        self.update_features(tape, loss)

    def _extract_domain(self, batch: Any, other_batch: Any) -> tf.Tensor:
        """Return the features of `batch`. The other domain runs only for `joint_statistics`."""
        batches = (batch, other_batch) if self.joint_statistics else (batch,)
        return self.extract_features(*batches)[0]
