"""Keras layers that only the model files of previous formats contain. Keras imports them lazily."""

from typing import Any, Self

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("muda_tf")
class DINOv2ClassToken(keras.Layer):
    """The layer in which format 1's model.keras holds a DINOv2."""

    def __init__(self, backbone: keras.Model, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backbone, self.built = backbone, True

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return self.backbone({"images": images}, training=False)[:, 0]

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape[0], self.backbone.hidden_dim

    def get_config(self) -> dict[str, Any]:
        backbone = keras.saving.serialize_keras_object(self.backbone)
        return {**super().get_config(), "backbone": backbone}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        backbone = keras.saving.deserialize_keras_object(config["backbone"])
        return cls(**{**config, "backbone": backbone})
