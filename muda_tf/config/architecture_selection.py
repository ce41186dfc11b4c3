"""Selection between a small network and a pretrained backbone, by source accuracy."""

import hashlib
import json
import logging
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from muda_tf.backbones.encoder import Encoder
from muda_tf.data.framing import Framing
from muda_tf.data.loader import ImageLoader
from muda_tf.data.sampling import sample_per_class
from muda_tf.data.task import LabelledDomain
from muda_tf.estimators.feature_alignment import FeatureAligner
from muda_tf.estimators.linear_probe import LinearProbe
from muda_tf.methods import SourceOnly
from muda_tf.networks import build_compact_network, build_frozen_network
from muda_tf.optimizers import FusedAdam
from muda_tf.storage.cache import Cache
from muda_tf.training.recipe import use_seed_and_precision

_log = logging.getLogger(__name__)

THUMBNAIL_FRAMING = Framing(32)
# Increment this when a cached selection would change.
_CACHE_VERSION = 2
_SMALL_NETWORK_SAMPLE_SIZE, _BACKBONE_SAMPLE_SIZE, _STEP_COUNT = 3000, 240, 300
# Below the first image size the backbone is never used. Below the second, it is evaluated only if
# the small network's accuracy is insufficient.
_MIN_BACKBONE_IMAGE_SIZE, _LOW_RESOLUTION_SIZE, _SUFFICIENT_ACCURACY = 24, 48, 0.9
# Pretrained features transfer better, so the backbone is selected within this accuracy margin.
_BACKBONE_MARGIN = 0.02
# On detailed images the margin covers sampling error, as only the backbone has a label-free check.
_SIGNIFICANT_DEVIATIONS = 2
# Relative to chance accuracy. Below this, neither network has learnt the task.
_MIN_ACCURACY_RATIO = 1.3


def get_or_compute(inputs: list[Any], compute: Callable[[], Any]) -> Any:
    """Return `compute()`, cached under `inputs`. Both `inputs` and the result are JSON values."""
    cache = Cache("choices")
    key = hashlib.sha256(json.dumps([_CACHE_VERSION, inputs]).encode()).digest()
    if not (entries := cache.find([key])):
        cache.store(entries := {key: json.dumps(compute()).encode()})
    return json.loads(entries[key])


def should_use_backbone(
    source: LabelledDomain, loader: ImageLoader, image_size: int, backbone: str, merged_share: float
) -> bool:
    """Return whether the backbone is as accurate as a small network on held-out source images."""
    class_count = int(source.labels.max()) + 1
    class_names = list(map(str, range(class_count)))
    sample = sample_per_class(source.labels, max(_BACKBONE_SAMPLE_SIZE, 3 * class_count))
    held_out = np.concatenate(
        [sample[source.labels[sample] == c][1::3] for c in range(class_count)]
    )
    if image_size < _MIN_BACKBONE_IMAGE_SIZE or not len(held_out):
        return False
    test = source.select(held_out)
    train = source.select(
        np.setdiff1d(sample_per_class(source.labels, _SMALL_NETWORK_SAMPLE_SIZE), held_out)
    )
    small_accuracy = _score_small_network(train, test, loader, class_names)
    if image_size < _LOW_RESOLUTION_SIZE and small_accuracy >= _SUFFICIENT_ACCURACY:
        return False
    network = build_frozen_network(class_names, backbone, ensemble=True, merged_share=merged_share)
    assert network.encoder and network.framing
    encoder = Encoder(network.encoder, network.framing)
    backbone_accuracy = _score_linear_probe(
        source.select(np.setdiff1d(sample, held_out)), test, loader, encoder
    )
    message = "On %d held-out source images, a small network gets %.0f%% and the backbone %.0f%%."
    _log.info(message, len(held_out), 100 * small_accuracy, 100 * backbone_accuracy)
    margin = _BACKBONE_MARGIN
    if image_size >= _LOW_RESOLUTION_SIZE:
        variance = sum(p * (1 - p) for p in (small_accuracy, backbone_accuracy)) / len(held_out)
        margin = max(margin, _SIGNIFICANT_DEVIATIONS * variance**0.5)
    is_above_chance = backbone_accuracy > _MIN_ACCURACY_RATIO / class_count
    return bool(is_above_chance and backbone_accuracy >= small_accuracy - margin)


def _score_small_network(
    train: LabelledDomain, test: LabelledDomain, loader: ImageLoader, class_names: list[str]
) -> float:
    pixels, test_inputs = (
        loader.load(part.inputs, THUMBNAIL_FRAMING).astype(np.float32) for part in (train, test)
    )
    with use_seed_and_precision(0, "float32"):
        network = build_compact_network(class_names, width=16)
        method = SourceOnly(network.feature_extractor, network.classifier)
        rate = keras.optimizers.schedules.CosineDecay(4e-3, _STEP_COUNT)
        method.compile(FusedAdam(rate), FusedAdam(rate))
        method.pretrain((pixels, train.labels), 64, steps_per_epoch=_STEP_COUNT, verbose=0)
    return float(np.mean(np.argmax(method(test_inputs), axis=1) == test.labels))


def _score_linear_probe(
    train: LabelledDomain, test: LabelledDomain, loader: ImageLoader, encoder: Encoder
) -> float:
    features, test_inputs = (
        loader.load(part.inputs, encoder.framing, encoder) for part in (train, test)
    )
    source = LabelledDomain(features, train.labels)
    standardize = FeatureAligner().fit(source, test_inputs, LinearProbe()).transform_source
    logits = (
        LinearProbe()
        .fit(source.map_inputs(standardize), int(train.labels.max()) + 1)
        .predict_logits(standardize(test_inputs))
    )
    return float(np.mean(logits.argmax(axis=1) == test.labels))
