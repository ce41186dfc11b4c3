"""Time visda.gin's input pipeline on 1 to all cores: python benchmarks/pipeline.py --data_dir D

D holds visda2017/. Thread pools are sized at start-up, so each core count has its own process.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from timing import measure_milliseconds, print_table

from muda_tf import Framing
from muda_tf.config.gin_adapter import load_config
from muda_tf.data.splitting import build_task, hash_by_size
from muda_tf.training.datasets import TrainingDatasets


def measure_batch_time(data_dir: Path) -> float:
    recipe = load_config("visda").recipe
    index = recipe.task(data_dir, recipe.seed)
    task = build_task(index, hash_by_size(index.paths), {}, recipe.seed)
    batches = iter(TrainingDatasets(recipe, task.training_data, Framing(224)).build_adaptation(0))
    # Many batches per call, since the first few are already prefetched.
    steps = {"read": lambda: [next(batches) for _ in range(12)]}
    return measure_milliseconds(steps, rounds=3)["read"] / 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--single_process", action="store_true", help="time only this process")
    flags = parser.parse_args()
    if flags.single_process:
        print(measure_batch_time(flags.data_dir))
        return
    rows = [["Cores", "Milliseconds per step"]]
    for power in range((os.cpu_count() or 1).bit_length()):
        command = [
            "taskset",
            "-c",
            f"0-{2**power - 1}",
            sys.executable,
            *sys.argv,
            "--single_process",
        ]
        rows.append([str(2**power), f"{float(subprocess.check_output(command)):.0f}"])
    print_table("VisDA's input pipeline", rows)


if __name__ == "__main__":
    main()
