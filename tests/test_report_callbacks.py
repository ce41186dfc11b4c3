import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import muda_tf
from muda_tf.callbacks.embedding import EmbeddingLogger
from muda_tf.callbacks.grad_cam import GradCamLogger

SOURCE = np.random.default_rng(0).random((12, 8, 8, 1), np.float32)
TARGET = SOURCE[::-1] + 5
LABELS = np.arange(12) % 2


def build_stages():
    body = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Flatten()]
    return keras.Sequential(body), keras.Sequential([layers.Dropout(0.5), layers.Dense(2)])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.head = build_stages()

    def call(self, x, training=False):
        return self.head(self.body(x, training=training), training=training)


def build_functional_model():
    pixels, (body, head) = keras.Input((8, 8, 1)), build_stages()
    return keras.Model(pixels, head(body(pixels)))


def read_summaries(log_dir):
    events = EventAccumulator(str(log_dir), size_guidance={"tensors": 0}).Reload()
    return {
        tag: {event.step: tf.make_ndarray(event.tensor_proto) for event in events.Tensors(tag)}
        for tag in events.Tags()["tensors"]
    }


def test_loggers_write_readable_summaries_during_fit(tmp_path):
    model = Subclassed()
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    infinite_dataset = tf.data.Dataset.from_tensor_slices((SOURCE, LABELS)).repeat().batch(5)
    callbacks = [
        EmbeddingLogger(tmp_path, infinite_dataset, TARGET, ["$x_", "_y"], samples=12, every=2),
        GradCamLogger(tmp_path, TARGET, ["$x_", "_y"], samples=1, every=2),
    ]
    model.fit(SOURCE, LABELS, epochs=3, callbacks=callbacks, verbose=0)
    events = read_summaries(tmp_path)
    assert events["embedding/proxy_a_distance"] == {1: 2.0}
    for tag in ("embedding/by_domain", "embedding/by_class", "grad_cam"):
        assert list(events[tag]) == [1]
        assert np.asarray(Image.open(io.BytesIO(events[tag][1][-1]))).std() > 10


@pytest.mark.parametrize(
    "build",
    [
        lambda: keras.Sequential(build_stages()),
        build_functional_model,
        lambda: muda_tf.MUDA(*build_stages()),
    ],
)
def test_loggers_change_no_variable(build, tmp_path):
    model = build()
    model(SOURCE)
    before = [variable.numpy() for variable in model.variables]
    for callback in (
        EmbeddingLogger(tmp_path, (SOURCE, LABELS), TARGET, samples=3),
        GradCamLogger(tmp_path, TARGET, samples=1),
    ):
        callback.set_model(model)
        callback.on_train_begin()
        callback.on_epoch_end(0)
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)
    assert set(read_summaries(tmp_path)) == {
        "embedding/by_domain",
        "embedding/by_class",
        "grad_cam",
    }


def test_embedding_logger_rejects_wrong_class_count_before_training(tmp_path):
    callback = EmbeddingLogger(tmp_path, SOURCE, TARGET, ["only one"])
    callback.set_model(build_functional_model())
    with pytest.raises(ValueError, match="Expected 2 class names"):
        callback.on_train_begin()
