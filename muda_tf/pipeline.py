"""A job's path through the stages: index, restore, encode, teach, align, train, evaluate, save."""

import dataclasses
from pathlib import Path

from muda_tf import devices
from muda_tf.config.gin_adapter import Config
from muda_tf.data.index import DatasetIndex
from muda_tf.data.loader import ImageLoader
from muda_tf.data.task import Task
from muda_tf.estimators.label_issues import LabelIssue
from muda_tf.networks.fitted_model import FittedModel
from muda_tf.networks.imported.network import list_extra_members
from muda_tf.stages.align import align_domains
from muda_tf.stages.checkpoint_evaluator import CheckpointEvaluator
from muda_tf.stages.distill import build_student, distill
from muda_tf.stages.encode import encode_task
from muda_tf.stages.evaluate import evaluate_run
from muda_tf.stages.index import IndexedTask, index_task, separate_ood_validation
from muda_tf.stages.job import Job, build_job
from muda_tf.stages.restore import build_manifest, is_finished, restore_run, write_run_description
from muda_tf.stages.save import save_results
from muda_tf.stages.teach import list_label_issues, teach
from muda_tf.stages.train import train_model
from muda_tf.storage import schemas
from muda_tf.storage.arguments import AdaptArguments
from muda_tf.storage.files import write_csv
from muda_tf.storage.locking import lock_run, validate_output_directory
from muda_tf.storage.manifest import DataPolicy, find_default_directory
from muda_tf.storage.run_directory import RunDirectory
from muda_tf.training.checkpoints import Checkpoints, History


@dataclasses.dataclass(frozen=True)
class PipelineResult:
    """What the export stage needs.

    Attributes:
        task: Not encoded.
        model: The served model, if this call produced and saved it.
        is_chief: False on the other workers of a cluster, which write nothing.
    """

    directory: RunDirectory
    task: Task
    model: FittedModel | None
    is_chief: bool


def run_pipeline(
    config: Config,
    directory: RunDirectory | None = None,
    data_dir: Path = Path(),
    *,
    index: DatasetIndex | None = None,
    loader: ImageLoader | None = None,
    arguments: AdaptArguments | None = None,
    save_models: bool = True,
) -> PipelineResult:
    """Train or resume a run, and save its results, unless it has already finished.

    Args:
        config: The settings.
        directory: By default, one under runs/ that is named by the settings and the data.
        data_dir: The directory that the recipe's task factory reads.
        index: What that factory returns, if it has been called already.
        loader: One that has read some of the images already.
        arguments: Those of `adapt`, from which later commands repeat or update the run.
        save_models: Whether to write the models, and not only the metrics.

    Raises:
        UserError: If a setting or a file is wrong, or the directory holds a different run.
    """
    if directory:
        validate_output_directory(directory)
    stored = directory.manifest if directory and directory.has_started else {}
    job = build_job(config, data_dir, index, loader, stored.get("precision"))
    policy = schemas.DATA_POLICY.load(DataPolicy, stored.get("data_policy", {}))
    indexed = index_task(job, policy)
    manifest = build_manifest(job, indexed, arguments, policy)
    run = directory or find_default_directory(config.name, manifest, config.unspecified_settings)
    if not devices.is_chief(job.strategy):
        job, _ = restore_run(job, run, manifest)
        _train(job, indexed, run, is_chief=False)
        return PipelineResult(run, indexed.task, None, is_chief=False)
    with lock_run(run):
        job, manifest = restore_run(job, run, manifest)
        write_run_description(job, indexed, run, manifest)
        model = None
        if not is_finished(job, indexed, run, save_models):
            model = _train_and_save(job, indexed, run, save_models or run.model_file.exists())
    return PipelineResult(run, indexed.task, model, is_chief=True)


def _train(
    job: Job, indexed: IndexedTask, run: RunDirectory, is_chief: bool
) -> tuple[CheckpointEvaluator, History]:
    paths = separate_ood_validation(job, indexed.task)
    task = encode_task(job, paths)
    members = list_extra_members(job.network)
    teaching = teach(job, paths.training_data, task.training_data, run, is_chief, members)
    data, distillation, alignment = align_domains(job, task.training_data, teaching, run, is_chief)
    history = train_model(job, data, distillation, run, is_chief)
    checkpoints = Checkpoints(run.checkpoint_directory)
    return CheckpointEvaluator(job, task, teaching, alignment, checkpoints), history


def _train_and_save(
    job: Job, indexed: IndexedTask, run: RunDirectory, save_models: bool
) -> FittedModel | None:
    student = build_student(job, len(indexed.task.class_names))  # A download may fail, so first.
    evaluator, history = _train(job, indexed, run, is_chief=True)
    if issues := list_label_issues(evaluator.teaching, indexed.task.training_data):
        write_csv(run.label_issues_file, LabelIssue._fields, issues)
    evaluation = evaluate_run(evaluator, _collect_training_hashes(job, indexed))
    paths = separate_ood_validation(job, indexed.task)
    evaluator, evaluation = distill(evaluator, evaluation, paths, student)
    save_results(run, indexed, evaluator, evaluation, history, save_models)
    return evaluation.served.model if save_models else None


def _collect_training_hashes(job: Job, indexed: IndexedTask) -> frozenset[str]:
    labelled = filter(None, [indexed.task.source, indexed.task.target_train])
    paths = [path for domain in labelled for path in domain.inputs] if indexed.pixel_hashes else []
    return frozenset(
        content_id for path in paths for content_id in job.loader.get_content_ids(path)
    )
