"""Adam as the paper uses it."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from muda_tf.keras_internals import get_variable_index


@keras.saving.register_keras_serializable("muda_tf")
class FusedAdam(keras.optimizers.Optimizer):
    """Adam in one fused kernel per variable, with `l2 * weight` added to the gradient.

    That is PyTorch's weight decay. Keras's `weight_decay` is decoupled, and far weaker at the
    same value.

    Args:
        learning_rate: A number, a Keras schedule, or a function without arguments.
        l2: The coefficient of the L2 penalty.
        **kwargs: The arguments of `keras.optimizers.Optimizer`.
    """

    def __init__(self, learning_rate: Any = 2e-4, l2: float = 5e-4, **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.l2 = l2

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            # Checkpoints store the two moments under these names.
            moments = self.add_optimizer_variables(variables, ["mean", "square"])
            self._first_moments, self._second_moments = moments

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        index = get_variable_index(self, variable)
        step = tf.cast(self.iterations + 1, tf.float32)
        gradient = tf.convert_to_tensor(gradient)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._first_moments[index].value.handle,
            v=self._second_moments[index].value.handle,
            beta1_power=0.9**step,
            beta2_power=0.999**step,
            lr=tf.cast(learning_rate, tf.float32),
            beta1=0.9,
            beta2=0.999,
            epsilon=1e-8,
            grad=gradient + self.l2 * variable if self.l2 else gradient,
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "l2": self.l2}
