import numpy as np
import pytest
import tensorflow as tf

from muda_tf import data
from muda_tf.data.pipeline import skip_augmentation

CHANGES = ["add_distractors", "invert", "recolour", "add_texture", "blur"]
SEED = tf.constant([3, 4], tf.int64)
CENTRE = np.s_[:, 12:20, 12:20]


def draw_squares(foreground, background=0, count=200):
    images = np.full((count, 32, 32, 3), background, "float32")
    images[CENTRE] = foreground
    return images


def apply_restyle(images, seed=SEED, **changes):
    return data.restyle(skip_augmentation, **changes)(tf.constant(images), seed).numpy()


def test_restyle_equals_base_augment_by_default():
    images = tf.constant(draw_squares(200))
    np.testing.assert_array_equal(
        data.restyle(data.warp())(images, SEED), data.warp()(images, SEED)
    )


@pytest.mark.parametrize("shape", [(9, 32, 32, 3), (9, 11, 11, 1)])
@pytest.mark.parametrize("changes", [*([name] for name in CHANGES), CHANGES])
def test_restyle_gives_valid_pixels_that_depend_only_on_seed(changes, shape):
    images = np.random.default_rng(0).integers(0, 256, shape, "uint8")
    images[0] = 77  # A blank image has no contrast to divide by.
    options = dict.fromkeys(changes, True)
    result = apply_restyle(images, **options)
    assert result.shape == shape
    assert -0.01 < result.min() <= result.max() < 255.01
    in_graph = tf.function(data.restyle(skip_augmentation, **options))(tf.constant(images), SEED)
    np.testing.assert_allclose(in_graph, result, atol=0.01)
    assert not np.allclose(apply_restyle(images, SEED + 1, **options), result)


def test_invert_flips_lightness_and_preserves_hue():
    result = apply_restyle(draw_squares([100, 0, 0]), invert=True)
    inverted = result[:, 0, 0, 0] > 0
    assert 0.4 < inverted.mean() < 0.6
    assert (result[inverted] == draw_squares([255, 155, 155], 255, 1)).all()
    assert (result[~inverted] == draw_squares([100, 0, 0], 0, 1)).all()


def test_recolour_preserves_polarity_without_invert():
    def measure_contrast(**changes):
        result = apply_restyle(draw_squares(255), recolour=True, **changes)
        return result[:, 16, 16] - result[:, 0, 0]

    assert measure_contrast().min() >= 0
    assert set(measure_contrast().argmax(axis=1)) == {0, 1, 2}
    assert np.mean(np.ptp(np.sign(measure_contrast(invert=True)), axis=1) == 2) > 0.4


def test_add_texture_preserves_foreground_and_scales_with_measure_contrast():
    high_contrast, low_contrast = (
        apply_restyle(draw_squares(foreground, 100), add_texture=True)
        for foreground in ([250, 0, 0], 110)
    )
    assert (high_contrast[CENTRE] == [250, 0, 0]).all()
    assert np.median(high_contrast[:, :12].std(axis=(1, 2))) > 5
    assert np.abs(low_contrast[:, :12] - 100).max() < 10


def test_add_distractors_copies_previous_image_to_edges():
    images = draw_squares(np.arange(1, 201)[:, None, None, None])
    result = apply_restyle(images, add_distractors=True)
    np.testing.assert_array_equal(result[:, :, 4:28], images[:, :, 4:28])
    edge_values = result[1:, 16, 0, 0]
    assert 0.4 < np.mean(edge_values > 0) < 0.6
    np.testing.assert_array_equal(edge_values[edge_values > 0], np.arange(1, 200)[edge_values > 0])


def test_blur_is_isotropic_with_deviation_up_to_two_pixels():
    images = np.zeros((200, 32, 32, 1), "float32")
    images[:, 16, 16] = 1
    result = apply_restyle(images, blur=True)[..., 0]
    np.testing.assert_allclose(result, result.transpose(0, 2, 1), atol=1e-6)
    np.testing.assert_allclose(result.sum(axis=(1, 2)), 1, atol=1e-3)
    deviations = np.sqrt(result.sum(axis=1) @ (np.arange(32) - 16) ** 2)
    assert deviations.min() < 0.3
    assert 1.8 < deviations.max() <= 2
