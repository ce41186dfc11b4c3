"""The ways to add a method that docs/methods.md describes."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, assert_same_arrays, create_blobs
from scipy import special, stats

from muda_tf.data import pair_domains
from muda_tf.methods import MUDA, SourceFreeMUDA

X, Y, TARGET = create_blobs(12)
BATCH = (tf.constant(X), tf.constant(Y)), (tf.constant(TARGET),)


def build_method(method_class, dropout_rate=0.5):
    keras.utils.set_random_seed(0)
    extractor = keras.Sequential([keras.Input([4]), keras.layers.Dense(5, "tanh")])
    head = [keras.layers.Dropout(dropout_rate), keras.layers.Dense(3)]
    method = method_class(extractor, keras.Sequential([keras.Input([5]), *head]))
    method.compile(keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1), run_eagerly=True)
    method(X)
    return method


def test_documented_method_minimises_entropy_and_reloads(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.S)
    exec(example, namespace := {"__name__": __name__})
    method = build_method(namespace["MinimumEntropy"], dropout_rate=0.0)
    method.pretrain((X, Y), verbose=0)
    expected = stats.entropy(special.softmax(method(TARGET), axis=1), axis=1).mean()

    batches = pair_domains((X, Y), TARGET, len(X))
    losses = method.fit(batches, steps_per_epoch=1, epochs=5, verbose=0).history["adaptation_loss"]
    assert losses[0] == pytest.approx(expected, abs=1e-5)
    assert losses[-1] < losses[0]

    method.save(tmp_path / "method.keras")
    loaded = keras.saving.load_model(tmp_path / "method.keras")
    assert type(loaded) is type(method)
    assert_same_arrays(method.get_weights(), loaded.get_weights())


@pytest.mark.parametrize("base", [MUDA, SourceFreeMUDA])
@pytest.mark.parametrize("name", ["adaptation_step", "train_step"])
def test_overridden_step_runs_once_and_can_call_super(base, name):
    batches = []

    def record_batch(self, data):
        batches.append(data)
        return getattr(base, name)(self, data)

    method, reference = (
        build_method(type("Custom", (base,), {name: record_batch})),
        build_method(base),
    )
    method.train_step(BATCH)
    reference.train_step(BATCH)
    assert len(batches) == int(method.steps_done) == 1
    assert_same_arrays(method.get_weights(), reference.get_weights())


def test_overridden_adaptation_step_replaces_muda_step_but_not_pretraining():
    class FrozenMUDA(MUDA):
        def adaptation_step(self, data):
            self.begin_step(data)
            return self.end_step(None, None, tf.constant(0.0), tf.constant(7.0))

    method = build_method(FrozenMUDA)
    initial = method.feature_extractor.get_weights()
    assert method.train_step(BATCH)["adaptation_loss"] == 7
    assert_same_arrays(initial, method.feature_extractor.get_weights())
    assert "adaptation_loss" not in method.train_step((BATCH[0], ()))
    assert not np.allclose(initial[0], method.feature_extractor.get_weights()[0])


def test_train_step_uses_overridden_target_losses():
    class ConstantLossMUDA(MUDA):
        def target_losses(self, passes):
            return tf.constant(7.0), tf.constant(0.0)

    method, reference = build_method(ConstantLossMUDA), build_method(MUDA)
    reference.weight = 0.0
    assert method.train_step(BATCH)["adaptation_loss"] == 7
    reference.train_step(BATCH)
    assert_same_arrays(method.get_weights(), reference.get_weights(), 1e-6)
