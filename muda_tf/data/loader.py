"""Loads one job's images, hashing and decoding each at most once."""

import contextlib
import functools
import hashlib
import io
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from muda_tf.data.batches import decode_batches, map_files
from muda_tf.data.decoding import ImageDecodeError, ImageFile, decode_image, find_header
from muda_tf.data.framing import Framing
from muda_tf.data.pixel_formats import convert_to_rgb
from muda_tf.errors import UserError
from muda_tf.progress import create_progress_bar
from muda_tf.storage.cache import Cache
from muda_tf.storage.feature_store import FeatureStore, transform_rows

# Images this small stay in memory, because a config is selected from them before they are resized.
_MAX_RETAINED_IMAGE_VALUES = 96 * 96 * 3
_CACHE_LOOKUP_SIZE = 2048

# A path, the content of an image file, or pixels as `decode_image` returns them.
type ImageInput = str | bytes | np.ndarray


def decode_input(image: ImageInput, framing: Framing) -> np.ndarray:
    """Return one input as uint8 RGB, before resizing, or raise `ImageDecodeError`."""
    if not isinstance(image, np.ndarray):
        file = io.BytesIO(image) if isinstance(image, bytes) else image
        image = decode_image(file, framing.min_decode_size)
    return convert_to_rgb(image, framing.bit_depth)


class ImageEncoder(Protocol):
    """A frozen function from resized uint8 images to float32 vectors."""

    @property
    def feature_dimension(self) -> int: ...

    @property
    def cache_name(self) -> str:
        """A name that covers everything that determines an image's vector."""

    def encode(self, resized: np.ndarray) -> np.ndarray: ...


class _InputTable:
    """The model inputs of one framing or encoder, by path."""

    def __init__(self, framing: Framing, encoder: ImageEncoder | None) -> None:
        shape = (encoder.feature_dimension,) if encoder else framing.resized_shape
        self._store = FeatureStore(shape, np.float32 if encoder else np.uint8)
        self.indices: dict[str, int] = {}

    def add(self, paths: Sequence[str], rows: np.ndarray) -> None:
        self.indices.update(zip(paths, self._store.append(rows), strict=True))

    def select(self, paths: Iterable[str]) -> np.ndarray:
        indices = np.array([self.indices[path] for path in paths], np.int64)
        return transform_rows(self._store.map_rows().__getitem__, indices)


