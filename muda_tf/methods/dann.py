"""DANN: Ganin and Lempitsky, "Unsupervised Domain Adaptation by Backpropagation", ICML 2015.

Checked against thuml/Transfer-Learning-Library, which is not the authors' code. Here the weight
rises linearly.
"""

from typing import Any

import keras
import tensorflow as tf

from muda_tf.methods._shared import (
    Outputs,
    SingleLossMethod,
    build_discriminator,
    compute_domain_loss,
    get_flat_size,
    reverse_gradient,
)


@keras.saving.register_keras_serializable("muda_tf")
class DANN(SingleLossMethod):
    """Trains a domain discriminator on the features, and F on its reversed gradient.

    Args:
        width: The units in each of the discriminator's two hidden layers.
    """

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        width: int = 256,
        weight: float = 0.3,
        warmup_steps: int = 200,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            feature_extractor, classifier, weight=weight, warmup_steps=warmup_steps, **kwargs
        )
        self.width = width

    def build(self, input_shape: Any) -> None:
        features, _ = self.trace(input_shape)
        self.discriminator = build_discriminator(get_flat_size(features), self.width)

    def adaptation_term(self, source: Outputs, target: Outputs) -> tf.Tensor:
        return compute_domain_loss(
            self._compute_domain_logits(source), self._compute_domain_logits(target)
        )

    def _compute_domain_logits(self, outputs: Outputs) -> tf.Tensor:
        return self.discriminator(reverse_gradient(outputs.features))
