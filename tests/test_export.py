"""The SavedModel, ONNX and LiteRT exports of a `FittedModel`."""

import dataclasses
import json

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from fitted_models import CLASS_NAMES, build_small_model, create_pixels
from helpers import ROOT, start_python, wait_for_output
from PIL import Image
from runtimes import assert_file_matches_saved_model, run_litert

from muda_tf.data.framing import Framing
from muda_tf.inference.local_backend import LocalBackend
from muda_tf.inference.predictor import Predictor
from muda_tf.networks.fitted_model import FittedModel
from muda_tf.onnx_conversion.operations import TRANSLATORS
from muda_tf.serving.export import export_saved_model
from muda_tf.serving.runtimes import export_file
from muda_tf.serving.signatures import Servable


@pytest.fixture(scope="module")
def model():
    return build_small_model()


@pytest.fixture(scope="module")
def version(model, tmp_path_factory):
    return export_saved_model(model, tmp_path_factory.mktemp("export"))


def test_saved_model_matches_predict_per_row_without_keras(model, version, tmp_path):
    names = "a.png", "b.bmp", "c.gif", "d.webp"
    for name, pixels in zip(names, create_pixels(model.framing, 4), strict=True):
        Image.fromarray(pixels[..., 0]).resize((50, 21)).save(tmp_path / name, lossless=True)
    (tmp_path / "e.png").touch()
    (tmp_path / "f.png").write_text("not an image")
    files, script = sorted(tmp_path.iterdir()), ROOT / "tests" / "serve_without_keras.py"
    response = json.loads(wait_for_output(start_python(script, version, *files)))
    expected = Predictor(LocalBackend(model)).predict(files)
    assert np.diff(np.sort(expected.confidence[:4])).min() > 1e-3  # So a wrong row would fail.
    assert list(map(bool, response["error"])) == [False] * 4 + [True] * 2
    assert response["label"] == expected.labels
    for name in "probabilities", "uncertainty", "novelty":
        np.testing.assert_allclose(response[name], getattr(expected, name), atol=1e-4)


def test_serving_pixels_matches_keras_at_any_batch_size(model, version):
    signature = tf.saved_model.load(str(version)).signatures["serving_pixels"]
    images = create_pixels(model.framing, 5)
    batch, single = (signature(images=tf.constant(x)) for x in (images, images[2:3]))
    logits = model.to_keras()(images.astype("float32"))
    np.testing.assert_allclose(batch["probabilities"], tf.nn.softmax(logits), atol=1e-4)
    np.testing.assert_allclose(batch["uncertainty"][2], single["uncertainty"][0], atol=1e-5)


def test_saved_model_stores_each_weight_once_and_warmup_requests(model, version):
    stored = tf.train.list_variables(str(version / "variables" / "variables"))
    weight_count = sum(np.prod(shape) for name, shape in stored if "OBJECT_GRAPH" not in name)
    assert weight_count == model.to_keras().count_params()
    warmup = version / "assets.extra" / "tf_serving_warmup_requests"
    assert len(list(tf.data.TFRecordDataset(str(warmup)))) == 2


@pytest.mark.parametrize(("format", "opset"), [("onnx", 20), ("onnx", 18), ("litert", None)])
def test_exported_file_matches_saved_model(model, version, format, opset, tmp_path, monkeypatch):
    if opset == 18:  # An operation without a translation selects tf2onnx.
        monkeypatch.delitem(TRANSLATORS, "Conv2D")
    path = export_file(model, format, tmp_path / "model")
    assert_file_matches_saved_model(path, format, version, CLASS_NAMES)
    if opset:
        assert onnx.load(path).opset_import[0].version == opset


def test_temperature_changes_confidence_but_not_uncertainty(model):
    images = create_pixels(model.framing, 5)
    low, high = (dataclasses.replace(model, temperature=t).run_head(images) for t in (1, 9))
    np.testing.assert_array_equal(low["uncertainty"], high["uncertainty"])
    expected = tf.nn.softmax(np.log(low["probabilities"]) / 9)
    np.testing.assert_allclose(high["probabilities"], expected, atol=1e-5)


def test_digest_changes_with_each_field_that_affects_predictions(model):
    state = {**model.ood_detector.get_state(), "threshold": np.array(0.1)}
    changes = [
        {},
        {"class_names": [*CLASS_NAMES[:-1], "tea"]},
        {"framing": dataclasses.replace(model.framing, margin=4)},
        {"ood_detector": model.ood_detector.with_state(state)},
        {"temperature": 3.0},
    ]
    assert len({dataclasses.replace(model, **change).digest for change in changes}) == len(changes)


def test_int8_export_is_smaller_and_close_to_float32(model, tmp_path):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    body = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(256), layers.Dense(8)]
    features = keras.Sequential([keras.Input(model.framing.shape), *body])
    wide = dataclasses.replace(model, head=keras.Sequential([features, model.head.layers[1]]))
    paths = [export_file(wide, name, tmp_path / name) for name in ("litert", "litert_int8")]
    assert paths[1].stat().st_size < paths[0].stat().st_size / 3
    images = create_pixels(model.framing, 5)
    full, quantized = (run_litert(path, images)["probabilities"] for path in paths)
    np.testing.assert_allclose(quantized, full, atol=0.02)


@pytest.mark.parametrize(("layer_class", "expected"), [("Conv2D", 2), ("MaxPooling2D", 1)])
def test_servable_pads_one_photo_only_for_convolutional_model(layer_class, expected):
    def compute_logits(maps):
        """The first logit is the batch size."""
        batch_size = tf.shape(maps)[0]
        return tf.tile([[tf.cast(batch_size, tf.float32), 0.0]], [batch_size, 1])

    layer = getattr(keras.layers, layer_class)(1, 1)
    head = keras.layers.Lambda(compute_logits, output_shape=(2,))
    model = FittedModel(
        keras.Sequential([keras.Input([72, 72, 3]), layer, head]), "ab", Framing(72)
    )
    predict = Servable(model, ["a", "b"]).trace_signatures(model.framing.shape)["serving_pixels"]
    (probabilities,) = predict(tf.zeros([1, 72, 72, 3], tf.uint8))["probabilities"].numpy()
    assert np.log(probabilities[0] / probabilities[1]) == pytest.approx(expected, abs=1e-4)
