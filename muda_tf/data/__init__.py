"""Domains, their readers, augmentation and the paired pipeline."""

from muda_tf.data.augment import shift, warp
from muda_tf.data.photo_augment import crop_and_flip, resized_crop_and_flip
from muda_tf.data.pipeline import pair_domains, target_alone
from muda_tf.data.restyle import restyle

__all__ = [
    "crop_and_flip",
    "pair_domains",
    "resized_crop_and_flip",
    "restyle",
    "shift",
    "target_alone",
    "warp",
]
