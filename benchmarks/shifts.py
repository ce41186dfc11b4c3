"""`muda_tf.adapt` on real shifts: python benchmarks/shifts.py STUDY... --data_dir D

D holds shifts/ and office31/. Each result is kept under --output_dir, so a study resumes. No
scoring label is passed to `adapt`. The study `verdicts` tabulates the stored verdicts.
"""

import argparse
import contextlib
import csv
import functools
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shift_tasks
from scipy import optimize, special
from shift_tasks import NO_CLASS, Rows, Task, exclude_rows, list_classes
from sklearn.linear_model import LogisticRegression

import muda_tf
from muda_tf.storage.files import read_json, write_csv, write_json
from muda_tf.tables import format_markdown_table

type Figures = dict[str, Any]


@contextlib.contextmanager
def adapt_task(
    task: Task, seed: int, gin: Sequence[str] = (), labels: Rows | None = None
) -> Iterator[muda_tf.Run]:
    with tempfile.TemporaryDirectory() as directory:
        tables = {"source": task.source, "target": task.target, "labels": labels}
        arguments: dict[str, Any] = (
            {} if task.source else {"class_names": list_classes(task.target)}
        )
        for name, rows in tables.items():
            if rows:
                arguments[name] = Path(directory) / f"{name}.csv"
                write_csv(arguments[name], ["path", "label", "purpose"][: len(rows[0])], rows)
        options = {"seed": seed, "gin": [*task.gin, *gin], "export": False, "report": False}
        yield muda_tf.adapt(output_dir=Path(directory) / "run", **arguments, **options)


def list_paths(rows: Rows) -> list[str]:
    return [path for path, _ in rows]


def compute_mean(values: np.ndarray) -> float | None:
    return float(np.mean(values)) if len(values) else None


def score_labels(labels: Sequence[str], rows: Rows) -> np.ndarray:
    return np.array(labels) == [name for _, name in rows]


def measure_accuracy(run: muda_tf.Run, rows: Rows) -> float | None:
    return compute_mean(score_labels(run.predict(list_paths(rows)).labels, rows)) if rows else None


def measure_source_only(run: muda_tf.Run, rows: Rows) -> float | None:
    """The heads before adaptation, on the served backbone's features."""
    import keras

    if not rows:
        return None
    head = keras.Sequential(keras.saving.load_model(run.path / "source_only.keras").layers[1:])
    logits = head(run.predictor.predict(list_paths(rows), embeddings=True).embeddings)
    return compute_mean(score_labels([run.class_names[i] for i in np.argmax(logits, axis=1)], rows))


def describe_verdict(run: muda_tf.Run, accuracy: float) -> Figures:
    verdict = run.metrics["verdict"]
    return {
        "True": accuracy,
        "Estimate": verdict["accuracy"],
        "Low": verdict["low"],
        "High": verdict["high"],
        "Verdict": verdict["status"],
    }


def read_agreement(run: muda_tf.Run) -> float | None:
    if not run.directory.teacher_file.exists():
        return None
    return float(run.directory.read_arrays(run.directory.teacher_file)["accuracy/agreement"])


def measure_run(run: muda_tf.Run, task: Task) -> Figures:
    """`True` counts an image of no class as correct if it is flagged."""
    result = run.predict(list_paths(task.target))
    is_correct = score_labels(result.labels, task.target)
    is_known = np.array([name != NO_CLASS for _, name in task.target])
    issues_file, suspects = run.directory.label_issues_file, set()
    if issues_file.exists():
        suspects = {row["path"] for row in csv.DictReader(issues_file.read_text().splitlines())}
    other_classes = task.held_out if task.kind == "lopsided" else []
    return {
        "Accuracy": compute_mean(is_correct[is_known]),
        "Held out": measure_accuracy(run, task.held_out),
        "Source only, held out": measure_source_only(run, other_classes),
        "Known flagged": compute_mean(result.unknown[is_known]),
        "Unknown flagged": compute_mean(result.unknown[~is_known]),
        "Errors found": compute_mean(np.isin(list(task.wrong_paths), list(suspects))),
        "Agreement": read_agreement(run),
        "Confidence": float(result.confidence.mean()),
        **describe_verdict(run, float(np.mean(np.where(is_known, is_correct, result.unknown)))),
    }


def measure_default(task: Task, seed: int, gin: Sequence[str] = ()) -> Figures:
    with adapt_task(task, seed, gin) as run:
        return measure_run(run, task)


def measure_with_labels(task: Task, seed: int) -> Figures:
    """Add the accuracy with max(25, 2.5 K) labels from `suggest`, on the remaining images."""
    truth = dict(task.target)
    with adapt_task(task, seed) as run:
        suggestions = run.suggest(max(25, round(2.5 * len(run.class_names))))
        labelled = [(row.path, truth[row.path]) for row in suggestions]
        remaining = exclude_rows(task.target, labelled)
        train, test = (
            run.predictor.predict(list_paths(r), True).embeddings for r in (labelled, remaining)
        )
        alone = LogisticRegression(max_iter=500).fit(train, [name for _, name in labelled])
        figures = measure_run(run, task) | {
            "No labels": measure_accuracy(run, remaining),
            "Labels alone": compute_mean(score_labels(alone.predict(test), remaining)),
        }
    rows: Any = [(row.path, truth[row.path], row.purpose) for row in suggestions]
    with adapt_task(task, seed, labels=rows) as run:
        accuracy = measure_accuracy(run, remaining)
        verdict = {f"{k}, with labels": v for k, v in describe_verdict(run, accuracy or 0).items()}
        return figures | verdict


