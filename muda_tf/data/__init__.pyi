from .appearance_augment import restyle as restyle
from .augment import shift as shift
from .augment import warp as warp
from .photo_augment import crop_and_flip as crop_and_flip
from .photo_augment import resized_crop_and_flip as resized_crop_and_flip
from .pipeline import pair_domains as pair_domains
from .pipeline import target_alone as target_alone
