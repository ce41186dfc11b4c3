"""Logging Grad-CAM heatmaps to TensorBoard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from muda_tf.callbacks._image_logger import ImageLogger, sample_inputs
from muda_tf.evaluation.grad_cam import grad_cam


class GradCamLogger(ImageLogger):
    """Writes `grad_cam`: the same images explained before training and after an epoch.

    Args:
        log_dir: TensorBoard's log directory.
        images: As the model takes them: an array, or a `tf.data.Dataset` of batches.
        class_names: By default, the class indices.
        layer: The layer, or its name, whose output to weigh. By default the last feature map, or
            the input of a ViT's or DINOv2's last block.
        samples: The maximum number of images to show: random rows, or a dataset's first.
        every: The number of epochs between summaries.
    """

    def __init__(
        self,
        log_dir: str | Path,
        images: Any,
        class_names: Sequence[str] | None = None,
        layer: keras.Layer | str | None = None,
        samples: int = 6,
        every: int = 1,
    ) -> None:
        super().__init__(log_dir, class_names, layer, every)
        self._images = np.stack(list(sample_inputs(images, samples)))

    def on_train_begin(self, logs: Any = None) -> None:
        scores = self.model(tf.cast(self._images[:2], tf.float32), training=False)
        self._names = self.resolve_class_names(np.asarray(scores))
        self._initial = grad_cam(self.model, self._images, layer=self.layer)

    def write_summaries(self, title: str) -> None:
        from muda_tf.figures.images import plot_grad_cam  # Slow to import.

        current = grad_cam(self.model, self._images, layer=self.layer)
        explanations = {"Before": self._initial, title: current}
        self.write_figure("grad_cam", plot_grad_cam(self._images, explanations, self._names))
