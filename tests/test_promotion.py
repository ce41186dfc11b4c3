"""Publishing to a base path that serves a model, with real SavedModels of an untrained model."""

import csv
import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
from fake_runs import CLASS_NAMES, create_colour_model, create_colour_run, write_colour_image
from helpers import run_cli

import muda_tf
from muda_cli.train import format_promotion
from muda_tf import UserError
from muda_tf.data.task import LabelledDomain, Task, to_path_array
from muda_tf.serving import export_model
from muda_tf.stages.export import promote_model
from muda_tf.storage.files import write_csv, write_json
from muda_tf.storage.run_directory import save_arrays

EMPTY = LabelledDomain(to_path_array([]), np.zeros(0, int))


def write_images(root, names=CLASS_NAMES, count=8, suffix="png", seed=0):
    rng = np.random.default_rng(seed)
    colours = dict(zip(CLASS_NAMES, np.eye(3), strict=True))
    paths = [root / name / f"{index}.{suffix}" for name in names for index in range(count)]
    return to_path_array([write_colour_image(p, colours[p.parent.name], rng) for p in paths])


def create_task(target, previous_targets=None):
    return Task(CLASS_NAMES, EMPTY, EMPTY, target, None, previous_targets=previous_targets)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    run = create_colour_run(tmp_path_factory.mktemp("first") / "first", create_colour_model())
    run.export()
    return run


@pytest.fixture
def base_path(first_run, tmp_path):
    return shutil.copytree(first_run.path, tmp_path / "first") / "export"


@pytest.fixture
def swapped_run(first_run, tmp_path, monkeypatch):
    """A confident model that swaps green and blue. No SavedModel is written or loaded for it."""
    monkeypatch.setattr("muda_tf.stages.compare.ServedModel", lambda path: first_run.predictor)
    run = create_colour_run(tmp_path / "swapped", create_colour_model((0, 2, 1), scale=1))
    monkeypatch.setattr(run, "export", lambda path: path / "2")
    return run


def test_equivalent_model_is_compared_on_tiff_files_and_published(base_path, tmp_path):
    run = create_colour_run(tmp_path / "second", create_colour_model(scale=0.02))
    task = create_task(write_images(tmp_path / "target", suffix="tif"))
    promotion = promote_model(run, base_path, task)
    assert promotion.comparison.targets["new"].image_count == 24
    assert promotion.version == base_path / "2"
    assert format_promotion(run, promotion)[0].startswith("Production was replaced")
    first, second = muda_tf.versions(base_path)
    assert (first.run, second.run) == (str(base_path.parent), str(run.path))
    assert second.verdict["status"] == "unsure"
    assert not run_cli("versions", base_path, "--rollback", 1)
    repeated = promote_model(run, base_path, task)
    assert format_promotion(run, repeated)[0].endswith(f"{base_path / '3'} is still served.")


def test_regression_on_previous_target_is_held_back_until_labels_decide(
    base_path, swapped_run, tmp_path
):
    one_class = write_images(tmp_path / "new", ["red"], 24, seed=1)
    task = create_task(one_class, write_images(tmp_path / "previous"))
    promotion = promote_model(swapped_run, base_path, task)
    assert "previous target may be" in promotion.rejection_reason and not promotion.is_published
    assert "label the 16 images" in "".join(format_promotion(swapped_run, promotion))
    paths = [row["path"] for row in csv.DictReader(promotion.labels_file.read_text().splitlines())]
    # In this account the new model is the correct one, which only labels can show.
    swap = {"green": "blue", "blue": "green"}
    rows = [[path, swap[Path(path).parent.name]] for path in paths]
    write_csv(promotion.labels_file, ["path", "label"], rows)
    assert promote_model(swapped_run, base_path, task).is_published


def test_one_class_target_is_held_back_without_update(base_path, swapped_run, tmp_path):
    task = create_task(write_images(tmp_path / "new", ["red"], 24, seed=1))
    assert "['green', 'blue']" in promote_model(swapped_run, base_path, task).rejection_reason
    paths = write_images(tmp_path / "previous")
    result = swapped_run.predict(list(paths))
    columns = dict.fromkeys(["embeddings", "probabilities", "novelty", "unknown", "labelled"], 0)
    hashes = [content_ids[0] for content_ids in result.content_ids]
    sample = {**columns, "paths": paths.astype(str), "fingerprints": hashes}
    save_arrays(sample, base_path.parent / "target.npz")
    assert "previous target" in promote_model(swapped_run, base_path, task).rejection_reason


