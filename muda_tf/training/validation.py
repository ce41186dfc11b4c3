"""Rejecting settings that cannot work together, before any image is read."""

import numpy as np
import tensorflow as tf

from muda_tf.data.framing import Framing
from muda_tf.data.pipeline import Augment
from muda_tf.errors import UserError
from muda_tf.networks import Network
from muda_tf.training.recipe import Recipe


def validate_recipe(recipe: Recipe, target: np.ndarray, network: Network) -> None:
    """Raise `UserError` if the recipe's task, network and augmentations do not fit each other."""
    if (network.framing is None) != (target.ndim == 2):
        raise UserError("The network and the task do not match: only one of them takes images.")
    trains_on_pixels = network.framing and not network.encoder
    for augment in filter(None, [recipe.augment, *(recipe.target_augments or [])]):
        if not (network.framing and trains_on_pixels):
            raise UserError("Vectors and frozen features cannot be augmented; set augment to None.")
        _validate_augment(augment, network.framing)
    if recipe.neighbours and trains_on_pixels:
        raise UserError("Recipe.neighbours needs vectors or a frozen backbone.")


def _validate_augment(augment: Augment, framing: Framing) -> None:
    augmented = augment(tf.zeros([2, *framing.resized_shape], tf.uint8), tf.zeros([2], tf.int64))
    if not tf.is_tensor(augmented):
        raise UserError("An augmentation needs its parentheses, as in @shift().")
    if (side := augmented.shape[1]) not in (framing.size, framing.resized_shape[0]):
        raise UserError(f"The augmentation gives {side} pixels; the network takes {framing.size}.")
