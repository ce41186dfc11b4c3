"""Stopping when predictions on the target collapse."""

import warnings
from typing import Any

import numpy as np

from muda_tf.callbacks._target import TargetCallback
from muda_tf.evaluation.metrics import compute_accuracy
from muda_tf.evaluation.unsupervised_metrics import (
    CollapseDetector,
    UnsupervisedMetrics,
    compute_mutual_information,
)


class CollapseGuard(TargetCallback):
    """Stops training when predictions narrow to a few classes or stop being informative.

    Each epoch is compared with the most informative state so far. Afterwards, `reason` describes
    the collapse, or is None.

    Args:
        target: As for `TargetCallback`, with `**kwargs`.
        restore_weights: On a collapse, also restore the weights of the epoch before it.
        source: Validation inputs, in any form that `target` may have, and their class indices.
        max_source_drop: The fall in accuracy on `source` that also counts as a collapse.
    """

    def __init__(
        self,
        target: Any,
        restore_weights: bool = False,
        source: tuple[Any, np.ndarray] | None = None,
        max_source_drop: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(target, **kwargs)
        self.restore_weights = restore_weights
        self.max_source_drop = max_source_drop
        self.reason: str | None = None
        self._source = source and (self.create_batch_factory(source[0]), np.ravel(source[1]))

    def _compute_metrics(self) -> UnsupervisedMetrics:
        accuracy = self._source and compute_accuracy(self.predict(self._source[0]), self._source[1])
        return UnsupervisedMetrics(self.predict(), accuracy)

    def on_train_begin(self, logs: Any = None) -> None:
        self.reason = None
        self._best = self._compute_metrics()
        self._store_weights()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        metrics = self._compute_metrics()
        source_count = len(self._source[1]) if self._source else 0
        self.reason = CollapseDetector(self.max_source_drop).detect(
            self._best, metrics, source_count
        )
        if self.reason is None:
            self._best = max(
                self._best, metrics, key=lambda state: compute_mutual_information(state.target)
            )
            self._store_weights()
            return
        warnings.warn(f"The model collapsed in epoch {epoch + 1}: {self.reason}.", stacklevel=1)
        self.model.stop_training = True
        if self.restore_weights:
            self.model.set_weights(self._stored_weights)

    def _store_weights(self) -> None:
        self._stored_weights = self.model.get_weights() if self.restore_weights else None
