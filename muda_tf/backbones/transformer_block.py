"""A frozen pre-norm transformer block in built-in Keras layers, with optional token merging."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from muda_tf.backbones.token_merging import Tokens


class Affine(NamedTuple):
    """The weights of a dense layer (inputs x outputs), or of a layer normalisation."""

    kernel: np.ndarray
    bias: np.ndarray

    def multiply(self, factor: np.ndarray | float) -> Affine:
        """Return the weights whose outputs are `factor` times as large."""
        factor = np.asarray(factor, np.float32)
        return Affine(self.kernel * factor, self.bias * factor)


@dataclasses.dataclass(frozen=True)
class BlockWeights:
    """The weights and settings of one block."""

    attention_norm: Affine
    query: Affine
    key: Affine
    value: Affine
    attention_output: Affine
    mlp_norm: Affine
    mlp_hidden: Affine
    mlp_output: Affine
    head_count: int
    epsilon: float
    activation: str | Callable[[KerasTensor], KerasTensor] = "gelu"


def apply_block(block: BlockWeights, tokens: Tokens, merged_share: float = 0.0) -> Tokens:
    """Return the block's output, with `merged_share` of the patches merged before its MLP."""
    normed = create_norm(block.attention_norm, block.epsilon)(tokens.values)
    attended, attention = apply_attention(block, normed, normed, tokens)
    residual = apply_dense(block.attention_output, attended)
    tokens = dataclasses.replace(tokens, values=residual + tokens.values)
    norm = create_norm(block.mlp_norm, block.epsilon)
    if merged_share:
        # The attention that each token receives: from the class token, or else from all.
        received = attention[:, :, 0] if tokens.prefix_length else ops.mean(attention, axis=2)
        tokens = tokens.merge(norm(tokens.values), ops.mean(received, axis=1), merged_share)
    return dataclasses.replace(tokens, values=apply_mlp(block, norm(tokens.values)) + tokens.values)


def apply_attention(
    block: BlockWeights, query_inputs: KerasTensor, key_inputs: KerasTensor, tokens: Tokens
) -> tuple[KerasTensor, KerasTensor]:
    """Return the concatenated outputs of the attention heads, and their weights."""
    head_size = len(block.query.bias) // block.head_count

    def project(weights: Affine, inputs: KerasTensor, axes: list[int]) -> KerasTensor:
        shape = [-1, inputs.shape[1], block.head_count, head_size]
        return ops.transpose(ops.reshape(apply_dense(weights, inputs), shape), axes)

    queries = project(block.query.multiply(head_size**-0.5), query_inputs, [0, 2, 1, 3])
    keys = project(block.key, key_inputs, [0, 2, 3, 1])
    values = project(block.value, key_inputs, [0, 2, 1, 3])
    weights = ops.softmax(tokens.add_size_bias(queries @ keys))
    return ops.reshape(ops.swapaxes(weights @ values, 1, 2), [-1, *query_inputs.shape[1:]]), weights


def apply_mlp(block: BlockWeights, inputs: KerasTensor) -> KerasTensor:
    return apply_dense(block.mlp_output, apply_dense(block.mlp_hidden, inputs, block.activation))


def apply_dense(weights: Affine, inputs: KerasTensor, activation: object = None) -> KerasTensor:
    # Zeros are faster to initialise than random numbers.
    layer = layers.Dense(weights.bias.size, activation, kernel_initializer="zeros")
    outputs = layer(inputs)
    layer.set_weights(list(weights))
    return outputs


def create_norm(weights: Affine, epsilon: float) -> keras.Layer:
    layer = layers.LayerNormalization(epsilon=epsilon)
    layer.build([None, None, *weights.bias.shape])
    layer.set_weights(list(weights))
    return layer
