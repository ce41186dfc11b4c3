"""Planning the runs of a sweep, and tabulating their results."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from muda_tf.config import gin_adapter
from muda_tf.errors import UserError
from muda_tf.paper.published import OFFICE_PAIRS, get_published_accuracies, get_task_name
from muda_tf.storage.files import write_csv, write_text
from muda_tf.tables import format_markdown_table

Metrics = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Job:
    """One run. `method` and `pair` are None where the config's own values apply."""

    config: str
    method: str | None
    pair: str | None
    seed: int
    task: str = ""

    @property
    def name(self) -> str:
        return Path(self.config).stem

    @property
    def directory(self) -> Path:
        parts = self.method, self.pair and self.pair.replace(":", "-"), f"seed{self.seed}"
        return Path(self.name, *(part.lower() for part in parts if part))

    @property
    def bindings(self) -> list[str]:
        bindings = [f"SEED = {self.seed}"]
        if self.method:
            bindings.append(gin_adapter.create_method_binding(self.method))
        if self.pair:
            source, _, target = self.pair.partition(":")
            bindings += [f"SOURCE = {source!r}", f"TARGET = {target!r}"]
        return bindings


def plan_jobs(
    configs: Sequence[str],
    methods: Sequence[str] | None,
    pairs: Sequence[str] | None,
    seeds: Sequence[int],
    bindings: Sequence[str],
) -> list[Job]:
    """Return one job for each config, method, seed and Office-31 pair.

    Raises:
        UserError: If an argument or a config is invalid. All are parsed before any job runs.
    """
    if unknown := set(pairs or ()) - set(OFFICE_PAIRS):
        raise UserError(f"Unknown pair {unknown.pop()!r}. Choose from {', '.join(OFFICE_PAIRS)}.")
    if axes := {"SOURCE", "TARGET", "SEED"} & set(map(gin_adapter.get_binding_name, bindings)):
        raise UserError(f"A sweep sets {min(axes)} itself. Use --pairs and --seeds.")
    jobs = []
    choices: Sequence[str | None] = methods or [None]
    for name, method in itertools.product(configs, choices):
        config = gin_adapter.load_config(name, [*bindings, *Job(name, method, None, 0).bindings])
        task = get_task_name(config.settings)
        job_pairs: Sequence[str | None] = (pairs or OFFICE_PAIRS) if task == "office31" else [None]
        for seed in dict.fromkeys(seeds):
            jobs += [Job(name, method, pair, seed, task) for pair in job_pairs]
    return jobs


def write_tables(results: dict[Job, Metrics], output_directory: Path) -> str:
    """Write results.md and results.csv, and return the Markdown."""
    sections, records = [], []
    for (name, task), jobs in itertools.groupby(results, lambda job: (job.name, job.task)):
        rows = _build_rows({job: results[job] for job in jobs})
        columns = list(rows[0].scores)
        table = [["Method", *columns, "Seconds a run"]]
        last_of_method = {row.method: row for row in rows}
        for row in rows:
            published = get_published_accuracies(task, row.method)
            if not published.keys() <= set(columns):
                published.pop("mean", None)  # It is the mean of more tasks than were run.
            table.append([row.title, *(_format_cell(row.scores[c]) for c in columns), row.seconds])
            if any(published.values()) and row is last_of_method[row.method]:
                table.append(
                    [
                        f"{row.method}, published",
                        *(str(published.get(c) or "") for c in columns),
                        "",
                    ]
                )
            for column, values in row.scores.items():
                deviation = round(statistics.stdev(values), 2) if len(values) > 1 else ""
                by_seed = " ".join(f"{value:.2f}" for value in values)
                mean = round(statistics.mean(values), 2)
                records.append(
                    [name, row.title, column, mean, deviation, by_seed, published.get(column)]
                )
        sections.append(f"## {name}\n\n{format_markdown_table(table)}")
    header = ["config", "method", "task", "mean", "deviation", "each_seed", "published"]
    write_csv(output_directory / "results.csv", header, records)
    write_text(output_directory / "results.md", "\n".join(sections))
    return "\n".join(sections)


@dataclasses.dataclass(frozen=True)
class _Row:
    title: str
    method: str
    scores: dict[str, list[float]]
    seconds: str


def _build_rows(results: dict[Job, Metrics]) -> list[_Row]:
    """Return rows for the first method's pre-trained model, then each method's last iterate."""
    rows: list[_Row] = []
    for _, jobs in itertools.groupby(results, lambda job: job.method):
        runs = {job: results[job] for job in jobs}
        if not rows:
            rows.append(
                _Row("Before adapting", "SourceOnly", _collect_accuracies(runs, "source_only"), "")
            )
        method = next(iter(runs.values()))["method"]
        seconds = statistics.mean(metrics["seconds"] for metrics in runs.values())
        rows.append(_Row(method, method, _collect_accuracies(runs, "adapted"), f"{seconds:.0f}"))
    return rows


def _collect_accuracies(runs: dict[Job, Metrics], model: str) -> dict[str, list[float]]:
    """Return, for each column, the accuracy in per cent with each seed."""
    columns: dict[str, list[float]] = {}
    for job, metrics in runs.items():
        scores = metrics[model]
        if scores["target_accuracy"] is None:
            raise UserError(f"{job.config} has no target labels, so there is nothing to tabulate.")
        by_class = job.task == "visda"
        values = (
            scores["target_class_accuracy"]
            if by_class
            else {job.pair or "accuracy": scores["target_accuracy"]}
        )
        for column, value in values.items():
            if value is not None:
                columns.setdefault(column, []).append(100 * value)
    if len(columns) > 1:
        columns["mean"] = [statistics.mean(seed) for seed in zip(*columns.values(), strict=True)]
    return columns


def _format_cell(values: list[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{deviation}"
