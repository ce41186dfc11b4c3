"""muda calibrate"""

import shlex
from argparse import Namespace

from muda_cli.evaluate import build_review_rows
from muda_tf.loading import open_run
from muda_tf.tables import format_markdown_table


def run(flags: Namespace) -> None:
    finished = open_run(flags.run)
    result = finished.calibrate(flags.images, dict(flags.min_recall), flags.min_accuracy)
    rows = [["Requirement", "`review` is true if"]]
    for name, recall in result["min_recall"].items():
        threshold = result["class_thresholds"].get(name)
        rule = "(certified without a threshold)"
        if threshold is not None:
            rule = f"the label is another class, and the probability of {name} >= {threshold:.4g}"
        rows.append([f"Recall of {name}, with review >= {100 * recall:g}%", rule])
    if accuracy := result["min_accuracy"]:
        rule = "(certified without a threshold)"
        if result["min_confidence"]:
            rule = f"confidence < {result['min_confidence']:.6f}"
        rows.append([f"Accuracy of accepted predictions >= {100 * accuracy:g}%", rule])
    rows.append(["Always", "the image is unknown or unreadable"])
    print(format_markdown_table(rows))
    print(format_markdown_table(build_review_rows(result["review"], result["min_recall"])))
    print(
        "Each requirement holds with 95% confidence, if these images are a random sample of those "
        "to be predicted."
    )
    if result["trained_on"] or result["duplicates"] or result["skipped"]:
        print(
            f"Left out: {result['trained_on']} training images, {result['duplicates']} duplicates "
            f"and {len(result['skipped'])} unreadable files."
        )
    print(f"Wrote {finished.directory.thresholds_file}. `muda predict` now gives `review`.")
    export_command = shlex.join(["muda", "export", str(flags.run)])
    print(f"Existing exports do not change. For a new one: {export_command}")
