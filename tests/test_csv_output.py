"""`write_predictions` and `PathStore`, with a backend that needs no model."""

import csv
import dataclasses
import io
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from muda_tf.data.path_store import PathStore
from muda_tf.data.readers.locations import find_images
from muda_tf.errors import UserError
from muda_tf.evaluation.result import PredictionResult
from muda_tf.inference.cluster import Cluster
from muda_tf.inference.csv_output import write_predictions
from muda_tf.inference.predictor import Predictor


@dataclasses.dataclass
class SizeBackend:
    """Labels a file by the parity of its size, and calls `interrupt` after 8 files."""

    interrupt: object = None
    chunk_size: int = 4
    image_count: int = 0
    class_names, vector_dimension = ["even", "odd"], None

    def predict_chunk(self, inputs, embeddings):
        if self.interrupt and self.image_count == 8:
            self.interrupt()
        self.image_count += len(inputs)
        outputs = {"probabilities": np.eye(2)[[os.path.getsize(path) % 2 for path in inputs]]}
        errors, content_ids = [""] * len(inputs), [()] * len(inputs)
        return PredictionResult.from_outputs(self.class_names, outputs, inputs, errors, content_ids)


@pytest.fixture
def images(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index in range(14):
        (directory / f"{index:02}.png").write_bytes(bytes(index))
    return directory


@pytest.fixture
def output(tmp_path):
    (tmp_path / "output").mkdir()
    return tmp_path / "output" / "predictions.csv"


def assert_complete(text, images):
    expected = [(str(p), ["even", "odd"][p.stat().st_size % 2]) for p in sorted(images.iterdir())]
    assert [(r["path"], r["label"]) for r in csv.DictReader(io.StringIO(text))] == expected


def interrupt_job(images, output):
    with pytest.raises(KeyboardInterrupt):
        backend = SizeBackend(lambda: signal.default_int_handler(signal.SIGINT, None))
        write_predictions(Predictor(backend), [images], output)


def finish_job(images, output, model_id="", **column_options):
    """Return the number of images that the backend received."""
    backend = SizeBackend()
    write_predictions(Predictor(backend, model_id=model_id), [images], output, **column_options)
    assert_complete(output.read_text(), images)
    assert list(output.parent.iterdir()) == [output]
    return backend.image_count


def test_write_predictions_writes_to_a_stream(images):
    assert write_predictions(Predictor(SizeBackend()), [images], stream := io.StringIO()) == 14
    assert_complete(stream.getvalue(), images)


def test_write_predictions_resumes_after_sigkill(images, output):
    script = (
        "from test_csv_output import *\n"
        "backend = SizeBackend(lambda: signal.raise_signal(signal.SIGKILL))\n"
        "write_predictions(Predictor(backend), [sys.argv[1]], Path(sys.argv[2]))"
    )
    search_path = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    process = subprocess.run(
        [sys.executable, "-c", script, images, output],
        env={**os.environ, "PYTHONPATH": search_path},
    )
    assert process.returncode == -signal.SIGKILL and not output.exists()
    assert finish_job(images, output) == 6


def test_write_predictions_repeats_the_chunk_of_a_changed_file(images, output):
    interrupt_job(images, output)
    (images / "01.png").write_bytes(bytes(2))
    assert finish_job(images, output) == 4 + 6


@pytest.mark.parametrize("change", [{"model_id": "retrained"}, {"novelty": True}])
def test_write_predictions_restarts_for_another_model_or_header(change, images, output):
    interrupt_job(images, output)
    assert finish_job(images, output, **change) == 14


def test_write_predictions_ignores_a_corrupt_checkpoint(images, output):
    interrupt_job(images, output)
    (checkpoint,) = output.parent.iterdir()
    checkpoint.write_bytes(checkpoint.read_bytes().replace(b",odd,", b",bad,"))
    assert finish_job(images, output) == 14


def test_write_predictions_rejects_workers_with_different_jobs(images, output, monkeypatch):
    monkeypatch.setattr(Cluster, "gather", lambda _, payload: [payload, b"other"])
    with pytest.raises(UserError, match="different models, columns or image paths"):
        write_predictions(Predictor(SizeBackend()), [images], output, Cluster(0, 2))


def test_write_predictions_keeps_no_path_in_memory(tmp_path, output):
    peaks = []
    for directory_count in 2, 2, 20:  # The first call warms up.
        for directory in (tmp_path / "tree" / str(index) for index in range(directory_count)):
            directory.mkdir(parents=True, exist_ok=True)
            for index in range(100):
                (directory / f"{index:0200}.png").touch()
        tracemalloc.start()
        with open(os.devnull, "w") as stream:
            write_predictions(Predictor(SizeBackend(chunk_size=50)), [tmp_path / "tree"], stream)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 1800 * 200 / 4


def test_write_predictions_keeps_the_order_of_locations(images):
    (images / "00").mkdir()
    (images / "00" / "nested.png").touch()
    locations = [images / "13.png", images]
    write_predictions(Predictor(SizeBackend()), locations, stream := io.StringIO())
    paths = [row["path"] for row in csv.DictReader(io.StringIO(stream.getvalue()))]
    assert paths == [path for location in locations for path in find_images(location)]


def test_path_store_sorts_as_a_list_does():
    rng, store = np.random.default_rng(0), PathStore()
    paths = ["".join(rng.choice(list("a/.é\udc80\ufb01😀"), 4)) for _ in range(300)]
    for path in paths:
        store.append(path)
    assert list(store) == paths and len(store) == 300
    store.sort()
    assert list(store) == sorted(paths)
