"""Networks on a pretrained ResNet, DINOv2 or ViT, from a hub name or a local directory."""

import dataclasses
import functools
import random
from collections.abc import Sequence

import keras

from muda_tf.backbones.base import STAGE_COUNT, Backbone, Body
from muda_tf.backbones.registry import load_backbone
from muda_tf.data.framing import Framing
from muda_tf.errors import UserError
from muda_tf.layers.fused import TableDropout
from muda_tf.networks.embedding import build_embedding_network
from muda_tf.networks.ensemble_heads import build_parallel_heads
from muda_tf.networks.network import (
    Network,
    attach_classifier,
    build_hidden_block,
)

_MAX_MERGED_SHARE = 0.5


def build_frozen_network(
    class_names: Sequence[str],
    backbone: str,
    size: int = 224,
    width: int = 256,
    input_dropout: float = 0.3,
    initializer: str | None = None,
    ensemble: bool = False,
    merged_share: float = 0.0,
) -> Network:
    """Return a small F and C on the output of a frozen backbone.

    Args:
        class_names: The classes, in output order.
        backbone: A name for `load_backbone`.
        size: The side of the network's input.
        width: The units in each head's hidden layer.
        input_dropout: The dropout rate on the backbone's output.
        initializer: A Keras initialiser for the dense layers. None is the paper's N(0, 0.01^2).
        ensemble: Whether to build an F and a C for each named output of the backbone.
        merged_share: The share of its patches that an ensemble's DINOv2 merges, at each of four
            depths. A single head reads only the class token, so Grad-CAM needs its patches whole.
    """
    if merged_share > _MAX_MERGED_SHARE:
        raise UserError(
            f"`merged_share` must be at most {_MAX_MERGED_SHARE}. Received: {merged_share}."
        )
    # Layers draw their seeds from `random`, which loading a backbone advances and a cache hit not.
    state = random.getstate()
    encoder, head_count = _load_encoder(backbone, size, ensemble, merged_share if ensemble else 0.0)
    random.setstate(state)
    dimension, num_classes = encoder.output_shape[-1], len(class_names)
    if ensemble:
        network = build_parallel_heads(
            dimension, num_classes, head_count, width, input_dropout, initializer
        )
    else:
        network = build_embedding_network(class_names, dimension, width, input_dropout, initializer)
    return dataclasses.replace(network, framing=Framing(size), encoder=encoder)


def build_finetuned_network(
    class_names: Sequence[str],
    backbone: str,
    head: Sequence[float] = (0.4, 1000, 0.4, 1000, 0.4),
    size: int = 224,
    margin: int = 0,
    trainable_stages: int = STAGE_COUNT,
    stage_dropout: bool = True,
) -> Network:
    """The backbone as F, under a new C.

    Args:
        class_names: The classes, in output order.
        backbone: A keras-hub preset, such as "hf://timm/resnet50.tv_in1k", or a directory.
        head: C's layers: an integer is a hidden width and a fraction is dropout.
        size: The side of the network's input.
        margin: How much larger than `size` the image is before it is cropped.
        trainable_stages: How many of the last stages train, of four. A transformer's stage is a
            quarter of its blocks.
        stage_dropout: Whether a ResNet has the paper's dropout between its stages.
    """
    if not 1 <= trainable_stages <= STAGE_COUNT:
        raise UserError(
            f"`trainable_stages` must be from 1 to {STAGE_COUNT}. Received: {trainable_stages}."
        )
    loaded = load_backbone(backbone, size)
    body = loaded.build_trainable_body(trainable_stages, stage_dropout)
    pixels, outputs = _apply_backbone(loaded, body, size)
    features = keras.Model(pixels, outputs[loaded.default_output], name="feature_extractor")
    blocks = (build_hidden_block(n) if isinstance(n, int) else [TableDropout(n)] for n in head)
    hidden = [layer for block in blocks for layer in block]
    return attach_classifier(features, hidden, len(class_names), Framing(size, margin=margin))


@functools.lru_cache(maxsize=1)  # Every run of a sweep requests the same encoder.
def _load_encoder(
    name: str, size: int, all_outputs: bool, merged_share: float
) -> tuple[keras.Model, int]:
    """Return the frozen model, and the number of outputs that it concatenates."""
    backbone = load_backbone(name, size)
    pixels, outputs = _apply_backbone(backbone, backbone.build_frozen_body(merged_share), size)
    features = outputs[backbone.default_output]
    if all_outputs:
        features = keras.layers.Concatenate()(list(outputs.values()))
    encoder = keras.Model(pixels, features, name="encoder")
    encoder.trainable = False
    return encoder, len(outputs) if all_outputs else 1


def _apply_backbone(
    backbone: Backbone, body: Body, size: int
) -> tuple[keras.KerasTensor, dict[str, keras.KerasTensor]]:
    pixels = keras.Input((size, size, 3))
    return pixels, backbone.pool_outputs(body(backbone.normalization.create_layer()(pixels)))
