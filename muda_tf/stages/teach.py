"""Stage 4: a vision-language backbone and the class names pseudo-label a sample of the target.

The large backbone encodes only a bounded sample, and is no part of the served model.
"""

import dataclasses
import logging
import re
from collections.abc import Callable, Sequence

import numpy as np

from muda_tf.backbones.siglip import SigLIP
from muda_tf.data.task import UNKNOWN, LabelledDomain, TrainingData, are_paths
from muda_tf.errors import UserError
from muda_tf.estimators.accuracy import AccuracyEstimator
from muda_tf.estimators.base import load_estimators, save_estimators
from muda_tf.estimators.imported_member import are_names_descriptive, weigh_text_member
from muda_tf.estimators.label_issues import LabelIssue, LabelIssueDetector
from muda_tf.estimators.members import (
    create_member,
    fit_source_member,
    fit_text_member,
    measure_relevance,
)
from muda_tf.estimators.neighbours import normalize_rows
from muda_tf.estimators.open_set import OpenSetLabeller
from muda_tf.estimators.teacher import UNLABELLED, TeacherEnsemble
from muda_tf.stages.job import Job
from muda_tf.storage.run_directory import RunDirectory

_log = logging.getLogger(__name__)

# From image paths to N x K logits. An imported model joins the ensemble as one of these.
type ExtraMember = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class TeacherSample:
    """The target images that the teacher sees: a sample, and all that the user labelled.

    Attributes:
        features: Those of the served backbone.
        labels: The user's training label, `UNKNOWN` or `UNLABELLED`.
    """

    paths: np.ndarray
    features: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Teaching:
    """The sample, and the estimators that were fitted on it."""

    sample: TeacherSample
    ensemble: TeacherEnsemble
    open_set: OpenSetLabeller
    label_issues: LabelIssueDetector
    accuracy: AccuracyEstimator

    @property
    def pseudo_labels(self) -> np.ndarray:
        return self.ensemble.probabilities_.argmax(axis=1)


def teach(
    job: Job,
    paths: TrainingData,
    features: TrainingData,
    run: RunDirectory,
    is_chief: bool,
    extra_members: Sequence[ExtraMember] = (),
) -> Teaching | None:
    """Return the fitted teacher, or None if the recipe names none. A resumed run reads its own.

    Args:
        paths, features: The training data before and after the encode stage.
        extra_members: Further independent classifiers, which are weighted like the others.

    Raises:
        UserError: If the teacher's files cannot be had, or the recipe cannot use a teacher.
    """
    recipe = job.recipe
    if not recipe.teacher:
        return None
    if job.network.head_count == 1 or not are_paths(paths.target):
        raise UserError(
            "A teacher needs image files and frozen_network.committee. Set TEACHER = None."
        )
    sample = _select_sample(job, paths, features)
    unfitted = {
        "ensemble": recipe.teacher_ensemble,
        "open_set": recipe.open_set_labeller,
        "label_issues": recipe.label_issue_detector,
        "accuracy": recipe.accuracy_estimator,
    }
    estimators = load_estimators(unfitted, run.teacher_file)
    if estimators and len(estimators["ensemble"].probabilities_) == len(sample.paths):
        teaching = Teaching(sample, **estimators)
    else:
        teaching = _fit_teacher(job, paths.source, features, sample, extra_members)
    if is_chief:
        fitted = {name: getattr(teaching, name) for name in unfitted}
        save_estimators(fitted, run.teacher_file, paths=sample.paths.astype(str))
    return teaching


def list_label_issues(teaching: Teaching | None, paths: TrainingData) -> list[LabelIssue]:
    """Return the source images that were left out of training because their label is suspect."""
    if not (teaching and len(teaching.label_issues.indices_)):
        return []
    issues, names = teaching.label_issues, paths.class_names
    suspects = paths.source.select(issues.indices_)
    rows = zip(
        suspects.inputs, suspects.labels, issues.suggested_labels_, issues.scores_, strict=True
    )
    return [
        LabelIssue(path, names[old], names[new], round(float(score), 2))
        for path, old, new, score in rows
    ]


def create_prompt(class_name: str) -> str:
    """Return a caption for a class, with a name such as `001.SeaLake` or `sea_lake` as words."""
    words = re.sub(r"^\d+[._ -]+(?=[^\W\d])", "", class_name).replace("_", " ")
    return f"a photo of a {' '.join(re.sub(r'(?<=[a-z]{2})(?=[A-Z][a-z])', ' ', words).split())}."


