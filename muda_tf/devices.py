"""Selecting the devices to train on, and their precision."""

import functools
import logging
import os
import shutil
import sys
from pathlib import Path

import tensorflow as tf

from muda_tf.errors import UserError

_log = logging.getLogger(__name__)
_CPU_INFO = Path("/proc/cpuinfo")


@functools.cache  # A process can join a cluster only once, and before it runs any operation.
def join_cluster() -> tf.distribute.Strategy | None:
    """Return the strategy over the workers in TF_CONFIG, or None if that is not set."""
    return tf.distribute.MultiWorkerMirroredStrategy() if os.environ.get("TF_CONFIG") else None


def select_strategy(
    batch_size: int, replicas: int, is_compute_bound: bool
) -> tf.distribute.Strategy:
    """Return a strategy over the cluster, or else the GPUs, or else the logical CPUs.

    Args:
        batch_size: The global batch size.
        replicas: The number of devices, or 0 to select it.
        is_compute_bound: With `replicas=0`, whether to use as many devices as divide the batch.
            Otherwise one is used, because synchronisation would take longer than the step.

    Raises:
        UserError: If `replicas` exceeds the number of devices, or does not divide `batch_size`.
    """
    devices = [device.name for device in _list_devices()]
    if cluster := join_cluster():
        replicas = cluster.num_replicas_in_sync
    elif replicas > len(devices):
        raise UserError(f"Recipe.replicas is {replicas}, and the only devices are {devices}.")
    elif not replicas:
        max_replicas = len(devices) if is_compute_bound else 1
        replicas = max(count for count in range(1, max_replicas + 1) if batch_size % count == 0)
    if batch_size % replicas:
        raise UserError(
            f"BATCH_SIZE must be a multiple of the {replicas} replicas. Received: {batch_size}."
        )
    if cluster or replicas > 1:
        return cluster or _get_mirrored_strategy(*devices[:replicas])
    return tf.distribute.get_strategy()


@functools.cache  # Two strategies on the same devices would collide in their all-reduces.
def _get_mirrored_strategy(*devices: str) -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(devices)


def log_devices(strategy: tf.distribute.Strategy) -> None:
    """Log the devices in use, and warn if the machine has a GPU that TensorFlow cannot use."""
    devices, replicas = _list_devices(), strategy.num_replicas_in_sync
    device_type = devices[0].device_type
    if strategy.cluster_resolver:
        _log.info("Using %d %s replicas on a cluster.", replicas, device_type)
    else:
        _log.info(
            "Using %s.",
            f"{replicas} of {len(devices)} {device_type}s" if devices[1:] else f"the {device_type}",
        )
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device_type == "CPU" and shutil.which("nvidia-smi") and not is_hidden:
        remedy = (
            "It has no CUDA support on native Windows: install this package under WSL 2."
            if sys.platform == "win32"
            else "In your clone, run pip install '.[gpu]'. TF_CPP_MIN_LOG_LEVEL=0 shows the cause."
        )
        _log.warning(
            "This machine has NVIDIA's driver, but TensorFlow cannot use a GPU. %s", remedy
        )


def _list_devices() -> list[tf.config.LogicalDevice]:
    return tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")


def select_precision(setting: str) -> str:
    """Return the Keras dtype policy of a `Recipe.precision`.

    "auto" is "mixed_bfloat16" if the devices have bfloat16 in hardware, and "float32" otherwise,
    because emulation is far slower. It is never "mixed_float16", whose range is narrower and whose
    loss scaling adds optimiser state, with which a run could not resume on another device.
    """
    if setting != "auto":
        return setting
    if os.environ.get("TF_CONFIG"):  # Workers must agree, and may have different hardware.
        return "float32"
    gpus = tf.config.get_visible_devices("GPU")
    has_bfloat16 = all(map(_is_ampere_or_later, gpus)) if gpus else _has_cpu_bfloat16()
    return "mixed_bfloat16" if has_bfloat16 else "float32"


def get_gpu_arithmetic() -> str | None:
    """Return how float32 products are computed on the GPU: "tf32" or "float32". None if no GPU."""
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        return None
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    is_overridden = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
    # Outside a distribution strategy, operations run on the first GPU.
    return (
        "tf32" if is_enabled and not is_overridden and _is_ampere_or_later(gpus[0]) else "float32"
    )


def _is_ampere_or_later(gpu: tf.config.PhysicalDevice) -> bool:
    """NVIDIA's compute capability 8.0 added both bfloat16 and TF32."""
    details = tf.config.experimental.get_device_details(gpu)
    return (details.get("compute_capability") or (0, 0)) >= (8, 0)


def _has_cpu_bfloat16() -> bool:
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    is_allowed = any(name in max_isa for name in ("DEFAULT", "ALL", "BF16", "FP16", "AMX", "AVX10"))
    return is_allowed and _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Return whether this process writes the run's files."""
    return bool(strategy.extended.should_checkpoint) if strategy.cluster_resolver else True
