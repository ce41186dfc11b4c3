"""Every comparison method trains, resumes, saves and reloads, on a small vector model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_arrays

from muda_tf import FusedAdam, methods
from muda_tf.config.registry import METHODS
from muda_tf.mc_dropout import has_dropout
from muda_tf.training.checkpoints import Checkpoints, History

BASELINES = [name for name, cls in METHODS.items() if cls not in (methods.MUDA, methods.SourceOnly)]
LABELS = np.arange(48) % 3
SOURCE = (3 * np.eye(4)[LABELS] + np.random.default_rng(0).normal(0, 0.3, (48, 4))).astype("f")
TARGET = SOURCE + 0.3


def build_method(name):
    keras.utils.set_random_seed(0)
    extractor = keras.Sequential([keras.Input([4]), keras.layers.Dense(8, "tanh")])
    classifier = keras.Sequential(
        [keras.Input([8]), keras.layers.Dropout(0.1), keras.layers.Dense(3)]
    )
    method = METHODS[name](extractor, classifier)
    method.compile(FusedAdam(0.03), FusedAdam(0.03))
    method(SOURCE)
    method.build_optimizers()
    return method


def fit_two_steps(method):
    batches = tf.data.Dataset.from_tensors(((SOURCE, LABELS), (TARGET,))).repeat(2)
    return method.fit(batches, verbose=0).history


@pytest.mark.parametrize("name", BASELINES)
def test_method_trains_resumes_saves_and_exports(name, tmp_path):
    method = build_method(name)
    losses = [method.train_step(((SOURCE, LABELS), ()))["loss"] for _ in range(3)]
    assert losses[-1] < losses[0] and int(method.pretrain_steps_done) == 3
    inference = method.inference_model()
    assert len(inference.layers) == 2 and has_dropout(inference.layers[-1])
    pretrained = inference(SOURCE).numpy()

    assert np.isfinite(fit_two_steps(method)["adaptation_loss"]).all()
    assert not np.allclose(inference(SOURCE), pretrained)
    inference.save(tmp_path / "inference.keras")
    exported = keras.saving.load_model(tmp_path / "inference.keras")
    np.testing.assert_allclose(exported(TARGET), method(TARGET), atol=1e-6)

    method.save(tmp_path / "method.keras")
    loaded = keras.saving.load_model(tmp_path / "method.keras")
    assert_same_arrays(method.get_weights(), loaded.get_weights())

    checkpoints, restored = Checkpoints(tmp_path), build_method(name)
    checkpoints.save(method, History())
    checkpoints.restore(restored)
    assert_same_arrays(method.get_weights(), restored.get_weights())

    # Repeating two steps from the checkpoint reuses the traced graph.
    fit_two_steps(method)
    expected = method.get_weights()
    checkpoints.restore(method)
    fit_two_steps(method)
    assert_same_arrays(expected, method.get_weights(), 1e-6)
