"""Stage 8: export the SavedModel, promote it if that is safe, and write the report."""

import itertools
import logging
import shlex
from pathlib import Path

from muda_tf.data.task import Task
from muda_tf.errors import UserError, get_first_line
from muda_tf.run import Run
from muda_tf.serving import versions
from muda_tf.serving.comparison import Comparison
from muda_tf.serving.export import export_saved_model
from muda_tf.serving.promotion import PromotionResult
from muda_tf.stages.compare import compare_with_served, request_labels
from muda_tf.storage import migrations

_log = logging.getLogger(__name__)


def promote_model(run: Run, export_dir: Path | None, task: Task) -> PromotionResult:
    """Export the model, unless it is there already, or would replace one that may be better.

    Args:
        run: A finished run.
        export_dir: The base path. By default the run's own, which takes a rejected model if empty.
        task: The run's task, not encoded.
    """
    own_path = run.directory.export_directory
    base_path = export_dir or own_path
    served = versions.find_latest_version(base_path)
    # Exporting it again would undo a later update, or a rollback.
    if version := _find_existing_version(run, base_path):
        return PromotionResult(version, base_path, served)
    reason, comparison = check_promotion(run, served, task) if served else (None, None)
    if not reason:
        return PromotionResult(run.export(base_path), base_path, served, None, comparison)
    labels_file = None
    if comparison and comparison.rejection_reason == reason and comparison.paths_to_label:
        labels_file = request_labels(run, comparison.paths_to_label)
    if versions.find_latest_version(own_path):  # The run's own base path may be served too.
        version = _find_existing_version(run, own_path)
    else:
        version = run.export(own_path)
    return PromotionResult(version, base_path, served, reason, comparison, labels_file)


def check_promotion(run: Run, served: Path, task: Task) -> tuple[str | None, Comparison | None]:
    """Return why the run must not replace `served`, or None, and their comparison on `task`."""
    if run.metrics["verdict"]["status"] == "bad":
        return "its verdict is bad", None
    try:
        comparison = compare_with_served(run, served, task)
    except UserError as error:
        return f"the two cannot be compared ({str(error).rstrip('.')})", None
    reason = comparison.rejection_reason
    has_review = versions.read_optional_metadata(served, "review_thresholds")
    if not reason and has_review and not run.review_thresholds:
        reason = (
            "clients would lose the `review` output; run `muda calibrate` on the new run, and "
            "repeat this command"
        )
    return reason, comparison


def _find_existing_version(run: Run, base_path: Path) -> Path | None:
    """Return the version that holds the run's model, rebuilt if it was damaged."""
    digests = itertools.chain(
        migrations.iterate_export_digests(run.metrics, lambda: run.exportable_model),
        migrations.iterate_export_digests(run.metrics, lambda: run.model),
    )
    matches = (versions.find_version_by_digest(base_path, digest) for digest in digests)
    version = next(filter(None, matches), None)
    if version and not versions.is_intact(version):
        _log.warning("%s was damaged, and is being rebuilt.", version)
        export_saved_model(run.exportable_model, base_path, origin=run.directory, replacing=version)
    return version


def write_report_if_stale(run: Run) -> None:
    """Write the report. The run has succeeded by now, so a failure is only logged."""
    page, metrics = run.directory.report_file, run.directory.metrics_file
    if page.exists() and page.stat().st_size and page.stat().st_mtime > metrics.stat().st_mtime:
        return
    try:
        run.report()
    except Exception as error:
        retry = shlex.join(["muda", "report", str(run.path)])
        _log.warning("The report failed (%s). Retry with: %s", get_first_line(error), retry)
