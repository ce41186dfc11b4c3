"""Selects the recipe for a user's trained model, and checks that the model fits the images."""

import dataclasses
import logging
from typing import Any

import numpy as np
import tensorflow as tf

from muda_tf.backbones.siglip import SigLIP
from muda_tf.config.gin_adapter import FactoryName, load_config
from muda_tf.config.selection import ConfigSelection, select_photo_config
from muda_tf.data.appearance_augment import refit
from muda_tf.data.framing import MAX_SMALL_IMAGE_SIZE
from muda_tf.data.index import DatasetIndex
from muda_tf.data.loader import ImageLoader
from muda_tf.data.readers.class_lists import read_class_descriptions
from muda_tf.data.sampling import sample_indices, sample_per_class
from muda_tf.errors import UserError
from muda_tf.estimators.imported_member import BackboneReference, are_names_descriptive
from muda_tf.estimators.members import fit_text_member
from muda_tf.evaluation.predictions import Predictions
from muda_tf.evaluation.unsupervised_metrics import (
    compute_class_distribution,
    compute_mutual_information,
)
from muda_tf.methods._class_prior import is_dominated
from muda_tf.methods.source_free import UNCHANGED_MODEL_WARNING
from muda_tf.networks.imported.activation_statistics import (
    infer_pixel_scale,
    validate_channel_order,
)
from muda_tf.networks.imported.base import ImportedModel
from muda_tf.networks.imported.conventions import (
    create_label_reference,
    select_class_order,
    select_preprocessings,
)
from muda_tf.networks.imported.keras_model import ImportedKerasModel
from muda_tf.networks.imported.network import UNTRAINABLE_MODEL_ERROR, can_train_whole_model
from muda_tf.networks.imported.preprocessing import Preprocessing, parse_pixel_scale
from muda_tf.networks.mobilenet import DEFAULT_STUDENT
from muda_tf.stages.teach import create_prompt
from muda_tf.storage.arguments import AdaptArguments
from muda_tf.training.recipe import Recipe

_log = logging.getLogger(__name__)

_PREPROCESSING_SAMPLE_SIZE, _ZOOM_SAMPLE_SIZE = 64, 500
# A sign test needs five discordant images, so three of each class would reveal a swap of two.
_SOURCE_IMAGES_PER_CLASS = 5
_ZOOMS = 0.6, 0.7, 0.85, 1.0, 1.2, 1.4
# As a fraction of the maximum, which is the logarithm of the number of classes.
_MIN_INFORMATION = 0.6
_CONFIDENCE_TOLERANCE, _MIN_CONFIDENCE = 0.03, 0.7


def select_imported_model_config(
    imported: ImportedModel, index: DatasetIndex, loader: ImageLoader, arguments: AdaptArguments
) -> ConfigSelection:
    """Return the recipe. It sets `folders.class_names` if the model's classes have another order.

    Raises:
        UserError: If the source's labels contradict `arguments`, or the preprocessing is ambiguous.
    """
    is_small, class_names = can_train_whole_model(imported), index.class_names
    ensemble = None if is_small else _select_ensemble_config(imported, arguments)
    if len(index.source.inputs):
        candidates, class_names = _inspect_source(imported, index, loader, arguments)
    elif ensemble:
        candidates = _compare_with_backbone(imported, ensemble, index, loader, arguments)
    else:
        images = _load_target_sample(imported, index, loader, _PREPROCESSING_SAMPLE_SIZE)
        candidates = [_infer_preprocessing(imported, images, arguments)]
    preprocessing, *alternatives = candidates
    _log.info("The model takes %s.", preprocessing)
    if not imported.is_trainable:
        _log.warning("The model's weights cannot be trained, so the run has no drop-in model.")
    values: dict[str, Any] = {
        "own_network.pixel_scale": preprocessing.pixel_scale,
        "own_network.channel_order": preprocessing.channel_order,
    }
    if class_names != index.class_names:
        values["folders.class_names"] = class_names
    if ensemble:
        values["own_network.alternatives"] = tuple(map(dataclasses.astuple, alternatives))
        return ConfigSelection(ensemble.config, ensemble.values | values)
    if not is_small:
        return ConfigSelection("base/own_model_large", values)
    settings = _select_whole_model_settings(imported, preprocessing, index, loader)
    return ConfigSelection("base/own_model", {**values, **settings})


