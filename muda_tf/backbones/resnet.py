"""ResNets, rewritten for fine-tuning or for frozen inference."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np

from muda_tf.backbones.base import IMAGENET_NORMALIZATION, Body, Normalization, pool_feature_map
from muda_tf.layers.fused import FusedBatchNorm, TableDropout

_DROPOUT_AFTER_STAGE = (0.1, 0.1, 0.5)


@dataclasses.dataclass
class ResNet:
    """The `Backbone` of keras-hub's ResNet."""

    default_normalization: ClassVar = IMAGENET_NORMALIZATION
    default_output: ClassVar = "mean"
    model: keras.Model
    normalization: Normalization

    @staticmethod
    def get_model_class() -> type:
        import keras_hub

        return keras_hub.models.ResNetBackbone

    @property
    def blocks(self) -> list[keras.Layer]:
        return []

    def build_frozen_body(self, merged_share: float) -> Body:
        return _fold_batch_norms(self.model)

    def build_trainable_body(self, trainable_stages: int, stage_dropout: bool) -> Body:
        return _prepare_finetuning(self.model, trainable_stages, stage_dropout)

    def pool_outputs(self, body_output: keras.KerasTensor) -> dict[str, keras.KerasTensor]:
        maximum = keras.layers.GlobalMaxPooling2D()(body_output)
        return {"maximum": maximum, **pool_feature_map(body_output)}


def _prepare_finetuning(backbone: keras.Model, trainable_stages: int, dropout: bool) -> keras.Model:
    """Return a copy with fused BatchNorm, frozen early stages, and `dropout` between stages."""
    stage_output_names = [
        _find_producer_name(backbone, output) for output in backbone.pyramid_outputs.values()
    ]
    rates = dict(zip(stage_output_names, _DROPOUT_AFTER_STAGE if dropout else (), strict=False))
    trainable_prefixes = tuple(f"stack{stage}_" for stage in range(len(stage_output_names)))[
        -trainable_stages:
    ]

    def rewrite_layer(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        is_norm = isinstance(layer, keras.layers.BatchNormalization)
        copy = (FusedBatchNorm if is_norm else type(layer)).from_config(layer.get_config())
        output = copy(*args)
        copy.set_weights(layer.get_weights())
        copy.trainable = len(trainable_prefixes) == len(
            stage_output_names
        ) or layer.name.startswith(trainable_prefixes)
        return TableDropout(rates[layer.name])(output) if layer.name in rates else output

    return _rewrite_layers(backbone, rewrite_layer)


def _fold_batch_norms(backbone: keras.Model) -> keras.Model:
    """Return an equivalent, faster model with each BatchNorm folded into its convolution."""
    norms = [
        layer for layer in backbone.layers if isinstance(layer, keras.layers.BatchNormalization)
    ]
    norm_by_producer = {_find_producer_name(backbone, norm.input): norm for norm in norms}
    if backbone.use_pre_activation:  # Its norms come before the convolutions.
        return backbone

    def rewrite_layer(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if layer in norms:
            return args[0]
        if layer.name not in norm_by_producer:
            return type(layer).from_config(layer.get_config())(*args)
        norm = norm_by_producer[layer.name]
        gamma, beta, mean, variance = norm.get_weights()
        scale = gamma / np.sqrt(variance + norm.epsilon)
        conv = keras.layers.Conv2D.from_config({**layer.get_config(), "use_bias": True})
        output = conv(*args)
        conv.set_weights([layer.get_weights()[0] * scale, beta - mean * scale])
        return output

    return _rewrite_layers(backbone, rewrite_layer)


def _find_producer_name(backbone: keras.Model, tensor: keras.KerasTensor) -> str:
    return next(layer.name for layer in backbone.layers if layer.output is tensor)


def _rewrite_layers(backbone: keras.Model, rewrite_layer: Callable[..., Any]) -> keras.Model:
    graph = keras.Model(backbone.input, backbone.output, name="resnet")
    return keras.models.clone_model(
        graph, clone_function=lambda layer: layer, call_function=rewrite_layer
    )
