import os
import subprocess
import sys

import pytest

from muda_tf.errors import UserError
from muda_tf.storage.files import write_atomically, write_text
from muda_tf.storage.outputs import require_replaceable, write_output


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "labels.csv"


def write_output_text(path, text, kind="predict"):
    with write_output(path, kind) as temporary_path:
        write_text(temporary_path, text)


def test_write_output_replaces_empty_file_and_own_output(path):
    path.touch()
    write_output_text(path, "first")
    write_output_text(path, "second")
    assert path.read_text() == "second" and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("origin", ["by hand", "edited", "another command", "copied"])
def test_write_output_preserves_file_of_other_origin(path, origin):
    if origin == "edited":
        write_output_text(path, "User data")
    elif origin == "another command":
        write_output_text(path, "user data", "evaluate")
    elif origin == "copied":
        write_output_text(path.with_name("other.csv"), "user data")
    path.write_text("user data")
    with pytest.raises(UserError, match="Choose another name"):
        write_output_text(path, "new")
    assert path.read_text() == "user data"


def test_write_output_preserves_file_created_concurrently(path):
    with pytest.raises(UserError, match="exists"), write_output(path, "predict") as temporary_path:
        temporary_path.write_text("new")
        path.write_text("user data")
    assert path.read_text() == "user data" and os.listdir(path.parent) == [path.name]


def test_require_replaceable_follows_symlink(path):
    path.write_text("user data")
    (link := path.with_name("link.csv")).symlink_to(path)
    with pytest.raises(UserError, match="exists"):
        require_replaceable(link, "predict")


def test_require_replaceable_rejects_unwritable_paths(path):
    path.touch()
    for invalid_path, cause in [(path.parent, "a directory"), (path / "a.csv", "not a writable")]:
        with pytest.raises(UserError, match=cause):
            require_replaceable(invalid_path, "predict")


def test_write_output_isolates_concurrent_writers(path):
    with write_output(path, "predict") as slow, slow.open("w", buffering=1) as file:
        file.write("slow 1\n")
        write_output_text(path, "fast 1\nfast 2\nfast 3\n")
        file.write("slow 2\n")
    assert path.read_text() == "slow 1\nslow 2\n"
    write_output_text(path, "third")
    assert path.read_text() == "third"


def test_write_output_warns_when_cache_is_unwritable(path, monkeypatch, caplog):
    monkeypatch.setenv("MUDA_CACHE_DIR", os.path.join(os.devnull, "cache"))
    write_output_text(path, "new")
    assert path.read_text() == "new" and "will not replace" in caplog.text


def test_write_output_error_names_destination(path):
    with pytest.raises(UserError) as error, write_output(path, "predict") as temporary_path:
        temporary_path.mkdir()
        write_text(temporary_path, "new")
    assert str(error.value).startswith(f"Cannot write {path}: ")


def test_write_atomically_preserves_long_file_name(path):
    path = path.with_name("x" * 240 + ".weights.h5")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(temporary_path.name)
    assert path.read_text() == path.name


def test_write_atomically_removes_files_of_killed_writer(path):
    script = (
        "import os, pathlib, sys; from muda_tf.storage.files import write_atomically\n"
        "with write_atomically(pathlib.Path(sys.argv[1])) as temporary_path:\n"
        "    temporary_path.write_text('half'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert os.listdir(path.parent) and not path.exists()
    write_text(path.with_name("other.txt"), "complete")
    assert os.listdir(path.parent) == ["other.txt"]
