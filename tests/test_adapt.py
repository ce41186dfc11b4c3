"""`muda adapt` on small images, from two directories to predictions and an export."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from fitted_models import CLASS_NAMES
from helpers import ROOT, run_cli, start_python, to_gin_flags, wait_for_output
from PIL import Image

import muda_tf
from muda_tf.config.selection import select_config
from muda_tf.data.index import build_index
from muda_tf.data.loader import ImageLoader
from muda_tf.data.splitting import build_task

SETTINGS = "PRETRAIN_STEPS=160", "STEPS=40", "BATCH_SIZE=16", "compact_network.width=8"


@pytest.fixture(scope="module")
def run_directory(digit_directories, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapt")
    source = digit_directories / "source"
    target = shutil.copytree(digit_directories / "target", root / "target")
    (target / "broken.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    paths = "--source", source, "--target", target, "--output_dir", root / "run"
    assert not run_cli("adapt", *paths, "--noexport", *to_gin_flags(*SETTINGS))
    return root / "run"


def read_predictions(run_directory, *arguments):
    (output := run_directory.parent / "out.csv").unlink(missing_ok=True)
    assert not run_cli("predict", run_directory, *arguments, "--output", output)
    return list(csv.DictReader(output.read_text("utf-8").splitlines()))


def test_adapt_writes_metrics_without_target_labels(run_directory):
    run = muda_tf.load(run_directory)
    metrics = run.metrics
    assert metrics["adapted"]["target_accuracy"] is None and metrics["shipped"]["why"]
    assert metrics["adapted"]["source_accuracy"] > 0.8 and metrics["skipped_images"] == 1
    assert "broken.png" in (run_directory / "skipped.csv").read_text()
    assert run.class_names == CLASS_NAMES and run.model.digest == metrics["model_digest"]


def test_predict_writes_one_row_per_file(run_directory):
    rows = read_predictions(run_directory, run_directory.parent / "target")
    assert list(rows[0])[:6] == ["path", "label", "confidence", "uncertainty", "error", "unknown"]
    assert len(rows) == 81
    assert all(row["path"].endswith("broken.png") == bool(row["error"]) for row in rows)
    assert {row["label"] for row in rows} == {"", "2", "10", "'=1+1", "café, noir"}
    assert np.mean([Path(r["path"]).parent.name == r["label"].lstrip("'") for r in rows]) > 0.8


def test_predict_gives_noise_higher_novelty_than_digits(run_directory, digit_directories, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (8, 8), dtype="uint8")
    Image.fromarray(pixels).save(tmp_path / "noise.png")
    rows = read_predictions(run_directory, tmp_path, digit_directories / "source", "--novelty")
    noise, *digits = (float(row["novelty"]) for row in rows)
    assert noise > np.quantile(digits, 0.9)


def test_evaluate_matches_classes_by_name(run_directory, digit_directories, tmp_path):
    labelled, output = tmp_path / "labelled", tmp_path / "scores.json"
    shutil.copytree(digit_directories / "target" / "10", labelled / "10")
    assert not run_cli("evaluate", run_directory, labelled, "--output", output)
    scores = json.loads(output.read_text("utf-8"))
    is_correct = [row["label"] == "10" for row in read_predictions(run_directory, labelled)]
    assert scores["accuracy"] == np.mean(is_correct) > 0.5 and scores["class_accuracy"]["2"] is None
    (labelled / "10").rename(labelled / "ten")
    assert "'ten'" in run_cli("evaluate", run_directory, labelled)


def test_export_writes_a_version_that_matches_predict(run_directory):
    assert not run_cli("export", run_directory)
    served, expected = (
        muda_tf.load(path).predict(run_directory.parent / "target")
        for path in (run_directory / "export" / "1", run_directory)
    )
    assert served.labels == expected.labels
    np.testing.assert_allclose(served.probabilities, expected.probabilities, atol=1e-3)


def test_predict_rejects_a_missing_run_and_an_existing_output(run_directory, tmp_path):
    image = next((run_directory.parent / "target" / "2").iterdir())
    assert "not a run directory" in run_cli("predict", tmp_path, image)
    assert "Choose another name" in run_cli("predict", run_directory, image, "--output", image)


def test_adapt_rejects_unusable_directories(digit_directories, tmp_path):
    source, target = digit_directories / "source", digit_directories / "target"
    (tmp_path / "empty").mkdir()
    shutil.copytree(source / "2", tmp_path / "single" / "2")
    assert "empty" in run_cli("adapt", "--source", source, "--target", tmp_path / "empty")
    assert "at least two" in run_cli("adapt", "--source", tmp_path / "single", "--target", target)
    assert "nothing to adapt" in run_cli("adapt", "--source", source, "--target", source)


def test_installed_wheel_adapts_an_imbalanced_source_to_ten_images(digit_directories, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for name in ("muda_tf", "muda_cli", "configs"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    pip = "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    wait_for_output(start_python(*pip, "--target", site, checkout))
    shutil.rmtree(checkout)
    for name, installed in ("muda_tf", "muda_tf"), ("configs", "muda_tf/configs"):
        files = (p.relative_to(ROOT / name) for p in (ROOT / name).rglob("*.*"))
        assert not [f for f in files if f.suffix != ".pyc" and not (site / installed / f).exists()]
    source, target, run = tmp_path / "source", tmp_path / "target.txt", tmp_path / "run"
    for name, image_count in (("2", 40), ("10", 1)):
        (source / name).mkdir(parents=True)
        for path in sorted((digit_directories / "source" / name).iterdir())[:image_count]:
            (source / name / path.name).symlink_to(path)
    target.write_text("\n".join(map(str, sorted(digit_directories.glob("target/2/*"))[:10])))
    script = "import muda_cli.main as m, muda_tf; print(muda_tf.__file__); m.main()"
    flags = "--source", source, "--target", target, "--output_dir", run, "--noexport", "--noreport"
    settings = to_gin_flags(*SETTINGS, "PRETRAIN_STEPS=5", "STEPS=5")
    process = start_python("-P", "-c", script, "adapt", *flags, *settings, PYTHONPATH=str(site))
    output = wait_for_output(process)
    assert output.startswith(str(site)) and "Verdict" in output
    assert not (run / "report.html").exists() and not (run / "export").exists()


def test_pooled_sources_keep_duplicates_in_one_split(digit_directories, tmp_path):
    source = digit_directories / "source"
    copy = shutil.copytree(source, tmp_path / "copy")
    index = build_index(tmp_path, 0, [source, copy], [digit_directories / "target"])
    loader = ImageLoader()
    loader.validate(index.paths, None)
    task = build_task(index, loader.pixel_hashes, {}, seed=0)
    train, validation = (
        [loader.pixel_hashes[path] for path in split.inputs]
        for split in (task.source, task.source_validation)
    )
    assert len(train) + len(validation) == 320
    assert validation and set(train).isdisjoint(validation)


@pytest.mark.parametrize(
    ("bindings", "expected"),
    [([], "base/adapt_photos"), (["Recipe.method = @DANN"], "base/frozen_plus")],
)
def test_select_config_uses_a_frozen_backbone_for_photos(bindings, expected, tmp_path):
    for name in ("source/a", "source/b", "target"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (300, 90)).save(tmp_path / name / "x.jpg")
    index = build_index(tmp_path, 0, [tmp_path / "source"], [tmp_path / "target"])
    assert select_config(index, ImageLoader(), bindings).config == expected
