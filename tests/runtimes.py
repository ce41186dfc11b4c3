"""Runs an ONNX or LiteRT file in its own runtime."""

import json

import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from muda_tf.evaluation.result import OUTPUT_NAMES


def assert_runtime_agrees(run, format):
    version = run.path / "export" / "1"
    assert_file_matches_saved_model(run.export(format=format), format, version, run.class_names)


def assert_file_matches_saved_model(path, format, version, class_names):
    metadata = json.loads(path.with_name(f"{path.name}.json").read_text("utf-8"))
    assert metadata["class_names"] == class_names
    images = np.random.default_rng(0).integers(0, 255, (3, *metadata["input_shape"]), "uint8")
    saved_model = tf.saved_model.load(str(version))
    expected = saved_model.signatures["serving_pixels"](images=tf.constant(images))
    outputs = (run_onnx if format == "onnx" else run_litert)(path, images)
    assert set(outputs) == set(OUTPUT_NAMES) & set(expected)
    for name, values in outputs.items():
        np.testing.assert_allclose(
            1.0 * values, 1.0 * expected[name].numpy(), atol=1e-3, err_msg=name
        )


def run_onnx(path, images):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"images": images}), strict=True))


def run_litert(path, images):
    runner = Interpreter(str(path)).get_signature_runner()  # It has only built-in operations.
    rows = [runner(images=image[None]) for image in images]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
