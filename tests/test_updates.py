"""Labels follow an image's content across updates and labelling rounds."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from muda_tf.data.framing import Framing
from muda_tf.data.index import build_index
from muda_tf.data.loader import ImageLoader
from muda_tf.data.splitting import build_task
from muda_tf.errors import UserError
from muda_tf.stages import store_images as store_stage
from muda_tf.stages.index import IndexedTask
from muda_tf.storage import schemas
from muda_tf.storage.arguments import AdaptArguments
from muda_tf.storage.files import write_json
from muda_tf.storage.run_directory import RunDirectory

LABELS = {0: "cat", 1: "dog", 2: "cat"}
EXPECTED = {10: "cat", 11: "dog", 12: "cat"}


def write_images(directory, first_value, count=6):
    """Write uniform images, each of which is identified by its pixel value."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        Image.new("L", (8, 8), first_value + index).save(f"{directory}/{index}.png")


def write_annotations(labels, purpose="", mtime=None):
    rows = (f"inbox/{index}.png,{name},{purpose}\n" for index, name in labels.items())
    Path("labels.csv").write_text("path,label,purpose\n" + "".join(rows))
    if mtime is not None:
        os.utime("labels.csv", (mtime, mtime))


def read_values(paths):
    return [Image.open(path).getpixel((0, 0)) for path in paths]


def read_training_labels(task):
    labels = [task.class_names[label] for label in task.target_train.labels]
    return dict(zip(read_values(task.target_train.inputs), labels, strict=True))


def create_run(name, labels=None, update=None, target="inbox"):
    """Index and store the images as `adapt` does, without training. Return the task."""
    run, loader = RunDirectory(Path(name)), ImageLoader()
    label_files = [os.path.abspath(labels)] if labels else []
    arguments = AdaptArguments([os.path.abspath("source")], [os.path.abspath(target)], label_files)
    arguments = arguments.merge_previous_run(RunDirectory(Path(update))) if update else arguments
    arguments = arguments.with_output_directory(run)
    index = build_index(Path(), 0, **arguments.get_index_arguments())
    loader.validate(index.paths, None)
    task = build_task(index, loader.pixel_hashes, loader.errors, seed=0)
    request = schemas.ARGUMENTS.dump(arguments)
    write_json(run.manifest_file, {"format_version": schemas.FORMAT_VERSION, "request": request})
    job = SimpleNamespace(data=index, loader=loader, network=SimpleNamespace(framing=Framing(8)))
    store_stage.store_images(job, IndexedTask(task, loader.pixel_hashes, loader.errors), run)
    return task


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images("source/cat", 200)
    write_images("source/dog", 220)
    write_images("inbox", 10)
    write_annotations(LABELS)


@pytest.mark.parametrize("labels", [None, "labels.csv"])
def test_update_trains_on_original_images_after_files_are_replaced(labels):
    create_run("run", "labels.csv")
    write_images("inbox", 30)
    task = create_run("update", labels, update="run")
    assert read_training_labels(task) == EXPECTED and task.is_previous_label.all()
    assert read_values(task.target) == list(range(30, 36))
    assert read_values(task.previous_targets) == list(range(10, 16))


def test_second_update_needs_no_file_of_first_run():
    create_run("run", "labels.csv")
    write_images("february", 30)
    create_run("update", update="run", target="february")
    for directory in "inbox", "february", "run":
        shutil.rmtree(directory)
    write_images("inbox", 50)
    task = create_run("second", "labels.csv", update="update")
    assert read_training_labels(task) == EXPECTED
    os.remove("labels.csv")
    task = create_run("third", update="update")
    assert read_training_labels(task) == EXPECTED
    assert sorted(read_values(task.previous_targets)) == [*range(10, 16), *range(30, 36)]


def test_update_applies_corrected_label_to_unchanged_image():
    create_run("run", "labels.csv")
    write_annotations({0: "dog"})
    task = create_run("update", "labels.csv", update="run")
    assert read_training_labels(task) == EXPECTED | {10: "dog"}
    assert len(task.target_train.labels) == 3 and task.previous_targets is None


def test_update_applies_new_label_to_replacement_image():
    create_run("run", "labels.csv")
    write_images("inbox", 30)
    write_annotations({0: "dog", 4: "cat"}, "teach")
    task = create_run("update", "labels.csv", update="run")
    assert read_training_labels(task) == EXPECTED | {30: "dog", 34: "cat"}


@pytest.mark.parametrize(("name", "update"), [("run-round2", None), ("update", "run")])
def test_suggested_labels_apply_to_suggested_images_after_replacement(name, update):
    create_run("run")
    write_annotations(LABELS, "teach", mtime=1)
    write_images("inbox", 30)
    assert read_training_labels(create_run(name, "labels.csv", update)) == EXPECTED


def test_next_round_keeps_labels_of_replaced_and_deleted_files():
    create_run("run-round2", "labels.csv")
    write_images("inbox", 30, count=1)
    os.remove("inbox/1.png")
    assert read_training_labels(create_run("run-round3", "labels.csv")) == EXPECTED


def test_update_rejects_label_that_may_be_of_either_image():
    create_run("run")
    write_annotations(LABELS, mtime=1)
    write_images("inbox", 30)
    with pytest.raises(UserError, match="0.png has changed since .*save that file again"):
        create_run("update", "labels.csv", update="run")


def test_corrupt_copy_is_rebuilt_or_else_ignored(caplog):
    def corrupt_copy():
        (path,) = (p for p in Path("run/images").glob("*.png") if read_values([p]) == [10])
        shutil.copy("source/dog/0.png", path)

    create_run("run", "labels.csv")
    corrupt_copy()
    create_run("run", "labels.csv")
    write_images("inbox", 30)
    assert read_training_labels(create_run("first", update="run")) == EXPECTED
    corrupt_copy()
    assert read_training_labels(create_run("second", update="run")) == {11: "dog", 12: "cat"}
    assert "Ignoring 1 labels" in caplog.text


def test_store_bounds_unlabelled_copies_and_keeps_labelled_ones_verbatim(monkeypatch):
    monkeypatch.setattr(store_stage, "_MAX_SAMPLE_SIZE", 2)
    rng = np.random.default_rng(0)
    for index in range(6):
        Image.fromarray(rng.integers(0, 256, (300, 600), np.uint8)).save(f"inbox/{index}.png")
    write_annotations({0: "cat"})
    create_run("run", "labels.csv")
    (verbatim,) = Path("run/images").glob("*.png")
    assert verbatim.read_bytes() == Path("inbox/0.png").read_bytes()
    assert [Image.open(path).size for path in Path("run/images").glob("*.jpg")] == [(512, 256)] * 2
    assert create_run("update", update="run").previous_targets is None
