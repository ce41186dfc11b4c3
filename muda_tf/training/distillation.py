"""Trains a Keras classifier's last stage on a teacher's class probabilities.

The head is fitted first, so that its errors do not distort the features when the whole stage is
(Kumar et al., "Fine-Tuning can Distort Pretrained Features", ICLR 2022).
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from muda_tf.data.batches import get_batch_size, iterate_model_inputs, run_batches, split_batches
from muda_tf.data.framing import Framing
from muda_tf.data.sampling import sample_indices
from muda_tf.networks.imported.compilation import compile_graph
from muda_tf.networks.imported.graph import CallGraph
from muda_tf.progress import create_progress_bar
from muda_tf.storage.feature_store import FeatureStore
from muda_tf.training.head_fitting import can_fit_head, fit_head, pool_head_inputs

# The last stage of a ResNet or a MobileNet has about a quarter of its multiply-accumulates.
_STAGE_FRACTION = 0.25
_MIN_STAGE_MULTIPLICATIONS, _MAX_STAGE_MULTIPLICATIONS = 40e6, 1e9
_STAGE_TOLERANCE = 1.5
_MIN_ROW_COUNT, _MAX_ROW_COUNT = 500, 10_000
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 40, 1000
_MIN_CROP_FRACTION = 0.7


@dataclasses.dataclass(frozen=True)
class Distiller:
    """The settings of distillation.

    Attributes:
        view_count: The limit on cached views of an image: itself, and then random crops. There
            are no flips, which would change the class of text and of arrows.
        head_penalty: The ridge penalty of the last layer, which is fitted first.
        epoch_count: The passes over the images that train the whole stage.
        learning_rate: The relative change of each weight tensor in one of those steps (LAMB), so
            that one value suits any model.
        multiplication_budget: The multiply-accumulates for caching, and again for training. The
            default takes a CPU core a few minutes. Fewer views, images and steps keep within it.
    """

    view_count: int = 4
    head_penalty: float = 0.3
    epoch_count: int = 8
    batch_size: int = 32
    learning_rate: float = 0.005
    multiplication_budget: float = 4e12

    def train_last_stage(
        self,
        model: keras.Model,
        images: np.ndarray,
        probabilities: np.ndarray,
        framing: Framing,
        converters: Sequence[Callable[[Any], Any]] = (np.asarray,),
        from_logits: bool = True,
        required_count: int = 0,
        seed: int = 0,
    ) -> None:
        """Train `model` in place. BatchNorm keeps its moving statistics.

        Args:
            model: A float32 Sequential or functional classifier.
            images: Paths, or images that `framing` has resized.
            probabilities: The N x K training targets.
            framing: The images that `converters` take.
            converters: From a batch of pixels in [0, 255] to the model's input. Each view takes
                a random one, so that the model learns its classes under each one.
            from_logits: False if the model ends in a softmax or a sigmoid.
            required_count: How many of the first images are kept if the rest are subsampled.
            seed: That of the crops and the batches.
        """
        model.trainable, rng = True, np.random.default_rng(seed)
        graph = CallGraph.trace(model)
        probe = converters[0](np.zeros((2, *framing.shape), np.float32))
        counts = graph.count_multiplications(probe)
        stage_index = find_last_stage(graph, counts)
        frozen, stage = graph.split(stage_index)

        affordable_count = self.multiplication_budget / counts.sum()
        max_row_count = int(np.clip(affordable_count, _MIN_ROW_COUNT, _MAX_ROW_COUNT))
        sampled = sample_indices(len(images) - required_count, max_row_count, seed)
        indices = np.concatenate([np.arange(required_count), required_count + sampled])
        view_count = int(np.clip(max_row_count // len(indices), 1, self.view_count))
        views = _iterate_views(images[indices], framing, view_count, rng)
        compute_activations = compile_graph(frozen, probe.shape[1:], framing)
        activations = _store_rows(
            map(compute_activations, _convert_randomly(views, converters, rng)),
            len(indices) * view_count,
        )
        targets = np.repeat(probabilities[indices], view_count, axis=0).astype(np.float32)

        neck, head = stage.split(_find_head(stage, counts[stage_index:]))
        if can_fit_head(layer := head.calls[0].operation, targets.shape[1]):
            run_neck = compile_graph(neck, activations.shape[1:], framing)
            # Only the uncropped views, since leave-one-out needs independent rows.
            originals = split_batches(activations[::view_count], get_batch_size(framing))
            features = run_batches(lambda x: pool_head_inputs(layer, run_neck(x)), originals)
            fit_head(layer, features, targets[::view_count], self.head_penalty)

        step_cost = 3 * counts[stage_index:].sum() * self.batch_size  # Forward and backward.
        step_count = self.epoch_count * len(indices) / self.batch_size
        step_count = min(step_count, self.multiplication_budget / step_cost, _MAX_STEP_COUNT)
        step_count = math.ceil(max(step_count, _MIN_STEP_COUNT)) if self.epoch_count else 0
        batches = _iterate_batches(activations, targets, self.batch_size, step_count, rng)
        optimizer = keras.optimizers.Lamb(_create_schedule(self.learning_rate, step_count))
        _train_graph(stage, optimizer, batches, from_logits)


def find_last_stage(graph: CallGraph, counts: np.ndarray) -> int:
    """Return the index of the first call that is trained, given each call's multiplications."""
    budget = np.clip(
        _STAGE_FRACTION * counts.sum(), _MIN_STAGE_MULTIPLICATIONS, _MAX_STAGE_MULTIPLICATIONS
    )
    # A stage starts with a kernel, and not between a kernel and its normalisation.
    boundaries = graph.find_boundaries()
    blocks = itertools.pairwise([*boundaries, len(counts)])
    starts = [start for start, stop in blocks if counts[start:stop].any()]

    def rank_start(start: int) -> tuple[float, float]:
        """Of the stages near the budget, prefer the smallest input, which is what is cached."""
        distance = abs(math.log(counts[start:].sum() / budget))
        size = math.prod(filter(None, boundaries[start].shape[1:]))
        return size if distance < math.log(_STAGE_TOLERANCE) else math.inf, distance

    return min(starts, key=rank_start)


