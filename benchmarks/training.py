"""Time training on small images: python benchmarks/training.py --data_dir D

It reads MNIST and USPS.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import muda_tf  # noqa: F401  Before TensorFlow, whose kernels it chooses.

# isort: split
import numpy as np
import step
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timing import Rows, format_ratio_row, measure_milliseconds, measure_process, print_ratios
from torch_steps import create_authors_step, create_tuned_step

from muda_tf.data.batches import resize_all
from muda_tf.data.framing import Framing
from muda_tf.paper.tasks import load_digits_task
from muda_tf.storage.files import read_json
from muda_tf.storage.run_directory import RunDirectory

LAUNCH = Path(__file__).resolve().parents[1] / "launch.py"
_BATCH_SIZE, _MC_SAMPLES = 64, 10


def run_launch(config: str, data_dir: Path, output_directory: Path, *bindings: str) -> RunDirectory:
    flags = [f"--config={config}", f"--data_dir={data_dir}", f"--output_dir={output_directory}"]
    measure_process(LAUNCH, *flags, "--noexport", "--noreport", *(f"--gin={b}" for b in bindings))
    return RunDirectory(output_directory)


def measure_launch_step(data_dir: Path, directory: Path) -> float:
    """Return the milliseconds of a step, from the run's own TensorBoard log."""
    run_directory = Path(tempfile.mkdtemp(dir=directory))
    run = run_launch("usps_mnist", data_dir, run_directory, "PRETRAIN_STEPS=1", "STEPS=400")
    log = EventAccumulator(str(run.log_directory), {"tensors": 0}).Reload()
    _, first, *_, last = log.Tensors("loss")
    return 1000 * (last.wall_time - first.wall_time) / (last.step - first.step)


def time_training(data_dir: Path, directory: Path) -> Rows:
    """Medians of three rounds, at the config's batch size. The references read no data."""
    bare_step, shape, dtype = step.create_muda_step("usps", _BATCH_SIZE, _MC_SAMPLES)
    steps = {
        "the bare step": bare_step,
        "tuned PyTorch": create_tuned_step("usps", shape, _MC_SAMPLES, dtype == "bfloat16"),
        "the authors' procedure": create_authors_step("usps", shape, _MC_SAMPLES),
    }
    rounds = [
        [measure_launch_step(data_dir, directory), *measure_milliseconds(steps, 2).values()]
        for _ in range(3)
    ]
    launch_time, *references = np.median(rounds, axis=0)
    for name, reference in zip(steps, references, strict=True):
        yield format_ratio_row(f"A step through `launch.py`; {name}", launch_time, reference)
    with mock.patch.dict(os.environ, TF_ENABLE_ONEDNN_OPTS="0"):
        reference = measure_launch_step(data_dir, directory)
    yield format_ratio_row("The same; without oneDNN", launch_time, reference)


def compare_with_adapt(python: Path, data_dir: Path, directory: Path) -> Rows:
    """Seconds of training on USPS to MNIST. ADAPT stops at 96%, and ours does not stop early."""
    task, data_file = load_digits_task(data_dir, 0, "usps", "mnist"), directory / "digits.npz"
    task = task.map_inputs(lambda images: resize_all(images, Framing(28, 1)))
    source, test = task.source, task.target_test
    arrays = {"xs": source.inputs, "ys": source.labels, "xt": task.target}
    np.savez(data_file, **arrays, test=test.inputs, test_labels=test.labels)
    metrics = read_json(
        run_launch("usps_mnist_short_plus", data_dir, directory / "short").metrics_file
    )
    label = f"`usps_mnist_short_plus` to {metrics['adapted']['target_accuracy']:.1%}"
    for method in "DANN", "MCD":
        script = Path(__file__).with_name("adapt_library.py")
        output = subprocess.check_output([python, script, method, data_file])
        seconds, accuracy = map(float, output.split()[-2:])
        title = f"{label}; ADAPT's {method} to {accuracy:.1%}"
        yield format_ratio_row(title, metrics["training_seconds"], seconds, "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--adapt_python", type=Path, help="an interpreter that has ADAPT installed")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directories = flags.data_dir, Path(name)
        print_ratios("Small images", time_training(*directories))
        if flags.adapt_python:
            print_ratios("The ADAPT library", compare_with_adapt(flags.adapt_python, *directories))


if __name__ == "__main__":
    main()
