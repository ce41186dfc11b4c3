"""The network for precomputed embeddings."""

from collections.abc import Sequence

from muda_tf.layers.fused import FusedBatchNorm, TableDropout
from muda_tf.networks.network import (
    Network,
    attach_classifier,
    build_feature_extractor,
    build_hidden_block,
)


def build_embedding_network(
    class_names: Sequence[str],
    dimension: int,
    width: int = 256,
    input_dropout: float = 0.3,
    initializer: str | None = None,
) -> Network:
    """Return an F with one hidden layer on standardised vectors, and a linear C.

    Args:
        class_names: The classes, in output order.
        dimension: The length of an input vector.
        width: The units in the hidden layer.
        input_dropout: The dropout rate on the input.
        initializer: A Keras initialiser for the dense layers. None is the paper's N(0, 0.01^2).
    """
    standardize = FusedBatchNorm(center=False, scale=False)
    layers = [standardize, TableDropout(input_dropout), *build_hidden_block(width, initializer)]
    features = build_feature_extractor([dimension], layers)
    return attach_classifier(features, [TableDropout(0.5)], len(class_names), None, initializer)
