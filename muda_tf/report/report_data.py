"""The inputs of a report, read from a finished run's directory."""

import numpy as np

from muda_tf.errors import translate_read_errors
from muda_tf.evaluation.predictions import Predictions
from muda_tf.evaluation.summary import build_comparison_rows
from muda_tf.networks.fitted_model import FittedModel
from muda_tf.storage.files import read_json
from muda_tf.storage.run_directory import RunDirectory


class ReportData:
    """The run's metrics, history and samples, with a title for each model.

    Attributes:
        model: The served model, if it is in memory.
        selected: The served model's key in metrics.json.
        titles: The title of each model in metrics.json.
        stages: The titles of "before" and "after" in evidence.npz. "after" is the served model,
            so it is omitted when that is the baseline.
        labels: The scoring labels, or None.
    """

    def __init__(self, run: RunDirectory, model: FittedModel | None = None) -> None:
        for path in run.metrics_file, run.history_file, run.report_samples_file:
            run.require_file(path)
        self.run, self.model = run, model
        self.class_names = run.class_names
        self.metrics = run.metrics
        self.history = read_json(run.history_file)
        self.arrays = run.read_arrays(run.report_samples_file)
        with translate_read_errors(run.metrics_file):
            self.selected = self.metrics["shipped"]["model"]
            self.selected_step = self.metrics["shipped"]["step"]
            header, *self.comparison_rows = build_comparison_rows(self.metrics)
            self.titles = _build_titles(header[1], self.selected, self.selected_step)
        self.stages = {"before": self.titles["source_only"]}
        if self.selected != "source_only":
            self.stages["after"] = self.titles[self.selected]
        self.labels = self.arrays.get("test_labels")

    def get_predictions(self, stage: str, split: str = "target") -> Predictions:
        """Return a stage's predictions on the "target", or on the labelled "test" split."""
        prefix = f"{stage}_{split}"
        return Predictions(
            self.arrays[f"{prefix}_probabilities"], self.arrays[f"{prefix}_uncertainty"]
        )

    def get_predictions_by_title(self, split: str = "target") -> dict[str, Predictions]:
        return {title: self.get_predictions(stage, split) for stage, title in self.stages.items()}

    def get_class_metric(self, key: str) -> dict[str, np.ndarray]:
        """Return a per-class metric of metrics.json by model title, with NaN for null."""
        return {
            title: np.array([self.metrics[model][key][name] for name in self.class_names], float)
            for model, title in self.titles.items()
        }


def _build_titles(baseline: str, selected: str, step: int) -> dict[str, str]:
    if selected == "adapted":
        return {"source_only": baseline, "adapted": "Adapted"}
    rejected = {"adapted": "Adapted (rejected)"}
    if selected == "source_only":
        return {"source_only": f"{baseline} (selected)", **rejected}
    return {"source_only": baseline, "earlier": f"Step {step} (selected)", **rejected}
