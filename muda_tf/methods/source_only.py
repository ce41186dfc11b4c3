"""The baseline without adaptation."""

from typing import Any

import keras
import tensorflow as tf

from muda_tf.methods.base import Logs, Method


@keras.saving.register_keras_serializable("muda_tf")
class SourceOnly(Method):
    """Trains on the source for the same number of steps, and ignores the target."""

    def adaptation_step(self, data: Any) -> Logs:
        source_x, source_y, _ = self.begin_step(data)
        with tf.GradientTape(persistent=True) as tape:
            loss, logits = self.compute_pretraining_loss(source_x, source_y)
        self.update_both(tape, loss)
        return self.end_step(source_y, logits, loss, adaptation_loss=tf.constant(0.0))
