"""MUDA: J. Lee and G. Lee, "Model Uncertainty for Unsupervised Domain Adaptation", ICIP 2020."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from muda_tf.errors import UserError
from muda_tf.mc_dropout import disable_dropout, has_dropout
from muda_tf.methods._class_prior import compute_prior_loss, estimate_class_prior
from muda_tf.methods._sampling import split_deterministic_prefix
from muda_tf.methods.base import Logs, Method
from muda_tf.storage.migrations import migrate_muda_config
from muda_tf.uncertainty import compute_divergence_loss, entropy, softmax

_PRIOR_SAMPLE_SIZE = 2048


@keras.saving.register_keras_serializable("muda_tf")
class MUDA(Method):
    """Adapts F by minimising the MC-dropout uncertainty on the target.

    The paper's loss has `sharpening=0`, `mix_weight=0` and `joint_statistics=False`.

    Args:
        feature_extractor: F, any Keras model.
        classifier: C, any Keras model from F's output to logits or a softmax.
        mc_samples: M, the number of dropout samples for each target input.
        feature_passes: The number of passes through F that the M samples share. M is the paper's
            literal estimator, and is always used if C has no dropout. Each target view has at
            least one pass.
        sharpening: The weight of the mean prediction's entropy, relative to L_div.
        mix_weight: The weight of the KL divergence of the predicted class distribution from the
            class prior `class_mix`, which `fit` estimates before its first step.
        source_dropout: Whether L_cls has dropout on while adapting, as in Algorithm 1. The
            authors' code has it off. With `joint_statistics`, F keeps its dropout, since one pass
            serves both domains.
        **kwargs: The arguments of `Method`.

    Raises:
        UserError: If `feature_passes` is out of range, or neither F nor C has dropout.
    """

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        mc_samples: int = 10,
        feature_passes: int = 1,
        sharpening: float = 0.2,
        mix_weight: float = 1.0,
        joint_statistics: bool = True,
        source_dropout: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            feature_extractor, classifier, mc_samples, joint_statistics=joint_statistics, **kwargs
        )
        if not 1 <= feature_passes <= mc_samples:
            raise UserError(
                f"`feature_passes` must be from 1 to mc_samples={mc_samples}. "
                f"Received: feature_passes={feature_passes}."
            )
        self.feature_passes = feature_passes
        self.sharpening = sharpening
        self.mix_weight = mix_weight
        self.source_dropout = source_dropout
        if feature_extractor.built and classifier.built:
            self._require_dropout()

    def build(self, input_shape: Any) -> None:
        if self.mix_weight:
            class_count = self.trace(input_shape)[1].shape[-1]
            uniform = keras.initializers.Constant(1 / class_count)
            self.class_mix = self.add_weight(
                [class_count], uniform, "float32", trainable=False, autocast=False, name="class_mix"
            )

    def inspect_target(self, batches: tf.data.Dataset) -> None:
        """Estimate `class_mix` from the unadapted model's predictions on the first batches."""
        if not self.mix_weight:
            return

        @tf.function(autograph=False)
        def predict_probabilities(view: Any) -> tf.Tensor:
            return softmax(self.convert_to_logits(self(view)))

        predictions: list[list[tf.Tensor]] = []
        for _, views, *_ in batches:
            predictions.append([predict_probabilities(view) for view in views])
            if len(predictions) * len(predictions[0][0]) >= _PRIOR_SAMPLE_SIZE:
                break
        class_count = self.class_mix.shape[0]  # With several heads, an input has several rows.
        by_view = zip(*predictions, strict=True)
        views = [np.concatenate(view).reshape(-1, class_count) for view in by_view]
        self.class_mix.assign(estimate_class_prior(views))

    def train_step(self, data: Any, *, dispatch: bool = True) -> Logs:
        """One iteration of Algorithm 1: update C on L_cls, then update F on L_cls + L_div.

        With `dispatch`, a pre-training batch goes to `pretrain_step` instead, and any other batch
        to `adaptation_step` if a subclass overrides that.
        """
        if dispatch and self._has_other_step(data):
            return super().train_step(data)

        # 1. Draw a source and a target batch. F runs once, since updating C does not change it.
        source_x, source_y, target_views = self.begin_step(data)
        with tf.GradientTape() as feature_tape:
            source_features, *target_features = self._extract_domains(source_x, target_views)

            # 2. Update C on L_cls.
            with feature_tape.stop_recording():
                with tf.GradientTape() as classifier_tape, self._apply_source_dropout():
                    classifier_loss, _ = self.compute_source_loss(source_features, source_y)
                self.update_classifier(classifier_tape, classifier_loss)

            # 3. Update F on L_cls + L_div, both computed with the updated C.
            with self._apply_source_dropout():
                source_loss, source_logits = self.compute_source_loss(source_features, source_y)
            divergence, target_loss = self.target_losses(target_features, *data[2:])
            loss = source_loss + self.compute_adaptation_weight() * target_loss
        self.update_features(feature_tape, loss)
        return self.end_step(source_y, source_logits, source_loss, divergence)

    def adaptation_step(self, data: Any) -> Logs:
        """The step of `train_step`, for an override to call through `super()`."""
        return MUDA.train_step(self, data, dispatch=False)

    def target_losses(
        self, passes: Sequence[tf.Tensor], hypothesis: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return L_div and the total target loss, from F's output in each pass over one batch.

        `hypothesis`, a batch's optional third element, is another model's class probabilities. It
        joins the dropout samples, so that L_div also measures the disagreement with that model.
        """
        samples = self._sample_classifier(passes)
        if hypothesis is not None:
            samples = tf.concat([samples, tf.reshape(hypothesis, [1, -1, samples.shape[-1]])], 0)
        loss = divergence = compute_divergence_loss(samples)
        mean = tf.reduce_mean(samples, axis=0)
        if self.sharpening:  # Uniform predictions would minimise L_div alone.
            loss += self.sharpening * tf.reduce_mean(entropy(mean))
        if self.mix_weight:  # Collapse to one class would minimise both terms above.
            loss += self.mix_weight * compute_prior_loss(mean, self.class_mix)
        return divergence, loss

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(migrate_muda_config(config))

    def sample_probabilities(self, inputs: Any) -> tf.Tensor:
        """Return M x N x K samples. Unlike in training, an F with dropout runs M times."""
        self._require_dropout()
        if has_dropout(self.feature_extractor):
            return super().sample_probabilities(inputs)
        return self._sample_classifier(self.extract_features(inputs))

    def _has_other_step(self, data: Any) -> bool:
        return not data[1] or type(self).adaptation_step is not MUDA.adaptation_step

    def _extract_domains(self, source_x: Any, target_views: Sequence[Any]) -> list[tf.Tensor]:
        """Return F's output for the source, followed by that of each pass over the target."""
        pass_inputs = self._list_pass_inputs(target_views)
        if self.joint_statistics:
            return self.extract_features(source_x, *pass_inputs)
        with self._apply_source_dropout():
            source_features = self.extract_features(source_x)
        return source_features + self.extract_features(*pass_inputs)

    def _apply_source_dropout(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.source_dropout else disable_dropout(self)

    def _list_pass_inputs(self, views: Sequence[Any]) -> list[Any]:
        """Return the input of each pass through F."""
        self._require_dropout()  # Subclassed models may create their layers in `build`.
        count = self.feature_passes if has_dropout(self.classifier) else self.mc_samples
        return list(itertools.islice(itertools.cycle(views), max(count, len(views))))

    def _sample_classifier(self, passes: Sequence[tf.Tensor]) -> tf.Tensor:
        """Return M x N x K samples, from one call of C on M copies of the features."""
        count = max(self.mc_samples, len(passes))
        call_prefix, call_suffix = split_deterministic_prefix(self.classifier)
        hidden = tf.split(call_prefix(tf.concat(passes, axis=0)), len(passes))
        outputs = call_suffix(tf.concat([hidden[i % len(hidden)] for i in range(count)], axis=0))
        return softmax(self.convert_to_logits(tf.reshape(outputs, [count, -1, outputs.shape[-1]])))

    def _require_dropout(self) -> None:
        if not has_dropout(self.feature_extractor) and not has_dropout(self.classifier):
            raise UserError(
                "MUDA needs dropout in `feature_extractor` or `classifier`, or L_div is always "
                "zero. Add a keras.layers.Dropout to the classifier."
            )
