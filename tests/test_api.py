"""The main job on photos, from Python: an ensemble of heads on a tiny frozen DINOv2."""

import dataclasses
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import start_python, wait_for_output, write_labels
from PIL import Image
from runtimes import assert_runtime_agrees

import muda_tf
from muda_tf import UserError
from muda_tf.data import loader
from muda_tf.inference.local_backend import LocalBackend
from muda_tf.inference.predictor import Predictor
from muda_tf.storage.files import write_csv


@pytest.fixture(scope="module")
def run(adapt_photos, photo_directories, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("api") / "run"
    return adapt_photos(output_directory, target_labels=photo_directories / "target", export=True)


def test_metrics_match_evaluation_of_loaded_run(run, photo_directories):
    served, verdict = run.metrics[run.metrics["shipped"]["model"]], run.metrics["verdict"]
    scores = muda_tf.load(run.path).evaluate(photo_directories / "target")
    assert scores["accuracy"] == served["target_accuracy"] > 0.9
    assert verdict["low"] <= verdict["accuracy"] <= verdict["high"]


def test_temperature_lowers_confidence_to_measured_accuracy(
    adapt_photos, photo_directories, tmp_path
):
    """Three fifths of the labels contradict the model, so the temperature must exceed 1."""
    target, other = photo_directories / "target", {"red": "green", "green": "blue", "blue": "red"}
    rows = [
        [path, other[path.parent.name] if index % 5 < 3 else path.parent.name, "measure"]
        for index, path in enumerate(sorted(target.glob("*/*.png")))
    ]
    write_csv(tmp_path / "labels.csv", ["path", "label", "purpose"], rows)
    run = muda_tf.load(adapt_photos(tmp_path / "run", labels=tmp_path / "labels.csv").path)
    uncalibrated = Predictor(LocalBackend(dataclasses.replace(run.model, temperature=1.0)))
    confidence = run.predict(target).confidence.mean()
    assert confidence == pytest.approx(run.metrics["verdict"]["accuracy"], abs=0.01)
    assert confidence == pytest.approx(0.4, abs=0.1)
    assert uncalibrated.predict(target).confidence.mean() > confidence + 0.05


def test_predict_agrees_across_input_forms(run, photo_directories):
    paths = sorted((photo_directories / "later").glob("*/1.png"))
    pil_images = [Image.open(path) for path in paths]
    pixels, expected = np.stack(pil_images), run.predict(paths)
    labelled = tf.data.Dataset.from_tensor_slices((pixels, [0, 1, 2])).batch(2)
    for images in (
        pil_images,
        pixels,
        pixels / 255,
        labelled,
        [paths[0], pil_images[1], pixels[2]],
    ):
        result = run.predict(images)
        np.testing.assert_allclose(result.probabilities, expected.probabilities, atol=1e-2)
    assert expected.labels == ["blue", "green", "red"] and not len(run.predict([]))
    result = run.predict([paths[0], photo_directories / "gone.png", paths[2]])
    assert result.labels == ["blue", "", "red"] and "no such file" in result.errors[1].lower()


def test_saved_model_matches_run_and_accepts_empty_batch(run, photo_directories):
    local, served = (
        m.predict(photo_directories / "later") for m in (run, muda_tf.load(run.path / "export"))
    )
    assert local.labels == served.labels and (local.unknown == served.unknown).all()
    np.testing.assert_allclose(local.uncertainty, served.uncertainty, atol=2e-2)
    model = tf.saved_model.load(str(run.path / "export" / "1"))
    empty_outputs = model.signatures["serving_default"](image_bytes=tf.constant([], tf.string))
    assert empty_outputs["probabilities"].shape == (0, 3)


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_runtime_export_matches_saved_model(run, format):
    assert_runtime_agrees(run, format)


def test_model_keras_loads_without_this_library(run):
    script = (
        "import sys, keras, keras_hub; model = keras.saving.load_model(sys.argv[1]);"
        "assert 'muda_tf' not in sys.modules;"
        "print(*keras.ops.softmax(model(keras.ops.ones([1, 32, 32, 3])))[0].numpy())"
    )
    printed = wait_for_output(start_python("-c", script, run.path / "model.keras")).split()
    expected = run.predict(np.ones((32, 32, 3), "uint8")).probabilities[0]
    np.testing.assert_allclose(np.array(printed, float), expected, atol=2e-2)


def test_repeated_adapt_and_predict_decode_no_image_again(
    adapt_photos, photo_directories, tmp_path, monkeypatch
):
    monkeypatch.setenv("MUDA_CACHE_DIR", str(tmp_path / "cache"))
    decoded, read = Counter(), loader.decode_image
    monkeypatch.setattr(
        loader, "decode_image", lambda p, side: decoded.update([p]) or read(p, side)
    )
    run = adapt_photos(tmp_path / "run", method="dann")
    adapt_photos(tmp_path / "run", method="dann")
    run.predict(photo_directories / "target")
    # A sample of the target is decoded once more, for the image statistics that `drift` uses.
    counts = Counter((Path(path).parents[1].name, count) for path, count in decoded.items())
    assert counts == {("source", 1): 60, ("target", 2): 60} and run.metrics["method"] == "DANN"


def test_repeated_adapt_rebuilds_damaged_files(run, adapt_photos, photo_directories, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    (copy / "model.keras").unlink()
    with pytest.raises(UserError, match="Repeat the run's command"):
        muda_tf.load(copy).export()
    with pytest.raises(UserError, match="at step 10"):
        adapt_photos(copy, ["STEPS=3"])
    assert "STEPS=3 " not in muda_tf.load(copy).next_round()
    moved = shutil.copytree(photo_directories / "target", tmp_path / "moved")
    assert adapt_photos(copy, target=moved).suggest(1)[0].path.startswith(str(moved))
    assert muda_tf.load(copy).predict(moved / "red" / "0.png").labels == ["red"]


def test_repeated_adapt_rebuilds_corrupt_teacher(run, adapt_photos, photo_directories, tmp_path):
    copy = muda_tf.load(shutil.copytree(run.path, tmp_path / "run"))
    copy.directory.teacher_file.write_bytes(b"corrupt")
    adapt_photos(copy.path, target_labels=photo_directories / "target")
    np.testing.assert_allclose(copy.teacher_predictions[1], run.teacher_predictions[1], atol=1e-5)


def test_evaluate_excludes_training_images_and_duplicates(run, photo_directories, tmp_path):
    for domain in ("source", "later"):
        shutil.copytree(photo_directories / domain / "red", tmp_path / "test" / "red" / domain)
    shutil.copytree(photo_directories / "later" / "blue", tmp_path / "test" / "other")
    scores = run.evaluate(tmp_path / "test")
    assert (scores["trained_on"], scores["images"], scores["unknown"]["strangers"]) == (18, 22, 20)
    (tmp_path / "test" / "other").rename(tmp_path / "test" / "bleu")
    with pytest.raises(UserError, match="Did you mean 'blue'"):
        run.evaluate(tmp_path / "test")


def test_suggested_labels_train_validate_and_are_not_suggested_again(
    run, adapt_photos, tmp_path, monkeypatch
):
    monkeypatch.setattr("muda_tf.estimators.sample_selection._MIN_MEASURED_ACCURACY", 0)
    first = run.suggest(15, tmp_path / "labels.csv")
    assert Counter((row.purpose, bool(row.guess)) for row in first) == {
        ("teach", True): 8,
        ("measure", False): 7,
    }
    write_labels(tmp_path / "labels.csv")
    with pytest.raises(UserError, match="exists"):
        run.suggest(15, tmp_path / "labels.csv")
    second_run = adapt_photos(tmp_path / "run", labels=tmp_path / "labels.csv")
    assert second_run.metrics["verdict"]["measured"]["images"] == 7
    assert second_run.evaluate(tmp_path / "labels.csv")["trained_on"] == 8
    paths = [row.path for row in first + second_run.suggest(100)]
    assert len(paths) == len(set(paths)) == 60
    (tmp_path / "labels.csv").unlink()
    with pytest.raises(UserError, match="such as .*labels-2.csv"):
        second_run.suggest(5, tmp_path / "labels.csv")
    copies = shutil.copytree(
        Path(paths[0]).parent, tmp_path / "copies" / Path(paths[0]).parent.name
    )
    assert len(run.suggest(100, labels=copies.parent)) == 40

    # The run's copy of them, on a target that they are no sample of, and that holds the source.
    targets = [Path(paths[0]).parents[2] / name for name in ("later", "source")]
    other = adapt_photos(
        tmp_path / "other", target=targets, labels=second_run.directory.labels_file
    )
    assert other.metrics["verdict"]["measured"] is None and len(other.suggest(200)) == 60


def test_adapt_skips_label_conflicts_and_rejects_unreadable_class(
    adapt_photos, photo_directories, skip_training, tmp_path
):
    skip_training()
    source = shutil.copytree(photo_directories / "source", tmp_path / "source")
    shutil.copy(source / "red" / "0.png", source / "blue" / "copy.png")
    (source / "grey").mkdir()
    (source / "grey" / "0.png").write_text("notes")
    with pytest.raises(UserError, match="No image of the class 'grey'"):
        adapt_photos(tmp_path / "run", source=source)
    shutil.rmtree(source / "grey")
    skipped = (adapt_photos(tmp_path / "run", source=source).path / "skipped.csv").read_text()
    assert skipped.count("under another class") == 2


def test_update_is_compared_on_both_targets_and_published(
    run, adapt_photos, photo_directories, tmp_path
):
    served, later = (
        shutil.copytree(run.path / "export", tmp_path / "served"),
        photo_directories / "later",
    )
    options = {"target": later, "target_labels": later, "export": True, "export_dir": served}
    update = adapt_photos(tmp_path / "update", source=None, update=run.path, **options)
    assert update.promotion.version == served / "2"
    assert [target.image_count for target in update.promotion.comparison.targets.values()] == [
        60,
        60,
    ]
    assert {Path(row.path).parts[-3] for row in update.suggest(120)} == {"later"}


def test_drift_separates_covariate_shift_from_fresh_images(run, photo_directories):
    pixels = np.stack([Image.open(path) for path in (photo_directories / "later").glob("*/*")])
    assert not run.drift(pixels).drifted
    darkened = run.drift(iter(pixels // 4))
    assert darkened.look["changed"] and darkened.image_quality["contrast"]["changed"]
