import json
import logging
import random
import subprocess
import sys
import tracemalloc
import unicodedata
from pathlib import Path

import pytest
from reader_helpers import create_files, read_labels, write_annotations

from muda_tf.data.readers import annotation_file
from muda_tf.data.readers.locations import find_annotations, find_images, find_labelled, find_pooled
from muda_tf.errors import UserError
from muda_tf.storage.files import write_csv

PAIRS = [("my pics/b, é.JPG", "hot dog"), ("a.png", "=1+1")]


@pytest.mark.parametrize(
    "text",
    [
        "my pics/b, é.JPG hot dog\na.png =1+1",
        "path label\n\nmy pics\\b, é.JPG  hot dog \r\n._a.png x\na.png =1+1\n",
        '"my pics/b, é.JPG",hot dog\na.png,=1+1\n',
        "\ufeffMy .jpg photos;;\r\n;;\r\nClass;Id;File name\r\n"
        "hot dog;1;my pics\\b, é.JPG\r\n;;\r\n=1+1;2;a.png",
        "my pics/b, é.JPG\thot dog\ra.png\t=1+1\r",
        'path,label,confidence,uncertainty,error\n"my pics/b, é.JPG",hot dog,0.9,0.1,\n'
        "b.png,,,,empty file\na.png,'=1+1,0.8,0.2,\n",
        'path, label, confidence, uncertainty, error\n"my pics/b, é.JPG", hot dog, 0.9, 0.1,\n'
        "b.png, , , , empty file\na.png, '=1+1, 0.8, 0.2,\n",
    ],
)
def test_find_labelled_reads_every_delimited_dialect(tmp_path, text):
    expected = [(str(tmp_path / path), name) for path, name in PAIRS]
    assert find_labelled(write_annotations(tmp_path, text)) == expected


