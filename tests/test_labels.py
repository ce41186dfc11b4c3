import pytest

from muda_tf.data.labels import encode_labels, extend_class_names
from muda_tf.data.readers.class_names import get_natural_sort_key, match_class
from muda_tf.data.task import UNKNOWN
from muda_tf.errors import UserError

CLASSES = ["river", "beach", "grade_a"]


def test_get_natural_sort_key_orders_numbers_by_value():
    expected = ["02", "2", "10", "a2", "a10", "b"]
    assert sorted(reversed(expected), key=get_natural_sort_key) == expected


@pytest.mark.parametrize(
    ("name", "known", "expected"),
    [
        ("12", ["00012", "00120"], "00012"),
        ("3.0", ["3", "30"], "3"),
        ("1.200000e+01", ["12", "1"], "12"),
        ("3.5", ["3"], "3.5"),
        ("2", ["02", "002"], "2"),
        (" CAT", ["cat ", "dog"], "cat "),
        ("a ", ["a", "A"], "a"),
        ("CAT", ["cat", "Cat"], "CAT"),
        ("e\u0301", ["é"], "é"),
        ("red\xa0fir", ["red fir"], "red fir"),
        ("\uff43at", ["cat"], "cat"),
        ("None of these ", ["cat"], "None of these "),
    ],
)
def test_match_class_requires_unique_equivalent_class(name, known, expected):
    assert match_class(name, known) == expected


def create_pairs(names):
    return [(f"{index}.png", name) for index, name in enumerate(names)]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([], []),
        (["River ", "none of these", "Other", "unknown"], []),
        (["forest"], ["forest"]),
        (["zone 10", "beach", "zone 2"], ["zone 2", "zone 10"]),
        (["Forest", "forest", "forest"], ["forest"]),
        (["grade_b"], ["grade_b"]),
        (["otter"], ["otter"]),
    ],
)
def test_extend_class_names_appends_new_classes(names, expected):
    assert extend_class_names(names, CLASSES) == CLASSES + expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["rivr"], "Did you mean 'river'"),
        (["baech"], "Did you mean 'beach'"),
        (["forrest", "forest", "forest"], "'forrest' .* Did you mean 'forest'"),
        (["unkown"], "Did you mean 'unknown'"),
        (["0", "1"], "None of the labels is a class"),
    ],
)
def test_extend_class_names_rejects_misspelling_or_other_naming_scheme(names, message):
    with pytest.raises(UserError, match=message):
        extend_class_names(names, CLASSES)


def test_encode_labels_indexes_every_spelling_of_added_class():
    names = ["forest", "Forest", "beach", "none of these"]
    domain, _ = encode_labels(create_pairs(names), extend_class_names(names, CLASSES))
    assert domain.labels.tolist() == [3, 3, 1, UNKNOWN]


def test_encode_labels_counts_other_names_as_unknown(caplog):
    domain, class_names = encode_labels(create_pairs(["beach", "forest"]), CLASSES)
    assert domain.labels.tolist() == [1, UNKNOWN] and class_names == CLASSES
    assert "'forest' as unknown" in caplog.text


def test_encode_labels_sorts_classes_naturally_by_default():
    domain, class_names = encode_labels(create_pairs(["10", "2", "other"]))
    assert class_names == ["2", "10", "other"] and domain.labels.tolist() == [1, 0, 2]
