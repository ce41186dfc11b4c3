"""ONNX Runtime sessions on the CPU, and the cache of converted encoders."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
import onnxruntime

from muda_tf.data.batches import get_batch_size, split_batches
from muda_tf.data.framing import Framing
from muda_tf.storage.cache import Cache

# Change this key when a change to the converter should replace the cached encoders.
_CACHE_KEY = b"encoder-1"
_CALLS_PER_BATCH = 8
_FATAL_SEVERITY = 4


def create_session(content: bytes, thread_count: int = 1) -> onnxruntime.InferenceSession:
    """Return a session that raises its errors without logging them, and does not busy-wait."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, _FATAL_SEVERITY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class ConcurrentSession:
    """Runs an ONNX model with one float32 input and one output, `call_size` rows in each call.

    A batch is split into concurrent calls, whose activations fit in one core's cache and which
    need no synchronisation between layers. Any remaining cores work within those calls.
    """

    def __init__(self, content: bytes, call_size: int) -> None:
        core_count = os.process_cpu_count() or 1
        self._call_size, self._call_count = call_size, math.gcd(core_count, _CALLS_PER_BATCH)
        self._session = create_session(content, core_count - self._call_count + 1)
        self._input_name = self._session.get_inputs()[0].name

    def run(self, inputs: np.ndarray) -> np.ndarray:
        """Return the outputs for one or more rows."""
        calls = split_batches(inputs, self._call_size)
        with ThreadPoolExecutor(self._call_count) as pool:
            return np.concatenate(list(pool.map(self._run_call, calls)))

    def _run_call(self, inputs: np.ndarray) -> np.ndarray:
        feed = {self._input_name: np.ascontiguousarray(inputs, np.float32)}
        return self._session.run(None, feed)[0]


class EncoderSession(ConcurrentSession):
    """Runs an ONNX model from cropped pixels to features."""

    def __init__(self, content: bytes, framing: Framing) -> None:
        super().__init__(content, get_call_size(framing))
        self._framing = framing

    @classmethod
    def load(cls, cache_name: str, framing: Framing) -> Self | None:
        """Return the session of the encoder with this `cache_name`, if it is cached intact."""
        content = _open_cache(cache_name).find([_CACHE_KEY]).get(_CACHE_KEY)
        return cls(content, framing) if content else None

    def encode(self, resized: np.ndarray) -> np.ndarray:
        """Return float32 vectors for one or more resized images."""
        return self.run(self._framing.crop(resized))


def get_call_size(framing: Framing) -> int:
    """Return the number of images in one call of a `ConcurrentSession`."""
    return max(1, get_batch_size(framing) // _CALLS_PER_BATCH)


def store_encoder(cache_name: str, content: bytes) -> None:
    """Cache a converted encoder for `EncoderSession.load`."""
    _open_cache(cache_name).store({_CACHE_KEY: content})


def _open_cache(cache_name: str) -> Cache:
    return Cache(f"onnx-{cache_name}")
