"""Stage 2: record what the run is, or resume the run that its directory holds."""

import contextlib
import logging
from typing import Any

import numpy as np

from muda_tf.data.framing import Framing
from muda_tf.data.labels import NONE_OF_THESE
from muda_tf.data.task import Task
from muda_tf.errors import UserError
from muda_tf.stages.index import IndexedTask
from muda_tf.stages.job import Job
from muda_tf.stages.store_images import store_images
from muda_tf.storage import migrations, schemas
from muda_tf.storage.arguments import AdaptArguments
from muda_tf.storage.files import compute_digest, write_csv, write_json, write_text
from muda_tf.storage.manifest import (
    DataDigests,
    DataPolicy,
    filter_identity_settings,
    require_same_run,
)
from muda_tf.storage.run_directory import RunDirectory, is_valid_archive
from muda_tf.training.checkpoints import Checkpoints, get_named_state, get_named_weights

_log = logging.getLogger(__name__)

type Manifest = dict[str, Any]


def build_manifest(
    job: Job, indexed: IndexedTask, arguments: AdaptArguments | None, policy: DataPolicy
) -> Manifest:
    """Return the content of manifest.json for a new run."""
    task, network = indexed.task, job.network
    frozen_weights = job.encoder.weights_digest if job.encoder else compute_digest()
    digests = DataDigests(
        class_names=compute_digest(np.array(task.class_names)),
        source_size=len(task.source.inputs),
        source_images=indexed.digest_inputs(task.source.inputs),
        source_labels=compute_digest(task.source.labels),
        source_validation_size=len(task.source_validation.inputs),
        target_size=len(task.target),
        target_images=indexed.digest_inputs(task.target),
        frozen_weights=network.imported.digest if network.imported else frozen_weights,
        target_labels=indexed.digest_labels(task.target_train),
        ood_samples=indexed.digest_inputs(task.ood_samples),
        previous_targets=indexed.digest_inputs(task.previous_targets),
    )
    manifest = {
        "format_version": schemas.FORMAT_VERSION,
        "framing": network.framing and schemas.FRAMING.dump(network.framing),
        "precision": job.precision,
        "settings": filter_identity_settings(job.config.settings),
        "data": schemas.DATA_DIGESTS.dump(digests),
        "request": arguments and schemas.ARGUMENTS.dump(arguments),
        "data_policy": schemas.DATA_POLICY.dump(policy),
    }
    return {**manifest, "identity": schemas.compute_run_identity(manifest)}


def restore_run(job: Job, run: RunDirectory, manifest: Manifest) -> tuple[Job, Manifest]:
    """Return the job and its manifest, reconciled with the run that the directory holds, if any.

    Raises:
        UserError: If that is a different run, or has trained for more steps than the job has.
    """
    require_same_run(run, manifest, job.config.unspecified_settings)
    if not run.has_started:
        return job, manifest
    stored = run.manifest
    if stored["framing"]:  # A run keeps the bit depth and the stretch limit that it began with.
        job = job.with_framing(schemas.FRAMING.load(Framing, stored["framing"]))
    manifest = {
        **manifest,
        "framing": stored["framing"],
        "identity": stored["identity"],  # Settings may have been added since.
        "precision": stored["precision"] or job.precision,
        "request": manifest["request"] or stored["request"],
    }
    names = get_named_state(job.method), get_named_weights(job.method)
    migrations.migrate_checkpoints(run.checkpoint_directory, *names)
    step = Checkpoints(run.checkpoint_directory).read_step_count()
    # After an extension that did not finish, the command of the existing results is still valid.
    if step > job.recipe.steps != _read_finished_step(run):
        raise UserError(
            f"This run is at step {step}, so STEPS cannot be {job.recipe.steps}. "
            "Choose another --output_dir."
        )
    keeps_float32 = stored["precision"] == "float32" != job.precision
    return job.with_precision("float32") if keeps_float32 else job, manifest


def write_run_description(
    job: Job, indexed: IndexedTask, run: RunDirectory, manifest: Manifest
) -> None:
    """Write the files that describe a run before it trains."""
    write_json(run.manifest_file, manifest)
    write_json(run.class_names_file, indexed.task.class_names)
    run.skipped_file.unlink(missing_ok=True)
    if indexed.skipped:
        write_csv(run.skipped_file, ["path", "error"], indexed.skipped.items())
    _write_target_labels(indexed.task, run)
    if manifest["request"]:  # Only `adapt` creates a run that can be updated.
        store_images(job, indexed, run)
    if job.network.imported and not is_valid_archive(run.original_file):
        job.network.imported.save(run.original_file.with_suffix(job.network.imported.suffix))
    if not run.has_config:
        write_text(run.config_file, format_config(job, run))


def format_config(job: Job, run: RunDirectory) -> str:
    """Return config.gin. It names the run's copy of an imported model, which cannot change."""
    binding = f"\nown_network.model = {str(run.original_file.resolve())!r}\n"
    return job.config.text + (binding if job.network.imported else "")


def describe_evaluation_inputs(indexed: IndexedTask) -> dict[str, str | None]:
    """Return entries of metrics.json. A finished run is evaluated again when one changes."""
    scored_on = indexed.digest_labels(indexed.task.target_test)
    if scored_on_no_class := indexed.digest_inputs(indexed.task.ood_test):
        scored_on = compute_digest(np.array([scored_on or "", scored_on_no_class]))
    return {
        "scored_on": scored_on,
        "measured_on": indexed.digest_labels(indexed.task.target_validation),
        # The results name some of the files.
        "places": compute_digest(np.array(sorted(indexed.pixel_hashes), str)),
    }


def is_finished(job: Job, indexed: IndexedTask, run: RunDirectory, needs_models: bool) -> bool:
    """Return whether the directory holds this job's complete results."""
    expected = describe_evaluation_inputs(indexed)
    try:
        metrics = run.metrics
        stored = {key: metrics[key] for key in expected}
        stored["places"] = stored["places"] or expected["places"]
        if stored != expected or metrics["adapted"]["step"] != job.recipe.steps:
            return False
    except UserError, LookupError:
        return False
    files = {run.history_file, *run.result_files}
    files |= {run.path / name for name in metrics.get("checksums", ())}
    files |= {run.teacher_file} if run.teacher_file.exists() else set()
    has_drop_in = job.network.imported and job.network.imported.is_trainable
    files |= {run.drop_in_file} if has_drop_in else set()
    try:
        for path in files if needs_models else ():
            run.verify_file(path)
    except UserError:
        _log.warning("%s is missing or corrupt. Rebuilding the run's results.", path)
        return False
    return True


def _read_finished_step(run: RunDirectory) -> int | None:
    with contextlib.suppress(UserError, LookupError):
        return run.metrics["adapted"]["step"]
    return None


def _write_target_labels(task: Task, run: RunDirectory) -> None:
    """Copy the user's labels, which took work and may exist nowhere else."""
    rows = [
        [path, task.class_names[label], purpose]
        for purpose, domain in (("teach", task.target_train), ("measure", task.target_validation))
        if domain
        for path, label in zip(domain.inputs, domain.labels, strict=True)
    ]
    if task.ood_samples is not None:
        rows += [[path, NONE_OF_THESE, "teach"] for path in task.ood_samples]
    if rows:
        write_csv(run.labels_file, ["path", "label", "purpose"], rows)
