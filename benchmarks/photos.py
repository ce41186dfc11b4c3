"""Time the frozen backbone against two runtimes: python benchmarks/photos.py --data_dir D

It reads D/shifts/pacs. The reference is the unmerged DINOv2-small in float32, on decoded pixels.
"""

import argparse
import functools
import io
import itertools
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
from onnxruntime import quantization
from PIL import Image
from timing import Rows, format_ratio_row, measure_milliseconds, print_ratios, print_table

from muda_tf.backbones.encoder import Encoder
from muda_tf.config.selection import select_photo_config
from muda_tf.data.batches import resize_all
from muda_tf.data.loader import ImageLoader
from muda_tf.data.readers.locations import find_images
from muda_tf.data.sampling import sample_indices
from muda_tf.data.task import to_path_array
from muda_tf.inference.onnx_session import EncoderSession
from muda_tf.networks import build_frozen_network
from muda_tf.networks.mobilenet import DEFAULT_STUDENT, build_mobilenet_classifier

sys.modules["openvino.tools.ovc"] = None  # Importing that converter would send telemetry.
import openvino  # noqa: E402


def build_encoder(is_merged: bool) -> Encoder:
    settings = select_photo_config(2).values
    share = settings["frozen_network.merged_share"] if is_merged else 0.0
    network = build_frozen_network("ab", settings["BACKBONE"], ensemble=True, merged_share=share)
    return Encoder(network.encoder, network.framing)


def time_encoding(encoder: Encoder, paths: list[str], directory: Path) -> Rows:
    pixels = resize_all(to_path_array(paths), encoder.framing).astype(np.float32)
    options = onnxruntime.SessionOptions()  # Its idle threads must not slow the other steps.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    content = build_encoder(is_merged=False).convert_to_onnx()
    session, core = onnxruntime.InferenceSession(content, options), openvino.Core()
    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
    model = core.read_model(io.BytesIO(content))
    model.reshape([1, *pixels.shape[1:]])
    queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", settings))
    student = build_mobilenet_classifier(DEFAULT_STUDENT, encoder.framing, 2).layers[0]

    def run_onnx_runtime(batch_size: int) -> None:
        for start in range(0, len(pixels), batch_size):
            session.run(None, {"pixels": pixels[start : start + batch_size]})

    def run_openvino() -> None:
        for image in pixels:
            queue.start_async([image[None]])
        queue.wait_all()

    def encode_files(files: list[str], encoder: Encoder = encoder) -> None:
        with mock.patch.dict(os.environ, MUDA_CACHE_DIR=tempfile.mkdtemp(dir=directory)):
            ImageLoader(write_cache=False).load(files, encoder.framing, encoder)

    steps = {
        "default": functools.partial(encode_files, paths),
        "small": functools.partial(encode_files, paths, Encoder(student, encoder.framing)),
        "large": functools.partial(encode_files, write_large_photos(paths, directory)),
        "openvino": run_openvino,
        **{size: functools.partial(run_onnx_runtime, size) for size in (1, 8)},
    }
    times = {
        name: total / len(paths) for name, total in measure_milliseconds(steps, rounds=3).items()
    }
    references = {"ONNX Runtime": min(times[1], times[8]), "OpenVINO": times["openvino"]}
    for size, (name, reference) in itertools.product(["default", "small"], references.items()):
        yield format_ratio_row(f"The {size} model; {name}", times[size], reference)
    yield format_ratio_row("A 12-megapixel JPEG; a small one", times["large"], times["default"])


def write_large_photos(paths: list[str], directory: Path) -> list[str]:
    """The noise gives the files the size of a phone's photos."""
    noise = Image.effect_noise((4032, 3024), 40).convert("RGB")
    files = [str(directory / f"large{index}.jpg") for index in range(len(paths))]
    for path, file in zip(paths, files, strict=True):
        photo = Image.open(path).convert("RGB").resize(noise.size)
        Image.blend(photo, noise, 0.1).save(file, quality=90)
    return files


def compare_int8(encoder: Encoder, paths: list[str], directory: Path) -> list[list[str]]:
    """Return the time and the relative feature error of dynamic int8 on the dense layers."""
    files = {name: directory / f"{name}.onnx" for name in ("float32", "int8")}
    files["float32"].write_bytes(encoder.convert_to_onnx())
    quantization.quantize_dynamic(*files.values(), ["MatMul"], per_channel=True, reduce_range=True)
    pixels = resize_all(to_path_array(paths), encoder.framing)
    sessions = {n: EncoderSession(file.read_bytes(), encoder.framing) for n, file in files.items()}
    steps = {name: functools.partial(session.encode, pixels) for name, session in sessions.items()}
    times, expected = measure_milliseconds(steps, rounds=2), steps["float32"]()
    rows = [["Precision", "ms an image", "Mean relative error"]]
    for name, encode in steps.items():
        errors = np.linalg.norm(encode() - expected, axis=1) / np.linalg.norm(expected, axis=1)
        rows.append([name, f"{times[name] / len(paths):.0f}", f"{errors.mean():.1%}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--count", type=int, default=32, help="the number of photos")
    parser.add_argument("--int8", action="store_true", help="also compare int8 with float32")
    flags = parser.parse_args()
    all_paths = find_images(flags.data_dir / "shifts" / "pacs")
    paths = [all_paths[index] for index in sample_indices(len(all_paths), flags.count)]
    encoder = build_encoder(is_merged=True)
    with tempfile.TemporaryDirectory() as name:
        print_ratios("Photos", time_encoding(encoder, paths, Path(name)))
        if flags.int8:
            print_table("Quantisation", compare_int8(encoder, paths, Path(name)))


if __name__ == "__main__":
    main()
