"""Backbones from local directories, as small random networks of the real architectures."""

import json
import shutil

import huggingface_hub.constants
import huggingface_hub.errors
import keras
import keras_hub
import numpy as np
import pytest
from helpers import run_cli
from PIL import Image

import muda_tf
from muda_tf.backbones.encoder import Encoder
from muda_tf.backbones.registry import load_backbone
from muda_tf.data.loader import ImageLoader
from muda_tf.errors import UserError
from muda_tf.networks import build_finetuned_network, build_frozen_network

CLASS_NAMES = ["a", "b"]
SIZE = 32
PIXELS = np.random.default_rng(0).integers(0, 255, (3, SIZE, SIZE, 3)).astype("float32")


@pytest.mark.parametrize("family", ["resnet", "vit", "dinov2"])
def test_features_equal_backbone_output_on_normalised_pixels(backbones, family):
    original = keras_hub.models.Backbone.from_preset(str(backbones / family))
    mean, deviation = (
        (0.5, 0.5) if family == "vit" else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    )
    images = ((PIXELS / 255 - mean) / deviation).astype("float32")
    output = original({"images": images} if family == "dinov2" else images).numpy()
    expected = output.mean((1, 2)) if family == "resnet" else output[:, 0]
    frozen = build_frozen_network(CLASS_NAMES, str(backbones / family), SIZE)
    tuned = build_finetuned_network(
        CLASS_NAMES, str(backbones / family), size=SIZE, trainable_stages=1
    )
    encoder = Encoder(frozen.encoder, frozen.framing)
    for model in (frozen.encoder, encoder.encode, tuned.feature_extractor):
        np.testing.assert_allclose(model(PIXELS), expected, rtol=1e-3, atol=1e-3)
    assert not frozen.encoder.trainable_weights
    assert 0 < len(tuned.feature_extractor.trainable_weights) < len(original.trainable_weights) / 2


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config.json", {"pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}}),
        ("preprocessor_config.json", {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}),
    ],
)
def test_load_backbone_prefers_normalisation_from_config_file(file, settings, backbones, tmp_path):
    path = shutil.copytree(backbones / "vit", tmp_path / "vit") / file
    path.write_text(json.dumps(settings | (json.loads(path.read_text()) if path.exists() else {})))
    normalization = load_backbone(str(path.parent), SIZE).normalization
    expected = (PIXELS / 255 - [0.1, 0.2, 0.3]) / [0.4, 0.5, 0.6]
    np.testing.assert_allclose(
        PIXELS * normalization.scale + normalization.offset, expected, atol=1e-6
    )


def test_load_backbone_offline_uses_cache_or_raises(backbones, tmp_path, monkeypatch):
    revision = "0" * 40
    cached = tmp_path / "models--some--vit" / "snapshots" / revision
    shutil.copytree(backbones / "vit", cached)
    (cached / "preprocessor_config.json").write_text('{"image_mean": [0], "image_std": [1]}')
    requests = []

    def raise_offline_error(self, repo_id, **_):
        requests.append(repo_id)
        raise huggingface_hub.errors.OfflineModeIsEnabled

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", raise_offline_error)
    backbone = load_backbone(f"hf://some/vit@{revision}", SIZE)
    assert backbone.normalization.scale == [1 / 255] and not requests
    with pytest.raises(UserError, match="not on this machine, and Hugging Face cannot be reached"):
        load_backbone("hf://some/other", SIZE)


@pytest.mark.parametrize(("stage_dropout", "rates"), [(True, [0.1, 0.1, 0.5]), (False, [])])
def test_finetuned_resnet_has_dropout_only_with_stage_dropout(stage_dropout, rates, backbones):
    network = build_finetuned_network(
        CLASS_NAMES, str(backbones / "resnet"), size=SIZE, stage_dropout=stage_dropout
    )
    layers = network.feature_extractor.layers[2].layers
    assert [layer.rate for layer in layers if isinstance(layer, keras.layers.Dropout)] == rates


