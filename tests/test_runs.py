"""Run directories: resuming, extending and repairing them, mostly on two moons."""

import dataclasses
import errno
import json
import shutil
import signal
import tarfile

import filelock
import gin
import numpy as np
import pytest
from helpers import ROOT, assert_same_arrays, load_arrays, run_cli, start_python, to_gin_flags

import muda_tf
from muda_tf.config.gin_adapter import load_config
from muda_tf.data.task import LabelledDomain, TrainingData
from muda_tf.errors import UserError
from muda_tf.paper.sweep import Job, write_tables
from muda_tf.pipeline import run_pipeline
from muda_tf.storage.run_directory import RunDirectory
from muda_tf.training.datasets import TrainingDatasets

SHORT = ("PRETRAIN_STEPS=60", "STEPS=80", "MUDA.mc_samples=4", "Recipe.snapshots=2")
POINTS = np.random.default_rng(0).normal(size=(8, 2)).astype("float32")


def train_run(path, *bindings, config="moons", save_models=False):
    directory = path and RunDirectory(path)
    return run_pipeline(load_config(config, bindings), directory, save_models=save_models).directory


def load_short_config(modify_task):
    """Return the short config, with `modify_task` applied to its data."""
    config = load_config("moons", SHORT)
    recipe = dataclasses.replace(config.recipe, task=lambda *a: modify_task(config.recipe.task(*a)))
    return dataclasses.replace(config, recipe=recipe)


def read_metrics(path):
    return json.loads((path / "metrics.json").read_text())


def load_state(path):
    return load_arrays(path / "checkpoints" / "latest.npz")


def predict_points(path):
    return muda_tf.load(path).predict(POINTS).probabilities


def zero_middle_bytes(path):
    content = bytearray(path.read_bytes())
    middle = slice(len(content) // 4, len(content) // 2)
    content[middle] = bytes(len(content[middle]))
    path.write_bytes(content)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("moons"), *SHORT, save_models=True).path


@pytest.fixture
def run(finished, tmp_path):
    """A copy of the finished run."""
    return RunDirectory(shutil.copytree(finished, tmp_path / "run"))


def test_train_adapts_and_writes_every_file_once(tmp_path, capsys):
    command = "train", "--config", "moons", "--output_dir", tmp_path, *to_gin_flags("STEPS=800")
    assert not run_cli(*command, report=True)
    metrics = read_metrics(tmp_path)
    assert metrics["adapted"]["target_accuracy"] > metrics["source_only"]["target_accuracy"] + 0.02
    names = "config.gin model.keras source_only.keras class_names.json export/1 report.html"
    assert all((tmp_path / name).exists() for name in names.split())
    assert list((tmp_path / "logs").glob("events.*"))
    assert "Target accuracy" in capsys.readouterr().out
    assert not run_cli(*command)
    assert read_metrics(tmp_path) == metrics and not (tmp_path / "export" / "2").exists()

    assert not run_cli(*command, *to_gin_flags("STEPS=805"))
    assert "On the new target" in capsys.readouterr().out


