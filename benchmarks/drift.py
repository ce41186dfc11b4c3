"""How often each drift test fires: python benchmarks/drift.py --data_dir D

D holds mnist/ and shifts/. Pixels stand for the embeddings, so no network runs. Each trial draws
300 reference images and 100 new ones, from disjoint scenes.
"""

import argparse
import gzip
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

from muda_tf.data.decoding import read_image
from muda_tf.data.framing import Framing
from muda_tf.data.readers.locations import find_labelled
from muda_tf.evaluation.drift import DriftResult, detect_drift
from muda_tf.evaluation.image_statistics import compute_image_statistics
from muda_tf.evaluation.result import PredictionResult
from muda_tf.evaluation.target_sample import TargetSample
from muda_tf.tables import format_markdown_table

REFERENCE_COUNT, NEW_COUNT = 300, 100
TESTS = "look", "class_mix", "image_quality"
type Transform = Callable[[np.ndarray], np.ndarray]
type Features = tuple[np.ndarray, np.ndarray]  # Embeddings and image statistics.


def blur(sigma: float) -> Transform:
    return lambda images: ndimage.gaussian_filter(images, sigma, axes=(1, 2))


def scale_contrast(factor: float) -> Transform:
    return lambda images: (128 + factor * (images - 128.0)).astype(np.uint8)


def extract_features(images: np.ndarray, stride: int) -> Features:
    embeddings = images[:, ::stride, ::stride].reshape(len(images), -1).astype(np.float32)
    return embeddings, np.stack([compute_image_statistics(image[..., None]) for image in images])


def compare(reference: Features, new: Features, labels: list[np.ndarray]) -> DriftResult:
    """`labels` are those of both sets, and stand for the predictions."""
    one_hot, count = np.eye(max(map(max, labels)) + 1), len(labels[0])
    paths, flags = np.full(count, ""), np.zeros(count, bool)
    outputs = reference[0], one_hot[labels[0]], np.zeros(count), flags
    target = TargetSample(paths, paths, flags, *outputs, reference[1])
    empty = [""] * len(labels[1])
    result = PredictionResult.from_outputs(
        list(map(str, range(len(one_hot)))),
        {"embedding": new[0], "probabilities": one_hot[labels[1]]},
        empty,
        empty,
        [()] * len(empty),
    )
    return detect_drift(target, result, new[1])


def draw_scenes(
    rng: np.random.Generator, labels: np.ndarray, frame_count: int = 1, class_weight: float = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the reference and the new scenes. One class has `class_weight` among the latter."""
    weights = np.where(labels == rng.choice(labels), class_weight, 1.0)
    new = rng.choice(len(labels), NEW_COUNT // frame_count, False, weights / weights.sum())
    others = rng.permutation(np.setdiff1d(np.arange(len(labels)), new))
    return others[: REFERENCE_COUNT // frame_count], new


def run_trials(
    images: np.ndarray,
    labels: np.ndarray,
    stride: int,
    transforms: dict[str, Transform],
    frame_counts: tuple[int, ...],
    trial_count: int,
) -> Iterator[tuple[str, list[DriftResult]]]:
    """Yield each condition's name and results."""
    rng, original = np.random.default_rng(0), extract_features(images, stride)

    def run_condition(old: list[Features], new: list[Features], **options) -> list[DriftResult]:
        """`old` and `new` have every scene's features, once for each frame."""
        results = []
        for _ in range(trial_count):
            scenes = draw_scenes(rng, labels, len(old), **options)
            features = [
                tuple(np.concatenate([frame[part][rows] for frame in frames]) for part in (0, 1))
                for frames, rows in zip((old, new), scenes, strict=True)
            ]
            results.append(compare(*features, [np.tile(labels[s], len(old)) for s in scenes]))
        return results

    def create_frame() -> Features:
        """Move the images by up to half a pixel, and add sensor noise."""
        moved = ndimage.shift(images, [0, *rng.uniform(-0.5, 0.5, 2)], order=1, mode="nearest")
        noise = rng.integers(-8, 9, images.shape, np.int16)
        return extract_features(np.clip(moved + noise, 0, 255).astype(np.uint8), stride)

    yield "no change", run_condition([original], [original])
    frames = [create_frame() for _ in range(max(frame_counts, default=0))]
    for count in frame_counts:
        yield f"no change, {count} frames a scene", run_condition(frames[:count], frames[:count])
    yield "one class 6 times as likely", run_condition([original], [original], class_weight=6)
    for name, transform in transforms.items():
        yield name, run_condition([original], [extract_features(transform(images), stride)])


def load_digits(data_dir: Path, count: int = 1500) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((data_dir / "mnist" / name).read_bytes()), np.uint8)
        for name in ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz")
    )
    return images[16:].reshape(-1, 28, 28)[:count], labels[8 : 8 + count].astype(int)


def load_paintings(data_dir: Path) -> tuple[np.ndarray, np.ndarray]:
    paths, names = zip(*find_labelled(data_dir / "shifts/pacs/art_painting"), strict=True)
    images = np.stack([Framing(224, 1).resize(read_image(path))[..., 0] for path in paths])
    return images, np.unique(names, return_inverse=True)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--sets", nargs="+", default=["digits", "paintings"])
    flags = parser.parse_args()
    digit_transforms = {
        "rotated by 30 degrees": lambda x: ndimage.rotate(x, 30, (1, 2), reshape=False, order=1),
        "blur of 1 pixel": blur(1),
    }
    painting_transforms = {f"blur of {sigma} px": blur(sigma) for sigma in (1, 3)}
    painting_transforms["contrast x 0.7"] = scale_contrast(0.7)
    studies = {
        "digits": (load_digits, 1, digit_transforms, (2, 5, 10)),
        "paintings": (load_paintings, 16, painting_transforms, ()),
    }
    rows = [["New images", "Drifted", *TESTS]]
    for name in flags.sets:
        load, *settings = studies[name]
        for condition, results in run_trials(*load(flags.data_dir), *settings, flags.trials):
            fired = [[r.drifted, *(getattr(r, test)["changed"] for test in TESTS)] for r in results]
            rows.append([f"{name}: {condition}", *(f"{x:.0%}" for x in np.mean(fired, axis=0))])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
