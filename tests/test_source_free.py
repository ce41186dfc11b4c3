import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_arrays
from scipy.stats import entropy

import muda_tf
from muda_tf.data import pair_domains, target_alone
from muda_tf.methods import SourceFreeMUDA
from muda_tf.methods._class_prior import compute_prior_loss, estimate_class_prior
from muda_tf.training.checkpoints import Checkpoints, History

LABELS = np.arange(600) % 3
SOURCE = (2 * np.eye(3)[LABELS] + np.random.default_rng(0).normal(0, 0.3, (600, 3))).astype("f")
# The model below misclassifies a third of the other classes as the first.
TARGET = SOURCE + np.float32([1.8, 0, 0])


def add_noise(batch, seed):
    return batch + tf.random.stateless_normal(tf.shape(batch), seed, stddev=0.5)


def build_method(method_class=SourceFreeMUDA):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    feature_extractor = keras.Sequential(
        [keras.Input([3]), layers.BatchNormalization(), layers.Dense(30)]
    )
    classifier = keras.Sequential(
        [keras.Input([30]), layers.Dropout(0.3), layers.Dense(3, "softmax")]
    )
    feature_extractor.layers[1].set_weights([np.tile(np.eye(3), 10), np.zeros(30)])
    classifier.set_weights([np.tile(np.eye(3), 10).T / 10, np.zeros(3)])
    method = method_class(feature_extractor, classifier)
    method.compile(muda_tf.FusedAdam(0.01, l2=0.0), muda_tf.FusedAdam(0.01, l2=0.0))
    return method


def fit_target(model, target, steps, first_step=0):
    views = [lambda batch, seed: batch, add_noise]
    batches = target_alone(target, 64, target_augments=views, first_step=first_step)
    return model.fit(batches, steps_per_epoch=steps, verbose=0).history


def measure_accuracy(model, indices=slice(None)):
    return np.mean(np.argmax(model(TARGET[indices]), axis=1) == LABELS[indices])


def test_fit_trains_only_feature_extractor_without_source():
    model = build_method()
    fixed = [*model.classifier.weights, *model.feature_extractor.non_trainable_weights]
    before = [variable.numpy() for variable in fixed]
    assert measure_accuracy(model) < 0.85
    assert set(fit_target(model, TARGET, 100)) == {"loss", "adaptation_loss"}
    assert measure_accuracy(model) > 0.98
    assert_same_arrays(before, [variable.numpy() for variable in fixed])


def test_fit_keeps_weights_on_dominated_target_without_labels(caplog):
    model, indices = (
        build_method(),
        np.flatnonzero((LABELS == 1) & (TARGET[:, 0] < TARGET[:, 1] + 0.2)),
    )
    before = model.feature_extractor.get_weights()
    fit_target(model, TARGET[indices], 5)
    assert_same_arrays(before, model.feature_extractor.get_weights())
    assert "unchanged" in caplog.text and measure_accuracy(model, indices) < 0.9
    model, labelled = build_method(), (TARGET[indices][:10], LABELS[indices][:10])
    model.fit(pair_domains(labelled, TARGET[indices], 32), steps_per_epoch=100, verbose=0)
    assert measure_accuracy(model, indices) > 0.95


def test_resumed_fit_keeps_initial_class_prior(tmp_path):
    uninterrupted, resumed, target = build_method(), build_method(), SOURCE[LABELS < 2] * 3
    fit_target(uninterrupted, target, 3)
    np.testing.assert_allclose(uninterrupted.class_mix.numpy(), [0.5, 0.5, 0], atol=0.02)
    Checkpoints(tmp_path).save(uninterrupted, History())
    resumed(target)
    resumed.build_optimizers()
    Checkpoints(tmp_path).restore(resumed)
    for model in (uninterrupted, resumed):
        fit_target(model, target, 3, first_step=3)
    assert_same_arrays(uninterrupted.get_weights(), resumed.get_weights(), 1e-6)


def test_muda_defaults_improve_target_accuracy():
    model = build_method(muda_tf.MUDA)
    model.fit(pair_domains((SOURCE, LABELS), TARGET, 64), steps_per_epoch=300, verbose=0)
    assert measure_accuracy(model) > 0.95


def test_muda_raises_without_source():
    with pytest.raises(ValueError, match="MUDA needs a source"):
        fit_target(build_method(muda_tf.MUDA), TARGET, 1)


@pytest.mark.parametrize(
    ("first_fraction", "confidence", "expected"),
    [(0.6, 0.8, 0.5), (0.6, 0.99, 0.6), (0.9, 0.6, 0.9)],
)
def test_class_prior_is_uniform_only_if_errors_explain_imbalance(
    first_fraction, confidence, expected
):
    is_first = np.arange(1000) < 1000 * first_fraction
    probabilities = np.where(
        is_first[:, None], [confidence, 1 - confidence], [1 - confidence, confidence]
    )
    assert estimate_class_prior([probabilities])[0] == pytest.approx(expected, abs=1e-3)
    assert estimate_class_prior([probabilities, probabilities])[0] == pytest.approx(
        first_fraction, abs=1e-3
    )


def test_prior_loss_equals_kl_divergence():
    prior, *indices = np.random.default_rng(0).dirichlet(np.ones(5), 9)
    assert float(compute_prior_loss(np.array(indices), prior)) == pytest.approx(
        entropy(np.mean(indices, 0), prior), 1e-5
    )
