"""muda evaluate"""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import muda_tf
from muda_tf.evaluation.summary import format_proportion
from muda_tf.storage.files import write_json
from muda_tf.storage.outputs import require_replaceable, write_output
from muda_tf.tables import format_markdown_table

_MAX_CONFUSIONS_SHOWN = 3


def run(flags: Namespace) -> None:
    if flags.output:
        require_replaceable(flags.output, "evaluate")
    result = muda_tf.load(flags.run).evaluate(flags.images)
    if flags.output:
        write_result(flags.output, "evaluate", result)
    tables = [
        _build_class_rows(result),
        _build_coverage_rows(result),
        _build_threshold_rows(result),
        _build_overall_rows(result),
    ]
    if review := result.get("review"):
        tables.append(build_review_rows(review, review["classes"]))
    if result["skipped"]:
        tables.insert(0, [["Skipped", "Error"], *map(list, result["skipped"].items())])
    print(*map(format_markdown_table, tables), sep="\n")
    print("In brackets: the count, and the 95% interval.")
    print("A confidence threshold holds on new images of this distribution, with 95% confidence.")
    if review:
        print("The review figures are unbiased only on images that `muda calibrate` did not see.")


def write_result(path: Path, command: str, result: dict[str, Any]) -> None:
    with write_output(path, command) as temporary_path:
        write_json(temporary_path, result)


def build_review_rows(review: dict[str, Any], class_names: Iterable[str]) -> list[list[str]]:
    """Return the table of `compute_review_metrics`, with the recall of `class_names`."""
    count, accepted = review["images"], review["accepted"]
    rows = [["On these images", ""], ["Reviewed", _format_count(count - accepted, count)]]
    rows.append(
        ["Accuracy of accepted predictions", _format_count(review["accepted_correct"], accepted)]
    )
    for name in class_names:
        counts = review["classes"][name]
        recall = _format_count(counts["recalled"], counts["images"])
        rows.append([f"Recall of {name}, with review", recall])
    return rows


def _format_count(count: int, total: int) -> str:
    return format_proportion(count / total, int(total)) if total else ""


def _build_overall_rows(result: dict[str, Any]) -> list[list[str]]:
    count, unknown = result["images"], result["unknown"]
    rows = [
        ["Images", str(count)],
        ["Accuracy", format_proportion(result["accuracy"], count)],
        ["Mean recall", f"{result['mean_class_accuracy']:.1%}"],
        ["Mean confidence", f"{result['confidence']:.1%}"],
        ["Calibration error (ECE)", f"{result['calibration_error']:.3f}"],
        ["Negative log-likelihood (NLL)", f"{result['negative_log_likelihood']:.3f}"],
        ["Wrongly marked unknown", format_proportion(unknown["known_flagged"] / count, count)],
    ]
    if ood_count := unknown["strangers"]:
        flagged = _format_count(unknown["strangers_flagged"], ood_count)
        rows.append(["Images of no class that are marked unknown", flagged])
    if result["trained_on"]:
        rows.append(["Left out, because the model was trained on them", str(result["trained_on"])])
    return rows


def _build_coverage_rows(result: dict[str, Any]) -> list[list[str]]:
    rows = [["Coverage (lowest uncertainty)", "Accuracy"]]
    for coverage, accuracy in result["accuracy_at_coverage"].items():
        kept = max(round(float(coverage) * result["images"]), 1)
        rows.append([f"{float(coverage):.0%}", format_proportion(accuracy, kept)])
    return rows


def _build_threshold_rows(result: dict[str, Any]) -> list[list[str]]:
    rows = [["Guaranteed accuracy", "Confidence threshold", "Images kept", "Their accuracy"]]
    for accuracy, threshold in result["thresholds"].items():
        if threshold:
            cells = [
                f"{np.ceil(threshold['confidence'] * 1e6) / 1e6:.6f}",
                f"{threshold['share']:.0%}",
                format_proportion(threshold["accuracy"], threshold["images"]),
            ]
        elif required_count := result["thresholds_required_images"][accuracy]:
            cells = [f"too few labels: about {required_count} are needed", "", ""]
        else:
            cells = ["none reaches it", "", ""]
        rows.append([f"{float(accuracy):.0%}", *cells])
    return rows


def _build_class_rows(result: dict[str, Any]) -> list[list[str]]:
    """Each class with its worst confusions. The whole matrix is in the JSON file."""
    names, confusion = list(result["class_recall"]), np.array(result["confusion"])
    rows = [["Class", "Precision", "Recall", "Confused with"]]
    for label, (counts, predicted) in enumerate(zip(confusion, confusion.sum(axis=0), strict=True)):
        others = [other for other in np.argsort(-counts) if other != label and counts[other]]
        confusions = (f"{names[o]} ({counts[o]})" for o in others[:_MAX_CONFUSIONS_SHOWN])
        if counts.any() or predicted:
            cells = (_format_count(counts[label], total) for total in (predicted, counts.sum()))
            rows.append([names[label], *cells, ", ".join(confusions)])
    return rows
