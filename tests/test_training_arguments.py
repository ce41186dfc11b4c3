"""The arguments of `compile` and `pretrain`, and of the constructor, against NumPy or Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FixedDropout, assert_same_arrays, build_small_muda, create_blobs
from scipy.special import softmax

import muda_tf
from muda_tf.data import pair_domains
from muda_tf.mc_prediction import predict_batch
from muda_tf.methods import MCC, MCD, Method

X, Y, TARGET = create_blobs(30)
layers, losses = keras.layers, keras.losses
WEIGHTS = np.linspace(0, 2, len(X), dtype="float32")


def build_models(activation=None, rate=1e-9):
    keras.utils.set_random_seed(0)
    f = keras.Sequential([keras.Input([4]), layers.Dense(5, "tanh")])
    return f, keras.Sequential(
        [keras.Input([5]), layers.Dropout(rate), layers.Dense(3, activation)]
    )


def compile_with_sgd(method, run_eagerly=True, **options):
    optimizers = keras.optimizers.SGD(0.5), keras.optimizers.SGD(0.5)
    method.compile(*optimizers, run_eagerly=run_eagerly, **options)
    return method


def compute_squared_error(labels, logits):
    return tf.square(tf.gather(logits, tf.cast(labels, tf.int32), batch_dims=1) - 3)


@pytest.mark.parametrize(
    ("loss", "activation", "arguments"),
    [
        (compute_squared_error, None, {}),
        ("sparse_categorical_crossentropy", "softmax", {"sample_weight": WEIGHTS}),
        (losses.SparseCategoricalCrossentropy(), "softmax", {"class_weight": {0: 5.0, 1: 0.1}}),
        (losses.CategoricalCrossentropy(True, 0.3), None, {"validation_split": 0.3}),
    ],
)
def test_pretrain_equals_keras_fit(loss, activation, arguments):
    reference = keras.Sequential(build_models(activation))
    reference.compile(keras.optimizers.SGD(0.5), loss, run_eagerly=True)
    labels = np.eye(3)[Y] if isinstance(loss, losses.CategoricalCrossentropy) else Y
    options = {"epochs": 2, "verbose": 0, "shuffle": False, **arguments}
    expected = reference.fit(X, labels, 32, **options).history
    method = compile_with_sgd(muda_tf.MUDA(*build_models(activation)), loss=loss)
    history = method.pretrain((X, Y), 32, **options).history
    assert_same_arrays(reference.get_weights(), method.inference_model().get_weights(), 1e-5)
    for name, values in expected.items():
        np.testing.assert_allclose(history[name], values, atol=1e-5)


@pytest.mark.parametrize("method_class", [muda_tf.MUDA, MCC, MCD])
def test_fit_gives_same_weights_for_logits_and_softmax(method_class):
    trained = []
    for activation, loss in ((None, "sparse_categorical_crossentropy"), ("softmax", None)):
        method = compile_with_sgd(
            method_class(*build_models(activation, 0.3), mc_samples=2), loss=loss
        )
        method.fit(tf.data.Dataset.from_tensors(((X, Y), (TARGET,))).repeat(2), verbose=0)
        trained.append([*method.get_weights(), *method.predict_with_uncertainty(TARGET)])
    assert_same_arrays(*trained, 1e-4)


def test_fit_rejects_class_weight():
    with pytest.raises(ValueError, match="`class_weight` is an argument of `pretrain`"):
        build_small_muda().fit(
            pair_domains((X, Y), TARGET), steps_per_epoch=1, class_weight={0: 2.0}
        )


def test_repeated_fit_traces_adaptation_step_once():
    traces = []

    class TraceCounter(Method):
        def adaptation_step(self, data):
            traces.append(data)
            source_x, source_y, _ = self.begin_step(data)
            loss, logits = self.compute_pretraining_loss(source_x, source_y)
            return self.end_step(source_y, logits, loss, loss)

    method = compile_with_sgd(TraceCounter(*build_models()), run_eagerly=False)
    for _ in range(2):
        method.pretrain((X, Y), 10, verbose=0)
        method.fit(pair_domains((X, Y), TARGET, 10), steps_per_epoch=2, verbose=0)
    assert (int(method.pretrain_steps_done), int(method.steps_done), len(traces)) == (6, 4, 1)


def test_sharpening_update_equals_numerical_entropy_gradient():
    masks = 2.0 * np.random.default_rng(0).integers(0, 2, (3, 4))
    kernel = np.random.default_rng(1).normal(size=(4, 3))

    def get_updated_bias(sharpening):
        f = keras.Sequential([keras.Input([4]), layers.Dense(4, kernel_initializer="identity")])
        c = keras.Sequential([keras.Input([4]), FixedDropout(masks, len(X)), layers.Dense(3)])
        c.set_weights([kernel, np.zeros(3)])
        method = muda_tf.MUDA(f, c, 3, sharpening=sharpening)
        method.compile(keras.optimizers.SGD(1.0), keras.optimizers.SGD(0.0), run_eagerly=True)
        method.fit(tf.data.Dataset.from_tensors(((X, Y), (TARGET,))), verbose=0)
        return f.get_weights()[1]

    def compute_entropy(bias):
        mean = softmax((TARGET + bias) * masks[:, None] @ kernel, axis=-1).mean(axis=0)
        return -(mean * np.log(mean)).sum(axis=1).mean()

    slope = np.array([compute_entropy(h) - compute_entropy(-h) for h in 1e-5 * np.eye(4)]) / 2e-5
    np.testing.assert_allclose(get_updated_bias(0) - get_updated_bias(0.7), 0.7 * slope, atol=1e-4)


@pytest.mark.parametrize("joint", [False, True])
def test_extract_features_pools_domains_only_with_joint_statistics(joint):
    f = keras.Sequential([keras.Input([4]), layers.BatchNormalization(epsilon=1e-9)])
    c = keras.Sequential([layers.Dropout(0.5), layers.Dense(3)])
    batches = X, TARGET[:7]
    features = muda_tf.MUDA(f, c, joint_statistics=joint).extract_features(*batches)
    for batch, result in zip(batches, features, strict=True):
        pool = np.concatenate(batches) if joint else batch
        np.testing.assert_allclose(result, (batch - pool.mean(0)) / pool.std(0), atol=1e-4)


@pytest.mark.parametrize(
    "augment",
    [layers.RandomFlip(seed=0), layers.RandomRotation(0.4, seed=0), layers.GaussianNoise(1.0)],
)
def test_uncertainty_excludes_augmentation_layers(augment):
    images = np.random.default_rng(0).normal(size=(32, 6, 6, 1)).astype("float32")
    f = keras.Sequential([keras.Input([6, 6, 1]), augment, layers.Flatten()])
    c = keras.Sequential([keras.Input([36]), layers.Dropout(1e-9), layers.Dense(3)])
    mean, uncertainty = muda_tf.MUDA(f, c).predict_with_uncertainty(images)
    np.testing.assert_allclose(mean, softmax(c(f(images, training=False)), axis=1), atol=1e-5)
    sequential = keras.Sequential([f, *c.layers])
    assert max(uncertainty.max(), np.max(predict_batch(sequential, images)["uncertainty"])) < 1e-4
    assert not np.allclose(f(images, training=True), f(images, training=False))


def test_predict_batch_features_are_deterministic_with_extractor_dropout():
    method = build_small_muda(feature_dropout=0.5, classifier_dropout=0.0)
    outputs = predict_batch(method.inference_model(), tf.constant(X))
    assert_same_arrays(
        [outputs["features"], outputs["embedding"]], [method.feature_extractor(X)] * 2
    )
    assert np.mean(outputs["uncertainty"]) > 0.01
