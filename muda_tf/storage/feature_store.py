"""Per-image arrays in memory-mapped temporary files, which the operating system can page out."""

import tempfile
import weakref
from collections.abc import Callable

import numpy as np

_CHUNK_SIZE = 2048


class FeatureStore:
    """An append-only table of rows of one shape and dtype.

    Rows are written with ordinary file writes, so a full disk raises OSError and not SIGBUS.
    """

    def __init__(self, row_shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> None:
        self._row_shape, self._dtype, self._row_count = row_shape, np.dtype(dtype), 0
        self._file = tempfile.TemporaryFile(prefix="muda-features-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, rows: np.ndarray) -> range:
        """Write `rows` at the end of the table, and return their indices."""
        self._file.write(np.ascontiguousarray(rows, self._dtype).tobytes())
        self._row_count += len(rows)
        return range(self._row_count - len(rows), self._row_count)

    def map_rows(self) -> np.ndarray:
        """Return a read-only view of the rows written so far. It outlives the store."""
        shape = self._row_count, *self._row_shape
        if not self._row_count:
            return np.empty(shape, self._dtype)
        self._file.flush()
        return np.asarray(np.memmap(self._file, self._dtype, "r", shape=shape))


def transform_rows(function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Return `function(rows)`, computed in chunks, and memory-mapped if there are several."""
    first_chunk = function(rows[:_CHUNK_SIZE])
    if len(rows) <= _CHUNK_SIZE:
        return first_chunk
    store = FeatureStore(first_chunk.shape[1:], first_chunk.dtype)
    store.append(first_chunk)
    for start in range(_CHUNK_SIZE, len(rows), _CHUNK_SIZE):
        store.append(function(rows[start : start + _CHUNK_SIZE]))
    return store.map_rows()
