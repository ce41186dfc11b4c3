"""Run directories that commit 11bfa8f wrote: a small network, an ensemble and an imported model.

They use the images and the backbone of format1.tar.xz. `predictions.csv` holds that commit's
predictions, `interrupted` stopped at step 10 of 20, and `photos/updated` is an update to `later`.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_arrays, extract_stored_runs, load_arrays

import muda_tf
from muda_tf.data.index import build_index
from muda_tf.errors import UserError
from muda_tf.storage.files import compute_digest

ORIGINAL_ROOT = "/tmp/format2"
SHORT = ["STEPS=20", "BATCH_SIZE=8", "Recipe.snapshots=2"]
SMALL = ["compact_network.width=2", "compact_network.size=8"]
PHOTOS = ["BACKBONE='backbone'", "frozen_network.size=16", "frozen_network.width=8"]
ARGUMENTS = {
    "small": {"source": "small/source", "gin": [*SHORT, "PRETRAIN_STEPS=20", *SMALL]},
    "photos": {
        "source": "photos/source",
        "labels": "photos/labels.csv",
        "gin": [*SHORT, "PRETRAIN_STEPS=20", *PHOTOS],
    },
    "imported": {
        "model": "imported/model.keras",
        "class_names": ["bars", "posts"],
        "pixel_scale": "0-1",
        "gin": SHORT,
    },
}
for_each_kind = pytest.mark.parametrize("kind", ARGUMENTS)


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    extract_stored_runs("format2.tar.xz", tmp_path)
    shutil.copytree(tmp_path / "small" / "target", tmp_path / "imported" / "target")
    for manifest_file in tmp_path.glob("*/*/manifest.json"):
        relocate_run(manifest_file.parent, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    # They were written on a processor without bfloat16.
    monkeypatch.setattr("muda_tf.stages.job.select_precision", lambda setting: "float32")


def relocate_run(directory, root):
    """Rewrite the stored paths, as if the run had been created under `root`."""
    for path in (p for p in directory.iterdir() if p.suffix in (".json", ".gin", ".csv")):
        path.write_text(path.read_text().replace(ORIGINAL_ROOT, root))
    if not (directory / "metrics.json").exists():
        return
    arrays = dict(np.load(directory / "target.npz"))
    arrays["paths"] = np.array([path.replace(ORIGINAL_ROOT, root) for path in arrays["paths"]])
    np.savez(directory / "target.npz", **arrays)
    request = json.loads((directory / "manifest.json").read_text())["request"]
    locations = request["source"] + request["target"] + request["earlier_targets"]
    paths = sorted(str(path) for location in locations for path in Path(location).rglob("*.png"))
    metrics = json.loads((directory / "metrics.json").read_text())
    metrics["places"] = compute_digest(np.array(paths))
    (directory / "metrics.json").write_text(json.dumps(metrics))


def repeat_run(kind, state, export=False):
    paths = {"target": f"{kind}/target", "output_dir": f"{kind}/{state}"}
    return muda_tf.adapt(**paths, **ARGUMENTS[kind], export=export, report=False)


def update_run(kind, name):
    paths = {"update": f"{kind}/finished", "output_dir": f"{kind}/{name}"}
    return muda_tf.adapt(target=f"{kind}/later", **paths, export=False, report=False)


@for_each_kind
def test_finished_run_predicts_evaluates_exports_and_reports(kind, tmp_path, skip_rendering):
    before = {path: path.read_bytes() for path in Path(kind).rglob("*") if path.is_file()}
    with open(f"{kind}/predictions.csv") as file:
        rows = list(csv.DictReader(file))
    run = muda_tf.load(f"{kind}/finished")
    exported = muda_tf.load(run.export(tmp_path / "export"))
    for model, further_columns in (run, ["novelty", "unknown"]), (exported, []):
        predictions = model.predict(f"{kind}/target")
        assert predictions.labels == [row["label"] for row in rows]
        for name in ["confidence", "uncertainty", *further_columns]:
            expected = [float(row[name]) for row in rows]
            np.testing.assert_allclose(getattr(predictions, name), expected, atol=1e-4)
    labels = Path(kind, "finished", "target_labels_used.csv")
    lines = labels.read_text().splitlines() if labels.exists() else []
    trained_on = {line.partition(",")[0] for line in lines if line.endswith("teach")}
    unseen = [row for row in rows if str(tmp_path / row["path"]) not in trained_on]
    result = run.evaluate(f"{kind}/target")
    assert result["images"] == len(unseen) == (12 if kind == "photos" else 16)
    assert result["accuracy"] == np.mean([row["label"] in row["path"] for row in unseen])
    assert run.metrics["verdict"]["status"] in run.report().read_text()
    assert all(path.read_bytes() == content for path, content in before.items())


@for_each_kind
def test_repeated_run_is_neither_evaluated_nor_exported_again(kind):
    expected = Path(kind, "finished", "metrics.json").read_bytes()
    run = repeat_run(kind, "finished", export=kind == "small")
    assert run.directory.metrics_file.read_bytes() == expected
    assert [path.name for path in run.path.glob("export/[0-9]*")] == ["1"] * (kind == "small")


@for_each_kind
def test_interrupted_run_resumes_to_same_weights(kind):
    assert repeat_run(kind, "interrupted").metrics["format_version"] == 3
    actual, expected = (f"{kind}/{s}/checkpoints/step-20.npz" for s in ("interrupted", "finished"))
    assert_same_arrays(load_arrays(actual), load_arrays(expected), 2e-3)


@for_each_kind
def test_update_trains_on_previous_target_and_labels(kind):
    digests = update_run(kind, "new").directory.manifest["data"]
    assert digests["the set of earlier targets"]
    assert bool(digests["the set of target labels"]) == (kind == "photos")


def test_repeated_update_keeps_its_results():
    assert update_run("photos", "updated").metrics["format_version"] == 2


@pytest.mark.parametrize("labels", [[], ["photos/labels.csv"]])
def test_update_ignores_labels_of_replaced_files(labels, caplog):
    lines = Path("photos/labels.csv").read_text().splitlines()
    paths = [Path(row["path"]).name for row in csv.DictReader(lines)]
    bars, posts = Path("photos/target/bars").absolute(), Path("photos/target/posts").absolute()
    shutil.copy(posts / paths[3], bars / paths[0])  # Another labelled image.
    (bars / paths[1]).unlink()
    previous = [str(Path("photos/finished").absolute())]
    index = build_index(Path(), 0, "photos/source", "photos/later", None, labels, previous)
    labelled = filter(None, [index.target_train, index.target_validation])
    expected = {str(bars / paths[2]), *(str(posts / name) for name in paths[3:])}
    assert {path for domain in labelled for path in domain.inputs} == expected
    assert "Ignoring 2 labels" in caplog.text


def test_corrupt_archive_is_detected_without_stored_checksum():
    path = Path("small/finished/model.keras")
    content = path.read_bytes()
    path.write_bytes(content[:-9000] + bytes(8000) + content[-1000:])
    with pytest.raises(UserError, match="model.keras.*checksum"):
        muda_tf.load("small/finished").predict("small/target")
