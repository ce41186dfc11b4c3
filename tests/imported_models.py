"""Small Keras classifiers in the structures that users have."""

import keras
import numpy as np
from keras import layers
from scipy.special import expit, softmax

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)


def build_sequential(*stack, shape=(8, 8, 3)):
    return keras.Sequential([keras.Input(shape), *stack])


def build_convolutional(*head):
    return build_sequential(layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), *head)


def build_residual():
    pixels = keras.Input([8, 8, 3], name="image")
    maps = layers.Conv2D(3, 3, padding="same")(layers.RandomFlip()(pixels))
    maps = layers.BatchNormalization()(maps) + pixels
    logits = layers.Dense(3)(layers.GlobalAveragePooling2D()(maps))
    return keras.Model({"image": pixels}, keras.ops.softmax(logits))


def build_nested():
    """Its two nested models have a layer name in common."""
    backbone = build_sequential(layers.Conv2D(4, 3, name="shared"), layers.GlobalMaxPooling2D())
    backbone.trainable = False
    stack = layers.Dense(5, name="shared"), layers.Dropout(0.5), layers.Dense(3)
    pixels, head = keras.Input([8, 8, 3]), build_sequential(*stack, shape=[4])
    return keras.Model(pixels, layers.Softmax()(head(backbone(pixels, training=False))))


BUILDERS = {
    "logits": lambda: build_convolutional(layers.Dense(3)),
    "sigmoid": lambda: build_convolutional(layers.Dense(1, "sigmoid")),
    "one_logit": lambda: build_convolutional(layers.Dense(1, use_bias=False)),
    "residual": build_residual,
    "nested": build_nested,
    "convolutional_head": lambda: build_sequential(
        layers.Conv2D(4, 3), layers.Conv2D(3, 3, padding="same"), layers.GlobalAveragePooling2D()
    ),
}


def build_model(kind):
    keras.utils.set_random_seed(0)
    return BUILDERS[kind]()


def compute_probabilities(kind, model, pixels=PIXELS):
    """Return what Keras itself computes from pixels in [0, 1], as probabilities."""
    inputs = pixels / np.float32(255)
    outputs = model({"image": inputs} if kind == "residual" else inputs, training=False).numpy()
    outputs = expit(outputs) if kind == "one_logit" else outputs
    if outputs.shape[1] == 1:
        return np.hstack([1 - outputs, outputs])
    return outputs if kind in ("residual", "nested") else softmax(outputs, axis=1)
