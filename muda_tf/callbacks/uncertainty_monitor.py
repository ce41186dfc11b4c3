"""Logging MC-dropout uncertainty."""

from typing import Any

from muda_tf.callbacks._target import TargetCallback
from muda_tf.mc_dropout import has_dropout


class UncertaintyMonitor(TargetCallback):
    """Adds `target_uncertainty` to each epoch's logs. List it before callbacks that read them.

    Do not select a checkpoint by it: a collapsed model has zero uncertainty.
    """

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not has_dropout(self.model):
            raise ValueError("The model has no dropout, so its uncertainty would always be zero.")
        logs["target_uncertainty"] = float(self.predict().uncertainty.mean())
