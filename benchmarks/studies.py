"""The ablations, and the verdict on good and broken runs: python benchmarks/studies.py STUDY"""

import argparse
import itertools
import re
from pathlib import Path
from typing import Any

import muda_tf
from muda_tf.tables import format_markdown_table

# Each is a config and its bindings. All are development tasks.
DIGITS = {
    "USPS>MNIST": ("usps_mnist_plus", ["STEPS=1000", "compact_network.width=16"]),
    "SVHN>MNIST": (
        "svhn_mnist_plus",
        ["PRETRAIN_STEPS=1000", "STEPS=2000", "compact_network.width=16"],
    ),
}
PHOTOS = {
    "A>W": ("office31_frozen_plus", ["MUDA.mix_weight=0"]),
    "D>A": ("office31_frozen_plus", ["MUDA.mix_weight=0", "SOURCE='dslr'", "TARGET='amazon'"]),
}

ONE_VIEW = ["Recipe.neighbours=0", "Recipe.target_augments=None"]
NO_SHARPENING, NO_WARMUP = ["MUDA.sharpening=0"], ["MUDA.warmup_steps=0"]
SEPARATE_STATISTICS = ["MUDA.joint_statistics=False"]
PAPER_LOSS = ONE_VIEW + NO_SHARPENING + NO_WARMUP + SEPARATE_STATISTICS
# These also run on the class-imbalanced targets.
RECIPES = {
    "Improved recipe": [],
    "The paper's loss": PAPER_LOSS,
    "Without joint statistics": SEPARATE_STATISTICS,
}
ABLATION = {
    "Without the second view": ONE_VIEW,
    "Without sharpening": NO_SHARPENING,
    "Without warm-up": NO_WARMUP,
    "Without L_div and sharpening": ["MUDA.weight=0"],
    "Control: target statistics only": [*PAPER_LOSS, "MUDA.weight=0"],
    "Control: source only": ["Recipe.method=@SourceOnly"],
}
BROKEN = {
    "Weight 30 at once": ["MUDA.weight=30", *NO_WARMUP],
    "Weight 10, no sharpening": ["MUDA.weight=10", *NO_SHARPENING],
    "Sharpening 20 at once": ["MUDA.sharpening=20", *NO_WARMUP],
    "Weight 5 after 20 steps of pre-training": ["MUDA.weight=5", "PRETRAIN_STEPS=20", *NO_WARMUP],
    "Weight 1000 at once, no sharpening": ["MUDA.weight=1000", *NO_SHARPENING, *NO_WARMUP],
    "Sharpening 1000 at once": ["MUDA.sharpening=1000", *NO_WARMUP],
    "Learning rate 0.3": ["Recipe.learning_rate=0.3"],
}


def train_variant(
    task: tuple[str, list[str]], bindings: list[str], name: str, flags: Any
) -> dict[str, Any]:
    config, task_bindings = task
    run_directory, gin = flags.output_dir / re.sub(r"\W+", "-", name), [*task_bindings, *bindings]
    options = {"data_dir": flags.data_dir, "gin": gin, "export": False, "report": False}
    return muda_tf.train(config, run_directory, **options).metrics


def run_ablation(tasks: dict[str, Any], flags: Any) -> list[list[str]]:
    """Return the target accuracy of each variant's last checkpoint."""
    priors = ("all", "half", "skewed")
    rows = [["", *(f"{task}, {prior}" for prior, task in itertools.product(priors, tasks))]]
    for variant, bindings in (RECIPES | ABLATION).items():
        rows.append([variant])
        for prior, (name, task) in itertools.product(priors, tasks.items()):
            if prior != "all" and variant not in RECIPES:
                rows[-1].append("")
                continue
            metrics = train_variant(
                task, [*bindings, f"TARGET_MIX='{prior}'"], f"{name} {variant} {prior}", flags
            )
            rows[-1].append(f"{100 * metrics['adapted']['target_accuracy']:.1f}")
    return rows


def run_verdict_study(tasks: dict[str, Any], flags: Any) -> list[list[str]]:
    """A selection is correct if within a point of the better of the first and last checkpoints."""
    rows = [["Run", "Source only", "Last iterate", "Selected", "Its accuracy", "Correct"]]
    variants = RECIPES | {name: b for name, b in ABLATION.items() if "Control" not in name} | BROKEN
    for (name, task), (variant, bindings) in itertools.product(tasks.items(), variants.items()):
        metrics = train_variant(
            task, [*bindings, "TARGET_MIX='all'"], f"{name} {variant} all", flags
        )
        selected = metrics["shipped"]["model"]
        before, last, served = (
            100 * metrics[m]["target_accuracy"] for m in ("source_only", "adapted", selected)
        )
        is_correct = "yes" if served >= max(before, last) - 1 else "no"
        rows.append(
            [
                f"{name}: {variant}",
                f"{before:.1f}",
                f"{last:.1f}",
                selected,
                f"{served:.1f}",
                is_correct,
            ]
        )
    return rows


def main() -> None:
    studies, domains = (
        {"ablation": run_ablation, "verdict": run_verdict_study},
        {"digits": DIGITS, "photos": PHOTOS},
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("tasks", choices=domains)
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/studies"))
    flags = parser.parse_args()
    print(format_markdown_table(studies[flags.study](domains[flags.tasks], flags)))


if __name__ == "__main__":
    main()
