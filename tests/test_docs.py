import csv
import re
import shlex

from helpers import ROOT, run_cli, to_gin_flags, write_labels

import muda_tf


def test_the_library_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S):
        exec(example, names)
    assert (names["probabilities"].argmax(1) == names["y"]).mean() > 0.7
    assert all((tmp_path / name).exists() for name in ("adapted.keras", "best.keras", "export/1"))


def test_the_walkthrough_runs(digit_directories, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, domain in (
        ("labelled", "source"),
        ("unlabelled", "target"),
        ("new_images", "target"),
    ):
        (tmp_path / name).symlink_to(digit_directories / domain)
    short = to_gin_flags(
        "PRETRAIN_STEPS=80", "STEPS=20", "BATCH_SIZE=16", "compact_network.width=8"
    )
    for line in re.findall(r"^    muda (.*)", (ROOT / "docs/walkthrough.md").read_text(), re.M):
        words = shlex.split(line)
        if "--labels" in words:  # As the page says, with the command that `suggest` printed.
            words = shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]
            write_labels(tmp_path / "labels.csv")
        elif words[0] == "adapt":
            words += short
        assert not run_cli(*words, *["--noexport"] * (words[0] == "adapt")), line
    labels = list(csv.DictReader((tmp_path / "run-round2/target_labels_used.csv").open()))
    measured = muda_tf.load("run-round2").metrics["verdict"]["measured"] or {"images": 0}
    assert len(labels) == 30
    assert measured["images"] == sum(row["purpose"] == "measure" for row in labels)
    assert len(list(csv.DictReader((tmp_path / "predictions.csv").open()))) == 80


def test_links_have_existing_targets():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            assert (page.parent / file).exists(), f"{page.name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", (page.parent / file).read_text("utf-8"), re.M)
                assert anchor in [title.lower().replace(" ", "-") for title in titles]
