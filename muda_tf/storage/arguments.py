"""The arguments of `adapt`, from which a later command repeats or updates the run."""

import dataclasses
import itertools
import re
import shlex
from pathlib import Path
from typing import Any, Self

from muda_tf.errors import UserError
from muda_tf.storage import schemas
from muda_tf.storage.run_directory import RunDirectory

_MODEL_FIELDS = "model", "class_names", "pixel_scale", "channel_order", "class_descriptions"


@dataclasses.dataclass(frozen=True)
class AdaptArguments:
    """The arguments of `muda_tf.adapt`, with absolute paths.

    Attributes:
        gin: Every binding, including those that `method` and `seed` stand for.
        update: The run that this one updates.
        previous_round: The run whose next labelling round this one is.
        model: The name or file of an imported model. Later commands use the run's copy of it.
        labels_add_classes: Whether a new name in `labels` is a new class, and not an unknown image.
    """

    source: list[str]
    target: list[str]
    labels: list[str] = dataclasses.field(default_factory=list)
    target_labels: str | None = None
    gin: list[str] = dataclasses.field(default_factory=list)
    update: str | None = None
    previous_targets: list[str] = dataclasses.field(default_factory=list)
    previous_labels: list[str] = dataclasses.field(default_factory=list)
    model: str | None = None
    class_names: list[str] | None = None
    pixel_scale: str | None = None
    channel_order: str | None = None
    class_descriptions: str | None = None
    labels_add_classes: bool = False
    previous_round: str | None = None

    @classmethod
    def read(cls, run: RunDirectory) -> Self:
        """Return a run's arguments, or raise `UserError` if `adapt` did not create it."""
        if not run.manifest["request"]:
            raise UserError(f"{run.path} was made from a config, and not by `muda adapt`.")
        return schemas.ARGUMENTS.load(cls, run.manifest["request"])

    def merge_previous_run(self, run: RunDirectory) -> Self:
        """Return these arguments, completed with those of the run that they update."""
        old = self.read(run)
        model = old.model and not self.model and str(run.verify_file(run.original_file).resolve())
        old = dataclasses.replace(old, model=model or None)
        return dataclasses.replace(
            self,
            source=self.source or old.source,
            gin=[*old.gin, *self.gin],
            update=str(run.path.resolve()),
            previous_targets=[str(run.path.resolve())],
            previous_labels=[str(run.path.resolve())],
            **{name: getattr(self, name) or getattr(old, name) for name in _MODEL_FIELDS},
        )

    def with_output_directory(self, run: RunDirectory | None) -> Self:
        """Return these arguments, completed with what the name and content of `run` imply."""
        if run is None:
            return self
        # A run that has started keeps its inputs, however the release that began it named them.
        stored = self.read(run) if run.has_started and run.manifest["request"] else self
        inputs = stored if stored.update == self.update else self
        return dataclasses.replace(
            self,
            previous_targets=inputs.previous_targets,
            previous_labels=inputs.previous_labels,
            previous_round=_find_previous_round(run),
        )

    def has_same_model(self, other: Self) -> bool:
        first, second = ((bool(a.model), a.pixel_scale, a.channel_order) for a in (self, other))
        return first == second

    def get_index_arguments(self) -> dict[str, Any]:
        """Return the arguments of `build_index`, or raise `UserError` if one is missing."""
        if not self.target:
            raise UserError("Give --target, the images to adapt to.")
        if not (self.source or self.model or self.class_names):
            raise UserError(
                "Give --source, the labelled images; --model, a trained classifier; or "
                "--class_names, a file with a class on each line."
            )
        if (self.pixel_scale or self.channel_order) and not self.model:
            flag = "--pixel_scale" if self.pixel_scale else "--channel_order"
            raise UserError(f"{flag} describes a --model, and none is given.")
        return {
            "sources": self.source,
            "target": self.target if len(self.target) > 1 else self.target[0],
            "previous_targets": self.previous_targets,
            "target_labels": self.target_labels,
            "labels": self.labels,
            "previous_labels": self.previous_labels,
            "class_names": self.class_names,
            "labels_add_classes": self.labels_add_classes,
            "previous_round": self.previous_round,
        }

    def format_next_command(self, run: RunDirectory, new_labels: list[Path]) -> str:
        """Return the command that also trains on `new_labels`, in a directory beside `run`."""
        labels = dict.fromkeys([*self.labels, *(str(path.resolve()) for path in new_labels)])
        flag_values: dict[str, list[Any]] = {
            "source": self.source,
            "target": self.target,
            "labels": list(labels),
            "target_labels": [self.target_labels],
            "update": [self.update],
            "model": [self.model and run.original_file.resolve()],
            "class_names": [self.class_names and run.class_names_file.resolve()],
            "pixel_scale": [self.pixel_scale],
            "channel_order": [self.channel_order],
            "class_descriptions": [self.class_descriptions],
            "gin": self.gin,
            "output_dir": [get_next_round_directory(run)],
        }
        words = ["muda", "adapt"]
        for name, values in flag_values.items():
            for value in map(str, filter(None, values)):
                # A value such as -1-1 would otherwise parse as a flag.
                words += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
        return shlex.join(words)


def get_next_round_directory(run: RunDirectory) -> Path:
    """Return the first unused path of the form RUN-roundN."""
    stem, number = _parse_round(run)
    candidates = (Path(f"{stem}-round{later}") for later in itertools.count(number + 1))
    return next(path for path in candidates if not path.exists())


def _find_previous_round(run: RunDirectory) -> str | None:
    stem, number = _parse_round(run)
    candidates = (f"{stem}-round{n}" if n > 1 else stem for n in range(number - 1, 0, -1))
    return next((path for path in candidates if RunDirectory(Path(path)).has_started), None)


def _parse_round(run: RunDirectory) -> tuple[str, int]:
    """Return the absolute path of round 1, and the number of this round."""
    path = str(run.path.resolve())
    match = re.fullmatch(r"(.*[^/\\])-round(\d{1,4})", path)
    return (match[1], int(match[2])) if match else (path, 1)
