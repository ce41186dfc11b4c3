"""What a config can name. These names reach config.gin and the manifest, so they never change."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gin
import keras

from muda_tf import data, methods, networks
from muda_tf.data.appearance_augment import refit
from muda_tf.data.embeddings import load_embedding_task
from muda_tf.data.index import build_index
from muda_tf.estimators.accuracy import AccuracyEstimator
from muda_tf.estimators.feature_alignment import FeatureAligner
from muda_tf.estimators.head_weighting import HeadWeighting
from muda_tf.estimators.label_issues import LabelIssueDetector
from muda_tf.estimators.linear_probe import LinearProbe
from muda_tf.estimators.novelty import NoveltyFilter
from muda_tf.estimators.ood_detection import OODDetector
from muda_tf.estimators.open_set import OpenSetLabeller
from muda_tf.estimators.teacher import TeacherEnsemble
from muda_tf.networks.embedding import build_embedding_network
from muda_tf.optimizers import FusedAdam
from muda_tf.paper import tasks
from muda_tf.training.distillation import Distiller
from muda_tf.training.recipe import Recipe

METHODS = {
    name: value
    for name, value in vars(methods).items()
    if inspect.isclass(value) and issubclass(value, methods.Method) and value is not methods.Method
}
# By the field of `Recipe` that holds each. Every run records their parameters.
ESTIMATORS: dict[str, type] = {
    "teacher_ensemble": TeacherEnsemble,
    "open_set_labeller": OpenSetLabeller,
    "label_issue_detector": LabelIssueDetector,
    "accuracy_estimator": AccuracyEstimator,
    "novelty_filter": NoveltyFilter,
    "feature_aligner": FeatureAligner,
    "linear_probe": LinearProbe,
    "head_weighting": HeadWeighting,
    "ood_detector": OODDetector,
    "distiller": Distiller,
}
_OPTIMIZERS = [FusedAdam, keras.optimizers.SGD, keras.optimizers.AdamW]


@dataclasses.dataclass(frozen=True)
class Factory:
    """A function or class under its config name.

    Attributes:
        renamed: Maps each setting that is not named as its Python parameter to that parameter.
    """

    function: Callable[..., Any]
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def get_parameters(self) -> dict[str, inspect.Parameter]:
        """Return the parameters that a config may set, by setting name."""
        parameters = dict(inspect.signature(self.function).parameters)
        if self.function in METHODS.values():  # Their **kwargs are the base class's parameters.
            parameters = {**inspect.signature(methods.Method).parameters, **parameters}
        if self.function in _OPTIMIZERS:  # The recipe passes the rate.
            parameters["learning_rate"] = inspect.Parameter("rate", inspect.Parameter.KEYWORD_ONLY)
        parameters.pop("kwargs", None)
        setting_names = {parameter: setting for setting, parameter in self.renamed.items()}
        return {setting_names.get(name, name): value for name, value in parameters.items()}

    def convert_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments of `function`."""
        return {self.renamed.get(name, name): value for name, value in settings.items()}


FACTORIES = {
    "Recipe": Factory(
        Recipe, {"most_source_drop": "max_source_drop", "blurred": "is_low_resolution"}
    ),
    "folders": Factory(
        build_index, {"earlier_labels": "previous_labels", "earlier_targets": "previous_targets"}
    ),
    "embeddings": Factory(load_embedding_task),
    "digits": Factory(tasks.load_digits_task, {"mix": "class_prior"}),
    "signs": Factory(tasks.load_signs_task),
    "office31": Factory(tasks.load_office31_task, {"mix": "class_prior"}),
    "visda": Factory(tasks.load_visda_task),
    "quickstart": Factory(tasks.load_quickstart_task),
    "moons": Factory(tasks.load_moons_task),
    "compact_network": Factory(networks.build_compact_network, {"lopsided": "class_imbalanced"}),
    "embedding_network": Factory(build_embedding_network),
    "finetuned_network": Factory(networks.build_finetuned_network),
    "frozen_network": Factory(networks.build_frozen_network, {"committee": "ensemble"}),
    "moons_network": Factory(networks.build_moons_network),
    "own_network": Factory(networks.build_imported_network),
    "signs_network": Factory(networks.build_signs_network),
    "svhn_network": Factory(networks.build_svhn_network),
    "usps_network": Factory(networks.build_usps_network),
    "shift": Factory(data.shift),
    "warp": Factory(data.warp, {"move": "translation"}),
    "restyle": Factory(
        data.restyle,
        {"first": "base_augment", "crowd": "add_distractors", "backdrop": "add_texture"},
    ),
    "refit": Factory(refit),
    "crop_and_flip": Factory(data.crop_and_flip),
    "resized_crop_and_flip": Factory(data.resized_crop_and_flip, {"least_area": "min_area"}),
    **{c.__name__: Factory(c) for c in [*_OPTIMIZERS, *METHODS.values(), *ESTIMATORS.values()]},
}


def _register_with_gin(name: str, factory: Factory) -> Callable[..., Any]:
    """Gin checks bindings against a signature, so it is given one with the setting names."""

    def call_factory(*args: Any, **settings: Any) -> Any:
        return factory.function(*args, **factory.convert_settings(settings))

    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(setting, kind) for setting in factory.get_parameters()]
    call_factory.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gin.external_configurable(call_factory, name, module="muda_tf")
    return call_factory


_BY_GIN_FUNCTION = {_register_with_gin(name, f): f for name, f in FACTORIES.items()}


def find_factory(gin_function: Callable[..., Any]) -> Factory:
    """Return the factory of what gin wraps, which a config's own import may have registered."""
    return _BY_GIN_FUNCTION.get(gin_function) or Factory(gin_function)
