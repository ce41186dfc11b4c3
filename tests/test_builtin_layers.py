import json
import zipfile

import keras
import numpy as np
from helpers import assert_same_arrays

from muda_tf.layers.builtin import clone_with_builtin_layers
from muda_tf.layers.fused import FusedBatchNorm
from muda_tf.networks import build_usps_network


def test_clone_with_builtin_layers_is_equivalent_and_has_no_custom_layer(tmp_path):
    network, rng = build_usps_network(list("abc")), np.random.default_rng(0)
    pixels = keras.Input([28, 28, 1])
    features = network.feature_extractor(pixels)
    extractor = keras.Model(pixels, features + FusedBatchNorm(scale=False)(features))
    model = keras.Sequential([extractor, network.classifier])
    model.set_weights([w + rng.uniform(0, 0.02, w.shape) for w in model.get_weights()])
    images, before = rng.uniform(0, 255, (2, 28, 28, 1)), model.get_weights()

    copy = clone_with_builtin_layers(model)
    copy.save(tmp_path / "builtin.keras")
    config = json.loads(zipfile.ZipFile(tmp_path / "builtin.keras").read("config.json"))
    assert "muda_tf" not in str(config)
    loaded = keras.saving.load_model(tmp_path / "builtin.keras")
    np.testing.assert_allclose(loaded(images), model(images), rtol=1e-4)
    copy.set_weights([0 * w for w in before])
    assert_same_arrays(before, model.get_weights())


def test_clone_with_builtin_layers_keeps_adapted_normalization():
    values = np.random.default_rng(0).normal(5, 3, (50, 4)).astype("float32")
    normalization = keras.layers.Normalization()
    normalization.adapt(values)
    model = keras.Sequential([keras.Input([4]), keras.Sequential([normalization])])
    expected = (values - values.mean(axis=0)) / values.std(axis=0)
    np.testing.assert_allclose(clone_with_builtin_layers(model)(values), expected, atol=1e-4)
