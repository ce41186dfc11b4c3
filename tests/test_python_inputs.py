import io
import types

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

from muda_tf.data.decoding import read_image
from muda_tf.errors import UserError
from muda_tf.inference.inputs import convert_to_vectors, iterate_images
from muda_tf.inference.labelled_inputs import collect_labelled

PIXELS = np.random.default_rng(0).integers(0, 256, (7, 6, 8, 3), np.uint8)
LABELS, CLASS_NAMES = np.array([0, 0, 0, 1, 1, 2, 2]), ["ant", "bee", "fly"]
NAMES, ONE_HOT = [CLASS_NAMES[label] for label in LABELS], np.eye(3)[LABELS]
VECTORS = PIXELS[:, 0, :, 0].astype(np.float32)
from_slices = tf.data.Dataset.from_tensor_slices


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    paths = [root / name / f"{index}.png" for index, name in enumerate(NAMES)]
    for path, pixels in zip(paths, PIXELS, strict=True):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(path)
    encoded = [path.read_bytes() for path in paths]
    return types.SimpleNamespace(root=root, paths=list(map(str, paths)), encoded=encoded)


def decode_inputs(inputs):
    return [
        x if isinstance(x, np.ndarray) else read_image(io.BytesIO(x) if isinstance(x, bytes) else x)
        for x in inputs
    ]


UNLABELLED_FORMS = {
    "directory": lambda f: f.root,
    "two paths": lambda f: [tuple(f.paths[:2]), np.array(f.paths[2:])],
    "two arrays": lambda f: (PIXELS[:3], PIXELS[3:]),
    "bytes": lambda f: f.encoded,
    "file objects": lambda f: map(io.BytesIO, f.encoded),
    "PIL": lambda f: list(map(Image.fromarray, PIXELS)),
    "unit floats": lambda f: PIXELS / 255,
    "floats": lambda f: PIXELS.astype(np.float16),
    "integers": lambda f: PIXELS.astype(int),
    "channels first": lambda f: PIXELS.transpose(0, 3, 1, 2),
    "Dataset of paths": lambda f: from_slices(f.paths).batch(2),
    "Dataset of bytes": lambda f: from_slices(f.encoded),
}
LABELLED_FORMS = {
    "directory": lambda f: f.root,
    "indices": lambda f: (PIXELS, LABELS),
    "column": lambda f: (PIXELS, LABELS[:, None]),
    "one-hot": lambda f: (PIXELS, ONE_HOT),
    "tensors": lambda f: (tf.constant(PIXELS), tf.constant(LABELS)),
    "paths": lambda f: (f.paths, NAMES),
    "series": lambda f: (pd.Series(f.paths), pd.Series(NAMES, dtype="category")),
    "pairs": lambda f: list(zip(f.paths, NAMES, strict=True)),
    "generator": lambda f: zip(map(Image.fromarray, PIXELS), LABELS, strict=True),
    "DataFrame of paths": lambda f: pd.DataFrame({"path": f.paths, "label": NAMES}),
    "DataFrame of bytes": lambda f: pd.DataFrame({"image": f.encoded, "label": LABELS}),
    "DataFrame of arrays": lambda f: pd.DataFrame({"x": list(PIXELS), "label": NAMES}),
    "Parquet": lambda f: pd.DataFrame(
        {"image": [{"bytes": content, "path": None} for content in f.encoded], "label": LABELS}
    ),
    "Dataset": lambda f: from_slices((PIXELS, NAMES)),
    "Dataset one-hot": lambda f: from_slices((PIXELS, ONE_HOT)),
    "Dataset batched": lambda f: from_slices((PIXELS, LABELS)).batch(3),
    "Dataset batched one-hot": lambda f: from_slices((f.encoded, ONE_HOT)).batch(3),
    "TFDS": lambda f: tfds.as_numpy(from_slices({"image": PIXELS, "label": LABELS}).batch(2)),
}


@pytest.mark.parametrize(
    "create",
    [*UNLABELLED_FORMS.values(), *LABELLED_FORMS.values()],
    ids=[*UNLABELLED_FORMS, *LABELLED_FORMS],
)
def test_iterate_images_returns_same_pixels_for_each_form(files, create):
    np.testing.assert_array_equal(decode_inputs(iterate_images(create(files))), PIXELS, strict=True)


@pytest.mark.parametrize("form", LABELLED_FORMS)
def test_collect_labelled_returns_same_pairs_for_each_form(files, form):
    images, names = collect_labelled(LABELLED_FORMS[form](files), CLASS_NAMES)
    np.testing.assert_array_equal(decode_inputs(iterate_images(images)), PIXELS, strict=True)
    assert names == NAMES


