"""The drift tests, on simulated embeddings and on digit pixels."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.special import softmax
from sklearn.datasets import load_digits

from muda_cli.drift import print_result
from muda_tf import Framing, UserError
from muda_tf.evaluation.drift import detect_drift
from muda_tf.evaluation.image_statistics import StreamSampler, measure_images
from muda_tf.evaluation.result import PredictionResult
from muda_tf.evaluation.target_sample import TargetSample

MEANS = np.random.default_rng(0).normal(size=(5, 40))
TEST_NAMES = "look", "class_mix", "unknown", "image_quality", "unreadable"


def create_result(embeddings, probabilities, unknown=False, unreadable_count=0):
    outputs = {"probabilities": probabilities, "unknown": unknown, "embedding": embeddings}
    errors = [""] * len(embeddings) + ["empty file"] * unreadable_count
    paths = [f"{index}.png" for index in range(len(errors))]
    names = list(map(str, range(probabilities.shape[1])))
    return PredictionResult.from_outputs(names, outputs, paths, errors, [()] * len(errors))


def simulate_result(rng, count, prior=(0.25, 0.25, 0.25, 0.25, 0), shift=0.0, **options):
    """The fifth class is unknown."""
    labels = rng.choice(5, count, p=prior)
    embeddings = MEANS[labels] + 0.5 * rng.normal(size=(count, 40)) + shift
    return create_result(embeddings, softmax(embeddings @ MEANS[:4].T, 1), labels == 4, **options)


def to_target_sample(result, statistics=None):
    paths = np.array(result.paths)
    outputs = result.embeddings, result.probabilities, result.novelty, result.unknown
    return TargetSample(paths, paths, np.zeros(len(result), bool), *outputs, statistics)


def list_changes(drift):
    return {name for name in TEST_NAMES if (getattr(drift, name) or {}).get("changed")}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, set()),
        ({"prior": (0.7, 0.1, 0.1, 0.1, 0)}, {"class_mix"}),
        ({"prior": (0.2,) * 5}, {"unknown"}),
        ({"shift": 0.4}, {"look"}),
    ],
)
def test_detect_drift_identifies_kind_of_change(change, expected):
    rng, outcomes = np.random.default_rng(3), []
    for _ in range(20):
        target = to_target_sample(simulate_result(rng, 300))
        outcomes.append(list_changes(detect_drift(target, simulate_result(rng, 100, **change))))
    assert outcomes.count(expected) >= 19


@pytest.mark.parametrize("frame_count", [2, 5])
def test_detect_drift_limits_false_alarms_with_near_duplicates(frame_count):
    digits, rng, alarm_count = load_digits(), np.random.default_rng(0), 0

    def create_frames(scenes):
        rows = np.repeat(scenes, frame_count)
        pixels = digits.data[rows] + rng.normal(0, 0.5, (len(rows), 64))
        return create_result(pixels, np.eye(10)[digits.target[rows]])

    for _ in range(20):
        scenes = rng.permutation(len(digits.data))[: 400 // frame_count]
        old, new = map(create_frames, np.split(scenes, [300 // frame_count]))
        drift = detect_drift(to_target_sample(old), new)
        alarm_count += drift.drifted
        assert drift.effective_images <= 100 // frame_count
    assert alarm_count <= 1


def test_detect_drift_flags_frozen_camera():
    rng = np.random.default_rng(0)
    frames = create_result(np.ones((50, 40)), np.eye(4)[[0] * 50])
    assert "look" in list_changes(detect_drift(to_target_sample(simulate_result(rng, 300)), frames))


def test_detect_drift_reports_unreadable_files(capsys):
    rng = np.random.default_rng(0)
    target = to_target_sample(simulate_result(rng, 300))
    many, one = (
        detect_drift(target, simulate_result(rng, 42, unreadable_count=n)) for n in (400, 1)
    )
    assert many.drifted and list_changes(many) == {"unreadable"}
    assert not one.drifted and "unreadable" in one.advice
    print_result(many)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("400 (90%)", "Covariate shift", "not tested"))
    assert json.loads(json.dumps(dataclasses.asdict(many)))["image_quality"] is None
    with pytest.raises(UserError, match="not 2. 400 files cannot be read"):
        detect_drift(target, simulate_result(rng, 2, unreadable_count=400))


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda images: images, []),
        (
            lambda images: ndimage.gaussian_filter(images, 1.5, axes=(1, 2)),
            ["sharpness", "contrast"],
        ),
        (lambda images: images // 2 + 64, ["contrast"]),
    ],
)
def test_detect_drift_finds_quality_loss_with_unchanged_embeddings(transform, expected):
    rng, framing = np.random.default_rng(0), Framing(16, 1)
    old, new = rng.integers(0, 256, (2, 60, 16, 16, 1), np.uint8)
    target = to_target_sample(simulate_result(rng, 60), measure_images(old, framing))
    drift = detect_drift(target, simulate_result(rng, 60), measure_images(transform(new), framing))
    assert [n for n in ("sharpness", "contrast") if drift.image_quality[n]["changed"]] == expected
    assert drift.drifted == bool(expected)


def test_stream_sampler_measures_uniform_sample_of_files_and_arrays(tmp_path):
    framing = Framing(8, 1)
    images = np.random.default_rng(0).integers(0, 256, (600, 8, 8, 3), np.uint8)
    sampler = StreamSampler(framing)
    assert len(list(sampler.observe(iter(images)))) == 600
    statistics = sampler.measure()
    rows = np.flatnonzero(~np.isnan(statistics[:, 0]))
    assert len(rows) == 200 and 250 < rows.mean() < 350
    Image.fromarray(images[rows[0]]).save(tmp_path / "a.png")
    from_files = measure_images([str(tmp_path / "a.png"), str(tmp_path / "absent.png")], framing)
    np.testing.assert_allclose(from_files, [statistics[rows[0]], [np.nan] * 2])
