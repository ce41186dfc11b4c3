"""Stage 8: distil the served ensemble into a drop-in for the user's model, or a small model."""

import dataclasses
import functools
import logging
from typing import Any, override

import keras
import numpy as np

from muda_tf.backbones.encoder import Encoder
from muda_tf.data.sampling import sample_per_class
from muda_tf.data.task import LabelledDomain, Task, concatenate_domains
from muda_tf.estimators.accuracy import AccuracyEstimate
from muda_tf.estimators.calibration import apply_temperature
from muda_tf.evaluation.metrics import compute_accuracy, compute_wilson_interval
from muda_tf.evaluation.predictions import Predictions
from muda_tf.networks.fitted_model import FittedModel
from muda_tf.networks.imported.keras_model import ImportedKerasModel
from muda_tf.networks.imported.network import merge_adapted_weights
from muda_tf.networks.mobilenet import build_mobilenet_classifier
from muda_tf.stages.checkpoint_evaluator import CheckpointEvaluator, EvaluatedCheckpoint
from muda_tf.stages.evaluate import Evaluation, calibrate_checkpoint
from muda_tf.stages.job import Job
from muda_tf.training.recipe import use_seed_and_precision

_log = logging.getLogger(__name__)

# The drop-in's validation split decides one comparison; the small model's gives its verdict.
_DROP_IN_VALIDATION_FRACTION, _SMALL_MODEL_VALIDATION_FRACTION = 0.1, 0.2
_MAX_VALIDATION_SIZE = 500


@dataclasses.dataclass(frozen=True)
class DistillationData:
    """A student's training images and targets, and the target images that it must not see.

    Attributes:
        labelled_count: How many of the first `paths` have the user's own target labels.
        is_validation: A mask over the evaluator's target sample.
        validation: The paths of that mask, with the ensemble's classes.
    """

    paths: np.ndarray
    probabilities: np.ndarray
    labelled_count: int
    is_validation: np.ndarray
    validation: LabelledDomain


class StudentEvaluator(CheckpointEvaluator):
    """Evaluates a student in place of the served step, and every other step as `parent` does.

    Args:
        paths: The task, not encoded.
    """

    def __init__(
        self, parent: CheckpointEvaluator, paths: Task, student: FittedModel, step: int
    ) -> None:
        def encode(inputs: np.ndarray) -> np.ndarray:
            assert student.framing
            return parent.job.loader.load(inputs, student.framing, student.encoder)

        task, teaching = paths.map_inputs(encode), parent.teaching
        if teaching:
            sample = dataclasses.replace(teaching.sample, features=encode(teaching.sample.paths))
            teaching = dataclasses.replace(teaching, sample=sample)
        super().__init__(parent.job, task, teaching, None, parent.checkpoints)
        self._parent, self._encoder, accuracy = parent, student.encoder, None
        if len((validation := task.source_validation).labels):
            predictions = Predictions.from_outputs(student.run_head(validation.inputs))
            accuracy = compute_accuracy(predictions, validation.labels)
        outputs = self.run_target(student)
        self._evaluated[step] = EvaluatedCheckpoint(step, student, outputs, accuracy)

    @override
    def evaluate(self, step: int) -> EvaluatedCheckpoint:
        return self._evaluated.get(step) or self._parent.evaluate(step)

    @override
    def get_owner(self, checkpoint: EvaluatedCheckpoint) -> CheckpointEvaluator:
        return self if checkpoint.model.encoder is self._encoder else self._parent

    @override
    def predict_test(self, checkpoint: EvaluatedCheckpoint) -> Predictions | None:
        owner = self.get_owner(checkpoint)
        return super().predict_test(checkpoint) if owner is self else owner.predict_test(checkpoint)


def distill(
    evaluator: CheckpointEvaluator, evaluation: Evaluation, paths: Task, student: keras.Model | None
) -> tuple[CheckpointEvaluator, Evaluation]:
    """Return the evaluator and the evaluation of the model to serve, with any drop-in.

    Args:
        evaluator, evaluation: Those of the adapted model.
        paths: The task, not encoded.
        student: The result of `build_student`.
    """
    drop_in = _build_drop_in(evaluator, evaluation.served, paths)
    if student:
        evaluator, evaluation = _train_small_model(student, evaluator, evaluation, paths)
    return evaluator, dataclasses.replace(evaluation, drop_in=drop_in)


def build_student(job: Job, num_classes: int) -> keras.Model | None:
    """Return the untrained small model, or None if none is requested or the network is small.

    Raises:
        UserError: If its pretrained weights are unavailable.
    """
    recipe, framing = job.recipe, job.network.framing
    if not (recipe.student and job.encoder and framing):
        return None
    with use_seed_and_precision(recipe.seed, "float32"):
        return build_mobilenet_classifier(recipe.student, framing, num_classes)


def discount_estimate(estimate: AccuracyEstimate, agreed: int, count: int) -> AccuracyEstimate:
    """Return the estimate for a student that matches its teacher on `agreed` of `count` images.

    Every disagreement counts as an error of the student, although some correct the teacher.
    """
    low, high = compute_wilson_interval(agreed, count)
    accuracy = estimate.accuracy * agreed / count
    return AccuracyEstimate(
        accuracy,
        min(estimate.low * low, accuracy),
        max(estimate.high * high, accuracy),
        f"{estimate.explanation} The small model agrees with the ensemble on {agreed} of {count} "
        "images that it was not trained on.",
        estimate.has_evidence,
    )


