import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_arrays, build_small_muda, create_blobs

from muda_tf.mc_dropout import has_dropout, sample_with_shared_masks
from muda_tf.uncertainty import compute_divergence_loss


@pytest.mark.parametrize("seed", range(10))
def test_divergence_loss_equals_formula_of_paper(seed):
    rng = np.random.default_rng(seed)
    passes, count, classes = rng.integers(2, 12, 3)
    samples = rng.dirichlet(np.ones(classes), (passes, count))
    norms = []
    for y in samples.transpose(1, 0, 2):
        variance = np.diag(y.T @ y / passes - np.outer(y.mean(0), y.mean(0)))
        norms.append(np.linalg.norm(np.sqrt(variance)))
    assert float(compute_divergence_loss(tf.constant(samples, tf.float32))) == pytest.approx(
        np.mean(norms), abs=1e-6
    )


def test_divergence_loss_gradient_is_finite_at_zero_variance():
    samples = tf.Variable(np.tile(np.eye(3, dtype="float32"), (4, 1, 1)))
    with tf.GradientTape() as tape:
        loss = compute_divergence_loss(samples)
    assert np.isfinite(tape.gradient(loss, samples)).all()


def test_predict_with_uncertainty_uses_moving_statistics_and_updates_no_variable():
    model, (x, _, _) = build_small_muda(), create_blobs()
    model(x)
    before = [variable.numpy() for variable in model.variables]
    mean, uncertainty = model.predict_with_uncertainty(x)
    assert mean.shape == (64, 3) and uncertainty.min() > 1e-4
    assert_same_arrays(before, [variable.numpy() for variable in model.variables])
    assert model.feature_extractor.layers[1].trainable
    perturbed = np.concatenate([x[:1], x[1:] + 100])
    np.testing.assert_allclose(model.predict_with_uncertainty(perturbed)[0][0], mean[0], atol=1e-6)


def test_sample_with_shared_masks_is_independent_of_batch():
    classifier = build_small_muda().classifier
    features = np.random.default_rng(0).normal(size=(5, 8)).astype("float32")
    in_batch = sample_with_shared_masks(classifier, tf.constant(features), 6).numpy()
    alone = sample_with_shared_masks(classifier, tf.constant(features[3:4]), 6).numpy()
    np.testing.assert_allclose(in_batch[:, 3], alone[:, 0], atol=1e-6)
    assert in_batch.std(axis=0).max() > 0.01


def test_has_dropout_finds_nested_and_recurrent_dropout():
    class Block(keras.Layer):
        def __init__(self, rate):
            super().__init__()
            self.parts = {"drop": [keras.layers.Dropout(rate)]}

    assert has_dropout(keras.Sequential([Block(0.1)]))
    assert has_dropout(keras.layers.LSTM(2, dropout=0.2))
    assert not has_dropout(keras.Sequential([Block(0.0), keras.layers.RandomFlip()]))
