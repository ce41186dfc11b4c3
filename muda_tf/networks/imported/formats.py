"""Imports a user's model, with its format identified by content and not by suffix."""

import logging
import tempfile
import zipfile
from pathlib import Path

import h5py
import keras

from muda_tf.errors import UserError, get_first_line, translate_read_errors
from muda_tf.networks.imported.base import ImportedModel
from muda_tf.networks.imported.graph import is_graph_model
from muda_tf.networks.imported.keras_model import ImportedKerasModel
from muda_tf.networks.imported.loading import load_hdf5_model, load_keras_archive, rebuild_model
from muda_tf.networks.imported.onnx_model import ImportedOnnxModel
from muda_tf.networks.imported.saved_model import GRAPH_FILE_NAME, ImportedSavedModel

_log = logging.getLogger(__name__)

type ModelOrPath = ImportedModel | keras.Model | Path | str


def import_model(model: ModelOrPath) -> ImportedModel:
    """Return a private copy of a classifier. No code in a file is executed.

    Args:
        model: A Keras model, a `.keras`, HDF5 or `.onnx` file, or a SavedModel, as a
            directory or a ZIP file.

    Raises:
        UserError: If the model is unreadable, unsafe, or not an image classifier.
    """
    if isinstance(model, ImportedModel):
        return model
    if isinstance(model, keras.Model):
        return _import_object(model)
    path = Path(model)
    path = path.parent if path.name == GRAPH_FILE_NAME else path
    if not path.exists():
        raise UserError(f"There is no model at {path}.")
    with translate_read_errors(path):
        if (path / GRAPH_FILE_NAME).is_file():
            return ImportedSavedModel(path)
        if path.is_file() and path.suffix.lower() == ".onnx":
            return ImportedOnnxModel(path)
        if _is_archive_of(path, GRAPH_FILE_NAME):
            with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as directory:
                archive.extractall(directory)
                return ImportedSavedModel(Path(directory))
        if _is_archive_of(path, "config.json"):
            return ImportedKerasModel(load_keras_archive(path))
        if h5py.is_hdf5(path):
            return ImportedKerasModel(load_hdf5_model(path))
    raise UserError(
        f"{path} is not a .keras file, an .h5 file, an .onnx file or a directory with "
        f"{GRAPH_FILE_NAME}. Export a PyTorch or Hugging Face model to ONNX."
    )


def _is_archive_of(path: Path, member_name: str) -> bool:
    """A PyTorch checkpoint is a ZIP file too."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return member_name in archive.namelist()


def _import_object(model: keras.Model) -> ImportedModel:
    """A run must reload its copy without the user's code, which only a traced graph may allow."""
    if not model.built:
        raise UserError(f"The model {model.name!r} has no weights yet. Pass a trained model.")
    try:
        if not is_graph_model(model):
            raise TypeError("It is a subclass of keras.Model, whose layers have no known order.")
        copy = rebuild_model(model)
    except Exception as error:  # A Lambda's function may raise any type.
        cause = get_first_line(error)
        _log.warning("The model cannot be rebuilt, so only its predictions are used. %s", cause)
    else:
        return ImportedKerasModel(copy)
    with tempfile.TemporaryDirectory() as directory, translate_read_errors(repr(model.name)):
        model.export(directory, format="tf_saved_model", verbose=False)
        return ImportedSavedModel(Path(directory))
