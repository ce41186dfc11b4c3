import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from muda_tf.data.framing import Framing
from muda_tf.data.graph_framing import resize_in_graph
from muda_tf.errors import UserError

FRAMINGS = st.builds(
    Framing,
    size=st.integers(1, 40),
    channels=st.sampled_from([1, 3]),
    margin=st.integers(0, 5),
    max_stretch=st.sampled_from([None, 1, 2]),
)
SHAPES = st.tuples(st.integers(1, 150), st.integers(1, 150), st.sampled_from([1, 3]))


def create_pixels(shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(FRAMINGS, SHAPES)
def test_resize_matches_resize_in_graph(framing, shape):
    pixels = create_pixels(shape)
    resized, expected = (
        framing.resize(pixels),
        resize_in_graph(framing, tf.constant(pixels)).numpy(),
    )
    assert resized.shape == expected.shape == framing.resized_shape
    # The two sum in different orders, so a value within float32 error of x.5 may round either way.
    difference = np.abs(resized.astype(int) - expected)
    assert difference.max() <= 1 and difference.sum() <= 3 + 0.03 * difference.size


def test_resize_in_graph_has_static_shape_for_unknown_input_size():
    framing, spec = Framing(8, 1, 2, max_stretch=2), tf.TensorSpec([None, None, 3], tf.uint8)
    graph = tf.function(lambda pixels: resize_in_graph(framing, pixels)).get_concrete_function(spec)
    assert graph.output_shapes == framing.resized_shape


@pytest.mark.parametrize("shape", [(30, 30, 3), (30, 60, 3), (60, 30, 3), (31, 61, 3)])
def test_max_stretch_has_no_effect_up_to_its_aspect_ratio(shape):
    pixels = create_pixels(shape)
    expected = Framing(16).resize(pixels)
    np.testing.assert_array_equal(Framing(16, max_stretch=2).resize(pixels), expected)


def test_max_stretch_pads_elongated_image():
    framing, pixels = Framing(8, 1, max_stretch=2), np.zeros((10, 40, 1), np.uint8)
    expected = np.repeat([[128], [0], [0], [128]], 2, axis=0).repeat(8, axis=1)
    np.testing.assert_array_equal(framing.resize(pixels)[..., 0], expected)
    np.testing.assert_array_equal(framing.resize(pixels.swapaxes(0, 1))[..., 0], expected.T)
    assert not Framing(8, 1).resize(pixels).any()


@pytest.mark.parametrize("options", [{"channels": 2}, {"bit_depth": 11}, {"max_stretch": 0}])
def test_framing_rejects_invalid_argument(options):
    with pytest.raises(UserError, match=next(iter(options))):
        Framing(8, **options)
