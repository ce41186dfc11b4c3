"""Conversion of class names to class indices."""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from muda_tf.data.readers.class_names import (
    get_natural_sort_key,
    is_known_class,
    match_class,
    normalize_class_name,
)
from muda_tf.data.task import UNKNOWN, LabelledDomain, to_path_array
from muda_tf.errors import UserError

_log = logging.getLogger(__name__)

NONE_OF_THESE = "none of these"
_NO_CLASS_NAMES = {NONE_OF_THESE, "none", "other", "others", "unknown"}
_MIN_MISSPELLING_SIMILARITY = 0.8
# A number or a single letter, which distinguishes `type 3` from `type 4` and `grade_a` from `_b`.
_ENUMERATOR = re.compile(r"\d+|(?<![^\W_])[a-z](?![^\W_])")


def encode_labels(
    pairs: Sequence[tuple[str, str]], class_names: Sequence[str] | None = None
) -> tuple[LabelledDomain, list[str]]:
    """Return the paths with their class indices, and the class names.

    Args:
        pairs: (path, class name) pairs. A name that is not in `class_names` becomes `UNKNOWN`.
        class_names: The classes in output order. By default, those of `pairs` in natural order.

    Raises:
        UserError: If a name is a likely misspelling of a class, or no name is a class.
    """
    names = sorted({name for _, name in pairs}, key=get_natural_sort_key)
    class_names = list(class_names or names)
    if new_names := _find_new_names(names, class_names):
        _require_known_class(names, new_names, class_names)
        _log.warning(
            "Counting %s as unknown, since the model has no such class. "
            "To add a class, put its images in the source or in --labels.",
            ", ".join(map(repr, new_names[:10])),
        )
    indices = {name: index for index, name in enumerate(class_names)}
    indices = {name: indices.get(match_class(name, indices), UNKNOWN) for name in names}
    labels = np.array([indices[name] for _, name in pairs], np.int64)
    return LabelledDomain(to_path_array([path for path, _ in pairs]), labels), class_names


def extend_class_names(names: Iterable[str], class_names: Sequence[str]) -> list[str]:
    """Return `class_names`, followed by the new classes among `names` in natural order.

    Args:
        names: The user's target labels. `none of these`, `other` and `unknown` add no class.
            Equivalent spellings add one class, with the most frequent spelling.
        class_names: The existing classes, which keep their indices.

    Raises:
        UserError: If a name is a likely misspelling, or there are several new names and no
            existing one, which indicates another naming scheme.
    """
    counts = Counter(names)
    by_frequency = sorted(counts, key=lambda name: (-counts[name], name))
    added: list[str] = []
    for name in _find_new_names(by_frequency, class_names):
        added += _find_new_names([name], [*added, NONE_OF_THESE, "unknown"])
    if len(added) > 1 and class_names:
        _require_known_class(counts, added, class_names)
    return [*class_names, *sorted(added, key=get_natural_sort_key)]


def _find_new_names(names: Iterable[str], class_names: Sequence[str]) -> list[str]:
    """Return the names that are not classes, or raise `UserError` for a likely misspelling."""
    new_names = [
        name
        for name in names
        if not (is_known_class(name, class_names) or normalize_class_name(name) in _NO_CLASS_NAMES)
    ]
    for name in new_names:
        scores = {other: _score_misspelling(name, other) for other in class_names}
        if max(scores.values(), default=0) >= _MIN_MISSPELLING_SIMILARITY:
            raise UserError(
                f"The label {name!r} is not a class. Did you mean "
                f"{max(scores, key=scores.__getitem__)!r}? For an image of no class, write "
                f"{NONE_OF_THESE!r}. A new class needs a more distinct name."
            )
    return new_names


def _require_known_class(
    names: Iterable[str], new_names: Sequence[str], class_names: Sequence[str]
) -> None:
    if not any(is_known_class(name, class_names) for name in names):
        raise UserError(
            f"None of the labels is a class of the model, such as {new_names[0]!r}. Its classes "
            f"begin {list(class_names[:5])}. Label at least one image with one of those names."
        )


def _score_misspelling(name: str, class_name: str) -> float:
    """Return a similarity in [0, 1]. Transposed letters reach the threshold."""
    first, second = name.lower(), class_name.lower()
    if first != second and _ENUMERATOR.sub("0", first) == _ENUMERATOR.sub("0", second):
        return 0.0
    minimum = _MIN_MISSPELLING_SIMILARITY if sorted(first) == sorted(second) else 0.0
    return max(difflib.SequenceMatcher(None, first, second).ratio(), minimum)
