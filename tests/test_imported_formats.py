"""Each model format gives its own runtime's probabilities, and runs no code from the file."""

import shutil

import h5py
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from helpers import ROOT
from imported_models import (
    BUILDERS,
    PIXELS,
    build_convolutional,
    build_model,
    build_sequential,
    compute_probabilities,
)
from keras import layers
from onnx import helper, numpy_helper
from scipy.special import softmax

from muda_tf.errors import UserError
from muda_tf.networks.imported.formats import import_model
from muda_tf.networks.imported.preprocessing import Preprocessing

KERNEL = np.random.default_rng(0).normal(0, 0.1, (192, 3)).astype("float32")


def assert_probabilities(imported, expected, pixel_scale="0-1", pixels=PIXELS):
    actual = imported.predict_probabilities(pixels, Preprocessing(pixel_scale))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def reload_model(imported, directory):
    path = directory / f"copy{imported.suffix}"
    imported.save(path)
    copy = import_model(path)
    assert copy.digest == imported.digest
    return copy


@pytest.mark.parametrize("kind", BUILDERS)
def test_keras_model_matches_keras(kind):
    model = build_model(kind)
    assert_probabilities(import_model(model), compute_probabilities(kind, model))


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_keras_3_file_loads_under_any_name(name, tmp_path):
    (model := build_model("logits")).save(tmp_path / name)
    imported = import_model((tmp_path / name).rename(tmp_path / "model.bin"))
    assert_probabilities(imported, compute_probabilities("logits", model))


@pytest.mark.parametrize("name", ["nested_sequential", "transfer_learning"])
def test_keras_2_hdf5_matches_keras_2_under_keras_suffix(name, tmp_path):
    path = shutil.copy(ROOT / "tests" / "keras2" / f"{name}.h5", tmp_path / "model.keras")
    with h5py.File(path) as file:
        pixels, outputs = file["inputs"][:], file["outputs"][:]
    expected = outputs if name == "nested_sequential" else softmax(outputs, axis=1)
    imported = import_model(path)
    for model in imported, reload_model(imported, tmp_path):
        assert_probabilities(model, expected, "0-255", pixels)


def test_keras_model_keeps_adapted_normalization():
    normalization = layers.Normalization()
    normalization.adapt(PIXELS)
    model = build_sequential(normalization, layers.Flatten(), layers.Dense(3))
    imported = import_model(model)
    assert imported.declared_pixel_scale == "0-255"
    assert_probabilities(imported, softmax(model(PIXELS.astype("float32")), axis=1), "0-255")


def test_keras_hub_preprocessor_declares_pixel_scale():
    import keras_hub

    converter = keras_hub.layers.ImageConverter((8, 8), [0.01, 0.02, 0.03], [-1.0, -2.0, 0.5])
    model = keras_hub.models.ImageClassifier(
        keras_hub.models.VGGBackbone([1], [4], image_shape=(8, 8, 3)),
        num_classes=3,
        preprocessor=keras_hub.models.ImageClassifierPreprocessor(converter),
    )
    imported, expected = import_model(model), softmax(model.predict(PIXELS, verbose=0), axis=1)
    assert_probabilities(imported, expected, imported.declared_pixel_scale)
    assert imported.create_drop_in(imported.copy_for_training()).preprocessor


@pytest.mark.parametrize(
    ("function", "suffix"),
    [
        (keras.applications.mobilenet_v2.preprocess_input, ".keras"),
        (lambda x: tf.math.l2_normalize(x, axis=-1), ".zip"),
    ],
)
def test_lambda_in_model_object_reloads_without_its_code(function, suffix, tmp_path):
    backbone = build_sequential(layers.Lambda(function), layers.Flatten())
    model = build_sequential(backbone, layers.Dense(3))
    imported, expected = import_model(model), softmax(model(PIXELS.astype("float32")), axis=1)
    assert imported.suffix == suffix and imported.digest == import_model(model).digest
    assert_probabilities(reload_model(imported, tmp_path), expected, "0-255")


class CustomLayer(keras.Layer):
    def call(self, inputs):
        return inputs


@pytest.mark.parametrize("file_name", ["model.keras", "model.h5"])
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_convolutional(layers.Lambda(lambda x: x, name="bad")), "'bad' is a Lambda"),
        (lambda: build_convolutional(CustomLayer(name="bad")), "'bad' has the custom class"),
        (lambda: build_sequential(layers.Conv2D(2, 1, name="bad")), "'bad' has output shape"),
        (lambda: build_sequential(layers.Dense(2), shape=[10]), "not that of greyscale or RGB"),
    ],
)
def test_import_model_names_unsupported_layer(build, message, file_name, tmp_path):
    build().save(tmp_path / file_name)
    with pytest.raises(UserError, match=message):
        import_model(tmp_path / file_name)