@pytest.mark.parametrize(
    "text", ["my pics/b, é.JPG\ngone.png\n", 'path,x,y\n"my pics/b, é.JPG",1,2\ngone.png,,\n']
)
def test_find_images_keeps_row_order_and_missing_files(tmp_path, text):
    expected = [str(tmp_path / "my pics/b, é.JPG"), str(tmp_path / "gone.png")]
    assert find_images(write_annotations(tmp_path, text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.png 1\na.png copy.png 2", ["1", "2"]),
        ("a.png 12 0\nb.png 07 0", ["12", "07"]),
        ("bus/1.jpg 1\ncar/2.jpg 0", ["bus", "car"]),
        ("bus/1.jpg 1\ncar/2.jpg 1", ["1", "1"]),
        ("bus/1.jpg 1", ["1"]),
        ("bus/1.jpg 2\n0/1.jpg 1\n1/2.jpg 0", ["2", "1", "0"]),
        ("bus/1.jpg x\ncar/2.jpg y", ["x", "y"]),
    ],
)
def test_find_labelled_names_integers_only_if_directories_map_one_to_one(tmp_path, text, expected):
    create_files(tmp_path, "bus/1.jpg")
    assert read_labels(write_annotations(tmp_path, text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png cat\nb.png", "line 2: .* no label"),
        ("a.png cat\na.png dog", "line 2: .* both"),
        ("a.png cat 1\nb.png dog 2", "line 1: .* several fields"),
        ("a.png 3 0\nb.png 3 7", "line 1: .* one label"),
        ("a.png 3\nb.png 3 7", "line 2: .* one label"),
        ("file,cat,dog\na.png,1,0\nb.png,1,1", "line 3: both 'cat' and 'dog'"),
        ("file,target,decoy\na.png,1,0\nb.png,1,1", "'target' could be one class"),
        ('image,choice\na.png,"{""choices"": [""a"", ""b""]}"', "line 2: .* one label"),
        ("Dear reader,\nhello", "lists no images"),
        ("a.png,cat,dog", "line 1: .* which column"),
        ("a.png,cat\nb.png,hot,dog", "line 2: over 2 columns"),
        ('a.png,"cat\nb.png,dog\n', "line 1: .* quotes"),
        ("a.png,cat\nTotal,1", "line 2: expected an image path"),
        (b"a.png,cat\nb.png,caf\xe9", "line 2: not UTF-8"),
        ("a.png,cat".encode("utf-16"), "line 1: not UTF-8"),
        ("id,label\na,1\nb,2\nTotal,3", "line 4: expected an image path"),
        ("gone.png cat", "None of the images"),
        ("path,label\n", "lists no images"),
    ],
)
def test_find_labelled_reports_cause_of_invalid_file(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        find_labelled(write_annotations(tmp_path, text))


def test_find_images_rejects_file_over_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(annotation_file, "MAX_FILE_BYTES", 5)
    with pytest.raises(UserError, match="the limit"):
        find_images(write_annotations(tmp_path, "a.png cat"))


def test_find_annotations_reads_suggest_output(tmp_path, caplog):
    header = "path,label,guess,purpose\n"
    path = write_annotations(tmp_path, header + "a.png,,cat,teach\nb.png,,,measure\n")
    assert find_annotations(path, ["cat"]) == []
    with pytest.raises(UserError, match="No row .* has a label"):
        find_labelled(path)
    path.write_text(header + "a.png,,cat,teach\nb.png, Dog,, Measure\nc.png,none of these,dog,\n")
    expected = [("b.png", "dog", "measure"), ("c.png", "none of these", "")]
    expected = [(str(tmp_path / name), *rest) for name, *rest in expected]
    assert find_annotations(path, ["cat", "dog"]) == expected and not caplog.text
    assert find_labelled(path, ["cat", "dog"]) == [row[:2] for row in expected]
    assert "1 of 3 rows" in caplog.text and "line 2" in caplog.text


@pytest.mark.parametrize("text", ["", "path,label\n", "a.png\n", "path,guess\na.png,cat\n"])
def test_find_annotations_returns_nothing_without_labels(tmp_path, text):
    assert find_annotations(write_annotations(tmp_path, text), ["cat"]) == []


@pytest.mark.parametrize("missing", ["NaN", "NA", "-1", "-1.0", "#N/A", "null", ""])
@pytest.mark.parametrize("label", ["cat", "0"])
def test_find_labelled_skips_and_counts_missing_values(tmp_path, caplog, label, missing):
    assert read_labels(
        write_annotations(tmp_path, f"path,label\na.png,{label}\nb.png,{missing}")
    ) == [label]
    assert "1 of 2 rows" in caplog.text and "line 3" in caplog.text


def test_find_labelled_keeps_classes_that_resemble_missing_values(tmp_path):
    assert read_labels(write_annotations(tmp_path, "a.png -1\nb.png 1")) == ["-1", "1"]
    assert read_labels(write_annotations(tmp_path, "a.png EU\nNA/b.png NA")) == ["EU", "NA"]
    assert find_labelled(write_annotations(tmp_path, "a.png NA"), ["NA"])[0][1] == "NA"


@pytest.mark.parametrize(
    "text",
    [
        "image,target,decoy\na.png,1,0\nb.png,0,1",
        ",img,target,decoy,split\n0,a.png,True,False,x\n1,b.png,False,True,y",
        "photo;target;decoy\na.png;1.0;0.0\nb.png;0.0;1.0",
        "filename, Unlabeled, target, decoy\na.png, 0, 1, 0\nb.png, 0, 0, 1\nc.png, 1, 0, 0",
    ],
)
def test_find_labelled_decodes_one_hot_columns(tmp_path, text):
    assert read_labels(write_annotations(tmp_path, text)) == ["target", "decoy"]


def test_find_labelled_prefers_binary_label_column_to_one_hot(tmp_path):
    assert read_labels(write_annotations(tmp_path, "path,label,hard\na.png,1,1\nb.png,0,0")) == [
        "1",
        "0",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "image,label\n0a.jpg,cat\n1 b.png,dog",
        "image_id,label\n0a,cat\n1 b,dog",
        "Exported today\n;id;class\n7;0a;cat\n8;1 b;dog",
        "id_code,diagnosis\n0a,cat\n1 b,dog",
        "0a,cat\n1 b,dog",
        "/home/ann/data/train_images/0a.jpg cat\n/home/ann/data/train_images/1 b.png dog",
        "C:\\data\\train_images\\0a.jpg,cat\nC:\\data\\train_images\\1 b.png,dog",
        "annotator,choice,id,image\n1,cat,1,/data/upload/3/9f8e7d6c-0a.jpg\n"
        "1,dog,2,/data/local-files/?d=train_images/1%20b.png",
    ],
)
def test_find_labelled_resolves_names_ids_and_foreign_paths(tmp_path, caplog, text):
    images = create_files(tmp_path, "train_images/0a.jpg", "train_images/1 b.png")
    create_files(tmp_path, "test_images/0a.jpg", "test_images/1 b.png")
    (tmp_path / "train.csv").write_text(text)
    with caplog.at_level(logging.INFO):
        assert find_labelled(tmp_path / "train.csv") == [(images[0], "cat"), (images[1], "dog")]
    assert images[0] in caplog.text and find_images(tmp_path / "train.csv") == images


