"""The training loop: pre-train, then adapt, from wherever the last checkpoint stopped."""

import contextlib
import dataclasses
import gc
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from muda_tf.errors import UserError
from muda_tf.methods import Method
from muda_tf.progress import create_progress_bar
from muda_tf.training.checkpoints import Checkpoints, History
from muda_tf.training.datasets import TrainingDatasets, translate_decode_errors
from muda_tf.training.recipe import Recipe

_log = logging.getLogger(__name__)

_STEPS_PER_POINT = 25
# Returning to Python after every step would add a sixth to a small network's time.
_SHORT_STEPS_PER_EXECUTION = 5
# The interval between checkpoints is this multiple of the time that one takes, within bounds.
_CHECKPOINT_INTERVAL_FACTOR, _MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 200, 1.0, 300.0


@dataclasses.dataclass(frozen=True)
class _Phase:
    title: str
    fit: Callable[..., Any]
    build_batches: Callable[[int], tf.data.Dataset]
    done: int
    total: int
    snapshot_steps: frozenset[int] = frozenset()


def run_training(
    method: Method,
    recipe: Recipe,
    datasets: TrainingDatasets,
    checkpoints: Checkpoints,
    log_directory: Path | None,
) -> History:
    """Finish both phases, and return the curves. Without `log_directory`, nothing is written.

    SIGINT and SIGTERM take effect after the current step has been saved.

    Raises:
        UserError: If the loss is not finite, or a checkpoint cannot be read or written.
    """
    history = checkpoints.restore(method)
    pretrained, adapted = int(method.pretrain_steps_done.numpy()), int(method.steps_done.numpy())
    if pretrained or adapted:
        _log.info("Resuming the run from adaptation step %d.", adapted)
    # Keras's loop over several steps fails under a distribution strategy.
    if datasets.has_short_steps and method.distribute_strategy is tf.distribute.get_strategy():
        method.steps_per_execution = _SHORT_STEPS_PER_EXECUTION
    snapshot_steps = frozenset(
        recipe.steps * n // recipe.snapshots for n in range(1, recipe.snapshots)
    )
    phases = [
        _Phase(
            "Pre-training",
            method.pretrain,
            datasets.build_pretraining,
            pretrained,
            recipe.pretrain_steps,
        ),
        _Phase(
            "Adapting", method.fit, datasets.build_adaptation, adapted, recipe.steps, snapshot_steps
        ),
    ]
    with _defer_signals() as signals, translate_decode_errors():
        for phase in phases:
            if log_directory and int(method.steps_done.numpy()) == 0:
                checkpoints.save_weights(method)  # The last of these is the source-only model.
            if phase.done < phase.total and not signals:
                _run_phase(CheckpointCallback(phase, history, checkpoints, log_directory, signals))
    if log_directory:
        checkpoints.save_weights(method)
    return history


def _run_phase(callback: CheckpointCallback) -> None:
    """No exception leaves `fit`: its traceback would keep the `tf.data` iterator alive.

    The interpreter then hangs at exit, on a prefetch thread that waits for the GIL.
    """
    phase = callback.phase
    # Keras would round `steps_per_epoch` up to a whole execution; the data set's end is exact.
    batches = phase.build_batches(phase.done).take(phase.total - phase.done)
    phase.fit(batches, callbacks=[callback], verbose=0)
    if callback.step < phase.total:
        gc.collect()  # Keras's iterator is part of a reference cycle.
    if callback.error_message:
        raise UserError(callback.error_message)
    if callback.signals:
        _log.warning("%s. Run the same command to resume.", callback.format_position())


class CheckpointCallback(keras.callbacks.Callback):
    """Shows progress, records curves, saves checkpoints, and stops on a signal or an error."""

    def __init__(
        self,
        phase: _Phase,
        history: History,
        checkpoints: Checkpoints,
        log_directory: Path | None,
        signals: list[int],
    ) -> None:
        super().__init__()
        self.phase, self.history, self.checkpoints = phase, history, checkpoints
        self.signals, self.error_message = signals, ""
        self.is_chief, self.step = log_directory is not None, phase.done
        self.writer = (
            tf.summary.create_file_writer(str(log_directory))
            if log_directory
            else tf.summary.create_noop_writer()
        )
        self.bar = create_progress_bar(phase.title, phase.total, phase.done, unit="step")
        self.saved_at, self.interval = time.monotonic(), _MIN_INTERVAL_SECONDS

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        step = min(self.phase.done + batch + 1, self.phase.total)
        new_steps, self.step = range(self.step + 1, step + 1), step
        self.bar.update(len(new_steps))
        is_last = bool(self.signals) or step == self.phase.total
        try:
            self._process_steps(new_steps, logs, is_last)
        except UserError as error:
            self.error_message = str(error)
        if is_last or self.error_message:
            self.model.stop_training = True
            self.bar.close()
            self.writer.close()

    def format_position(self) -> str:
        return f"{self.phase.title} stopped at step {self.step} of {self.phase.total}"

    def _process_steps(self, new_steps: range, logs: dict[str, float], is_last: bool) -> None:
        if not all(map(math.isfinite, logs.values())):
            raise UserError(
                f"{self.format_position()}: the loss is not finite. The last valid checkpoint is "
                "kept. Try a lower Recipe.learning_rate in a new run."
            )
        if is_last or any(step % _STEPS_PER_POINT == 0 for step in new_steps):
            self._record_point(logs)
        if self.is_chief and self.phase.snapshot_steps.intersection(new_steps):
            self.checkpoints.save_weights(self.model)
        if self.is_chief and (is_last or time.monotonic() > self.saved_at + self.interval):
            self._save_checkpoint()

    def _record_point(self, logs: dict[str, float]) -> None:
        """Record the mean of each metric since the previous point."""
        step = int(self.model.pretrain_steps_done.numpy()) + int(self.model.steps_done.numpy())
        self.history.points.append({"step": step, **logs})
        self.bar.set_postfix(logs, refresh=False)
        self.model.reset_metrics()
        with self.writer.as_default(step):
            for name, value in logs.items():
                tf.summary.scalar(name, value)

    def _save_checkpoint(self) -> None:
        start_time = time.monotonic()
        self.history.seconds += start_time - self.saved_at
        self.checkpoints.save(self.model, self.history)
        self.saved_at = time.monotonic()
        interval = _CHECKPOINT_INTERVAL_FACTOR * (self.saved_at - start_time)
        self.interval = min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)


@contextlib.contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Yield the list that collects SIGINT and SIGTERM, and deliver the first on exit.

    The program's own handler then runs, as it would have without training. By default, SIGTERM
    terminates the process and SIGINT raises `KeyboardInterrupt`.
    """
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        if is_main_thread and signal.getsignal(number) not in (None, signal.SIG_IGN)
    }
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # The handler returned, or this is process 1.
