"""Everything that a config decides about a run."""

import contextlib
import dataclasses
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from muda_tf.data.index import DatasetIndex
from muda_tf.data.pipeline import Augment
from muda_tf.data.task import Task
from muda_tf.errors import UserError
from muda_tf.estimators.accuracy import AccuracyEstimator
from muda_tf.estimators.feature_alignment import FeatureAligner
from muda_tf.estimators.head_weighting import HeadWeighting
from muda_tf.estimators.label_issues import LabelIssueDetector
from muda_tf.estimators.linear_probe import LinearProbe
from muda_tf.estimators.novelty import NoveltyFilter
from muda_tf.estimators.ood_detection import OODDetector
from muda_tf.estimators.open_set import OpenSetLabeller
from muda_tf.estimators.teacher import TeacherEnsemble
from muda_tf.methods import Method
from muda_tf.networks import Network
from muda_tf.training.distillation import Distiller

_PRECISIONS = ("auto", "float32", "mixed_bfloat16", "mixed_float16")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The settings of a run. docs/configs.md describes each."""

    task: Callable[..., Task | DatasetIndex]
    network: Callable[[list[str]], Network]
    method: Callable[..., Method]
    optimizer: Callable[..., keras.Optimizer]
    pretrain_steps: int
    steps: int
    batch_size: int
    seed: int
    learning_rate: float
    feature_rate_factor: float = 1.0
    cosine_decay: bool = False
    augment: Augment | None = None
    target_augments: list[Augment] | None = None
    neighbours: int = 0
    balance_source: bool = False
    precision: str = "float32"
    replicas: int = 0
    snapshots: int = 4
    guard: bool = True
    max_source_drop: float = 1.0
    calibrate: bool = False
    is_low_resolution: bool = False
    teacher: str | None = None
    student: str | None = None
    class_descriptions: tuple[tuple[str, str], ...] = ()
    teacher_ensemble: TeacherEnsemble = dataclasses.field(default_factory=TeacherEnsemble)
    open_set_labeller: OpenSetLabeller = dataclasses.field(default_factory=OpenSetLabeller)
    label_issue_detector: LabelIssueDetector = dataclasses.field(default_factory=LabelIssueDetector)
    accuracy_estimator: AccuracyEstimator = dataclasses.field(default_factory=AccuracyEstimator)
    novelty_filter: NoveltyFilter = dataclasses.field(default_factory=NoveltyFilter)
    max_images_per_domain: int = 0
    distiller: Distiller = dataclasses.field(default_factory=Distiller)
    feature_aligner: FeatureAligner = dataclasses.field(default_factory=FeatureAligner)
    linear_probe: LinearProbe = dataclasses.field(default_factory=LinearProbe)
    head_weighting: HeadWeighting = dataclasses.field(default_factory=HeadWeighting)
    ood_detector: OODDetector = dataclasses.field(default_factory=OODDetector)

    def __post_init__(self) -> None:
        if self.batch_size < 2:
            raise UserError(f"BATCH_SIZE must be at least 2, not {self.batch_size}.")
        if self.precision not in _PRECISIONS:
            raise UserError(f"precision must be one of {_PRECISIONS}, not {self.precision!r}.")

    def build(self, class_names: list[str], precision: str = "float32") -> tuple[Network, Method]:
        """The network and the compiled method, with the initial weights of this seed."""
        with use_seed_and_precision(self.seed, precision):
            network = self.network(class_names)
            method = self.method(network.feature_extractor, network.classifier)
            method.compile(
                self.optimizer(
                    learning_rate=self._create_learning_rate(method, self.feature_rate_factor)
                ),
                self.optimizer(learning_rate=self._create_learning_rate(method, 1.0)),
            )
            method(tf.zeros([2, *network.feature_extractor.input_shape[1:]]))
            method.build_optimizers()
        return network, method

    def _create_learning_rate(self, method: Method, factor: float) -> Any:
        """A schedule on the method's own count, since some methods update twice in a step."""
        peak = self.learning_rate * factor

        def compute_cosine_rate() -> tf.Tensor:
            progress = tf.cast(method.steps_done, tf.float32) / max(self.steps, 1)
            return peak * (1 + tf.cos(math.pi * progress)) / 2

        return compute_cosine_rate if self.cosine_decay else peak


@contextlib.contextmanager
def use_seed_and_precision(seed: int, precision: str) -> Iterator[None]:
    """Layers take their seeds and types from the process's state, which is put back afterwards."""
    python, numpy, policy = random.getstate(), np.random.get_state(), keras.config.dtype_policy()
    keras.utils.set_random_seed(seed)
    keras.config.set_dtype_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
        np.random.set_state(numpy)
        random.setstate(python)
