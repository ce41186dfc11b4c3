"""Writes the HDF5 fixtures beside this file, with Keras 2: pip install tf_keras

Each file also has `inputs`, and the `outputs` that Keras 2 computed from them.
"""

from pathlib import Path

import h5py
import numpy as np
import tf_keras as keras
from tf_keras import layers


def build_nested_sequential():
    """Return the structure that Teachable Machine exports."""
    pixels = keras.Input([8, 8, 3])
    maps = layers.BatchNormalization()(layers.DepthwiseConv2D(3, name="block/depthwise")(pixels))
    backbone = keras.Model(pixels, layers.LeakyReLU(0.1)(maps))
    backbone.trainable = False
    features = keras.Sequential([backbone, layers.GlobalAveragePooling2D()])
    head = keras.Sequential([layers.Dense(3, "softmax", input_shape=[3])])
    return keras.Sequential([features, head])


def build_transfer_learning():
    """Return the structure of TensorFlow's tutorial, with `preprocess_input` inside the model."""
    inputs = keras.Input([8, 8, 3])
    maps = layers.SeparableConv2D(3, 3, padding="same")(layers.Normalization()(inputs))
    backbone = keras.Model(inputs, layers.BatchNormalization()(maps) + inputs)
    pixels = keras.Input([8, 8, 3])
    augmented = keras.Sequential([layers.RandomFlip(), layers.RandomRotation(0.1)])(pixels)
    centred = keras.applications.resnet.preprocess_input(augmented)
    maps = backbone(keras.applications.mobilenet_v2.preprocess_input(centred), training=False)
    return keras.Model(pixels, layers.Dense(3)(layers.GlobalMaxPooling2D()(maps)))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for build_model in build_nested_sequential, build_transfer_learning:
        model = build_model()
        for weight in model.weights:
            if weight.dtype.is_floating:
                weight.assign(rng.uniform(-0.5, 0.5, weight.shape) + ("variance" in weight.name))
        path = Path(__file__).with_name(f"{build_model.__name__.removeprefix('build_')}.h5")
        model.save(path)
        inputs = rng.integers(0, 20, (2, 8, 8, 3), np.uint8)
        outputs = keras.models.load_model(path)(inputs.astype("float32"), training=False).numpy()
        with h5py.File(path, "a") as file:
            file["inputs"], file["outputs"] = inputs, outputs
