"""A run in each runtime, on the same pixels: python benchmarks/runtimes.py RUN IMAGES"""

import argparse
import tempfile
from pathlib import Path

import muda_tf  # Before TensorFlow, whose kernels it selects.

# isort: split
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from timing import measure_milliseconds, print_table

from muda_tf.data.batches import resize_all
from muda_tf.data.readers.locations import find_images
from muda_tf.data.sampling import sample_indices
from muda_tf.data.task import to_path_array


def load_runtimes(run: muda_tf.Run, directory: Path) -> dict:
    """Return, for each runtime, its files, and a function from one image to probabilities."""
    saved, onnx, *lite_files = (
        run.export(directory, format) for format in ("savedmodel", "onnx", "litert", "litert_int8")
    )
    model, session = tf.saved_model.load(str(saved)), onnxruntime.InferenceSession(onnx)

    def load_litert(file: Path) -> tuple:
        runner = Interpreter(str(file), num_threads=2).get_signature_runner()
        return [file], lambda image: runner(images=image)["probabilities"]

    return {
        "SavedModel": (
            [path for path in saved.rglob("*") if path.is_file()],
            lambda image: model.signatures["serving_pixels"](images=image)["probabilities"],
        ),
        "ONNX": ([onnx], lambda image: session.run(["probabilities"], {"images": image})[0]),
        "LiteRT": load_litert(lite_files[0]),
        "LiteRT, int8": load_litert(lite_files[1]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("images")
    parser.add_argument("--count", type=int, default=100)
    flags = parser.parse_args()
    run, paths = muda_tf.load(flags.run), to_path_array(find_images(flags.images))
    paths = paths[sample_indices(len(paths), flags.count)]
    images = resize_all(paths, run.model.framing)[:, None]
    rows = [["Runtime", "MB", "ms an image", "Label of `predict`", "Largest difference"]]
    with tempfile.TemporaryDirectory() as directory:
        runtimes = load_runtimes(run, Path(directory))
        steps = {
            name: lambda predict=predict: predict(images[0])
            for name, (_, predict) in runtimes.items()
        }
        times = measure_milliseconds(steps, rounds=3)
        outputs = {
            name: np.vstack(list(map(predict, images))) for name, (_, predict) in runtimes.items()
        }
        expected = run.predict(list(paths)).probabilities
        for name, (files, _) in runtimes.items():
            actual = outputs[name]
            agreement = (
                f"{np.sum(actual.argmax(axis=1) == expected.argmax(axis=1))} of {len(images)}"
            )
            size = sum(file.stat().st_size for file in files) / 1e6
            rows.append(
                [
                    name,
                    f"{size:.1f}",
                    f"{times[name]:.1f}",
                    agreement,
                    f"{abs(actual - expected).max():.0e}",
                ]
            )
    print_table("One image a call", rows)


if __name__ == "__main__":
    main()
