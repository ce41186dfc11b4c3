import json

import numpy as np
import pytest

from muda_tf.data.readers.class_lists import read_class_descriptions, read_class_names
from muda_tf.errors import UserError
from muda_tf.storage.files import write_json

NAMES = ["oak", "red fir", "érable"]


def write_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("names.txt", "\ufeffoak\r\n red fir \r\n\r\nérable"),
        ("labels.txt", "0 oak\n1 red fir\n2 érable\n"),
        ("labels.txt", "2: érable\n0: oak\n1: red fir\n"),
        ("labels.txt", "1\toak\n2\tred fir\n3\térable\n"),
        ("names.csv", '# Trees\r\n"oak"\r\n""\r\n"red fir"\r\n"érable"\r\n'),
        ("names.csv", "sep=,\noak,\nred fir,\n,\nérable,\n"),
        ("names.csv", '2.0;"érable";\n0.0;"oak";\n1.0;"red fir";\n'),
        ("names.tsv", "1\toak\n2\tred fir\n3\térable\n"),
        ("names.JSON", json.dumps(NAMES)),
        ("class_indices.json", '{"érable": 2, "oak": 0, "red fir": 1}'),
        ("class_indices.json", '{"2": "érable", "0": "oak", "1": "red fir"}'),
        ("config.json", json.dumps({"model_type": "vit", "id2label": dict(enumerate(NAMES))})),
    ],
)
def test_read_class_names_returns_index_order(tmp_path, filename, text):
    assert read_class_names(write_file(tmp_path / filename, text)) == NAMES


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([3, 1]), ["3", "1"]),
        (("oak\n", "fir\n", ""), ["oak", "fir"]),
        ({"1": 0, "10": 1, "2": 2}, ["1", "10", "2"]),
        ({"0": 2, "1": 0, "2": 1}, ["1", "2", "0"]),
        ({"0": "2", "1": "0", "2": "1"}, ["2", "0", "1"]),
        ({1: 30, 0: 50}, ["50", "30"]),
        ({str(i): f"c{i}" for i in sorted(range(12), key=str)}, [f"c{i}" for i in range(12)]),
    ],
)
def test_read_class_names_accepts_sequences_and_mappings(value, expected):
    assert read_class_names(value) == expected


@pytest.mark.parametrize(
    "names", [["1 star", "2 stars"], ["20 mph", "50 zone"], ["0 defects", "scratch"], ["1", "0"]]
)
def test_read_class_names_keeps_numbers_that_are_not_indices(tmp_path, names):
    assert read_class_names(write_file(tmp_path / "names.txt", "\n".join(names))) == names


@pytest.mark.parametrize("text", ['"oak, red"\nfir', "oak, red\nfir"])
def test_read_class_names_keeps_comma_in_single_csv_column(tmp_path, text):
    assert read_class_names(write_file(tmp_path / "names.csv", text)) == ["oak, red", "fir"]


def test_read_class_names_round_trips_stored_names(tmp_path):
    names = ["1 fir", "0 oak", "0 oak ", "2 a\nb"]
    write_json(tmp_path / "class_names.json", names)
    assert read_class_names(tmp_path / "class_names.json") == names


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("names.txt", "", "ordered list"),
        ("names.txt", "oak\nfir\noak", "'oak' twice"),
        ("names.txt", "0 oak\n2 fir", "no class with index 1"),
        ("names.txt", "0 oak\n0 fir", "no class with index 1"),
        ("names.txt", "oak\nfir".encode("utf-16"), "UTF-8"),
        ("names.json", '["oak", null]', "ordered list"),
        ("names.csv", "class,description\noak,a tree", "has the header"),
        ("names.csv", "oak,checked\nfir,checked", "has the row .'oak', 'checked'"),
        ("names.json", "{}", "ordered list"),
        ("names.json", '{"oak": 0, "fir": 2}', "no class with index 1"),
        ("names.json", '["oak",', "Cannot read"),
    ],
)
def test_read_class_names_rejects_invalid_file(tmp_path, filename, content, message):
    with pytest.raises(UserError, match=message):
        read_class_names(write_file(tmp_path / filename, content))


def test_read_class_names_rejects_unordered_set():
    with pytest.raises(UserError, match="ordered list"):
        read_class_names({"oak", "fir"})


@pytest.mark.parametrize(
    "text",
    [
        'class,description\noak,"a broad, lobed leaf"\nérable,a red leaf\n',
        "class, description\nérable, a red leaf\nOak, a broad, lobed leaf\nred fir,\n",
        "\ufeffTrees;;\r\n;;\r\nId;Description;Class name\r\n"
        '1;"a broad,\nlobed leaf";oak \r\n;;\r\n2;a red leaf;érable',
        "class\tdescription\tnotes\noak\ta broad, lobed leaf\tx\ne\u0301rable\ta red leaf\n",
    ],
)
def test_read_class_descriptions_accepts_spreadsheet_dialects(tmp_path, text):
    descriptions = read_class_descriptions(write_file(tmp_path / "classes.csv", text), NAMES)
    assert list(descriptions.items()) == [("oak", "a broad, lobed leaf"), ("érable", "a red leaf")]


def test_read_class_descriptions_matches_mapping_keys_to_classes():
    assert read_class_descriptions({7: "a sign"}, ["007", "008"]) == {"007": "a sign"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class,description\nred fur,needles", "line 2: 'red fur' .* Did you mean 'red fir'"),
        ("class,description\noak,a tree\nOak,a leaf", "line 3: 'oak' has two descriptions"),
        ("oak,a tree", "header 'class,description'"),
    ],
)
def test_read_class_descriptions_rejects_invalid_file(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_class_descriptions(write_file(tmp_path / "classes.csv", text), NAMES)


@pytest.mark.parametrize("filename", ["names.txt", "names.csv"])
@pytest.mark.parametrize("title", ["Classes", "Class names", "Trees of the park:"])
def test_read_class_names_rejects_title_and_skips_comment(filename, title, tmp_path):
    path = write_file(tmp_path / filename, "\n".join([title, *NAMES]))
    with pytest.raises(UserError, match="looks like a title"):
        read_class_names(path)
    assert read_class_names(write_file(path, "\n".join([f"# {title}", *NAMES]))) == NAMES
