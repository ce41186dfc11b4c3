"""`muda calibrate`, and the `review` output of `predict` and every export."""

import csv
import json
import shutil

import numpy as np
import pytest
from fake_runs import CLASS_NAMES, create_colour_model, create_colour_run, write_colour_image
from helpers import run_cli
from PIL import Image
from runtimes import run_litert, run_onnx

import muda_tf


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Blends of red and green, labelled by the larger part with noise."""
    root, rng = tmp_path_factory.mktemp("blends"), np.random.default_rng(0)
    for index, fraction in enumerate(np.linspace(0, 1, 120)):
        name = "red" if fraction + rng.uniform(-0.3, 0.3) > 0.5 else "green"
        write_colour_image(root / name / f"{index}.png", [fraction, 1 - fraction, 0], rng)
    return root


@pytest.fixture
def run(labelled, tmp_path):
    run = create_colour_run(tmp_path / "run", create_colour_model())
    assert run.predict(labelled).review is None
    run.calibrate(labelled, min_recall={"red": 0.9})
    return run


def test_review_raises_recall_to_requirement(run, labelled):
    scores = run.evaluate(labelled)
    counts = scores["review"]["classes"]["red"]
    assert counts["recalled"] / counts["images"] > 0.95 > scores["class_recall"]["red"]
    assert scores["review"]["accepted"] > 60


def test_every_export_gives_same_review_as_run(run, labelled, tmp_path):
    (tmp_path / "empty.png").touch()
    paths = [*sorted(labelled.glob("*/*.png")), tmp_path / "empty.png"]
    expected = run.predict(paths).review.tolist()
    assert expected[-1] and 0 < np.mean(expected[:-1]) < 1
    assert muda_tf.load(run.export()).predict(paths).review.tolist() == expected
    pixels = np.stack([Image.open(path) for path in paths[:-1]])
    for format, predict in ("onnx", run_onnx), ("litert", run_litert):
        assert predict(run.export(format=format), pixels)["review"].tolist() == expected[:-1]


def test_commands_store_and_print_review_and_probabilities(run, labelled, capsys, monkeypatch):
    monkeypatch.setattr("muda_cli.calibrate.open_run", lambda path: run)
    monkeypatch.setattr(muda_tf, "load", lambda path: run)
    monkeypatch.setattr("muda_cli.predict.load", lambda path: run)
    arguments, first_thresholds = (run.path, labelled), run.review_thresholds
    assert "needs at least 299 images" in run_cli("calibrate", *arguments, "--min_recall=red=.99")
    assert muda_tf.Run(run.directory).review_thresholds == first_thresholds
    assert not run_cli("calibrate", *arguments, "--min_recall=green=.8", "--min_accuracy=.7")
    assert "Recall of green, with review >= 80%" in capsys.readouterr().out
    assert muda_tf.Run(run.directory).review_thresholds == run.review_thresholds != first_thresholds
    assert not run_cli("evaluate", *arguments)
    assert "Precision" in (printed := capsys.readouterr().out) and "Reviewed" in printed
    assert not run_cli("predict", *arguments, "--probabilities")
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert list(rows[0])[-4:] == ["review", *(f"probability_{name}" for name in CLASS_NAMES)]
    assert all(row["confidence"] == row[f"probability_{row['label']}"] for row in rows)
    assert [row["review"] == "true" for row in rows] == run.predict(labelled).review.tolist()


def test_calibrate_counts_duplicates_once(run, labelled, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(labelled / "red", tmp_path / "labelled" / "red" / name)
    count = len(list((labelled / "red").iterdir()))
    with pytest.raises(muda_tf.UserError, match=f"and there are {count}\\."):
        run.calibrate(tmp_path / "labelled", min_recall={"red": 0.97})


def test_thresholds_of_another_model_are_ignored(run, caplog):
    record = json.loads(run.directory.thresholds_file.read_text())
    run.directory.thresholds_file.write_text(json.dumps({**record, "model_digest": "0"}))
    assert muda_tf.Run(run.directory).review_thresholds is None and "calibrate" in caplog.text
