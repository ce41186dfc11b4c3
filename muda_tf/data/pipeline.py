"""Infinite datasets of full batches from the source and the target."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from muda_tf.errors import UserError

# (batch, seed of two integers) -> batch. A pure one makes the pipeline a function of seed and step.
Augment = Callable[[Any, tf.Tensor], Any]

_MAX_SHUFFLE_BYTES = 1 << 30
_MAX_SHUFFLE_EXAMPLES = 200_000
# The number of batches that are read and augmented concurrently, each with its images in memory.
_MAP_OPTIONS = {"num_parallel_calls": min(os.process_cpu_count() or 1, 16), "deterministic": True}


def skip_augmentation(batch: Any, seed: tf.Tensor) -> Any:
    return batch


def pair_domains(
    source: Any,
    target: Any,
    batch_size: int = 128,
    *,
    seed: int = 0,
    augment: Augment = skip_augmentation,
    target_augments: Sequence[Augment] | None = None,
    first_step: int = 0,
) -> tf.data.Dataset:
    """Return an infinite dataset of `((source_x, source_y), target_views)` for `Method.fit`.

    Each domain is shuffled and repeated independently, so their sizes need not match.

    Args:
        source: A `tf.data.Dataset` of (x, y), or such a pair of arrays. y is the class index.
        target: A `tf.data.Dataset` or an array of x.
        batch_size: The number of examples from each domain.
        seed: The seed of the order and the augmentation.
        augment: Applied to source batches and, by default, to target batches.
        target_augments: One for each view of the target batch.
        first_step: The number of batches to skip, to resume training.

    Raises:
        UserError: If a domain is empty or has another structure, or `batch_size` is less than 1.
    """
    source = _prepare_source(source)
    target = _prepare_target(target, source)
    source_batches = create_source_batches(source, batch_size, seed, augment, first_step)
    target_batches = _create_target_batches(
        target, batch_size, seed, target_augments or [augment], first_step
    )
    return _add_prefetch(tf.data.Dataset.zip(source_batches, target_batches))


def target_alone(
    target: Any,
    batch_size: int = 128,
    *,
    seed: int = 0,
    target_augments: Sequence[Augment] = (skip_augmentation,),
    first_step: int = 0,
) -> tf.data.Dataset:
    """Return an infinite dataset of `((), target_views)`, for a source-free method.

    The arguments and errors are those of `pair_domains`, but a Dataset must be unbatched.
    """
    views = _create_target_batches(target, batch_size, seed, target_augments, first_step)
    return _add_prefetch(views.map(lambda *batch: ((), batch)))


def _create_target_batches(
    target: Any, batch_size: int, seed: int, views: Sequence[Augment], first_step: int
) -> tf.data.Dataset:
    return _repeat_batches(target, batch_size, (seed, 1), first_step).map(
        lambda key, x: tuple(view(x, _fold_in(key, index)) for index, view in enumerate(views)),
        **_MAP_OPTIONS,
    )


def create_source_batches(
    source: Any,
    batch_size: int,
    seed: int = 0,
    augment: Augment = skip_augmentation,
    first_step: int = 0,
) -> tf.data.Dataset:
    """Return an infinite dataset of (x, y) batches: the source half of `pair_domains`."""
    batches = _repeat_batches(_prepare_source(source), batch_size, (seed, 0), first_step)
    return _add_prefetch(
        batches.map(lambda key, batch: (augment(batch[0], key), batch[1]), **_MAP_OPTIONS)
    )


def _prepare_source(source: Any) -> Any:
    parts = source.element_spec if isinstance(source, tf.data.Dataset) else source
    if not isinstance(parts, tuple | list) or len(parts) != 2:
        raise UserError("`source` must be a pair of arrays (x, y), or a Dataset of such pairs.")
    if isinstance(source, tf.data.Dataset):
        source = source.unbatch() if is_batched(source) else source
        label_shape = source.element_spec[1].shape
    else:
        source = (source[0], np.asarray(source[1]))
        label_shape = source[1].shape[1:]
    validate_label_shape(label_shape)
    return source


def validate_label_shape(shape: Sequence[int]) -> None:
    if math.prod(shape) != 1:
        raise UserError(f"Each source label must be one class index. Received: shape={shape}.")


def _prepare_target(target: Any, source: Any) -> Any:
    is_dataset = isinstance(target, tf.data.Dataset)
    target_x = target.element_spec if is_dataset else target
    source_x = source.element_spec[0] if isinstance(source, tf.data.Dataset) else source[0]
    if isinstance(target_x, tuple) and not isinstance(source_x, tuple):
        raise UserError("`target` must contain inputs only, with no labels. Received a tuple.")
    return (
        target.unbatch()
        if is_dataset and _get_example_rank(target_x) > _get_example_rank(source_x)
        else target
    )


def _get_example_rank(inputs: Any) -> int:
    """Return the rank of one example, from a dataset's spec or from arrays."""
    first = keras.tree.flatten(inputs)[0]
    return first.shape.rank if isinstance(first, tf.TensorSpec) else np.ndim(first) - 1


