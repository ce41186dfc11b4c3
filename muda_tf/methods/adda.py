"""ADDA: Tzeng et al., "Adversarial Discriminative Domain Adaptation", CVPR 2017.

Checked against erictzeng/adda. F adapts at `encoder_rate` times the learning rate, and C is frozen.
The discriminator reads F's output, or with `on_logits` C's, as theirs does on digits.
`joint_statistics` is rejected. Export and source accuracy use the target encoder.
"""

from typing import Any

import keras
import tensorflow as tf

from muda_tf.errors import UserError
from muda_tf.layers.weights import assign_weights
from muda_tf.methods._shared import (
    build_discriminator,
    compute_domain_loss,
    compute_source_label_loss,
    flatten_batch,
    get_flat_size,
)
from muda_tf.methods.base import Logs, Method


@keras.saving.register_keras_serializable("muda_tf")
class ADDA(Method):
    """Trains F adversarially to match its target features to those of a frozen source encoder.

    F is the paper's target encoder, and is the one that is exported. C stays frozen.

    Args:
        width: The units in each of the discriminator's two hidden layers.
        encoder_rate: The fraction of its optimiser's learning rate at which F adapts. No
            classification loss constrains F, so it needs smaller steps than in pre-training.
        on_logits: Whether the discriminator's input is C's logits, as in the authors' digit
            experiments. Feature distributions can match while the classes are misaligned.

    Raises:
        UserError: If `joint_statistics` is True.
    """

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        width: int = 256,
        encoder_rate: float = 0.1,
        on_logits: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_extractor, classifier, **kwargs)
        if self.joint_statistics:
            raise UserError(
                f"`joint_statistics` must be False, because {type(self).__name__} has two encoders."
            )
        self.width = width
        self.encoder_rate = encoder_rate
        self.on_logits = on_logits

    def build(self, input_shape: Any) -> None:
        features, logits = self.trace(input_shape)
        inputs = logits if self.on_logits else features
        self.discriminator = build_discriminator(get_flat_size(inputs), self.width)
        self.source_encoder = keras.models.clone_model(self.feature_extractor)
        if not self.source_encoder.built:
            self.source_encoder.build(input_shape)

    def get_classifier_variables(self) -> list[keras.Variable]:
        return [*self.classifier.trainable_variables, *self.discriminator.trainable_variables]

    def before_adapting(self) -> None:
        assign_weights(self.source_encoder, self.feature_extractor.get_weights())

    def adaptation_step(self, data: Any) -> Logs:
        source_x, source_y, target_views = self.begin_step(data)
        with tf.GradientTape(persistent=True) as tape:
            # Both are in training mode, or dropout alone would identify the domain.
            source_features = self.source_encoder(source_x, training=True)
            target_features = self.feature_extractor(target_views[0], training=True)
            source_loss, source_logits = self.compute_source_loss(source_features, source_y)
            inputs = list(map(self._get_discriminator_input, (source_features, target_features)))
            encoder_loss, _ = self.compute_objectives(source_loss, *map(self.discriminator, inputs))
            # The discriminator's gradient must not reach C.
            domain_logits = [self.discriminator(tf.stop_gradient(batch)) for batch in inputs]
            _, head_loss = self.compute_objectives(source_loss, *domain_logits)
        self._update_encoders(tape, encoder_loss)
        self.update_classifier(tape, head_loss)
        domain_loss = compute_domain_loss(*domain_logits)
        return self.end_step(source_y, source_logits, source_loss, domain_loss)

    def compute_objectives(
        self,
        source_loss: tf.Tensor,
        source_domain_logits: tf.Tensor,
        target_domain_logits: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the encoder's loss and the heads', from L_cls and the discriminator's logits."""
        adversarial_loss = compute_source_label_loss(target_domain_logits)
        domain_loss = compute_domain_loss(source_domain_logits, target_domain_logits)
        return self.compute_adaptation_weight() * adversarial_loss, domain_loss

    def _get_discriminator_input(self, features: tf.Tensor) -> tf.Tensor:
        if self.on_logits:
            return flatten_batch(self.convert_to_logits(self.classifier(features, training=False)))
        return flatten_batch(features)

    def _update_encoders(self, tape: tf.GradientTape, loss: tf.Tensor) -> None:
        """Scale the update after applying it, since Adam is invariant to the scale of the loss."""
        variables = self.get_feature_variables()
        previous_values = [tf.identity(variable) for variable in variables]
        self.update_features(tape, loss)
        for variable, previous in zip(variables, previous_values, strict=True):
            variable.assign(previous + self.encoder_rate * (variable - previous))
