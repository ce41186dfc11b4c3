"""Small models, data and processes that several test files use."""

import csv
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np

import muda_tf
from muda_cli.main import main
from muda_tf import api

ROOT = Path(__file__).parents[1]


class FixedDropout(keras.layers.Dropout):
    """Gives consecutive blocks of `rows` rows the masks in turn, whatever the seed."""

    def __init__(self, masks, rows):
        super().__init__(0.5)
        self.masks, self.rows = np.asarray(masks, "float32"), rows

    def call(self, inputs, training=False):
        blocks = keras.ops.arange(keras.ops.shape(inputs)[0]) // self.rows % len(self.masks)
        return inputs * keras.ops.take(self.masks, blocks, axis=0) if training else inputs


def create_blobs(count=64, seed=0):
    """Source x and y, and a shifted target."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    source = (3 * np.eye(4)[labels] + rng.normal(size=(count, 4))).astype("float32")
    return source, labels, (source + rng.normal(1, 0.3, source.shape)).astype("float32")


def build_small_muda(
    seed=0, feature_dropout=0.0, classifier_dropout=0.5, compile_options=None, **options
):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    body = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(feature_dropout)]
    features = keras.Sequential([keras.Input([4]), *body])
    classifier = keras.Sequential(
        [keras.Input([8]), layers.Dropout(classifier_dropout), layers.Dense(3)]
    )
    model = muda_tf.MUDA(features, classifier, **options)
    model.compile(
        feature_optimizer=muda_tf.FusedAdam(0.02),
        classifier_optimizer=keras.optimizers.Adam(0.02),
        **(compile_options or {}),
    )
    return model


def assert_same_arrays(first, second, tolerance=0.0):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)


def run_cli(*arguments, report=False):
    """Run the command in this process. Returns None, or the error that it exited with.

    A run's report takes longer than its training here, so it is drawn only if asked for.
    """
    draw = api.write_report_if_stale if report else lambda run: None
    try:
        with mock.patch.object(api, "write_report_if_stale", draw):
            main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


def to_gin_flags(*bindings):
    return [part for binding in bindings for part in ("--gin", binding)]


def write_labels(path):
    """Label the rows that `suggest` wrote by their directories' names."""
    rows = list(csv.DictReader(path.read_text("utf-8").splitlines()))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows({**row, "label": Path(row["path"]).parent.name} for row in rows)
    return rows


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
            **environment,
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_output(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def load_arrays(path):
    with np.load(path) as arrays:
        return [arrays[name] for name in arrays if name != "note"]


def extract_stored_runs(archive_name, directory):
    """Extract an archive of runs, with the images and the backbone that format1.tar.xz holds."""
    with tarfile.open(ROOT / "tests" / "format1.tar.xz") as archive:
        shared = [m for m in archive if m.name.startswith("backbone") or m.name.endswith(".png")]
        archive.extractall(directory, shared)
    with tarfile.open(ROOT / "tests" / archive_name) as archive:
        archive.extractall(directory)
