"""Each comparison method's loss, against its formula in plain NumPy."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

from muda_tf import methods
from muda_tf.errors import UserError
from muda_tf.methods._shared import Outputs
from muda_tf.methods.gpda import compute_margin_loss

BATCH_SIZE, DIMENSION, CLASS_COUNT = 6, 4, 3
LABELS = np.arange(BATCH_SIZE) % CLASS_COUNT


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


SOURCE = Outputs(
    sample_normal(0, BATCH_SIZE, DIMENSION), 2 * sample_normal(1, BATCH_SIZE, CLASS_COUNT)
)
TARGET = Outputs(
    sample_normal(2, BATCH_SIZE, DIMENSION) + 1, 2 * sample_normal(3, BATCH_SIZE, CLASS_COUNT)
)


def build_method(method_class, **settings):
    """A method on a linear F and C, whose optimisers take plain gradient steps of size 1."""
    keras.utils.set_random_seed(0)
    extractor, classifier = (
        keras.Sequential([keras.Input([DIMENSION]), keras.layers.Dense(units)])
        for units in (DIMENSION, CLASS_COUNT)
    )
    method = method_class(extractor, classifier, **settings)
    method.compile(keras.optimizers.SGD(1.0), keras.optimizers.SGD(1.0))
    method(SOURCE.features)
    method.build_optimizers()
    method.before_adapting()
    return method


def compute_term(method):
    source, target = (Outputs(*map(tf.constant, domain)) for domain in (SOURCE, TARGET))
    return float(method.adaptation_term(source, target))


def run_step(method):
    """Take one step, and return a function from a model to the change in its weights."""
    before = {id(model): flatten_weights(model) for model in method.layers}
    method.train_step(((SOURCE.features, LABELS), (TARGET.features,)))
    return lambda model: flatten_weights(model) - before[id(model)]


def flatten_weights(model):
    return np.concatenate([weights.ravel() for weights in model.get_weights()])


def apply_mlp(weights, rows):
    """Dense layers with leaky ReLU between them."""
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        rows = rows @ kernel + bias
        rows = np.where(rows > 0, rows, 0.2 * rows)
    return rows @ weights[-2] + weights[-1]


def compute_domain_cross_entropy(source_domain_logits, target_domain_logits):
    likelihoods = np.concatenate(
        [special.expit(source_domain_logits), 1 - special.expit(target_domain_logits)]
    )
    return -np.log(likelihoods).mean()


def compute_cross_entropy(logits):
    return -special.log_softmax(logits, axis=-1)[..., np.arange(BATCH_SIZE), LABELS].mean()


def compute_mmd(kernel):
    source, target = range(BATCH_SIZE), range(BATCH_SIZE, 2 * BATCH_SIZE)
    within = sum(
        np.mean([kernel(i, j) for i, j in itertools.permutations(domain, 2)])
        for domain in (source, target)
    )
    return within - 2 * np.mean([kernel(i, j) for i in source for j in target])


def evaluate_feature_kernel(i, j):
    rows = np.concatenate([SOURCE.features, TARGET.features])
    mean_distance = np.mean([np.sum((a - b) ** 2) for a, b in itertools.combinations(rows, 2)])
    distance = np.sum((rows[i] - rows[j]) ** 2)
    return sum(np.exp(-distance / (mean_distance * 2.0**power)) for power in range(-2, 3))


def test_dan_term_equals_multi_kernel_mmd():
    assert compute_term(build_method(methods.DAN)) == pytest.approx(
        compute_mmd(evaluate_feature_kernel), rel=1e-4
    )


def test_jan_term_equals_mmd_of_product_kernel():
    rows = special.softmax(np.concatenate([SOURCE.logits, TARGET.logits]), axis=1)

    def evaluate_joint_kernel(i, j):
        return evaluate_feature_kernel(i, j) * np.exp(-np.sum((rows[i] - rows[j]) ** 2) / 1.68)

    assert compute_term(build_method(methods.JAN)) == pytest.approx(
        compute_mmd(evaluate_joint_kernel), rel=1e-4
    )


def test_mcc_term_equals_off_diagonal_class_confusion():
    rows = special.softmax(TARGET.logits / 2, axis=1)
    weights = 1 + np.exp(-stats.entropy(rows, axis=1))
    confusion = rows.T @ np.diag(BATCH_SIZE * weights / weights.sum()) @ rows
    confusion /= confusion.sum(axis=1, keepdims=True)
    expected = confusion[~np.eye(CLASS_COUNT, dtype=bool)].sum() / CLASS_COUNT
    assert compute_term(build_method(methods.MCC, temperature=2.0)) == pytest.approx(
        expected, rel=1e-4
    )


def test_dann_term_equals_domain_cross_entropy():
    method = build_method(methods.DANN)
    weights = method.discriminator.get_weights()
    expected = compute_domain_cross_entropy(
        *(apply_mlp(weights, s.features) for s in (SOURCE, TARGET))
    )
    assert compute_term(method) == pytest.approx(expected, rel=1e-4)


def test_mada_term_equals_sum_of_per_class_domain_losses():
    method = build_method(methods.MADA)

    def compute_domain_logits(domain, index):
        weights = [stacked[index] for stacked in method.discriminators.get_weights()]
        return apply_mlp(
            weights, special.softmax(domain.logits, axis=1)[:, [index]] * domain.features
        )

    expected = sum(
        compute_domain_cross_entropy(
            compute_domain_logits(SOURCE, index), compute_domain_logits(TARGET, index)
        )
        for index in range(CLASS_COUNT)
    )
    assert compute_term(method) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("method_class", [methods.DANN, methods.MADA])
def test_gradient_reversal_raises_domain_loss(method_class):
    method, source = build_method(method_class), Outputs(*map(tf.constant, SOURCE))
    features, logits = tf.Variable(TARGET.features), tf.constant(TARGET.logits)
    with tf.GradientTape() as tape:
        before = method.adaptation_term(source, Outputs(features, logits))
    features.assign_sub(0.1 * tape.gradient(before, features))
    assert method.adaptation_term(source, Outputs(features, logits)) > before


def test_weight_scales_feature_update_but_not_discriminator_update():
    feature_updates, discriminator_updates = [], []
    for weight in (0.0, 1.0, 2.0):
        method = build_method(methods.DANN, weight=weight, warmup_steps=0)
        get_update = run_step(method)
        feature_updates.append(get_update(method.feature_extractor))
        discriminator_updates.append(get_update(method.discriminator))
    assert np.abs(feature_updates[1] - feature_updates[0]).max() > 1e-3
    np.testing.assert_allclose(
        feature_updates[2] - feature_updates[1], feature_updates[1] - feature_updates[0], atol=1e-5
    )
    np.testing.assert_allclose(discriminator_updates[0], discriminator_updates[2], atol=1e-6)


def test_mcd_losses_cover_both_classifiers():
    method = build_method(methods.MCD)
    first, second = (
        apply_mlp(head.get_weights(), SOURCE.features)
        for head in (method.classifier, method.second_classifier)
    )
    distance = np.abs(special.softmax(first, axis=1) - special.softmax(second, axis=1)).mean()
    assert distance > 0.01
    assert float(method.compute_discrepancy(SOURCE.features)) == pytest.approx(distance, rel=1e-4)
    loss, _ = method.compute_source_loss(SOURCE.features, LABELS)
    assert float(loss) == pytest.approx(
        compute_cross_entropy(first) + compute_cross_entropy(second), rel=1e-4
    )


def test_mcd_classifiers_raise_discrepancy_and_features_lower_it():
    def measure_discrepancy(**settings):
        method = build_method(methods.MCD, **settings)
        run_step(method)
        return method.compute_discrepancy(method.feature_extractor(TARGET.features))

    raised = measure_discrepancy(weight=0.2, feature_updates=0)
    assert raised > measure_discrepancy(weight=0.0, feature_updates=0)
    assert raised > measure_discrepancy(weight=0.2, feature_updates=1)


def test_adda_and_cada_objectives_equal_gan_losses():
    source_domain_logits, target_domain_logits = (
        sample_normal(4, BATCH_SIZE, 1),
        sample_normal(5, BATCH_SIZE, 1),
    )
    arguments = 0.7, tf.constant(source_domain_logits), tf.constant(target_domain_logits)
    domain = compute_domain_cross_entropy(source_domain_logits, target_domain_logits)
    target_as_source = -np.log(special.expit(target_domain_logits)).mean()
    source_as_source = -np.log(special.expit(source_domain_logits)).mean()
    np.testing.assert_allclose(
        build_method(methods.ADDA, weight=2.0).compute_objectives(*arguments),
        [2 * target_as_source, domain],
        rtol=1e-4,
    )
    np.testing.assert_allclose(
        build_method(methods.CADA, weight=2.0).compute_objectives(*arguments),
        [0.7 + 2 * (target_as_source + source_as_source), 0.7 + domain],
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("method_class", "updates_source"), [(methods.ADDA, False), (methods.CADA, True)]
)
@pytest.mark.parametrize(("on_logits", "input_size"), [(False, DIMENSION), (True, CLASS_COUNT)])
def test_source_encoder_and_classifier_update_only_in_cada(
    method_class, updates_source, on_logits, input_size
):
    method = build_method(method_class, on_logits=on_logits)
    assert method.discriminator.input_shape[-1] == input_size
    get_update = run_step(method)
    assert get_update(method.feature_extractor).any() and get_update(method.discriminator).any()
    assert (
        get_update(method.source_encoder).any()
        == get_update(method.classifier).any()
        == updates_source
    )


def test_encoder_rate_scales_encoder_update():
    full, quarter = (build_method(methods.ADDA, encoder_rate=rate) for rate in (1.0, 0.25))
    np.testing.assert_allclose(
        run_step(full)(full.feature_extractor) / 4,
        run_step(quarter)(quarter.feature_extractor),
        atol=1e-6,
    )


def test_gpda_matches_sampling_kernels_from_its_posterior():
    method = build_method(methods.GPDA, mc_samples=20_000)
    stddev = np.exp(sample_normal(6, DIMENSION, CLASS_COUNT) / 2 - 1)
    method.log_deviation.assign(np.log(stddev))
    kernel, bias = method.classifier.get_weights()
    kernels = kernel + stddev * sample_normal(7, 20_000, DIMENSION, CLASS_COUNT)
    logits = SOURCE.features @ kernels + bias

    mean, deviation = method.compute_logit_posterior(SOURCE.features, trainable=True)
    np.testing.assert_allclose(mean, logits.mean(axis=0), atol=0.05)
    np.testing.assert_allclose(deviation, logits.std(axis=0), rtol=0.03)
    likelihood = method.compute_expected_cross_entropy(LABELS, mean, deviation)
    assert float(likelihood) == pytest.approx(compute_cross_entropy(logits), rel=0.02)
    log_ratio = stats.norm.logpdf(kernels, kernel, stddev) - stats.norm.logpdf(kernels)
    divergence = log_ratio.sum(axis=(1, 2)).mean()
    assert float(method.compute_prior_divergence()) == pytest.approx(divergence, rel=0.02)


def test_gpda_margin_loss_equals_hinge_on_top_two_logits():
    mean, deviation = 2 * TARGET.logits, np.abs(sample_normal(8, BATCH_SIZE, CLASS_COUNT))
    ranked = np.sort(mean, axis=1)
    shortfall = ranked[:, -2] - ranked[:, -1] + 1 + 1.96 * deviation.max(axis=1)
    assert shortfall.min() < 0 < shortfall.max()
    assert float(compute_margin_loss(mean, deviation)) == pytest.approx(
        shortfall.clip(0).mean(), rel=1e-4
    )


def test_gpda_margin_loss_does_not_update_posterior():
    weak, strong = (build_method(methods.GPDA, weight=weight) for weight in (0.0, 1.0))
    np.testing.assert_allclose(run_step(weak)(weak.classifier), run_step(strong)(strong.classifier))
    np.testing.assert_allclose(weak.log_deviation, strong.log_deviation)


@pytest.mark.parametrize(
    ("method_class", "name", "value"),
    [
        (methods.ADDA, "joint_statistics", True),
        (methods.GPDA, "source_size", 0),
        (methods.MCC, "temperature", 0),
    ],
)
def test_constructor_rejects_invalid_setting(method_class, name, value):
    with pytest.raises(UserError, match=name):
        build_method(method_class, **{name: value})
