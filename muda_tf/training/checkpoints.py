"""Checkpoints: named arrays in one file, replaced atomically.

Dropout masks and small-image batches follow from the seed and the step counts, which are among
the method's weights, so these files also hold the random state and the schedule's position.
"""

import contextlib
import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import keras
import numpy as np

from muda_tf.errors import UserError, translate_read_errors
from muda_tf.methods import Method
from muda_tf.storage import schemas
from muda_tf.storage.files import write_atomically


@dataclasses.dataclass
class History:
    """The training curves so far, and the seconds that they took."""

    points: list[dict[str, float]] = dataclasses.field(default_factory=list)
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self.seconds_before_resuming = self.seconds


class Checkpoints:
    """`latest.npz` resumes training. `step-N.npz` holds the weights after N adaptation steps."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._latest = directory / "latest.npz"

    def save(self, method: Method, history: History) -> None:
        _write_checkpoint(
            self._latest, get_named_state(method), json.dumps(schemas.HISTORY.dump(history))
        )

    def restore(self, method: Method) -> History:
        """Load the latest state into `method`, if there is one, and return its history."""
        if not self._latest.exists():
            return History()
        return schemas.HISTORY.load(
            History, json.loads(_read_checkpoint(self._latest, get_named_state(method)))
        )

    def read_step_count(self) -> int:
        if not self._latest.exists():
            return 0
        with _open_checkpoint(self._latest) as arrays:
            return int(arrays["method/steps_done/0"])

    def save_weights(self, method: Method) -> None:
        _write_checkpoint(
            self._get_weights_path(int(method.steps_done.numpy())), get_named_weights(method)
        )

    def load_weights(self, method: Method, step: int) -> None:
        _read_checkpoint(self._get_weights_path(step), get_named_weights(method))

    def list_steps(self) -> list[int]:
        return sorted(
            int(path.stem.removeprefix("step-")) for path in self._directory.glob("step-*")
        )

    def _get_weights_path(self, step: int) -> Path:
        return self._directory / f"step-{step}.npz"


def get_named_weights(method: Method) -> dict[str, keras.Variable]:
    """Return `method.weights` in order, by names such as `classifier/kernel/0`.

    Keras's variable paths are unstable: they count every layer that the process has created.
    """
    parts = {"feature_extractor": method.feature_extractor, "classifier": method.classifier}
    owners = {id(weight): name for name, part in parts.items() for weight in part.weights}
    return _number_variables((f"{owners.get(id(w), 'method')}/{w.name}", w) for w in method.weights)


def get_named_state(method: Method) -> dict[str, keras.Variable]:
    """Return the weights, then both optimisers' variables, as in `feature_optimizer/mean/0`."""
    optimizers = {
        "feature_optimizer": method.feature_optimizer,
        "classifier_optimizer": method.classifier_optimizer,
    }
    return get_named_weights(method) | _number_variables(
        (f"{owner}/{variable.name.rpartition('_')[2]}", variable)
        for owner, optimizer in optimizers.items()
        for variable in optimizer.variables
    )


def _number_variables(kinds: Iterable[tuple[str, keras.Variable]]) -> dict[str, keras.Variable]:
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return {f"{kind}/{next(counters[kind])}": variable for kind, variable in kinds}


def _write_checkpoint(
    path: Path, variables: Mapping[str, keras.Variable], metadata: str = ""
) -> None:
    arrays = {name: variable.numpy() for name, variable in variables.items()}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise UserError(
            "The weights are no longer finite. The last valid checkpoint is kept. "
            "Try a lower Recipe.learning_rate in a new run."
        )
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, **arrays, note=metadata)


@contextlib.contextmanager
def _open_checkpoint(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    remedy = f"To train again, delete the directory {path.parent}."
    with translate_read_errors(path, remedy), np.load(path, allow_pickle=False) as arrays:
        yield arrays


def _read_checkpoint(path: Path, variables: Mapping[str, keras.Variable]) -> str:
    with _open_checkpoint(path) as arrays:
        for name, variable in variables.items():
            variable.assign(arrays[name])
        return str(arrays["note"])
