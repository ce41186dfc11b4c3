"""Run directories with a teacher that commit 893b34f wrote, whose estimators had other parameters.

They use the images and the backbone of format1.tar.xz. `interrupted` stopped before evaluation.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_arrays, extract_stored_runs, load_arrays

import muda_tf
from muda_tf.config.gin_adapter import load_config

BINDINGS = ["STEPS=20", "BATCH_SIZE=8", "Recipe.snapshots=2", "PRETRAIN_STEPS=20"]
BINDINGS += ["BACKBONE='backbone'", "TEACHER='teacher'"]
BINDINGS += ["frozen_network.size=16", "frozen_network.width=8"]


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    extract_stored_runs("format3.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("muda_tf.stages.job.select_precision", lambda setting: "float32")


def test_finished_run_predicts_as_before():
    expected = json.loads(Path("predictions.json").read_text())
    predictions = muda_tf.load("finished").predict("photos/target")
    assert predictions.labels == expected["labels"]
    np.testing.assert_allclose(predictions.confidence, expected["confidence"], atol=1e-4)


def test_stored_config_loads_without_its_removed_settings():
    assert "OpenSetLabeller.threshold" in Path("finished/config.gin").read_text()
    config = load_config("finished/config.gin")
    assert "OpenSetLabeller.threshold" not in config.text
    assert config.recipe.steps == 20 and config.recipe.teacher == "teacher"


def test_interrupted_run_resumes_with_its_stored_teacher(monkeypatch):
    monkeypatch.setattr("muda_tf.stages.teach.SigLIP", None)
    options = {"gin": BINDINGS, "export": False, "report": False}
    run = muda_tf.adapt("photos/source", "photos/target", "interrupted", **options)
    expected = json.loads(Path("predictions.json").read_text())
    assert run.predict("photos/target").labels == expected["labels"]
    assert_same_arrays(*(load_arrays(f"{n}/estimators.npz") for n in ("interrupted", "finished")))
