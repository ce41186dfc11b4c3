"""The result of `predict`."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from muda_tf.evaluation.predictions import Predictions

if TYPE_CHECKING:
    import pandas

# The outputs that every backend and export gives.
OUTPUT_NAMES = "probabilities", "uncertainty", "novelty", "unknown"
# Those that they also give once the run is calibrated.
OPTIONAL_OUTPUT_NAMES = ("review",)


@dataclasses.dataclass(frozen=True)
class PredictionResult:
    """A row for each image, in input order.

    An image with an error has the label "", probabilities of 0 and an uncertainty of 1.

    Attributes:
        paths: Each image's file, or "" for one that was given as pixels.
        probabilities: N x K, in the order of `class_names`, with dropout off. Each row sums to 1.
            Those of `adapt` are calibrated.
        uncertainty: The MC-dropout uncertainty, from 0 to 1.
        novelty: The out-of-distribution score.
        unknown: Whether `novelty` exceeds the run's threshold.
        errors: "", or why the image could not be read.
        content_ids: For each file, short hashes, one of which any duplicate shares.
        embeddings: N x D, the features that `novelty` is computed from. D is 0 with
            `embeddings=False`, and for an exported version, which does not return them.
        review: Whether a person should check the label. It is true for an image with an error,
            and None unless the run has been calibrated.
    """

    class_names: list[str]
    paths: list[str]
    probabilities: np.ndarray
    uncertainty: np.ndarray
    novelty: np.ndarray
    unknown: np.ndarray
    errors: list[str]
    content_ids: list[tuple[str, ...]] = dataclasses.field(repr=False)
    embeddings: np.ndarray = dataclasses.field(repr=False)
    review: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.errors)

    @property
    def labels(self) -> list[str]:
        best = zip(self.probabilities.argmax(axis=1), self.errors, strict=True)
        return ["" if error else self.class_names[index] for index, error in best]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of each label."""
        return self.predictions.confidence

    def to_dataframe(self) -> pandas.DataFrame:
        """Return the columns of `muda predict`, with `novelty` and each `probability_CLASS`.

        A row with an error has missing values. This needs pandas.
        """
        import pandas

        frame = pandas.DataFrame(
            {
                "path": self.paths,
                "label": self.labels,
                "confidence": self.confidence,
                "uncertainty": self.uncertainty,
                "error": self.errors,
                "novelty": self.novelty,
                "unknown": pandas.array(self.unknown, "boolean"),
                **({} if self.review is None else {"review": self.review}),
                **{
                    f"probability_{n}": p
                    for n, p in zip(self.class_names, self.probabilities.T, strict=True)
                },
            }
        )
        outputs = frame.columns.difference(["path", "error", "review"])
        frame.loc[~self.readable, outputs] = None
        return frame

    @property
    def predictions(self) -> Predictions:
        return Predictions(self.probabilities, self.uncertainty)

    @property
    def readable(self) -> np.ndarray:
        return np.array([not error for error in self.errors], bool)

    def iterate_rows(
        self, novelty: bool = False, probabilities: bool = False
    ) -> Iterator[list[Any]]:
        """Yield the rows that `muda predict` writes, under `get_column_names`."""
        scores = np.column_stack([self.confidence, self.uncertainty, self.novelty]).astype(float)
        cells = self.paths, self.labels, scores.round(6).tolist(), self.errors, self.unknown
        for index, (path, label, values, error, unknown) in enumerate(zip(*cells, strict=True)):
            confidence, uncertainty, distance = [""] * 3 if error else values
            flag = "" if error else str(bool(unknown)).lower()
            row = [path, label, confidence, uncertainty, error, *[distance] * novelty, flag]
            if self.review is not None:
                row.append(str(bool(self.review[index])).lower())
            if probabilities:
                rounded = self.probabilities[index].astype(float).round(6).tolist()
                row += [""] * len(rounded) if error else rounded
            yield row

    def get_column_names(self, novelty: bool = False, probabilities: bool = False) -> list[str]:
        """Return the header of `iterate_rows`."""
        return [
            *("path", "label", "confidence", "uncertainty", "error"),
            *(["novelty"] if novelty else []),
            "unknown",
            *([] if self.review is None else ["review"]),
            *(f"probability_{name}" for name in self.class_names if probabilities),
        ]

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        first, *_ = parts = list(parts)

        def concatenate_field(name: str) -> Any:
            values = [getattr(part, name) for part in parts]
            if values[0] is None:
                return None
            if isinstance(values[0], list):
                return [value for part in values for value in part]
            return np.concatenate(values)

        names = (field.name for field in dataclasses.fields(cls) if field.name != "class_names")
        return cls(first.class_names, *map(concatenate_field, names))

    @classmethod
    def from_outputs(
        cls,
        class_names: list[str],
        outputs: dict[str, np.ndarray],
        paths: Sequence[str],
        errors: Sequence[str],
        content_ids: Sequence[tuple[str, ...]],
    ) -> Self:
        """`outputs` has rows only for the images without an error."""
        is_readable = np.array([not error for error in errors], bool)

        def scatter(
            name: str, fill_value: float, row_shape: Sequence[int] = (), dtype: Any = "f4"
        ) -> Any:
            rows = np.full((len(is_readable), *row_shape), fill_value, dtype)
            if name in outputs:
                rows[is_readable] = outputs[name]
            return rows

        return cls(
            class_names,
            list(paths),
            scatter("probabilities", 0, [len(class_names)]),
            scatter("uncertainty", 1),
            scatter("novelty", 0),
            scatter("unknown", False, dtype=bool),
            list(errors),
            list(content_ids),
            scatter(
                "embedding", 0, outputs["embedding"].shape[1:] if "embedding" in outputs else [0]
            ),
            scatter("review", True, dtype=bool) if "review" in outputs else None,
        )
