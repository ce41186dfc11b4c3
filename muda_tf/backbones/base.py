"""What every pretrained backbone provides."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol, Self

import keras
import numpy as np
from keras import KerasTensor, layers

# An encoder's layer with this name prefix distinguishes it from others with the same weights.
VARIANT_PREFIX = "variant_"
STAGE_COUNT = 4

type Body = Callable[[KerasTensor], KerasTensor]


@dataclasses.dataclass(frozen=True)
class Normalization:
    """A backbone's input is `pixels * scale + offset`, for pixels in [0, 255]."""

    scale: list[float]
    offset: list[float]

    @classmethod
    def from_statistics(cls, mean: Sequence[float], deviation: Sequence[float]) -> Self:
        """From the mean and standard deviation of each channel, for pixels in [0, 1]."""
        return cls((1 / 255 / np.array(deviation)).tolist(), (-np.array(mean) / deviation).tolist())

    def create_layer(self) -> keras.Layer:
        return layers.Rescaling(self.scale, self.offset)


IMAGENET_NORMALIZATION = Normalization.from_statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Backbone(Protocol):
    """One family's adapter of a keras-hub model. `backbones.registry` lists the families.

    A body maps normalised N x H x W x 3 images to a feature map, or to N x tokens x D.

    Attributes:
        default_normalization: The family's convention, for weights whose files state none.
        default_output: The name of the output that a single head reads.
    """

    default_normalization: ClassVar[Normalization]
    default_output: ClassVar[str]
    model: keras.Model
    normalization: Normalization

    def __init__(self, model: keras.Model, normalization: Normalization) -> None: ...

    @staticmethod
    def get_model_class() -> type:
        """Return the keras-hub class that the family adapts."""

    @property
    def blocks(self) -> list[keras.Layer]:
        """The transformer blocks, first to last. Empty for a convolutional network."""

    def build_frozen_body(self, merged_share: float) -> Body:
        """Return the body for inference. A family that can merges that share of its patches."""

    def build_trainable_body(self, trainable_stages: int, stage_dropout: bool) -> Body:
        """Return the body with all but the last `trainable_stages` of `STAGE_COUNT` frozen."""

    def pool_outputs(self, body_output: KerasTensor) -> dict[str, KerasTensor]:
        """Return the named outputs, each N x D."""


def pool_feature_map(feature_map: KerasTensor) -> dict[str, KerasTensor]:
    """Return the mean over all positions, and the mean over the central quarter of the area."""
    centre = layers.Cropping2D(feature_map.shape[1] // 4)(feature_map)
    return {
        "mean": layers.GlobalAveragePooling2D()(feature_map),
        "central_mean": layers.GlobalAveragePooling2D()(centre),
    }
