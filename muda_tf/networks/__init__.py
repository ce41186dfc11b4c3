"""Network factories. Each takes the class names and returns a `Network`."""

from muda_tf.networks.imported.network import build_imported_network
from muda_tf.networks.network import Network
from muda_tf.networks.pretrained import build_finetuned_network, build_frozen_network
from muda_tf.networks.small import (
    build_compact_network,
    build_moons_network,
    build_signs_network,
    build_svhn_network,
    build_usps_network,
)

__all__ = [
    "Network",
    "build_compact_network",
    "build_finetuned_network",
    "build_frozen_network",
    "build_moons_network",
    "build_imported_network",
    "build_signs_network",
    "build_svhn_network",
    "build_usps_network",
]
