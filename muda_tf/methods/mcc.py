"""MCC: Jin et al., "Minimum Class Confusion for Versatile Domain Adaptation", ECCV 2020.

Checked against thuml/Transfer-Learning-Library, with no departure.
"""

from typing import Any

import keras
import tensorflow as tf

from muda_tf.errors import UserError
from muda_tf.methods._shared import Outputs, SingleLossMethod
from muda_tf.uncertainty import entropy, softmax


@keras.saving.register_keras_serializable("muda_tf")
class MCC(SingleLossMethod):
    """Minimises the confusion between pairs of classes in the target predictions.

    Args:
        temperature: Divides the logits, to soften overconfident predictions.
    """

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        temperature: float = 2.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_extractor, classifier, **kwargs)
        if temperature <= 0:
            raise UserError(f"`temperature` must be > 0. Received: temperature={temperature}.")
        self.temperature = temperature

    def adaptation_term(self, source: Outputs, target: Outputs) -> tf.Tensor:
        probabilities = softmax(target.logits / self.temperature)
        # The paper also normalises these weights, which cancels in the ratio below.
        weights = tf.stop_gradient(1 + tf.exp(-entropy(probabilities)))
        confusion = tf.matmul(weights[:, None] * probabilities, probabilities, transpose_a=True)
        diagonal = tf.linalg.diag_part(confusion) / (tf.reduce_sum(confusion, axis=1) + 1e-12)
        return 1 - tf.reduce_mean(diagonal)
