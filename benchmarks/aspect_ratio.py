"""Compare ways of resizing 4:1 images: python benchmarks/aspect_ratio.py --data_dir D

Each test image is an Office-31 webcam photo on a background four times as wide: an aerial scene,
or the photo's median colour. The classifier is the nearest class mean of DINOv2-small's features
of two square DSLR photos a class, with each domain centred. It encodes 350 images.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from muda_tf.backbones.encoder import Encoder
from muda_tf.data.decoding import read_image
from muda_tf.data.framing import Framing
from muda_tf.data.labels import encode_labels
from muda_tf.data.readers.locations import find_images, find_labelled
from muda_tf.data.sampling import sample_indices, sample_per_class
from muda_tf.networks import build_frozen_network

_SIZE, _ASPECT_RATIO, _TEST_COUNT, _REFERENCES_PER_CLASS = 224, 4, 72, 2
_SQUARE = Framing(_SIZE)
_METHODS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "stretch": _SQUARE.resize,
    "letterbox": Framing(_SIZE, max_stretch=1).resize,
    "stretch by 2, then pad": Framing(_SIZE, max_stretch=2).resize,
    "crop to 2:1, then stretch": lambda pixels: _SQUARE.resize(pixels[:, _SIZE : 3 * _SIZE]),
}


def create_wide_image(path: str, scenes: list[str], rng: np.random.Generator) -> np.ndarray:
    """Return the photo at a random position, between `scenes` or on a plain background."""
    subject = _SQUARE.resize(read_image(path))
    if scenes:
        tiles = [_SQUARE.resize(read_image(p)) for p in rng.choice(scenes, _ASPECT_RATIO)]
    else:
        tiles = [np.full_like(subject, np.median(subject, axis=(0, 1)))] * _ASPECT_RATIO
    pixels, left = np.hstack(tiles), rng.integers((_ASPECT_RATIO - 1) * _SIZE + 1)
    pixels[:, left : left + _SIZE] = subject
    return pixels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    root, rng = parser.parse_args().data_dir, np.random.default_rng(0)
    source, names = encode_labels(find_labelled(root / "office31/dslr"))
    source = source.select(sample_per_class(source.labels, _REFERENCES_PER_CLASS * len(names)))
    test, _ = encode_labels(find_labelled(root / "office31/webcam"), names)
    test = test.select(sample_indices(len(test.labels), _TEST_COUNT))
    scenes, is_plain = find_images(root / "shifts/aerial/rsscn7"), np.arange(_TEST_COUNT) % 2 == 0
    wide_images = [
        create_wide_image(path, [] if plain else scenes, rng)
        for path, plain in zip(test.inputs, is_plain, strict=True)
    ]
    network = build_frozen_network(
        names, "hf://facebook/dinov2-small", ensemble=True, merged_share=0.18
    )
    encoder = Encoder(network.encoder, _SQUARE)

    def encode_centred(images: list[np.ndarray]) -> np.ndarray:
        features = encoder.encode(np.stack(images))
        return features - features.mean(axis=0)

    references = encode_centred([_SQUARE.resize(read_image(path)) for path in source.inputs])
    means = np.stack([references[source.labels == c].mean(axis=0) for c in range(len(names))])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    is_correct = {}
    for name, resize in _METHODS.items():
        predictions = (encode_centred(list(map(resize, wide_images))) @ means.T).argmax(axis=1)
        correct = is_correct[name] = predictions == test.labels
        differences = correct[correct != is_correct["stretch"]]
        p_value = binomtest(differences.sum(), len(differences)).pvalue if len(differences) else 1
        print(
            f"{name:26} {correct.sum()}/{_TEST_COUNT} correct: {correct[is_plain].sum()} on plain "
            f"backgrounds, {correct[~is_plain].sum()} on scenes; sign test p = {p_value:.2g}",
            flush=True,
        )


if __name__ == "__main__":
    main()
