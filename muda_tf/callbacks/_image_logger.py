"""The base of the callbacks that write figures to TensorBoard."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from muda_tf.data.sampling import sample_indices

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ImageLogger(keras.callbacks.Callback):
    """Calls `write_summaries` once in `every` epochs. Subclasses document the arguments."""

    def __init__(
        self,
        log_dir: str | Path,
        class_names: Sequence[str] | None,
        layer: keras.Layer | str | None,
        every: int,
    ) -> None:
        super().__init__()
        if every < 1:
            raise ValueError(f"`every` must be at least 1. Received: every={every}.")
        self.log_dir, self.class_names = str(log_dir), class_names
        self.layer, self.every = layer, every

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if (epoch + 1) % self.every == 0:
            writer = tf.summary.create_file_writer(self.log_dir)
            with writer.as_default(epoch):
                self.write_summaries(f"Epoch {epoch + 1}")
            writer.close()

    def write_summaries(self, title: str) -> None:
        """Write this epoch's summaries to the default writer."""
        raise NotImplementedError

    @staticmethod
    def write_figure(tag: str, figure: Figure) -> None:
        from muda_tf.figures.canvas import render_figure  # Slow to import.

        tf.summary.image(tag, np.asarray(render_figure(figure))[None])

    def resolve_class_names(self, scores: np.ndarray) -> list[str]:
        """Return `class_names` or the class indices, validated against a batch of outputs."""
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise ValueError(f"Expected N x K scores with K >= 2. Received: shape {scores.shape}.")
        class_count = scores.shape[1]
        names = range(class_count) if self.class_names is None else self.class_names
        if len(names) != class_count:
            raise ValueError(f"Expected {class_count} class names. Received: {len(names)}.")
        return list(map(str, names))


def sample_inputs(data: Any, max_count: int) -> tf.data.Dataset:
    """Return a fixed, unbatched sample of arrays or batches, without their labels."""
    if max_count < 1:
        raise ValueError(f"`samples` must be at least 1. Received: samples={max_count}.")
    if isinstance(data, tf.data.Dataset):
        inputs = data.map(lambda *parts: parts[0]).unbatch().take(max_count).batch(max_count)
        sample: Any = next(iter(inputs), [])
    else:
        inputs = keras.utils.unpack_x_y_sample_weight(data)[0]
        indices = sample_indices(len(keras.tree.flatten(inputs)[0]), max_count)
        sample = keras.tree.map_structure(lambda part: np.asarray(part)[indices], inputs)
    if not any(map(len, keras.tree.flatten(sample))):
        raise ValueError("Expected at least one input. Received: an empty array or dataset.")
    return tf.data.Dataset.from_tensor_slices(sample)