def test_extended_run_matches_uninterrupted_run_and_keeps_float32(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train_run(None, *SHORT, "STEPS=33")  # It ends inside an execution of several steps.
    assert run.metrics["adapted"]["step"] == 33
    # As on a processor that has bfloat16.
    monkeypatch.setattr(
        "muda_tf.stages.job.select_precision", lambda s: "mixed_bfloat16" if s == "auto" else s
    )
    assert train_run(None, *SHORT, "Recipe.precision='auto'").path == run.path
    assert_same_arrays(load_state(run.path), load_state(finished))
    assert run.manifest["precision"] == "float32"
    with pytest.raises(UserError, match="at step 80"):
        train_run(run.path, *SHORT, "STEPS=30")


def test_run_identity_is_stable_when_release_adds_setting(run):
    """Promotion recognises the run's previous export by that identity."""
    manifest = run.manifest
    del manifest["settings"]["MUDA.source_dropout"]
    run.manifest_file.write_text(json.dumps({**manifest, "identity": "original"}))
    assert train_run(run.path, *SHORT).identity == "original"


def test_written_config_reproduces_run(finished, tmp_path):
    train_run(tmp_path, config=finished / "config.gin")
    assert_same_arrays(load_state(tmp_path), load_state(finished))


def test_shuffled_scoring_labels_change_no_weight(finished, tmp_path):
    def shuffle_labels(task):
        labels = np.random.default_rng(0).permutation(task.target_test.labels)
        return dataclasses.replace(
            task, target_test=LabelledDomain(task.target_test.inputs, labels)
        )

    run_pipeline(load_short_config(shuffle_labels), RunDirectory(tmp_path), save_models=False)
    assert_same_arrays(load_state(tmp_path), load_state(finished))
    assert read_metrics(tmp_path)["adapted"]["target_accuracy"] < 0.6


def test_pipeline_rejects_directory_with_other_content(finished, tmp_path):
    with pytest.raises(UserError, match="BATCH_SIZE was 128 and is now 16"):
        train_run(finished, *SHORT, "BATCH_SIZE=16")
    config = load_short_config(lambda task: dataclasses.replace(task, target=task.target[:300]))
    with pytest.raises(UserError, match="target size was 500 and is now 300"):
        run_pipeline(config, RunDirectory(finished))
    with filelock.FileLock(finished / ".lock"), pytest.raises(UserError, match="Another process"):
        train_run(finished, *SHORT)
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(UserError, match="is not a run"):
        train_run(tmp_path, *SHORT)


@pytest.mark.parametrize("failing_name", ["latest.npz", "target.npz"])
def test_extension_preserves_results_when_disk_fills(failing_name, run, finished, monkeypatch):
    expected = {path: path.read_bytes() for path in run.path.glob("[!.]*.*")}
    savez = np.savez

    def save_or_fail(path, *args, **kwargs):
        if path.name != failing_name:
            return savez(path, *args, **kwargs)
        path.write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(np, "savez", save_or_fail)
        train_run(run.path, *SHORT, "STEPS=85")
    assert not list(run.path.rglob(".partial*"))
    train_run(run.path, *SHORT, save_models=True)
    assert {path: path.read_bytes() for path in expected} == expected
    if failing_name == "latest.npz":
        assert_same_arrays(load_state(run.path), load_state(finished))
    else:  # The checkpoint is at step 85, and the results of step 80 can still be rebuilt.
        run.model_file.unlink()
        train_run(run.path, *SHORT, save_models=True)
        assert run.history_file.read_bytes() == expected[run.history_file]
    np.testing.assert_array_equal(predict_points(run.path), predict_points(finished))


def test_corrupt_result_files_are_detected_and_rebuilt(run, finished):
    for path in run.references_file, run.model_file:
        zero_middle_bytes(path)
        with pytest.raises(UserError, match=f"{path.name}.*checksum. Repeat the run's command"):
            predict_points(run.path)
    run.class_names_file.write_text('["0"]')
    with pytest.raises(UserError, match="class_names.json: it does not list the classes"):
        _ = run.class_names
    train_run(run.path, *SHORT, save_models=True)
    np.testing.assert_array_equal(predict_points(run.path), predict_points(finished))


def test_checksums_cover_every_result_file(run):
    for path in [*run.result_files, run.history_file]:
        zero_middle_bytes(run.verify_file(path))
        with pytest.raises(UserError, match="checksum"):
            run.verify_file(path)


def test_non_finite_loss_preserves_last_valid_checkpoint(tmp_path):
    with pytest.raises(UserError, match="finite"):
        train_run(tmp_path, *SHORT, "MUDA.weight=1e39")
    assert all(np.isfinite(array).all() for array in load_state(tmp_path))


SIGNALLED_SCRIPT = """
import json, os, signal, sys
import muda_tf
from muda_tf.training import datasets
from muda_tf.training.loop import CheckpointCallback

number, title, step, options = json.loads(sys.argv[1])
on_train_batch_end = CheckpointCallback.on_train_batch_end

def send_signal(self, batch, logs=None):
    if self.phase.title == title and self.phase.done + batch + 1 >= step:
        os.kill(os.getpid(), number)
    on_train_batch_end(self, batch, logs)

CheckpointCallback.on_train_batch_end = send_signal
datasets._MAX_TENSOR_BYTES = 0  # The prefetch threads then call Python, as they do for photos.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
muda_tf.adapt(**options)
"""


def test_signalled_script_exits_and_resumes_to_same_weights(digit_directories, tmp_path):
    options = {name: str(digit_directories / name) for name in ("source", "target")}
    bindings = ["PRETRAIN_STEPS=20", "STEPS=40", "BATCH_SIZE=8", "compact_network.width=2"]
    options |= {"gin": bindings, "export": False, "report": False}
    expected = muda_tf.adapt(output_dir=tmp_path / "uninterrupted", **options)
    options["output_dir"] = str(tmp_path / "run")
    for number, title, step, saved_steps in [
        (signal.SIGTERM, "Pre-training", 10, (10, 0)),
        (signal.SIGINT, "Adapting", 10, (20, 10)),
    ]:
        process = start_python("-c", SIGNALLED_SCRIPT, json.dumps([number, title, step, options]))
        try:
            errors = process.communicate(timeout=600)[1]
        finally:
            process.kill()
        assert process.returncode == -number, errors
        assert ("Traceback" in errors) == (number == signal.SIGINT)
        assert "same command to resume" in errors
        with np.load(tmp_path / "run" / "checkpoints" / "latest.npz") as arrays:
            counts = arrays["method/pretrain_steps_done/0"], arrays["method/steps_done/0"]
        assert tuple(map(int, counts)) == saved_steps
    # As after SIGKILL, a model of a later step than latest.npz's is on disk.
    shutil.copy(expected.path / "checkpoints" / "step-40.npz", tmp_path / "run" / "checkpoints")
    assert_same_arrays(load_state(muda_tf.adapt(**options).path), load_state(expected.path))


@pytest.mark.parametrize(
    "path",
    [r"C:\Users\new\table", "C:\\models\\", r"D:\xab", r"\\server\share\b", r"models\resnet"],
)
def test_binding_accepts_windows_path_as_typed_or_escaped(path):
    for literal in f'"{path}"', f"'{path}'", repr(path):
        config = load_config("office31", [f"BACKBONE={literal}"])
        assert config.settings["BACKBONE"] == repr(path)


@pytest.mark.parametrize("path", ['it\'s "a"', "caf\udce9", "a\xa0b"])
def test_binding_preserves_escapes_that_repr_writes(path):
    assert load_config("office31", [f"BACKBONE={path!r}"]).settings["BACKBONE"] == repr(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n", "config.gin: it is empty"), ("Recipe.seed = 0", "does not set Recipe.task, Recipe")],
)
def test_load_config_names_incomplete_file(text, message, tmp_path):
    (tmp_path / "config.gin").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "config.gin")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "nowhere.gin"], "No config 'nowhere.gin'"),
        (to_gin_flags("STEP=3"), "Did you mean STEPS?"),
        (to_gin_flags("MUDA.samples=3"), "samples"),
        (to_gin_flags("Nothing.x=3"), "Nothing"),
        (to_gin_flags("STEPS=many"), "needs quotes"),
        (to_gin_flags("STEPS='many'"), "must be an integer"),
        (to_gin_flags("STEPS=-1"), ">= 0"),
        (to_gin_flags("BATCH_SIZE=0"), "at least 2"),
        (to_gin_flags("MUDA.mc_samples=1"), ">= 2"),
        (to_gin_flags("Recipe.precision='int4'"), "precision"),
        (to_gin_flags("Recipe.network=@usps_network"), "do not match"),
        (to_gin_flags("Recipe.augment=@shift()"), "cannot be augmented"),
        (["--config", "quickstart", *to_gin_flags("Recipe.augment=@shift")], "parentheses"),
        (["--config", "usps_mnist"], "USPS was not found"),
        (["--config", "office31", *to_gin_flags("SOURCE='paris'")], "amazon, dslr, webcam"),
    ],
)
def test_train_prints_one_line_and_writes_nothing_for_invalid_setting(arguments, message, tmp_path):
    run = tmp_path / "run"
    error = run_cli(
        "train", "--config", "moons", "--output_dir", run, "--data_dir", tmp_path, *arguments
    )
    assert message in error and "\n" not in error and not run.exists()


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.gin")), ids=lambda path: path.stem
)
def test_packaged_config_accepts_common_macros(path):
    recipe = load_config(path, ["PRETRAIN_STEPS=3", "STEPS=5", "BATCH_SIZE=4"]).recipe
    assert (recipe.pretrain_steps, recipe.steps, recipe.batch_size) == (3, 5, 4)


