"""Logging a t-SNE of both domains' features to TensorBoard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from muda_tf.callbacks._image_logger import ImageLogger, sample_inputs
from muda_tf.evaluation.grad_cam import find_layer, observe_layers
from muda_tf.layers.hooks import list_layers

_BATCH_SIZE = 32


class EmbeddingLogger(ImageLogger):
    """Writes `embedding/by_domain`, `embedding/by_class` and `embedding/proxy_a_distance`.

    Both domains are coloured by their predicted class, so no labels are needed.

    Args:
        log_dir: TensorBoard's log directory.
        source: Inputs: an array, or a `tf.data.Dataset` of batches. Labels in it are ignored.
        target: The same for the target.
        class_names: By default, the class indices.
        layer: The layer, or its name, whose output to embed. By default an adaptation method's F,
            and in any other model the input of the last layer that has weights.
        samples: The maximum number of inputs of each domain: random rows, or a dataset's first.
        every: The number of epochs between summaries.
    """

    def __init__(
        self,
        log_dir: str | Path,
        source: Any,
        target: Any,
        class_names: Sequence[str] | None = None,
        layer: keras.Layer | str | None = None,
        samples: int = 500,
        every: int = 1,
    ) -> None:
        super().__init__(log_dir, class_names, layer, every)
        self._domains = sample_inputs(source, samples), sample_inputs(target, samples)

    def on_train_begin(self, logs: Any = None) -> None:
        if self.model.built:  # Invalid arguments should fail now, not after an epoch.
            self.resolve_class_names(self._extract_features(self._domains[0].take(1))[1])

    def write_summaries(self, title: str) -> None:
        from muda_tf.figures import embedding, projection  # Slow to import.

        outputs = map(self._extract_features, self._domains)
        (source, source_scores), (target, target_scores) = outputs
        names = self.resolve_class_names(source_scores)
        classes = source_scores.argmax(axis=1), target_scores.argmax(axis=1)
        points = projection.project(source, target)
        self.write_figure("embedding/by_domain", embedding.plot_embedding_by_domain(points, title))
        by_class = embedding.plot_embedding_by_class(points, *classes, names, title)
        self.write_figure("embedding/by_class", by_class)
        if points.a_distance is not None:
            tf.summary.scalar("embedding/proxy_a_distance", points.a_distance)

    def _extract_features(self, inputs: tf.data.Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and the class scores."""
        features, scores = zip(*map(self._run_batch, inputs.batch(_BATCH_SIZE)), strict=True)
        return np.concatenate(features), np.concatenate(scores)

    def _run_batch(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        selected = self.layer or getattr(self.model, "feature_extractor", None)
        captured: list[tf.Tensor] = []

        def capture_tensor(layer: keras.Layer, tensor: tf.Tensor) -> None:
            if selected is not None or layer.weights:
                captured[:] = [tensor]

        if selected is None:
            hooks = observe_layers(list_layers(self.model), on_input=capture_tensor)
        else:
            hooks = observe_layers([find_layer(self.model, selected)], on_output=capture_tensor)
        with hooks:
            scores = self.model(batch, training=False)
        return tf.cast(captured[0], tf.float32).numpy(), tf.cast(scores, tf.float32).numpy()
