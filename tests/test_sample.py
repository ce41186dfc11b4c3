"""The limit on the images of each domain."""

import dataclasses
import shutil

import numpy as np
import pytest

from muda_tf.data.index import DatasetIndex
from muda_tf.data.task import LabelledDomain, to_path_array
from muda_tf.stages import sample
from muda_tf.stages.sample import sample_index, select_limit


def create_index(class_sizes, target_size=1000, **fields):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(class_sizes)), class_sizes))
    source = LabelledDomain(to_path_array([f"{c}/{i}" for i, c in enumerate(labels)]), labels)
    target = to_path_array([f"target/{index:04}" for index in range(target_size)])
    return DatasetIndex(list(map(str, range(len(class_sizes)))), source, target, **fields)


def label_paths(paths):
    return LabelledDomain(paths, np.zeros(len(paths), int))


@pytest.mark.parametrize(
    ("limit", "expected"), [(100, [39, 1, 40, 20]), (2, [1, 1, 1, 1]), (2000, [500, 1, 900, 20])]
)
def test_sample_index_keeps_rare_source_classes(limit, expected):
    source = sample_index(create_index([500, 1, 900, 20]), limit).source
    assert np.bincount(source.labels).tolist() == expected
    assert [int(path.partition("/")[0]) for path in source.inputs] == source.labels.tolist()


def test_sample_index_draws_uniformly_and_keeps_labelled_target_images():
    index = create_index([5, 5], previous_targets=[f"previous/{i}" for i in range(500)])
    plain = sample_index(index, 200)
    assert len(plain.target) == len(plain.previous_targets) == 200
    assert 80 < np.isin(plain.target, index.target[:500]).sum() < 120
    labelled = label_paths(index.target[:30])
    target = sample_index(dataclasses.replace(index, target_validation=labelled), 200).target
    assert set(target) == {*plain.target, *labelled.inputs}


def test_sample_index_scores_the_sampled_target_without_depending_on_scoring_labels():
    index = create_index([5, 5])
    scored = sample_index(
        dataclasses.replace(index, target_test=label_paths(index.target[::-1])), 50
    )
    assert list(scored.target) == list(sample_index(index, 50).target)
    assert set(scored.target_test.inputs) == set(scored.target)


def test_select_limit_sets_nothing_within_the_limit():
    assert select_limit(create_index([5, 5], 20_000), is_frozen=True) == {}
    index = create_index([5, 5], 20_001)
    assert select_limit(index, is_frozen=True) == {"Recipe.max_images_per_domain": 20_000}
    assert select_limit(index, is_frozen=False) == {}


def test_adapt_reads_only_the_sample_and_keeps_its_limit(
    adapt_photos, photo_directories, tmp_path, monkeypatch, skip_training
):
    skip_training()
    target = shutil.copytree(photo_directories / "target", tmp_path / "target")
    paths = to_path_array(sorted(map(str, target.rglob("*.png"))))
    kept = sample_index(dataclasses.replace(create_index([5, 5]), target=paths), 30).target
    for path in set(paths) - set(kept):
        open(path, "w").close()  # Reading it would add it to skipped.csv.
    monkeypatch.setattr(sample, "MAX_IMAGES_TO_ENCODE", 30)
    run = adapt_photos(tmp_path / "run", target=target)
    manifest = run.directory.manifest
    assert manifest["settings"]["Recipe.max_images_per_domain"] == "30"
    assert manifest["data"]["target size"] == 30 and not run.directory.skipped_file.exists()
    assert manifest["data"]["source size"] + manifest["data"]["held-out source size"] == 30
    monkeypatch.setattr(sample, "MAX_IMAGES_TO_ENCODE", 10)
    assert (
        adapt_photos(tmp_path / "run", target=target).directory.manifest["data"] == manifest["data"]
    )
