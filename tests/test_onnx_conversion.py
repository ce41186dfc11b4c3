"""The translation of TensorFlow graphs to ONNX, against TensorFlow's own results."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

from muda_tf.inference.onnx_session import create_session
from muda_tf.onnx_conversion.builder import UnsupportedOperationError
from muda_tf.onnx_conversion.converter import convert_function

INPUTS = np.random.default_rng(0).normal(size=(3, 7, 8, 4)).astype("float32")
SPEC = tf.TensorSpec([None, *INPUTS.shape[1:]], name="inputs")


def assert_same_outputs(functions, models=()):
    """Return the ONNX operation types."""
    converted = convert_function(lambda x: {n: f(x) for n, f in functions.items()}, SPEC, models)
    onnx.checker.check_model(converted)
    outputs = create_session(converted.SerializeToString()).run(list(functions), {"inputs": INPUTS})
    for (name, function), actual in zip(functions.items(), outputs, strict=True):
        expected = np.asarray(function(tf.constant(INPUTS)))
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, err_msg=name, strict=True)
    return [node.op_type for node in converted.graph.node]


def test_convert_function_matches_tensorflow_on_tensor_operations():
    def to_integers(x):
        return tf.cast(x * 5, tf.int32)

    assert_same_outputs(
        {
            "erfc": tf.math.erfc,
            "rsqrt": lambda x: tf.math.rsqrt(tf.math.squared_difference(x, 9.0)),
            "relu6": lambda x: tf.nn.relu6(5 * x),
            "floor_div": lambda x: to_integers(x) // 3,
            "floor_mod": lambda x: to_integers(x) % 3,
            "any": lambda x: tf.reduce_any(tf.not_equal(to_integers(x / 5), 0), -1),
            "all": lambda x: tf.reduce_all(x > -1, [2, 3], keepdims=True),
            "no_axes": lambda x: tf.reduce_sum(x, []),
            "argmax": lambda x: tf.argmax(x, 2, tf.int32),
            "top_k": lambda x: tf.math.top_k(x, 2).indices,
            "cumsum": lambda x: tf.cumsum(x, 1, exclusive=True, reverse=True),
            "matmul": lambda x: tf.matmul(x, x, transpose_a=True),
            "stack": lambda x: tf.stack(tf.unstack(x, axis=1)[::2], -1),
            "split": lambda x: tf.split(x, 2, axis=2)[1],
            "tile": lambda x: tf.tile(x, [1, 2, 1, 3]) + tf.ones_like(x)[:, :1, :, :1],
            "fill": lambda x: tf.fill(tf.shape(x), 2.0),
            "pad": lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 3], [0, 0]], constant_values=7),
            "gather": lambda x: tf.gather(x, [[3, 0]], axis=2),
            "take": lambda x: keras.ops.take_along_axis(x, tf.argmax(x, 1)[:, None], 1),
        }
    )


def test_convert_function_matches_tensorflow_on_random_slices():
    rng = np.random.default_rng(0)
    choices = [0, -1, 2, None, *np.s_[:, 1:, :-1, ::2, ::-1, -2:0:-2, 1:99]]

    def create_slicer():
        key = [choices[index] for index in rng.integers(len(choices), size=rng.integers(1, 4))]
        if rng.random() < 0.5:
            key.insert(rng.integers(len(key) + 1), ...)
        return lambda x: x[:, *key]

    assert_same_outputs({f"slice_{index}": create_slicer() for index in range(60)})


def test_convert_function_matches_keras_on_convolutions_and_pooling():
    keras.utils.set_random_seed(0)
    functions = {
        "valid": layers.Conv2D(3, (3, 2)),
        "same_strided": layers.Conv2D(3, (2, 3), 2, "same"),
        "depthwise": layers.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
        "global_pool": layers.GlobalAveragePooling2D(),
        "global_pool_keepdims": layers.GlobalAveragePooling2D(keepdims=True),
        "max_pool": layers.MaxPooling2D(3, 2, "same"),
        "average_pool": layers.AveragePooling2D(3, 2, "same"),
    }
    for layer in functions.values():
        layer.build(SPEC.shape)
    assert_same_outputs(functions)


def test_convert_function_fuses_layer_norm_and_gelu():
    norm = layers.LayerNormalization(epsilon=0.1)
    norm.build(SPEC.shape)
    norm.set_weights(list(np.random.default_rng(0).normal(size=(2, 4))))
    functions = {"norm": norm, "exact": tf.nn.gelu, "tanh": lambda x: tf.nn.gelu(x, True)}
    op_types = assert_same_outputs(functions, [norm])
    assert sorted(op_types) == ["Gelu", "Gelu", *["Identity"] * 3, "LayerNormalization"]


def test_convert_function_fuses_hard_sigmoid_only_with_its_constants():
    functions = {
        "hard_silu": lambda x: keras.ops.hard_silu(4 * x),
        "other_offset": lambda x: tf.nn.relu6(4 * x + 2) / 6,
        "other_divisor": lambda x: tf.nn.relu6(4 * x + 3) / 5,
    }
    assert assert_same_outputs(functions).count("HardSigmoid") == 1


def test_convert_function_names_unsupported_operations_that_outputs_need():
    with pytest.raises(UnsupportedOperationError, match="of Lgamma$"):
        convert_function(lambda x: {"y": (tf.math.digamma(x), tf.math.lgamma(x))[1] + 1}, SPEC)