@pytest.mark.parametrize(("on_disk", "listed"), [("NFC", "NFD"), ("NFD", "NFC")])
@pytest.mark.parametrize("written", ["pics/é.png", "é.png", "é", "/Users/ann/pics/é.png"])
def test_find_images_matches_either_unicode_form(tmp_path, on_disk, listed, written):
    images = create_files(tmp_path, unicodedata.normalize(on_disk, "pics/é.png"))
    text = unicodedata.normalize(listed, f"path,label\n{written},cat")
    assert find_images(write_annotations(tmp_path, text)) == images


def test_find_labelled_resolves_paths_from_parent_directory(tmp_path):
    images = create_files(tmp_path, "amazon/bike/1.jpg", "amazon/mug/1.jpg", "lists/amazon.txt")
    (tmp_path / "lists/amazon.txt").write_text("amazon/bike/1.jpg 0\namazon/mug/1.jpg 1")
    assert find_labelled(images[2]) == [(images[0], "bike"), (images[1], "mug")]


def test_find_images_never_substitutes_file_of_same_name(tmp_path):
    create_files(tmp_path, "train/1.jpg", "test/1.jpg", "test/2.jpg", "webcam/images/mug/1.jpg")
    (tmp_path / "train.csv").write_text("1.jpg,cat\n2.jpg,dog")
    assert find_images(tmp_path / "train.csv")[1] == str(tmp_path / "2.jpg")
    with pytest.raises(UserError, match="line 1: '1.jpg' could be .*test/1.jpg or .*train/1.jpg"):
        find_labelled(write_annotations(tmp_path, "1.jpg,cat"))
    with pytest.raises(UserError, match="None of the images"):
        find_labelled(write_annotations(tmp_path, "/data/dslr/images/mug/1.jpg 0"))


@pytest.mark.parametrize("seed", range(30))
def test_find_labelled_round_trips_predict_output(tmp_path, seed):
    rng = random.Random(seed)
    pieces = [*" ,;\t\"'\\=-@#\n\r猫a1", "NA", "-1", ".jpg", "\n# "]

    def generate_name(*extra_pieces):
        return "".join(rng.choices([*pieces, *extra_pieces], k=rng.randint(1, 4)))

    paths = create_files(
        tmp_path, *(f"{index}{generate_name(chr(0xDCE9))}.png" for index in range(8))
    )
    pairs = [(path, generate_name()) for path in paths]
    header = ["path", "label", "confidence", "uncertainty", "error", "novelty", "unknown"]
    rows = [(*pair, 0.9, 0.1, "", 1.0, "false") for pair in pairs]
    write_csv(tmp_path / "out.csv", header, [*rows, ("gone.png", "", "", "", "no file", "", "")])
    assert find_labelled(tmp_path / "out.csv") == pairs


