"""Unsupervised domain adaptation for Keras.

Names load on first use, so importing the package imports neither TensorFlow nor Keras.
"""

import lazy_loader

from muda_tf import _keras_registration, _onednn  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