def _build_drop_in(
    evaluator: CheckpointEvaluator, served: EvaluatedCheckpoint, paths: Task
) -> keras.Model | None:
    job, network = evaluator.job, evaluator.job.network
    imported, preprocessings = network.imported, network.member_preprocessings
    if not (isinstance(imported, ImportedKerasModel) and imported.is_trainable):
        return None
    if not preprocessings:
        evaluator.checkpoints.load_weights(job.method, served.step)
        return merge_adapted_weights(network)
    _log.info("Training the last stage of the drop-in model.")
    data = _split_target(evaluator, served, paths, _DROP_IN_VALIDATION_FRACTION)
    model = imported.copy_for_training()
    convert = imported.layout.convert_pixels
    converters = [functools.partial(convert, preprocessing=p) for p in preprocessings]
    options = {"converters": converters, "from_logits": not imported.outputs_probabilities}
    bit_depth = network.framing.bit_depth if network.framing else None
    framing = dataclasses.replace(imported.framing, bit_depth=bit_depth)
    _train_last_stage(job, model, data, framing=framing, **options)
    drop_in = imported.create_drop_in(model)
    images, labels = data.validation.inputs, data.validation.labels

    def count_agreements(candidate: ImportedKerasModel) -> float:
        logits = [candidate.predict_logits(images, p, bit_depth) for p in preprocessings]
        return np.sum(np.argmax(logits, axis=-1) == labels) / len(preprocessings)

    before, after = map(count_agreements, (imported, ImportedKerasModel(drop_in)))
    _log.info(
        "Of %d held-out images, your model agrees with the served one on %.0f, and after training "
        "on %.0f.%s",
        *(len(labels), before, after, "" if after > before else " The drop-in is unchanged."),
    )
    return drop_in if after > before else imported.model


def _train_small_model(
    model: keras.Model, evaluator: CheckpointEvaluator, evaluation: Evaluation, paths: Task
) -> tuple[CheckpointEvaluator, Evaluation]:
    _log.info("Training the small model.")
    job, served, framing = evaluator.job, evaluation.served, evaluator.job.network.framing
    assert framing
    data = _split_target(evaluator, served, paths, _SMALL_MODEL_VALIDATION_FRACTION)
    _train_last_stage(job, model, data, framing=framing)
    encoder, *head = model.layers
    student = FittedModel(
        keras.Sequential(head), paths.class_names, framing, Encoder(encoder, framing)
    )
    student_evaluator = StudentEvaluator(evaluator, paths, student, served.step)
    classes = student_evaluator.evaluate(served.step).target.classes[data.is_validation]
    agreed = int(np.sum(classes == data.validation.labels))
    estimate = discount_estimate(evaluation.evidence["estimate"], agreed, len(classes))
    return student_evaluator, calibrate_checkpoint(
        student_evaluator,
        evaluation.selection,
        {**evaluation.evidence, "estimate": estimate},
        served.model.training_hashes,
        data.is_validation,
    )


def _train_last_stage(job: Job, model: keras.Model, data: DistillationData, **options: Any) -> None:
    job.recipe.distiller.train_last_stage(
        model,
        data.paths,
        data.probabilities,
        required_count=data.labelled_count,
        seed=job.recipe.seed,
        **options,
    )


def _split_target(
    evaluator: CheckpointEvaluator, served: EvaluatedCheckpoint, paths: Task, fraction: float
) -> DistillationData:
    """Images are split by pixel hash, so that duplicates stay together.

    The images whose labels measure accuracy are never trained on. Source images are, up to half
    the number of target images, unless the user's labels contradict the source.
    """
    pixel_hashes, target = evaluator.job.loader.pixel_hashes, paths.target[evaluator.target_indices]
    hashes = np.array([pixel_hashes[path] for path in target])

    def is_in(domain: LabelledDomain | None) -> np.ndarray:
        return np.isin(hashes, [pixel_hashes[path] for path in domain.inputs] if domain else [])

    is_labelled = is_in(paths.target_train)
    candidates = np.unique(hashes if is_labelled.all() else hashes[~is_labelled])
    count = int(np.clip(fraction * len(candidates), 1, _MAX_VALIDATION_SIZE))
    held_out = np.random.default_rng(evaluator.job.recipe.seed).permutation(candidates)[:count]
    is_validation = np.isin(hashes, held_out) | is_in(paths.target_validation)
    is_training = ~(is_validation | is_labelled)
    if not is_training.any():  # Too few images to split, which the verdict reports.
        is_training = ~is_labelled

    no_images = paths.source.select(np.arange(0))
    source, teaching = paths.source, evaluator.teaching
    source_count = is_training.sum() / 2 * (teaching.ensemble.source_weight_ if teaching else 1)
    if teaching:
        suspects = teaching.label_issues.indices_
        source = source.select(np.delete(np.arange(len(source.labels)), suspects))
    if len(source.labels):
        source = source.select(sample_per_class(source.labels, int(source_count)))
    target_train = paths.target_train or no_images
    labelled = concatenate_domains(target_train, source)
    one_hot = np.eye(len(paths.class_names))[labelled.labels.astype(int)]
    # A pessimistic verdict calibrates the probabilities to nearly uniform, which teaches nothing.
    uncalibrated = apply_temperature(served.target.probabilities, 1 / served.model.temperature)
    return DistillationData(
        np.concatenate([labelled.inputs, target[is_training]]),
        np.concatenate([one_hot, uncalibrated[is_training]]),
        len(target_train.labels),
        is_validation,
        LabelledDomain(target, served.target.classes).select(is_validation),
    )
