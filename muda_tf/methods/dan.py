"""DAN: Long et al., "Learning Transferable Features with Deep Adaptation Networks", ICML 2015.

Checked against thuml/Xlearn. Here MMD uses all pairs, and covers only F's output, with equal kernel
weights.
"""

from typing import Any

import keras
import tensorflow as tf

from muda_tf.methods._shared import (
    Outputs,
    SingleLossMethod,
    compute_multi_kernel,
    compute_squared_mmd,
)


@keras.saving.register_keras_serializable("muda_tf")
class DAN(SingleLossMethod):
    """Minimises the multi-kernel maximum mean discrepancy between the domains' features."""

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        weight: float = 3.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_extractor, classifier, weight=weight, **kwargs)

    def adaptation_term(self, source: Outputs, target: Outputs) -> tf.Tensor:
        kernel = compute_multi_kernel(source.features, target.features)
        return compute_squared_mmd(kernel, tf.shape(source.features)[0])
