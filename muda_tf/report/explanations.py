"""Grad-CAM of a finished run's baseline and served models."""

import keras
import numpy as np

from muda_tf.data.batches import split_batches
from muda_tf.evaluation.grad_cam import Explanation, ForwardPass, grad_cam
from muda_tf.networks.model_files import load_fitted_model, load_keras_model
from muda_tf.report.report_data import ReportData

# An eager Keras call keeps every activation, which for DINOv2-small is 200 MB an image.
_BATCH_SIZE = 2


def compute_explanations(data: ReportData) -> dict[str, Explanation]:
    """Return each stage's heatmaps by title, or raise `MissingFeatureMapError`."""
    images, indices = data.arrays["explained_images"], data.arrays["explained_rows"]
    classes = {stage: data.get_predictions(stage).classes[indices] for stage in data.stages}
    if "after_explained_gradients" not in data.arrays:
        return {
            title: grad_cam(_load_model(data, stage), images, classes[stage])
            for stage, title in data.stages.items()
        }
    # The stages share a frozen encoder, so it runs once, and the baseline is not loaded.
    encoder = (data.model or load_fitted_model(data.run)).encoder
    assert encoder
    heatmaps: dict[str, list[np.ndarray]] = {stage: [] for stage in data.stages}
    for rows in split_batches(np.arange(len(images)), _BATCH_SIZE):
        recorded = ForwardPass(encoder.model, images[rows])
        for stage, parts in heatmaps.items():
            gradients = data.arrays[f"{stage}_explained_gradients"][rows]
            parts.append(recorded.compute_heatmaps(gradients))
    return {
        title: Explanation(classes[stage], np.concatenate(heatmaps[stage]))
        for stage, title in data.stages.items()
    }


def _load_model(data: ReportData, stage: str) -> keras.Model:
    if stage == "after" and data.model:
        return data.model.to_keras()
    return load_keras_model(data.run, source_only=stage == "before")
