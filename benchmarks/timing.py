"""Side-by-side timing."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from muda_tf.tables import format_markdown_table

type Rows = Iterator[list[str]]

_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_milliseconds(steps: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return each step's median time. The steps alternate, because a machine's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()  # The first call compiles.
    for _ in range(rounds):
        for name, step in steps.items():
            started, count = time.perf_counter(), 0
            while time.perf_counter() < started + 1:
                step()
                count += 1
            times[name].append(1000 * (time.perf_counter() - started) / count)
    return {name: statistics.median(values) for name, values in times.items()}


def format_ratio_row(title: str, measured: float, reference: float, unit: str = "ms") -> list[str]:
    figures = [
        f"{value:.3g}" if value < 100 else f"{value:,.0f}" for value in (measured, reference)
    ]
    return [title, *(f"{figure} {unit}" for figure in figures), f"{reference / measured:.2f}x"]


def print_table(title: str, rows: list[list[str]]) -> None:
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA")
    machine = f"{get_processor_name()}, {os.cpu_count()} cores" + (
        f", limited to {limit}" if limit else ""
    )
    print(f"{title} ({machine})\n\n{format_markdown_table(rows)}", flush=True)


def print_ratios(title: str, rows: Rows) -> None:
    print_table(title, [["Operation; its reference", "muda_tf", "Reference", "Speed"], *rows])


def measure_process(*arguments: object) -> tuple[float, float]:
    """Run Python with `arguments`, and return its seconds and its peak memory in MiB."""
    started = time.perf_counter()
    # A new process inherits its parent's peak, so it is started from a small intermediate one.
    output = subprocess.run(
        [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, sys.executable, *map(str, arguments)],
        capture_output=True,
        check=True,
    )
    return time.perf_counter() - started, int(output.stdout.split()[-1]) / 1024


def measure_cli(*arguments: object) -> tuple[float, float]:
    return measure_process("-c", "from muda_cli.main import main; main()", *arguments)


def get_processor_name() -> str:
    info = Path("/proc/cpuinfo")
    match = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return match[1] if match else platform.processor()
