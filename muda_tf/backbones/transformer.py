"""Vision transformers with a class token."""

import dataclasses
import math
from typing import ClassVar

import keras
from keras import KerasTensor

from muda_tf.backbones.base import STAGE_COUNT, Body, Normalization, pool_feature_map


@dataclasses.dataclass
class ViT:
    """The `Backbone` of keras-hub's ViT, and the base of other transformers."""

    default_normalization: ClassVar = Normalization.from_statistics((0.5,) * 3, (0.5,) * 3)
    default_output: ClassVar = "class_token"
    model: keras.Model
    normalization: Normalization

    @staticmethod
    def get_model_class() -> type:
        import keras_hub

        return keras_hub.models.ViTBackbone

    @property
    def blocks(self) -> list[keras.Layer]:
        return list(self.model.layers[-1].encoder_layers)

    def build_frozen_body(self, merged_share: float) -> Body:
        return self._call_model

    def build_trainable_body(self, trainable_stages: int, stage_dropout: bool) -> Body:
        if trainable_stages < STAGE_COUNT:
            frozen_count = len(self.blocks) * (STAGE_COUNT - trainable_stages) // STAGE_COUNT
            patch_embedding = self.model.layers[1]
            for layer in [patch_embedding, *self.blocks[:frozen_count]]:
                layer.trainable = False
        return self._call_model

    def pool_outputs(self, body_output: KerasTensor) -> dict[str, KerasTensor]:
        side, class_token = math.isqrt(body_output.shape[1] - 1), body_output[:, 0]
        patches = keras.layers.Reshape((side, side, -1))(body_output[:, -side * side :])
        return {"class_token": class_token, **pool_feature_map(patches)}

    def _call_model(self, images: KerasTensor) -> KerasTensor:
        return self.model({"images": images} if isinstance(self.model.input, dict) else images)
