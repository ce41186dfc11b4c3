"""Sharpness and contrast, to which a backbone's embeddings are largely invariant."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from muda_tf.data.decoding import ImageDecodeError
from muda_tf.data.framing import Framing
from muda_tf.data.loader import ImageInput, decode_input
from muda_tf.data.sampling import sample_indices

STATISTIC_NAMES = "sharpness", "contrast"
# Cached features need no decoding, so only this many files of a set are decoded for statistics.
_MAX_IMAGE_COUNT = 200


def compute_image_statistics(resized: np.ndarray) -> np.ndarray:
    """Return the `STATISTIC_NAMES` of one H x W x C image, as the model receives it.

    Contrast is the range from the 1st to the 99th percentile of intensity. Sharpness is the RMS of
    the Laplacian over that of the gradient, which depends little on contrast or on content.
    """
    grey = resized.mean(axis=-1, dtype=np.float32)
    first, second = (
        sum(np.sum(np.diff(grey, order, axis) ** 2) for axis in (0, 1)) for order in (1, 2)
    )
    low, high = np.percentile(grey, [1, 99])
    return np.array([np.sqrt(second / max(first, 1e-6)), high - low], np.float32)


def measure_images(images: Sequence[ImageInput] | np.ndarray, framing: Framing) -> np.ndarray:
    """Return a row of statistics for each path or image. Outside a random sample, they are NaN."""
    statistics = np.full((len(images), len(STATISTIC_NAMES)), np.nan, np.float32)
    for index in sample_indices(len(images), _MAX_IMAGE_COUNT):
        with contextlib.suppress(ImageDecodeError):
            pixels = decode_input(images[index], framing)
            statistics[index] = compute_image_statistics(framing.resize(pixels))
    return statistics


class StreamSampler:
    """Keeps a uniform sample of a stream of paths and images, which may be readable only once."""

    def __init__(self, framing: Framing) -> None:
        self._framing, self._count = framing, 0
        self._reservoir: list[tuple[int, ImageInput]] = []

    def observe(self, images: Iterable[ImageInput]) -> Iterator[ImageInput]:
        """Yield `images` unchanged."""
        rng = np.random.default_rng(0)
        for image in images:
            slot = self._count if self._count < _MAX_IMAGE_COUNT else rng.integers(self._count + 1)
            if slot < _MAX_IMAGE_COUNT:
                kept = image
                if isinstance(image, np.ndarray):
                    kept = self._framing.resize(decode_input(image, self._framing))
                self._reservoir[slot : slot + 1] = [(self._count, kept)]
            self._count += 1
            yield image

    def measure(self) -> np.ndarray:
        """Return what `measure_images` would for the observed stream."""
        statistics = np.full((self._count, len(STATISTIC_NAMES)), np.nan, np.float32)
        indices = [index for index, _ in self._reservoir]
        statistics[indices] = measure_images([image for _, image in self._reservoir], self._framing)
        return statistics