def create_model_size_bindings(model_size: str | None) -> list[str]:
    """Return the gin bindings of `--model_size`, or raise `UserError` if it is not valid."""
    students = {"small": DEFAULT_STUDENT, "default": None}
    if model_size is None:
        return []
    if model_size not in students:
        raise UserError(f"`model_size` must be 'default' or 'small'. Received: {model_size!r}.")
    return [f"Recipe.student = {students[model_size]!r}"]


def _select_ensemble_config(
    imported: ImportedModel, arguments: AdaptArguments
) -> ConfigSelection | None:
    """Return None if the user's settings exclude the teacher, and the model can do without it."""
    photos = select_photo_config(imported.num_classes, arguments.gin)
    if photos.config == "base/adapt_photos":
        is_low_resolution = imported.framing.size <= MAX_SMALL_IMAGE_SIZE
        values = photos.values | {"Recipe.blurred": is_low_resolution}
        selection = ConfigSelection("base/own_model_photos", values)
        if _load_recipe(selection, arguments).teacher:
            return selection
    if not imported.is_trainable:
        raise UserError(UNTRAINABLE_MODEL_ERROR)
    return None


def _load_recipe(selection: ConfigSelection, arguments: AdaptArguments) -> Recipe:
    values = selection.values | {"Recipe.task": FactoryName("folders")}
    return load_config(selection.config, arguments.gin, values).recipe


def _compare_with_backbone(
    imported: ImportedModel,
    selection: ConfigSelection,
    index: DatasetIndex,
    loader: ImageLoader,
    arguments: AdaptArguments,
) -> list[Preprocessing]:
    """Return `select_preprocessings`, with the teacher's backbone as the reference."""
    stated_scale, stated_order = arguments.pixel_scale, arguments.channel_order
    if stated_scale and stated_order:
        parse_pixel_scale(stated_scale, imported.framing.channels)
        return [Preprocessing(stated_scale, stated_order)]
    recipe, descriptions = _load_recipe(selection, arguments), {}
    if arguments.class_descriptions:
        descriptions = read_class_descriptions(arguments.class_descriptions, index.class_names)
    paths = index.target[sample_indices(len(index.target), _PREPROCESSING_SAMPLE_SIZE)]
    images, is_readable = _load_readable(imported, paths, loader)
    assert recipe.teacher
    backbone, text = SigLIP(recipe.teacher, recipe.teacher_ensemble.merged_share), None
    features = loader.load(paths[is_readable], backbone.framing, backbone)
    if are_names_descriptive(index.class_names, bool(descriptions)):
        prompts = [descriptions.get(name) or create_prompt(name) for name in index.class_names]
        text = fit_text_member(None, features, backbone.embed_texts(prompts))
    reference = BackboneReference(recipe.teacher_ensemble, features, text)
    return select_preprocessings(imported, images, reference, stated_scale, stated_order)


def _inspect_source(
    imported: ImportedModel, index: DatasetIndex, loader: ImageLoader, arguments: AdaptArguments
) -> tuple[list[Preprocessing], list[str]]:
    count = max(_PREPROCESSING_SAMPLE_SIZE, _SOURCE_IMAGES_PER_CLASS * imported.num_classes)
    sample = index.source.select(sample_per_class(index.source.labels, count))
    images, is_readable = _load_readable(imported, sample.inputs, loader)
    labels, stated = sample.labels[is_readable], (arguments.pixel_scale, arguments.channel_order)
    reference = create_label_reference(labels)
    candidates = select_preprocessings(imported, images, reference, *stated, is_ground_truth=True)
    predicted = imported.predict_logits(images, candidates[0]).argmax(axis=1)
    is_stated = bool(arguments.class_names)
    return candidates, select_class_order(predicted, labels, index.class_names, is_stated)