_NAME_STUDIES = "numbered", "misnamed", "names_alone"
_VARIANTS = "dominated", "wrong_labels", "stress", "blurred", "resnet"
# The verdict's rates are over the tasks with a source and their own class names.
_VERDICT_STUDIES = "hard", "shifts", "office", *_VARIANTS
STUDIES: dict[str, tuple[Callable[[Path], Iterator[Task]], Callable[[Task, int], Figures]]] = {
    "hard": (shift_tasks.list_hard, measure_with_labels),
    **{
        name: (getattr(shift_tasks, f"list_{name}"), measure_default)
        for name in ("shifts", "office", "halves", "unknown", *_NAME_STUDIES, *_VARIANTS)
    },
    "no_divergence": (
        shift_tasks.list_hard,
        functools.partial(measure_default, gin=["MUDA.weight=0.0"]),
    ),
    "sampled": (
        shift_tasks.list_office,
        functools.partial(measure_default, gin=["Recipe.max_images_per_domain=500"]),
    ),
    "one_backbone": (
        shift_tasks.list_shifts,
        functools.partial(measure_default, gin=["TEACHER=None"]),
    ),
}


def run_study(study: str, flags: argparse.Namespace) -> str:
    list_tasks, measure = STUDIES[study]
    by_task: dict[str, list[Figures]] = {}
    totals: dict[str, list[Figures]] = {}
    for seed, task in ((seed, task) for seed in flags.seeds for task in list_tasks(flags.data_dir)):
        file = flags.output_dir / study / re.sub(r"\W+", "-", f"{task.name} {seed}")
        if not file.exists():
            write_json(file, measure(task, seed))
        by_task.setdefault(task.name, []).append(result := read_json(file))
        for name in (f"All {task.kind}", f"All {task.kind}, seed {seed}", "All"):
            totals.setdefault(name, []).append(result)
    columns = [c for c in result if any(r[c] is not None for r in totals["All"])]
    groups = [*by_task.items(), *sorted(totals.items())]
    rows = [
        [name, *(summarize([r[c] for r in results]) for c in columns)] for name, results in groups
    ]
    return format_markdown_table([[study, *columns], *rows])


def summarize(values: list[Any]) -> str:
    """Return the mean in per cent, or the count of each word."""
    values = [value for value in values if value is not None]
    if values and isinstance(values[0], str):
        return ", ".join(f"{count} {word}" for word, count in sorted(Counter(values).items()))
    return f"{100 * np.mean(values):.1f}" if values else ""


def cross_validate_estimate(output_dir: Path) -> np.ndarray:
    """Return the errors of the agreement's logistic function, fitted without each image set."""
    files = [f for study in ("hard", "shifts", "office") for f in output_dir.glob(f"{study}/*")]
    image_sets = np.array([file.name.partition("-")[0] for file in files])
    agreement, true = (
        np.array([read_json(f)[key] for f in files]) for key in ("Agreement", "True")
    )

    def predict(values: np.ndarray, midpoint: float, slope: float) -> np.ndarray:
        return special.expit(slope * (values - midpoint))

    errors = np.zeros(len(files))
    for is_held_out in (image_sets == name for name in set(image_sets)):
        training = agreement[~is_held_out], true[~is_held_out]
        parameters, _ = optimize.curve_fit(predict, *training, p0=[0.5, 5])
        errors[is_held_out] = predict(agreement[is_held_out], *parameters) - true[is_held_out]
    return errors


def tabulate_verdicts(output_dir: Path) -> str:
    results = [read_json(f) for study in _VERDICT_STUDIES for f in output_dir.glob(f"{study}/*")]
    true, estimate, low, high, confidence, status = (
        np.array([result[key] for result in results])
        for key in ("True", "Estimate", "Low", "High", "Confidence", "Verdict")
    )
    rates = {
        "good, among runs under 75%": (status == "good")[true < 0.75],
        "good, among runs above 90%": (status == "good")[true > 0.9],
        "The range holds the true accuracy": (low <= true) & (true <= high),
        "The range is at most 25 points wide, among runs above 85%": (high - low <= 0.25)[
            true > 0.85
        ],
    }
    rows = [[name, f"{flags.sum()} of {len(flags)}"] for name, flags in rates.items()]
    errors = {
        "the estimate": estimate - true,
        "mean confidence": confidence - true,
        "the logistic function, leaving each image set out": cross_validate_estimate(output_dir),
    }
    rows += [
        [f"Mean error of {name}", summarize(list(abs(error)))] for name, error in errors.items()
    ]
    return format_markdown_table([["verdicts", ""], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=[*STUDIES, "verdicts"])
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/shifts"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    flags = parser.parse_args()
    for study in flags.studies:
        is_summary = study == "verdicts"
        print(
            tabulate_verdicts(flags.output_dir) if is_summary else run_study(study, flags),
            flush=True,
        )


if __name__ == "__main__":
    main()
