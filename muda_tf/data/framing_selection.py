"""Fit a network's `Framing` to a user's images."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import numpy as np

from muda_tf.data.decoding import ImageDecodeError, decode_image, read_header
from muda_tf.data.framing import Framing
from muda_tf.data.index import DatasetIndex
from muda_tf.data.loader import ImageLoader
from muda_tf.data.pixel_formats import estimate_bit_depth
from muda_tf.data.sampling import sample_indices

_log = logging.getLogger(__name__)

_SAMPLE_SIZE = 200
# A factor of 16 in brightness indicates another sensor, and not a darker scene.
_MIN_SENSOR_BIT_DIFFERENCE = 4
# See benchmarks/aspect_ratio.py.
_MAX_STRETCH = 2


def select_framing(
    framing: Framing, index: DatasetIndex, loader: ImageLoader | None, has_backbone: bool
) -> Framing:
    """Return `framing` with the data set's bit depth and, for a backbone, a stretch limit.

    Args:
        framing: The network's own.
        index: The images.
        loader: It receives the source's bit depth if that comes from another sensor than the
            target's. Without one, such a data set is scaled image by image.
        has_backbone: Whether the images go to a frozen, general-purpose backbone.
    """
    source, target = (
        estimate_bit_depth(_decode_sample(p)) for p in (index.source.inputs, index.target)
    )
    bit_depth = max(filter(None, [source, target]), default=None)
    if source and target and abs(source - target) >= _MIN_SENSOR_BIT_DIFFERENCE:
        bit_depth = target if loader else None
        if loader:
            loader.bit_depths.update(dict.fromkeys(index.source.inputs, source))
            _log.info("The source's 16-bit images have %d significant bits.", source)
    if bit_depth:
        _log.info("Reading 16-bit images with bit_depth=%d.", bit_depth)
    max_stretch = _MAX_STRETCH if has_backbone else framing.max_stretch
    return dataclasses.replace(framing, bit_depth=bit_depth, max_stretch=max_stretch)


def _decode_sample(paths: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the 16-bit images among a sample of `paths`."""
    for path in paths[sample_indices(len(paths), _SAMPLE_SIZE)]:
        with contextlib.suppress(ImageDecodeError):
            if read_header(path).is_16_bit:
                yield decode_image(path)
