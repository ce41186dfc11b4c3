"""The custom layers and optimiser, against the built-in layers and NumPy formulas."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_arrays

from muda_tf import FusedAdam
from muda_tf.layers.fourier import FourierConv2D
from muda_tf.layers.fused import FusedBatchNorm, TableDropout


def run_forward_and_backward(layer, images):
    """Return the output and both gradients for a batch of unknown size, and the operations used."""

    @tf.function(input_signature=[tf.TensorSpec([None, *images.shape[1:]])])
    def compute_gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = tf.cast(layer(x, training=True), tf.float32)
            loss = tf.reduce_sum(tf.sin(output))
        return output, *tape.gradient(loss, [x, layer.kernel])

    graph = compute_gradients.get_concrete_function().graph
    return compute_gradients(images), {op.type for op in graph.get_operations()}


def compare_with_conv2d(shape, dtype="float32", **options):
    """Return the largest relative error against `Conv2D`, and the operations used."""
    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).normal(size=shape).astype("float32")
    fourier, builtin = FourierConv2D(dtype=dtype, **options), keras.layers.Conv2D(**options)
    fourier.build(shape)
    builtin.build(shape)
    fourier.set_weights(builtin.get_weights())
    results, operations = run_forward_and_backward(fourier, images)
    expected, _ = run_forward_and_backward(builtin, images)
    errors = [tf.norm(a - b) / tf.norm(b) for a, b in zip(results, expected, strict=True)]
    return max(errors), operations


@pytest.mark.parametrize("seed", range(6))
def test_fourier_convolution_matches_conv2d(seed):
    rng = np.random.default_rng(seed)
    image_size, channels, filters = rng.integers([7, 70, 70], [20, 80, 80]).tolist()
    error, operations = compare_with_conv2d(
        (seed + 1, image_size, image_size, channels),
        filters=filters,
        kernel_size=3 + seed % 3 * 2,
        padding=("same", "valid")[seed % 2],
        activation="tanh",
        bias_initializer="ones",
    )
    assert error < 1e-5 and "Conv2D" not in operations


def test_fourier_convolution_keeps_its_accuracy_in_bfloat16():
    """Each of about ten intermediate results is rounded, with a relative error of up to 2^-8."""
    error, operations = compare_with_conv2d(
        (2, 12, 12, 32), "mixed_bfloat16", filters=48, kernel_size=5
    )
    assert 2**-10 < error < 10 * 2**-8 and "Conv2D" not in operations


@pytest.mark.parametrize(
    ("width", "options"),
    [(9, {}), (8, {"strides": 2}), (8, {"kernel_size": 4}), (8, {"dilation_rate": 2})],
)
def test_fourier_convolution_falls_back_for_unsupported_shapes(width, options):
    options = {"filters": 64, "kernel_size": 5, "padding": "same", **options}
    error, operations = compare_with_conv2d((2, 8, width, 64), **options)
    assert error < 1e-5 and "Conv2D" in operations


@pytest.mark.parametrize("shape", [(2000, 5), (20, 10, 10, 5)])
def test_fused_batch_norm_matches_batch_normalization(shape):
    x = np.random.default_rng(0).normal(2, 3, shape).astype("float32")
    fused, builtin = FusedBatchNorm(), keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
    for training in (True, False):
        np.testing.assert_allclose(
            fused(x, training=training), builtin(x, training=training), atol=3e-3
        )
    assert_same_arrays(fused.get_weights(), builtin.get_weights(), 1e-3)


@pytest.mark.parametrize("by_channel", [False, True])
def test_table_dropout_preserves_rate_mean_and_noise_shape(by_channel):
    layer = TableDropout(0.4, noise_shape=(None, 1, 1, None) if by_channel else None, seed=0)
    dropped = layer(np.ones((2000, 2, 2, 15), "float32"), training=True).numpy()
    assert (dropped == 0).mean() == pytest.approx(0.4, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.02)
    assert (dropped == dropped[:, :1, :1]).all() == by_channel


def test_table_dropout_drops_units_nearly_independently():
    masks = TableDropout(0.5, seed=0)(np.ones((20_000, 70), "float32"), training=True).numpy()
    assert np.abs(np.corrcoef(masks.T) - np.eye(70)).max() < 0.13
    weights = np.random.default_rng(0).normal(size=70)
    assert (masks @ weights).var() == pytest.approx(np.sum(weights**2), rel=0.06)


def test_fused_adam_matches_adam_with_l2_penalty():
    rng = np.random.default_rng(0)
    expected, mean, square = rng.normal(size=5), 0, 0
    variable, optimizer = keras.Variable(expected, dtype="float32"), FusedAdam(0.1, l2=0.5)
    for step in range(1, 6):
        gradient = rng.normal(size=5)
        optimizer.apply([tf.constant(gradient, tf.float32)], [variable])
        gradient += 0.5 * expected
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        expected = expected - 0.1 * mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
    np.testing.assert_allclose(variable.numpy(), expected, atol=1e-4)
