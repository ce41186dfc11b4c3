"""DINOv2. Its frozen form is in built-in layers, which are faster and can merge patches."""

from typing import ClassVar

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from muda_tf.backbones.base import IMAGENET_NORMALIZATION, VARIANT_PREFIX, Body
from muda_tf.backbones.token_merging import Tokens
from muda_tf.backbones.transformer import ViT
from muda_tf.backbones.transformer_block import Affine, BlockWeights, apply_block, create_norm

_NAME_PREFIX = f"{VARIANT_PREFIX}dinov2_merging_"
# Merging in the first third of the blocks costs far more accuracy than it saves time.
_MERGE_DEPTHS = (2 / 6, 3 / 6, 4 / 6, 5 / 6)


class DINOv2(ViT):
    """The `Backbone` of keras-hub's DINOv2."""

    default_normalization: ClassVar = IMAGENET_NORMALIZATION

    @staticmethod
    def get_model_class() -> type:
        import keras_hub

        return keras_hub.models.DINOV2Backbone

    @property
    def blocks(self) -> list[keras.Layer]:
        return list(self.model.encoder.layers)

    @property
    def is_convertible(self) -> bool:
        return not self.model.use_swiglu_ffn

    def build_frozen_body(self, merged_share: float) -> Body:
        if merged_share and self.is_convertible:
            return convert_dinov2(self.model, merged_share)
        return super().build_frozen_body(merged_share)


def is_converted_dinov2(layer: keras.Layer) -> bool:
    return layer.name.startswith(_NAME_PREFIX)


def convert_dinov2(model: keras.Model, merged_share: float = 0.0) -> keras.Model:
    """Return a model from normalised images to the tokens of keras-hub's `model`.

    At each of four depths, `merged_share` of the patches merge into others. In the output, each
    patch has the values of the token that it merged into.
    """
    images, blocks = keras.Input(model.image_shape), model.encoder.layers
    tokens = Tokens(_embed_patches(model, images), prefix_length=1 + model.num_register_tokens)
    merge_depths = {round(len(blocks) * depth) for depth in _MERGE_DEPTHS}
    for depth, block in enumerate(blocks, 1):
        tokens = apply_block(_read_block(block), tokens, merged_share * (depth in merge_depths))
    norm = create_norm(Affine(*model.layernorm.get_weights()), model.layernorm.epsilon)
    output = tokens.unmerge(norm(tokens.values))
    return keras.Model(images, output, name=f"{_NAME_PREFIX}{merged_share}")


def _embed_patches(model: keras.Model, images: KerasTensor) -> KerasTensor:
    """One matrix product, whose bias is the embedding of a zero image: positions and prefix."""
    size, side = model.patch_size, images.shape[1] // model.patch_size
    bias = np.asarray(model.embeddings(np.zeros([2, *images.shape[1:]], np.float32)))[0]
    grid = ops.reshape(images[:, : side * size, : side * size], [-1, side, size, side, size * 3])
    patches = ops.reshape(ops.swapaxes(grid, 2, 3), [-1, side**2, size**2 * 3])
    padded = layers.ZeroPadding1D((len(bias) - side**2, 0))(patches)
    dense = layers.EinsumDense(
        "nti,io->nto", bias.shape, bias_axes="to", kernel_initializer="zeros"
    )
    kernel, _ = model.embeddings.patch_embeddings.projection.get_weights()
    tokens = dense(padded)
    dense.set_weights([kernel.reshape(dense.kernel.shape), bias])
    return tokens


def _read_block(block: keras.Layer) -> BlockWeights:
    """The layer scales are folded into the dense layers before them."""

    def read_dense(layer: keras.Layer) -> Affine:
        kernel, bias = layer.get_weights()
        return Affine(kernel.reshape(-1, bias.size), bias.ravel())

    attention = block.attention.attention
    return BlockWeights(
        attention_norm=Affine(*block.norm1.get_weights()),
        query=read_dense(attention.query_dense),
        key=read_dense(attention.key_dense),
        value=read_dense(attention.value_dense),
        attention_output=read_dense(attention.output_dense).multiply(block.layer_scale1.lambda1),
        mlp_norm=Affine(*block.norm2.get_weights()),
        mlp_hidden=read_dense(block.mlp.fc1),
        mlp_output=read_dense(block.mlp.fc2).multiply(block.layer_scale2.lambda1),
        head_count=attention.num_heads,
        epsilon=block.norm1.epsilon,
    )