def test_collect_labelled_prefers_class_names_of_the_data_set(files):
    info = types.SimpleNamespace(features={"label": tfds.features.ClassLabel(names=CLASS_NAMES)})
    keras_dataset = keras.utils.image_dataset_from_directory(
        files.root, shuffle=False, image_size=(6, 8), verbose=False
    )
    for labelled in (keras_dataset, (from_slices((PIXELS, LABELS)), info)):
        assert collect_labelled(labelled, CLASS_NAMES[::-1])[1] == NAMES


def test_collect_labelled_matches_numeric_classes_by_name():
    assert collect_labelled((PIXELS[:2], [1, 2.0]), ["01", "02", "03"])[1] == ["01", "02"]


def test_collect_labelled_skips_missing_labels(caplog):
    images, names = collect_labelled((PIXELS, [None, np.nan, -1, "", "a", pd.NA, "b"]))
    np.testing.assert_array_equal(images, PIXELS[[4, 6]])
    assert names == ["a", "b"] and "5 of 7" in caplog.text


@pytest.mark.parametrize(
    ("labelled", "message"),
    [
        (PIXELS, "Expected labelled images"),
        (from_slices(PIXELS), "Expected labelled images"),
        ((PIXELS, LABELS[:5]), "7 images and 5 labels"),
        ((PIXELS[:5], LABELS), "5 images and 7 labels"),
        ((PIXELS, LABELS + 0.5), "label=0.5"),
        ((PIXELS, np.ones((7, 3))), "one class for each image"),
        ({"train": from_slices(PIXELS)}, "splits"),
        (from_slices((PIXELS, LABELS)).repeat(), "infinite"),
    ],
)
def test_collect_labelled_rejects_invalid_input(labelled, message):
    with pytest.raises(UserError, match=message):
        collect_labelled(labelled)


@pytest.mark.parametrize(
    "labelled",
    [
        (VECTORS, LABELS),
        (VECTORS.tolist(), NAMES),
        (pd.DataFrame(VECTORS), ONE_HOT),
        pd.DataFrame(VECTORS).assign(label=NAMES),
        pd.DataFrame({"embedding": list(VECTORS), "label": NAMES}),
        from_slices((VECTORS, LABELS)),
        from_slices((VECTORS, LABELS)).batch(3),
    ],
)
def test_vector_forms_return_same_rows(labelled):
    vectors, names = collect_labelled(labelled, CLASS_NAMES)
    assert names == NAMES
    for inputs in (vectors, labelled):
        np.testing.assert_array_equal(convert_to_vectors(inputs, 8), VECTORS, strict=True)


@pytest.mark.parametrize("inputs", [PIXELS, VECTORS[:, 1:], VECTORS * np.nan, "photo.jpg"])
def test_convert_to_vectors_rejects_invalid_input(inputs):
    with pytest.raises(UserError, match="vectors of 8|NaN"):
        convert_to_vectors(inputs, 8)


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "lanczos3"])
@pytest.mark.parametrize("scale", [1, 255])
def test_iterate_images_clips_resampling_overshoot(method, scale):
    digit = np.zeros((1, 16, 16, 1), np.float32)
    digit[:, 4:12, 6:9] = 1.0000002
    resized = tf.image.resize(digit * scale, (37, 37), method)
    [pixels] = iterate_images(resized)
    np.testing.assert_allclose(pixels[..., :1], np.clip(resized[0] / scale, 0, 1) * 255, atol=0.51)


@pytest.mark.parametrize("batch_size", range(1, 8))
def test_iterate_images_is_independent_of_batch_size(batch_size):
    floats = PIXELS / np.array([1, 255, 1, 1, 255, 255, 1])[:, None, None, None]
    grey = PIXELS[..., :1].repeat(3, axis=-1)
    for array, expected in [
        (floats, PIXELS),
        (PIXELS.transpose(0, 3, 1, 2), PIXELS),
        (grey[..., 0], grey),
    ]:
        images = iterate_images(from_slices(array).batch(batch_size))
        np.testing.assert_array_equal(list(images), expected)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (PIXELS / 127.5 - 1, "without normalisation"),
        ((PIXELS / 255 - 0.45) / 0.225, "without normalisation"),
        (PIXELS - 117.0, "without normalisation"),
        (PIXELS / 100, "without normalisation"),
        (PIXELS * 16.0, "uint16"),
        (PIXELS * np.nan, "nan"),
        (PIXELS[0].transpose(2, 0, 1), "ambiguous"),
        (np.zeros((2, 5, 5, 5)), "shape"),
        (np.zeros((0, 5)), "shape"),
        (io.StringIO("text"), "binary"),
        (3, "int"),
    ],
)
def test_iterate_images_rejects_invalid_input(images, message):
    with pytest.raises(UserError, match=message):
        list(iterate_images(images))


def test_iterate_images_rewinds_file_object(files):
    buffer = io.BytesIO()
    buffer.write(files.encoded[0])
    assert list(iterate_images(buffer)) == files.encoded[:1]
