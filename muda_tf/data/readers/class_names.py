"""Normalization and matching of class names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal

SPLIT_NAME = re.compile(r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)\d*", re.I)
UNLABELLED_NAME = re.compile(r"_*(no[ _-]?labels?|(un|not[ _-]?)labell?ed|unannotated)_*", re.I)
# A comma before exactly three digits is a thousands separator.
_NUMBER = re.compile(r"[+-]?\d{1,18}((\.|,(?!\d{3}$))\d{1,18})?([eE]\+\d\d)?")


def match_class(name: str, class_names: Collection[str]) -> str:
    """Return the only class that is equivalent to `name`, or else `name` unchanged.

    Whitespace, case, Unicode form and an integer's spelling (`3`, `003`, `3.0`) may differ.
    """
    if name in class_names:
        return name
    for normalize in (_strip_name, normalize_class_name):
        key = normalize(name)
        matches = {candidate for candidate in class_names if normalize(candidate) == key}
        if len(matches) == 1:
            return matches.pop()
    return name


def is_known_class(name: str, class_names: Collection[str]) -> bool:
    return match_class(name, class_names) in class_names


def is_integer_name(name: str) -> bool:
    """Return whether `name` spells an integer, as `3`, `003` and `3.0` do."""
    return normalize_class_name(name).removeprefix("-").isdecimal()


def unify_spellings(sources: Sequence[Collection[str]]) -> dict[str, str]:
    """Map each name to the first source's spelling, unless a source distinguishes spellings."""
    groups = (group for names in sources for group in group_equivalent_names(names))
    distinct_keys = {normalize_class_name(group[0]) for group in groups}
    keys = {name: normalize_class_name(name) for names in sources for name in names}
    first_names = {key: name for name, key in reversed(keys.items())}
    return {name: name if key in distinct_keys else first_names[key] for name, key in keys.items()}


def group_equivalent_names(names: Iterable[str]) -> list[list[str]]:
    """Return the groups of two or more names with the same normalized form."""
    groups = defaultdict(list)
    for name in sorted(set(names)):
        groups[normalize_class_name(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def normalize_class_name(name: str) -> str:
    """Return the key that all spellings of `name` share."""
    name = _strip_name(name)
    if _NUMBER.fullmatch(name) and (number := Decimal(name.replace(",", "."))) == int(number):
        return str(int(number))
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts `2` before `10`. The name breaks ties, as of `02` and `2`."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _strip_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()
