"""Run directories that commit e791736 wrote: a small network and a tiny random DINOv2, on stripes.

The archive also holds the images, and the output of that commit's `muda predict --novelty`.
"""

import csv
import tarfile

import numpy as np
import pytest
from helpers import ROOT, assert_same_arrays, load_arrays

import muda_tf

SHORT = ["PRETRAIN_STEPS=20", "STEPS=20", "BATCH_SIZE=8", "Recipe.snapshots=2"]
SETTINGS = {
    "small": [*SHORT, "compact_network.width=2", "compact_network.size=8"],
    "photos": [*SHORT, "BACKBONE='backbone'", "frozen_network.size=16", "frozen_network.width=8"],
}
pytestmark = pytest.mark.parametrize("kind", SETTINGS)


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests" / "format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    # They were written on a processor without bfloat16.
    monkeypatch.setattr("muda_tf.stages.job.select_precision", lambda setting: "float32")


def repeat_run(kind, state, *bindings, **options):
    paths = f"{kind}/source", f"{kind}/target", f"{kind}/{state}"
    return muda_tf.adapt(*paths, gin=[*SETTINGS[kind], *bindings], report=False, **options)


def test_finished_run_predicts_evaluates_exports_and_reports(kind, tmp_path, skip_rendering):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    run = muda_tf.load(f"{kind}/finished")
    with open(f"{kind}/predictions.csv") as file:
        rows = list(csv.DictReader(file))
    served = muda_tf.load(run.export(tmp_path / "again"))
    for model, further_columns in (run, ["novelty"]), (served, []):
        predictions = model.predict(f"{kind}/target")
        assert (
            predictions.labels == [row["label"] for row in rows] and not predictions.unknown.any()
        )
        for name in ["confidence", "uncertainty", *further_columns]:
            expected = [float(row[name]) for row in rows]
            np.testing.assert_allclose(getattr(predictions, name), expected, atol=1e-4)
    is_correct = [row["label"] in row["path"] for row in rows]
    assert run.evaluate(f"{kind}/target")["accuracy"] == np.mean(is_correct)
    assert "unsure" in run.report().read_text()
    assert all(path.read_bytes() == content for path, content in before.items())


def test_interrupted_run_resumes_to_same_weights(kind):
    run = repeat_run(kind, "interrupted", export=False)
    actual, expected = (
        f"{kind}/{state}/checkpoints/step-20.npz" for state in ("interrupted", "finished")
    )
    assert_same_arrays(load_arrays(actual), load_arrays(expected), 2e-3)
    assert "classifier/kernel/0" in np.load(actual) and run.metrics["format_version"] == 3


def test_repeated_run_is_unchanged_until_extended(kind):
    run = repeat_run(kind, "finished", export=kind == "small")
    assert run.metrics["format_version"] == 1 and not (run.path / "export" / "2").exists()
    assert kind != "small" or run.promotion.version == run.path / "export" / "1"
    assert ("BACKBONE" in run.next_round()) == (kind == "photos")
    assert len(run.suggest(3)) == 3 and not run.drift(f"{kind}/target").drifted
    assert repeat_run(kind, "finished", "STEPS=25", export=False).metrics["adapted"]["step"] == 25
    with pytest.raises(ValueError, match="BATCH_SIZE was 8 and is now 4"):
        repeat_run(kind, "finished", "BATCH_SIZE=4")
