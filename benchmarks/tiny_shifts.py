"""`muda adapt` under appearance shifts: tiny_shifts.py --data_dir D --output_dir O

D holds mnist/, usps/, svhn/ and, for the backgrounds, office31/. Each task is written as PNG
files under O, beside its run.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import muda_tf  # Before TensorFlow, whose kernels it chooses.

# isort: split
import numpy as np
import tensorflow as tf

from muda_tf.data.decoding import read_image
from muda_tf.data.framing import Framing
from muda_tf.data.sampling import sample_indices
from muda_tf.data.task import LabelledDomain
from muda_tf.paper.digits import read_mnist, read_svhn, read_usps
from muda_tf.tables import format_markdown_table

IMAGE_SIZE = 32
READERS = {"mnist": read_mnist, "usps": read_usps, "svhn": read_svhn}
COLOURS = np.array([[220, 40, 40], [40, 200, 40], [60, 80, 240]])
# (digits, a patch of a photo for each, random numbers) -> the domain.
Style = Callable[[LabelledDomain, np.ndarray, np.random.Generator], LabelledDomain]


def keep_appearance(
    digits: LabelledDomain, photos: np.ndarray, rng: np.random.Generator
) -> LabelledDomain:
    return digits


def invert_and_fade(
    digits: LabelledDomain, photos: np.ndarray, rng: np.random.Generator
) -> LabelledDomain:
    """Faint dark digits on a noisy, light background."""
    return LabelledDomain(
        200 - digits.inputs / 4 + rng.normal(0, 6, (len(photos), IMAGE_SIZE, IMAGE_SIZE, 1)),
        digits.labels,
    )


def blend_with_photo(
    digits: LabelledDomain, photos: np.ndarray, rng: np.random.Generator
) -> LabelledDomain:
    """As in MNIST-M (Ganin and Lempitsky, 2015), the stroke inverts the photo."""
    return LabelledDomain(np.abs(photos - digits.inputs), digits.labels)


def paint_on_photo(
    digits: LabelledDomain, photos: np.ndarray, rng: np.random.Generator
) -> LabelledDomain:
    """Any light colour on a dark photo, and any dark colour on a light one."""
    is_dark = photos.mean(axis=(1, 2, 3))[:, None] < 128
    foregrounds = rng.uniform(0, 160, (len(photos), 3)) + 95 * is_dark
    return LabelledDomain(composite_digits(digits, foregrounds, photos), digits.labels)


def label_by_colour(
    digits: LabelledDomain, photos: np.ndarray, rng: np.random.Generator, on_photos: bool = False
) -> LabelledDomain:
    """The class is the stroke's colour together with whether the digit is odd."""
    colours = rng.integers(len(COLOURS), size=len(photos))
    foregrounds = COLOURS[colours] + rng.normal(0, 15, (len(photos), 3))
    return LabelledDomain(
        composite_digits(digits, foregrounds, photos * on_photos), 2 * colours + digits.labels % 2
    )


def label_by_polarity(
    digits: LabelledDomain, photos: np.ndarray, rng: np.random.Generator, on_photos: bool = False
) -> LabelledDomain:
    """The class is whether the stroke is white or black, together with whether the digit is odd."""
    white = rng.integers(2, size=len(photos))
    backgrounds = 128 + 0.6 * (photos - 128) * on_photos
    return LabelledDomain(
        composite_digits(digits, 255 * white[:, None], backgrounds), 2 * white + digits.labels % 2
    )


def composite_digits(
    digits: LabelledDomain, foregrounds: np.ndarray, backgrounds: np.ndarray
) -> np.ndarray:
    return backgrounds + digits.inputs / 255 * (foregrounds[:, None, None] - backgrounds)


class Domain(NamedTuple):
    """`dominant_fraction` is that of the digit 3. None keeps the class prior."""

    digits: str
    style: Style = keep_appearance
    count: int = 2000
    dominant_fraction: float | None = None


