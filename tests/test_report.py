# ruff: noqa: F811  Imported fixtures are redefined as parameters.
import html
import re
import shutil
from typing import NamedTuple

import keras
import numpy as np
import pytest
from browser import get_page, page  # noqa: F401
from PIL import Image
from scipy.stats import binomtest

import muda_tf
from muda_tf.data.framing import Framing
from muda_tf.errors import UserError
from muda_tf.evaluation.grad_cam import grad_cam
from muda_tf.networks.model_files import load_keras_model
from muda_tf.report import write_report
from muda_tf.report.explanations import compute_explanations
from muda_tf.report.report_data import ReportData
from muda_tf.report.sections import build_sections
from muda_tf.stages.export import write_report_if_stale
from muda_tf.stages.report_samples import collect_label_issues, collect_unknown_groups
from muda_tf.storage.files import write_json
from muda_tf.storage.run_directory import RunDirectory

SPECIAL_NAMES = ["<script>", "$x_", "_$y_$", "long" * 30]
SPECIAL_FILE = '"><img src=x>\udcff.png'


class LabelIssue(NamedTuple):
    path: str
    label: str
    suggested_label: str
    score: float


@pytest.fixture(scope="module")
def photo_run(adapt_photos, tmp_path_factory):
    return adapt_photos(tmp_path_factory.mktemp("photos") / "run", ["Recipe.guard=False"])


def create_fake_run(path, template, class_count, selected, is_labelled):
    """Return a finished run over 8 x 8 images, with random predictions and `template`'s keys."""
    run, rng = RunDirectory(path), np.random.default_rng(0)
    names = [*SPECIAL_NAMES, *(f"class {i}" for i in range(len(SPECIAL_NAMES), class_count))]
    steps = {"source_only": 0, "adapted": 100} | ({"earlier": 75} if selected == "earlier" else {})
    metrics = template.metrics
    for model, step in steps.items():
        by_class = dict(zip(names, rng.random(class_count).tolist(), strict=True))
        metrics[model] = {**metrics["adapted"], "step": step, "class_mix": by_class}
        if is_labelled:
            metrics[model] |= {"target_accuracy": 0.5, "target_images": 700}
            metrics[model]["target_class_accuracy"] = by_class | {names[-1]: None}
    metrics["shipped"] |= {"model": selected, "step": steps[selected]}
    metrics["verdict"] |= {"status": "bad", "accuracy": 0.4, "low": 0.2, "high": 0.6}
    write_json(run.metrics_file, metrics | {"checksums": {}})
    write_json(run.class_names_file, names)
    write_json(run.history_file, [{"step": 50, "loss": 1.0}, {"step": 150, "loss": 0.5}])
    write_json(run.manifest_file, template.directory.manifest | {"data": {}})  # No digests.

    labels = np.arange(700) % (class_count - 1)  # The target lacks the last class.
    arrays = {"embedded_source_labels": labels[:20], "embedded_rows": np.arange(20)}
    arrays |= {"test_labels": labels} if is_labelled else {}
    for stage in ("before", "after"):
        for split in ("target", "test") if is_labelled else ("target",):
            arrays[f"{stage}_{split}_probabilities"] = rng.dirichlet([0.1] * class_count, 700)
            arrays[f"{stage}_{split}_uncertainty"] = rng.random(700)
        for domain in ("source", "target"):
            arrays[f"{stage}_{domain}_features"] = rng.random((20, 4))
    for prefix in ("uncertain", "explained", "novel"):
        arrays[f"{prefix}_rows"] = np.arange(2)
        arrays[f"{prefix}_images"] = rng.integers(0, 256, (2, 8, 8, 3), np.uint8)
        arrays[f"{prefix}_names"] = np.array([SPECIAL_FILE, "plain.png"])
    np.savez(run.report_samples_file, **arrays, novel_novelty=[0.9, 0], novel_unknown=[True, False])
    layers = [keras.layers.Conv2D(2, 3), keras.layers.Flatten(), keras.layers.Dense(class_count)]
    for file in (run.model_file, run.source_only_file):
        keras.Sequential([keras.Input((8, 8, 3)), *layers]).save(file)
    return run


def update_samples(run, **changes):
    """Replace arrays of evidence.npz, and remove those that are given as None."""
    arrays = run.read_arrays(run.report_samples_file) | changes
    np.savez(run.report_samples_file, **{k: v for k, v in arrays.items() if v is not None})
    write_json(run.metrics_file, run.metrics | {"checksums": {}})


