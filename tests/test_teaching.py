"""`adapt` with a teacher: the tiny SigLIP, whose text embeddings these tests supply."""

import csv
import shutil

import numpy as np
import pytest

import muda_tf
from muda_tf.backbones.siglip import SigLIP
from muda_tf.data.batches import resize_all
from muda_tf.data.task import to_path_array
from muda_tf.estimators.neighbours import normalize_rows
from muda_tf.stages.teach import create_prompt

STEPS = ["STEPS=30", "MUDA.warmup_steps=10", "Recipe.learning_rate=0.01"]


@pytest.fixture
def prompts(photo_directories, monkeypatch):
    """Embed a prompt as the mean source image of the colour that it names, and record it."""
    seen = []

    def embed_texts(self, texts):
        seen.extend(texts)
        means = {}
        for directory in (photo_directories / "source").iterdir():
            pixels = resize_all(to_path_array(list(map(str, directory.iterdir()))), self.framing)
            means[directory.name] = normalize_rows(self.encode(pixels)).mean(axis=0)
        return np.stack([next(v for name, v in means.items() if name in text) for text in texts])

    monkeypatch.setattr(SigLIP, "embed_texts", embed_texts)
    return seen


@pytest.mark.parametrize(
    ("name", "words"),
    [("001.SeaLake", "Sea Lake"), ("bell__pepper", "bell pepper"), ("42", "42"), ("猫", "猫")],
)
def test_prompt_spells_a_class_name_as_words(name, words):
    assert create_prompt(name) == f"a photo of a {words}."


def test_class_names_and_descriptions_need_no_source(
    adapt_photos, photo_directories, prompts, tmp_path
):
    descriptions = tmp_path / "descriptions.csv"
    descriptions.write_text("class;description\nNG;it's 100% blue\n")
    options = {
        "source": None,
        "class_names": ["red", "green", "NG"],
        "class_descriptions": descriptions,
    }
    run = adapt_photos(tmp_path / "run", STEPS, **options)
    assert prompts == ["a photo of a red.", "a photo of a green.", "it's 100% blue"]
    for directory, name in ("red", "red"), ("blue", "NG"):
        assert run.predict(photo_directories / "later" / directory).labels.count(name) >= 18
    assert run.metrics["verdict"]["status"] == "unsure"
    assert "--class_descriptions" in run.next_round() and "--source" not in run.next_round()


def test_a_new_label_adds_a_class_and_a_wrong_source_label_is_listed(
    adapt_photos, photo_directories, prompts, tmp_path, monkeypatch, skip_rendering
):
    source = shutil.copytree(
        photo_directories / "source", tmp_path / "source", ignore=lambda *_: ["blue"]
    )
    (source / "red" / "0.png").rename(source / "green" / "misfiled.png")
    labels = tmp_path / "labels.csv"
    rows = (
        f"{photo_directories}/target/{name}/{i}.png,{name}\n"
        for name in ("blue", "red")
        for i in range(4)
    )
    labels.write_text("path,label\n" + "".join(rows))
    run = adapt_photos(tmp_path / "run", STEPS, source=source, labels=labels)
    assert run.class_names == ["green", "red", "blue"]
    assert run.evaluate(photo_directories / "later")["accuracy"] > 0.9
    assert run.metrics["source_only"]["class_mix"]["blue"] < 0.1
    issue = next(csv.DictReader(run.directory.label_issues_file.read_text().splitlines()))
    assert issue["path"].endswith("misfiled.png") and issue["suggested_label"] == "red"
    assert "misfiled.png" in run.report().read_text()

    monkeypatch.setattr("muda_tf.stages.teach.SigLIP", None)  # An extended run reads its teacher.
    wrong = tmp_path / "wrong.csv"
    rows = [f"{path},green\n" for path in photo_directories.glob("target/*/*")]
    rows += [f"{path},none of these\n" for path in photo_directories.glob("later/red/*")]
    wrong.write_text("".join(rows))
    run = adapt_photos(
        run.path, [*STEPS, "STEPS=35"], source=source, labels=labels, target_labels=wrong
    )
    verdict = run.metrics["verdict"]
    assert verdict["status"] == "bad" and verdict["without_scoring_labels"]["accuracy"] > 0.7
    # The 8 training labels are left out, and an unflagged image of no class is an error.
    assert verdict["measured"]["images"] == 60 - 8 + 20 and verdict["measured"]["correct"] < 30
    assert run.metrics["adapted"]["confidence"] > 0.7

    wrong.write_text("".join(rows[:-5]))  # Only the labels of no class change.
    run = adapt_photos(
        run.path, [*STEPS, "STEPS=35"], source=source, labels=labels, target_labels=wrong
    )
    assert run.metrics["verdict"]["measured"]["images"] == 60 - 8 + 15


def test_class_names_alone_are_refused_without_a_teacher(adapt_photos, tmp_path):
    with pytest.raises(muda_tf.UserError, match="needs source images"):
        adapt_photos(tmp_path / "run", ["TEACHER=None"], source=None, class_names=["a", "b"])
