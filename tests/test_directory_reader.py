import json
import unicodedata

import pytest
from reader_helpers import create_files, read_labels, write_annotations

from muda_tf.data.readers.locations import find_images, find_labelled, find_pooled
from muda_tf.errors import UserError
from muda_tf.storage.files import write_csv


def test_find_images_sorts_paths_and_skips_system_files(tmp_path):
    images = create_files(tmp_path, "a/deep/x.PNG", "b.jpg")
    create_files(
        tmp_path, ".DS_Store", "a/Thumbs.db", "._b.jpg", "__MACOSX/c.jpg", ".x/d.jpg", "n.txt"
    )
    assert find_images(tmp_path) == images
    assert find_images(images[1]) == [images[1]]


def test_find_labelled_follows_symlinks_without_cycles(tmp_path):
    create_files(tmp_path, "set/cat/1.jpg", "elsewhere/2.jpg", "neighbour/3.jpg")
    root = tmp_path / "set"
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    (root / "alias").symlink_to(root / "cat")
    (root / "cat/up").symlink_to(tmp_path)
    (root / "cat/self").symlink_to(root / "cat/self")
    expected = [(str(root / "cat/1.jpg"), "cat"), (str(root / "dog/2.jpg"), "dog")]
    assert find_labelled(root) == expected


def test_find_labelled_descends_into_wrapper_directory(tmp_path):
    create_files(tmp_path, unicodedata.normalize("NFD", "images/é/1.jpg"), "images/10/deep/2.jpg")
    assert read_labels(tmp_path) == ["10", "é"]


def test_find_labelled_keeps_name_of_single_class(tmp_path):
    create_files(tmp_path, "cat/1.jpg")
    assert read_labels(tmp_path) == ["cat"]


@pytest.mark.parametrize("others", [[], ["cat/1.jpg", "dog/2.jpg"]])
def test_find_labelled_rejects_image_outside_class_directories(tmp_path, others):
    create_files(tmp_path, "loose.jpg", *others)
    with pytest.raises(UserError, match="loose.jpg has no class"):
        find_labelled(tmp_path)


@pytest.mark.parametrize("find", [find_images, find_labelled])
def test_find_functions_reject_missing_or_empty_directory(tmp_path, find):
    with pytest.raises(UserError, match="No such"):
        find(tmp_path / "absent")
    with pytest.raises(UserError, match="No images"):
        find(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["Train/cat/a.png", "val/cat/a.png"], "splits"), (["caf\udce9/a.png", "b/a.png"], "UTF-8")],
)
def test_find_labelled_rejects_invalid_class_directories(tmp_path, names, message):
    create_files(tmp_path, *names)
    with pytest.raises(UserError, match=message):
        find_labelled(tmp_path)


def test_find_images_skips_run_directory(tmp_path):
    image, *_ = create_files(
        tmp_path, "a.png", "run/manifest.json", "run/config.gin", "run/figures/a.png"
    )
    assert find_images(tmp_path) == [image]


@pytest.mark.parametrize(
    "splits",
    [
        ["training_set", "test_set"],
        ["seg_test/seg_test", "seg_train/seg_train"],
        ["train", "dev", "test"],
        ["train", "eval"],
        ["entraînement", "essai"],
        [f"fold{n}" for n in range(5)],
    ],
)
def test_find_labelled_rejects_split_directories(tmp_path, splits):
    create_files(
        tmp_path, *(f"{split}/{name}/1.png" for split in splits for name in ("cat", "dog"))
    )
    create_files(tmp_path, "cover.png", *["seg_pred/1.png"] * (len(splits) == 2))
    with pytest.raises(UserError, match=f"splits .* such as {tmp_path}/(.*train|entr|fold)"):
        find_labelled(tmp_path)


@pytest.mark.parametrize(
    ("names", "inner"),
    [
        (["freight_train", "steam_train"], ["."]),
        (["invalid", "valid"], ["."]),
        (["cat", "dog"], ["images"]),
        (["cat", "dog"], ["train", "test"]),
        (["cat", "dog"], ["2023-01", "2024-01"]),
        (list("abcdef"), ["day", "night"]),
    ],
)
def test_find_labelled_accepts_classes_that_resemble_splits(tmp_path, names, inner):
    create_files(tmp_path, *(f"{name}/{directory}/1.png" for name in names for directory in inner))
    assert sorted(set(read_labels(tmp_path))) == names


