"""A classifier as a SavedModel for TF Serving."""

from muda_tf.serving.export import export_model

__all__ = ["export_model"]
