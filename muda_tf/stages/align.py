"""Stage 5: align the domains' frozen features for an ensemble, and assemble the training data."""

import dataclasses
import logging

import numpy as np
from scipy.special import softmax

from muda_tf.data.sampling import sample_indices, sample_per_class
from muda_tf.data.task import UNKNOWN, Distillation, LabelledDomain, TrainingData
from muda_tf.estimators.base import load_estimators, save_estimators
from muda_tf.estimators.feature_alignment import FeatureAligner
from muda_tf.estimators.linear_probe import LinearProbe
from muda_tf.stages.job import Job
from muda_tf.stages.teach import Teaching
from muda_tf.storage.feature_store import transform_rows
from muda_tf.storage.run_directory import RunDirectory
from muda_tf.training.recipe import Recipe

_log = logging.getLogger(__name__)
_MAX_SHIFT_SAMPLE_SIZE = 5000


@dataclasses.dataclass(frozen=True)
class Alignment:
    """The fitted estimators that, with the trained heads, make an ensemble's model."""

    aligner: FeatureAligner
    source_probe: LinearProbe
    target_probe: LinearProbe


def align_domains(
    job: Job, data: TrainingData, teaching: Teaching | None, run: RunDirectory, is_chief: bool
) -> tuple[TrainingData, Distillation | None, Alignment | None]:
    """Return what the method trains on and, for an ensemble, its alignment.

    A resumed run reads the alignment that it saved, and does not fit another.
    """
    if job.network.head_count == 1:
        return (
            dataclasses.replace(data, target=_pool(data.target, data.previous_targets)),
            None,
            None,
        )
    recipe, probe = job.recipe, job.recipe.linear_probe
    if teaching:
        data = dataclasses.replace(data, source=_get_clean_source(data, teaching))
    else:
        data = dataclasses.replace(data, target=_exclude_unknown(recipe, data))
    previous, labelled = _map_to_current_target(recipe, data)
    unfitted = {"aligner": recipe.feature_aligner, "source_probe": probe, "target_probe": probe}
    if estimators := load_estimators(unfitted, run.estimators_file):
        alignment = Alignment(**estimators)
    else:
        alignment = (
            _fit_to_teacher(job, data, teaching) if teaching else _fit(recipe, data, labelled)
        )
        if is_chief:
            save_estimators(vars(alignment), run.estimators_file)
    aligner = alignment.aligner
    aligned = dataclasses.replace(
        data,
        source=data.source.map_inputs(aligner.transform_source),
        target=aligner.transform_target(_pool(data.target, previous)),
        target_train=labelled and labelled.map_inputs(aligner.transform_target),
    )
    if not teaching:
        return aligned, None, alignment
    logits = transform_rows(alignment.target_probe.predict_logits, aligned.target)
    pseudo_labelled = _get_pseudo_labelled(teaching).map_inputs(aligner.transform_target)
    distillation = Distillation(
        pseudo_labelled, softmax(logits, axis=1), _get_source_weight(job, teaching)
    )
    return aligned, distillation, alignment


def _fit(recipe: Recipe, data: TrainingData, labelled: LabelledDomain | None) -> Alignment:
    aligner, num_classes = (
        recipe.feature_aligner.fit(data.source, data.target, recipe.linear_probe),
        len(data.class_names),
    )
    source = data.source.map_inputs(aligner.transform_source)
    source_probe = target_probe = recipe.linear_probe.fit(source, num_classes)
    if labelled:
        target_probe = source_probe.fit(
            source, num_classes, labelled.map_inputs(aligner.transform_target)
        )
    if labelled and len(set(labelled.labels)) == 1:
        # Labels that are all of one class must not take images away from that class.
        aligned, label = aligner.transform_target(data.target), labelled.labels[0]
        target_probe = max(
            (target_probe, source_probe),
            key=lambda probe: np.sum(probe.predict_logits(aligned).argmax(axis=1) == label),
        )
    return Alignment(aligner, source_probe, target_probe)


def _fit_to_teacher(job: Job, data: TrainingData, teaching: Teaching) -> Alignment:
    recipe, pseudo_labelled, num_classes = (
        job.recipe,
        _get_pseudo_labelled(teaching),
        len(data.class_names),
    )
    prior = (
        np.bincount(pseudo_labelled.labels, minlength=num_classes)[np.unique(data.source.labels)]
        + 1e-6
    )
    balance = 1 - teaching.ensemble.dominance_
    aligner = recipe.feature_aligner.fit_to_prior(
        data.source, data.target, prior / prior.sum(), balance
    )
    source, probe = data.source.map_inputs(aligner.transform_source), recipe.linear_probe
    target = pseudo_labelled.map_inputs(aligner.transform_target)
    distilled = probe.fit_to_pseudo_labels(
        source, num_classes, target, _get_source_weight(job, teaching)
    )
    return Alignment(aligner, probe.fit(source, num_classes), distilled)


def _get_clean_source(data: TrainingData, teaching: Teaching) -> LabelledDomain:
    """Without a source, the unadapted members' predictions stand in for one."""
    if not len(data.source.labels):
        return LabelledDomain(teaching.sample.features, teaching.ensemble.initial_labels_)
    return data.source.select(
        np.delete(np.arange(len(data.source.labels)), teaching.label_issues.indices_)
    )


def _get_source_weight(job: Job, teaching: Teaching) -> float:
    return teaching.ensemble.source_weight_ if len(job.data.source.labels) else 0.0


def _get_pseudo_labelled(teaching: Teaching) -> LabelledDomain:
    sample = teaching.sample
    return LabelledDomain(sample.features, teaching.pseudo_labels).select(sample.labels != UNKNOWN)


def _pool(target: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
    """Add no more previous images than there are new ones, which they would outweigh."""
    if previous is None:
        return target
    return np.concatenate([target, previous[sample_indices(len(previous), len(target))]])


def _map_to_current_target(
    recipe: Recipe, data: TrainingData
) -> tuple[np.ndarray | None, LabelledDomain | None]:
    """Return the previous targets' and the labelled features, under this target's shift."""
    if data.previous_targets is None:
        return None, data.target_train
    old, new = (
        recipe.feature_aligner.fit(data.source, features, recipe.linear_probe)
        for features in (data.previous_targets, data.target)
    )

    def map_features(features: np.ndarray) -> np.ndarray:
        return new.inverse_transform_target(old.transform_target(features))

    labelled, is_previous = data.target_train, data.is_previous_label
    if labelled and is_previous is not None:
        labelled = labelled.map_inputs(lambda x: np.where(is_previous[:, None], map_features(x), x))
    # The heads would split the dominant class of a class-imbalanced target.
    return map_features(data.previous_targets) if old.class_balance_ > 0.5 else None, labelled


def _exclude_unknown(recipe: Recipe, data: TrainingData) -> np.ndarray:
    """Return the target's features, less those that would pull adaptation towards no class."""
    source, target, novelty = data.source, data.target, recipe.novelty_filter
    known = source.select(sample_per_class(source.labels, novelty.max_references))
    sample = target[sample_indices(len(target), _MAX_SHIFT_SAMPLE_SIZE)]
    shift = recipe.feature_aligner.fit(source, sample, recipe.linear_probe).shift
    labelled = data.target_train.inputs if data.target_train else None
    is_unknown = novelty.find_unknown(known, target, shift, labelled, data.ood_samples)
    if not is_unknown.any():
        return target
    _log.info("Adapting without %d target images that resemble no class.", is_unknown.sum())
    return transform_rows(target.__getitem__, np.flatnonzero(~is_unknown))
