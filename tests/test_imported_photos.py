"""An imported model as a member of the teacher, and the small model, on tiny backbones."""

import shlex

import keras
import numpy as np
import pytest
import safetensors.numpy
from keras import layers
from PIL import Image

import muda_tf
from muda_tf.estimators.accuracy import AccuracyEstimate
from muda_tf.estimators.imported_member import BackboneReference, weigh_text_member
from muda_tf.estimators.members import create_member
from muda_tf.estimators.teacher import TeacherEnsemble
from muda_tf.stages.distill import discount_estimate

NAMES = ["red", "green", "blue"]
SHORT_DISTILLATION = ["Distiller.view_count=2"]


def build_colour_model(bias=(0, 0, 0)):
    """Return a model of 72-pixel images whose logits are the channel means plus `bias`."""
    stack = layers.Conv2D(3, 1), layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input([72, 72, 3]), *stack])
    model.set_weights([np.eye(3)[None, None], np.zeros(3), 10 * np.eye(3), np.array(bias)])
    return model


def measure_accuracy(model, directory):
    paths = sorted(directory.glob("*/*"))
    pixels = np.stack([Image.open(path).resize((72, 72)) for path in paths]) / np.float32(255)
    labels = [NAMES.index(path.parent.name) for path in paths]
    return np.mean(np.argmax(model(pixels), axis=1) == labels)


def test_ensemble_corrects_biased_model_and_its_drop_in(adapt_photos, photo_directories, tmp_path):
    model, unseen = build_colour_model(bias=(3.8, 0, 0)), photo_directories / "later"
    options = {"source": None, "model": model, "pixel_scale": "0-1", "channel_order": "rgb"}
    run = adapt_photos(tmp_path / "run", SHORT_DISTILLATION, **options)
    drop_in = keras.saving.load_model(run.path / "adapted.keras")
    assert measure_accuracy(model, unseen) < 0.8 and measure_accuracy(drop_in, unseen) > 0.9
    assert not np.allclose(drop_in.get_weights()[0], model.get_weights()[0])
    assert np.mean(np.array(run.predict(unseen / "green").labels) == "1") > 0.9


def test_saved_model_teaches_run_without_drop_in(adapt_photos, photo_directories, tmp_path, caplog):
    build_colour_model().export(tmp_path / "export", verbose=False)
    options = {"source": None, "model": tmp_path / "export", "pixel_scale": "0-1"}
    run = adapt_photos(tmp_path / "run", **options)
    assert "no drop-in" in caplog.text and not (run.path / "adapted.keras").exists()
    assert np.mean(np.array(run.predict(photo_directories / "later/blue").labels) == "2") > 0.9
    words = shlex.split(run.next_round("labels.csv"))
    options["model"] = words[words.index("--model") + 1]
    assert options["model"] == str(run.path / "original.zip")
    assert run.metrics == adapt_photos(tmp_path / "run", **options).metrics


def write_tiny_mobilenet(directory):
    """Write random weights under timm's names, with one block of 8 channels in each stage."""
    rng, weights = np.random.default_rng(0), {}

    def add_convolution(name, norm=None, input_count=8, size=1):
        deviation = (input_count * size**2) ** -0.5
        weights[f"{name}.weight"] = rng.normal(0, deviation, (8, input_count, size, size))
        weights[f"{norm or name}.bias"] = np.full(8, 0.5)
        for key, value in (
            {"weight": 1, "running_mean": 0, "running_var": 1}.items() if norm else ()
        ):
            weights[f"{norm}.{key}"] = np.full(8, value)

    add_convolution("conv_stem", "bn1", 3, 3)
    add_convolution("blocks.0.0.conv_dw", "blocks.0.0.bn1", 1, 3)
    add_convolution("blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for block in "blocks.3.0", "blocks.4.0":
        add_convolution(f"{block}.conv_pw", f"{block}.bn1")
        add_convolution(f"{block}.conv_dw", f"{block}.bn2", 1, 3)
        add_convolution(f"{block}.se.conv_reduce")
        add_convolution(f"{block}.se.conv_expand")
        add_convolution(f"{block}.conv_pwl", f"{block}.bn3")
    add_convolution("blocks.6.0.conv", "blocks.6.0.bn1")
    add_convolution("conv_head")
    arrays = {name: value.astype(np.float32) for name, value in weights.items()}
    safetensors.numpy.save_file(arrays, directory / "model.safetensors")


def test_small_model_is_served_with_its_own_verdict(adapt_photos, photo_directories, tmp_path):
    write_tiny_mobilenet(tmp_path)
    bindings = [*SHORT_DISTILLATION, f"Recipe.student={str(tmp_path)!r}"]
    target = photo_directories / "target"
    adapt_photos(tmp_path / "run", bindings, model_size="small", target_labels=target)
    run = muda_tf.load(tmp_path / "run")
    assert run.model.encoder.feature_dimension == 3 * 8
    assert run.evaluate(photo_directories / "later")["accuracy"] > 0.9
    assert run.evaluate(target)["accuracy"] == run.metrics["adapted"]["target_accuracy"]
    assert run.model.temperature == run.metrics["verdict"]["temperature"] != 1
    assert run.model.digest == run.metrics["model_digest"]


def test_adapt_rejects_unknown_model_size(adapt_photos, tmp_path):
    with pytest.raises(muda_tf.UserError, match="'default' or 'small'"):
        adapt_photos(tmp_path / "run", model_size="tiny")


def test_discount_estimate_counts_disagreements_as_errors():
    estimate = discount_estimate(AccuracyEstimate(0.9, 0.8, 1.0, "Evidence."), 80, 100)
    # The Wilson interval of 80 in 100 is 0.711 to 0.867.
    expected = pytest.approx((0.72, 0.8 * 0.711, 0.867), abs=1e-3)
    assert (estimate.accuracy, estimate.low, estimate.high) == expected


@pytest.mark.parametrize(
    ("shift", "is_descriptive", "expected"), [(0, True, 1), (1, True, 0), (0, False, 0)]
)
def test_text_member_needs_descriptive_names_that_model_supports(shift, is_descriptive, expected):
    logits = np.eye(3)[np.arange(30) % 3]
    text = create_member(np.roll(logits, shift, axis=1))
    assert weigh_text_member(text, create_member(logits), is_descriptive).weights.mean() == expected


def test_backbone_reference_confirms_only_predictions_that_follow_features():
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    features = np.eye(8)[labels] + rng.normal(0, 0.1, (60, 8))
    reference = BackboneReference(TeacherEnsemble(), features, text=None)
    for predicted, low, high in (labels, 0.95, 1), (rng.permutation(labels), 0, 0.6):
        assert low <= np.mean(reference(np.eye(3)[predicted]).argmax(axis=1) == predicted) <= high
