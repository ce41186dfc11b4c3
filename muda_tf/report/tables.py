"""The page's tables, which hold the names that figures truncate or omit."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from muda_tf.evaluation.predictions import Predictions
from muda_tf.evaluation.summary import format_proportion
from muda_tf.report.report_data import ReportData


@dataclasses.dataclass(frozen=True)
class Table:
    """`rows` starts with the header."""

    title: str
    rows: list[list[str]]


def build_class_table(data: ReportData) -> Table:
    keys = {"fraction": "class_mix"}
    if data.labels is not None:
        keys["recall"] = "target_class_accuracy"
    columns = {"Class": data.class_names}
    for heading, key in keys.items():
        for title, values in data.get_class_metric(key).items():
            columns[f"{title}: {heading}"] = ["–" if np.isnan(x) else f"{x:.1%}" for x in values]
    return _build_table(f"All {len(data.class_names)} classes as a table", columns)


def build_precision_recall_table(confusion: np.ndarray, class_names: list[str]) -> Table:
    columns = {"Class": class_names}
    for axis, heading in enumerate(("Precision", "Recall")):
        pairs = zip(confusion.diagonal().tolist(), confusion.sum(axis).tolist(), strict=True)
        columns[heading] = [format_proportion(k / n, n) if n else "–" for k, n in pairs]
    return _build_table("Precision and recall of every class, with 95% intervals", columns)


def build_uncertain_table(data: ReportData, predictions: Predictions) -> Table | None:
    """Return None if the images are not files."""
    if "uncertain_names" not in data.arrays:
        return None
    columns = {
        "File": _add_ranks(data.arrays["uncertain_names"]),
        "Prediction": [data.class_names[index] for index in predictions.classes],
        "Confidence": [f"{value:.0%}" for value in predictions.confidence],
        "Uncertainty": [f"{value:.2f}" for value in predictions.uncertainty],
    }
    return _build_table("The files of the most uncertain images", columns)


def build_unknown_table(data: ReportData) -> Table | None:
    """Return None if the images are not files."""
    arrays = data.arrays
    if "novel_names" not in arrays:
        return None
    names = {
        f"Group {index + 1}": arrays["group_names"][arrays["group_ids"] == index]
        for index in range(len(arrays.get("group_sizes", ())))
    } | {"Highest novelty": arrays["novel_names"]}
    rows = [[name, title] for title, group in names.items() for name in _add_ranks(group)]
    return Table("The files of these images", [["File", "Figure"], *rows])


def build_label_issue_table(data: ReportData) -> Table:
    columns = {
        "File": _add_ranks(data.arrays["issue_names"]),
        "Label": data.arrays["issue_labels"].tolist(),
        "Suggested label": data.arrays["issue_suggested_labels"].tolist(),
        "Score": [f"{value:.2f}" for value in data.arrays["issue_scores"]],
    }
    return _build_table("The files of these images", columns)


def _add_ranks(names: Iterable[str]) -> list[str]:
    return [f"#{rank} {name}" for rank, name in enumerate(names, start=1)]


def _build_table(title: str, columns: dict[str, list[str]]) -> Table:
    return Table(title, [list(columns), *map(list, zip(*columns.values(), strict=True))])
