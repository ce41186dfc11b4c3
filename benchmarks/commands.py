"""Time the commands and calls on a finished run: python benchmarks/commands.py RUN TARGET

TARGET is the run's target, in class directories. The run is not changed.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from timing import measure_cli, measure_process, print_table

import muda_tf
from muda_tf.data.readers.locations import find_images


def write_new_images(target: Path, directory: Path) -> Path:
    """Write ten mirrored images, which are in no cache."""
    directory.mkdir()
    for index, path in enumerate(find_images(target)[:10]):
        mirrored = Image.open(path).convert("RGB").transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        mirrored.save(directory / f"{index}.jpg")
    return directory


def time_commands(run: Path, target: Path, directory: Path) -> Iterator[tuple[str, float, float]]:
    """Yield each command's title, seconds and peak megabytes."""
    new_images = write_new_images(target, directory / "new")
    measure_cli("predict", run, new_images)  # Converts the encoder if the cache lacks it.
    yield "`import tensorflow`", *measure_process("-c", "import tensorflow")
    copy = shutil.copytree(run, directory / "run")
    commands = {
        "`predict`, ten new images": ["predict", run, new_images],
        "`predict`, the cached target": ["predict", run, target],
        "`evaluate`": ["evaluate", run, target],
        "`drift`": ["drift", run, target],
        "`suggest`": ["suggest", run, "--output", directory / "labels.csv"],
        "`calibrate`": ["calibrate", copy, target, "--min_accuracy", "0.8"],
        "`export`": ["export", run, "--export_dir", directory / "export"],
        "`versions`": ["versions", directory / "export"],
        "`export --format onnx`": ["export", run, "--output", directory / "model.onnx"],
        "`report`": ["report", copy],
    }
    for title, arguments in commands.items():
        yield title, *measure_cli(*arguments)


def time_calls(path: Path, target: Path, directory: Path) -> Iterator[tuple[str, float]]:
    """Yield each call's seconds on a run whose model is in memory, as it is after `adapt`."""
    run = muda_tf.load(shutil.copytree(path, directory / "loaded"))
    calls = {
        "Loading the Keras model": lambda: run.model,
        "`predict`, ten new images": lambda: run.predict(directory / "new"),
        "`predict`, the cached target": lambda: run.predict(target),
        "`evaluate`": lambda: run.evaluate(target),
        "`drift`": lambda: run.drift(target),
        "`suggest`": lambda: run.suggest(30, directory / "suggested.csv"),
        "`export`": lambda: run.export(directory / "exported"),
        "`report`": run.report,
    }
    for title, call in calls.items():
        started = time.perf_counter()
        call()
        yield title, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("target", type=Path)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        results = list(time_commands(flags.run, flags.target, Path(name)))
        calls = [[t, f"{s:.1f}"] for t, s in time_calls(flags.run, flags.target, Path(name))]
    rows = [[title, f"{seconds:.1f}", f"{size:,.0f}"] for title, seconds, size in results]
    print_table("Each in a new process", [["Command", "Seconds", "Peak MB"], *rows])
    print_table("In one Python process", [["Call", "Seconds"], *calls])


if __name__ == "__main__":
    main()
