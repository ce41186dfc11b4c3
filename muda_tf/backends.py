"""Selects the runtime and the devices that make a run's predictions."""

import dataclasses
import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from muda_tf.estimators.review import ReviewThresholds
from muda_tf.inference.accelerators import list_accelerators
from muda_tf.inference.local_backend import LocalBackend
from muda_tf.inference.parallel_backend import ParallelBackend
from muda_tf.inference.predictor import Backend, Predictor
from muda_tf.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from muda_tf.networks.fitted_model import FittedModel


def create_predictor(
    run: RunDirectory,
    thresholds: ReviewThresholds | None,
    get_keras_model: Callable[[], FittedModel],
) -> Predictor:
    """Return a predictor on every local GPU, or else on the CPU.

    On the CPU, a run with head.onnx uses ONNX Runtime, and calls `get_keras_model` only if its
    encoder has to be converted again.

    Raises:
        UserError: If a file that is needed is missing or corrupt.
    """
    from muda_tf.inference.onnx_model import load_onnx_model  # Reading metrics needs no runtime.

    devices = list_accelerators()
    onnx_model = (
        None if devices else load_onnx_model(run, thresholds, lambda: get_keras_model().encoder)
    )
    backend: Backend = LocalBackend(onnx_model or get_keras_model())
    if len(devices) > 1:
        replicas = {device: _load_replica(run, thresholds, device) for device in devices[1:]}
        backend = ParallelBackend({devices[0]: backend, **replicas})
    training_hashes = frozenset(run.read_references()["trained_on"].tolist())
    return Predictor(backend, training_hashes, json.dumps([run.metrics, repr(thresholds)]))


def _load_replica(run: RunDirectory, thresholds: ReviewThresholds | None, device: str) -> Backend:
    import tensorflow as tf

    from muda_tf.networks.model_files import load_fitted_model

    with tf.device(device):
        return LocalBackend(
            dataclasses.replace(load_fitted_model(run), review_thresholds=thresholds)
        )