def get_section(run, title, model=None):
    return next(s for s in build_sections(ReportData(run, model)) if s.title == title)


@pytest.fixture(scope="module")
def large_run(tmp_path_factory, photo_run, photo_directories):
    run = create_fake_run(tmp_path_factory.mktemp("large"), photo_run, 345, "earlier", True)
    issue = LabelIssue(str(photo_directories / "source/red/0.png"), *SPECIAL_NAMES[:2], 0.9)
    update_samples(run, **collect_label_issues([issue], Framing(8)))
    write_report(run)
    return run


@pytest.fixture
def rejected_run(tmp_path, photo_run, skip_rendering):
    return create_fake_run(tmp_path / "run", photo_run, 5, "source_only", is_labelled=False)


def test_report_names_an_earlier_checkpoint_by_its_step(large_run):
    text = large_run.report_file.read_text()
    assert text.index("Verdict: bad") < text.index("<table>")
    assert "Step 75 (selected), by domain" in text and "Adapted, by domain" not in text


def test_report_of_a_rejected_unlabelled_run_has_one_model_and_no_stale_figure(rejected_run):
    rejected_run.figures_directory.mkdir()
    for name in ("confusion_after.png", "unknown_group_3.png", "user_file.png"):
        (rejected_run.figures_directory / name).touch()
    assert "Target accuracy" not in write_report(rejected_run).read_text()
    assert {path.stem for path in rejected_run.figures_directory.iterdir()} == {
        *("training", "uncertainty", "class_mix", "uncertain_images", "novel_images", "grad_cam"),
        *("embedding_domains_before", "embedding_classes_before", "user_file"),
    }


def test_report_without_source_images_history_or_estimate_is_not_styled_as_good(rejected_run):
    metrics = rejected_run.metrics
    metrics["verdict"] |= {"status": "unsure", "accuracy": None, "low": None, "high": None}
    metrics["verdict"]["has_evidence"] = False  # As migrated from format 1.
    for model in ("source_only", "adapted"):
        metrics[model] |= {"source_accuracy": None, "source_images": 0}
    write_json(rejected_run.metrics_file, metrics)
    write_json(rejected_run.history_file, [])
    update_samples(rejected_run, before_source_features=None, after_source_features=None)
    text = write_report(rejected_run).read_text()
    assert 'class="verdict unsure"' in text and not re.search(r"\b(None|nan)\b[%<]", text)
    assert re.findall("<h2>(.*)</h2>", text) == ["Unknown images", "Classes", "Images", "Training"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("manifest.json", None),
        ("metrics.json", None),
        ("metrics.json", "{}"),
        ("history.json", "[1]"),
        ("evidence.npz", "truncated"),
    ],
)
def test_write_report_raises_user_error_for_a_missing_or_damaged_file(rejected_run, name, content):
    (rejected_run.path / name).unlink()
    if content:
        (rejected_run.path / name).write_text(content)
    with pytest.raises(UserError, match=re.escape(str(rejected_run.path))):
        write_report(rejected_run)


def test_report_failure_is_logged_and_keeps_the_model(rejected_run, caplog):
    model = rejected_run.model_file.read_bytes()
    rejected_run.report_samples_file.write_text("truncated")
    write_report_if_stale(muda_tf.Run(rejected_run))
    assert "The report failed" in caplog.text
    assert rejected_run.model_file.read_bytes() == model


def test_report_shows_each_unknown_group_with_its_own_images(rejected_run, photo_directories):
    paths = np.array(sorted(map(str, photo_directories.glob("target/*/*.png"))), object)[:55]
    colours = np.array([np.asarray(Image.open(path)).mean(axis=(0, 1)) for path in paths])
    outputs = {"embedding": colours, "unknown": np.array(["/green/" not in p for p in paths])}
    update_samples(rejected_run, **collect_unknown_groups(paths, Framing(8), outputs))
    section = get_section(rejected_run, "Unknown images")
    for figure, name, size, channel in zip(
        section.figures, ("blue", "red"), (20, 15), (2, 0), strict=False
    ):
        title = figure.caption.split(":")[0]
        assert figure.caption.startswith(f"{title}: {size} images.")
        drawn = [image.get_array().mean(axis=(0, 1)) for image in figure.figure.axes[0].images]
        assert np.argmax(drawn, axis=1).tolist() == [channel] * 8
        assert sum(f" {name}/" in file for file, group in section.table.rows if group == title) == 8
    assert len(section.figures) == 3


