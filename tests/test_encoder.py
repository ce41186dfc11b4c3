"""`Encoder`: its runtimes and its cache."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fitted_models import create_pixels

from muda_tf.backbones.encoder import Encoder
from muda_tf.data.framing import Framing
from muda_tf.inference.onnx_session import EncoderSession
from muda_tf.networks import build_frozen_network


def build_encoder(activation):
    framing, layers = Framing(8, margin=2), keras.layers
    dense = layers.Dense(5, activation, kernel_initializer=keras.initializers.Constant(1e-4))
    return Encoder(keras.Sequential([keras.Input(framing.shape), layers.Flatten(), dense]), framing)


def assert_matches_keras(encoder, features, pixels):
    expected = encoder.model(encoder.framing.crop(pixels).astype("float32"))
    np.testing.assert_allclose(features, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "merged_share"), [("resnet", 0), ("vit", 0), ("dinov2", 0), ("dinov2", 0.25)]
)
def test_encode_matches_keras_in_onnx_runtime(family, merged_share, backbones):
    options = {"ensemble": family != "resnet", "merged_share": merged_share}
    network = build_frozen_network(["a", "b"], str(backbones / family), 32, **options)
    encoder, pixels = Encoder(network.encoder, network.framing), create_pixels(network.framing, 60)
    features = encoder.encode(pixels)
    assert_matches_keras(encoder, features, pixels)
    session = EncoderSession.load(encoder.cache_name, encoder.framing)
    np.testing.assert_allclose(session.encode(pixels[-1:]), features[-1:], rtol=1e-5, atol=1e-5)


def test_encode_uses_tensorflow_if_an_operation_is_unsupported():
    encoder = build_encoder(tf.math.lgamma)
    pixels = create_pixels(encoder.framing, 3)
    assert_matches_keras(encoder, encoder.encode(pixels), pixels)
    assert EncoderSession.load(encoder.cache_name, encoder.framing) is None


def test_encode_converts_once_and_again_if_the_cache_is_corrupt(tmp_path, monkeypatch):
    conversions, convert = [], Encoder.convert_to_onnx
    monkeypatch.setattr(Encoder, "convert_to_onnx", lambda e: conversions.append(e) or convert(e))
    pixels = create_pixels(Framing(8, margin=2), 3)
    for _ in range(2):
        build_encoder("tanh").encode(pixels)
    assert len(conversions) == 1
    (path,) = (tmp_path / "cache").glob("onnx-*")
    path.write_bytes(path.read_bytes().replace(np.float32(1e-4).tobytes(), bytes(4)))
    encoder = build_encoder("tanh")
    assert_matches_keras(encoder, encoder.encode(pixels), pixels)
    assert len(conversions) == 2
