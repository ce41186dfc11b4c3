import numpy as np
import pytest
import tensorflow as tf
from scipy.ndimage import gaussian_filter

from muda_tf.config.augmentation_selection import select_small_image_settings
from muda_tf.config.gin_adapter import load_config
from muda_tf.networks import build_compact_network

LABELS = np.repeat([0, 1, 2], 40)
RED, GREEN, BLUE = PRIMARIES = 200 * np.eye(3)
SHAPES = np.zeros((3, 32, 32, 1))
SHAPES[0, 6:26, 14:18] = SHAPES[1, 14:18, 10:22] = SHAPES[2, 10:22, 10:22] = 1


def draw_shapes(foreground=255, background=0, shapes=LABELS, noise=0):
    """Bars and squares. Each colour is one for all, or one for each image."""
    rng = np.random.default_rng(0)
    masks = np.array([np.roll(SHAPES[shape], rng.integers(-1, 2, 2), (0, 1)) for shape in shapes])
    foreground, background = (
        np.broadcast_to(c, (len(shapes), 3))[:, None, None] for c in (foreground, background)
    )
    background = background + rng.normal(0, noise, masks.shape)
    return (background + masks * (foreground - background)).clip(0, 255).astype("uint8")


def select_settings(source, target, labels=LABELS, image_size=28, count=120):
    return select_small_image_settings(source, labels, target, image_size, count)


def select_augmentations(*arguments):
    settings = select_settings(*arguments).items()
    return {name.split(".")[1] for name, value in settings if "restyle" in name and value}


@pytest.mark.parametrize(
    ("appearance", "expected", "channels"),
    [
        ({}, set(), 1),
        ({"foreground": 120, "background": 80}, set(), 1),
        ({"foreground": 0, "background": 255}, {"invert"}, 1),
        ({"background": 80, "noise": 40}, {"backdrop", "crowd"}, 1),
        ({"foreground": [255, 200, 60]}, set(), 1),
        ({"foreground": BLUE}, {"recolour"}, 3),  # Blue has almost no luminance.
    ],
)
def test_selection_randomizes_only_shifted_attributes(appearance, expected, channels):
    assert select_augmentations(draw_shapes(), draw_shapes(**appearance)) == expected
    assert (
        select_settings(draw_shapes(), draw_shapes(**appearance))["compact_network.channels"]
        == channels
    )


def test_selection_keeps_colour_when_it_predicts_class():
    source, target = draw_shapes(PRIMARIES[LABELS]), draw_shapes(PRIMARIES[LABELS], [255, 255, 200])
    assert select_augmentations(source, target) == {"invert", "backdrop", "crowd"}
    assert select_settings(source, target)["compact_network.channels"] == 3
    assert "recolour" in select_augmentations(source, target, np.arange(120) // 3 % 3)


def test_selection_keeps_colour_when_small_region_predicts_class():
    source = draw_shapes()
    source[:, 8:11, 8:11] = PRIMARIES[LABELS][:, None, None]
    assert "recolour" not in select_augmentations(source, draw_shapes(background=[90, 0, 90]))
    assert (
        select_settings(source, draw_shapes(background=[90, 0, 90]))["compact_network.channels"]
        == 3
    )


def test_selection_keeps_background_when_it_predicts_class():
    backgrounds = PRIMARIES[LABELS] / 2
    assert (
        select_augmentations(
            draw_shapes(background=backgrounds), draw_shapes(background=backgrounds, noise=40)
        )
        == set()
    )


def test_selection_keeps_background_when_source_is_cluttered():
    assert "backdrop" not in select_augmentations(
        draw_shapes(background=80, noise=40), draw_shapes(background=BLUE)
    )


def test_selection_skips_inversion_when_rare_class_has_opposite_polarity():
    labels = (np.arange(120) >= 118).astype(int)
    source = draw_shapes(255 * (1 - labels[:, None]), 128)
    assert "invert" not in select_augmentations(source, draw_shapes(0, 128), labels)


def test_selection_skips_distractors_when_foreground_is_off_centre():
    assert select_augmentations(
        np.roll(draw_shapes(), 9, axis=2), draw_shapes(background=80, noise=40)
    ) == {"backdrop"}


def test_selection_blurs_source_only_when_target_is_blurrier_than_every_class():
    blurred = gaussian_filter(draw_shapes(), (0, 1.5, 1.5, 0))
    assert select_augmentations(draw_shapes(), blurred) == {"blur"}
    assert select_augmentations(blurred, draw_shapes()) == set()
    assert (
        select_augmentations(
            np.where(LABELS[:, None, None, None] == 2, blurred, draw_shapes()), blurred[80:]
        )
        == set()
    )


@pytest.mark.parametrize(
    ("shapes", "expected"), [(LABELS, False), (LABELS[:45], True), (LABELS[:1], True)]
)
def test_selection_detects_class_imbalanced_target(shapes, expected):
    assert (
        select_settings(draw_shapes(), draw_shapes(shapes=shapes))["compact_network.lopsided"]
        is expected
    )


def test_compact_network_skips_batch_centring_when_class_imbalanced():
    def measure_active_fraction(class_imbalanced):
        network = build_compact_network(list("abc"), width=4, class_imbalanced=class_imbalanced)
        duplicates = draw_shapes(shapes=[0]).repeat(8, axis=0).astype("float32")
        return np.mean(network.feature_extractor(duplicates, training=True).numpy() > 0.1)

    assert measure_active_fraction(False) == 0
    assert measure_active_fraction(True) > 0.2


@pytest.mark.parametrize(
    ("image_size", "count", "size", "steps"),
    [(16, 9, 32, 600), (41, 3200, 48, 1500), (40, 10**5, 32, 3000)],
)
def test_selection_scales_size_and_steps_with_data(image_size, count, size, steps):
    blank = np.zeros((2, 32, 32, 3), "uint8")
    settings = select_settings(blank, blank, np.arange(2), image_size, count)
    assert (settings["compact_network.size"], settings["STEPS"]) == (size, steps)


def test_load_config_applies_selection_below_user_bindings():
    settings = select_settings(draw_shapes(), draw_shapes(0, 200, noise=40))
    recipe = load_config("base/adapt_small", ["Recipe.task = @moons", "STEPS = 7"], settings).recipe
    assert recipe.steps == 7
    images, seed = tf.constant(draw_shapes()), tf.constant([0, 1], tf.int64)
    for augment in (recipe.augment, recipe.target_augments[1]):
        assert 0.3 < np.mean(np.median(augment(images, seed), axis=(1, 2, 3)) > 128) < 0.7
