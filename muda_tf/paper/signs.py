"""Readers for the GTSRB and SynSigns traffic signs."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from muda_tf.data.decoding import ImageDecodeError, read_image
from muda_tf.data.task import LabelledDomain
from muda_tf.errors import UserError, translate_read_errors
from muda_tf.paper.digits import create_missing_data_error

_IMAGE_SIZE = 40


def read_gtsrb(data_dir: Path) -> LabelledDomain:
    """Read GTSRB's training images, each cropped to the box in its CSV."""
    root = data_dir / "GTSRB" / "Final_Training" / "Images"
    csv_files = sorted(root.glob("*/GT-*.csv"))
    if not csv_files:
        raise create_missing_data_error(
            "GTSRB", "its class directories", root, "https://benchmark.ini.rub.de/"
        )
    images, labels = [], []
    for csv_file in csv_files:
        with (
            translate_read_errors(csv_file),
            csv_file.open(encoding="utf-8-sig", newline="") as file,
        ):
            for row in csv.DictReader(file, delimiter=";"):
                rows = slice(int(row["Roi.Y1"]), int(row["Roi.Y2"]) + 1)
                columns = slice(int(row["Roi.X1"]), int(row["Roi.X2"]) + 1)
                images.append(_read_sign(csv_file.parent / row["Filename"], rows, columns))
                labels.append(int(row["ClassId"]))
    return LabelledDomain(np.stack(images), np.array(labels))


def read_synsigns(data_dir: Path) -> LabelledDomain:
    """Read the images in train_labelling.txt, whose second field is the class."""
    label_file = data_dir / "synthetic_data" / "train_labelling.txt"
    if not label_file.exists():
        url = "https://graphics.cs.msu.ru/projects/traffic-sign-recognition.html"
        raise create_missing_data_error(
            "SynSigns", "train/ and train_labelling.txt", label_file.parent, url
        )
    with translate_read_errors(label_file):
        lines = label_file.read_text("utf-8-sig").splitlines()
        rows = [line.rsplit(maxsplit=2) for line in lines if line.strip()]
        images = [_read_sign(label_file.parent / row[0]) for row in rows]
        return LabelledDomain(np.stack(images), np.array([int(row[1]) for row in rows]))


def _read_sign(path: Path, *box: slice) -> np.ndarray:
    try:
        sign = Image.fromarray(read_image(str(path))[box])
    except ImageDecodeError as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    return np.asarray(sign.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BILINEAR))
