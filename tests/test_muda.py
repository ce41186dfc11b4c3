import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from helpers import FixedDropout, assert_same_arrays, build_small_muda, create_blobs

import muda_tf
from muda_tf.data import pair_domains
from muda_tf.layers.hooks import hook_layer_call

X, Y, TARGET = create_blobs()
PAPER_LOSS = {"sharpening": 0.0, "mix_weight": 0.0, "joint_statistics": False}


def fit_steps(model, target=TARGET, steps=3, run_eagerly=True):
    """Tracing takes far longer than a few eager steps, so only tests of the graph do it."""
    model.run_eagerly = run_eagerly
    batches = tf.data.Dataset.from_tensors(((X, Y), (target,))).repeat(steps)
    return model.fit(batches, verbose=0)


@pytest.mark.parametrize(("feature_passes", "source_dropout"), [(1, True), (2, False), (4, True)])
def test_train_step_equals_reference_algorithm_1(feature_passes, source_dropout):
    masks = 2.0 * np.random.default_rng(0).integers(0, 2, (4, 8))
    body = [keras.layers.Dense(8, "tanh"), keras.layers.BatchNormalization()]
    f, last = keras.Sequential([keras.Input([4]), *body]), keras.layers.Dense(3)
    c = keras.Sequential([keras.Input([8]), FixedDropout(masks, len(X)), last])
    variables = f.trainable_variables + c.trainable_variables
    initial = [variable.numpy() for variable in variables]

    def predict_probabilities(x, mask):
        return tf.nn.softmax(last(f(x, training=True) * mask.astype("float32")))

    def compute_classification_loss():
        mask = masks[0] if source_dropout else np.ones(8)
        likelihoods = tf.gather(predict_probabilities(X, mask), Y, batch_dims=1)
        return -tf.reduce_mean(tf.math.log(likelihoods))

    def compute_divergence_loss():
        sigma = tf.math.reduce_std(
            tf.stack([predict_probabilities(TARGET, mask) for mask in masks]), 0
        )
        return tf.reduce_mean(tf.norm(sigma, axis=1))

    def compute_total_loss():
        return compute_classification_loss() + compute_divergence_loss()

    for part, compute_loss in ((c, compute_classification_loss), (f, compute_total_loss)):
        with tf.GradientTape() as tape:
            value = compute_loss()
        for variable, gradient in zip(
            part.trainable_variables, tape.gradient(value, part.trainable_variables), strict=True
        ):
            variable.assign_sub(0.5 * gradient)
    expected = [variable.numpy() for variable in variables]

    for variable, value in zip(variables, initial, strict=True):
        variable.assign(value)
    model = muda_tf.MUDA(f, c, 4, feature_passes, source_dropout=source_dropout, **PAPER_LOSS)
    model.compile(keras.optimizers.SGD(0.5), keras.optimizers.SGD(0.5))
    fit_steps(model, steps=1, run_eagerly=source_dropout and feature_passes == 1)
    assert_same_arrays(expected, [variable.numpy() for variable in variables], 1e-5)


def test_sample_probabilities_runs_deterministic_prefix_once():
    masks = 2.0 * np.random.default_rng(0).integers(0, 2, (4, 8))
    layers = keras.layers
    first = [layers.Dense(8), layers.BatchNormalization(), layers.ReLU()]
    c = keras.Sequential([keras.Input([4]), *first, FixedDropout(masks, len(X)), layers.Dense(3)])
    expected = tf.nn.softmax(c(np.tile(X, [4, 1]), training=True)).numpy().reshape(4, -1, 3)
    model, sizes = muda_tf.MUDA(keras.Sequential([layers.Identity()]), c, mc_samples=4), []

    def record_batch_size(call, inputs, **kwargs):
        sizes.append(len(inputs))
        return call(inputs, **kwargs)

    with hook_layer_call(first[0], record_batch_size):
        np.testing.assert_allclose(model.sample_probabilities(X), expected, atol=1e-5)
    assert sizes == [len(X)]


def test_sample_probabilities_samples_stochastic_dense_subclass():
    class NoisyDense(keras.layers.Dense):
        def __init__(self, units):
            super().__init__(units)
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, inputs, training=False):
            return super().call(keras.random.dropout(inputs, 0.5, seed=self.seeds))

    c = keras.Sequential([keras.Input([4]), NoisyDense(3)])
    model = muda_tf.MUDA(keras.Sequential([keras.layers.Identity()]), c)
    assert np.std(model.sample_probabilities(X), axis=0).mean() > 0.01


def test_train_step_target_affects_feature_extractor_only():
    first, second = (build_small_muda(**PAPER_LOSS) for _ in range(2))
    fit_steps(first, steps=1)
    fit_steps(second, -TARGET, steps=1)
    assert_same_arrays(first.classifier.get_weights(), second.classifier.get_weights())
    assert not np.allclose(
        first.feature_extractor.get_weights()[0], second.feature_extractor.get_weights()[0]
    )


def test_target_losses_add_entropy_with_sharpening():
    masks = 2.0 * np.random.default_rng(0).integers(0, 2, (4, 8))
    head = keras.layers.Dense(3)
    classifier = keras.Sequential([keras.Input([8]), FixedDropout(masks, 5), head])
    model = muda_tf.MUDA(
        build_small_muda().feature_extractor, classifier, 4, sharpening=0.3, mix_weight=0.0
    )
    features = np.random.default_rng(1).normal(size=(5, 8)).astype("float32")
    divergence, loss = model.target_losses([tf.constant(features)])
    mean = scipy.special.softmax(head(features * masks[:, None]), axis=-1).mean(axis=0)
    assert float(loss - divergence) == pytest.approx(
        0.3 * scipy.special.entr(mean).sum(1).mean(), 1e-4
    )


