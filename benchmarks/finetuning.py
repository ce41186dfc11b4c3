"""The fine-tuning configs on substitute data: python benchmarks/finetuning.py --data_dir D

Rendered and photographed hands from D/shifts are laid out as VisDA and as Office-31. Each config
then runs on two logical CPU replicas, with a smaller input and schedule, and one trainable stage.
"""

import argparse
import tempfile
from pathlib import Path

import muda_tf  # Before TensorFlow, whose kernels it chooses.

# isort: split
import tensorflow as tf

from muda_tf.tables import format_markdown_table

LAYOUT = {
    "visda2017/train": "render",
    "visda2017/validation": "photo",
    "office31/amazon": "render",
    "office31/webcam": "photo",
}
REDUCED_SETTINGS = [
    "BACKBONE='hf://timm/resnet50.tv_in1k'",
    "finetuned_network.trainable_stages=1",
    "Recipe.snapshots=1",
    *("PRETRAIN_STEPS=40", "STEPS=50", "BATCH_SIZE=16", "finetuned_network.size=96"),
]
WARM_UP = "MUDA.warmup_steps=20"
SETTINGS = {
    "visda": ["resized_crop_and_flip.size=96"],
    "visda_plus": ["resized_crop_and_flip.size=96", WARM_UP],
    "office31_plus": ["crop_and_flip.size=96", "finetuned_network.margin=14", WARM_UP],
}


def link_datasets(hands: Path, root: Path) -> None:
    for directory, domain in LAYOUT.items():
        (root / directory).parent.mkdir(exist_ok=True)
        (root / directory).symlink_to((hands / domain).resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--configs", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gin", action="append", default=[])
    flags = parser.parse_args()
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    rows = [["Config", "Before", "Adapted", "Held-out source"]]
    with tempfile.TemporaryDirectory() as name:
        link_datasets(flags.data_dir / "shifts" / "hands", root := Path(name))
        for config in flags.configs:
            gin = [*REDUCED_SETTINGS, *SETTINGS[config], *flags.gin]
            options = {
                "data_dir": root,
                "seed": flags.seed,
                "gin": gin,
                "export": False,
                "report": False,
            }
            metrics = muda_tf.train(config, root / config, **options).metrics
            before, after = metrics["source_only"], metrics["adapted"]
            scores = before["target_accuracy"], after["target_accuracy"], after["source_accuracy"]
            rows.append([config, *(f"{100 * s:.1f}" for s in scores)])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
