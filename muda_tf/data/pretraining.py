"""One epoch of source batches, with the weights and validation split of `keras.Model.fit`."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from muda_tf.data.pipeline import get_shuffle_buffer_size, is_batched, validate_label_shape
from muda_tf.errors import UserError


def attach_sample_weights(source: Any, sample_weight: Any) -> Any:
    """Return the source as (x, y) or (x, y, weights), in arrays or a Dataset."""
    is_dataset = isinstance(source, tf.data.Dataset)
    parts = source.element_spec if is_dataset else source
    if not isinstance(parts, tuple | list) or len(parts) not in (2, 3):
        raise UserError("`source` must be (x, y) or (x, y, weights): arrays, or a Dataset.")
    if sample_weight is not None and (is_dataset or len(parts) == 3):
        raise UserError(
            "`sample_weight` requires arrays (x, y). A Dataset must yield (x, y, weights)."
        )
    if is_dataset:
        return source
    x, *rest = source if sample_weight is None else (*source, sample_weight)
    return x, *map(np.asarray, rest)


def split_validation_arrays(source: Any, fraction: float) -> tuple[Any, Any]:
    """Return a training split, and a validation split with the last `fraction` of the rows."""
    if isinstance(source, tf.data.Dataset):
        raise UserError(
            "`validation_split` requires arrays. With a Dataset, pass `validation_data`."
        )
    count = len(source[1])
    split_index = int(count * (1 - fraction))
    if not 0 < split_index < count:
        raise UserError(f"validation_split={fraction} of {count} examples leaves a split empty.")
    return (
        keras.tree.map_structure(lambda part: part[:split_index], source),
        keras.tree.map_structure(lambda part: part[split_index:], source),
    )


def create_pretraining_batches(
    source: Any,
    batch_size: int,
    shuffle: bool = True,
    class_weight: Mapping[int, float] | None = None,
    replicas: int = 1,
) -> tf.data.Dataset:
    """Return one epoch of batches. A dataset that is already batched keeps its batch size."""
    if not isinstance(source, tf.data.Dataset):
        source = _batch_examples(tf.data.Dataset.from_tensor_slices(source), batch_size, shuffle)
    elif not is_batched(source):
        source = _batch_examples(source, batch_size, shuffle)
    if class_weight:
        source = _apply_class_weights(source, class_weight)
    is_full = (source.element_spec[1].shape[0] or 0) >= replicas
    return source if replicas == 1 or is_full else _pad_batches(source, replicas)


def _batch_examples(examples: tf.data.Dataset, batch_size: int, shuffle: bool) -> tf.data.Dataset:
    validate_label_shape(examples.element_spec[1].shape)
    if shuffle:
        examples = examples.shuffle(get_shuffle_buffer_size(examples))
    # A small remainder has noisy BatchNorm statistics. Each epoch drops different examples.
    return examples.batch(batch_size, shuffle and bool(examples.cardinality() > batch_size))


def _apply_class_weights(batches: tf.data.Dataset, weights: Mapping[int, float]) -> tf.data.Dataset:
    """A class that is not in `weights` has weight 1, from the table's last entry."""
    table = tf.constant([float(weights.get(label, 1)) for label in range(max(weights) + 2)])

    def attach_weights(
        x: Any, y: tf.Tensor, sample_weight: Any = 1.0
    ) -> tuple[Any, tf.Tensor, tf.Tensor]:
        rows = tf.minimum(tf.cast(tf.reshape(y, [-1]), tf.int32), len(table) - 1)
        return x, y, tf.gather(table, rows) * tf.cast(tf.reshape(sample_weight, [-1]), tf.float32)

    return batches.map(attach_weights)


def _pad_batches(batches: tf.data.Dataset, replicas: int) -> tf.data.Dataset:
    """Repeat the rows of short batches, because every mean is NaN on a replica with no rows."""
    size = max(len(next(iter(batches))[1]), replicas)

    def pad_batch(*batch: Any) -> Any:
        count = tf.shape(batch[1])[0]
        rows = tf.ensure_shape(tf.range(tf.maximum(count, size)) % count, [size])
        return keras.tree.map_structure(lambda part: tf.gather(part, rows), batch)

    return batches.map(pad_batch)