def test_import_model_rejects_other_files(tmp_path):
    build_model("logits").save_weights(tmp_path / "model.weights.h5")
    for name in "model.pt", "model.onnx":
        (tmp_path / name).write_bytes(b"not a model")
    for name, message in {
        "model.weights.h5": "no architecture",
        "model.pt": "Export a PyTorch",
        "model.onnx": "Cannot read",
        "missing.keras": "no model at",
        ".": "not a .keras file",
    }.items():
        with pytest.raises(UserError, match=message):
            import_model(tmp_path / name)


def write_saved_model(directory, side_effect=lambda: None, batch_size=None, dtype=tf.float32):
    module = tf.Module()
    module.kernel = tf.Variable(KERNEL)

    @tf.function(input_signature=[tf.TensorSpec([batch_size, 8, 8, 3], dtype)], autograph=False)
    def serve(images):
        side_effect()
        features = tf.reshape(tf.cast(images, tf.float32), [-1, 192]) / 255
        return {"logits": features @ module.kernel, "features": features}

    tf.saved_model.save(module, str(directory), signatures=serve)
    return directory


def test_saved_model_from_keras_matches_keras(tmp_path):
    (model := build_model("nested")).export(tmp_path / "export", verbose=False)
    imported = import_model(tmp_path / "export")
    shutil.rmtree(tmp_path / "export")
    assert_probabilities(reload_model(imported, tmp_path), compute_probabilities("nested", model))


def test_saved_model_runs_with_fixed_batch_size_and_uint8_input(tmp_path):
    imported = import_model(write_saved_model(tmp_path, batch_size=2, dtype=tf.uint8))
    expected = softmax(PIXELS.reshape(5, -1) / 255 @ KERNEL, axis=1)
    assert_probabilities(imported, expected, imported.declared_pixel_scale)


@pytest.mark.parametrize("operation", ["WriteFile", "ReadFile", "PrintV2", "EagerPyFunc"])
def test_saved_model_rejects_nested_side_effect(operation, tmp_path):
    path = tmp_path / "side_effect.txt"
    function = {
        "WriteFile": lambda: tf.io.write_file(str(path), "text"),
        "ReadFile": lambda: tf.io.read_file(str(path)),
        "PrintV2": lambda: tf.raw_ops.PrintV2(input="text", output_stream=f"file://{path}"),
        "EagerPyFunc": lambda: tf.py_function(path.touch, [], []),
    }[operation]

    @tf.function(autograph=False)
    def run_operation():
        function()

    write_saved_model(tmp_path / "export", run_operation)
    with pytest.raises(UserError, match=f"uses the operation {operation}"):
        import_model(tmp_path / "export")
    assert not path.exists()


def build_onnx_model(shape, domain=""):
    nodes = [
        helper.make_node("Flatten", ["pixel_values"], ["features"]),
        helper.make_node("MatMul", ["features", "kernel"], ["scores"], domain=domain),
    ]
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("pixel_values", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, [shape[0], 3])],
        [numpy_helper.from_array(KERNEL, "kernel")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


@pytest.mark.parametrize(
    ("shape", "axes"), [([1, 3, 8, 8], (0, 3, 1, 2)), (["batch", 8, 8, 3], (0, 1, 2, 3))]
)
def test_onnx_model_matches_formula_with_external_data(shape, axes, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(build_onnx_model(shape), path, save_as_external_data=True, location="weights")
    imported = import_model(path)
    (tmp_path / "weights").unlink()
    expected = softmax(PIXELS.transpose(axes).reshape(5, -1) / 255 @ KERNEL, axis=1)
    assert_probabilities(reload_model(imported, tmp_path), expected)


def test_onnx_model_rejects_external_data_outside_its_directory(tmp_path):
    model, path = build_onnx_model([1, 3, 8, 8]), tmp_path / "model" / "model.onnx"
    (tmp_path / "weights").write_bytes(KERNEL.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../weights")
    model.graph.initializer[0].ClearField("raw_data")
    path.parent.mkdir()
    path.write_bytes(model.SerializeToString())
    with pytest.raises(UserError, match="outside|inside"):
        import_model(path)


def test_onnx_model_rejects_custom_operator(tmp_path):
    onnx.save(build_onnx_model([1, 3, 8, 8], "ai.onnx.contrib"), tmp_path / "model.onnx")
    with pytest.raises(UserError, match="non-standard operator ai.onnx.contrib.MatMul"):
        import_model(tmp_path / "model.onnx")
