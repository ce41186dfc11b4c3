"""Builds the model of any checkpoint, and runs it on the task."""

import dataclasses
from typing import Any

import keras
import numpy as np

from muda_tf.data.sampling import sample_indices
from muda_tf.data.task import Task
from muda_tf.estimators.calibration import apply_temperature
from muda_tf.evaluation import metrics, unsupervised_metrics
from muda_tf.evaluation.predictions import Predictions
from muda_tf.evaluation.unsupervised_metrics import UnsupervisedMetrics
from muda_tf.layers.builtin import clone_with_builtin_layers
from muda_tf.networks.ensemble_heads import build_ensemble_model
from muda_tf.networks.fitted_model import FittedModel
from muda_tf.stages.align import Alignment
from muda_tf.stages.job import Job
from muda_tf.stages.teach import Teaching
from muda_tf.training.checkpoints import Checkpoints

_MAX_TARGET_SAMPLE_SIZE = 10_000


@dataclasses.dataclass(frozen=True)
class EvaluatedCheckpoint:
    """One adaptation step's model, and its outputs on the evaluator's target sample."""

    step: int
    model: FittedModel
    target_outputs: dict[str, np.ndarray]
    source_accuracy: float | None

    @property
    def target(self) -> Predictions:
        return Predictions.from_outputs(self.target_outputs)

    @property
    def metrics(self) -> UnsupervisedMetrics:
        return UnsupervisedMetrics(self.target, self.source_accuracy)


class CheckpointEvaluator:
    """Evaluates each step once. Step 0 is the source-only model.

    Args:
        task: The encoded task.
        teaching: The fitted teacher, if the run has one.
        alignment: That of an ensemble, or None for a single network.

    Attributes:
        target_indices: The sample of the target that is evaluated.
    """

    def __init__(
        self,
        job: Job,
        task: Task,
        teaching: Teaching | None,
        alignment: Alignment | None,
        checkpoints: Checkpoints,
    ) -> None:
        self.job, self.task, self.alignment, self.checkpoints = job, task, alignment, checkpoints
        self.teaching = teaching
        self.target_indices = sample_indices(len(task.target), _MAX_TARGET_SAMPLE_SIZE)
        self._evaluated: dict[int, EvaluatedCheckpoint] = {}
        self._test_predictions: dict[FittedModel, Predictions] = {}

    def build_head(self, step: int) -> keras.Sequential:
        """Return a new model in built-in layers, from F's inputs to logits."""
        method, weighting = self.job.method, self.job.recipe.head_weighting
        self.checkpoints.load_weights(method, step)
        if not self.alignment:
            return clone_with_builtin_layers(method.inference_model())
        aligner, head_count = self.alignment.aligner, self.job.network.head_count
        members = self.alignment.source_probe, aligner.source_mean_, aligner.source_scale_
        if step:
            members = self.alignment.target_probe, aligner.target_mean_, aligner.target_scale_
        # Pseudo-labels keep the heads from splitting a dominant class.
        balance = aligner.class_balance_ if step and not self.teaching else 1
        weights = weighting.compute_weights(head_count, balance)
        rate = weighting.member_dropout_rate
        return build_ensemble_model(method.inference_model(), *members, weights, rate)

    def evaluate(self, step: int) -> EvaluatedCheckpoint:
        if step not in self._evaluated:
            job, validation, accuracy = self.job, self.task.source_validation, None
            head, class_names = self.build_head(step), self.task.class_names
            model = FittedModel(head, class_names, job.network.framing, job.encoder)
            if len(validation.labels):
                outputs = model.run_head(self.shift_source(validation.inputs, step))
                accuracy = metrics.compute_accuracy(
                    Predictions.from_outputs(outputs), validation.labels
                )
            self._evaluated[step] = EvaluatedCheckpoint(
                step, model, self.run_target(model), accuracy
            )
        return self._evaluated[step]

    def calibrate(self, temperature: float) -> None:
        """Give every evaluated checkpoint this temperature, so that their metrics compare."""
        for step, checkpoint in self._evaluated.items() if temperature != 1 else ():
            model = dataclasses.replace(checkpoint.model, temperature=temperature)
            probabilities = apply_temperature(checkpoint.target.probabilities, temperature)
            outputs = {**checkpoint.target_outputs, "probabilities": probabilities}
            self._evaluated[step] = dataclasses.replace(
                checkpoint, model=model, target_outputs=outputs
            )

    def get_owner(self, checkpoint: EvaluatedCheckpoint) -> CheckpointEvaluator:
        """Return the evaluator whose `task` is encoded for the checkpoint's model."""
        return self

    def run_target(self, model: FittedModel) -> dict[str, np.ndarray]:
        return model.run_head(self.task.target[self.target_indices])

    def shift_source(self, inputs: np.ndarray, step: int) -> np.ndarray:
        """Return source inputs under the covariate shift that the step's model removes."""
        if not (self.alignment and step):
            return inputs
        aligner = self.alignment.aligner
        return aligner.inverse_transform_target(aligner.transform_source(inputs))

    def predict_test(self, checkpoint: EvaluatedCheckpoint) -> Predictions | None:
        """Return the predictions on the images that have scoring labels, if any do."""
        test, model = self.task.target_test, checkpoint.model
        if test is None:
            return None
        if test.inputs is self.task.target and len(test.inputs) == len(self.target_indices):
            return checkpoint.target
        if model not in self._test_predictions:
            self._test_predictions[model] = Predictions.from_outputs(model.run_head(test.inputs))
        return self._test_predictions[model]

    def summarize(self, checkpoint: EvaluatedCheckpoint) -> dict[str, Any]:
        """Return one model's entry in metrics.json."""
        task, target, scores = self.task, checkpoint.target, {}
        if task.target_test and (predictions := self.predict_test(checkpoint)):
            scores = metrics.compute_metrics(predictions, task.target_test.labels, task.class_names)
        distribution = unsupervised_metrics.compute_class_distribution(target).tolist()
        baseline = self.evaluate(0).target
        return {
            "step": checkpoint.step,
            "source_accuracy": checkpoint.source_accuracy,
            "source_images": len(task.source_validation.labels),
            "target_accuracy": scores.get("accuracy"),
            "target_images": scores.get("images"),
            "target_mean_class_accuracy": scores.get("mean_class_accuracy"),
            "target_class_accuracy": scores.get("class_accuracy"),
            "target_calibration_error": scores.get("calibration_error"),
            "confidence": float(target.confidence.mean()),
            "uncertainty": float(target.uncertainty.mean()),
            "information": unsupervised_metrics.compute_mutual_information(target),
            "effective_classes": unsupervised_metrics.count_effective_classes(target),
            "changed_share": unsupervised_metrics.compute_changed_fraction(baseline, target),
            "class_mix": dict(zip(task.class_names, distribution, strict=True)),
        }
