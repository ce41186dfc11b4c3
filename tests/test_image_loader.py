"""Tests of data/batches.py, data/loader.py and storage/feature_store.py."""

import gc
import hashlib
import os
import threading

import numpy as np
import pytest
from PIL import Image

from muda_tf.data import batches
from muda_tf.data.framing import Framing
from muda_tf.data.loader import ImageLoader
from muda_tf.data.task import to_path_array
from muda_tf.errors import UserError
from muda_tf.storage.cache import Cache
from muda_tf.storage.feature_store import FeatureStore, transform_rows

FRAMING = Framing(4)


class MeanEncoder:
    feature_dimension, cache_name = 3, "features-mean"

    def __init__(self):
        self.image_count = 0

    def encode(self, resized):
        self.image_count += len(resized)
        return resized.mean(axis=(1, 2), dtype=np.float32)


@pytest.fixture
def write_image(tmp_path):
    def write(name, value, shape=(6, 6), dtype=np.uint8):
        Image.fromarray(np.full(shape, value, dtype)).save(tmp_path / name)
        return str(tmp_path / name)

    return write


def test_load_returns_rows_in_request_order(write_image):
    paths = [write_image(f"{value}.png", value) for value in (10, 20, 30)]
    pixels = ImageLoader().load([paths[2], paths[0], paths[2]], FRAMING)
    assert pixels.shape == (3, 4, 4, 3) and pixels[:, 0, 0, 0].tolist() == [30, 10, 30]


def test_load_caches_features_by_file_content(write_image, tmp_path):
    path, encoder = write_image("a.png", 10), MeanEncoder()
    ImageLoader().load([path], FRAMING, encoder)
    key = hashlib.sha256((tmp_path / "a.png").read_bytes()).digest()
    assert Cache(encoder.cache_name).find([key])
    framing = Framing(4, bit_depth=12, max_stretch=2)
    assert ImageLoader().load([write_image("b.png", 10)], framing, encoder)[0, 0] == 10
    assert encoder.image_count == 1
    assert ImageLoader().load([write_image("a.png", 20)], FRAMING, encoder)[0, 0] == 20


def test_load_does_not_share_cache_entries_between_framings(write_image):
    paths = [write_image("deep.png", 800, dtype=np.uint16), write_image("wide.png", 0, (6, 24))]
    for framing, expected in [(FRAMING, [50, 0]), (Framing(4, 3, 0, 10, 2), [200, 64])] * 2:
        assert ImageLoader().load(paths, framing, MeanEncoder())[:, 0].tolist() == expected


def test_load_applies_bit_depth_override(write_image):
    paths, loader = [write_image(f"{n}.png", 800, dtype=np.uint16) for n in "ab"], ImageLoader()
    loader.bit_depths[paths[0]] = 12
    assert loader.load(paths, Framing(4, bit_depth=10), MeanEncoder())[:, 0].tolist() == [50, 200]


def test_load_leaves_cache_empty_without_write_cache(write_image, tmp_path):
    ImageLoader(write_cache=False).load([write_image("a.png", 1)], FRAMING, MeanEncoder())
    assert not (tmp_path / "cache").exists()


def test_validate_records_errors_and_duplicates(write_image, tmp_path):
    os.mkfifo(pipe := str(tmp_path / "pipe.png"))
    paths = [write_image("a.png", 1), write_image("a.bmp", 1), write_image("b.png", 2)]
    for loader in (ImageLoader(), ImageLoader()):  # The second reads the cache.
        loader.validate([*paths, pipe, str(tmp_path / "missing.png")], 8)
        first, duplicate, other = map(loader.pixel_hashes.get, paths)
        assert first == duplicate != other and len(loader.errors) == 2
    with pytest.raises(UserError, match="pipe.png: not a regular file"):
        loader.load([pipe], FRAMING)


def test_register_image_gives_memory_inputs_the_pixel_hash_of_the_file(write_image, tmp_path):
    path, loader = write_image("a.png", 7), ImageLoader()
    images = path, (tmp_path / "a.png").read_bytes(), np.full((6, 6, 3), 7, np.uint8), b"text"
    *keys, invalid_key = map(loader.register_image, images)
    loader.prefetch([*keys, invalid_key], FRAMING, encoder := MeanEncoder())
    assert (loader.load(keys, FRAMING, encoder) == 7).all()
    assert len({loader.get_content_ids(key)[0] for key in keys}) == 1
    assert list(loader.errors) == [invalid_key]


def test_map_files_runs_concurrently_and_keeps_order():
    barrier = threading.Barrier(2, timeout=60)
    assert sorted(batches.map_files(lambda _: barrier.wait(), ["a", "b"])) == [0, 1]
    assert list(batches.map_files(int, list(map(str, range(1000))))) == list(range(1000))


def test_decode_batches_keeps_order_for_mixed_shapes():
    def read(index):
        return np.full((2 + index // 5 % 3, 9, 3), index % 256, np.uint8)

    items, pixels = zip(*batches.decode_batches(range(1200), read, FRAMING), strict=True)
    assert len(items) > 1 and sum(items, []) == list(range(1200))
    np.testing.assert_array_equal(np.concatenate(pixels)[:, 0, 0, 0], np.arange(1200) % 256)


def test_run_batches_drops_the_padding_of_a_singleton_batch():
    batch_sizes = []

    def double(batch):
        batch_sizes.append(len(batch))
        return {"value": 2 * batch}

    outputs = batches.run_batches(double, batches.split_batches(np.arange(4), 3))
    assert outputs["value"].tolist() == [0, 2, 4, 6] and batch_sizes == [3, 2]


def test_iterate_model_inputs_crops_files_and_names_an_unreadable_one(write_image):
    paths = to_path_array([write_image("a.png", 800, dtype=np.uint16), "missing.png"])
    [inputs] = batches.iterate_model_inputs(paths[:1], Framing(4, 1, 2, bit_depth=10))
    np.testing.assert_array_equal(inputs, np.full((1, 4, 4, 1), 200, np.float32), strict=True)
    with pytest.raises(UserError, match="Cannot read missing.png"):
        batches.resize_all(paths, FRAMING)


def test_feature_store_view_is_read_only_and_outlives_the_store():
    store = FeatureStore((2,), np.float32)
    assert store.map_rows().shape == (0, 2)
    assert store.append(np.array([[1, 2]])) == range(1)
    first_view = store.map_rows()
    assert store.append(np.array([[3, 5], [4, 6]]).T) == range(1, 3)
    rows = store.map_rows()
    del store
    gc.collect()
    assert first_view.tolist() == [[1, 2]] and rows.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert not rows.flags.writeable


@pytest.mark.parametrize("row_count", [0, 2048, 2049, 5000])
def test_transform_rows_matches_one_call(row_count):
    rows = np.arange(2 * row_count).reshape(-1, 2)
    np.testing.assert_array_equal(transform_rows(np.sqrt, rows), np.sqrt(rows), strict=True)
