"""Which devices prediction can use, determined without TensorFlow on a machine with no GPU."""

import os
import shutil
import sys


def list_accelerators() -> list[str]:
    """Return the names of the local GPUs, or else of the logical CPUs if there are several.

    An empty list means that ONNX Runtime on the CPU is the best choice.
    """
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if "tensorflow" not in sys.modules and (is_hidden or not shutil.which("nvidia-smi")):
        return []
    cpus = _list_local_devices("CPU")
    return _list_local_devices("GPU") or (cpus if len(cpus) > 1 else [])


def _list_local_devices(kind: str) -> list[str]:
    """`list_logical_devices` would initialise the runtime, and include other workers' devices."""
    import tensorflow as tf

    splits = map(tf.config.get_logical_device_configuration, tf.config.get_visible_devices(kind))
    device_count = sum(len(split) if split else 1 for split in splits)
    return [f"/device:{kind}:{index}" for index in range(device_count)]
