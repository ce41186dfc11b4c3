"""MUDA for a trained model whose source images are unavailable."""

import logging
from typing import Any

import keras
import tensorflow as tf

from muda_tf.errors import UserError
from muda_tf.mc_dropout import restrict_training_to_dropout
from muda_tf.methods._class_prior import is_dominated
from muda_tf.methods.base import Logs
from muda_tf.methods.muda import MUDA

_log = logging.getLogger(__name__)
UNCHANGED_MODEL_WARNING = (
    "The model is unchanged, because its predictions have low confidence or are concentrated in a "
    "few classes, and no labels show whether they are correct."
)


@keras.saving.register_keras_serializable("muda_tf")
class SourceFreeMUDA(MUDA):
    """MUDA's update of F alone. Instead of L_cls, the first view pseudo-labels the others.

    It takes the batches of `muda_tf.data.target_alone`, with a weak and then a strong view,
    or those of `pair_domains` if there are some labelled images, from either domain. BatchNorm
    keeps its moving statistics, because batch statistics would scatter a one-class target.
    Without labels, the probabilities tend to uniform unless `sharpening` is high.
    """

    is_source_free = True

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        mc_samples: int = 4,
        sharpening: float = 1.0,
        mix_weight: float = 2.0,
        **kwargs: Any,
    ) -> None:
        settings = {"sharpening": sharpening, "mix_weight": mix_weight, **kwargs}
        super().__init__(feature_extractor, classifier, mc_samples, **settings)
        if not self.mix_weight:
            raise UserError(
                "`mix_weight` must be > 0 to prevent collapse to one class. Received: mix_weight=0."
            )
        if not self.source_dropout:
            raise UserError("SourceFreeMUDA requires `source_dropout=True`. Received: False.")

    @property
    def is_target_dominated(self) -> bool:
        """Whether a few classes have most of the estimated class prior."""
        return bool(is_dominated(self.class_mix))

    def inspect_target(self, batches: tf.data.Dataset) -> None:
        super().inspect_target(batches)
        if not batches.element_spec[0] and self.is_target_dominated:
            _log.warning("%s Pass --source or --labels.", UNCHANGED_MODEL_WARNING)

    def adaptation_step(self, data: Any) -> Logs:
        labelled_x, labels, views = self.begin_step(data)
        batches = [*views] if labels is None else [*views, labelled_x]
        with tf.GradientTape() as tape, restrict_training_to_dropout(self):
            features = self.extract_features(*batches)
            divergence, target_loss = self.target_losses(features[: len(views)])
            target_loss += self._compute_consistency_loss(features[: len(views)])
            if labels is None:
                logits, labelled_loss = None, tf.constant(0.0)
                target_loss *= tf.cast(~is_dominated(self.class_mix), tf.float32)
            else:
                labelled_loss, logits = self.compute_source_loss(features[-1], labels)
            loss = labelled_loss + self.compute_adaptation_weight() * target_loss
        self.update_features(tape, loss)
        return self.end_step(labels, logits, loss, divergence)

    def _compute_consistency_loss(self, views: list[tf.Tensor]) -> tf.Tensor | float:
        """Return the cross-entropy of the other views against the first view's pseudo-labels."""
        first_view, *other_views = views
        labels = tf.argmax(self.classifier(first_view, training=False), axis=-1)
        return sum(self.compute_source_loss(features, labels)[0] for features in other_views)
