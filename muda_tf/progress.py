"""The progress bar that every long job shows."""

import logging
import sys

from tqdm import tqdm


def create_progress_bar(
    title: str, total: int | None, done: int = 0, unit: str = "image", shown: bool = True
) -> tqdm:
    """Return a progress bar that appears after one second, if the logger is enabled for INFO.

    Args:
        title: The text before the bar.
        total: The number of units in the job, or None if that is unknown.
        done: The number of units that are already complete.
        unit: The name of one unit.
        shown: False disables the bar.
    """
    interval = 0.2 if sys.stderr.isatty() else 10.0
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=unit,
        delay=1,
        mininterval=interval,
        smoothing=0.05,
        disable=not (shown and logging.getLogger("muda_tf").isEnabledFor(logging.INFO)),
    )