def _select_sample(job: Job, paths: TrainingData, features: TrainingData) -> TeacherSample:
    ensemble, hashes = job.recipe.teacher_ensemble, job.loader.pixel_hashes
    parts = []
    if paths.target_train and features.target_train:
        parts.append(
            (paths.target_train.inputs, features.target_train.inputs, paths.target_train.labels)
        )
    if paths.ood_samples is not None and features.ood_samples is not None:
        parts.append(
            (paths.ood_samples, features.ood_samples, np.full(len(paths.ood_samples), UNKNOWN))
        )
    seen = {hashes[path] for part in parts for path in part[0]}
    indices: list[int] = []
    size = max(ensemble.target_sample_size, ensemble.min_images_per_class * len(paths.class_names))
    for index in _order_by_content(job, paths.target):
        if len(indices) < size and hashes[paths.target[index]] not in seen:
            seen.add(hashes[paths.target[index]])
            indices.append(index)
    parts.insert(
        0, (paths.target[indices], features.target[indices], np.full(len(indices), UNLABELLED))
    )
    return TeacherSample(*map(np.concatenate, zip(*parts, strict=True)))


def _order_by_content(job: Job, paths: np.ndarray) -> np.ndarray:
    """Return a random order that seeds and file names do not change, so that caches are reused."""
    return np.argsort([job.loader.file_hashes[path].hex() for path in paths], kind="stable")


def _fit_teacher(
    job: Job,
    source_paths: LabelledDomain,
    features: TrainingData,
    sample: TeacherSample,
    extra_members: Sequence[ExtraMember],
) -> Teaching:
    recipe, ensemble, num_classes = (
        job.recipe,
        job.recipe.teacher_ensemble,
        len(features.class_names),
    )
    assert recipe.teacher
    backbone, descriptions = (
        SigLIP(recipe.teacher, ensemble.merged_share),
        dict(recipe.class_descriptions),
    )
    _log.info("A vision-language model labels a sample of %d target images.", len(sample.paths))

    assert job.network.framing  # The teacher shares its bit depth and its stretch limit.
    framing = dataclasses.replace(job.network.framing, size=backbone.framing.size)

    def embed(paths: np.ndarray) -> np.ndarray:
        return normalize_rows(job.loader.load(paths, framing, backbone))

    texts = backbone.embed_texts(
        [descriptions.get(name) or create_prompt(name) for name in features.class_names]
    )
    issues, target = (
        recipe.label_issue_detector.fit(features.source, num_classes),
        embed(sample.paths),
    )
    if count := len(issues.indices_):
        _log.warning("Leaving out %d source labels that seem wrong: see label_issues.csv.", count)
    source, members = None, []
    if len(source_paths.labels):
        clean = np.delete(np.arange(len(source_paths.labels)), issues.indices_)
        source = _sample_source(job, source_paths.select(clean)).map_inputs(embed)
        pairs = (features.source.select(clean), sample.features), (source, target)
        members = [fit_source_member(*pair, num_classes, ensemble.source_penalty) for pair in pairs]
    members += [create_member(predict_logits(sample.paths)) for predict_logits in extra_members]
    text, graph = (
        fit_text_member(source, target, texts),
        ensemble.build_graph([sample.features, target], num_classes),
    )
    if extra_members and source is None:
        is_descriptive = are_names_descriptive(features.class_names, bool(descriptions))
        text = weigh_text_member(text, members[-1], is_descriptive)
    ensemble = ensemble.fit(members, text, graph, sample.labels)
    open_set = recipe.open_set_labeller.fit(
        source, target, texts, [*members, text], ensemble, graph, sample.labels
    )
    accuracy = recipe.accuracy_estimator.fit(
        members, text, ensemble, measure_relevance(source, target, texts)
    )
    return Teaching(sample, ensemble, open_set, issues, accuracy)


def _sample_source(job: Job, source: LabelledDomain) -> LabelledDomain:
    ensemble, classes = job.recipe.teacher_ensemble, np.unique(source.labels)
    quota = max(-(-ensemble.source_sample_size // len(classes)), ensemble.min_images_per_class)
    order = _order_by_content(job, source.inputs)
    return source.select(
        np.concatenate([order[source.labels[order] == c][:quota] for c in classes])
    )
