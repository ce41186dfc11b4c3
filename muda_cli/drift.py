"""muda drift"""

import dataclasses
import sys
from argparse import Namespace
from typing import Any

from muda_cli.evaluate import write_result
from muda_tf.evaluation.drift import DriftResult
from muda_tf.evaluation.image_statistics import STATISTIC_NAMES
from muda_tf.loading import open_run
from muda_tf.storage.outputs import require_replaceable
from muda_tf.tables import format_markdown_table

_DRIFT_EXIT_CODE = 3
_MAX_CLASSES_SHOWN = 3


def run(flags: Namespace) -> None:
    if flags.output:
        require_replaceable(flags.output, "drift")
    result = open_run(flags.run).drift(flags.images)
    if flags.output:
        write_result(flags.output, "drift", dataclasses.asdict(result))
    print_result(result)
    if result.drifted:
        sys.exit(_DRIFT_EXIT_CODE)


def print_result(result: DriftResult) -> None:
    print(
        f"{'Drift detected' if result.drifted else 'No drift detected'}: {result.images} images "
        f"compared (effective sample size {result.effective_images}).\n"
    )
    print(format_markdown_table(_build_rows(result)))
    print(f"Next: {result.advice}")
    if result.drifted:
        rows = [["Largest outliers"], *([str(image)] for image in result.most_changed)]
        print("", format_markdown_table(rows), sep="\n")


def _build_rows(result: DriftResult) -> list[list[str]]:
    before, after = result.class_mix["before"], result.class_mix["after"]
    names = sorted(before, key=lambda name: -abs(after[name] - before[name]))[:_MAX_CLASSES_SHOWN]
    prior = ", ".join(f"{name} {before[name]:.0%} to {after[name]:.0%}" for name in names)
    change = "{before:.0%} to {after:.0%}".format
    rows = [
        ["Test", "Result", "p", "From the run's target to these images"],
        _build_row("Covariate shift", result.look, f"AUROC {result.look['separation']:.2f}"),
        _build_row("Class prior shift", result.class_mix, prior),
        _build_row("More unknown images", result.unknown, change(**result.unknown)),
    ]
    for name in STATISTIC_NAMES:
        if test := result.image_quality and result.image_quality[name]:
            rows.append(_build_row(f"Loss of {name}", test, f"{test['ratio']:.2f} times as high"))
        else:
            rows.append([f"Loss of {name}", "not tested", "", "the run has no image statistics"])
    for path, error in list(result.skipped.items())[:1]:
        detail = f"{len(result.skipped)} ({result.unreadable['share']:.0%}), as {path}: {error}"
        rows.append(_build_row("Many unreadable files", result.unreadable, detail))
    return [*rows, ["Mean confidence", "", "", change(**result.accuracy)]]


def _build_row(title: str, test: dict[str, Any], detail: str) -> list[str]:
    p_value = f"{test['p_value']:.1g}" if "p_value" in test else ""
    return [title, "detected" if test["changed"] else "not detected", p_value, detail]