def test_find_labelled_bounds_peak_memory(tmp_path):
    rows = "".join(f"images/class{n % 9}/{n:08}.jpg,class{n % 9}\n" for n in range(5_000))
    path = write_annotations(tmp_path, "a.png,cat\n" + rows)
    tracemalloc.start()
    pairs = find_labelled(path)
    retained, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(pairs) == 5_001 and peak < 1.8 * retained


def write_label_column(root, labels):
    path = write_annotations(root, "", "labels.csv")
    write_csv(
        path,
        ["path", "label"],
        [("a.png" if not i else f"{i}.png", label) for i, label in enumerate(labels)],
    )
    return path


@pytest.mark.parametrize(
    "cell", ["oak fir", "fir,oak", "Oak, red fir", "red fir|ash", "oak; fir", "['oak', 'ash']"]
)
def test_find_labelled_rejects_multi_label_cell(tmp_path, cell):
    with pytest.raises(UserError, match="line 5: .* several labels"):
        find_labelled(write_label_column(tmp_path, ["oak", "fir", "red fir", cell]))


@pytest.mark.parametrize(
    ("labels", "known", "expected"),
    [
        (["dog", "hot dog", "café, noir"], [], None),
        (["orange", "juice", "orange juice"], ["orange juice"], None),
        (["3", "3.0", "03", "4", "3.5"], [], ["3", "3", "3", "4", "3.5"]),
        (["0", "1", "1,0"], [], ["0", "1", "1"]),
        (["1", "1,000"], [], None),
        (["3", "03"], ["3", "03"], None),
        (["0", "None", "1.0", "nan"], [], ["0", "1.0"]),
        (["0", "None", "1"], ["0", "1", "None"], None),
        (["Mild", "None", "Severe"], [], None),
        (["oak", "no_label", "Unlabeled"], [], ["oak"]),
    ],
)
def test_find_labelled_cleans_labels_without_merging_classes(tmp_path, labels, known, expected):
    assert read_labels(write_label_column(tmp_path, labels), known) == (expected or labels)


@pytest.mark.parametrize(
    "text",
    [
        "TRAIN,gs://bucket/a.png,oak\nTEST,gs://bucket/b.png,fir\nUNASSIGNED,gs://bucket/c.png,oak",
        "a.png;oak;train\nb.png;fir;train\nc.png;oak;train",
        "1,a.png,oak\n2,b.png,fir\n3,c.png,oak",
        "a.png\t7\toak\nb.png\t2\tfir\nc.png\t7\toak",
        "a.png oak train\nb.png fir val\nc.png oak test",
    ],
)
def test_find_labelled_selects_label_among_three_columns_without_header(tmp_path, text):
    assert read_labels(write_annotations(tmp_path, text)) == ["oak", "fir", "oak"]


def test_find_labelled_searches_siblings_of_annotation_directory_only(tmp_path):
    images = create_files(tmp_path, "images/1.jpg", "images/2.jpg")
    create_files(tmp_path, "masks/1.jpg")
    for directory in ("labels", "project"):
        write_csv(tmp_path / directory / "all.csv", ["id", "label"], [(1, "oak"), (2, "fir")])
    assert find_images(tmp_path / "labels/all.csv") == images
    with pytest.raises(UserError, match="None of the images"):
        find_images(tmp_path / "project/all.csv")


def test_find_images_resolves_ids_saved_as_floats(tmp_path):
    images = create_files(tmp_path, "images/7.jpg", "images/10.jpg")
    assert find_images(write_annotations(tmp_path, "id,label\n7.0,oak\n10.0,fir")) == images


