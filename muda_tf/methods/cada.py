"""CADA: Zou et al., "Consensus Adversarial Domain Adaptation", AAAI 2019.

Checked against two third-party summaries. Here C trains during adaptation, not after it. The source
encoder keeps L_cls, and its GAN loss rests on one summary. Otherwise as ADDA.
"""

from typing import Any

import keras
import tensorflow as tf

from muda_tf.methods._shared import compute_domain_loss, compute_source_label_loss
from muda_tf.methods.adda import ADDA


@keras.saving.register_keras_serializable("muda_tf")
class CADA(ADDA):
    """ADDA that also trains the source encoder, and trains C on its features."""

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        width: int = 256,
        encoder_rate: float = 0.02,
        on_logits: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_extractor, classifier, width, encoder_rate, on_logits, **kwargs)

    def get_feature_variables(self) -> list[keras.Variable]:
        return [*super().get_feature_variables(), *self.source_encoder.trainable_variables]

    def compute_objectives(
        self,
        source_loss: tf.Tensor,
        source_domain_logits: tf.Tensor,
        target_domain_logits: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        # Both encoders are trained towards the discriminator's label "source".
        adversarial_loss = compute_source_label_loss(target_domain_logits)
        adversarial_loss += compute_source_label_loss(source_domain_logits)
        encoder_loss = source_loss + self.compute_adaptation_weight() * adversarial_loss
        domain_loss = compute_domain_loss(source_domain_logits, target_domain_logits)
        return encoder_loss, source_loss + domain_loss
