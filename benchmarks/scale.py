"""Time and memory by the size of the data: python benchmarks/scale.py --sizes 10000 100000 1000000

The images are synthetic and the backbone is tiny, so this measures everything but the backbone.
Half are the source, and `predict` reads all of them. A million take 4 GB of temporary files.
"""

import argparse
import os
import tempfile
from pathlib import Path

import keras
import keras_hub
import numpy as np
from timing import measure_cli, print_table

_SIDE = 32
_PPM_HEADER = b"P6 8 8 255\n"


def write_images(directory: Path, image_count: int, class_count: int, seed: int) -> None:
    """Each image is its class's pattern plus noise."""
    patterns = np.random.default_rng(0).integers(0, 192, (class_count, 8, 8, 3), np.uint8)
    rng = np.random.default_rng(seed)
    for label, pattern in enumerate(patterns):
        (directory / f"class{label}").mkdir(parents=True)
        indices = range(label, image_count, class_count)
        images = pattern + rng.integers(0, 64, (len(indices), *pattern.shape), np.uint8)
        for index, pixels in zip(indices, images, strict=True):
            (directory / f"class{label}/{index}.ppm").write_bytes(_PPM_HEADER + pixels.tobytes())


def write_backbone(directory: Path) -> None:
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.ViTBackbone((_SIDE, _SIDE, 3), 8, 1, 2, 32, 64)
    backbone.save_to_preset(str(directory))


def measure_size(image_count: int, class_count: int, root: Path) -> list[str]:
    os.environ["MUDA_CACHE_DIR"] = str(root / "cache")
    source, target, run, backbone = (root / n for n in ("source", "target", "run", "backbone"))
    write_backbone(backbone)
    for seed, directory in enumerate([source, target], 1):
        write_images(directory, image_count // 2, class_count, seed)
    settings = f"BACKBONE={str(backbone)!r}", f"frozen_network.size={_SIDE}", "TEACHER=None"
    flags = [f"--gin={setting}" for setting in settings]
    flags += [f"--source={source}", f"--target={target}", f"--output_dir={run}"]
    results = [
        measure_cli("adapt", *flags),
        measure_cli("predict", run, source, target, "--output", root / "predictions.csv"),
    ]
    cells = [f"{seconds:,.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in results]
    print(image_count, class_count, *cells, sep=" | ", flush=True)
    return [f"{image_count:,}", f"{class_count:,}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000])
    parser.add_argument("--classes", nargs="+", type=int, default=[10])
    flags = parser.parse_args()
    rows = [["Images", "Classes", "`adapt`", "`predict`"]]
    for image_count in flags.sizes:
        for class_count in flags.classes:
            with tempfile.TemporaryDirectory() as name:
                rows.append(measure_size(image_count, class_count, Path(name)))
    print_table("Time and peak memory", rows)


if __name__ == "__main__":
    main()