def test_frozen_network_rejects_backbone_without_weights(backbones, tmp_path):
    shutil.copy(backbones / "resnet" / "config.json", tmp_path)
    with pytest.raises(UserError, match="Cannot load the backbone"):
        build_frozen_network(CLASS_NAMES, str(tmp_path), SIZE)


def test_ensemble_encoder_concatenates_class_token_mean_and_central_mean(backbones):
    original = keras_hub.models.Backbone.from_preset(str(backbones / "dinov2"))
    images = ((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype("float32")
    tokens = original({"images": images}).numpy()
    centre = tokens[:, 1:].reshape(3, 4, 4, -1)[:, 1:3, 1:3]
    expected = np.hstack([tokens[:, 0], tokens[:, 1:].mean(1), centre.mean((1, 2))])
    network = build_frozen_network(CLASS_NAMES, str(backbones / "dinov2"), SIZE, ensemble=True)
    for model in (network.encoder, Encoder(network.encoder, network.framing).encode):
        np.testing.assert_allclose(model(PIXELS), expected, atol=1e-3)


def test_feature_cache_tracks_content_and_weights_and_survives_corruption(
    backbones, tmp_path, monkeypatch
):
    network, path = (
        build_frozen_network(CLASS_NAMES, str(backbones / "resnet"), SIZE),
        tmp_path / "a.png",
    )

    def load_features(network):
        encoder = Encoder(network.encoder, network.framing)
        return ImageLoader().load([str(path)], network.framing, encoder)

    for pixels in PIXELS[:2]:
        Image.fromarray(pixels.astype("uint8")).save(path)
        expected = network.encoder(pixels[None])
        np.testing.assert_allclose(load_features(network), expected, rtol=1e-4, atol=1e-4)
    for file in (tmp_path / "cache").glob("*.sqlite"):
        file.write_bytes(b"not a database" * 100)
    np.testing.assert_allclose(load_features(network), expected, rtol=1e-4, atol=1e-4)
    other = build_frozen_network(CLASS_NAMES, str(backbones / "vit"), SIZE)
    np.testing.assert_allclose(load_features(other), other.encoder(PIXELS[1:2]), atol=1e-4)
    monkeypatch.setattr("muda_tf.data.loader.decode_image", None)  # A hit decodes nothing.
    assert load_features(network).shape == (1, 16)


@pytest.mark.parametrize(
    ("config", "family", "layout", "settings", "write_outputs"),
    [
        (
            "visda",
            "resnet",
            ["visda2017/train", "visda2017/validation"],
            ["finetuned_network.size=72", "resized_crop_and_flip.size=72"],
            True,
        ),
        (
            "office31",
            "vit",
            ["office31/amazon/images", "office31/webcam"],
            ["finetuned_network.size=32", "crop_and_flip.size=32"],
            False,
        ),
        (
            "office31_frozen_plus",
            "dinov2",
            ["office31/amazon", "office31/webcam/images"],
            ["frozen_network.size=32"],
            False,
        ),
    ],
)
@pytest.mark.usefixtures("skip_rendering")
def test_photo_config_trains_on_published_layout(
    config, family, layout, settings, write_outputs, backbones, digit_directories, tmp_path
):
    for domain, directory in zip(("source", "target"), layout, strict=True):
        shutil.copytree(digit_directories / domain, tmp_path / directory)
    gin = ["PRETRAIN_STEPS=2", "STEPS=2", "BATCH_SIZE=4", "Recipe.snapshots=1", *settings]
    gin += [f"BACKBONE='{backbones / family}'", "finetuned_network.head=[16, 0.5]"]
    options = {"data_dir": tmp_path, "export": write_outputs, "report": write_outputs}
    run = muda_tf.train(config, tmp_path / "run", gin=gin, **options)
    for output in ("export/1/saved_model.pb", "report.html"):
        assert (run.path / output).exists() == write_outputs
    assert not run_cli("evaluate", run.path, tmp_path / layout[1], "--output", tmp_path / "s.json")
    scores = json.loads((tmp_path / "s.json").read_text("utf-8"))
    expected = run.metrics[run.metrics["shipped"]["model"]]["target_calibration_error"]
    assert scores["calibration_error"] == pytest.approx(expected, abs=0.02)
