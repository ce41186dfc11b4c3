"""The tf.data batches that a recipe trains on."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from muda_tf.data.batches import read_required_image
from muda_tf.data.framing import MAX_SMALL_IMAGE_SIZE, Framing
from muda_tf.data.graph_framing import crop_in_graph, resize_in_graph
from muda_tf.data.pipeline import Augment, create_source_batches, pair_domains, target_alone
from muda_tf.data.task import (
    Distillation,
    LabelledDomain,
    TrainingData,
    are_paths,
    concatenate_domains,
)
from muda_tf.errors import UserError
from muda_tf.estimators.neighbours import find_mutual_neighbours
from muda_tf.training.recipe import Recipe

_MAX_OVERSAMPLING = 20
# The fraction of each labelled batch that the user's target labels fill.
_TARGET_LABEL_FRACTION = 0.2
# The fraction of the rest that a fully trusted source fills, beside a teacher's pseudo-labels.
_SOURCE_FRACTION = 0.4
# A larger table stays memory-mapped, at the cost of a Python call for each batch.
_MAX_TENSOR_BYTES = 1 << 29
_DECODE_ERROR_MARKER = "muda-decode-error:"

type Gather = Callable[[tf.Tensor], tf.Tensor]


class TrainingDatasets:
    """Batches from any step on. The pipeline shuffles indices, and each view gathers its inputs.

    Args:
        recipe: The settings.
        data: Inputs as F takes them, or the paths of photos.
        framing: None unless F takes pixels.
        head_count: With several heads, each gets a copy of the labels.
        distillation: A teacher's labels, which join the labelled batches of adaptation.
    """

    def __init__(
        self,
        recipe: Recipe,
        data: TrainingData,
        framing: Framing | None,
        head_count: int = 1,
        distillation: Distillation | None = None,
    ) -> None:
        self._recipe, self._framing, self._head_count = recipe, framing, head_count
        self.has_short_steps = not framing or framing.size <= MAX_SMALL_IMAGE_SIZE
        labelled, indices = _list_labelled_epoch(data, recipe.balance_source, distillation)
        self._source = indices, labelled.labels[indices]
        # Pre-training gives the source-only model, so it sees no target label if there is a source.
        source_indices = _list_source_epoch(data.source.labels, recipe.balance_source)
        self._pretraining = (
            (source_indices, labelled.labels[source_indices])
            if len(source_indices)
            else self._source
        )
        self._source_view = self._create_view(self._create_gather(labelled.inputs), recipe.augment)
        self._target = np.arange(len(data.target))
        gather = self._create_gather(data.target)
        augments = recipe.target_augments or (recipe.augment,)
        self._target_views = [self._create_view(gather, augment) for augment in augments]
        if recipe.neighbours:
            table = find_mutual_neighbours(data.target, recipe.neighbours, len(data.class_names))
            self._target_views.append(_create_neighbour_view(table, self._target_views[0]))
        self._has_teacher = distillation is not None
        if distillation:
            gather_probabilities = self._create_gather(distillation.probabilities)
            self._target_views.append(self._create_view(gather_probabilities, None))

    def build_pretraining(self, first_step: int) -> tf.data.Dataset:
        size, seed = self._recipe.batch_size, self._recipe.seed
        batches = create_source_batches(
            self._pretraining, size, seed, self._source_view, first_step
        )
        return batches.map(self._repeat_labels) if self._head_count > 1 else batches

    def build_adaptation(self, first_step: int) -> tf.data.Dataset:
        options: dict[str, Any] = {
            "batch_size": self._recipe.batch_size,
            "seed": self._recipe.seed,
            "target_augments": self._target_views,
            "first_step": self._recipe.pretrain_steps + first_step,
        }
        if not len(self._source[0]):
            return target_alone(self._target, **options)
        batches = pair_domains(self._source, self._target, augment=self._source_view, **options)
        return batches.map(self._format_for_heads) if self._head_count > 1 else batches

    def _format_for_heads(self, source: Any, views: tuple[tf.Tensor, ...]) -> tuple[Any, ...]:
        """With a teacher, the last view is its probabilities, which are MUDA's `hypothesis`."""
        if not self._has_teacher:
            return self._repeat_labels(*source), views
        return self._repeat_labels(*source), views[:-1], self._repeat_labels(None, views[-1])[1]

    def _repeat_labels(self, inputs: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return inputs, tf.stack([labels] * self._head_count, axis=1)

    def _create_gather(self, inputs: np.ndarray) -> Gather:
        framing, is_on_disk = self._framing, are_paths(inputs)
        if inputs.nbytes > _MAX_TENSOR_BYTES and not is_on_disk:
            return lambda indices: tf.ensure_shape(
                tf.numpy_function(inputs.__getitem__, [indices], tf.as_dtype(inputs.dtype)),
                [*indices.shape, *inputs.shape[1:]],
            )
        with tf.device("CPU"):
            paths = [os.fsencode(path) for path in inputs] if is_on_disk else []
            table = tf.constant(paths, tf.string) if is_on_disk else tf.constant(inputs)
        if framing and is_on_disk:
            return lambda indices: load_images(tf.gather(table, indices), framing)
        return lambda indices: tf.gather(table, indices)

    def _create_view(self, gather: Gather, augment: Augment | None) -> Augment:
        def get_view(indices: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
            batch = augment(gather(indices), seed) if augment else gather(indices)
            if self._framing and batch.shape[1] != self._framing.size:
                return crop_in_graph(self._framing, batch)
            return tf.cast(batch, tf.float32)

        return get_view


def load_images(paths: tf.Tensor, framing: Framing) -> tf.Tensor:
    """Return a resized batch from disk. A file that has become unreadable stops the run."""

    def decode(path: bytes) -> tuple[np.ndarray, bytes]:
        try:
            return read_required_image(path, framing), b""
        except UserError as error:
            return np.zeros((1, 1, 3), np.uint8), os.fsencode(f"{_DECODE_ERROR_MARKER}{error}")

    def load_image(path: tf.Tensor) -> tf.Tensor:
        pixels, error = tf.numpy_function(decode, [path], [tf.uint8, tf.string])
        with tf.control_dependencies([tf.Assert(error == "", [error])]):
            return resize_in_graph(framing, tf.ensure_shape(pixels, [None, None, 3]))

    return tf.map_fn(load_image, paths, fn_output_signature=tf.uint8, parallel_iterations=16)


@contextlib.contextmanager
def translate_decode_errors() -> Iterator[None]:
    """Raise the error of `load_images`, which TensorFlow wraps in a graph trace, as `UserError`."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if match := re.search(rf"\[{_DECODE_ERROR_MARKER}(.*)\]", error.message):
            raise UserError(match[1]) from error
        raise


def _create_neighbour_view(neighbours: np.ndarray, view: Augment) -> Augment:
    """Return a view that replaces each index by one of its nearest neighbours."""
    table = tf.constant(neighbours)

    def get_view(indices: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        columns = tf.random.stateless_uniform(tf.shape(indices), seed, 0, table.shape[1], tf.int64)
        return view(tf.gather_nd(table, tf.stack([indices, columns], axis=1)), seed)

    return get_view


def _list_labelled_epoch(
    data: TrainingData, balance: bool, distillation: Distillation | None
) -> tuple[LabelledDomain, np.ndarray]:
    """Return the source, pseudo-labels and user's labels as one domain, and one epoch's indices."""
    labelled, indices = data.source, _list_source_epoch(data.source.labels, balance)
    if distillation:
        fraction = 1 - _SOURCE_FRACTION * distillation.source_weight
        pseudo_labelled = distillation.pseudo_labelled
        balanced = pseudo_labelled.select(_oversample_rare_classes(pseudo_labelled.labels))
        labelled, indices = _append_domain(labelled, indices, balanced, fraction)
    if data.target_train:
        return _append_domain(labelled, indices, data.target_train, _TARGET_LABEL_FRACTION)
    return labelled, indices


def _append_domain(
    labelled: LabelledDomain, indices: np.ndarray, other: LabelledDomain, fraction: float
) -> tuple[LabelledDomain, np.ndarray]:
    """Add `other`, with the smaller side repeated until `other` is `fraction` of the epoch."""
    added = len(labelled.labels) + np.arange(len(other.labels))
    if fraction > 1 - 1 / _MAX_OVERSAMPLING:
        return concatenate_domains(labelled, other), added
    ratio = len(indices) * fraction / (1 - fraction) / len(added)
    indices = np.repeat(indices, max(1, round(1 / ratio))) if len(indices) else indices
    return concatenate_domains(labelled, other), np.concatenate(
        [indices, np.repeat(added, max(1, round(ratio)))]
    )


def _list_source_epoch(labels: np.ndarray, balance: bool) -> np.ndarray:
    return _oversample_rare_classes(labels) if balance and len(labels) else np.arange(len(labels))


def _oversample_rare_classes(labels: np.ndarray) -> np.ndarray:
    """Return indices with those of rare classes repeated, up to the largest class's size."""
    counts = np.bincount(labels)
    repeats = np.minimum(np.round(counts.max() / counts[labels]), _MAX_OVERSAMPLING)
    return np.repeat(np.arange(len(labels)), repeats.astype(int))