def test_load_config_isolates_global_gin_state():
    before = gin.config_str()
    first, second = load_config("moons", ["MUDA.weight = 0.5"]), load_config("moons")
    assert (
        first.recipe.build(["a", "b"])[1].weight,
        second.recipe.build(["a", "b"])[1].weight,
    ) == (0.5, 1.0)
    assert gin.config_str() == before


def test_load_config_ignores_base_directory_on_search_path(tmp_path, monkeypatch):
    expected = load_config("base/adapt_photos", ["Recipe.task = @folders"]).text
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "common.gin").write_text("nonsense")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert load_config("base/adapt_photos", ["Recipe.task = @folders"]).text == expected


def test_balanced_batches_sample_classes_equally_with_a_fifth_target_labels():
    labels = np.repeat([0, 1], [180, 20])
    source = LabelledDomain(np.zeros((200, 2), "float32"), labels)
    target_train = LabelledDomain(np.ones((3, 2), "float32"), np.full(3, 2))
    task = TrainingData(["a", "b", "c"], source, source.inputs, target_train)
    recipe = load_config("moons", ["Recipe.balance_source = True", "BATCH_SIZE = 50"]).recipe
    datasets = TrainingDatasets(dataclasses.replace(recipe, pretrain_steps=0), task, None, 1)
    sampled_labels = np.concatenate([y for (_, y), _ in datasets.build_adaptation(0).take(9)])
    assert np.bincount(sampled_labels).tolist() == [180, 180, 90]
    assert all(2 not in y for _, y in datasets.build_pretraining(0).take(9).as_numpy_iterator())


