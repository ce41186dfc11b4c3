"""Selecting a config for a user's own images."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from muda_tf.config.architecture_selection import (
    THUMBNAIL_FRAMING,
    get_or_compute,
    should_use_backbone,
)
from muda_tf.config.augmentation_selection import select_small_image_settings
from muda_tf.config.gin_adapter import get_binding_name
from muda_tf.data.decoding import ImageDecodeError, read_image_size
from muda_tf.data.framing import MAX_SMALL_IMAGE_SIZE
from muda_tf.data.index import DatasetIndex
from muda_tf.data.loader import ImageLoader
from muda_tf.data.sampling import sample_indices, sample_per_class
from muda_tf.data.splitting import build_task
from muda_tf.data.task import LabelledDomain
from muda_tf.errors import UserError

_log = logging.getLogger(__name__)

# The same on every machine, so that results and updates do not depend on having a GPU.
_BACKBONE = "hf://facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
_MERGED_SHARE = 0.18
_SIZE_SAMPLE_COUNT, _APPEARANCE_SAMPLE_COUNT = 32, 1000
_SMALL_NETWORK_SETTINGS = "compact_network.", "restyle.", "warp.", "shift.", "Recipe.augment"
_BACKBONE_SETTINGS = "BACKBONE", "TEACHER", "frozen_network."


@dataclasses.dataclass(frozen=True)
class ConfigSelection:
    """A config, and the settings that fit it to the data."""

    config: str
    values: dict[str, Any]


def select_config(
    index: DatasetIndex, loader: ImageLoader, bindings: Sequence[str] = ()
) -> ConfigSelection:
    """Select frozen backbones, unless the images are small and a small network does better.

    Raises:
        UserError: If no image of a domain can be read.
    """
    domains = {"source": index.source.inputs, "target": index.target}
    side = min(_measure_median_side(paths, name) for name, paths in domains.items() if len(paths))
    names = [get_binding_name(binding) for binding in bindings]
    frozen = select_photo_config(len(index.class_names), bindings)
    if side > MAX_SMALL_IMAGE_SIZE or not len(index.source.inputs):
        return _log_selection(
            frozen, "They are photos" if len(index.source.inputs) else "There is no source"
        )
    frozen.values["Recipe.blurred"] = True
    if any(name.startswith(_BACKBONE_SETTINGS) for name in names):
        return _log_selection(frozen, "They are small, but your settings name a backbone")
    loader.validate(index.paths, THUMBNAIL_FRAMING.min_decode_size)
    task = build_task(index, loader.pixel_hashes, loader.errors, seed=0, drop_source_overlap=False)
    source = index.source.select(np.isin(index.source.inputs, list(loader.errors), invert=True))
    hashes = [
        [loader.pixel_hashes[path] for path in paths] for paths in (source.inputs, task.target)
    ]
    try:
        if not any(name.startswith(_SMALL_NETWORK_SETTINGS) for name in names) and get_or_compute(
            ["backbone", _BACKBONE, _MERGED_SHARE, hashes[0], source.labels.tolist(), side],
            lambda: should_use_backbone(source, loader, side, _BACKBONE, _MERGED_SHARE),
        ):
            return _log_selection(frozen, "They are small, but a pretrained backbone suits them")
    except UserError as error:
        _log.warning("Only a small network was tried. %s", error)
    values = get_or_compute(
        ["small", hashes, source.labels.tolist()],
        lambda: _select_small_settings(source, task.target, loader, side),
    )
    colours, size = (
        "colour" if values["compact_network.channels"] == 3 else "grey",
        values["compact_network.size"],
    )
    _log.info(
        "They are small, so a small network trains from scratch on %d x %d %s.", size, size, colours
    )
    return ConfigSelection("base/adapt_small", values)


def select_photo_config(num_classes: int, bindings: Sequence[str] = ()) -> ConfigSelection:
    """Return the config of heads on a frozen backbone, with steps in proportion to the classes."""
    methods = [
        b.rpartition("@")[2].strip() for b in bindings if get_binding_name(b) == "Recipe.method"
    ]
    values: dict[str, Any] = {"BACKBONE": _BACKBONE, "frozen_network.merged_share": _MERGED_SHARE}
    if methods and methods[-1] != "MUDA":  # The other methods' losses are written for one head.
        steps = max(300, 8 * num_classes)
        values |= {"PRETRAIN_STEPS": steps, "STEPS": 2 * steps, "Recipe.calibrate": True}
        return ConfigSelection("base/frozen_plus", values)
    values |= {"PRETRAIN_STEPS": max(100, 8 * num_classes), "STEPS": max(300, 16 * num_classes)}
    return ConfigSelection("base/adapt_photos", values)


def _log_selection(selection: ConfigSelection, reason: str) -> ConfigSelection:
    _log.info("%s, so small heads adapt on a frozen backbone.", reason)
    return selection


def _select_small_settings(
    source: LabelledDomain, target: np.ndarray, loader: ImageLoader, side: int
) -> dict[str, Any]:
    sample = source.select(sample_per_class(source.labels, _APPEARANCE_SAMPLE_COUNT))
    source_images, target_images = (
        loader.load(paths, THUMBNAIL_FRAMING)
        for paths in (sample.inputs, target[sample_indices(len(target), _APPEARANCE_SAMPLE_COUNT)])
    )
    count = max(len(source.inputs), len(target))
    return select_small_image_settings(source_images, sample.labels, target_images, side, count)


def _measure_median_side(paths: np.ndarray, domain_name: str) -> int:
    """From the headers of a sample of readable images."""

    def iterate_sides() -> Iterator[float]:
        candidates = sample_indices(len(paths), 20 * _SIZE_SAMPLE_COUNT)
        for index in np.random.default_rng(0).permutation(candidates):
            with contextlib.suppress(ImageDecodeError):
                yield float(np.sqrt(np.prod(read_image_size(paths[index]))))

    sides = list(itertools.islice(iterate_sides(), _SIZE_SAMPLE_COUNT))
    if not sides:
        raise UserError(f"No image in the {domain_name} can be read, beginning with {paths[0]}.")
    return int(np.median(sides))
