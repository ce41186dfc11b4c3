"""A run that needs no training: its model classifies an image by its mean colour."""

import keras
import numpy as np
from PIL import Image

import muda_tf
from muda_tf.networks.fitted_model import FittedModel
from muda_tf.storage.files import write_json
from muda_tf.storage.run_directory import RunDirectory, save_arrays

CLASS_NAMES = ["red", "green", "blue"]


def create_colour_model(channels=(0, 1, 2), scale=0.05):
    """The logit of class i is `scale` times the mean of the channel `channels[i]`."""
    pooling = keras.Sequential([keras.Input([4, 4, 3]), keras.layers.GlobalAveragePooling2D()])
    dense = keras.layers.Dense(3, use_bias=False)
    classifier = keras.Sequential([keras.Input([3]), keras.layers.Dropout(0.1, seed=0), dense])
    dense.set_weights([scale * np.eye(3)[:, list(channels)]])
    return FittedModel(keras.Sequential([pooling, classifier]), CLASS_NAMES, muda_tf.Framing(4))


def create_colour_run(path, model, status="unsure"):
    directory = RunDirectory(path)
    verdict = {"status": status, "accuracy": 0.8, "low": 0.5, "high": 1.0}
    metrics = {"format_version": 3, "model_digest": model.digest, "verdict": verdict}
    write_json(directory.manifest_file, {"format_version": 3, "identity": model.digest})
    write_json(directory.metrics_file, metrics)
    write_json(directory.class_names_file, CLASS_NAMES)
    save_arrays({"trained_on": np.array([], str)}, directory.references_file)
    return muda_tf.Run(directory, model)


def write_colour_image(path, colour, rng):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = 200 * np.asarray(colour) + rng.uniform(0, 20, (4, 4, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return str(path)
