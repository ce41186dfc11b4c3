"""The base of the callbacks that monitor a model on unlabelled inputs."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from muda_tf.data.batches import run_batches
from muda_tf.evaluation.predictions import Predictions
from muda_tf.mc_prediction import MC_SAMPLES, are_logits, compile_prediction

BatchFactory = Callable[[], Iterable[Any]]


def get_inference_model(model: keras.Model) -> keras.Model:
    """Return an adaptation method's inference model, or any other model unchanged."""
    return model.inference_model() if hasattr(model, "inference_model") else model


class TargetCallback(keras.callbacks.Callback):
    """Predicts on the target without changing a weight, a statistic or a dropout seed.

    Args:
        target: Unlabelled inputs: an array, a finite `tf.data.Dataset` of batches, or a function
            that returns a new iterable of batches at each call.
        from_logits: Whether the model gives logits. By default, outputs that are positive and sum
            to one are taken as probabilities.
        batch_size: For an array.
        mc_samples: The number of dropout samples.
    """

    def __init__(
        self,
        target: Any,
        from_logits: bool | None = None,
        batch_size: int = 128,
        mc_samples: int = MC_SAMPLES,
    ) -> None:
        super().__init__()
        self._batch_size = batch_size
        self._target = self.create_batch_factory(target)
        self._from_logits = from_logits
        self._mc_samples = mc_samples
        self._predict: Any = None

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._predict = None

    def create_batch_factory(self, inputs: Any) -> BatchFactory:
        """Accept any form of `target`, and raise `ValueError` for an infinite dataset."""
        if callable(inputs):
            return inputs
        if not isinstance(inputs, tf.data.Dataset):
            inputs = tf.data.Dataset.from_tensor_slices(inputs).batch(self._batch_size)
        if inputs.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("`target` must be a finite dataset. Limit it with take().")
        return lambda: inputs

    def predict(self, batches: BatchFactory | None = None) -> Predictions:
        """Return the predictions on `batches`, or by default on the target."""
        return Predictions.from_outputs(
            run_batches(self._predict_batch, (batches or self._target)())
        )

    def _predict_batch(self, batch: Any) -> dict[str, tf.Tensor]:
        if self._predict is None:
            outputs = self.model(self._unpack_inputs(batch), training=False)
            from_logits = are_logits(outputs) if self._from_logits is None else self._from_logits
            options = {"from_logits": from_logits, "mc_samples": self._mc_samples}
            self._predict = compile_prediction(get_inference_model(self.model), **options)
        outputs = self._predict(self._unpack_inputs(batch))
        return {name: outputs[name] for name in ("probabilities", "uncertainty")}

    @staticmethod
    def _unpack_inputs(batch: Any) -> Any:
        return keras.utils.unpack_x_y_sample_weight(batch)[0]
