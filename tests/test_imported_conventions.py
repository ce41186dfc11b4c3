"""Pixel scale, channel order and class order."""

import keras
import numpy as np
import pytest
from imported_models import PIXELS, build_sequential
from keras import layers
from scipy.special import softmax

from muda_tf.errors import UserError
from muda_tf.networks.imported.activation_statistics import (
    infer_pixel_scale,
    validate_channel_order,
)
from muda_tf.networks.imported.conventions import (
    create_label_reference,
    select_class_order,
    select_preprocessings,
)
from muda_tf.networks.imported.formats import import_model
from muda_tf.networks.imported.preprocessing import InputLayout, Preprocessing

APPLICATIONS = keras.applications


@pytest.mark.parametrize(
    ("preprocessing", "preprocess"),
    [
        (Preprocessing("0-255"), lambda x: x),
        (Preprocessing("0-1", "bgr"), lambda x: x[..., ::-1] / 255),
        (Preprocessing("-1-1"), APPLICATIONS.mobilenet.preprocess_input),
        (Preprocessing("imagenet"), APPLICATIONS.densenet.preprocess_input),
        (Preprocessing("caffe"), APPLICATIONS.resnet.preprocess_input),
        (Preprocessing("caffe", "bgr"), APPLICATIONS.resnet.preprocess_input),
        (Preprocessing("0.1/0.3"), lambda x: (x / 255 - 0.1) / 0.3),
    ],
)
def test_convert_pixels_matches_keras_applications(preprocessing, preprocess):
    actual = InputLayout.from_shape([8, 8, 3]).convert_pixels(PIXELS.astype("f"), preprocessing)
    np.testing.assert_allclose(actual, preprocess(PIXELS.astype("f")), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "framed_shape"),
    [
        ((64,), (8, 8, 1)),
        ((48,), (4, 4, 3)),
        ((6, 6), (6, 6, 1)),
        ((4, 9, 3), (9, 9, 3)),
        ((3, 4, 9), (9, 9, 3)),
    ],
)
def test_input_layout_frames_and_restores_shape(shape, framed_shape):
    layout = InputLayout.from_shape(shape)
    assert layout.get_framing().shape == framed_shape
    inputs = layout.convert_pixels(np.full([2, *framed_shape], 255.0), Preprocessing("0-1"))
    np.testing.assert_allclose(inputs, np.ones([2, *shape]), atol=1e-6)


@pytest.mark.parametrize(
    ("preprocess", "expected"),
    [
        (lambda x: layers.Rescaling(1 / 255)(x), "0-255"),
        (APPLICATIONS.resnet.preprocess_input, "0-255"),
        (lambda x: layers.Rescaling(2, -1)(x), None),
        (lambda x: x, None),
    ],
)
def test_declared_pixel_scale_follows_inner_preprocessing(preprocess, expected):
    pixels = keras.Input([8, 8, 3])
    model = keras.Model(pixels, layers.Dense(2)(layers.Flatten()(preprocess(pixels))))
    assert import_model(model).declared_pixel_scale == expected


@pytest.fixture(scope="module")
def digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return (images.reshape(-1, 8, 8, 1) * 15).astype(np.uint8), labels


def train_model(inputs, labels, *first_layers):
    keras.utils.set_random_seed(0)
    head = layers.Dense(32, "relu"), layers.Dense(len(set(labels)), "softmax")
    model = build_sequential(*first_layers, layers.Flatten(), *head, shape=inputs.shape[1:])
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    model.fit(inputs, labels, epochs=3, verbose=0)
    return import_model(model)


def test_infer_pixel_scale_keeps_stated_scale_and_warns(digits, caplog):
    images, labels = digits
    imported = train_model(images / 255, labels)
    assert infer_pixel_scale(imported, images[:64]) == "0-1"
    assert infer_pixel_scale(imported, images[:64], "0-255") == "0-255"
    assert "might expect 0-1" in caplog.text