def test_report_shows_the_first_label_issues_and_counts_all(rejected_run, photo_directories):
    paths = sorted(map(str, photo_directories.glob("source/*/*.png")))[:30]
    issues = [LabelIssue(path, "$x_", "<script>", 1 - i / 100) for i, path in enumerate(paths)]
    update_samples(rejected_run, **collect_label_issues(issues, Framing(8)))
    section = get_section(rejected_run, "Source labels")
    assert section.text.startswith("30 source images")
    assert section.table.rows[1] == ["#1 blue/0.png", "$x_", "<script>", "1.00"]
    assert len(section.figures[0].figure.axes[0].images) == len(section.table.rows) - 1 == 24
    assert collect_label_issues([], Framing(8)) == {}


def test_report_gives_precision_and_recall_with_wilson_intervals(tmp_path, photo_run):
    run = create_fake_run(tmp_path, photo_run, 5, "adapted", is_labelled=True)
    labels = np.arange(700) % 4
    predicted = np.where((labels == 1) & (np.arange(700) < 200), 0, labels)
    update_samples(run, after_test_probabilities=np.eye(5)[predicted])
    rows = get_section(run, "Errors").table.rows
    for cell, correct, count in (rows[1][1], 175, 225), (rows[2][2], 125, 175):
        low, high = binomtest(correct, count).proportion_ci(method="wilson")
        assert cell == f"{correct / count:.1%} ({correct} of {count}; {100 * low:.0f}-{high:.0%})"
    assert rows[0] == ["Class", "Precision", "Recall"] and rows[5] == ["class 4", "–", "–"]


def test_proxy_a_distance_is_shown_only_for_unaligned_features(photo_run):
    before, after, *_ = get_section(photo_run.directory, "Features", photo_run.model).figures
    assert float(before.figure.axes[0].get_title().split()[-1]) > 0.5
    assert after.figure.axes[0].get_title() == "" and "by construction" in after.caption


def test_grad_cam_through_a_shared_encoder_matches_each_saved_model(photo_run):
    data = ReportData(photo_run.directory, photo_run.model)
    assert "before_explained_gradients" in data.arrays
    for source_only, actual in zip((True, False), compute_explanations(data).values(), strict=True):
        model = load_keras_model(photo_run.directory, source_only)
        expected = grad_cam(model, data.arrays["explained_images"], actual.classes).heatmaps
        assert expected.any()
        np.testing.assert_allclose(actual.heatmaps, expected, atol=0.05)


def test_moons_report_shows_the_boundaries_of_the_saved_models(tmp_path, skip_rendering):
    settings = ["PRETRAIN_STEPS = 30", "STEPS = 20", "Recipe.snapshots = 2", "Recipe.guard = False"]
    run = muda_tf.train("moons", tmp_path, gin=settings, export=False, report=False).directory
    shutil.rmtree(run.checkpoint_directory)
    arrays = run.read_arrays(run.report_samples_file)
    assert arrays["boundary_steps"].tolist() == [0, 10, 20] and not arrays["after_is_aligned"]
    for frame, source_only in ((0, True), (-1, False)):
        expected = keras.ops.softmax(load_keras_model(run, source_only)(arrays["boundary_grid"][7]))
        np.testing.assert_allclose(arrays["boundary_frames"][frame, 7], expected, atol=1e-5)
    assert arrays["boundary_samples"].std(axis=0).min() > 0

    suffixes = "_features", "embedded_rows", "embedded_source_labels", "source_points"
    update_samples(run, **{k: v[:20] for k, v in arrays.items() if k.endswith(suffixes)})
    text = html.unescape(write_report(run).read_text())
    assert f"{run.metrics['adapted']['target_accuracy']:.1%}" in text
    with Image.open(run.figures_directory / "boundary_animation.gif") as animation:
        assert animation.n_frames == 3


@pytest.mark.parametrize("page", ["phone"], indirect=True)
def test_report_is_self_contained_and_fits_a_phone(large_run, page):
    page.goto(large_run.report_file.as_uri())
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("script").count() == 0
    are_loaded = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
    assert are_loaded == [True] * len(list(large_run.figures_directory.iterdir()))
    expected = {*SPECIAL_NAMES, "class 344", '#1 "><img src=x>\\udcff.png'}
    assert expected <= set(page.locator("tbody th").all_text_contents())