@pytest.mark.parametrize("is_own_base_path", [True, False])
def test_extended_run_is_compared_with_its_previous_export(
    is_own_base_path, base_path, swapped_run, tmp_path
):
    write_json(base_path / "1" / "assets.extra" / "origin.json", swapped_run.directory.identity)
    shutil.copytree(base_path, swapped_run.directory.export_directory)
    export_dir = None if is_own_base_path else base_path
    task = create_task(write_images(tmp_path / "target"))
    promotion = promote_model(swapped_run, export_dir, task)
    assert "new target may be" in promotion.rejection_reason and promotion.version is None
    task = create_task(write_images(tmp_path / "one_class", ["red"], 24))
    assert promote_model(swapped_run, export_dir, task).is_published


def test_model_without_review_does_not_replace_calibrated_one(base_path, swapped_run, tmp_path):
    write_json(base_path / "1" / "assets.extra" / "review_thresholds.json", {"min_accuracy": 0.9})
    paths = write_images(tmp_path / "target", ["red"], 24)
    task = create_task(paths[:12], paths[12:])
    assert "`review`" in promote_model(swapped_run, base_path, task).rejection_reason


def test_zeroed_variables_are_detected_on_load_and_rebuilt(first_run, base_path):
    (variables,) = (base_path / "1" / "variables").glob("*.data-*")
    variables.write_bytes(bytes(variables.stat().st_size))
    with pytest.raises(UserError, match="is damaged"):
        muda_tf.load(base_path)
    assert promote_model(first_run, base_path, create_task(None)).version == base_path / "1"
    assert muda_tf.load(base_path).predict(np.uint8([[[0, 0, 200]]])).labels == ["blue"]


def test_version_finds_training_images_only_through_its_run(tmp_path, caplog):
    paths, model = write_images(tmp_path / "labelled"), create_colour_model()
    hashes = create_colour_run(tmp_path / "probe", model).predict(paths[0]).content_ids[0]
    run = create_colour_run(tmp_path / "run", dataclasses.replace(model, training_hashes=hashes))
    save_arrays({"trained_on": np.array(hashes)}, run.directory.references_file)
    version = run.export(tmp_path / "served")
    content = b"".join(path.read_bytes() for path in version.rglob("*") if path.is_file())
    assert not any(text.encode() in content for text in (*hashes, str(tmp_path)))
    assert muda_tf.load(version).evaluate(tmp_path / "labelled")["trained_on"] == 1
    shutil.rmtree(run.path)
    assert muda_tf.load(version).evaluate(tmp_path / "labelled")["trained_on"] == 0
    assert "cannot leave out" in caplog.text


def test_url_is_refused_on_every_route_before_any_write(first_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = "gs://bucket/model"
    for call in (
        lambda: muda_tf.adapt("absent", "absent", export_dir=url),
        lambda: muda_tf.adapt("absent", "absent", output_dir=url),
        lambda: muda_tf.train("absent", export_dir=url),
        lambda: muda_tf.sweep(["absent"], url),
        lambda: first_run.export(url),
        lambda: first_run.export(output=f"{url}.onnx"),
        lambda: export_model(first_run.model.head, url),
        lambda: muda_tf.callbacks.SavedModelExport(url),
        lambda: muda_tf.callbacks.LabelFreeCheckpoint(np.zeros((4, 2)), f"{url}.keras"),
        lambda: muda_tf.versions(url),
    ):
        with pytest.raises(UserError, match=f"must be a local path, not the URL {url}"):
            call()
    assert url in run_cli("adapt", "--source=a", "--target=b", f"--export_dir={url}")
    for command in "evaluate", "drift":
        assert url in run_cli(command, first_run.path, "absent", f"--output={url}")
    assert not list(tmp_path.glob("gs*"))
