"""Infers a small Keras model's preprocessing from its activations, when no reference exists."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy import special

from muda_tf.errors import UserError
from muda_tf.layers.hooks import hook_layer_call, list_layers
from muda_tf.networks.imported.keras_model import ImportedKerasModel
from muda_tf.networks.imported.network import build_backbone
from muda_tf.networks.imported.preprocessing import Preprocessing, list_pixel_scales
from muda_tf.networks.imported.splitting import ModelSplit, split_at_head

_log = logging.getLogger(__name__)

# Confusing [0, 1] with [0, 255] is a factor of 255, and covariate shift is a factor of a few.
_MIN_LOGIT_DEVIATION, _MAX_LOGIT_DEVIATION = 0.1, 50.0
_MAX_DEVIATION_RATIO = 16.0
_MIN_AGREEMENT = 0.95
_BATCH_NORM_SAMPLE_SIZE = 16
# A false alarm costs only a flag, so two standard errors are enough.
_MIN_Z_SCORE = 2.0


class _Statistics(NamedTuple):
    """A model's behaviour under one scale. `batch_norm_error` is 0 if it has no BatchNorm."""

    classes: np.ndarray
    is_plausible: bool
    batch_norm_error: float


def infer_pixel_scale(
    imported: ImportedKerasModel, images: np.ndarray, stated_scale: str | None = None
) -> str:
    """Return `stated_scale`, or else the commonest scale with plausible activations.

    Args:
        imported: A model that `split_at_head` accepts.
        images: A few dozen, resized by `imported.framing`.
        stated_scale: The value of `--pixel_scale`. Contrary evidence only logs a warning.

    Raises:
        UserError: If no scale is stated, and the activations do not identify one.
    """
    split = split_at_head(imported.copy_for_training())
    named_scales = list_pixel_scales(imported.framing.channels)
    scales = dict.fromkeys([*filter(None, [stated_scale]), *named_scales])
    statistics = {scale: _compute_statistics(imported, split, scale, images) for scale in scales}
    plausible = [scale for scale in scales if statistics[scale].is_plausible]
    if not (stated_scale or plausible):
        raise _create_ambiguity_error(named_scales)
    selected_scale = stated_scale or plausible[0]
    selected = statistics[selected_scale]
    alternatives = [
        scale
        for scale in plausible
        if not selected.is_plausible
        or (
            np.mean(statistics[scale].classes == selected.classes) < _MIN_AGREEMENT
            and statistics[scale].batch_norm_error <= selected.batch_norm_error
        )
    ]
    max_error = selected.batch_norm_error / 2
    better = [scale for scale in alternatives if statistics[scale].batch_norm_error < max_error]
    if not stated_scale and (better or "0-255" in alternatives):
        raise _create_ambiguity_error([*better, selected_scale] if better else plausible)
    if alternatives:
        _log.warning(
            "Scaling pixels as %s, but the model might expect %s. Check --pixel_scale.",
            *(selected_scale, " or ".join(alternatives)),
        )
    elif not plausible:
        _log.warning("The model's outputs are saturated or constant. Check --pixel_scale.")
    return selected_scale


def validate_channel_order(
    imported: ImportedKerasModel, images: np.ndarray, preprocessing: Preprocessing
) -> None:
    """Raise `UserError` if the predictions are clearly more informative with reversed channels.

    The wrong order can also scatter a one-class target, so this evidence never selects an order.
    """
    scores = []
    for candidate in preprocessing, preprocessing.reverse_channels():
        probabilities = imported.predict_probabilities(images, candidate)
        # The mean of these is the mutual information between image and predicted class.
        scores.append(special.rel_entr(probabilities, probabilities.mean(axis=0)).sum(axis=1))
    gains = scores[1] - scores[0]
    # The constant excludes gains that are significant but negligible.
    if gains.mean() > max(_MIN_Z_SCORE * gains.std() / math.sqrt(len(gains)), 0.05):
        raise UserError(
            "Cannot determine whether the model takes RGB or BGR, as OpenCV reads images: its "
            "predictions are more informative with the channels reversed. Pass "
            "--channel_order=bgr or --channel_order=rgb."
        )


def _compute_statistics(
    imported: ImportedKerasModel, split: ModelSplit, pixel_scale: str, images: np.ndarray
) -> _Statistics:
    preprocessing, pixels = Preprocessing(pixel_scale), images.astype("float32")
    backbone, _ = build_backbone(imported, split, preprocessing, "backbone")
    features = backbone(pixels, training=False).numpy()
    # The head's matrix product, because its softmax hides the magnitude of the logits.
    kernel = split.head.kernel.numpy()
    kernel = kernel.reshape(-1, *kernel.shape[-2:]).sum(axis=0)
    logits = features.reshape(len(images), -1, len(kernel)).mean(axis=1) @ kernel
    has_plausible_logits = _MIN_LOGIT_DEVIATION < logits.std(axis=0).mean() < _MAX_LOGIT_DEVIATION
    ratio, error = _compare_with_batch_norm(backbone, pixels[:_BATCH_NORM_SAMPLE_SIZE])
    classes = imported.predict_logits(images, preprocessing).argmax(axis=1)
    return _Statistics(classes, has_plausible_logits and ratio < _MAX_DEVIATION_RATIO, error)


def _compare_with_batch_norm(backbone: keras.Model, pixels: np.ndarray) -> tuple[float, float]:
    """Compare the first BatchNorm's input with its moving statistics.

    Returns:
        The ratio of the standard deviations, as at least 1, and an error that includes the means.
    """
    recorded: list[tuple[keras.Layer, Any]] = []

    def record_input(layer: keras.Layer, call: Callable[..., Any], inputs: Any, **kw: Any) -> Any:
        recorded[:] = recorded or [(layer, inputs)]
        return call(inputs, **kw)

    with contextlib.ExitStack() as hooks:
        for layer in list_layers(backbone):
            if isinstance(layer, keras.layers.BatchNormalization):
                hooks.enter_context(hook_layer_call(layer, functools.partial(record_input, layer)))
        backbone(pixels, training=False)
    if not recorded:
        return 1.0, 0.0
    layer, inputs = recorded[0]
    deviation = np.sqrt(layer.moving_variance.numpy() + 1e-12)
    values = np.moveaxis(np.asarray(inputs, "float32"), layer.axis, -1).reshape(-1, len(deviation))
    log_ratio = abs(np.median(np.log((values.std(axis=0) + 1e-6) / deviation)))
    shift = np.median(abs(values.mean(axis=0) - layer.moving_mean.numpy()) / deviation)
    return math.exp(log_ratio), log_ratio + shift


def _create_ambiguity_error(scales: list[str]) -> UserError:
    return UserError(
        "Cannot determine how the model's training pixels were scaled. Pass --pixel_scale as "
        f"{' or '.join(scales)}, or as MEAN/DEVIATION."
    )