def _find_head(graph: CallGraph, counts: np.ndarray) -> int:
    return max(index for index in graph.find_boundaries() if counts[index:].any())


def _convert_randomly(
    batches: Iterable[Any], converters: Sequence[Callable[[Any], Any]], rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the batches, with each row converted by a random one of `converters`."""
    for pixels in batches:
        converted = np.stack([convert(pixels) for convert in converters])
        yield converted[rng.integers(len(converters), size=len(pixels)), np.arange(len(pixels))]


def _iterate_views(
    images: np.ndarray, framing: Framing, view_count: int, rng: np.random.Generator
) -> Iterator[tf.Tensor]:
    """Yield batches in which each image's `view_count` views are consecutive."""
    for pixels in iterate_model_inputs(images, framing):
        sizes = rng.uniform(_MIN_CROP_FRACTION, 1, (len(pixels) * view_count, 2))
        sizes[::view_count] = 1
        corners = rng.uniform(0, 1 - sizes)
        boxes = np.hstack([corners, corners + sizes]).astype(np.float32)
        image_indices = np.arange(len(boxes), dtype=np.int32) // view_count
        for part in np.split(np.arange(len(boxes)), view_count):
            yield tf.image.crop_and_resize(
                pixels, np.minimum(boxes[part], 1), image_indices[part], framing.shape[:2]
            )


def _store_rows(batches: Iterable[Any], row_count: int) -> np.ndarray:
    store = None
    with create_progress_bar("Caching activations", row_count) as progress_bar:
        for batch in map(np.asarray, batches):
            store = store or FeatureStore(batch.shape[1:], batch.dtype)
            progress_bar.update(len(store.append(batch)))
    assert store
    return store.map_rows()


def _create_schedule(peak_rate: float, step_count: int) -> Any:
    return keras.optimizers.schedules.CosineDecay(peak_rate, max(step_count, 1))


def _iterate_batches(
    inputs: np.ndarray,
    targets: np.ndarray,
    batch_size: int,
    step_count: int,
    rng: np.random.Generator,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of one size from successive permutations of the rows."""
    epoch_count = step_count * batch_size // len(inputs) + 1
    order = np.concatenate([rng.permutation(len(inputs)) for _ in range(epoch_count)])
    with create_progress_bar("Distilling", step_count, unit="step") as progress_bar:
        for indices in order[: step_count * batch_size].reshape(step_count, batch_size):
            yield inputs[indices], targets[indices]
            progress_bar.update()


def _train_graph(
    graph: CallGraph,
    optimizer: keras.Optimizer,
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
    from_logits: bool,
) -> None:
    distinct = {id(weight): weight for layer in graph.layers for weight in layer.trainable_weights}
    weights = list(distinct.values())
    optimizer.build(weights)

    @tf.function(autograph=False)
    def train_step(inputs: tf.Tensor, targets: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            outputs = graph(inputs)
            # Keras's losses recover the logits of a final softmax or sigmoid, which may saturate.
            if outputs.shape[1] == 1:
                losses = keras.losses.binary_crossentropy(targets[:, 1:], outputs, from_logits)
            else:
                losses = keras.losses.categorical_crossentropy(targets, outputs, from_logits)
            loss = tf.reduce_mean(losses)
        zero = tf.UnconnectedGradients.ZERO
        optimizer.apply(tape.gradient(loss, [w.value for w in weights], unconnected_gradients=zero))

    for inputs, targets in batches:
        train_step(inputs, targets)
