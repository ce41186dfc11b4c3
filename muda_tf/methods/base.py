"""The base class of every adaptation method."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from muda_tf import mc_dropout
from muda_tf.data.pretraining import (
    attach_sample_weights,
    create_pretraining_batches,
    split_validation_arrays,
)
from muda_tf.errors import UserError
from muda_tf.keras_internals import SelfBuildingModel
from muda_tf.layers.hooks import list_layers
from muda_tf.mc_prediction import are_logits
from muda_tf.methods._compiled_loss import compute_mean_loss, convert_loss_arguments
from muda_tf.uncertainty import compute_moments, compute_uncertainty, softmax

type Logs = dict[str, tf.Tensor]
# The range of every random layer's seed counter that is reserved for one step on one replica.
_DRAWS_PER_STEP = 256
_DEFAULT_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class Method(SelfBuildingModel):
    """A feature extractor F and a classifier C, each with its own optimiser.

    A subclass implements `adaptation_step`, which calls `begin_step` first and `end_step` last. One
    that overrides `train_step` also receives pre-training batches. Evaluation, export and the
    report use only `inference_model`.

    Args:
        feature_extractor: F.
        classifier: C, which outputs logits or a softmax.
        mc_samples: M, the number of dropout samples for each input.
        weight: The weight of the adaptation loss, relative to the classification loss.
        warmup_steps: The number of steps over which `weight` rises linearly from zero.
        joint_statistics: Whether both domains pass through F as one batch, so that BatchNorm
            applies the same statistics to both, as it does in inference. If False, or if their
            input shapes differ, each domain is normalised separately.

    Raises:
        UserError: If `mc_samples` is less than 2.
    """

    is_source_free = False

    def __init__(
        self,
        feature_extractor: keras.Model,
        classifier: keras.Model,
        mc_samples: int = 10,
        weight: float = 1.0,
        warmup_steps: int = 0,
        joint_statistics: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if mc_samples < 2:
            raise UserError(
                f"`mc_samples` must be >= 2 to give a variance. Received: mc_samples={mc_samples}."
            )
        self.feature_extractor = feature_extractor
        self.classifier = classifier
        self.mc_samples = mc_samples
        self.weight = weight
        self.warmup_steps = warmup_steps
        self.joint_statistics = joint_statistics
        self.pretrain_steps_done = self._add_counter("pretrain_steps_done")
        self.steps_done = self._add_counter("steps_done")
        self.adaptation_loss = keras.metrics.Mean(name="adaptation_loss")
        self.loss: Any = _DEFAULT_LOSS
        self._outputs_logits: bool | None = None  # Detected on the first batch.
        self.jit_compile = False  # For `predict` before `compile`.

    def _add_counter(self, name: str) -> keras.Variable:
        return self.add_weight((), "zeros", "int64", trainable=False, aggregation="none", name=name)

    # Inference.

    def call(self, inputs: Any, training: bool = False) -> tf.Tensor:
        return self.classifier(self.feature_extractor(inputs, training=training), training=training)

    def inference_model(self) -> keras.Sequential:
        """Return F and C as a `Sequential` that shares this model's weights."""
        return keras.Sequential([self.feature_extractor, self.classifier])

    def sample_probabilities(self, inputs: Any) -> tf.Tensor:
        """Return M x N x K softmax vectors, with dropout on."""
        outputs = [self(inputs, training=True) for _ in range(self.mc_samples)]
        return softmax(self.convert_to_logits(tf.stack(outputs)))

    def predict_with_uncertainty(
        self, inputs: Any, batch_size: int = 128, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict with dropout on and BatchNorm in inference mode.

        Args:
            inputs: An array, or a `tf.data.Dataset` of batches.
            batch_size: The batch size for an array.
            seed: The seed of the dropout masks.

        Returns:
            The N x K mean probabilities, and the N uncertainties of `compute_uncertainty`.
        """
        if not isinstance(inputs, tf.data.Dataset):
            inputs = tf.data.Dataset.from_tensor_slices(inputs).batch(batch_size)
        self._build_from_batches(
            inputs, lambda batch: keras.utils.unpack_x_y_sample_weight(batch)[0]
        )

        @tf.function(reduce_retracing=True)
        def predict_batch(index: tf.Tensor, batch: Any) -> tuple[tf.Tensor, tf.Tensor]:
            with mc_dropout.enable_dropout_sampling(self, seed + index * _DRAWS_PER_STEP):
                samples = self.sample_probabilities(keras.utils.unpack_x_y_sample_weight(batch)[0])
            return compute_moments(samples)[0], compute_uncertainty(samples)

        results = [predict_batch(*batch) for batch in inputs.enumerate()]
        means, uncertainties = zip(*results, strict=True)
        return np.concatenate(means), np.concatenate(uncertainties)

    # Training.

    def compile(
        self,
        feature_optimizer: keras.Optimizer | str = "adam",
        classifier_optimizer: keras.Optimizer | str = "adam",
        **kwargs: Any,
    ) -> None:
        """Configure the model for training.

        Args:
            feature_optimizer: The optimiser of F.
            classifier_optimizer: The optimiser of C, and of any head that the method adds.
            **kwargs: The arguments of `keras.Model.compile`. `loss` is the source loss, by default
                cross-entropy. `jit_compile` defaults to False, because Keras's "auto" enables XLA
                on one GPU, but neither on a CPU nor under a distribution strategy.

        Raises:
            UserError: If both optimisers are the same object.
        """
        if feature_optimizer is classifier_optimizer and not isinstance(feature_optimizer, str):
            raise UserError(
                "`feature_optimizer` and `classifier_optimizer` must be different objects. "
                f"Received one {type(feature_optimizer).__name__} for both."
            )
        kwargs["loss"] = kwargs.get("loss") or _DEFAULT_LOSS
        kwargs.setdefault("metrics", ["accuracy"])
        kwargs.setdefault("jit_compile", False)
        super().compile(optimizer=self._add_loss_scaling(feature_optimizer), **kwargs)
        self.classifier_optimizer = self._add_loss_scaling(classifier_optimizer)

    def _add_loss_scaling(self, optimizer: keras.Optimizer | str) -> keras.Optimizer:
        optimizer = keras.optimizers.get(optimizer)
        is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        layers = list_layers(self)
        if not is_scaled and any(layer.compute_dtype == "float16" for layer in layers):
            return keras.optimizers.LossScaleOptimizer(optimizer)
        return optimizer

    @property
    def feature_optimizer(self) -> keras.Optimizer:
        return self.optimizer

    def get_feature_variables(self) -> list[keras.Variable]:
        """Return the variables that `feature_optimizer` updates."""
        return self.feature_extractor.trainable_variables

    def get_classifier_variables(self) -> list[keras.Variable]:
        """Return the variables that `classifier_optimizer` updates: all other trainable ones."""
        feature_ids = {id(variable) for variable in self.get_feature_variables()}
        return [v for v in self.trainable_variables if id(v) not in feature_ids]

    def build_optimizers(self) -> None:
        """Create both optimisers' state, so that it can be saved or restored."""
        with self.distribute_strategy.scope():
            if not self.feature_optimizer.built:
                self.feature_optimizer.build(self.get_feature_variables())
            if not self.classifier_optimizer.built:
                self.classifier_optimizer.build(self.get_classifier_variables())

    def fit(self, x: tf.data.Dataset, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Adapt to the target. The other arguments and the result are those of `keras.Model.fit`.

        Args:
            x: The batches of `muda_tf.data.pair_domains`, or of `target_alone` for a source-free
                method.

        Raises:
            UserError: If `x` has another structure, `steps_per_epoch` is missing, an argument of
                `pretrain` is passed, or the model is not compiled.
        """
        spec = getattr(x, "element_spec", None)
        if not (isinstance(spec, tuple) and len(spec) in (2, 3) and isinstance(spec[0], tuple)):
            raise UserError(
                "`x` must be the dataset of muda_tf.data.pair_domains(source, target). "
                f"Received: {type(x).__name__ if spec is None else spec}."
            )
        if x.cardinality() == tf.data.INFINITE_CARDINALITY and not kwargs.get("steps_per_epoch"):
            raise UserError("`steps_per_epoch` is required, because the dataset `x` is infinite.")
        for name in ("class_weight", "sample_weight", "validation_split"):
            if kwargs.get(name) is not None and np.any(kwargs[name]):
                raise UserError(f"`{name}` is an argument of `pretrain`, and not of `fit`.")
        if not (spec[0] or self.is_source_free):
            raise UserError(
                f"{type(self).__name__} needs a source, and `x` has none. Use SourceFreeMUDA."
            )
        if not self.compiled:
            raise UserError("Call compile(feature_optimizer=..., classifier_optimizer=...) first.")
        self._build_from_batches(x, lambda batch: batch[0][0] if batch[0] else batch[1][0])
        self._build_metrics(spec[0] or (spec[1][0], tf.TensorSpec([None], tf.int64)))
        self.build_optimizers()
        if self.steps_done.numpy() == 0:
            self.before_adapting()
            if spec[1]:
                self.inspect_target(x)
        return super().fit(x, *args, **{"shuffle": False, **kwargs})

    def before_adapting(self) -> None:
        """A hook that `fit` calls on the built model if `steps_done` is 0."""

    def inspect_target(self, batches: tf.data.Dataset) -> None:
        """A hook that `fit` calls with its dataset, before the first adaptation step."""

    def pretrain(
        self,
        source: Any,
        batch_size: int = 128,
        *,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        validation_split: float = 0.0,
        shuffle: bool = True,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Train F and C on the source alone (Algorithm 1, line 1).

        The other arguments and the result are those of `keras.Model.fit`.

        Args:
            source: Arrays (x, y) or (x, y, weights), or a `tf.data.Dataset` of them, batched or
                not. y is the class index.

        Raises:
            UserError: If `source` has another structure, or an argument does not apply to it.
        """
        source = attach_sample_weights(source, sample_weight)
        if validation_split and kwargs.get("validation_data") is None:
            source, kwargs["validation_data"] = split_validation_arrays(source, validation_split)
        replicas = self.distribute_strategy.num_replicas_in_sync
        batches = create_pretraining_batches(source, batch_size, shuffle, class_weight, replicas)
        if kwargs.get("steps_per_epoch"):
            batches = batches.repeat()
        return self.fit(batches.map(lambda *labelled: (labelled, ())), **kwargs)

    def _build_from_batches(
        self, batches: tf.data.Dataset, get_inputs: Callable[[Any], Any]
    ) -> None:
        """Call the model on two inputs, which builds it and detects whether C outputs logits."""
        if self._outputs_logits is None:
            first_inputs = get_inputs(next(iter(batches)))
            inputs = keras.tree.map_structure(lambda part: part[:2], first_inputs)
            with self.distribute_strategy.scope():
                self._outputs_logits = are_logits(self(inputs))

    def _build_metrics(self, source_spec: Any) -> None:
        """Build eagerly: creating variables in the traced step can fail on several replicas."""
        inputs, labels = keras.tree.map_structure(
            lambda spec: keras.KerasTensor(spec.shape, spec.dtype.name), source_spec[:2]
        )
        for metric in self.metrics:
            if metric.name == "compile_metrics" and not metric.built:
                with self.distribute_strategy.scope():
                    metric.build(labels, self.compute_output_spec(inputs))

    def trace(self, input_shape: Any) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        """Return symbolic features and logits, from which `build` can size a subclass's layers."""
        inputs = keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor((None, *shape[1:])), input_shape
        )
        features = self.feature_extractor(inputs)
        return features, self.classifier(features)

    def train_step(self, data: Any) -> Logs:
        """Dispatch to `adaptation_step`, or to `pretrain_step` if there are no target views."""
        return self.adaptation_step(data) if data[1] else self.pretrain_step(data)

    def adaptation_step(self, data: Any) -> Logs:
        """Train on one batch `((source_x, source_y), target_views)`, and return the logs."""
        raise NotImplementedError

    def pretrain_step(self, data: Any) -> Logs:
        """Update F and C on L_cls, and return the logs."""
        source_x, source_y, _ = self.begin_step(data)
        _, _, weights = keras.utils.unpack_x_y_sample_weight(data[0])
        with tf.GradientTape(persistent=True) as tape:
            loss, logits = self.compute_pretraining_loss(source_x, source_y, weights)
        self.update_both(tape, loss)
        return self.end_step(source_y, logits, loss, weights=weights)

    def compute_pretraining_loss(
        self, source_x: Any, source_y: tf.Tensor, weights: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return L_cls and the logits of a source batch."""
        features = self.feature_extractor(source_x, training=True)
        return self.compute_source_loss(features, source_y, weights)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *args: Any, **kwargs: Any
    ) -> tf.Tensor:
        """Return the loss that `evaluate` reports, which is the L_cls of training."""
        if self._outputs_logits is not None:
            logits = self.convert_to_logits(y_pred)
            y, y_pred = convert_loss_arguments(self.loss, y, logits, self._outputs_logits)
        return super().compute_loss(x, y, y_pred, *args, **kwargs)

    def get_metrics_result(self) -> Logs:
        """Return the metrics that `evaluate` reports, which exclude the adaptation loss."""
        results = super().get_metrics_result()
        del results[self.adaptation_loss.name]
        return results

    # The components of a step.

    def begin_step(self, data: Any) -> tuple[Any, tf.Tensor, tuple[Any, ...]]:
        """Seed dropout for this step and replica; return source x, y and the target's views.

        Without this, all replicas draw the same masks, and a resumed run draws different ones.
        """
        context = tf.distribute.get_replica_context()
        stream = (self.pretrain_steps_done + self.steps_done) * context.num_replicas_in_sync
        counter = (stream + tf.cast(context.replica_id_in_sync_group, tf.int64)) * _DRAWS_PER_STEP
        for state in mc_dropout.get_seed_states(self):
            state.assign(tf.stack([state[0], counter]))
        source, target_views = data[:2]
        source_x, source_y = source[:2] if source else (None, None)
        return source_x, source_y, target_views

    def extract_features(self, *batches: Any) -> list[tf.Tensor]:
        """Return F's output for each batch, in training mode."""
        if not (self.joint_statistics and _can_concatenate(batches)):
            return [self.feature_extractor(batch, training=True) for batch in batches]
        concatenated = keras.tree.map_structure(lambda *parts: tf.concat(parts, axis=0), *batches)
        sizes = [keras.ops.shape(keras.tree.flatten(batch)[0])[0] for batch in batches]
        return tf.split(self.feature_extractor(concatenated, training=True), sizes)

    def convert_to_logits(self, outputs: tf.Tensor) -> tf.Tensor:
        """Return C's outputs as float32 logits: their logarithm, if C ends in a softmax."""
        outputs = tf.cast(outputs, tf.float32)
        return tf.math.log(outputs + 1e-30) if self._outputs_logits is False else outputs

    def compute_classification_loss(
        self, labels: tf.Tensor, logits: tf.Tensor, weights: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Return the batch mean of the loss that was passed to `compile`."""
        arguments = convert_loss_arguments(
            self.loss, labels, logits, self._outputs_logits is not False
        )
        return compute_mean_loss(self.loss, *arguments, weights)

    def compute_source_loss(
        self, features: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return L_cls plus the regularisation losses of F and C, and the logits."""
        logits = self.convert_to_logits(self.classifier(features, training=True))
        loss = self.compute_classification_loss(labels, logits, weights)
        return loss + sum_regularization_losses(self.feature_extractor, self.classifier), logits

    def compute_adaptation_weight(self) -> tf.Tensor:
        """Return `weight`, scaled by the progress through `warmup_steps`."""
        progress = tf.cast(self.steps_done + 1, tf.float32) / max(self.warmup_steps, 1)
        return self.weight * tf.minimum(progress, 1.0)

    def update_features(self, tape: tf.GradientTape, loss: tf.Tensor) -> None:
        """Take one step of `feature_optimizer` on `loss`."""
        _apply_gradients(self.feature_optimizer, tape, loss, self.get_feature_variables())

    def update_classifier(self, tape: tf.GradientTape, loss: tf.Tensor) -> None:
        """Take one step of `classifier_optimizer` on `loss`."""
        _apply_gradients(self.classifier_optimizer, tape, loss, self.get_classifier_variables())

    def update_both(self, tape: tf.GradientTape, loss: tf.Tensor) -> None:
        """Update F and C on one loss, from a persistent tape."""
        self.update_features(tape, loss)
        self.update_classifier(tape, loss)

    def end_step(
        self,
        source_y: tf.Tensor | None,
        source_logits: tf.Tensor | None,
        source_loss: tf.Tensor,
        adaptation_loss: tf.Tensor | None = None,
        weights: tf.Tensor | None = None,
    ) -> Logs:
        """Increment the step counter and return the logs. Pre-training omits `adaptation_loss`."""
        loss_tracker = next(metric for metric in self.metrics if metric.name == "loss")
        loss_tracker.update_state(source_loss)
        if source_y is None:
            logs = {"loss": loss_tracker.result()}
        else:
            outputs = softmax(source_logits) if self._outputs_logits is False else source_logits
            logs = self.compute_metrics(None, source_y, outputs, weights)
        if adaptation_loss is None:
            self.pretrain_steps_done.assign_add(1)
        else:
            self.steps_done.assign_add(1)
            self.adaptation_loss.update_state(adaptation_loss)
            logs[self.adaptation_loss.name] = self.adaptation_loss.result()
        if isinstance(self.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy):
            # Keras averages the workers' logs along their first axis.
            return {name: value[None] for name, value in logs.items()}
        return logs

    # Saving.

    def get_config(self) -> dict[str, Any]:
        """Return every constructor argument, read from the attribute of the same name."""
        names = {
            name: None
            for owner in type(self).__mro__
            if issubclass(owner, Method)
            for name, parameter in inspect.signature(owner).parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        config = {name: getattr(self, name) for name in [*names, "name", "trainable"]}
        return keras.saving.serialize_keras_object({**config, "dtype": self.dtype_policy.name})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))

    def get_compile_config(self) -> dict[str, Any] | None:
        if not self.compiled:
            return None
        config = dict(super().get_compile_config())
        config["feature_optimizer"] = config.pop("optimizer")
        config["classifier_optimizer"] = keras.optimizers.serialize(self.classifier_optimizer)
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built:
            self.build_optimizers()


def _can_concatenate(batches: Sequence[Any]) -> bool:
    shapes = [[part.shape[1:] for part in keras.tree.flatten(batch)] for batch in batches]
    is_static = all(shape.is_fully_defined() for shape in map(tf.TensorShape, shapes[0]))
    return is_static and all(shape == shapes[0] for shape in shapes)


def sum_regularization_losses(*models: keras.Model) -> tf.Tensor | float:
    """Return the sum of the models' `losses`, in float32."""
    return sum(tf.cast(loss, tf.float32) for model in models for loss in model.losses)


def _apply_gradients(
    optimizer: keras.Optimizer,
    tape: tf.GradientTape,
    loss: tf.Tensor,
    variables: Sequence[keras.Variable],
) -> None:
    """Update the variables that `loss`, a mean over this replica's batch, depends on."""
    # Optimisers sum the replicas' gradients, and float16 requires loss scaling.
    scale = optimizer.scale_loss(tf.constant(1 / tf.distribute.get_strategy().num_replicas_in_sync))
    gradients = tape.gradient(loss, variables, output_gradients=scale) if variables else []
    pairs = [pair for pair in zip(gradients, variables, strict=True) if pair[0] is not None]
    if pairs:
        optimizer.apply_gradients(pairs)
