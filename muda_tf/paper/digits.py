"""Readers for MNIST, USPS and SVHN in their publishers' formats."""

import contextlib
import gzip
import logging
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import scipy.io

from muda_tf.data.task import LabelledDomain
from muda_tf.errors import UserError, translate_read_errors

_log = logging.getLogger(__name__)

_MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_USPS_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass.html#usps"
_SVHN_URL = "http://ufldl.stanford.edu/housenumbers/"
_CONNECTION_TIMEOUT_SECONDS = 5


def read_mnist(data_dir: Path, split: str) -> LabelledDomain:
    """Read the "train" or "test" split, from IDX files or else through tensorflow-datasets."""
    prefix = data_dir / "mnist" / {"train": "train", "test": "t10k"}[split]
    images, labels = Path(f"{prefix}-images-idx3-ubyte.gz"), Path(f"{prefix}-labels-idx1-ubyte.gz")
    if not (images.exists() and labels.exists()):
        with _translate_download_errors(
            "MNIST", "its four *-ubyte.gz files", prefix.parent, _MNIST_URL
        ):
            return read_tfds("mnist", split)
    with translate_read_errors(labels):
        digits = np.frombuffer(gzip.decompress(labels.read_bytes()), np.uint8, offset=8)
    with translate_read_errors(images):
        pixels = np.frombuffer(gzip.decompress(images.read_bytes()), np.uint8, offset=16)
        return LabelledDomain(pixels.reshape(len(digits), 28, 28, 1), digits.astype(np.int64))


def read_usps(data_dir: Path, split: str) -> LabelledDomain:
    """Read the "train" or "test" split, from usps.h5 or from the LIBSVM files."""
    directory = data_dir / "usps"
    hdf5 = directory / "usps.h5"
    libsvm = directory / {"train": "usps.bz2", "test": "usps.t.bz2"}[split]
    if hdf5.exists():
        with translate_read_errors(hdf5), h5py.File(hdf5) as file:
            return _create_usps_domain(file[split]["data"][:], file[split]["target"][:])
    if libsvm.exists():
        from sklearn.datasets import load_svmlight_file  # Slow to import.

        with translate_read_errors(libsvm):
            rows, labels = load_svmlight_file(libsvm, n_features=256, zero_based=False)
            return _create_usps_domain((rows.toarray() + 1) / 2, labels - 1)
    raise create_missing_data_error(
        "USPS", "usps.bz2 and usps.t.bz2 (or usps.h5)", directory, _USPS_URL
    )


def _create_usps_domain(intensities: np.ndarray, labels: np.ndarray) -> LabelledDomain:
    pixels = np.round(intensities * 255).astype(np.uint8).reshape(len(labels), 16, 16, 1)
    return LabelledDomain(pixels, labels.astype(np.int64))


def read_svhn(data_dir: Path, split: str) -> LabelledDomain:
    """Read the "train" or "test" split, from MATLAB files or else through tensorflow-datasets."""
    path = data_dir / "svhn" / f"{split}_32x32.mat"
    if not path.exists():
        with _translate_download_errors(
            "SVHN", "train_32x32.mat and test_32x32.mat", path.parent, _SVHN_URL
        ):
            return read_tfds("svhn_cropped", split)
    with translate_read_errors(path):
        fields = scipy.io.loadmat(path)
        pixels = np.ascontiguousarray(fields["X"].transpose(3, 0, 1, 2))
        return LabelledDomain(pixels, fields["y"].ravel().astype(np.int64) % 10)  # 10 means 0.


def read_tfds(name: str, split: str) -> LabelledDomain:
    """Read a split through tensorflow-datasets, which downloads it if necessary."""
    import tensorflow_datasets as tfds  # Slow to import, and only a fallback.

    builder = tfds.builder(name)
    if not builder.is_prepared():
        # Without a network the download retries for minutes, so first check the server.
        request = urllib.request.Request(min(builder.url_infos), method="HEAD")
        urllib.request.urlopen(request, timeout=_CONNECTION_TIMEOUT_SECONDS).close()
        if name == "svhn_cropped":
            _log.warning(
                "tensorflow-datasets is about to download 1.6 GB, of which 1.33 GB is never used. "
                "To avoid that, stop now, and put train_32x32.mat and test_32x32.mat from %s in "
                "the svhn directory of --data_dir.",
                _SVHN_URL,
            )
        builder.download_and_prepare()
    batches = builder.as_dataset(split=split, as_supervised=True).batch(4096)
    images, labels = zip(*batches.as_numpy_iterator(), strict=True)
    return LabelledDomain(np.concatenate(images), np.concatenate(labels))


def create_missing_data_error(name: str, files: str, directory: Path, url: str) -> UserError:
    return UserError(
        f"{name} was not found. Put {files} in {directory}, or pass --data_dir. Published at {url}"
    )


@contextlib.contextmanager
def _translate_download_errors(name: str, files: str, directory: Path, url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TFDS fails in many ways when it cannot download.
        cause = f"(tensorflow-datasets could not fetch it: {type(error).__name__})"
        missing = create_missing_data_error(name, files, directory, url)
        raise UserError(f"{missing} {cause}") from error
