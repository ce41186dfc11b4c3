"""What a network factory returns, and the blocks that the factories share."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import keras

from muda_tf.data.framing import MAX_SMALL_IMAGE_SIZE, Framing
from muda_tf.layers.fused import FusedBatchNorm

if TYPE_CHECKING:
    from muda_tf.networks.imported.base import ImportedModel
    from muda_tf.networks.imported.preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True)
class Network:
    """F and C. Images enter as pixels in [0, 255], in the shape of `framing` (None for vectors).

    An `encoder` is a frozen model in front of F, which runs once per image. With several
    heads, C gives N x `head_count` x K logits. `imported` is the user's model: F and C were
    split from it, or else, with `member_preprocessings`, it is a member of the teacher. The
    member takes the first of those, and the drop-in model is trained for all of them.
    """

    feature_extractor: keras.Model
    classifier: keras.Model
    framing: Framing | None = None
    encoder: keras.Model | None = None
    head_count: int = 1
    imported: ImportedModel | None = None
    member_preprocessings: tuple[Preprocessing, ...] = ()

    @property
    def trains_on_photos(self) -> bool:
        return bool(self.framing and self.framing.size > MAX_SMALL_IMAGE_SIZE and not self.encoder)


def build_hidden_block(units: int, initializer: str | None = None) -> list[keras.Layer]:
    """Return Dense, BatchNorm and ReLU. BatchNorm would cancel a bias, so there is none."""
    dense = keras.layers.Dense(
        units, use_bias=False, kernel_initializer=initializer or create_paper_initializer()
    )
    return [dense, FusedBatchNorm(), keras.layers.ReLU()]


def build_feature_extractor(
    input_shape: Sequence[int], layers: Sequence[keras.Layer]
) -> keras.Model:
    return keras.Sequential([keras.Input(input_shape), *layers], name="feature_extractor")


def attach_classifier(
    feature_extractor: keras.Model,
    hidden: Sequence[keras.Layer],
    num_classes: int,
    framing: Framing | None = None,
    initializer: str | None = None,
) -> Network:
    """Return F with a new C: the `hidden` layers, then a dense layer that outputs the logits."""
    features = keras.Input(feature_extractor.output_shape[1:])
    last = keras.layers.Dense(
        num_classes, kernel_initializer=initializer or create_paper_initializer()
    )
    classifier = keras.Sequential([features, *hidden, last], name="classifier")
    return Network(feature_extractor, classifier, framing)


def create_paper_initializer() -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=0.01)
