"""Tests of `adapt` on in-memory images and embeddings, and of the framing that a run stores."""

import json
import re
import time

import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, create_blobs, start_python, wait_for_output
from PIL import Image

import muda_tf
from muda_tf import Framing, UserError
from muda_tf.data.decoding import decode_image
from muda_tf.data.embeddings import load_embedding_task
from muda_tf.data.framing_selection import select_framing
from muda_tf.data.index import build_index
from muda_tf.data.loader import ImageLoader
from muda_tf.data.readers.locations import find_images, find_labelled
from muda_tf.inference.input_files import store_labelled, store_unlabelled
from muda_tf.storage import schemas

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), np.uint8)
NAMES = ["=1+1", "café, noir", "2"] * 2


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS * np.uint16(13)])
def test_store_labelled_is_lossless_and_independent_of_order(pixels):
    [table] = store_labelled((pixels, NAMES))
    assert store_labelled((pixels[::-1], NAMES[::-1])) == [table]
    stored = {(decode_image(path).tobytes(), name) for path, name in find_labelled(table)}
    assert stored == set(zip(map(np.ndarray.tobytes, pixels), NAMES, strict=True))
    assert find_images(store_unlabelled(pixels)[0]) == find_images(table)


def test_store_labelled_skips_image_with_conflicting_labels():
    [table] = store_labelled((PIXELS[[0, 0, 1, 2]], list("abab")))
    assert sorted(name for _, name in find_labelled(table)) == ["a", "b"]


def test_store_labelled_names_embeddings_independently_of_order_and_time(monkeypatch):
    vectors, labels, _ = create_blobs()
    expected = store_labelled((vectors, labels))
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert store_labelled((vectors[::-1], labels[::-1])) == expected


def test_load_embedding_task_excludes_training_rows_from_scoring(tmp_path):
    source, labels, target = create_blobs()
    files = store_labelled((source, labels)), store_unlabelled(target)
    [test], train = store_labelled((target, labels)), store_labelled((target[:9], labels[:9]))
    task = load_embedding_task(tmp_path, 0, *files, test, train)
    assert (len(task.target_train.labels), len(task.target_test.labels)) == (9, 55)
    with pytest.raises(UserError, match="dimension 4"):
        load_embedding_task(tmp_path, 0, files[0], store_unlabelled(target[:, :3]))


def test_adapt_accepts_embeddings(tmp_path, skip_training):
    source, labels, target = create_blobs(150)
    options = {"gin": ["PRETRAIN_STEPS=60", "STEPS=10"], "export": False, "report": False}
    run = muda_tf.adapt((source, labels), target, tmp_path / "run", **options)
    result = muda_tf.load(run.path).predict(target)
    accuracy = np.mean(np.array(result.labels, int) == labels)
    assert run.evaluate((target, labels))["accuracy"] == pytest.approx(accuracy) and accuracy > 0.85

    skip_training()
    update = muda_tf.adapt(None, target + 0.01, tmp_path / "update", update=run.path, **options)
    assert (
        update.directory.manifest["data"]["the set of earlier targets"]
        == (run.directory.manifest["data"]["target images"])
    )


def test_adapt_rejects_several_scoring_locations():
    with pytest.raises(UserError, match="`target_labels` takes one location"):
        muda_tf.adapt("source", "target", target_labels=["first.csv", "second.csv"])


@pytest.mark.parametrize(
    ("source_scale", "target_scale", "expected", "overrides"),
    [(4, 16, 12, set()), (64, 16, 14, set()), (256, 4, 10, {16})],
)
def test_select_framing_separates_sensors(
    tmp_path, source_scale, target_scale, expected, overrides
):
    source = store_labelled((PIXELS * np.uint16(source_scale), NAMES))
    index = build_index(tmp_path, 0, source, store_unlabelled(PIXELS * np.uint16(target_scale)))
    framing = select_framing(Framing(8), index, loader := ImageLoader(), has_backbone=False)
    assert framing == Framing(8, bit_depth=expected)
    assert set(loader.bit_depths.values()) == overrides


