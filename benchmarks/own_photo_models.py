"""`adapt --model` without source images, and `--model_size small`, on photos.

    python benchmarks/own_photo_models.py --data_dir D --output_dir O

D holds shifts/ and office31/. A source classifier is a linear head on a frozen ImageNet network.
Each accuracy is on target images that adaptation never saw, but Office-31's protocol adapts to
them all, and a sample of them is scored.
"""

import argparse
import contextlib
import csv
import hashlib
import io
import itertools
import time
from pathlib import Path

import muda_tf  # Before TensorFlow, whose kernels it selects.

# isort: split
import keras
import numpy as np
from sklearn.linear_model import LogisticRegression

from muda_tf.data.batches import iterate_model_inputs, run_batches
from muda_tf.data.task import to_path_array
from muda_tf.networks.imported.formats import import_model
from muda_tf.networks.imported.keras_model import ImportedKerasModel
from muda_tf.networks.imported.preprocessing import InputLayout, Preprocessing
from muda_tf.tables import format_markdown_table

NETWORKS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.tv_in1k",
    "mobilenet": "timm/mobilenetv3_large_100.ra_in1k",
}
DOMAINS = {
    "waste": ["trashnet", "realwaste"],
    "aerial": ["ucmerced", "rsscn7"],
    "produce": ["studio", "store"],
    "pacs": ["photo", "art_painting", "sketch"],
}
TASKS = [
    f"{name}/{source}/{target}"
    for name, domains in DOMAINS.items()
    for source, target in itertools.pairwise([*domains, domains[0]])
]
PREPROCESSING = Preprocessing("imagenet")
ADAPTATION_FRACTION, MAX_ADAPTATION_COUNT = 0.7, 400
MAX_TEST_COUNT = 500


def list_images(directory):
    """Return the paths in order of content hash, which is independent of the class."""
    paths = sorted(directory.glob("*/*"), key=lambda p: hashlib.sha256(p.read_bytes()).digest())
    return to_path_array(list(map(str, paths)))


def get_labels(paths):
    return np.array([Path(path).parent.name for path in paths])


def train_source_model(network, source_paths, size):
    import keras_hub

    with contextlib.redirect_stdout(io.StringIO()):  # The converter prints every weight's name.
        backbone = keras_hub.models.Backbone.from_preset(f"hf://{NETWORKS[network]}")
    pixels = keras.Input([size, size, 3])
    features = keras.layers.GlobalAveragePooling2D()(backbone(pixels))
    encoder, layout = keras.Model(pixels, features), InputLayout.from_shape(pixels.shape[1:])
    encode = ImportedKerasModel(encoder).run_batch
    vectors = run_batches(
        lambda batch: encode(layout.convert_pixels(batch, PREPROCESSING)),
        iterate_model_inputs(source_paths, layout.get_framing()),
    )
    scale = vectors.std()
    probe = LogisticRegression(alpha=10, max_iter=500).fit(
        vectors / scale, get_labels(source_paths)
    )
    head = keras.layers.Dense(len(probe.classes_), "softmax")
    model = keras.Model(pixels, head(features))
    head.set_weights([probe.coef_.T / scale, probe.intercept_])
    return model


def score_model(path, class_names, paths):
    logits = import_model(path).predict_logits(paths, PREPROCESSING)
    return np.mean(np.array(class_names)[logits.argmax(axis=1)] == get_labels(paths))


def score_run(run, paths):
    return np.mean(np.array(run.predict(list(paths)).labels) == get_labels(paths))


def run_task(task, network, flags):
    """Return the accuracy before, that of the served model, and that of the distilled one."""
    name, *domains = task.split("/")
    source, target = (
        flags.data_dir
        / (f"{name}/{domain}/images" if name == "office31" else f"shifts/{name}/{domain}")
        for domain in domains
    )
    adaptation_paths = test_paths = list_images(target)
    if name != "office31":
        count = min(int(ADAPTATION_FRACTION * len(test_paths)), MAX_ADAPTATION_COUNT)
        adaptation_paths, test_paths = np.split(test_paths, [count])
    test_paths = test_paths[:MAX_TEST_COUNT]
    directory = flags.output_dir / "-".join([name, *domains, network, str(flags.seed)])
    target_list = directory.with_suffix(".csv")
    with target_list.open("w", newline="") as file:
        csv.writer(file).writerows([["path"], *([path] for path in adaptation_paths)])
    options = {"seed": flags.seed, "gin": flags.gin, "export": False, "report": False}
    if network == "small":
        default = muda_tf.adapt(source, target_list, f"{directory}-default", **options)
        run = muda_tf.adapt(source, target_list, directory, model_size="small", **options)
        return run, [None, score_run(default, test_paths), score_run(run, test_paths)]
    model_file = flags.output_dir / f"{name}-{domains[0]}-{network}.keras"
    if not model_file.exists():
        source_paths = list_images(source)[: flags.source_count]
        train_source_model(network, source_paths, flags.size).save(model_file)
    class_names = sorted(path.name for path in source.iterdir())
    options |= {"model": model_file, "class_names": class_names}
    options |= {"pixel_scale": "imagenet", "channel_order": "rgb"} if flags.state_scale else {}
    run = muda_tf.adapt(None, target_list, directory, **options)
    before, drop_in = (
        score_model(path, class_names, test_paths)
        for path in (model_file, run.path / "adapted.keras")
    )
    return run, [before, score_run(run, test_paths), drop_in]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=TASKS, help="or office31/amazon/webcam")
    networks = ["resnet18", "mobilenet", "small"]
    parser.add_argument("--networks", nargs="+", choices=[*NETWORKS, "small"], default=networks)
    parser.add_argument("--source_count", type=int, help="default: every source image")
    parser.add_argument("--state_scale", action="store_true", help="default: it is detected")
    parser.add_argument("--size", type=int, default=224, help="a source classifier's input side")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gin", action="append", default=[])
    flags = parser.parse_args()
    flags.data_dir = flags.data_dir.absolute()
    flags.output_dir.mkdir(parents=True, exist_ok=True)
    rows = [["Task", "Network", "Before", "Ensemble", "Distilled", "Verdict", "CPU seconds"]]
    for task, network in itertools.product(flags.tasks, flags.networks):
        start_time = time.process_time()
        run, accuracies = run_task(task, network, flags)
        cells = ["" if accuracy is None else f"{100 * accuracy:.1f}" for accuracy in accuracies]
        verdict = "{status}, {low:.0%} to {high:.0%}".format(**run.metrics["verdict"])
        rows.append([task, network, *cells, verdict, f"{time.process_time() - start_time:.0f}"])
        print(*rows[-1], sep=" | ", flush=True)
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