def is_batched(source: tf.data.Dataset) -> bool:
    label_shape = source.element_spec[1].shape
    if label_shape.rank == 1 and label_shape[0] == 1:
        return False
    return bool(label_shape.rank)


def _repeat_batches(
    examples: Any, size: int, stream: tuple[int, int], first_step: int
) -> tf.data.Dataset:
    """Return an infinite dataset of (the step's seed, batch), reshuffled in every epoch."""
    if size < 1:
        raise UserError(f"`batch_size` must be >= 1. Received: batch_size={size}.")
    key = tf.constant(stream, tf.int64)
    if isinstance(examples, tf.data.Dataset):
        if not any(True for _ in examples.take(1)):
            raise UserError("`source` or `target` is empty.")
        shuffled = examples.shuffle(
            get_shuffle_buffer_size(examples), seed=2 * stream[0] + stream[1] + 1
        )
        batches = shuffled.repeat().batch(size, drop_remainder=True).skip(first_step)
    else:
        batches = _batch_arrays(examples, size, _fold_in(key, -1), first_step)
    batches = batches.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    return batches.enumerate(first_step).map(lambda step, batch: (_fold_in(key, step), batch))


def _batch_arrays(arrays: Any, size: int, key: tf.Tensor, first_step: int) -> tf.data.Dataset:
    tensors = keras.tree.map_structure(tf.convert_to_tensor, arrays)
    lengths = {len(tensor) for tensor in keras.tree.flatten(tensors)}
    if len(lengths) > 1:
        raise UserError(f"A domain's arrays differ in length. Received: {sorted(lengths)}.")
    if (count := lengths.pop()) == 0:
        raise UserError("`source` or `target` is empty.")
    first_epoch, offset = divmod(first_step * size, count)

    def shuffle_indices(epoch: tf.Tensor) -> tf.Tensor:
        indices = tf.argsort(tf.random.stateless_uniform([count], _fold_in(key, epoch)))
        return indices[tf.where(epoch == first_epoch, offset, 0) :]

    indices = tf.data.Dataset.counter(first_epoch).map(shuffle_indices)
    batches = indices.rebatch(size, drop_remainder=True)
    return batches.map(lambda rows: keras.tree.map_structure(lambda t: tf.gather(t, rows), tensors))


def get_shuffle_buffer_size(examples: tf.data.Dataset) -> int:
    """Return the largest buffer that fits in memory, since datasets are often sorted by class."""
    specs = keras.tree.flatten(examples.element_spec)
    size = sum(math.prod(dim or 256 for dim in spec.shape) * spec.dtype.size for spec in specs)
    return max(1, min(_MAX_SHUFFLE_EXAMPLES, _MAX_SHUFFLE_BYTES // size))


def _fold_in(key: tf.Tensor, number: int | tf.Tensor) -> tf.Tensor:
    """Derive a seed from a seed and a number."""
    mixed = tf.random.stateless_uniform([2], key, None, None, tf.int64, alg="philox")
    mixed += tf.stack([tf.constant(0, tf.int64), tf.cast(number, tf.int64)])
    return tf.random.stateless_uniform([2], mixed, 0, tf.int32.max, tf.int64, alg="philox")


def _add_prefetch(batches: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    # Closing an iterator can wait for the autotuner's thread, which sleeps for up to a minute.
    options.autotune.enabled = False
    # Every worker makes the same global batch and keeps its shard.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return batches.prefetch(2).with_options(options)
