"""A Keras classifier as F and C for `SourceFreeMUDA`, and back with the adapted weights."""

import dataclasses
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from muda_tf.backbones.base import VARIANT_PREFIX
from muda_tf.data.framing import MAX_SMALL_IMAGE_SIZE
from muda_tf.errors import UserError
from muda_tf.layers.builtin import serialize_architecture
from muda_tf.layers.weights import assign_weights
from muda_tf.networks.imported.base import MIN_PROBABILITY, ImportedModel, are_probabilities
from muda_tf.networks.imported.formats import ModelOrPath, import_model
from muda_tf.networks.imported.keras_model import ImportedKerasModel
from muda_tf.networks.imported.preprocessing import Preprocessing
from muda_tf.networks.imported.splitting import ModelSplit, split_at_head
from muda_tf.networks.network import Network
from muda_tf.storage.files import compute_digest

# Multiply-accumulates per image, above which a CPU takes too long to train every layer.
MAX_WHOLE_MODEL_MULTIPLICATIONS = 40e6
UNTRAINABLE_MODEL_ERROR = (
    "The model's weights cannot be trained, so it needs a teacher. Omit --method and TEACHER=None."
)
_DROPOUT_RATE = 0.3
# Adam's step is equal for all weights, so the adapter's output is scaled by this over its width.
_ADAPTER_GAIN = 8.0


def build_imported_network(
    class_names: Sequence[str],
    model: ModelOrPath,
    pixel_scale: str,
    frozen: bool | None = None,
    channel_order: str | None = None,
    ensemble: Callable[[Sequence[str]], Network] | None = None,
    alternatives: Sequence[tuple[str, str | None]] = (),
) -> Network:
    """Return a copy of a Keras classifier as F and C. C is dropout and the head, and gives logits.

    Args:
        class_names: The classes, in output order.
        model: What `import_model` takes.
        pixel_scale, channel_order: The fields of `Preprocessing`.
        frozen: Whether the layers before the head are a frozen encoder, with a linear map as F.
            By default, unless `can_train_whole_model`.
        ensemble: A network factory. With it, that network is returned instead, and the model,
            of any format, is a member of its teacher.
        alternatives: With `ensemble`, other pixel scales and channel orders that it may expect.

    Raises:
        UserError: If the model has another number of classes, or cannot be split at its head.
    """
    state = random.getstate()  # Layers draw their seeds from it, and loading a file advances it.
    imported = import_model(model)
    validate_class_count(imported, class_names, "the task")
    preprocessing = Preprocessing(pixel_scale, channel_order)
    if ensemble:
        random.setstate(state)
        network = ensemble(class_names)
        candidates = preprocessing, *(Preprocessing(*fields) for fields in alternatives)
        return dataclasses.replace(network, imported=imported, member_preprocessings=candidates)
    if not (isinstance(imported, ImportedKerasModel) and imported.is_trainable):
        raise UserError(UNTRAINABLE_MODEL_ERROR)
    frozen = not can_train_whole_model(imported) if frozen is None else frozen
    random.setstate(state)
    split = split_at_head(imported.copy_for_training())
    return _build_network(imported, split, preprocessing, frozen)


def list_extra_members(network: Network) -> list[Callable[[np.ndarray], np.ndarray]]:
    """Return the imported model as a function from paths to logits, if it joins the teacher."""
    imported, preprocessings = network.imported, network.member_preprocessings
    if not (imported and preprocessings and network.framing):
        return []
    bit_depth = network.framing.bit_depth
    return [lambda paths: imported.predict_logits(paths, preprocessings[0], bit_depth)]


def can_train_whole_model(imported: ImportedModel) -> bool:
    """Return whether it is a small Keras model of small images, with weights before one head."""
    if not (isinstance(imported, ImportedKerasModel) and imported.is_trainable):
        return False
    if imported.framing.size > MAX_SMALL_IMAGE_SIZE:
        return False
    try:
        has_backbone = bool(split_at_head(imported.copy_for_training()).backbone.weights)
    except UserError:
        return False
    return has_backbone and imported.multiplication_counts.sum() <= MAX_WHOLE_MODEL_MULTIPLICATIONS


