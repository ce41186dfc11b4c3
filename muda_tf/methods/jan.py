"""JAN: Long et al., "Deep Transfer Learning with Joint Adaptation Networks", ICML 2017.

Checked against thuml/Xlearn. Here MMD uses all pairs, and there is no adversarial variant.
"""

import keras
import tensorflow as tf

from muda_tf.methods._shared import (
    Outputs,
    SingleLossMethod,
    compute_multi_kernel,
    compute_squared_distances,
    compute_squared_mmd,
)
from muda_tf.uncertainty import softmax

_PREDICTION_BANDWIDTH = 1.68  # The authors' value.


@keras.saving.register_keras_serializable("muda_tf")
class JAN(SingleLossMethod):
    """Minimises the maximum mean discrepancy of features and predictions taken jointly."""

    def adaptation_term(self, source: Outputs, target: Outputs) -> tf.Tensor:
        feature_kernel = compute_multi_kernel(source.features, target.features)
        distances = compute_squared_distances(softmax(source.logits), softmax(target.logits))
        prediction_kernel = tf.exp(-distances / _PREDICTION_BANDWIDTH)
        return compute_squared_mmd(feature_kernel * prediction_kernel, tf.shape(source.features)[0])
