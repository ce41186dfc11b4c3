"""`FittedModel`s with random weights, for tests that need no training."""

import keras
import numpy as np

from muda_tf.data.framing import Framing
from muda_tf.estimators.ood_detection import OODDetector
from muda_tf.networks.fitted_model import FittedModel

CLASS_NAMES = ["2", "10", "=1+1", "café, noir"]


def create_pixels(framing, count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *framing.resized_shape), "uint8")


def create_ood_detector(dimension):
    references = np.random.default_rng(0).normal(size=(6, dimension)).astype("float32")
    references /= np.linalg.norm(references, axis=1, keepdims=True)
    state = {"centre": np.zeros(dimension, "float32"), "anchors": references}
    return OODDetector().with_state({**state, "threshold": np.array(0.6)})


def build_small_model(**fields):
    """Return a convolutional model over 16 x 16 greyscale images."""
    keras.utils.set_random_seed(0)
    layers, framing = keras.layers, Framing(16, channels=1)
    body = [layers.Rescaling(1 / 64, -2), layers.Conv2D(4, 3, 2), layers.BatchNormalization()]
    body += [layers.ReLU(), layers.Flatten(), layers.Dense(8)]
    features = keras.Sequential([keras.Input(framing.shape), *body])
    classifier = keras.Sequential([keras.Input([8]), layers.Dropout(0.5), layers.Dense(4)])
    fields = {"ood_detector": create_ood_detector(8), "temperature": 2.0, **fields}
    return FittedModel(keras.Sequential([features, classifier]), CLASS_NAMES, framing, **fields)