def test_find_labelled_accepts_shared_subdirectories_for_known_classes(tmp_path):
    create_files(tmp_path, "cat/day/1.png", "cat/night/1.png", "dog/day/1.png", "dog/night/1.png")
    assert {name for _, name in find_labelled(tmp_path, ["Cat", "Dog"])} == {"Cat", "Dog"}


def test_find_labelled_warns_of_empty_directory_and_equivalent_names(tmp_path, caplog):
    create_files(
        tmp_path, "images/cat/1.png", "images/Cat/1.png", "images/dog/notes.txt", "docs/a.txt"
    )
    assert read_labels(tmp_path) == ["Cat", "cat"]
    empty, equivalent = caplog.messages
    assert str(tmp_path / "images/dog") in empty and "['Cat', 'cat']" in equivalent


def test_find_pooled_resolves_ambiguity_with_other_sources(tmp_path):
    create_files(
        tmp_path, "main/cat/a.png", "main/dog/a.png", "more/cat/2023/a.png", "more/cat/2024/a.png"
    )
    (tmp_path / "one.txt").write_text("main/dog/a.png 7")
    pairs = find_pooled([tmp_path / "more", tmp_path / "main", tmp_path / "one.txt"])
    assert [name for _, name in pairs] == ["cat", "cat", "cat", "dog", "dog"]
    with pytest.raises(UserError, match="numbers its classes"):
        find_pooled([tmp_path / "main", write_annotations(tmp_path, "a.png 0\nb.png 1")])


def test_find_pooled_unifies_spellings(tmp_path):
    create_files(tmp_path, "signs/00012/1.png", "signs/00003/1.png", "one/a/1.png", "one/b/1.png")
    pairs = find_pooled([tmp_path / "signs", write_annotations(tmp_path, "a.png 12\nb.png 3.0")])
    assert [name for _, name in pairs] == ["00003", "00012", "00012", "00003"]
    pairs = find_pooled(
        [tmp_path / "one", write_annotations(tmp_path, "a.png a\nb.png A\nc.png B")]
    )
    assert [name for _, name in pairs] == ["a", "b", "a", "A", "b"]


@pytest.mark.parametrize(
    ("images", "filename"),
    [
        (["images_part_1/a.png", "images_part_2/b.png", "images_part_2/c.png"], "metadata.csv"),
        (["a.png", "b.png", "c.png"], "metadata.jsonl"),
        (["train/a.png", "train/b.png", "train/c.png"], "train/truth.csv"),
        (["images/a.png", "images/b.png", "images/c.png"], "labels/all.csv"),
    ],
)
def test_find_labelled_uses_annotation_file_without_class_directories(
    tmp_path, caplog, images, filename
):
    paths = create_files(tmp_path, *images, filename)[:-1]
    rows = [("a.png", "oak"), ("b.png", "fir"), ("c.png", "oak")]
    if filename.endswith(".csv"):
        write_csv(tmp_path / filename, ["file_name", "label"], rows)
    else:
        lines = (json.dumps({"file_name": name, "label": label}) for name, label in rows)
        (tmp_path / filename).write_text("\n".join(lines))
    assert find_labelled(tmp_path) == list(zip(paths, ["oak", "fir", "oak"], strict=True))
    assert filename in caplog.text and "3 of the 3 images" in caplog.text


@pytest.mark.parametrize("labels", [("oak", "fir", "oak"), ("oak", "oak", "oak")])
def test_find_labelled_rejects_annotation_file_that_contradicts_directories(tmp_path, labels):
    paths = create_files(tmp_path, "north/1.png", "north/2.png", "south/3.png")
    write_csv(tmp_path / "metadata.csv", ["path", "label"], zip(paths, labels, strict=True))
    with pytest.raises(UserError, match="metadata.csv differ from the subdirectories"):
        find_labelled(tmp_path)
    assert find_images(tmp_path) == paths