def test_adapt_on_10_bit_images_serves_the_pixels_of_predict(
    adapt_photos, photo_directories, tmp_path, caplog
):
    paths = sorted((photo_directories / "source").glob("*/*.png"))
    pixels, names = np.stack(list(map(Image.open, paths))), [path.parent.name for path in paths]
    source = pixels * np.uint16(4), names
    Image.fromarray(pixels[0] // 2).save(tiff := tmp_path / "target.tif")
    run = adapt_photos(
        tmp_path / "run", source=source, target=[source[0] * 4 // 5, tiff], export=True
    )
    assert run.model.framing == Framing(32, bit_depth=10, max_stretch=2)
    assert "cannot decode TIFF, the format of 1 of 61" in caplog.text
    assert run.evaluate(source)["trained_on"] == 54

    dark, wide = source[0][0] // 5, np.tile(pixels[0], (1, 4, 1))
    encoded = [tf.io.encode_png(image).numpy() for image in (dark, wide)]
    result = run.predict([*encoded, b"text"])
    served = muda_tf.load(run.path / "export")
    resized = [muda_tf.read_pixels(content, run.path / "export") for content in encoded]
    np.testing.assert_array_equal(resized[0], Framing(32).resize(np.uint8(dark >> 2)))
    for other in (served.predict(encoded), served.predict(resized), served.predict([dark, wide])):
        np.testing.assert_allclose(other.probabilities, result.probabilities[:2], atol=1e-2)
        np.testing.assert_allclose(other.novelty, result.novelty[:2], atol=1e-2)
    assert result.embeddings.shape == (3, run.model.encoder.feature_dimension)
    frame = result.to_dataframe()
    assert frame["probability_red"].isna().tolist() == [False, False, True]
    assert frame["label"][:2].tolist() == result.labels[:2] and "JPEG" in frame["error"][2]

    manifest = run.directory.manifest | {"framing": {"size": 32, "channels": 3, "margin": 0}}
    run.directory.manifest_file.write_text(json.dumps(manifest))
    target = run.directory.manifest["request"]["target"]
    resumed = adapt_photos(run.path, ["STEPS=11"], source=source, target=target)
    assert resumed.model.framing == muda_tf.load(run.path).model.framing == Framing(32)


def write_export_metadata(directory, framing):
    metadata = {"framing": schemas.FRAMING.dump(framing)}
    (directory / "model.onnx.json").write_text(json.dumps(metadata))
    return directory / "model.onnx"


@pytest.mark.parametrize("framing", [Framing(16, max_stretch=2), Framing(12, 1, margin=3)])
@pytest.mark.parametrize("size", [(150, 131), (200, 33)])
def test_documented_pillow_example_matches_read_pixels(tmp_path, framing, size):
    namespace, model = {}, write_export_metadata(tmp_path, framing)
    exec(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/images.md").read_text(), re.S)[-1],
        namespace,
    )
    photo, exif = Image.fromarray(PIXELS[0]).resize(size), Image.Exif()
    exif[0x0112] = 6
    photo.save(tmp_path / "rotated.jpg", exif=exif)
    photo.save(tmp_path / "rotated.tif", exif=exif)
    for name, image in (("alpha", photo.rotate(180)), ("white", Image.new("RGB", size, "white"))):
        image.putalpha(photo.getchannel(0))
        image.save(tmp_path / f"{name}.png")
    for name in ("rotated.jpg", "rotated.tif", "alpha.png", "white.png"):
        expected = muda_tf.read_pixels(tmp_path / name, model)
        actual = namespace["read_pixels"](tmp_path / name, model)
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_read_pixels_does_not_import_tensorflow(tmp_path):
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.png")
    script = "import sys, muda_tf; pixels = muda_tf.read_pixels(*sys.argv[1:]);"
    script += "print(pixels.shape, 'tensorflow' in sys.modules)"
    process = start_python(
        "-c", script, tmp_path / "a.png", write_export_metadata(tmp_path, Framing(4))
    )
    assert wait_for_output(process) == "(4, 4, 3) False\n"
