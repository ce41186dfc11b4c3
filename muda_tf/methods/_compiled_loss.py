"""Calling the loss that was passed to `compile`, on class indices and logits."""

from typing import Any

import keras
import tensorflow as tf

from muda_tf.uncertainty import softmax


def convert_loss_arguments(
    loss: Any, labels: tf.Tensor, logits: tf.Tensor, classifier_outputs_logits: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return y_true and y_pred as a Keras cross-entropy expects. Other losses get C's outputs."""
    loss = keras.losses.get(loss)
    is_object = isinstance(loss, keras.Loss)
    name = getattr(type(loss) if is_object else loss, "__name__", "").lower()
    expects_logits = classifier_outputs_logits
    if is_object:
        expects_logits = loss.get_config().get("from_logits", expects_logits)
    elif name.endswith("categorical_crossentropy"):
        expects_logits = False
    if name.startswith("categorical"):
        labels = tf.one_hot(tf.cast(tf.reshape(labels, [-1]), tf.int32), logits.shape[-1])
    return labels, tf.cast(logits, tf.float32) if expects_logits else softmax(logits)


def compute_mean_loss(
    loss: Any, labels: tf.Tensor, scores: tf.Tensor, weights: tf.Tensor | None
) -> tf.Tensor:
    """Return the mean over this replica's batch. `Loss.__call__` would divide by the replicas."""
    loss = keras.losses.get(loss)
    values = loss.call(labels, scores) if isinstance(loss, keras.Loss) else loss(labels, scores)
    if weights is not None:
        values *= tf.cast(tf.reshape(weights, [-1]), values.dtype)
    return tf.reduce_mean(values)
