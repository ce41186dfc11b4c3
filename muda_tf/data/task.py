"""The data of one adaptation task. Inputs are uint8 images, float vectors or image paths."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

# The label of an image that belongs to none of the classes.
UNKNOWN = -1


@dataclasses.dataclass(frozen=True)
class LabelledDomain:
    """Inputs, each with an index into the task's class names."""

    inputs: np.ndarray
    labels: np.ndarray

    def select(self, indices: np.ndarray) -> Self:
        return dataclasses.replace(self, inputs=self.inputs[indices], labels=self.labels[indices])

    def map_inputs(self, convert: Callable[[np.ndarray], np.ndarray]) -> Self:
        return dataclasses.replace(self, inputs=convert(self.inputs))


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """All that may influence a model's weights. It has no field for scoring labels.

    Attributes:
        source: Empty when a job has no source images.
        target: Unlabelled inputs.
        target_train: Target inputs that the user labelled for training.
        ood_samples: Target inputs that the user marked as belonging to no class.
        previous_targets: Inputs of the targets of the runs that this one updates.
        is_previous_label: For each row of `target_train`, whether it is of a previous target.
    """

    class_names: list[str]
    source: LabelledDomain
    target: np.ndarray
    target_train: LabelledDomain | None = None
    ood_samples: np.ndarray | None = None
    previous_targets: np.ndarray | None = None
    is_previous_label: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Distillation:
    """What a teacher adds to `TrainingData`.

    Attributes:
        pseudo_labelled: The teacher's sample of the target, with its labels.
        probabilities: The teacher's class probabilities, extended to every row of the target.
        source_weight: From 0 to 1, a factor on the fraction of a batch that is source.
    """

    pseudo_labelled: LabelledDomain
    probabilities: np.ndarray
    source_weight: float


@dataclasses.dataclass(frozen=True)
class Task:
    """The fields of `TrainingData`, and the labelled splits that only evaluation reads.

    Attributes:
        source_validation: Source inputs held out of training.
        target_test: The scoring labels. They never train, stop or select a model.
        target_validation: Target inputs drawn at random and labelled, to estimate accuracy.
        ood_validation: The same, where the label says that the image is of no class.
        ood_test: The inputs whose scoring label is of no class.
    """

    class_names: list[str]
    source: LabelledDomain
    source_validation: LabelledDomain
    target: np.ndarray
    target_test: LabelledDomain | None
    target_train: LabelledDomain | None = None
    target_validation: LabelledDomain | None = None
    ood_samples: np.ndarray | None = None
    previous_targets: np.ndarray | None = None
    is_previous_label: np.ndarray | None = None
    ood_validation: np.ndarray | None = None
    ood_test: np.ndarray | None = None

    @property
    def training_data(self) -> TrainingData:
        return TrainingData(*(getattr(self, f.name) for f in dataclasses.fields(TrainingData)))

    def map_inputs(self, convert: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return the same task with `convert` applied to the inputs of every split."""
        target = convert(self.target)

        def convert_split(inputs: np.ndarray) -> np.ndarray:
            return target if np.array_equal(inputs, self.target) else convert(inputs)

        splits: dict[str, Any] = {
            name: split.map_inputs(convert_split)
            for name, split in vars(self).items()
            if isinstance(split, LabelledDomain)
        }
        unlabelled = "ood_samples", "ood_validation", "ood_test", "previous_targets"
        splits |= {n: convert(getattr(self, n)) for n in unlabelled if getattr(self, n) is not None}
        return dataclasses.replace(self, **splits, target=target)


def concatenate_domains(*domains: LabelledDomain) -> LabelledDomain:
    return LabelledDomain(
        np.concatenate([domain.inputs for domain in domains]),
        np.concatenate([domain.labels for domain in domains]),
    )


def are_paths(inputs: np.ndarray) -> bool:
    return inputs.dtype == object


def to_path_array(paths: Sequence[str]) -> np.ndarray:
    return np.array(paths, dtype=object)
