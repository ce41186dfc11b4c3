"""Augmentation of photos: the one module that uses keras-cv.

keras-cv gets no more releases, but core Keras gives a whole batch the same crop and has no random
resized crop. Its randomness is stateful, so these ignore the step's seed.
"""

import keras
import tensorflow as tf

from muda_tf.data.pipeline import Augment


def crop_and_flip(size: int = 224) -> Augment:
    """Return a random `size` x `size` crop, with a horizontal flip in half of the images."""
    import keras_cv  # Slow to import, and only photos need it.

    return _append_flip(keras_cv.layers.RandomCrop(size, size, dtype="float32"))


def resized_crop_and_flip(size: int = 224, min_area: float = 0.8) -> Augment:
    """Return a random resized crop, with a horizontal flip in half of the images.

    Args:
        size: The height and width to which each crop is resized.
        min_area: The smallest crop, as a fraction of the image's area.
    """
    import keras_cv

    return _append_flip(
        keras_cv.layers.RandomCropAndResize(
            (size, size), (min_area, 1.0), (3 / 4, 4 / 3), dtype="float32"
        )
    )


def _append_flip(crop: keras.Layer) -> Augment:
    import keras_cv

    flip = keras_cv.layers.RandomFlip("horizontal", dtype="float32")

    def augment(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return flip(crop(tf.cast(images, tf.float32)))

    return augment
