"""`adapt --model`, with and without the model's source images."""

import shlex
import shutil

import keras
import numpy as np
import pytest
from helpers import assert_same_arrays, run_cli, write_labels
from keras import layers
from PIL import Image

import muda_tf
from muda_tf import UserError

NAMES = ["café, noir", "2", "=1+1", "10"]
SHORT_RUN = ["STEPS=20", "BATCH_SIZE=16", "Recipe.snapshots=2"]
NO_OUTPUTS = {"export": False, "report": False}


def read_images(directory):
    files = [(path, i) for i, name in enumerate(NAMES) for path in (directory / name).iterdir()]
    pixels = np.stack([Image.open(path) for path, _ in sorted(files)])
    return pixels[..., None] / np.float32(255), np.array([label for _, label in sorted(files)])


def load_drop_in(run):
    return keras.saving.load_model(run.path / "adapted.keras")


@pytest.fixture(scope="module")
def model(digit_directories):
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(8, 3, activation="relu"), layers.Flatten(), layers.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input([8, 8, 1]), *stack])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.fit(*read_images(digit_directories / "source"), epochs=8, verbose=0)
    return model


def test_drop_in_matches_run_without_source(model, digit_directories, tmp_path):
    weights, target = model.get_weights(), digit_directories / "target"
    options = {"model": model, "class_names": NAMES, "gin": SHORT_RUN, **NO_OUTPUTS}
    run = muda_tf.adapt(target=target, output_dir=tmp_path / "run", **options)
    assert_same_arrays(model.get_weights(), weights)
    (pixels, labels), drop_in = read_images(target), load_drop_in(run)
    predicted = np.argmax(drop_in(pixels), axis=1)
    assert [NAMES[index] for index in predicted] == run.predict(pixels).labels
    assert np.sum(predicted == labels) >= np.sum(np.argmax(model(pixels), axis=1) == labels)
    assert not np.allclose(drop_in.get_weights()[0], weights[0])
    assert_same_arrays(drop_in.get_weights()[-2:], weights[-2:])

    run.suggest(10, tmp_path / "labels.csv")
    write_labels(tmp_path / "labels.csv")
    assert not run_cli(*shlex.split(run.next_round(tmp_path / "labels.csv"))[1:])
    second_round = muda_tf.load(tmp_path / "run-round2")
    assert len(second_round.directory.labels_file.read_text("utf-8").splitlines()) == 1 + 10


def test_frozen_run_resumes_and_repeats_with_class_order_from_source(
    model, digit_directories, tmp_path
):
    model.save(tmp_path / "model.keras")
    frozen = ["own_network.frozen=True", "Recipe.augment=None", "Recipe.target_augments=None"]
    paths = digit_directories / "source", digit_directories / "target", tmp_path / "run"
    options = {"model": tmp_path / "model.keras", "gin": SHORT_RUN + frozen, **NO_OUTPUTS}
    run = muda_tf.adapt(*paths, **options)
    assert run.class_names == NAMES and run.metrics["source_only"]["source_accuracy"] > 0.9
    assert run.metrics == muda_tf.adapt(*paths, **options).metrics

    (tmp_path / "model.keras").unlink()
    repeated = muda_tf.train(run.path / "config.gin", tmp_path / "repeated", **NO_OUTPUTS)
    assert_same_arrays(load_drop_in(run).get_weights(), load_drop_in(repeated).get_weights(), 1e-6)
    assert "--gin 'folders.labels=[" in repeated.next_round("labels.csv")


@pytest.mark.parametrize("cause", ["low_confidence", "one_class"])
def test_unchanged_model_trains_no_steps(cause, model, digit_directories, tmp_path):
    original, target = keras.models.clone_model(model), digit_directories / "target"
    one_class = digit_directories / "source" / NAMES[0]  # The model classifies these correctly.
    *hidden, kernel, bias = model.get_weights()
    divisor, target = (5, target) if cause == "low_confidence" else (1, one_class)
    original.set_weights([*hidden, kernel / divisor, bias / divisor])
    options = {"model": original, "pixel_scale": "0-1", **NO_OUTPUTS}
    run = muda_tf.adapt(None, target, tmp_path / "run", **options)
    assert run.metrics["adapted"]["step"] == 0 and run.metrics["verdict"]["status"] != "good"
    assert "unchanged" in run.metrics["verdict"]["why"]
    assert_same_arrays(load_drop_in(run).get_weights(), original.get_weights())


def test_class_missing_from_source_is_not_unknown(model, digit_directories, tmp_path):
    source = shutil.copytree(digit_directories / "source", tmp_path / "source")
    shutil.rmtree(source / "10")
    options = {"model": model, "class_names": NAMES, "gin": SHORT_RUN, **NO_OUTPUTS}
    run = muda_tf.adapt(source, digit_directories / "target", tmp_path / "run", **options)
    assert run.predict(digit_directories / "target" / "10").unknown.mean() < 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": sorted(NAMES)}, r"indicate \['café, noir', '2', '=1\+1', '10'\]"),
        ({"class_names": NAMES[:3]}, "has 4 classes, and --class_names has 3"),
        ({"class_names": NAMES, "method": "muda", "source": None}, "MUDA needs source images"),
        ({"channel_order": "grb"}, "must be rgb or bgr"),
        ({"channel_order": "bgr", "model": None}, "none is given"),
    ],
)
def test_adapt_rejects_model_arguments_before_writing(
    options, message, model, digit_directories, tmp_path
):
    paths = {name: digit_directories / name for name in ("source", "target")}
    with pytest.raises(UserError, match=message):
        muda_tf.adapt(output_dir=tmp_path / "run", **{**paths, "model": model, **options})
    assert not (tmp_path / "run").exists()