def test_sweep_writes_table_and_resumes(tmp_path):
    command = ["sweep", "--config", "moons", "--methods", "muda", "source_only", "--seeds", 0, 1]
    assert not run_cli(*command, "--output_dir", tmp_path, *to_gin_flags(*SHORT))
    runs = [tmp_path / "moons" / "muda" / f"seed{seed}" for seed in (0, 1)]
    scores = [100 * read_metrics(run)["adapted"]["target_accuracy"] for run in runs]
    table = (tmp_path / "results.md").read_text()
    assert (
        f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}" in table and "SourceOnly" in table
    )
    assert not list(tmp_path.rglob("export")) and not list(tmp_path.rglob("report.html"))
    assert not run_cli(*command, "--output_dir", tmp_path, *to_gin_flags(*SHORT))
    assert (tmp_path / "results.md").read_text() == table
    assert "--seeds" in run_cli(*command, "--output_dir", tmp_path, *to_gin_flags("SEED=4"))


def test_sweep_table_lists_each_published_row_once(tmp_path):
    scores = {"source_only": {"target_accuracy": 0.7}, "adapted": {"target_accuracy": 0.8}}
    metrics = {"method": "SourceOnly", "seconds": 1, **scores}
    table = write_tables({Job("renamed", "SourceOnly", None, 0, "usps>mnist"): metrics}, tmp_path)
    assert table.count("63.4") == 1 and "70.0" in table and "80.0" in table


def test_manifest_metrics_and_checkpoints_keep_their_stored_keys(run):
    manifest_keys = "format_version framing precision settings data request data_policy identity"
    assert set(manifest_keys.split()) <= json.loads(run.manifest_file.read_text()).keys()
    with tarfile.open(ROOT / "tests" / "format2.tar.xz") as archive:
        expected = json.load(archive.extractfile("small/finished/metrics.json"))
    metrics = read_metrics(run.path)
    assert expected.keys() - {"earlier"} <= metrics.keys()
    for section in "verdict", "shipped", "source_only", "adapted":
        assert expected[section].keys() <= metrics[section].keys()
    with np.load(run.checkpoint_directory / "latest.npz") as arrays:
        assert {"method/steps_done/0", "classifier/kernel/0", "note"} <= set(arrays)
        assert json.loads(str(arrays["note"])).keys() == {"points", "seconds"}
