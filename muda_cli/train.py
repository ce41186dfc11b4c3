"""muda train"""

import shlex
from argparse import Namespace

import muda_tf
from muda_cli.flags import get_keyword_arguments
from muda_tf.evaluation.summary import (
    build_comparison_rows,
    format_verdict_headline,
    format_verdict_sentences,
)
from muda_tf.serving.comparison import Comparison
from muda_tf.serving.promotion import PromotionResult
from muda_tf.tables import format_markdown_table


def run(flags: Namespace) -> None:
    print_summary(muda_tf.train(**get_keyword_arguments(flags)))


def print_summary(run: muda_tf.Run) -> None:
    """Print the verdict, the metrics, what became of the export, and the files written."""
    if not run.is_chief:
        return
    metrics, directory, promotion = run.metrics, run.directory, run.promotion
    print("", format_verdict_headline(metrics), *format_verdict_sentences(metrics), "", sep="\n")
    print(format_markdown_table(build_comparison_rows(metrics)))
    if promotion and promotion.comparison:
        print(format_markdown_table(_build_disagreement_rows(promotion.comparison)))
    if promotion and promotion.previous_version:
        print(*format_promotion(run, promotion), "", sep="\n")
    paths = {
        "Run": directory.path,
        "Config": directory.config_file,
        "Model": directory.model_file,
        "Drop-in": directory.drop_in_file,
        "SavedModel": promotion.version if promotion else None,
        "Report": directory.report_file,
    }
    for name, path in paths.items():
        if path and path.exists():
            print(f"{name + ':':12}{path}")


def _build_disagreement_rows(comparison: Comparison) -> list[list[str]]:
    header = ["Served against new", "Images", "Disagreements", "Labelled", "Served correct"]
    rows = [[*header, "New correct", "Accuracy change"]]
    for name, target in comparison.targets.items():
        counts = target.image_count, target.disagreement_count, target.labelled_count
        cells = map(str, (*counts, target.served_correct, target.new_correct))
        change = f"at least {100 * target.min_accuracy_change:+.1f} points"
        rows.append([f"On the {name} target", *cells, change if target.image_count else ""])
    return rows


def format_promotion(run: muda_tf.Run, promotion: PromotionResult) -> list[str]:
    """Return lines that say whether production was replaced, and what to do next."""
    base_path, previous = str(promotion.base_path), promotion.previous_version
    assert previous
    if promotion.is_published:
        rollback = shlex.join(["muda", "versions", base_path, "--rollback", previous.name])
        return [
            f"Production was replaced: {promotion.version} is served in place of {previous}.",
            f"To roll back: {rollback}",
        ]
    lines = [f"Production was not replaced: {previous} is still served."]
    if not promotion.rejection_reason:
        return [*lines, f"This model was already exported, as {promotion.version}."]
    lines.append(f"The new model was held back, because {promotion.rejection_reason}.")
    if promotion.labels_file and promotion.comparison:
        lines.append(
            f"To settle it, label the {len(promotion.comparison.paths_to_label)} images in "
            f"{promotion.labels_file}, from the top (a part may be enough), and repeat this "
            "command, which will not train again."
        )
    export = shlex.join(["muda", "export", str(run.path), "--export_dir", base_path])
    return [*lines, f"To publish it anyway: {export}"]
