"""Checkpoint selection and early stopping without target labels."""

import math
from pathlib import Path
from typing import Any

from muda_tf.callbacks._target import TargetCallback
from muda_tf.evaluation.unsupervised_metrics import compute_mutual_information
from muda_tf.storage.files import require_local_paths, write_atomically


class LabelFreeCheckpoint(TargetCallback):
    """Saves the model whenever its information score on the target is the best so far.

    The score is logged as `target_information`.

    Args:
        target: As for `TargetCallback`, with `**kwargs`.
        filepath: A `.keras` or `.weights.h5` file, or None to save nothing.
        patience: Stop after this many epochs without a better score. None never stops.
    """

    def __init__(
        self,
        target: Any,
        filepath: str | Path | None = None,
        patience: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(target, **kwargs)
        require_local_paths(filepath=filepath)
        if filepath and not str(filepath).endswith((".keras", ".weights.h5")):
            raise ValueError(f"`filepath` must end in .keras or .weights.h5. Received: {filepath}.")
        self.filepath = Path(filepath) if filepath else None
        self.patience = patience
        self.best_score = -math.inf
        self.best_epoch: int | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._epochs_since_best = 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        score = logs["target_information"] = compute_mutual_information(self.predict())
        if score > self.best_score:
            self.best_score, self.best_epoch, self._epochs_since_best = score, epoch, 0
            self._save_model()
            return
        self._epochs_since_best += 1
        if self.patience is not None and self._epochs_since_best >= self.patience:
            self.model.stop_training = True

    def _save_model(self) -> None:
        if self.filepath:
            save = self.model.save if self.filepath.suffix == ".keras" else self.model.save_weights
            with write_atomically(self.filepath) as temporary_path:
                save(temporary_path)
