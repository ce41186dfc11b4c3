"""Stage 7: select a checkpoint, estimate its accuracy, and fit its temperature and OOD detector."""

import dataclasses
from typing import Any

import keras
import numpy as np

from muda_tf.data.sampling import sample_indices, sample_per_class
from muda_tf.data.task import LabelledDomain, concatenate_domains
from muda_tf.estimators.accuracy import (
    AccuracyEstimate,
    estimate_without_evidence,
    update_with_training_labels,
)
from muda_tf.estimators.calibration import fit_temperature
from muda_tf.estimators.linear_probe import compute_class_means
from muda_tf.estimators.ood_detection import OODDetector
from muda_tf.estimators.teacher import UNLABELLED
from muda_tf.estimators.verdict import Counts, compute_verdict
from muda_tf.evaluation.predictions import Predictions
from muda_tf.evaluation.unsupervised_metrics import CollapseDetector, UnsupervisedMetrics
from muda_tf.methods.source_free import UNCHANGED_MODEL_WARNING, SourceFreeMUDA
from muda_tf.stages.checkpoint_evaluator import CheckpointEvaluator, EvaluatedCheckpoint
from muda_tf.training.checkpoint_selection import CheckpointSelection, select_checkpoint

_MAX_OOD_SAMPLE_SIZE = 2000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`served` is the selected checkpoint, calibrated; `verdict` is its entry in metrics.json.

    `evidence` is the verdict's label-free arguments, and `drop_in` the adapted imported model.
    """

    selection: CheckpointSelection
    served: EvaluatedCheckpoint
    verdict: dict[str, Any]
    evidence: dict[str, Any]
    drop_in: keras.Model | None = None


def evaluate_run(evaluator: CheckpointEvaluator, training_hashes: frozenset[str]) -> Evaluation:
    """Return the model to serve and the verdict on it.

    The scoring labels enter the verdict once the model is final, and nothing else.
    """
    selection = _select_checkpoint(evaluator)
    evidence = _collect_evidence(evaluator, selection)
    return calibrate_checkpoint(evaluator, selection, evidence, training_hashes)


def calibrate_checkpoint(
    evaluator: CheckpointEvaluator,
    selection: CheckpointSelection,
    evidence: dict[str, Any],
    training_hashes: frozenset[str],
    calibration_mask: np.ndarray | None = None,
) -> Evaluation:
    """Fit the OOD detector, and the temperature on the masked target sample or else all of it."""
    selected = evaluator.evaluate(selection.step)
    detector, task = _fit_ood_detector(evaluator, selected), evaluator.task
    measured = _count_correct(selected, detector, task.target_validation, task.ood_validation)
    verdict, temperature = compute_verdict(**evidence, measured=measured), 1.0
    if evaluator.job.recipe.calibrate:
        rows = slice(None) if calibration_mask is None else calibration_mask
        temperature = fit_temperature(selected.target.probabilities[rows], verdict["accuracy"])
    evaluator.calibrate(temperature)
    model = dataclasses.replace(
        selected.model,
        temperature=temperature,
        ood_detector=detector,
        training_hashes=training_hashes,
    )
    served = dataclasses.replace(selected, model=model, target_outputs=evaluator.run_target(model))
    predictions = evaluator.predict_test(served)  # Cached, and the metrics read it too.
    scored = _count_correct(selected, detector, task.target_test, task.ood_test, predictions)
    if scored and (not measured or scored[1] >= measured[1]):  # The two sets may overlap.
        without_scores = {key: verdict[key] for key in ("status", "accuracy", "low", "high")}
        verdict = {
            **compute_verdict(**evidence, measured=scored),
            "without_scoring_labels": without_scores,
        }
    return Evaluation(selection, served, {**verdict, "temperature": temperature}, evidence)


def _select_checkpoint(evaluator: CheckpointEvaluator) -> CheckpointSelection:
    recipe, alignment = evaluator.job.recipe, evaluator.alignment

    def detect_collapse(before: UnsupervisedMetrics, after: UnsupervisedMetrics) -> str | None:
        # Pseudo-labels prevent a collapse, and a class-imbalanced target should narrow them.
        if evaluator.teaching or (alignment and alignment.aligner.class_balance_ < 0.5):
            return None
        source_count = len(evaluator.task.source_validation.labels)
        return CollapseDetector(recipe.max_source_drop).detect(before, after, source_count)

    return select_checkpoint(
        lambda step: evaluator.evaluate(step).metrics,
        detect_collapse,
        evaluator.checkpoints.list_steps(),
        recipe.steps,
        recipe.guard,
    )


def _collect_evidence(
    evaluator: CheckpointEvaluator, selection: CheckpointSelection
) -> dict[str, Any]:
    """Return the label-free arguments of `compute_verdict`."""
    method, task = evaluator.job.method, evaluator.task
    source, count = None, len(task.source_validation.labels)
    if count:
        best = max(evaluator.evaluate(step).source_accuracy or 0 for step in (0, selection.step))
        source = round(best * count), count
    warning = selection.collapse and f"Adaptation went wrong: {selection.collapse}."
    has_labels = len(task.source.labels) or task.target_train
    is_unchanged = isinstance(method, SourceFreeMUDA) and (
        method.is_target_dominated or not selection.last_step
    )
    if is_unchanged and not has_labels:
        warning = warning or UNCHANGED_MODEL_WARNING
    return {
        "estimate": _estimate_accuracy(evaluator, selection, source),
        "num_classes": len(task.class_names),
        "target_size": len(task.target),
        "source": source,
        "warning": warning,
    }


def _estimate_accuracy(
    evaluator: CheckpointEvaluator, selection: CheckpointSelection, source: Counts | None
) -> AccuracyEstimate:
    selected, teaching = evaluator.evaluate(selection.step), evaluator.teaching
    if not teaching:
        other = evaluator.evaluate(0 if selection.step else selection.last_step)
        return estimate_without_evidence(
            other.target, selected.target, source and source[0] / source[1]
        )
    predictions = selected.model.run_head(teaching.sample.features)["probabilities"].argmax(axis=1)
    fidelity = float(np.mean(predictions == teaching.pseudo_labels))
    is_unlabelled = teaching.sample.labels == UNLABELLED
    unknown_fraction = float(np.mean(teaching.open_set.is_unknown_ & is_unlabelled))
    num_classes, is_low_resolution = (
        len(evaluator.task.class_names),
        evaluator.job.recipe.is_low_resolution,
    )
    estimate = teaching.accuracy.estimate(
        num_classes, len(predictions), fidelity, unknown_fraction, is_low_resolution
    )
    return update_with_training_labels(estimate, teaching.ensemble.held_out_correct_)


def _count_correct(
    selected: EvaluatedCheckpoint,
    detector: OODDetector,
    known: LabelledDomain | None,
    unknown: np.ndarray | None,
    predictions: Predictions | None = None,
) -> Counts | None:
    """An image of no class counts as an error unless the model flags it.

    `predictions` are those of `known`, if they have been computed already.
    """
    correct = []
    if known:
        predictions = predictions or Predictions.from_outputs(selected.model.run_head(known.inputs))
        correct += list(predictions.classes == known.labels)
    if unknown is not None:
        embeddings = selected.model.run_head(unknown)["embedding"]
        correct += list(detector.score(embeddings) > detector.threshold_)
    return (int(np.sum(correct)), len(correct)) if correct else None


def _fit_ood_detector(evaluator: CheckpointEvaluator, selected: EvaluatedCheckpoint) -> OODDetector:
    """Fit it on a frozen backbone's features, or else on F's."""
    task, recipe, teaching = evaluator.task, evaluator.job.recipe, evaluator.teaching
    is_frozen = selected.model.encoder is not None

    def embed(inputs: np.ndarray) -> np.ndarray:
        return inputs if is_frozen else selected.model.run_head(inputs)["embedding"]

    labelled = [task.target_train.map_inputs(embed)] if task.target_train else []
    if len(task.source.labels):
        indices = sample_per_class(task.source.labels, recipe.novelty_filter.max_references)
        labelled.append(task.source.select(indices).map_inputs(embed))
    if teaching:
        target, is_unknown = (
            LabelledDomain(teaching.sample.features, teaching.pseudo_labels),
            teaching.open_set.is_unknown_,
        )
        known = concatenate_domains(*labelled, target.select(~is_unknown))
        return recipe.ood_detector.fit(known, target.inputs[is_unknown])
    target = LabelledDomain(selected.target_outputs["embedding"], selected.target.classes)
    target = target.select(sample_indices(len(target.labels), _MAX_OOD_SAMPLE_SIZE))
    # A class with no labelled image is represented by the mean of the images assigned to it.
    means = LabelledDomain(compute_class_means(target), np.unique(target.labels))
    is_absent = ~np.isin(means.labels, [label for domain in labelled for label in domain.labels])
    known = concatenate_domains(*labelled, means.select(is_absent))
    # F's outputs are positive, and their common component carries no information.
    mean = known.inputs.mean(axis=0) * (not is_frozen and len(known.inputs) > 1)
    shift = evaluator.alignment.aligner.shift if evaluator.alignment else 0.0
    ood_samples = target.inputs[:0] if task.ood_samples is None else embed(task.ood_samples)
    is_unknown = recipe.novelty_filter.find_unknown(
        known.map_inputs(lambda embeddings: embeddings - mean),
        target.inputs - mean,
        shift,
        labelled[0].inputs - mean if task.target_train else None,
        ood_samples - mean,
    )
    unknown = np.concatenate([target.inputs[is_unknown], ood_samples])
    return recipe.ood_detector.fit(
        concatenate_domains(*labelled, target.select(~is_unknown)), unknown, mean
    )
