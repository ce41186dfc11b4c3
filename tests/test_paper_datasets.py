import bz2
import gzip
import tarfile
from unittest import mock

import h5py
import numpy as np
import pytest
import scipy.io
import tensorflow_datasets as tfds
from PIL import Image

from muda_tf.config.gin_adapter import load_config
from muda_tf.errors import UserError
from muda_tf.paper import digits, signs, tasks


def test_readers_parse_published_mnist_and_usps(shared_data, tmp_path):
    with tarfile.open(shared_data / "originals.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    mnist, usps = digits.read_mnist(tmp_path, "test"), digits.read_usps(tmp_path, "test")
    assert mnist.inputs.shape == (10000, 28, 28, 1) and list(mnist.labels[:5]) == [7, 2, 1, 0, 4]
    assert usps.inputs.shape == (2007, 16, 16, 1) and np.bincount(usps.labels)[0] == 359
    task = tasks.load_digits_task(tmp_path, 0, "mnist", "usps", subset=True)
    assert (len(task.source.inputs), len(task.target)) == (2000, 1800)


@pytest.fixture(scope="module")
def indexed_digits(tmp_path_factory):
    """A blank MNIST, and a USPS of the real size whose first two pixels encode an image's index."""
    root = tmp_path_factory.mktemp("indexed_digits")
    (root / "usps").mkdir()
    (root / "mnist").mkdir()
    indices, pixels = np.arange(9298), np.zeros((9298, 256), np.float32)
    pixels[:, :2] = np.stack(divmod(indices, 256), axis=1) / 255
    with h5py.File(root / "usps" / "usps.h5", "w") as file:
        for split, rows in (("train", indices[:7291]), ("test", indices[7291:])):
            file[f"{split}/data"], file[f"{split}/target"] = pixels[rows], rows % 10
    for prefix in ("train", "t10k"):
        for name, size in (("images-idx3", 16 + 4 * 28 * 28), ("labels-idx1", 8 + 4)):
            (root / "mnist" / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(bytes(size)))
    return root


def decode_indices(images):
    return images[:, 0, :2, 0] @ np.array([256, 1])


def test_random_usps_split_partitions_all_images_by_seed(indexed_digits):
    first, repeated, other = (
        tasks.load_digits_task(indexed_digits, seed, "mnist", "usps", usps_split="random")
        for seed in (0, 0, 1)
    )
    train, test = decode_indices(first.target), decode_indices(first.target_test.inputs)
    assert (len(train), len(test)) == (7438, 1860)
    assert sorted([*train, *test]) == list(range(9298))
    assert np.array_equal(first.target_test.labels, test % 10)
    assert np.mean(test >= 7291) == pytest.approx(2007 / 9298, abs=0.04)
    assert np.array_equal(first.target, repeated.target)
    assert not np.array_equal(first.target, other.target)


@pytest.mark.parametrize(
    ("config", "bindings", "sizes"),
    [
        ("mnist_usps", [], (1800, 1860)),
        ("mnist_usps_full", [], (7438, 1860)),
        ("usps_mnist", [], (7438, 1860)),
        ("mnist_usps_full", ["digits.usps_split = 'original'"], (7291, 2007)),
        ("mnist_usps_full_plus", [], (7291, 2007)),
    ],
)
def test_config_selects_disjoint_usps_splits(config, bindings, sizes, indexed_digits):
    task = load_config(config, bindings).recipe.task(indexed_digits, 0)
    train, test = task.target, task.target_test.inputs
    if config == "usps_mnist":
        train, test = task.source.inputs, task.source_validation.inputs
    assert (len(train), len(test)) == sizes
    assert not set(decode_indices(train)) & set(decode_indices(test))


def test_digits_task_rejects_unknown_usps_split(tmp_path):
    with pytest.raises(UserError, match="usps_split.*'paper'"):
        tasks.load_digits_task(tmp_path, 0, "mnist", "usps", usps_split="paper")


def test_read_usps_parses_libsvm_format(tmp_path):
    (tmp_path / "usps").mkdir()
    rows = [
        f"{label} " + " ".join(f"{i + 1}:{1 if i == 17 else -1}" for i in range(256))
        for label in (1, 10)
    ]
    (tmp_path / "usps" / "usps.bz2").write_bytes(bz2.compress("\n".join(rows).encode()))
    usps = digits.read_usps(tmp_path, "train")
    assert list(usps.labels) == [0, 9]
    assert usps.inputs[0, 1, 1, 0] == usps.inputs[0].sum() == 255


def test_read_svhn_transposes_axes_and_maps_label_ten_to_zero(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (2, 32, 32, 3), dtype="uint8")
    (tmp_path / "svhn").mkdir()
    fields = {"X": np.stack(list(images), axis=-1), "y": [[10], [3]]}
    scipy.io.savemat(tmp_path / "svhn" / "train_32x32.mat", fields)
    svhn = digits.read_svhn(tmp_path, "train")
    assert list(svhn.labels) == [0, 3] and (svhn.inputs == images).all()


def test_read_gtsrb_crops_to_bounding_box(tmp_path):
    directory = tmp_path / "GTSRB" / "Final_Training" / "Images" / "00007"
    directory.mkdir(parents=True)
    image = np.zeros((50, 60, 3), "uint8")
    image[5:31, 10:51] = 200
    Image.fromarray(image).save(directory / "a.ppm")
    header = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"
    (directory / "GT-00007.csv").write_text(f"{header}\r\na.ppm;60;50;10;5;50;30;7\r\n")
    gtsrb = signs.read_gtsrb(tmp_path)
    assert list(gtsrb.labels) == [7] and gtsrb.inputs.shape == (1, 40, 40, 3)
    assert (gtsrb.inputs == 200).all()


def test_read_synsigns_takes_label_from_second_field(tmp_path):
    root = tmp_path / "synthetic_data"
    (root / "train").mkdir(parents=True)
    Image.new("RGB", (40, 40), "red").save(root / "train" / "a b.png")
    (root / "train_labelling.txt").write_text("train/a b.png 12 3\n\n")
    assert list(signs.read_synsigns(tmp_path).labels) == [12]


@pytest.fixture
def mock_urlopen(tmp_path, monkeypatch):
    """An empty TFDS directory, and a mock of the request that checks the download server."""
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr("urllib.request.urlopen", mock_function := mock.Mock())
    return mock_function


@pytest.mark.parametrize(
    ("read", "shape"), [(digits.read_mnist, (28, 28, 1)), (digits.read_svhn, (32, 32, 3))]
)
def test_readers_fall_back_to_tfds_without_local_files(read, shape, tmp_path, mock_urlopen):
    with tfds.testing.mock_data(num_examples=5):
        domain = read(tmp_path, "train")
    assert domain.inputs.shape == (5, *shape) and domain.labels.max() < 10


def test_read_tfds_prepares_download_and_reuses_it_offline(tmp_path, monkeypatch, mock_urlopen):
    """TFDS's mock data skips this stage, and the imports that only this stage makes."""
    file, labels = tmp_path / "download.mat", np.array([[10], [3]], "uint8")
    scipy.io.savemat(file, {"X": np.full((32, 32, 3, 2), 7, "uint8"), "y": labels})
    monkeypatch.setattr(
        tfds.download.DownloadManager, "download", lambda _, urls: dict.fromkeys(urls, file)
    )
    domain = digits.read_tfds("svhn_cropped", "train")
    assert sorted(domain.labels) == [0, 3] and (domain.inputs == 7).all()

    mock_urlopen.side_effect = ConnectionError
    assert len(digits.read_tfds("svhn_cropped", "train").labels) == 2


def test_readers_name_missing_and_corrupt_files(tmp_path, mock_urlopen):
    mock_urlopen.side_effect = ConnectionError
    with pytest.raises(UserError, match=r"ubyte.gz files in .*mnist.*https://.*ConnectionError"):
        digits.read_mnist(tmp_path, "train")
    with pytest.raises(UserError, match=r"usps.bz2.*https://"):
        digits.read_usps(tmp_path, "train")
    (tmp_path / "usps").mkdir()
    (tmp_path / "usps" / "usps.h5").write_text("<html>")
    with pytest.raises(UserError, match="Cannot read .*usps.h5"):
        digits.read_usps(tmp_path, "train")