@pytest.mark.parametrize("filename", ["labels.json", "labels.jsonl"])
def test_find_labelled_reads_single_json_record(tmp_path, filename):
    text = '{"photo": "a.png", "label": "oak"}'
    assert read_labels(write_annotations(tmp_path, text, filename)) == ["oak"]


RECORDS = [{"file_name": "a.png", "label": "oak"}, {"label": 3.0, "file_name": "b.png"}]


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS))),
        ("a.json", "\n".join(map(json.dumps, [*RECORDS, {"file_name": "c.png", "label": None}]))),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.JSON", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps({"version": 1, "classes": ["oak", "3"], "annotations": RECORDS})),
        ("a.json", '{"a.png": ["oak"], "b.png": 3}'),
        ("a.json", '{"a.png": {"class": "oak", "width": 5}, "b.png": {"class": 3}}'),
        ("a.json", '{"labels": [["a.png", "oak"], ["b.png", 3]]}'),
    ],
)
def test_find_labelled_reads_json_layouts(tmp_path, filename, text):
    expected = [(str(tmp_path / "a.png"), "oak"), (str(tmp_path / "b.png"), "3")]
    assert find_labelled(write_annotations(tmp_path, text, filename)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a.png": ["oak", "fir"]}', "record 1: .* several labels"),
        ('{"a.png": "oak", "a.png": "fir"}', "'a.png' has two values"),
        ('{"path": "a.png", "label": "oak"}\n{"path": ', "line 2"),
        ('[{"path": "a.png", "label": "oak"}, {"label": "fir"}]', "record 2: expected an image"),
        ('[{"path": "a.png"}, 3]', "mixes objects"),
        ('{"images": [{"file_name": "a.png"}], "annotations": [{"id": 1}]}', "several arrays"),
        ("[]", "lists no images"),
        pytest.param("[" * 10**6, "Cannot read", id="nested"),
    ],
)
def test_find_labelled_reports_cause_of_invalid_json(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        find_labelled(write_annotations(tmp_path, text, "labels.json"))


@pytest.mark.parametrize("dtype", [None, "Int64", "category", "float32"])
def test_find_functions_accept_dataframe(tmp_path, monkeypatch, dtype):
    pandas = pytest.importorskip("pandas")
    paths = create_files(tmp_path, "a.png", "b.png", "c.png")
    monkeypatch.chdir(tmp_path)
    labels = pandas.Series([4, None, 2], dtype=dtype)
    frame = pandas.DataFrame({"file": ["a.png", Path("b.png"), paths[2]], "label": labels})
    expected = [(paths[0], "4"), (paths[2], "2")]
    assert find_images(frame) == find_images(frame[["file"]]) == paths
    assert find_labelled(frame) == find_labelled(frame.set_index("file")) == expected
    assert find_pooled([frame]) == find_pooled(frame) == expected
    assert find_labelled(pandas.DataFrame(expected)) == expected
    assert find_annotations(frame.assign(purpose="Measure"))[0] == (paths[0], "4", "measure")


def test_find_labelled_reports_cause_of_invalid_dataframe(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"path": [*create_files(tmp_path, "a.png"), None], "label": "oak"})
    with pytest.raises(UserError, match="DataFrame, row 1: expected an image path"):
        find_labelled(frame)
    with pytest.raises(UserError, match="No row of the DataFrame has a label"):
        find_labelled(frame[["path"]].dropna())
    with pytest.raises(UserError, match="Received: Series"):
        find_labelled(frame["path"])


def test_find_images_imports_neither_pandas_nor_tensorflow(tmp_path):
    script = (
        "import sys; from muda_tf.data.readers.locations import find_images; "
        "find_images(sys.argv[1]); assert not {'pandas', 'tensorflow'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, write_annotations(tmp_path, "a.png")]
    assert subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == 0
