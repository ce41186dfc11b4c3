"""Time one adaptation step beside the same step in PyTorch: python benchmarks/step.py"""

import argparse
import functools
from unittest import mock

import muda_tf  # Before TensorFlow, whose kernels it chooses.

# isort: split
import keras
import tensorflow as tf
import torch_steps
from timing import measure_milliseconds, print_table
from torch.utils.flop_counter import FlopCounterMode

from muda_tf import networks
from muda_tf.devices import select_precision
from muda_tf.layers import fourier

# Each network's factory, and its batch size per domain.
NETWORKS = {
    "usps": (lambda: networks.build_usps_network(_create_class_names(10)), 128),
    "svhn": (lambda: networks.build_svhn_network(_create_class_names(10)), 128),
    "signs": (lambda: networks.build_signs_network(_create_class_names(43)), 128),
    "resnet50": (
        lambda: networks.build_finetuned_network(
            _create_class_names(31), "hf://timm/resnet50.a1_in1k"
        ),
        16,
    ),
}
PAPER_LOSS = {"sharpening": 0.0, "mix_weight": 0.0, "joint_statistics": False}
_MATMUL_SIZE = 2048


def _create_class_names(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def create_muda_step(
    name: str, batch_size: int, samples: int
) -> tuple[torch_steps.Step, tuple, str]:
    """Return the step, the shape of a batch, and the compute dtype."""
    keras.config.set_dtype_policy(select_precision("auto"))  # As their configs do.
    network = NETWORKS[name][0]()
    model = muda_tf.MUDA(network.feature_extractor, network.classifier, samples, **PAPER_LOSS)
    model.compile(muda_tf.FusedAdam(), muda_tf.FusedAdam())
    shape = (batch_size, *network.framing.shape)
    source, target = tf.random.uniform([2, *shape], 0, 255)
    batch = (source, tf.random.uniform([batch_size], 0, 10, tf.int64)), (target,)
    model(source[:1])
    model.build_optimizers()
    keras.config.set_dtype_policy("float32")
    step = tf.function(model.train_step)
    return lambda: step(batch)["loss"].numpy(), shape, model.compute_dtype


def compare_steps(name: str, batch_size: int, samples: int, rounds: int) -> list[str]:
    ours, shape, dtype = create_muda_step(name, batch_size, samples)
    matrix = tf.random.normal([_MATMUL_SIZE] * 2, dtype=dtype)
    steps = {
        "ours": ours,
        "float32": torch_steps.create_tuned_step(name, shape, samples, bfloat16=False),
        "matmul": functools.partial(tf.function(tf.matmul), matrix, matrix),
    }
    if dtype == "bfloat16":  # Elsewhere it is emulated, and far slower.
        steps["bfloat16"] = torch_steps.create_tuned_step(name, shape, samples, bfloat16=True)
    if name != "resnet50":  # Its M passes would hold over 15 GB of activations.
        with mock.patch.object(fourier.FourierConv2D, "_should_use_dft", return_value=False):
            steps["direct"], _, _ = create_muda_step(name, batch_size, samples)
            steps["direct"]()  # It is traced on its first call.
        steps["authors"] = torch_steps.create_authors_step(name, shape, samples)
    times = measure_milliseconds(steps, rounds)
    with FlopCounterMode(display=False) as counter:  # This counts direct convolutions.
        steps["float32"]()
    peak = 2 * _MATMUL_SIZE**3 / times["matmul"]
    tuned = min({"float32", "bfloat16"} & set(times), key=times.get)

    def format_speedup(reference: str) -> str:
        return (
            f"{times[reference]:.0f} ({times[reference] / times['ours']:.1f}x)"
            if reference in times
            else ""
        )

    utilization = counter.get_total_flops() / times["ours"] / peak
    return [
        f"{name}, batch {batch_size}",
        f"{times['ours']:.0f}, {dtype}",
        format_speedup("direct"),
        format_speedup("authors"),
        f"{format_speedup(tuned)}, {tuned}",
        f"{utilization:.0%} of {peak / 1e6:.0f} GFLOP/s",
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--batch_size", type=int)
    parser.add_argument("--mc_samples", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args(arguments)
    tf.config.set_visible_devices([], "GPU")  # Both sides run on the CPU.
    rows = [
        ["Network", "muda_tf", "Without the DFT", "Authors' procedure", "Tuned PyTorch", "Peak"]
    ]
    for name in flags.networks:
        batch_size = flags.batch_size or NETWORKS[name][1]
        rows.append(compare_steps(name, batch_size, flags.mc_samples, flags.rounds))
    print_table(f"Milliseconds per step, M = {flags.mc_samples}", rows)


if __name__ == "__main__":
    main()
