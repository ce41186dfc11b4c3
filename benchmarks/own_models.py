"""`muda adapt --model` without source images: own_models.py --data_dir D --output_dir O

D holds mnist/, usps/ and svhn/. Each model is trained here in plain Keras on a source's training
split, and adapts to a target's test split.
"""

import argparse
from pathlib import Path

import muda_tf  # Before TensorFlow, whose kernels it selects.

# isort: split
import keras
from keras import layers
from tiny_shifts import READERS, write_domain

from muda_tf.data.sampling import sample_indices
from muda_tf.tables import format_markdown_table

SHAPE = 28, 28, 1


def build_classifier(*parts: keras.Layer) -> keras.Model:
    return keras.Sequential([keras.Input(SHAPE), *parts, layers.Dense(10, "softmax")])


def add_batch_norm(layer: keras.Layer) -> list[keras.Layer]:
    return [layer, layers.BatchNormalization(momentum=0.9), layers.ReLU()]


def build_lenet() -> keras.Model:
    first, second = (add_batch_norm(layers.Conv2D(width, 5)) for width in (16, 32))
    pooled = [*first, layers.MaxPool2D(), *second, layers.MaxPool2D(), layers.Flatten()]
    return build_classifier(*pooled, *add_batch_norm(layers.Dense(128)), layers.Dropout(0.3))


def build_convolutional() -> keras.Model:
    convolutions = [layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32)]
    return build_classifier(*convolutions, layers.Flatten())


def build_perceptron() -> keras.Model:
    return build_classifier(layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(128, "relu"))


def build_pooling() -> keras.Model:
    blocks = [add_batch_norm(layers.Conv2D(width, 3, 2, "same")) for width in (16, 32, 64)]
    return build_classifier(
        *(layer for block in blocks for layer in block), layers.GlobalAveragePooling2D()
    )


def build_residual() -> keras.Model:
    pixels = keras.Input(SHAPE)
    maps = layers.Conv2D(16, 4, 2, "same", activation="relu")(pixels)
    for width in (24, 32):
        maps = layers.Conv2D(width, 3, 2, "same", activation="relu")(maps)
        maps += keras.Sequential(add_batch_norm(layers.Conv2D(width, 3, padding="same")))(maps)
    return keras.Model(pixels, layers.Dense(10, "softmax")(layers.Flatten()(maps)))


# The architecture, the source and its image count, and the target.
TASKS = [
    (build_lenet, "usps", 7291, "mnist"),
    (build_lenet, "mnist", 20000, "usps"),
    (build_lenet, "svhn", 20000, "mnist"),
    (build_convolutional, "mnist", 5000, "usps"),
    (build_perceptron, "usps", 7291, "mnist"),
    (build_pooling, "mnist", 20000, "usps"),
    (build_residual, "usps", 7291, "mnist"),
    (build_residual, "svhn", 20000, "usps"),
    (build_convolutional, "usps", 7291, "mnist"),
    (build_perceptron, "mnist", 5000, "usps"),
    (build_pooling, "usps", 7291, "mnist"),
    (build_residual, "mnist", 5000, "usps"),
    (build_convolutional, "svhn", 20000, "mnist"),
]


def train_model(build, source: str, count: int, data_dir: Path) -> keras.Model:
    digits = READERS[source](data_dir, "train")
    digits = digits.select(sample_indices(len(digits.labels), count))
    pixels = muda_tf.Framing(SHAPE[0], 1).resize(digits.inputs) / 255
    model = build()
    model.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy")
    model.fit(pixels, digits.labels, 64, epochs=3, verbose=0)
    return model


def run_task(task: tuple, seed: int, flags: argparse.Namespace) -> list[str]:
    build, source, count, target = task
    name, target_directory = (
        f"{build.__name__.removeprefix('build_')}-{source}-{target}-{seed}",
        flags.output_dir / target,
    )
    if not target_directory.exists():
        write_domain(READERS[target](flags.data_dir, "test"), target_directory)
    model_file = flags.output_dir / f"{name}.keras"
    if not model_file.exists():
        keras.utils.set_random_seed(seed)
        train_model(build, source, count, flags.data_dir).save(model_file)
    options = {
        "model": model_file,
        "pixel_scale": "0-1",
        "seed": seed,
        "export": False,
        "report": False,
    }
    run = muda_tf.adapt(
        None,
        target_directory,
        flags.output_dir / name,
        target_labels=target_directory,
        gin=flags.gin,
        **options,
    )
    metrics, verdict = run.metrics, run.metrics["verdict"]
    models = "source_only", metrics["shipped"]["model"]
    values = [
        *(metrics[model]["target_accuracy"] for model in models),
        verdict["low"],
        verdict["high"],
    ]
    row = [name, *(f"{100 * value:.1f}" for value in values), verdict["status"]]
    print(*row, f"{metrics['seconds']:.0f} s", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", type=int, default=range(len(TASKS)))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--gin", action="append", default=[])
    flags = parser.parse_args()
    rows = [run_task(TASKS[row], seed, flags) for seed in flags.seeds for row in flags.rows]
    print(format_markdown_table([["Model", "Before", "Served", "Low", "High", "Verdict"], *rows]))


if __name__ == "__main__":
    main()
