"""ADAPT's time to 96% on USPS to MNIST. commands.py runs this in that library's environment."""

import sys
import time

import keras
import numpy as np
from adapt import feature_based
from keras import layers

_BATCH_SIZE, _STEPS_PER_EPOCH, _EPOCHS = 64, 100, 60
# By default, MCD would first pre-train for all the epochs. Its default of one update of the encoder
# in a step did far better than the paper's four.
_OPTIONS = {"MCD": {"pretrain__epochs": 1, "pretrain__steps_per_epoch": 300}, "DANN": {}}


class AccuracyThresholdStopping(keras.callbacks.Callback):
    """Stops at 96% accuracy, and records the training time without the evaluation."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        super().__init__()
        self.images, self.labels, self.accuracy, self.seconds = images, labels, 0.0, 0.0
        self.resumed = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.seconds += time.perf_counter() - self.resumed
        probabilities = self.model.task_(self.model.encoder_(self.images))
        self.accuracy = np.mean(np.argmax(probabilities, axis=1) == self.labels)
        self.model.stop_training = self.accuracy >= 0.96
        self.resumed = time.perf_counter()


def build_block(layer: keras.Layer, *after: keras.Layer) -> list[keras.Layer]:
    return [layer, layers.BatchNormalization(momentum=0.9), layers.ReLU(), *after]


def main(method: str, data_file: str) -> None:
    """The paper's USPS network, without its dropout in F and with no augmentation."""
    data = np.load(data_file)
    source, target, test = (data[name] / np.float32(127.5) - 1 for name in ("xs", "xt", "test"))
    keras.utils.set_random_seed(0)
    convs = [
        part for n in (32, 48) for part in build_block(layers.Conv2D(n, 5), layers.MaxPooling2D())
    ]
    dense = [part for _ in range(2) for part in build_block(layers.Dense(100), layers.Dropout(0.4))]
    model = getattr(feature_based, method)(
        keras.Sequential([*convs, layers.Flatten()]),
        keras.Sequential([*dense, layers.Dense(10, "softmax")]),
        loss="categorical_crossentropy",
        optimizer=keras.optimizers.Adam(1e-3),
        random_state=0,
        **_OPTIONS[method],
    )
    stop = AccuracyThresholdStopping(test, data["test_labels"])
    model.fit(
        source,
        np.eye(10, dtype="float32")[data["ys"]],
        target,
        batch_size=_BATCH_SIZE,
        steps_per_epoch=_STEPS_PER_EPOCH,
        epochs=_EPOCHS,
        callbacks=[stop],
        verbose=0,
    )
    print(stop.seconds, stop.accuracy)


if __name__ == "__main__":
    main(*sys.argv[1:])
