"""The one object that makes a run's predictions, over any backend."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from muda_tf.evaluation.result import PredictionResult
from muda_tf.inference.inputs import convert_to_vectors, iterate_chunks, iterate_images
from muda_tf.inference.scoring import LabelledPredictions, predict_labelled, score_predictions
from muda_tf.progress import create_progress_bar


class Backend(Protocol):
    """A runtime with a model loaded into it."""

    @property
    def class_names(self) -> list[str]: ...

    @property
    def vector_dimension(self) -> int | None:
        """The length of one input of a model over vectors, or None for a model over images."""

    @property
    def chunk_size(self) -> int:
        """The number of images to pass to `predict_chunk` at once."""

    def predict_chunk(
        self, inputs: Sequence[str | np.ndarray] | np.ndarray, embeddings: bool
    ) -> PredictionResult:
        """Predict for paths and uint8 RGB images in any mixture, or for an array of vectors."""


@dataclasses.dataclass
class Predictor:
    """Converts the forms in which users hold images, and runs a backend on them in chunks.

    Attributes:
        training_hashes: Content ids of the labelled training images, which `evaluate` excludes.
        model_id: Text that changes with the model, so that an interrupted job of another model is
            not resumed.
    """

    backend: Backend
    training_hashes: Collection[str] = frozenset()
    model_id: str = dataclasses.field(default="", repr=False)

    @property
    def class_names(self) -> list[str]:
        return self.backend.class_names

    def predict(self, images: Any, embeddings: bool = False) -> PredictionResult:
        """Return a row for each image, in input order.

        Args:
            images: Files, directories, lists, arrays, PIL images, a `tf.data.Dataset`, or a list
                of any of those.
            embeddings: Whether to fill the result's `embeddings`.

        Raises:
            UserError: If `images` has another form. An unreadable file only gets an error row.
        """
        return PredictionResult.concatenate(self.predict_in_parts(images, embeddings))

    def predict_in_parts(self, images: Any, embeddings: bool = False) -> Iterator[PredictionResult]:
        """Yield one or more consecutive parts of `predict`'s result, in constant memory."""
        if dimension := self.backend.vector_dimension:
            yield self.backend.predict_chunk(convert_to_vectors(images, dimension), embeddings)
            return
        total = len(images) if isinstance(images, list) and len(images) > 1 else None
        with create_progress_bar("Predicting", total) as bar:
            for chunk in iterate_chunks(iterate_images(images), self.backend.chunk_size):
                yield self.backend.predict_chunk(chunk, embeddings)
                bar.update(len(chunk))

    def evaluate(self, labelled: Any) -> dict[str, Any]:
        """Return every metric on any input of `iterate_labelled`.

        Raises:
            UserError: If no labelled image is readable, of a known class and not trained on.
        """
        return score_predictions(self.predict_labelled(labelled))

    def predict_labelled(self, labelled: Any) -> LabelledPredictions:
        """Return the predictions and labels that `evaluate` scores, or raise as it does."""
        return predict_labelled(self.predict, self.class_names, self.training_hashes, labelled)