class ImageLoader:
    """Validates files and converts them to model inputs, with both results cached on disk.

    Args:
        write_cache: Whether to add results to the cache and show progress, as a training job does.

    Attributes:
        pixel_hashes: For each readable file, a hash of its pixels, which its duplicates share.
        file_hashes: For each readable file, a hash of its bytes.
        errors: For each unreadable file, the cause.
        bit_depths: By path, a bit depth that overrides `Framing.bit_depth` where that is set.
    """

    def __init__(self, write_cache: bool = True) -> None:
        self.pixel_hashes: dict[str, str] = {}
        self.file_hashes: dict[str, bytes] = {}
        self.errors: dict[str, str] = {}
        self.bit_depths: dict[str, int] = {}
        self._write_cache = write_cache
        self._in_memory: dict[str, bytes | np.ndarray] = {}
        self._cache_key_suffixes: dict[Framing, dict[str, bytes]] = {}
        self._small_images: dict[str, np.ndarray] = {}
        self._tables: dict[tuple[Framing, str | None], _InputTable] = {}

    def register_image(self, image: ImageInput) -> str:
        """Return a path unchanged, or else a key that the other methods accept as a path."""
        if isinstance(image, str):
            return image
        key = f"<image {len(self._in_memory)}>"
        self._in_memory[key] = image
        return key

    def validate(
        self,
        paths: Iterable[str],
        min_decode_size: int | None,
        framing: Framing | None = None,
        encoder: ImageEncoder | None = None,
    ) -> None:
        """Record each file's pixel hash or error, decoding only the files that are not cached.

        With `framing`, the decoded images are also kept for `load`.
        """
        uncached = self._read_cached_hashes(self._hash_files(paths), min_decode_size)
        for path in uncached:
            self.pixel_hashes.pop(path, None)  # It may be of pixels decoded at another size.
        retained = []
        if framing and framing.min_decode_size == min_decode_size:
            retained = self._read_cached_inputs(uncached, framing, encoder)
            self._decode(retained, min_decode_size, framing, encoder)
        self._decode(sorted(set(uncached) - set(retained)), min_decode_size, None, None)
        if self._write_cache:
            readable = self.filter_readable(uncached)
            entries = {self.file_hashes[p]: self.pixel_hashes[p].encode() for p in readable}
            _open_pixel_hash_cache(min_decode_size).store(entries)

    def prefetch(
        self, paths: Iterable[str], framing: Framing, encoder: ImageEncoder | None = None
    ) -> None:
        """Compute each file's model input, or else record its error."""
        paths = list(dict.fromkeys(paths))
        missing = self._read_cached_inputs(paths, framing, encoder)
        if encoder:
            unhashed = [path for path in self._hash_files(paths) if path not in self.pixel_hashes]
            self._read_cached_hashes(unhashed, framing.min_decode_size)
        self._decode(missing, framing.min_decode_size, framing, encoder)

    def load(
        self,
        paths: Sequence[str] | np.ndarray,
        framing: Framing,
        encoder: ImageEncoder | None = None,
    ) -> np.ndarray:
        """Return the encoder's vectors, or else the resized pixels, memory-mapped if numerous.

        Raises:
            UserError: If a file is unreadable.
        """
        self.prefetch(paths, framing, encoder)
        for path in filter(self.errors.get, paths):
            raise UserError(f"Cannot read {path}: {self.errors[path]}")
        return self._get_table(framing, encoder).select(paths)

    def get_content_ids(self, path: str) -> tuple[str, ...]:
        """Return short hashes of a file's pixels and bytes, one of which any duplicate shares."""
        ids = self.pixel_hashes.get(path, "")[-16:], self.file_hashes.get(path, b"").hex()[:16]
        return tuple(filter(None, ids))

    def filter_readable(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if path not in self.errors]

    def _get_table(self, framing: Framing, encoder: ImageEncoder | None) -> _InputTable:
        key = framing, encoder.cache_name if encoder else None
        if key not in self._tables:
            self._tables[key] = _InputTable(framing, encoder)
        return self._tables[key]

    def _hash_files(self, paths: Iterable[str]) -> list[str]:
        """Fill `file_hashes`, and return the distinct paths that are not known to be unreadable."""
        paths = self.filter_readable(dict.fromkeys(paths))
        unhashed = [path for path in paths if path not in self.file_hashes]
        hashes = map_files(lambda path: _hash_content(self._in_memory.get(path, path)), unhashed)
        self.file_hashes.update(zip(unhashed, hashes, strict=True))
        return paths

    def _get_cache_keys(self, paths: list[str], framing: Framing) -> dict[str, bytes]:
        """Return each readable file's key in the feature cache."""
        paths = self._hash_files(paths)
        suffixes = self._cache_key_suffixes.setdefault(framing, {})
        missing = [path for path in paths if path not in suffixes]
        compute_suffix = functools.partial(self._compute_cache_key_suffix, framing=framing)
        suffixes.update(zip(missing, map_files(compute_suffix, missing), strict=True))
        return {path: self.file_hashes[path] + suffixes[path] for path in paths}

    def _compute_cache_key_suffix(self, path: str, framing: Framing) -> bytes:
        """Name each setting that affects this image, and that `cache_name` does not cover."""
        image = self._open_input(path)
        if isinstance(image, np.ndarray):
            shape, is_16_bit, has_alpha = image.shape[:2], image.dtype == np.uint16, False
        elif header := find_header(image):
            shape, is_16_bit, has_alpha = header.size[::-1], header.is_16_bit, header.has_alpha
        else:
            return b""
        suffix = f" bit_depth={self._get_bit_depth(path, framing)}" if is_16_bit else ""
        if framing.compute_content_shape(*shape) != framing.resized_shape[:2]:
            suffix += f" max_stretch={framing.max_stretch}"
        # Entries without this suffix are of images that were always composited over white.
        return (suffix + " alpha" * has_alpha).encode()

    def _get_bit_depth(self, path: str, framing: Framing | None) -> int | None:
        default = framing.bit_depth if framing else None
        return self.bit_depths.get(path, default) if default else None

    def _open_input(self, path: str) -> ImageFile | np.ndarray:
        image = self._in_memory.get(path, path)
        return io.BytesIO(image) if isinstance(image, bytes) else image

    def _read_cached_hashes(self, paths: list[str], min_decode_size: int | None) -> list[str]:
        """Fill `pixel_hashes` from the cache, and return the paths that it lacks."""
        keys = {path: self.file_hashes[path] for path in paths}
        cached = _open_pixel_hash_cache(min_decode_size).find(keys.values())
        self.pixel_hashes |= {p: cached[key].decode() for p, key in keys.items() if key in cached}
        return [path for path, key in keys.items() if key not in cached]

    def _read_cached_inputs(
        self, paths: list[str], framing: Framing, encoder: ImageEncoder | None
    ) -> list[str]:
        """Fill the table from the cache, and return the paths that it still lacks."""
        table = self._get_table(framing, encoder)
        missing = [path for path in self.filter_readable(paths) if path not in table.indices]
        for start in range(0, len(missing), _CACHE_LOOKUP_SIZE) if encoder else ():
            assert encoder
            keys = self._get_cache_keys(missing[start : start + _CACHE_LOOKUP_SIZE], framing)
            cached = _open_feature_cache(encoder).find(keys.values())
            hits = [path for path, key in keys.items() if key in cached]
            values = np.frombuffer(b"".join(cached[keys[path]] for path in hits), np.float32)
            table.add(hits, values.reshape(-1, encoder.feature_dimension))
        return [path for path in missing if path not in table.indices]

    def _decode(
        self,
        paths: list[str],
        min_decode_size: int | None,
        framing: Framing | None,
        encoder: ImageEncoder | None,
    ) -> None:
        read = functools.partial(
            self._read_pixels, min_decode_size=min_decode_size, framing=framing
        )
        title = "Encoding" if encoder else "Reading" if framing else "Checking"
        with create_progress_bar(title, len(paths), shown=self._write_cache) as bar:
            for batch, pixels in decode_batches(paths, read, framing):
                if framing:
                    self._store_inputs(batch, pixels, framing, encoder)
                bar.update(len(batch))

    def _store_inputs(
        self, paths: list[str], pixels: np.ndarray, framing: Framing, encoder: ImageEncoder | None
    ) -> None:
        pixels = pixels[[path not in self.errors for path in paths]]
        paths, rows = self.filter_readable(paths), encoder.encode(pixels) if encoder else pixels
        self._get_table(framing, encoder).add(paths, rows)
        if encoder and self._write_cache:
            keys = self._get_cache_keys(paths, framing).values()
            _open_feature_cache(encoder).store(
                dict(zip(keys, map(np.ndarray.tobytes, rows), strict=True))
            )

    def _read_pixels(
        self, path: str, min_decode_size: int | None, framing: Framing | None
    ) -> np.ndarray:
        """Runs in several threads. An unreadable file gives one pixel, as a placeholder."""
        image = self._small_images[path] if path in self._small_images else self._open_input(path)
        try:
            pixels = (
                image if isinstance(image, np.ndarray) else decode_image(image, min_decode_size)
            )
        except ImageDecodeError as error:
            self.errors[path] = str(error)
            return np.zeros((1, 1, 3), np.uint8)
        is_full_size = not min_decode_size or min(pixels.shape[:2]) < min_decode_size
        if pixels.size <= _MAX_RETAINED_IMAGE_VALUES and is_full_size:
            self._small_images[path] = pixels
        if path not in self.pixel_hashes:  # It does not depend on the data set's bit depth.
            content = hashlib.sha256(np.ascontiguousarray(convert_to_rgb(pixels)).data).hexdigest()
            self.pixel_hashes[path] = f"{pixels.shape[1]}-{content[:32]}"
        return convert_to_rgb(pixels, self._get_bit_depth(path, framing))


def _open_feature_cache(encoder: ImageEncoder) -> Cache:
    """A GPU's features differ from a CPU's, most of all in TF32, so each has its own cache."""
    if "tensorflow" in sys.modules:  # Only TensorFlow runs an encoder on a GPU.
        from muda_tf.devices import get_gpu_arithmetic

        if arithmetic := get_gpu_arithmetic():
            return Cache(f"{encoder.cache_name}-gpu-{arithmetic}")
    return Cache(encoder.cache_name)


def _open_pixel_hash_cache(min_decode_size: int | None) -> Cache:
    return Cache(f"pixel-hashes-{min_decode_size}")


def _hash_content(image: ImageInput) -> bytes:
    """Return no bytes for a file that cannot be read. Decoding it reports the cause."""
    if isinstance(image, np.ndarray):
        image = f"{image.dtype}{image.shape}".encode() + image.tobytes()
    if isinstance(image, bytes):
        return hashlib.sha256(image).digest()
    if os.path.isfile(image):
        with contextlib.suppress(OSError), open(image, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    return b""
