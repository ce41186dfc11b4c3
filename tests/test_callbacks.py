import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_arrays, build_small_muda, create_blobs

from muda_tf import callbacks
from muda_tf.data import pair_domains
from muda_tf.serving import export_model

X, Y, TARGET = create_blobs()


def build_classifier(kind):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [
        layers.Dense(8),
        layers.BatchNormalization(),
        layers.Dropout(0.3),
        layers.Dense(3, "softmax"),
    ]

    def apply_layers(x):
        for layer in stack:
            x = layer(x)
        return x

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = stack

        def call(self, inputs):
            return apply_layers(inputs)

    if kind == "functional":
        inputs = keras.Input([4])
        model = keras.Model(inputs, apply_layers(inputs))
    else:
        model = keras.Sequential(stack) if kind == "sequential" else Subclassed()
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    return model


def fit_model(model, callback_list=(), epochs=3):
    return model.fit(
        X, Y, 16, epochs, verbose=0, shuffle=False, callbacks=list(callback_list)
    ).history


@pytest.mark.parametrize("kind", ["sequential", "functional", "subclassed"])
def test_callbacks_do_not_affect_training_of_any_model_type(kind, tmp_path):
    baseline = build_classifier(kind)
    fit_model(baseline)
    monitored = build_classifier(kind)
    history = fit_model(
        monitored,
        [
            callbacks.UncertaintyMonitor(TARGET),
            callbacks.LabelFreeCheckpoint(TARGET, tmp_path / "best.weights.h5"),
            callbacks.CollapseGuard(TARGET),
            callbacks.SavedModelExport(tmp_path / "export", ["a", "b", "c"]),
        ],
    )
    assert_same_arrays(baseline.get_weights(), monitored.get_weights())
    assert min(history["target_uncertainty"]) > 0.001 and (tmp_path / "best.weights.h5").exists()
    served = tf.saved_model.load(str(tmp_path / "export" / "1")).signatures["serving_default"]
    np.testing.assert_allclose(
        served(inputs=tf.constant(X))["probabilities"], baseline(X), atol=1e-5
    )


def test_callbacks_log_and_export_during_muda_fit(tmp_path):
    callback_list = [callbacks.UncertaintyMonitor(TARGET), callbacks.SavedModelExport(tmp_path)]
    history = build_small_muda().fit(
        pair_domains((X, Y), TARGET, 16), steps_per_epoch=2, callbacks=callback_list, verbose=0
    )
    assert (
        history.history["target_uncertainty"][0] > 0.001
        and callback_list[1].version == tmp_path / "1"
    )


def create_collapse_callback(model, epoch):
    """From `epoch` on, the model is certain of class 0."""

    def set_bias(current_epoch, logs):
        if current_epoch >= epoch:
            model.layers[-1].bias.assign([1e3, 0, 0])

    return keras.callbacks.LambdaCallback(on_epoch_end=set_bias)


def test_label_free_checkpoint_rejects_a_collapsed_model(tmp_path):
    model = build_classifier("sequential")
    checkpoint = callbacks.LabelFreeCheckpoint(TARGET, tmp_path / "best.keras", patience=2)
    history = fit_model(model, [create_collapse_callback(model, 2), checkpoint], epochs=9)
    assert len(history["loss"]) == checkpoint.best_epoch + 3 and checkpoint.best_epoch < 2
    assert len(set(keras.saving.load_model(tmp_path / "best.keras")(TARGET).numpy().argmax(1))) == 3


def test_collapse_guard_stops_training_and_restores_weights():
    model, guard = (
        build_classifier("functional"),
        callbacks.CollapseGuard(TARGET, restore_weights=True),
    )
    with pytest.warns(UserWarning, match="collapsed in epoch 3"):
        assert (
            len(fit_model(model, [create_collapse_callback(model, 2), guard], epochs=9)["loss"])
            == 3
        )
    assert len(set(model(TARGET).numpy().argmax(1))) == 3


def test_export_model_keeps_class_ids_across_versions(tmp_path):
    model = build_classifier("functional")
    export_model(model, tmp_path, ["cat", "dog", "emu"])
    version = export_model(model, tmp_path, ["ant", "cat", "emu"])
    outputs = tf.saved_model.load(str(version)).signatures["serving_default"](inputs=tf.constant(X))
    ant, cat, emu = model(X).numpy().T
    np.testing.assert_allclose(
        outputs["probabilities"], np.stack([cat, 0 * cat, emu, ant], 1), atol=1e-5
    )
    assert (
        outputs["label"].numpy() == np.array([b"cat", b"dog", b"emu", b"ant"])[outputs["class_id"]]
    ).all()
