"""Batches of resized images, and the one loop that runs a model over batches."""

import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from muda_tf.data.decoding import ImageDecodeError, read_image
from muda_tf.data.framing import Framing
from muda_tf.data.pixel_formats import convert_to_rgb
from muda_tf.data.task import are_paths
from muda_tf.errors import UserError
from muda_tf.progress import create_progress_bar

_PIXELS_PER_BATCH = 8 * 224 * 224
_MAX_BATCH_SIZE = 512
_MAX_STACKED_IMAGE_VALUES = 128 * 128 * 3
_FILES_PER_JOB = 64
_MAX_IO_THREADS = 16


def get_batch_size(framing: Framing | None) -> int:
    """Return an inference batch size whose activations stay near the CPU's cache."""
    if framing is None:
        return _MAX_BATCH_SIZE
    return min(_MAX_BATCH_SIZE, max(1, _PIXELS_PER_BATCH // framing.size**2))


def split_batches(inputs: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    return (inputs[start : start + batch_size] for start in range(0, len(inputs), batch_size))


def run_batches(function: Callable[[Any], Any], batches: Iterable[Any]) -> Any:
    """Apply `function` to one or more batches, and concatenate the arrays or dicts it returns.

    A NumPy batch of one is duplicated for the call, because on some CPUs oneDNN convolves one
    image far more slowly than two.
    """

    def run_batch(batch: Any) -> Any:
        is_singleton = isinstance(batch, np.ndarray) and len(batch) == 1
        outputs = function(np.concatenate([batch, batch]) if is_singleton else batch)
        rows = slice(1 if is_singleton else None)
        if isinstance(outputs, Mapping):
            return {name: np.asarray(values)[rows] for name, values in outputs.items()}
        return np.asarray(outputs)[rows]

    results = list(map(run_batch, batches))
    if isinstance(results[0], dict):
        return {name: np.concatenate([part[name] for part in results]) for name in results[0]}
    return np.concatenate(results)


def decode_batches[Item](
    items: Iterable[Item], read: Callable[[Item], np.ndarray], framing: Framing | None
) -> Iterator[tuple[list[Item], np.ndarray]]:
    """Yield batches of `items` in order, each with its resized pixels (none without `framing`).

    `read` returns what `decode_image` does. Threads call it a few batches ahead, because tf.data
    would cost more than decoding a small image.
    """
    thread_count, is_cancelled = os.process_cpu_count() or 1, threading.Event()
    batch_size = get_batch_size(framing) if framing else _FILES_PER_JOB

    def read_batch(batch: list[Item]) -> tuple[list[Item], np.ndarray]:
        images = map(read, itertools.takewhile(lambda _: not is_cancelled.is_set(), batch))
        if framing:
            rgb = (convert_to_rgb(pixels, framing.bit_depth) for pixels in images)
            return batch, _resize_images(rgb, framing)
        deque(images, maxlen=0)
        return batch, np.empty(0)

    with ThreadPoolExecutor(thread_count) as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(is_cancelled.set)  # Otherwise Ctrl-C waits for whole batches of photos.
        pending: deque[Future[tuple[list[Item], np.ndarray]]] = deque()
        for batch in itertools.batched(items, batch_size, strict=False):
            pending.append(pool.submit(read_batch, list(batch)))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def map_files[Result](function: Callable[[str], Result], paths: Sequence[str]) -> Iterator[Result]:
    """Yield `function(path)` in order, computed in threads, for work that waits on the disk."""

    def map_batch(batch: tuple[str, ...]) -> list[Result]:
        return list(map(function, batch))

    thread_count = min(_MAX_IO_THREADS, 2 * (os.process_cpu_count() or 1))
    batch_size = max(1, min(_FILES_PER_JOB, len(paths) // thread_count))
    batches = itertools.batched(paths, batch_size, strict=False)
    with ThreadPoolExecutor(thread_count) as pool:
        for results in pool.map(map_batch, batches, buffersize=2 * thread_count):
            yield from results


def _resize_images(images: Iterable[np.ndarray], framing: Framing) -> np.ndarray:
    def get_group_key(pixels: np.ndarray) -> object:
        """Small images of one shape are resized together, and a large one alone, to save memory."""
        return pixels.shape if pixels.size <= _MAX_STACKED_IMAGE_VALUES else object()

    groups = (np.stack(list(group)) for _, group in itertools.groupby(images, get_group_key))
    return np.concatenate([framing.resize(group) for group in groups])


def read_required_image(path: str | bytes, framing: Framing) -> np.ndarray:
    """Decode a file that has been validated, so that a failure is an error that names it."""
    try:
        return read_image(path, framing.min_decode_size, framing.bit_depth)
    except ImageDecodeError as error:
        raise UserError(f"Cannot read {os.fsdecode(path)}: {error}") from error


def iterate_resized(inputs: np.ndarray, framing: Framing) -> Iterator[np.ndarray]:
    """Yield paths or images as uint8 batches of `framing.resized_shape`."""
    if not are_paths(inputs):
        yield from map(framing.resize, split_batches(inputs, _MAX_BATCH_SIZE))
        return
    with create_progress_bar("Reading", len(inputs)) as bar:
        for _, pixels in decode_batches(inputs, lambda p: read_required_image(p, framing), framing):
            yield pixels
            bar.update(len(pixels))


def resize_all(inputs: np.ndarray, framing: Framing) -> np.ndarray:
    empty = np.empty((0, *framing.resized_shape), np.uint8)
    return np.concatenate([empty, *iterate_resized(inputs, framing)])


def iterate_model_inputs(inputs: np.ndarray, framing: Framing | None) -> Iterator[np.ndarray]:
    """Yield float32 batches, from paths, resized images or (no `framing`) vectors."""
    if framing and are_paths(inputs):
        batches = iterate_resized(inputs, framing)
    else:
        batches = split_batches(inputs, get_batch_size(framing))
    return (np.asarray(framing.crop(batch) if framing else batch, np.float32) for batch in batches)
