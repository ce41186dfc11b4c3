"""Saving a run's Keras models, and loading them."""

from pathlib import Path

import keras
import numpy as np

from muda_tf.backbones.encoder import Encoder
from muda_tf.data.framing import Framing
from muda_tf.errors import translate_read_errors
from muda_tf.estimators.ood_detection import OODDetector
from muda_tf.networks.fitted_model import FittedModel
from muda_tf.networks.onnx_head import save_onnx_head
from muda_tf.storage import schemas
from muda_tf.storage.files import write_atomically
from muda_tf.storage.run_directory import REBUILD_REMEDY, RunDirectory, save_arrays


def save_model(model: keras.Model, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        model.save(temporary_path)


def save_fitted_model(model: FittedModel, run: RunDirectory) -> None:
    assert model.ood_detector
    save_model(model.to_keras(), run.model_file)
    save_onnx_head(model, run)
    training_hashes = np.array(sorted(model.training_hashes), str)
    references = {**model.ood_detector.get_state(), "trained_on": training_hashes}
    save_arrays(references, run.references_file)


def load_keras_model(run: RunDirectory, source_only: bool = False) -> keras.Sequential:
    """Return the served or the source-only model, from pixels to logits: [encoder,] F, C."""
    path = run.verify_file(run.source_only_file if source_only else run.model_file)
    with translate_read_errors(path, REBUILD_REMEDY):
        return keras.saving.load_model(path, compile=False)


def load_fitted_model(run: RunDirectory) -> FittedModel:
    """Return the served model, or raise `UserError` if a file is missing or corrupt."""
    manifest, stages, encoder, temperature = run.manifest, load_keras_model(run).layers, None, 1.0
    framing = manifest["framing"] and schemas.FRAMING.load(Framing, manifest["framing"])
    if framing and stages[0].name == schemas.ENCODER_LAYER:
        encoder = Encoder(stages.pop(0), framing)
    if stages[-1].name == schemas.CALIBRATED_LAYER:
        stages[-1], temperature = stages[-1].layers[0], run.metrics["verdict"]["temperature"]
    references = run.read_references()
    return FittedModel(
        keras.Sequential(stages),
        run.class_names,
        framing,
        encoder,
        OODDetector().with_state(references),
        frozenset(references["trained_on"].tolist()),
        temperature,
    )
