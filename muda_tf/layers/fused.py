"""Faster implementations of two built-in layers, with the same weights and arguments."""

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_MASK_COUNT = 1024
_BLOCK_SIZE = 32
_VECTOR_WIDTH = 16
# The smallest per-replica batch of feature maps that is normalised without an all-reduce.
_MIN_LOCAL_BATCH_SIZE = 4


@keras.saving.register_keras_serializable("muda_tf")
class FusedBatchNorm(keras.layers.BatchNormalization):
    """BatchNorm over the last axis in one kernel.

    Replicas synchronise the statistics of vectors and of very small batches. Feature maps have
    enough values per replica, and synchronising them costs ResNet-101 1,000 all-reduces per step.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"momentum": 0.9, "epsilon": 1e-5, **kwargs, "synchronized": True})

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        is_training = bool(training and self.trainable)
        is_distributed = tf.distribute.get_strategy().num_replicas_in_sync > 1
        are_vectors = inputs.shape.rank == 2
        is_small_batch = 0 < (inputs.shape[0] or 0) < _MIN_LOCAL_BATCH_SIZE
        synchronize = is_distributed and (are_vectors or is_small_batch)
        if synchronize if is_training else are_vectors:
            return super().call(inputs, training=training)
        images = (
            inputs if inputs.shape.rank == 4 else tf.reshape(inputs, [-1, 1, 1, inputs.shape[-1]])
        )
        if inputs.shape[-1] % _VECTOR_WIDTH:  # bfloat16 then takes a path ten times slower.
            images = tf.cast(images, tf.float32)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            images,
            self.gamma if self.scale else tf.ones(inputs.shape[-1]),
            self.beta if self.center else tf.zeros(inputs.shape[-1]),
            self.moving_mean,
            self.moving_variance,
            epsilon=self.epsilon,
            is_training=is_training,
            exponential_avg_factor=1 - self.momentum,
        )
        if is_training:
            self.moving_mean.assign(mean)
            self.moving_variance.assign(variance)
        outputs = tf.cast(outputs, inputs.dtype)
        return outputs if inputs.shape.rank == 4 else tf.squeeze(outputs, [1, 2])


@keras.saving.register_keras_serializable("muda_tf")
class TableDropout(keras.layers.Dropout):
    """Dropout that draws one random number for each block of 32 units, and looks up its mask.

    Drawing a number for each unit of M masks would be a large part of a small network's step.
    The rate is rounded to 1/1024, and units of one block correlate by about 0.03.
    """

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training or self.rate == 0:
            return inputs
        dimensions = zip((self.noise_shape or inputs.shape)[1:], inputs.shape[1:], strict=True)
        shape = [noise_size or input_size for noise_size, input_size in dimensions]
        batch_size, unit_count = tf.shape(inputs)[0], math.prod(shape)
        block_count = math.ceil(unit_count / _BLOCK_SIZE)
        seed = tf.cast(self.seed_generator.next() % tf.int32.max, tf.int32)
        indices = tf.random.stateless_uniform(
            [batch_size, block_count], seed, 0, _MASK_COUNT, tf.int32
        )
        masks = tf.gather(tf.constant(_build_mask_table(self.rate), inputs.dtype), indices)
        masks = tf.reshape(masks, [batch_size, block_count * _BLOCK_SIZE])[:, :unit_count]
        return inputs * tf.reshape(masks, [batch_size, *shape])


@functools.cache
def _build_mask_table(rate: float) -> np.ndarray:
    """Return masks in which each unit is dropped at `rate` and has a mean of one."""
    # NumPy guarantees that RandomState's stream never changes.
    ranks = np.random.RandomState(0).rand(_MASK_COUNT, _BLOCK_SIZE).argsort(axis=0)
    kept = ranks >= min(round(rate * _MASK_COUNT), _MASK_COUNT - 1)
    return (kept / kept.mean()).astype(np.float32)
