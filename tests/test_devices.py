import json
import socket
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, start_python, wait_for_output
from PIL import Image

from muda_tf import Framing, devices
from muda_tf.data.graph_framing import resize_in_graph
from muda_tf.data.loader import ImageLoader

TRAIN_WORKER = """
import sys, muda_tf
gin = ["PRETRAIN_STEPS=100", "STEPS=4", "Recipe.snapshots=1", "MUDA.mc_samples=2"]
muda_tf.train("moons", sys.argv[1], gin=gin, report=False)
"""


@pytest.fixture
def mock_gpus(monkeypatch):
    """A function that makes TensorFlow list GPUs with the given compute capabilities."""
    for name in ("TF_CONFIG", "NVIDIA_TF32_OVERRIDE", "ONEDNN_MAX_CPU_ISA"):
        monkeypatch.delenv(name, raising=False)

    def set_gpus(*capabilities):
        gpus = [{"compute_capability": value} if value else {} for value in capabilities]
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda device_type: gpus)
        monkeypatch.setattr(tf.config.experimental, "get_device_details", dict)

    return set_gpus


@pytest.mark.parametrize(
    ("capabilities", "cpu_flags", "environment", "expected"),
    [
        ([], "avx2", {}, "float32"),
        ([], "avx512_bf16", {}, "mixed_bfloat16"),
        ([], "avx512_bf16", {"ONEDNN_MAX_CPU_ISA": "AVX2"}, "float32"),
        ([(8, 0), (12, 0)], "avx2", {}, "mixed_bfloat16"),
        ([(8, 0), (7, 5)], "avx512_bf16", {}, "float32"),
        ([None], "avx512_bf16", {}, "float32"),
        ([(9, 0)], "avx512_bf16", {"TF_CONFIG": "{}"}, "float32"),
    ],
)
def test_auto_precision_is_bfloat16_only_with_hardware_support(
    capabilities, cpu_flags, environment, expected, mock_gpus, monkeypatch, tmp_path
):
    mock_gpus(*capabilities)
    (tmp_path / "cpuinfo").write_text(f"flags : {cpu_flags}")
    monkeypatch.setattr(devices, "_CPU_INFO", tmp_path / "cpuinfo")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert devices.select_precision("auto") == expected
    assert devices.select_precision("mixed_float16") == "mixed_float16"


@pytest.mark.parametrize(
    ("capabilities", "is_enabled", "override", "expected"),
    [
        ([], True, "", None),
        ([(8, 6)], True, "", "tf32"),
        ([(8, 6)], False, "", "float32"),
        ([(8, 6)], True, "0", "float32"),
        ([(7, 5)], True, "", "float32"),
    ],
)
def test_gpu_arithmetic_is_tf32_only_when_supported_and_enabled(
    capabilities, is_enabled, override, expected, mock_gpus, monkeypatch
):
    mock_gpus(*capabilities)
    monkeypatch.setattr(
        tf.config.experimental, "tensor_float_32_execution_enabled", lambda: is_enabled
    )
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    assert devices.get_gpu_arithmetic() == expected


def test_feature_cache_is_separate_for_each_arithmetic(mock_gpus, tmp_path):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "image.png")
    encoder = mock.Mock(feature_dimension=1, cache_name="features")

    def load_feature(capabilities, value_on_miss):
        mock_gpus(*capabilities)
        encoder.encode = lambda images: np.full((len(images), 1), value_on_miss, np.float32)
        return ImageLoader().load([str(path)], Framing(8), encoder).item()

    machines = [[], [(7, 5)], [(8, 0)]]
    assert [load_feature(gpus, index) for index, gpus in enumerate(machines)] == [0, 1, 2]
    assert [load_feature(gpus, -1) for gpus in machines] == [0, 1, 2]
    assert (tmp_path / "cache" / "features.sqlite").exists()  # A CPU's name has no suffix.


def test_resize_stays_on_cpu_inside_gpu_scope():
    with tf.Graph().as_default() as graph, tf.device("GPU:0"):
        resize_in_graph(Framing(8), tf.zeros([5, 7, 3], tf.uint8))
    (resize,) = (op for op in graph.get_operations() if op.type == "ScaleAndTranslate")
    assert resize.device == "/device:CPU:0"


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_unused_gpu_warning_gives_remedy_for_platform(platform, monkeypatch, caplog):
    cpus = tf.config.list_logical_devices("CPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "_list_devices", lambda: cpus)
        patch.setattr("shutil.which", lambda name: name)
        patch.setattr("sys.platform", platform)
        devices.log_devices(tf.distribute.get_strategy())
    assert ("WSL 2" in caplog.text) == (platform == "win32")
    assert (".[gpu]" in caplog.text) == (platform == "linux")


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def test_mirrored_strategy_trains_and_exports_on_two_replicas(tmp_path):
    wait_for_output(start_python(ROOT / "tests" / "check_two_replicas.py", tmp_path))
    assert (tmp_path / "export" / "1" / "saved_model.pb").exists()


def test_cluster_trains_and_only_chief_writes(tmp_path):
    cluster = {"worker": [f"127.0.0.1:{find_free_port()}" for _ in range(2)]}
    workers = [
        start_python(
            *("-c", TRAIN_WORKER, tmp_path / str(index)),
            TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
        )
        for index in range(2)
    ]
    try:
        for worker in workers:
            wait_for_output(worker)
    finally:
        workers[1].kill()
    metrics = json.loads((tmp_path / "0" / "metrics.json").read_text())
    assert metrics["adapted"]["source_accuracy"] > 0.8
    assert (tmp_path / "0" / "export" / "1").exists() and not (tmp_path / "1").exists()
