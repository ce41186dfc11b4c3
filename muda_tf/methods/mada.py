"""MADA: Pei et al., "Multi-Adversarial Domain Adaptation", AAAI 2018.

Checked against thuml/MADA's network definition. Here the weight rises linearly, and no gradient
passes through the class probabilities; whether theirs does is unchecked.
"""

from typing import Any

import keras
import tensorflow as tf

from muda_tf.methods._shared import (
    Outputs,
    SingleLossMethod,
    compute_domain_loss,
    get_flat_size,
    reverse_gradient,
)
from muda_tf.uncertainty import softmax


@keras.saving.register_keras_serializable("muda_tf")
class MADA(SingleLossMethod):
    """DANN with one discriminator per class, whose input is weighted by that class's probability.

    Args:
        width: The units in each of a discriminator's two hidden layers.
    """

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        width: int = 64,
        weight: float = 0.1,
        warmup_steps: int = 200,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            feature_extractor, classifier, weight=weight, warmup_steps=warmup_steps, **kwargs
        )
        self.width = width

    def build(self, input_shape: Any) -> None:
        features, logits = self.trace(input_shape)
        class_count = get_flat_size(logits)
        hidden = [_create_per_class_dense(class_count, self.width, "leaky_relu") for _ in range(2)]
        layers = [
            keras.Input([class_count, get_flat_size(features)]),
            *hidden,
            _create_per_class_dense(class_count, 1),
        ]
        self.discriminators = keras.Sequential(layers, name="discriminators")

    def adaptation_term(self, source: Outputs, target: Outputs) -> tf.Tensor:
        """Return the sum of the discriminators' losses."""
        mean = compute_domain_loss(
            self._compute_domain_logits(source), self._compute_domain_logits(target)
        )
        return get_flat_size(source.logits) * mean

    def _compute_domain_logits(self, outputs: Outputs) -> tf.Tensor:
        # Otherwise C could raise the domain loss by changing its predictions.
        probabilities = tf.stop_gradient(softmax(outputs.logits))
        features = reverse_gradient(outputs.features)
        values = tf.transpose(probabilities)[:, :, None] * features
        # Unlike the layers' own einsum, a batched product is reproducible on a CPU with oneDNN.
        for layer in self.discriminators.layers:
            values = layer.activation(values @ layer.kernel + layer.bias[:, None])
        return tf.transpose(values, [1, 0, 2])


def _create_per_class_dense(
    class_count: int, units: int, activation: str | None = None
) -> keras.Layer:
    """Return K independent dense layers as one einsum."""
    return keras.layers.EinsumDense(
        "nkd,kdu->nku", (class_count, units), activation, bias_axes="ku"
    )