def test_fit_is_deterministic_given_seed():
    models = [build_small_muda(seed) for seed in (1, 1, 2)]
    for model in models:
        fit_steps(model)
    assert_same_arrays(models[0].get_weights(), models[1].get_weights())
    assert not np.allclose(
        models[0].classifier.get_weights()[0], models[2].classifier.get_weights()[0]
    )


def test_predict_with_uncertainty_samples_feature_extractor_dropout():
    model = build_small_muda(feature_dropout=0.5, classifier_dropout=1e-6, mc_samples=20)
    assert model.predict_with_uncertainty(X)[1].mean() > 0.02


def test_muda_runs_m_feature_passes_without_classifier_dropout():
    model = build_small_muda(feature_dropout=0.5, classifier_dropout=0.0, mc_samples=5)
    samples = model.sample_probabilities(X).numpy()
    assert len({sample.tobytes() for sample in samples}) == 5
    assert fit_steps(model).history["adaptation_loss"][0] > 0.01


def test_muda_rejects_models_without_dropout():
    with pytest.raises(ValueError, match="needs dropout"):
        build_small_muda(classifier_dropout=0.0)


def test_evaluate_matches_predictions_after_training():
    model = build_small_muda()
    history = model.pretrain(
        (X, Y), batch_size=16, epochs=15, validation_data=(X, Y), validation_freq=[1, 15], verbose=0
    )
    assert history.history["val_loss"][-1] < history.history["val_loss"][0]
    fit_steps(model)
    loss, accuracy = model.evaluate(X, Y, batch_size=10, verbose=0)
    logits = model.predict(X, verbose=0)
    assert accuracy == pytest.approx(np.mean(logits.argmax(1) == Y)) and accuracy > 0.9
    assert loss == pytest.approx(
        -np.log(tf.nn.softmax(logits).numpy()[np.arange(64), Y]).mean(), abs=1e-5
    )


def test_load_model_restores_predictions_and_training_state(tmp_path):
    model = build_small_muda(classifier_dropout=0.5, mc_samples=3, weight=2.0)
    model.classifier.layers[0].seed = int(model.classifier.layers[0].seed_generator.state[0])
    fit_steps(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(X), model(X))
    fit_steps(model)
    fit_steps(loaded)
    assert_same_arrays(model.get_weights(), loaded.get_weights(), 1e-6)


def test_fit_accepts_subclassed_models_with_dict_inputs():
    class Features(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.drop = keras.layers.Dense(8), keras.layers.Dropout(0.2)

        def call(self, inputs, training=False):
            return self.drop(self.dense(inputs["a"] + inputs["b"]), training=training)

    model = muda_tf.MUDA(Features(), keras.Sequential([keras.layers.Dense(3)]), mc_samples=2)
    model.compile(run_eagerly=True)
    source = tf.data.Dataset.from_tensor_slices(({"a": X, "b": X}, Y))
    model.pretrain(source, batch_size=8, verbose=0)
    history = model.fit(
        pair_domains(source, {"a": TARGET, "b": TARGET}, 8), steps_per_epoch=2, verbose=0
    )
    assert history.history["adaptation_loss"][0] > 0


def test_fit_lowers_loss_with_jit_compile():
    network = muda_tf.networks.build_moons_network(list("abc"))
    model = muda_tf.MUDA(network.feature_extractor, network.classifier)
    model.compile(muda_tf.FusedAdam(0.02), muda_tf.FusedAdam(0.02), jit_compile=True)
    batches = tf.data.Dataset.from_tensors(((X[:, :2], Y), (TARGET[:, :2],))).repeat(20)
    losses = model.fit(batches, epochs=2, verbose=0).history["loss"]
    assert model.jit_compile and losses[1] < losses[0]


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_fit_approximates_float32_under_mixed_precision(policy):
    def train_with_policy(name):
        keras.config.set_dtype_policy(name)
        try:
            model = build_small_muda(classifier_dropout=1e-6, **PAPER_LOSS)
        finally:
            keras.config.set_dtype_policy("float32")
        model.compile(keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1))
        for optimizer in (model.feature_optimizer, model.classifier_optimizer):
            is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
            assert is_scaled == (name == "mixed_float16")
            if is_scaled:  # The default scale overflows at first, which skips a step.
                optimizer.initial_scale = 128.0
        fit_steps(model, run_eagerly=name == "float32")
        return model

    mixed = train_with_policy(policy)
    assert_same_arrays(mixed.get_weights(), train_with_policy("float32").get_weights(), 0.02)


def test_fit_rejects_arrays_and_missing_steps_per_epoch():
    with pytest.raises(ValueError, match="pair_domains"):
        build_small_muda().fit(X, Y)
    with pytest.raises(ValueError, match="steps_per_epoch"):
        build_small_muda().fit(pair_domains((X, Y), TARGET))


def test_jit_compile_is_off_by_default_on_a_gpu(monkeypatch):
    gpus = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: gpus)
    model = build_small_muda()
    assert not model.jit_compile
    assert not muda_tf.MUDA(model.feature_extractor, model.classifier).jit_compile
    assert build_small_muda(compile_options={"jit_compile": "auto"}).jit_compile