@pytest.mark.parametrize(
    "text",
    [
        "path,label\noak/1.png,Quercus\nfir/3.png,Abies",
        "path,camera\noak/1.png,a\noak/2.png,b",
        "path,label,confidence,uncertainty\noak/1.png,oak,1,0\noak/2.png,fir,1,0",
        "class,description\noak,a tree",
        "",
    ],
)
def test_find_labelled_ignores_consistent_or_unrelated_table(tmp_path, caplog, text):
    create_files(tmp_path, "oak/1.png", "oak/2.png", "fir/3.png")
    (tmp_path / "metadata.csv").write_text(text)
    assert read_labels(tmp_path) == ["fir", "oak", "oak"] and not caplog.text


def test_find_labelled_rejects_shards_without_annotation_file(tmp_path):
    create_files(tmp_path, "a/scan_images_part_1/1.png", "a/scan_images_part_2/2.png")
    with pytest.raises(UserError, match="holds the shards"):
        find_labelled(tmp_path / "a")
    create_files(tmp_path, "b/part_1/1.png", "b/part_2/2.png")
    assert read_labels(tmp_path / "b") == ["part_1", "part_2"]


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "_unlabelled", "not labelled"])
@pytest.mark.parametrize("wrapper", ["", "sorted/"])
def test_find_labelled_skips_unlabelled_directory(tmp_path, caplog, name, wrapper):
    create_files(tmp_path, f"{wrapper}oak/1.png", f"{wrapper}fir/2.png", f"{name}/3.png")
    assert read_labels(tmp_path) == ["fir", "oak"]
    assert len(caplog.messages) == 1 and f"1 images in ['{name}']" in caplog.text
    assert len(find_images(tmp_path)) == 3
    assert name in read_labels(tmp_path, [name])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/scan (1).png", "{}/scan (1)_mask.png"),
        ("{}/1.jpg", "{}/1_mask_2.png"),
        ("{}/1.jpg", "{}/1_Segmentation.png"),
        ("{}/images/1.png", "{}/masks/1.png"),
        ("images/{}/1.png", "masks/{}/1.png"),
    ],
)
def test_find_functions_skip_segmentation_masks(tmp_path, caplog, image, mask):
    images = create_files(tmp_path, image.format("fir"), image.format("oak"))
    create_files(tmp_path, mask.format("fir"), mask.format("oak"))
    assert find_labelled(tmp_path) == [(images[0], "fir"), (images[1], "oak")]
    assert len(caplog.messages) == 1 and "segmentation masks" in caplog.text
    assert find_images(tmp_path) == images


def test_find_labelled_keeps_samples_named_mask_without_matching_image(tmp_path):
    create_files(tmp_path, "mask/1_mask.png", "no_mask/1.png")
    assert read_labels(tmp_path) == ["mask", "no_mask"]


def test_find_functions_count_unsupported_formats_in_one_warning(tmp_path, caplog):
    images = create_files(tmp_path, "a/1.HEIC", "a/2.avif", "b/3.heif")
    create_files(tmp_path, "a/4.dcm", "b/5.DCM", "b/6.CR2", "b/7.jp2", "b/notes.txt")
    assert find_images(tmp_path) == images
    assert len(find_pooled([tmp_path])) == 3
    first, second = caplog.messages
    assert first == second
    assert all(text in first for text in ("2 DICOM", "1 camera RAW", "1 JPEG 2000", "Convert"))


@pytest.mark.parametrize("location", ["scans", "scans/1.dcm", "scans.csv"])
def test_find_images_names_format_if_all_files_are_unsupported(tmp_path, location):
    create_files(tmp_path, "scans/1.dcm")
    (tmp_path / "scans.csv").write_text("path,label\nscans/1.dcm,oak")
    with pytest.raises(UserError, match="1 DICOM. Convert"):
        find_images(tmp_path / location)


def test_find_images_identifies_dicom_files_without_extension(tmp_path):
    create_files(tmp_path, "LICENSE")
    for name in "IM0001", "1.2.840.113619":
        (tmp_path / name).write_bytes(bytes(128) + b"DICM")
    with pytest.raises(UserError, match="2 DICOM. Convert"):
        find_images(tmp_path)