def _infer_preprocessing(
    imported: ImportedModel, images: np.ndarray, arguments: AdaptArguments
) -> Preprocessing:
    assert isinstance(imported, ImportedKerasModel)
    scale = imported.declared_pixel_scale
    if not scale or arguments.pixel_scale not in (None, scale):
        scale = infer_pixel_scale(imported, images, arguments.pixel_scale)
    preprocessing = Preprocessing(scale, arguments.channel_order)
    if not arguments.channel_order and np.ptp(images, axis=-1).any():
        validate_channel_order(imported, images, preprocessing)
    return preprocessing


def _load_target_sample(
    imported: ImportedModel, index: DatasetIndex, loader: ImageLoader, count: int
) -> np.ndarray:
    paths = index.target[sample_indices(len(index.target), count)]
    return _load_readable(imported, paths, loader)[0]


def _load_readable(
    imported: ImportedModel, paths: np.ndarray, loader: ImageLoader
) -> tuple[np.ndarray, np.ndarray]:
    """Return the readable images, resized for the model, and a mask of them in `paths`."""
    loader.prefetch(paths, imported.framing)
    is_readable = np.array([path not in loader.errors for path in paths])
    if not is_readable.any():
        raise UserError(f"Cannot read {paths[0]}: {loader.errors[paths[0]]}")
    return loader.load(paths[is_readable], imported.framing), is_readable


def _select_whole_model_settings(
    imported: ImportedModel, preprocessing: Preprocessing, index: DatasetIndex, loader: ImageLoader
) -> dict[str, float]:
    """Return the zoom of the teaching view, and no steps if self-training cannot be trusted."""
    images = _load_target_sample(imported, index, loader, _ZOOM_SAMPLE_SIZE)
    predictions = {}
    for zoom in _ZOOMS:
        zoomed = refit(zoom)(images, tf.zeros([2], tf.int64)).numpy()
        probabilities = imported.predict_probabilities(zoomed, preprocessing)
        predictions[zoom] = Predictions(probabilities, np.zeros(len(images)))
    best_zoom = _select_zoom(predictions, imported.num_classes)
    values = {"refit.zoom": best_zoom or 1.0}
    if len(index.source.inputs) or index.target_train:
        return values
    if best_zoom == 1.0:  # The random shift of `refit` can scatter a one-class target.
        probabilities = imported.predict_probabilities(images, preprocessing)
        predictions[1.0] = Predictions(probabilities, np.zeros(len(images)))
    if best_zoom and not is_dominated(compute_class_distribution(predictions[best_zoom])):
        return values
    _log.warning("%s Pass --source or --labels.", UNCHANGED_MODEL_WARNING)
    return values | {"SourceFreeMUDA.weight": 0.0, "STEPS": 0}


def _select_zoom(predictions: dict[float, Predictions], num_classes: int) -> float | None:
    """Return the zoom whose predictions are the most informative, if they are clearly so.

    A wrong zoom can also scatter a one-class target, but with lower confidence. None means that
    no zoom qualifies, and that confidence on the original images is low.
    """
    information = {zoom: compute_mutual_information(p) for zoom, p in predictions.items()}
    confidence = {zoom: float(p.confidence.mean()) for zoom, p in predictions.items()}
    candidates = [
        zoom
        for zoom in predictions
        if information[zoom] > _MIN_INFORMATION * np.log(num_classes)
        and confidence[zoom] >= confidence[1.0] - _CONFIDENCE_TOLERANCE
    ]
    default = 1.0 if confidence[1.0] > _MIN_CONFIDENCE else None
    return max(candidates, key=information.__getitem__, default=default)
