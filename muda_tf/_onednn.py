"""Asks TensorFlow for its oneDNN kernels. Import this before TensorFlow.

TensorFlow leaves them off on x86 processors that lack AVX-512 or VNNI, as most laptops do, though
they halve the time of a training step there.
"""

import os
import platform
import sys

if platform.machine().lower() in ("x86_64", "amd64") and "tensorflow" not in sys.modules:
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
