"""A backend that divides each chunk among replicas of a model, one on each device."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from muda_tf.evaluation.result import PredictionResult
from muda_tf.inference.predictor import Backend


class ParallelBackend:
    """The `Backend` of `replicas`, which are keyed by the TensorFlow device of their weights."""

    def __init__(self, replicas: Mapping[str, Backend]) -> None:
        self.replicas, first = replicas, next(iter(replicas.values()))
        self.class_names, self.vector_dimension = first.class_names, first.vector_dimension
        self.chunk_size = first.chunk_size * len(replicas)

    def predict_chunk(
        self, inputs: Sequence[str | np.ndarray] | np.ndarray, embeddings: bool
    ) -> PredictionResult:
        import tensorflow as tf

        size = max(1, math.ceil(len(inputs) / len(self.replicas)))

        def predict_shard(device: str, start: int) -> PredictionResult:
            with tf.device(device):
                return self.replicas[device].predict_chunk(inputs[start : start + size], embeddings)

        starts = range(0, max(1, len(inputs)), size)
        with ThreadPoolExecutor(len(starts)) as pool:
            return PredictionResult.concatenate(pool.map(predict_shard, self.replicas, starts))
