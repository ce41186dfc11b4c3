"""A frozen-backbone run in ONNX Runtime, and on several devices and workers."""

import csv
import json
import shutil
import socket

import numpy as np
import pytest
from helpers import start_python, wait_for_output

import muda_tf
from muda_tf.estimators.review import ReviewThresholds
from muda_tf.inference.local_backend import LocalBackend
from muda_tf.inference.onnx_model import OnnxModel
from muda_tf.inference.onnx_session import EncoderSession
from muda_tf.inference.predictor import Predictor

RUN_WITHOUT_TENSORFLOW = """
import json, sys
from muda_cli.main import main
for arguments in json.loads(sys.argv[1]):
    try:
        main(arguments)
    except SystemExit as stop:
        assert not stop.code, (arguments, stop.code)
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
# Prints the device of the weights, and the number of images, of each call to a head.
RUN_ON_TWO_DEVICES = """
import os
import tensorflow as tf
from muda_cli.main import main
from muda_tf.estimators.review import ReviewThresholds
from muda_tf.inference.local_backend import LocalBackend
from muda_tf.networks.fitted_model import FittedModel
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
run_head = FittedModel.run_head
def log_and_run_head(model, inputs):
    os.write(1, f"call {model.head.weights[0].value.device[-5:]} {len(inputs)}\\n".encode())
    return run_head(model, inputs)
FittedModel.run_head, LocalBackend.chunk_size = log_and_run_head, 8
main()
"""


@pytest.fixture(scope="module")
def root(adapt_photos, tmp_path_factory):
    """A directory with a finished `run`."""
    root = tmp_path_factory.mktemp("onnx")
    adapt_photos(root / "run")
    return root


@pytest.fixture(scope="module")
def expected(root, photo_directories):
    """The Keras head's predictions on new images."""
    predictor = Predictor(LocalBackend(muda_tf.load(root / "run").model))
    return predictor.predict(photo_directories / "later", embeddings=True)


def assert_same_predictions(actual, expected):
    assert actual.labels == expected.labels
    for name in "probabilities", "uncertainty", "novelty", "unknown", "embeddings":
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-4)


def assert_csv_matches(path, expected):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [row["path"] for row in rows] == expected.paths
    assert [row["label"] for row in rows] == expected.labels
    for name in "confidence", "uncertainty":
        np.testing.assert_allclose(
            [float(r[name]) for r in rows], getattr(expected, name), atol=1e-4
        )


def test_commands_do_not_import_tensorflow(root, expected, photo_directories, tmp_path):
    run, later = str(root / "run"), str(photo_directories / "later")
    commands = [
        ["predict", run, later, "--output", str(tmp_path / "out.csv")],
        ["evaluate", run, later],
        ["drift", run, str(photo_directories / "target")],
        ["suggest", run, "--count", "5", "--output", str(tmp_path / "labels.csv")],
    ]
    environment = {"CUDA_VISIBLE_DEVICES": ""}
    wait_for_output(start_python("-c", RUN_WITHOUT_TENSORFLOW, json.dumps(commands), **environment))
    assert_csv_matches(tmp_path / "out.csv", expected)


def test_predict_loads_no_encoder_for_cached_features(root, photo_directories, monkeypatch):
    monkeypatch.setattr(EncoderSession, "load", None)
    run = muda_tf.load(root / "run")
    assert run.predict(photo_directories / "target").readable.sum() == 60
    assert run.predict([]).probabilities.shape == (0, 3)


def test_predict_rebuilds_the_encoder_if_the_cache_is_deleted(
    root, expected, tmp_path, monkeypatch
):
    monkeypatch.setenv("MUDA_CACHE_DIR", str(tmp_path))
    predictor = muda_tf.load(root / "run").predictor
    model = predictor.backend.model
    assert isinstance(model, OnnxModel)
    assert not EncoderSession.load(model.encoder.cache_name, model.framing)
    assert_same_predictions(predictor.predict(expected.paths, embeddings=True), expected)
    assert EncoderSession.load(model.encoder.cache_name, model.framing)


def test_predict_applies_review_thresholds_as_keras_does(root, expected):
    run, threshold = muda_tf.load(root / "run"), float(np.median(expected.confidence))
    run.review_thresholds = ReviewThresholds({}, None, {}, threshold)
    outputs = run.predictor.backend.model.run_head(expected.embeddings)
    assert outputs["review"].any() and not outputs["review"].all()
    assert list(outputs["review"]) == list(run.model.run_head(expected.embeddings)["review"])


@pytest.mark.parametrize("state", ["missing", "corrupt", "stale"])
def test_predict_uses_keras_if_the_head_is_unusable(state, root, expected, tmp_path):
    run = muda_tf.load(shutil.copytree(root / "run", tmp_path / "run"))
    head_file, content = run.directory.head_file, run.directory.head_file.read_bytes()
    if state == "missing":
        head_file.unlink()
    elif state == "corrupt":
        head_file.write_bytes(
            content[:-300] + bytes(byte ^ 1 for byte in content[-300:-292]) + content[-292:]
        )
    else:
        run.directory.metrics_file.write_text(json.dumps({**run.metrics, "model_digest": "other"}))
    assert run.predictor.backend.model is run.model
    assert_same_predictions(run.predictor.predict(expected.paths, embeddings=True), expected)


def test_predict_spreads_over_two_workers_of_two_devices(
    root, expected, photo_directories, tmp_path
):
    with socket.socket() as first, socket.socket() as second:
        for listener in first, second:
            listener.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (first, second)]}
    command = "-c", RUN_ON_TWO_DEVICES, "predict", root / "run", photo_directories / "later"
    workers = [
        start_python(
            *(*command, "--output", tmp_path / f"{index}.csv"),
            TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
        )
        for index in range(2)
    ]
    try:
        outputs = list(map(wait_for_output, workers))
    finally:
        workers[1].kill()
    calls = [[line.split() for line in o.splitlines() if line.startswith("call")] for o in outputs]
    image_counts = [
        [sum(int(count) for _, d, count in worker if d == device) for device in ("CPU:0", "CPU:1")]
        for worker in calls
    ]
    assert image_counts == [[16, 16], [14, 14]]
    assert_csv_matches(tmp_path / "0.csv", expected)
    assert [path.name for path in tmp_path.iterdir() if path.is_file()] == ["0.csv"]
