import keras
import numpy as np
import pytest
from keras import layers

from muda_tf.backbones.registry import find_transformer_blocks
from muda_tf.errors import UserError
from muda_tf.evaluation.grad_cam import MissingFeatureMapError, grad_cam


def create_squares():
    """A red square at the top left, and a fainter green one at the bottom right."""
    image = np.zeros((1, 16, 24, 3), np.float32)
    image[0, :4, :4, 0] = 1.0
    image[0, 12:, 20:, 1] = 0.5
    return image


def build_colour_layers():
    """Class 0 is how red the image is, and class 1 how green."""
    kernel = keras.initializers.Constant(np.eye(3)[None, None, :, :2])
    return [
        layers.Conv2D(2, 1, kernel_initializer=kernel, name="colours"),
        layers.AveragePooling2D(2),
        layers.GlobalAveragePooling2D(keepdims=True),
        layers.Flatten(),
        layers.Dense(2, kernel_initializer="identity"),
    ]


def build_cropped_branch_model():
    """An ensemble's encoder has such a branch, for the centre of the image."""
    pixels, (colours, pool, *head) = keras.Input((16, 24, 3)), build_colour_layers()
    feature_map = pool(colours(pixels))
    central_mean = layers.GlobalAveragePooling2D()(layers.Cropping2D(2)(feature_map))
    return keras.Model(pixels, keras.Sequential(head)(feature_map) + central_mean)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = build_colour_layers()

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


def build_frozen_nested_model():
    *body, head = build_colour_layers()
    pixels = keras.Input((16, 24, 3))
    encoder = keras.Sequential(body)
    model = keras.Model(pixels, head(encoder(pixels)))
    model.trainable = False
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: keras.Sequential(build_colour_layers()),
        build_frozen_nested_model,
        build_cropped_branch_model,
        Subclassed,
    ],
)
def test_grad_cam_locates_each_class(build):
    model = build()
    assert grad_cam(model, create_squares()).classes.tolist() == [0]
    red, green = grad_cam(model, create_squares().repeat(2, axis=0), classes=[0, 1]).heatmaps
    assert red[:3, :3].min() == pytest.approx(1) and red[:5, :5].sum() == pytest.approx(red.sum())
    assert green[13:, 21:].min() == pytest.approx(1)
    assert green[11:, 19:].sum() == pytest.approx(green.sum())


def test_grad_cam_has_the_resolution_of_a_named_layer():
    heatmap = grad_cam(build_frozen_nested_model(), create_squares(), layer="colours").heatmaps[0]
    np.testing.assert_allclose(heatmap, create_squares()[0, :, :, 0])


def test_grad_cam_is_zero_for_a_zero_image():
    assert not grad_cam(Subclassed(), 0 * create_squares()).heatmaps.any()


def test_grad_cam_raises_without_a_feature_map_or_the_named_layer():
    dense = keras.Sequential([layers.Flatten(), layers.Dense(2)])
    with pytest.raises(MissingFeatureMapError):
        grad_cam(dense, create_squares())
    with pytest.raises(UserError, match="no layer 'missing'"):
        grad_cam(dense, create_squares(), layer="missing")


def build_tiny_transformer(kind):
    from keras_hub import models

    sizes = {"image_shape": (32, 32, 3), "patch_size": 8, "num_layers": 2, "num_heads": 2}
    if kind == "vit":
        return models.ViTBackbone(hidden_dim=16, mlp_dim=16, **sizes)
    return models.DINOV2Backbone(hidden_dim=16, intermediate_dim=16, num_register_tokens=2, **sizes)


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_grad_cam_locates_the_distinct_patch_in_a_saved_transformer(kind, tmp_path):
    keras.utils.set_random_seed(0)
    backbone = build_tiny_transformer(kind)
    for weight in backbone.weights:  # Without positions, equal patches stay equal.
        if "position" in weight.path:
            weight.assign(np.zeros(weight.shape))
    pixels = keras.Input((32, 32, 3))
    token = backbone({"images": pixels} if isinstance(backbone.input, dict) else pixels)[:, 0]
    kernel = keras.initializers.Constant(np.eye(16)[:, :1] * [1, -1])
    model = keras.Model(pixels, layers.Dense(2, kernel_initializer=kernel)(token))
    model.trainable = False
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert len(find_transformer_blocks(model)) == 2

    images = np.full((2, 32, 32, 3), 0.3, np.float32)
    images[:, 8:16, 16:24] = np.random.default_rng(0).normal(size=(8, 8, 3))
    positive, negative = grad_cam(model, images, classes=[0, 1]).heatmaps
    by_patch = (positive - negative)[4::8, 4::8]
    deviation = np.abs(by_patch - np.median(by_patch))
    assert np.unravel_index(deviation.argmax(), deviation.shape) == (1, 2)
