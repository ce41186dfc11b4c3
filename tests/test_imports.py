"""What importing the package loads, and the order of its modules."""

import ast
import graphlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]


def run_python(script, *arguments):
    """Return the completed process, which has no TF_CPP_MIN_LOG_LEVEL, as a user's has none."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    command = [sys.executable, "-c", script, *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process


def test_help_metrics_and_decoding_import_neither_tensorflow_nor_keras(tmp_path):
    Image.new("RGB", (9, 7), "red").save(tmp_path / "image.png")
    script = """
import contextlib, pathlib, sys, tarfile
import muda_tf
from muda_cli.main import main
from muda_tf.data.decoding import read_image
from muda_tf.data.framing import Framing

directory = pathlib.Path(sys.argv[1])
with tarfile.open(sys.argv[2]) as archive:
    archive.extractall(directory)
for arguments in ["--help"], ["train", "--help"], ["report", str(directory)]:
    with contextlib.suppress(SystemExit):
        main(arguments)
assert muda_tf.load(directory / "small" / "finished").metrics["adapted"]["step"] == 20
assert Framing(4).resize(read_image(str(directory / "image.png")))[0, 0].tolist() == [255, 0, 0]
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""
    assert "--config" in run_python(script, tmp_path, ROOT / "tests" / "format1.tar.xz").stdout


def test_cli_hides_tensorflow_startup_messages_on_late_import():
    script = """
import sys
import muda_cli.report
from muda_cli.main import main

def import_tensorflow(flags):
    assert "tensorflow" not in sys.modules
    import tensorflow as tf
    tf.get_logger().warning("hidden")
    print(int(tf.constant(1) + 1), file=sys.stderr)

muda_cli.report.run = import_tensorflow
main(["report", "unused"])
"""
    assert run_python(script).stderr == "2\n"


@pytest.mark.parametrize("imports", ["muda_tf, keras", "keras, muda_tf"])
def test_keras_loads_saved_method_after_bare_import(imports, tmp_path):
    from helpers import build_small_muda, create_blobs

    model, inputs = build_small_muda(), create_blobs(3)[0]
    expected = model(inputs).numpy().ravel().tolist()
    model.save(tmp_path / "model.keras")
    script = f"""
import sys, numpy, {imports}
model = keras.saving.load_model(sys.argv[1])
assert type(model).__name__ == "MUDA"
print(model(numpy.array({inputs.tolist()}, "float32")).numpy().ravel().tolist())
"""
    output = run_python(script, tmp_path / "model.keras").stdout
    assert json.loads(output) == pytest.approx(expected, abs=1e-5)


def test_package_has_no_import_cycle():
    """Imports inside functions count too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in ("muda_tf", "muda_cli")
        for path in (ROOT / package).rglob("*.py")
    }

    def iterate_imports(path):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                names = (f"{parent}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else parent for name in names)

    graph = {name: paths.keys() & iterate_imports(path) for name, path in paths.items()}
    assert "muda_tf.pipeline" in graph["muda_tf.api"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises CycleError, which names the modules.