MNIST = Domain("mnist")
TASKS = {
    "blended": (MNIST, Domain("mnist", blend_with_photo)),
    "painted": (MNIST, Domain("mnist", paint_on_photo)),
    "negative": (Domain("usps"), Domain("mnist", invert_and_fade)),
    "mnist_svhn": (MNIST, Domain("svhn")),
    "colour_is_class": (
        Domain("mnist", label_by_colour, 1000),
        Domain("mnist", functools.partial(label_by_colour, on_photos=True), 1000),
    ),
    "polarity_is_class": (
        Domain("mnist", label_by_polarity, 1000),
        Domain("mnist", functools.partial(label_by_polarity, on_photos=True), 1000),
    ),
    "few": (Domain("mnist", count=500), Domain("mnist", blend_with_photo, 300)),
    "mostly_one_class": (Domain("mnist", count=1000), Domain("mnist", blend_with_photo, 1000, 0.9)),
    "one_class": (Domain("mnist", count=1000), Domain("mnist", blend_with_photo, 500, 1.0)),
    "usps_mnist": (Domain("usps", count=7291), Domain("mnist", count=10000)),
}


def build_domain(domain: Domain, data_dir: Path, split: str) -> LabelledDomain:
    """Sources come from the training split and targets from the test split."""
    digits = READERS[domain.digits](data_dir, split)
    indices = sample_indices(len(digits.labels), domain.count)
    if domain.dominant_fraction is not None:
        threes, dominant_count = digits.labels == 3, round(domain.dominant_fraction * domain.count)
        indices = np.r_[
            np.flatnonzero(threes)[:dominant_count],
            np.flatnonzero(~threes)[: domain.count - dominant_count],
        ]
    pixels = Framing(IMAGE_SIZE).resize(digits.inputs[indices]).astype(float)
    rng = np.random.default_rng(int(split == "test"))
    patches = sample_photo_patches(data_dir, len(indices), rng)
    styled = domain.style(LabelledDomain(pixels, digits.labels[indices]), patches, rng)
    return LabelledDomain(styled.inputs.clip(0, 255).round().astype(np.uint8), styled.labels)


def sample_photo_patches(data_dir: Path, count: int, rng: np.random.Generator) -> np.ndarray:
    photos = read_photos(data_dir)
    corners = rng.integers(photos.shape[1] - IMAGE_SIZE, size=(count, 2))
    return np.array(
        [
            photos[rng.integers(len(photos)), top : top + IMAGE_SIZE, left : left + IMAGE_SIZE]
            for top, left in corners
        ],
        float,
    )


@functools.cache
def read_photos(data_dir: Path) -> np.ndarray:
    paths = sorted((data_dir / "office31" / "dslr").rglob("*.jpg"))[::2]
    return np.array([Framing(4 * IMAGE_SIZE).resize(read_image(str(path))) for path in paths])


def write_domain(domain: LabelledDomain, directory: Path) -> Path:
    for index, (pixels, label) in enumerate(zip(domain.inputs, domain.labels, strict=True)):
        tf.io.write_file(str(directory / str(label) / f"{index}.png"), tf.io.encode_png(pixels))
    return directory


def evaluate_task(name: str, flags: argparse.Namespace) -> list[str]:
    directory = flags.output_dir / name
    source, target = TASKS[name]
    source_dir = write_domain(build_domain(source, flags.data_dir, "train"), directory / "source")
    target_dir = write_domain(build_domain(target, flags.data_dir, "test"), directory / "target")
    metrics = muda_tf.adapt(
        source_dir,
        target_dir,
        output_dir=directory / f"seed_{flags.seed}",
        target_labels=target_dir,
        seed=flags.seed,
        export=False,
        report=False,
    ).metrics
    shipped, verdict = metrics[metrics["shipped"]["model"]], metrics["verdict"]
    figures = [
        metrics["source_only"]["target_accuracy"],
        shipped["target_accuracy"],
        shipped["confidence"],
        verdict["low"],
        verdict["high"],
    ]
    return [name, *(f"{100 * figure:.1f}" for figure in figures), verdict["status"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    header = ["Task", "Source only", "Shipped", "Confidence", "Low", "High", "Verdict"]
    print(format_markdown_table([header, *(evaluate_task(name, flags) for name in flags.tasks)]))


if __name__ == "__main__":
    main()