def validate_class_count(imported: ImportedModel, class_names: Sequence[str], origin: str) -> None:
    """Raise `UserError` unless there is one name, from `origin`, for each class of the model."""
    if len(class_names) != imported.num_classes:
        raise UserError(
            f"The model has {imported.num_classes} classes, and {origin} has {len(class_names)}, "
            f"beginning {list(class_names[:3])}. Pass --class_names, a file with the model's "
            "classes in output order."
        )


def merge_adapted_weights(network: Network) -> keras.Model:
    """Return the drop-in model for a trained network of `build_imported_network`."""
    imported = network.imported
    assert isinstance(imported, ImportedKerasModel)
    merged = imported.copy_for_training()
    split, is_frozen = split_at_head(merged), network.encoder is not None
    clone = _build_network(imported, split, Preprocessing("0-255"), is_frozen)
    assign_weights(clone.feature_extractor, network.feature_extractor.get_weights())
    assign_weights(clone.classifier, network.classifier.get_weights())
    if is_frozen:
        (update,), kernel = clone.feature_extractor.get_weights(), split.head.kernel.numpy()
        split.head.kernel.assign(kernel + _ADAPTER_GAIN / len(update) * update @ kernel)
    return imported.create_drop_in(merged)


def build_backbone(
    imported: ImportedKerasModel, split: ModelSplit, preprocessing: Preprocessing, name: str
) -> tuple[keras.Model, tuple[int, ...]]:
    """Return a model from framed pixels to the head's flattened input, and that input's shape."""
    pixels = keras.Input(imported.framing.shape)
    inputs = imported.layout.convert_pixels(pixels, preprocessing)
    features = split.backbone(keras.tree.pack_sequence_as(split.backbone.input, [inputs]))
    variant = compute_digest(np.array(serialize_architecture(imported.model)))
    variant += "" if preprocessing.has_default_order else "_reversed"
    flatten = keras.layers.Flatten(dtype="float32", name=VARIANT_PREFIX + variant)
    return keras.Model(pixels, flatten(features), name=name), features.shape[1:]


def _build_network(
    imported: ImportedKerasModel, split: ModelSplit, preprocessing: Preprocessing, is_frozen: bool
) -> Network:
    name = "encoder" if is_frozen else "feature_extractor"
    backbone, shape = build_backbone(imported, split, preprocessing, name)
    backbone.trainable, split.head.trainable = not is_frozen, True
    network = Network(
        backbone, _build_classifier(split, shape), imported.framing, imported=imported
    )
    if is_frozen:
        adapter = _build_adapter(shape)
        return dataclasses.replace(network, feature_extractor=adapter, encoder=backbone)
    return network


def _build_classifier(split: ModelSplit, shape: Sequence[int]) -> keras.Model:
    features = keras.Input([math.prod(shape)])
    outputs: Any = keras.layers.Reshape(shape)(keras.layers.Dropout(_DROPOUT_RATE)(features))
    for part in (split.head, *split.tail):
        outputs = part(outputs)
    outputs = keras.ops.cast(outputs, "float32")
    # Features this large move logits out of [0, 1], and leave probabilities inside it.
    probe = np.random.default_rng(0).normal(0, 1e3, (64, features.shape[1])).astype("float32")
    is_probability = are_probabilities(
        keras.Model(features, outputs)(probe, training=False).numpy()
    )
    if outputs.shape[1] == 1:
        first_class = 1 - outputs if is_probability else 0 * outputs
        outputs = keras.ops.concatenate([first_class, outputs], axis=1)
    logits = keras.ops.log(outputs + MIN_PROBABILITY) if is_probability else outputs
    return keras.Model(features, logits, name="classifier")


def _build_adapter(shape: Sequence[int]) -> keras.Model:
    """Return a linear map of the channels that is initialised to the identity."""
    features = keras.Input([math.prod(shape)])
    dense = keras.layers.Dense(shape[-1], use_bias=False, kernel_initializer="zeros")
    update = keras.layers.Flatten()(dense(keras.layers.Reshape(shape)(features)))
    outputs = features + _ADAPTER_GAIN / shape[-1] * update
    return keras.Model(features, outputs, name="feature_extractor")
