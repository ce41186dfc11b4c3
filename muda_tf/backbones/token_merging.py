"""Merging a transformer's similar patches, so that its later blocks have fewer to compute.

After Bolya et al., "Token Merging: Your ViT But Faster", ICLR 2023. Only built-in Keras operations
are used, so the model loads without this package. `ops.one_hot` and `ops.argmax` are avoided,
since they do not convert to ONNX and LiteRT.
"""

import dataclasses
from typing import Self

import numpy as np
from keras import KerasTensor, ops

_MASK_VALUE = 1e4


@dataclasses.dataclass(frozen=True)
class Tokens:
    """N x length x D `values`, of which the first `prefix_length` are not patches.

    Attributes:
        sizes: N x length x 1, the number of patches that each represents. None before any merge.
        token_indices: For each original token, the index of the token that represents it.
    """

    values: KerasTensor
    prefix_length: int
    sizes: KerasTensor | None = None
    token_indices: KerasTensor | None = None

    def merge(
        self, similarity_features: KerasTensor, attention: KerasTensor, fraction: float
    ) -> Self:
        """Merge `fraction` of the patches into others, compared by their `similarity_features`."""
        length = self.values.shape[1]
        count = int(fraction * (length - self.prefix_length))
        if not count:
            return self
        token_indices = _assign_token_indices(
            similarity_features, attention, self.prefix_length, count
        )
        membership = ops.swapaxes(_encode_one_hot(token_indices, length - count), 1, 2)
        if self.sizes is not None:
            membership = membership * ops.swapaxes(self.sizes, 1, 2)
            token_indices = ops.take_along_axis(token_indices, self.token_indices, axis=1)
        sizes = ops.sum(membership, axis=2, keepdims=True)
        # Preserve the members' mean norm: their mean vector's is smaller, and would weigh less.
        norms = ops.sqrt(ops.sum(ops.square(self.values), axis=2, keepdims=True))
        values = ops.normalize(membership @ self.values) * (membership @ norms / sizes)
        return type(self)(values, self.prefix_length, sizes, token_indices)

    def add_size_bias(self, scores: KerasTensor) -> KerasTensor:
        """Return attention logits that count each key once for every patch that it represents."""
        if self.sizes is None:
            return scores
        return scores + ops.reshape(ops.log(self.sizes), [-1, 1, 1, self.sizes.shape[1]])

    def unmerge(self, values: KerasTensor) -> KerasTensor:
        """Return one row of `values` for each original token, in the original order."""
        if self.token_indices is None:
            return values
        return _encode_one_hot(self.token_indices, values.shape[1]) @ values


def _assign_token_indices(
    similarity_features: KerasTensor, attention: KerasTensor, prefix_length: int, count: int
) -> KerasTensor:
    """Every second patch is a destination. `count` others merge into their most similar one.

    They are the ones with the smallest product of cosine distance and received `attention`.
    """
    length, destinations = similarity_features.shape[1], slice(prefix_length + 1, None, 2)
    mask = np.full(length, _MASK_VALUE, np.float32)
    mask[prefix_length::2] = 0
    directions = ops.normalize(similarity_features)
    cosines = directions @ ops.swapaxes(directions[:, destinations], 1, 2)
    similarity, nearest = (best[:, :, 0] for best in ops.top_k(cosines, 1))
    _, sources = ops.top_k((similarity - 1) * attention - mask, count)
    is_source = ops.cast(ops.sum(_encode_one_hot(sources, length), axis=1), "int32")
    token_indices = ops.cumsum(1 - is_source, axis=1) - 1
    destination_indices = ops.take_along_axis(token_indices[:, destinations], nearest, axis=1)
    return ops.where(is_source > 0, destination_indices, token_indices)


def _encode_one_hot(indices: KerasTensor, depth: int) -> KerasTensor:
    matches = ops.equal(ops.expand_dims(indices, -1), np.arange(depth, dtype=np.int32))
    return ops.cast(matches, "float32")
