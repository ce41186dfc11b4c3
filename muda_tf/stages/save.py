"""Stage 8: write the models, their references and metrics.json."""

import dataclasses
import time
from typing import Any

import numpy as np

from muda_tf.data.task import Task, are_paths
from muda_tf.evaluation.image_statistics import measure_images
from muda_tf.evaluation.target_sample import TargetSample, save_target_sample
from muda_tf.networks.model_files import save_fitted_model, save_model
from muda_tf.stages.checkpoint_evaluator import CheckpointEvaluator
from muda_tf.stages.evaluate import Evaluation
from muda_tf.stages.index import IndexedTask
from muda_tf.stages.job import Job
from muda_tf.stages.report_samples import collect_report_samples
from muda_tf.stages.restore import describe_evaluation_inputs, format_config
from muda_tf.stages.teach import list_label_issues
from muda_tf.storage import schemas
from muda_tf.storage.files import compute_file_checksum, write_json, write_text
from muda_tf.storage.run_directory import RunDirectory, save_arrays
from muda_tf.training.checkpoints import History


def save_results(
    run: RunDirectory,
    indexed: IndexedTask,
    evaluator: CheckpointEvaluator,
    evaluation: Evaluation,
    history: History,
    save_models: bool,
) -> None:
    """Replace the run's results, or raise `UserError` and leave the previous ones intact."""
    job = evaluator.job
    # An unfinished extension may have trained further than this job.
    last_step = job.recipe.pretrain_steps + job.recipe.steps
    with run.replace_results() as staging:
        write_json(staging.history_file, [p for p in history.points if p["step"] <= last_step])
        if save_models:
            _save_models(staging, indexed, evaluator, evaluation)
        checksums = {f.name: compute_file_checksum(f) for f in sorted(staging.path.iterdir())}
        write_text(staging.config_file, format_config(job, run))  # The user may edit this one.
        metrics = _build_metrics(indexed, evaluator, evaluation, history)
        write_json(staging.metrics_file, {**metrics, "checksums": checksums})


def _save_models(
    run: RunDirectory, indexed: IndexedTask, evaluator: CheckpointEvaluator, evaluation: Evaluation
) -> None:
    job, served = evaluator.job, evaluation.served
    save_model(evaluator.evaluate(0).model.to_keras(), run.source_only_file)
    issues = list_label_issues(evaluator.teaching, indexed.task.training_data)
    samples = collect_report_samples(indexed.task, evaluator, served, issues)
    save_arrays(samples, run.report_samples_file)
    save_fitted_model(served.model, run)
    if evaluation.drop_in:
        save_model(evaluation.drop_in, run.drop_in_file)
    sample = _build_target_sample(indexed, evaluator.target_indices, served.target_outputs)
    if framing := job.network.framing:
        statistics = measure_images(indexed.task.target[evaluator.target_indices], framing)
        sample = dataclasses.replace(sample, image_statistics=statistics)
    save_target_sample(sample.limit_size(), run)


def _build_metrics(
    indexed: IndexedTask, evaluator: CheckpointEvaluator, evaluation: Evaluation, history: History
) -> dict[str, Any]:
    job, selection, served = evaluator.job, evaluation.selection, evaluation.served
    checkpoints = {
        "source_only": evaluator.evaluate(0),
        "adapted": evaluator.evaluate(selection.last_step),
        selection.model_name: served,
    }
    return {
        "verdict": evaluation.verdict,
        "model_digest": served.model.digest,
        "class_examples": _find_class_examples(indexed.task),
        "unknown_share": float(served.target_outputs["unknown"].mean()),
        "shipped": {
            "model": selection.model_name,
            "step": selection.step,
            "why": selection.explanation,
            "collapsed": bool(selection.collapse),
        },
        **{name: evaluator.summarize(checkpoint) for name, checkpoint in checkpoints.items()},
        "format_version": schemas.FORMAT_VERSION,
        "method": type(job.method).__name__,
        "seed": job.recipe.seed,
        "seconds": time.monotonic() - job.start_time + history.seconds_before_resuming,
        "training_seconds": history.seconds,
        **describe_evaluation_inputs(indexed),
        "skipped_images": len(indexed.skipped),
        "left_out_of_scores": _count_excluded_scores(job, indexed),
    }


def _find_class_examples(task: Task) -> dict[str, str]:
    """Return a source file of each class, for the labelling page."""
    source = task.source
    pairs = zip(source.labels, source.inputs, strict=True) if are_paths(source.inputs) else ()
    return {task.class_names[label]: path for label, path in pairs}


def _count_excluded_scores(job: Job, indexed: IndexedTask) -> int:
    """Count the scoring labels of images that were trained on, or are of no class."""
    given, used = job.data.target_test, indexed.task.target_test
    if not (given and indexed.pixel_hashes):
        return 0
    readable_count = sum(path not in indexed.skipped for path in given.inputs)
    return readable_count - (len(used.inputs) if used else 0)


def _build_target_sample(
    indexed: IndexedTask, indices: np.ndarray, outputs: dict[str, np.ndarray]
) -> TargetSample:
    task = indexed.task
    paths, hashes, labelled_hashes = [""] * len(indices), list(map(str, indices)), []
    if are_paths(task.target):
        paths = list(task.target[indices])
        hashes = [indexed.pixel_hashes[path] for path in paths]
        labelled = [d.inputs for d in (task.source, task.target_train, task.target_validation) if d]
        labelled += [] if task.ood_samples is None else [task.ood_samples]
        labelled_hashes = [indexed.pixel_hashes[path] for split in labelled for path in split]
    return TargetSample(
        np.array(paths),
        np.array(hashes),
        np.isin(hashes, labelled_hashes),
        *(outputs[name] for name in ("embedding", "probabilities", "novelty", "unknown")),
    )
