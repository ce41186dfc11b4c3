"""Training a classifier's last stage on class probabilities."""

import keras
import numpy as np
import pytest
from helpers import assert_same_arrays
from imported_models import build_model, build_sequential, compute_probabilities
from keras import layers
from sklearn.linear_model import Ridge

from muda_tf.data.framing import Framing
from muda_tf.networks.imported.graph import CallGraph
from muda_tf.networks.imported.keras_model import ImportedKerasModel
from muda_tf.training.distillation import Distiller, find_last_stage
from muda_tf.training.head_fitting import fit_head


def create_images(count, class_count, seed):
    """Return noisy images whose class is their brightest channel, and their labels."""
    labels = np.arange(count) % class_count
    noise = np.random.default_rng(seed).integers(0, 150, (count, 8, 8, 3))
    return (noise + 100 * np.eye(3)[labels, None, None]).astype(np.uint8), labels


@pytest.mark.parametrize("kind", ["sigmoid", "residual", "nested", "convolutional_head"])
def test_distiller_learns_teacher_classes_on_unseen_images(kind):
    model, class_count = build_model(kind), 2 if kind == "sigmoid" else 3
    statistics = [weight for weight in model.weights if weight.name.startswith("moving")]
    initial_statistics = [weight.numpy() for weight in statistics]
    images, labels = create_images(60, class_count, seed=0)
    from_logits = kind == "convolutional_head"
    Distiller().train_last_stage(
        model, images, np.eye(class_count)[labels], Framing(8), [lambda x: x / 255], from_logits
    )
    images, labels = create_images(30, class_count, seed=1)
    assert np.mean(compute_probabilities(kind, model, images).argmax(axis=1) == labels) > 0.9
    assert_same_arrays(initial_statistics, [weight.numpy() for weight in statistics])


def test_distiller_trains_only_last_stage(monkeypatch):
    monkeypatch.setattr("muda_tf.training.distillation._MIN_STAGE_MULTIPLICATIONS", 0)
    keras.utils.set_random_seed(0)
    stack = layers.Conv2D(16, 3), layers.Conv2D(4, 3, 2), layers.Flatten(), layers.Dense(3)
    model, (images, labels) = build_sequential(*stack), create_images(30, 3, seed=0)
    initial_weights = model.get_weights()
    Distiller().train_last_stage(model, images, np.eye(3)[labels], Framing(8))
    is_unchanged = list(map(np.array_equal, initial_weights, model.get_weights(), strict=True))
    assert is_unchanged == [True, True, False, False, False, False]


def test_find_last_stage_starts_at_block_boundary():
    maps = pixels = keras.Input([32, 32, 3])
    for index in range(9):
        branch = layers.Conv2D(64 if index else 3, 3, padding="same", name=f"first{index}")(maps)
        maps = layers.ReLU()(maps + layers.Conv2D(3, 3, padding="same")(branch))
    graph = CallGraph.trace(keras.Model(pixels, layers.Dense(2)(layers.Flatten()(maps))))
    counts = graph.count_multiplications(np.zeros([2, 32, 32, 3], "float32"))
    assert counts.sum() == 32 * 32 * (2 * 9 * 3 * (3 + 8 * 64) + 3 * 2)
    # Scaled above the minimum, a quarter of the total holds two blocks and the head.
    assert graph.calls[find_last_stage(graph, 10 * counts)].operation.name == "first7"


def test_training_copy_computes_a_grouped_convolution_as_keras_does():
    stack = layers.Conv2D(6, 3, 2, "same", groups=3), layers.Flatten(), layers.Dense(3)
    model = keras.Sequential([keras.Input([8, 8, 3]), *stack])
    images = create_images(4, 3, seed=0)[0].astype("float32") / 255
    copy = ImportedKerasModel(model).copy_for_training()
    assert "convolution_op" in vars(copy.layers[0])
    np.testing.assert_allclose(copy(images), model(images), atol=1e-5)


def test_distiller_learns_classes_under_each_converter():
    keras.utils.set_random_seed(0)
    stack = layers.Conv2D(32, 3, activation="relu"), layers.GlobalAveragePooling2D()
    model, (images, labels) = build_sequential(*stack, layers.Dense(2)), create_images(200, 3, 0)
    converters = [lambda x: x / 255, lambda x: x[..., ::-1] / 127.5 - 1]
    Distiller().train_last_stage(model, images, np.eye(2)[labels % 2], Framing(8), converters)
    images, labels = create_images(30, 3, seed=1)
    for convert in converters:
        assert np.array_equal(np.argmax(model(convert(images)), axis=1), labels % 2)


def test_find_last_stage_prefers_narrow_input_near_budget():
    widths = 64, 64, 4, 64, 8
    stack = [layers.Conv2D(width, 1, name=f"conv{index}") for index, width in enumerate(widths)]
    graph = CallGraph.trace(build_sequential(*stack))
    # The budget is 100 million, which conv4 alone matches. conv3 reads 4 channels, and not 64.
    assert find_last_stage(graph, np.array([100, 100, 80, 20, 100]) * 1e6) == 3


def create_head(kernel):
    head = layers.Dense(kernel.shape[1])
    head.build([None, len(kernel)])
    head.kernel.assign(kernel)
    return head


def test_fit_head_replaces_misleading_weights_with_ridge_regression():
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    features = (np.eye(20)[labels] * 3 + rng.normal(2, 1, (90, 20))).astype("float32")
    head = create_head(-np.eye(20, 3))
    fit_head(head, features, np.eye(3)[labels], penalty=0.3)
    ridge = Ridge(alpha=0.3 * features.var(axis=0).sum()).fit(features, np.eye(3)[labels])
    logits, expected = np.asarray(head(features)), ridge.predict(features)
    np.testing.assert_allclose(logits / logits.std(), expected / expected.std(), atol=1e-3)


def test_fit_head_keeps_accurate_weights_that_few_rows_could_not_learn():
    features = np.random.default_rng(0).normal(size=(540, 300)).astype("float32")
    labels, head = features[:, :3].argmax(axis=1), create_head(np.eye(300, 3))
    fit_head(head, features[:40], np.eye(3)[labels[:40]], penalty=0.3)
    assert np.mean(np.argmax(head(features[40:]), axis=1) == labels[40:]) > 0.8
