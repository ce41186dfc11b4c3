"""A backend that decodes and resizes images in this process, and reuses cached features."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from muda_tf.data.batches import get_batch_size
from muda_tf.data.framing import Framing
from muda_tf.data.loader import ImageEncoder, ImageLoader
from muda_tf.evaluation.result import PredictionResult

_BATCHES_PER_CHUNK = 8


class LocalModel(Protocol):
    """An optional frozen encoder, and a head that runs on its output or on resized pixels."""

    @property
    def class_names(self) -> list[str]: ...

    @property
    def framing(self) -> Framing | None: ...

    @property
    def encoder(self) -> ImageEncoder | None: ...

    @property
    def input_shape(self) -> tuple[int, ...]: ...

    def run_head(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Return `OUTPUT_NAMES` and `embedding`, for any number of the head's inputs."""


@dataclasses.dataclass(frozen=True)
class LocalBackend:
    """The `Backend` of a `LocalModel`."""

    model: LocalModel

    @property
    def class_names(self) -> list[str]:
        return self.model.class_names

    @property
    def vector_dimension(self) -> int | None:
        return None if self.model.framing else self.model.input_shape[-1]

    @property
    def chunk_size(self) -> int:
        return _BATCHES_PER_CHUNK * get_batch_size(self.model.framing)

    def predict_chunk(
        self, inputs: Sequence[str | np.ndarray] | np.ndarray, embeddings: bool
    ) -> PredictionResult:
        loader, framing = ImageLoader(write_cache=False), self.model.framing
        paths = [item if isinstance(item, str) else "" for item in inputs]
        keys = list(map(loader.register_image, inputs)) if framing else paths
        if framing:
            loader.prefetch(keys, framing, self.model.encoder)
            inputs = loader.load(loader.filter_readable(keys), framing, self.model.encoder)
        outputs = self.model.run_head(np.asarray(inputs))
        if not embeddings:
            outputs.pop("embedding", None)
        errors = [loader.errors.get(key, "") for key in keys]
        content_ids = list(map(loader.get_content_ids, keys))
        return PredictionResult.from_outputs(self.class_names, outputs, paths, errors, content_ids)
