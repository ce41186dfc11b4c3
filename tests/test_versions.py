"""Version metadata, checksums, rollback and the refusal of URLs, on placeholder files."""

import argparse
import datetime
import json
from pathlib import Path

import pytest

import muda_tf
from muda_cli import versions as versions_command
from muda_tf import UserError
from muda_tf.serving import versions
from muda_tf.storage.files import require_local_paths


def create_version(base_path, number, class_names=("cat", "dog")):
    version = base_path / str(number)
    (version / "variables").mkdir(parents=True)
    (version / "variables" / "data").write_bytes(bytes([number]) * 100)
    origin = versions.describe_origin(None, base_path)
    versions.write_metadata(version, class_names=list(class_names), **origin)
    return version


def create_format_2_version(base_path, number):
    metadata = base_path / str(number) / "assets.extra"
    metadata.mkdir(parents=True)
    (metadata / "trained_on.json").write_text('["abc"]')
    (metadata / "file_sizes.json").write_text(json.dumps({"assets.extra/trained_on.json": 7}))
    return metadata.parent


@pytest.mark.parametrize(
    "name", ["variables/data", "assets.extra/class_names.json", "assets.extra/checksums.json"]
)
def test_is_intact_detects_overwritten_and_deleted_files(tmp_path, name):
    version = create_version(tmp_path, 1)
    assert versions.is_intact(version)
    content = (version / name).read_bytes()
    (version / name).write_bytes(content[:6] + b"x" + content[7:])
    assert not versions.is_intact(version)
    (version / name).unlink()
    assert not versions.is_intact(version) and muda_tf.versions(tmp_path)[0].is_damaged


def test_assigned_class_names_survive_rollback_and_damage(tmp_path):
    create_version(tmp_path, 1)
    create_version(tmp_path, 2, ["cat", "dog", "emu"])
    copy = versions.roll_back(tmp_path, 1)
    assert versions.read_assigned_class_names(tmp_path) == ["cat", "dog", "emu"]
    (copy / "assets.extra" / "class_names.json").write_text('["cot", "dog"]')
    assert versions.read_assigned_class_names(tmp_path) == ["cat", "dog", "emu"]


def test_versions_command_lists_old_and_new_versions_and_rolls_back(tmp_path, capsys):
    assert versions.find_training_hashes(create_format_2_version(tmp_path, 9)) == {"abc"}
    assert versions.find_training_hashes(create_version(tmp_path, 10)) is None
    old, new = muda_tf.versions(tmp_path)
    assert (old.date, old.run, old.verdict, old.is_served) == (None, None, None, False)
    assert new.is_served and datetime.datetime.fromisoformat(new.date).tzinfo
    assert old.rollback_command == f"muda versions {tmp_path} --rollback 9"
    versions_command.run(argparse.Namespace(base_path=tmp_path, rollback=9))
    assert "served, rollback to 9" in capsys.readouterr().out
    assert versions.is_intact(tmp_path / "11") and not list(tmp_path.glob("11/*/trained_on.json"))


def test_roll_back_rejects_served_absent_and_damaged_versions(tmp_path):
    with pytest.raises(UserError, match="no numbered version"):
        muda_tf.versions(tmp_path)
    (create_version(tmp_path, 1) / "variables" / "data").write_bytes(bytes(100))
    create_version(tmp_path, 2)
    for number, message in (1, "is damaged"), (2, r"are \[1\]"), (7, r"are \[1\]"):
        with pytest.raises(UserError, match=message):
            versions.roll_back(tmp_path, number)
    assert len(versions.list_versions(tmp_path)) == 2


@pytest.mark.parametrize("url", ["gs://bucket/model", "s3://bucket/model", "file://model"])
def test_require_local_paths_rejects_url_as_text_or_path(url):
    for path in (url, Path(url)):
        with pytest.raises(UserError, match=f"`export_dir` must be a local path, not .* {url}"):
            require_local_paths(export_dir=path)


@pytest.mark.parametrize("path", ["C:/models", "C:\\models", "run-12:30/export", "./gs:/a"])
def test_require_local_paths_accepts_local_path_with_colon(path):
    assert require_local_paths(export_dir=path) is None