def test_offset_is_detected_from_batch_norm_or_labels(digits):
    images, labels = digits
    imported = train_model(images / 127.5 - 1, labels, layers.BatchNormalization(momentum=0.8))
    with pytest.raises(UserError, match="Pass --pixel_scale as -1-1"):
        infer_pixel_scale(imported, images[:128])
    arguments = imported, images[:128], create_label_reference(labels[:128])
    assert select_preprocessings(*arguments, is_ground_truth=True) == [Preprocessing("-1-1")]
    assert select_preprocessings(*arguments, "0-1") == [Preprocessing("0-1")]
    with pytest.raises(UserError, match=r"with --pixel_scale=0-1 .* with --pixel_scale=-1-1"):
        select_preprocessings(*arguments, "0-1", is_ground_truth=True)


@pytest.fixture(scope="module")
def bgr_task():
    """Three shades of orange, and a model that was trained on them in BGR order."""
    labels = np.arange(900) % 3
    colours = np.array([[230, 120, 20], [170, 120, 20], [110, 120, 20]])[labels]
    noise = np.random.default_rng(0).integers(-20, 20, (900, 4, 4, 3))
    images = (colours[:, None, None] + noise).astype(np.uint8)
    return train_model(images[..., ::-1] / 255, labels), images[:64], labels[:64]


def test_select_preprocessing_detects_bgr_from_soft_reference(bgr_task):
    imported, images, labels = bgr_task
    probabilities = softmax(2 * np.eye(3)[labels], axis=1)
    selected = select_preprocessings(imported, images, lambda _: probabilities, "0-1")
    assert selected == [Preprocessing("0-1", "bgr")]


def test_select_preprocessing_rejects_order_that_labels_contradict(bgr_task):
    imported, images, labels = bgr_task
    with pytest.raises(UserError, match="with --pixel_scale=0-1 --channel_order=bgr"):
        select_preprocessings(imported, images, create_label_reference(labels), "0-1", "rgb", True)


def test_validate_channel_order_raises_only_for_wrong_order(bgr_task):
    imported, images, _ = bgr_task
    validate_channel_order(imported, images, Preprocessing("0-1", "bgr"))
    with pytest.raises(UserError, match="RGB or BGR"):
        validate_channel_order(imported, images, Preprocessing("0-1"))


NAMES = [str(number) for number in range(1, 13)]


@pytest.mark.parametrize("order", [NAMES, sorted(NAMES), ["2", "1", *NAMES[2:]], NAMES[::-1]])
def test_select_class_order_recovers_output_order(order):
    labels = np.arange(60) % 12
    predicted = np.array([order.index(NAMES[label]) for label in labels])
    assert select_class_order(predicted, labels, NAMES, is_stated=False) == order
    if order != NAMES:
        with pytest.raises(UserError, match="Correct --class_names"):
            select_class_order(predicted, labels, NAMES, is_stated=True)


@pytest.mark.parametrize("seed", range(10))
def test_select_class_order_keeps_stated_order_at_chance_accuracy(seed):
    predicted = np.random.default_rng(seed).integers(0, 12, 60)
    assert select_class_order(predicted, np.arange(60) % 12, NAMES, is_stated=True) == NAMES


def test_select_preprocessings_keeps_scales_that_reference_cannot_separate():
    stack = layers.GlobalAveragePooling2D(), layers.Dense(3)
    model = keras.Sequential([keras.Input([4, 4, 3]), *stack])
    model.set_weights([8 * np.eye(3), np.zeros(3)])  # Any scale gives the brightest channel.
    labels = np.arange(60) % 3
    images = np.broadcast_to(200 * np.eye(3, dtype=np.uint8)[labels, None, None], (60, 4, 4, 3))
    selected = select_preprocessings(
        import_model(model), images, create_label_reference(labels), stated_order="rgb"
    )
    assert selected[0].pixel_scale == "0-1"
    assert {"-1-1", "imagenet"} <= {preprocessing.pixel_scale for preprocessing in selected}
