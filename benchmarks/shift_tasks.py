"""The tasks of shifts.py, as lists of labelled files."""

import csv
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from muda_tf.data.readers.locations import find_labelled
from muda_tf.data.sampling import sample_indices
from muda_tf.storage.files import get_cache_directory

type Rows = list[tuple[str, str]]

NO_CLASS = "none of these"
_DESCRIBED_SETS = "waste", "produce", "pacs", "aerial"


@dataclasses.dataclass(frozen=True)
class Task:
    """Without a `source`, only the class names are given.

    Attributes:
        held_out: Labelled target images that adaptation does not see.
        wrong_paths: The source images whose label was made wrong.
    """

    name: str
    source: Rows
    target: Rows
    kind: str
    held_out: Rows = dataclasses.field(default_factory=list)
    wrong_paths: frozenset[str] = frozenset()
    gin: tuple[str, ...] = ()

    @property
    def image_set(self) -> str:
        return self.name.partition("/")[0]


def list_classes(rows: Rows) -> list[str]:
    return sorted({name for _, name in rows})


def sample_rows(rows: Rows, count: int, seed: int = 0) -> Rows:
    return [rows[index] for index in sample_indices(len(rows), count, seed)]


def exclude_rows(rows: Rows, excluded: Rows) -> Rows:
    return sorted(set(rows) - set(excluded))


def filter_classes(rows: Rows, *names: str) -> Rows:
    return [row for row in rows if row[1] in names]


def read_tasks(data_dir: Path, file_name: str) -> Iterator[Task]:
    """A class-imbalanced task holds out the other classes of its target's domain."""
    root = data_dir / "shifts"
    for row in csv.DictReader((root / file_name).read_text().splitlines()):
        source, target = (find_labelled(root / row[role]) for role in ("source", "target"))
        task = Task(f"{row['source']} to {Path(row['target']).stem}", source, target, row["kind"])
        yield _hold_out_other_classes(task) if row["kind"] == "lopsided" else task


def list_shifts(data_dir: Path) -> Iterator[Task]:
    return read_tasks(data_dir, "tasks.csv")


def list_hard(data_dir: Path) -> Iterator[Task]:
    return read_tasks(data_dir, "hard_tasks.csv")


def list_office(data_dir: Path) -> Iterator[Task]:
    for pair in itertools.permutations(("amazon", "dslr", "webcam"), 2):
        source, target = (find_labelled(data_dir / "office31" / domain) for domain in pair)
        yield Task("office31/" + " to ".join(pair), source, target, "office")


def list_described(data_dir: Path) -> Iterator[Task]:
    """Two tasks of each set whose class names describe its images."""
    tasks = [*list_shifts(data_dir), *list_hard(data_dir)]
    for image_set in _DESCRIBED_SETS:
        yield from [task for task in tasks if task.image_set == image_set][:2]


def list_numbered(data_dir: Path) -> Iterator[Task]:
    """The everyday tasks, with classes c0, c1, ... Integers would take the directories' names."""
    for task in (task for task in list_hard(data_dir) if task.kind == "everyday"):
        numbers = {name: f"c{index}" for index, name in enumerate(list_classes(task.source))}
        yield _rename_classes(task, numbers)


def list_misnamed(data_dir: Path) -> Iterator[Task]:
    """The waste tasks with each class under the next one's name, and with no source in German."""
    for task in list(list_hard(data_dir))[:2]:
        names = list_classes(task.source)
        wrong = dict(zip(names, names[1:] + names[:1], strict=True))
        yield dataclasses.replace(_rename_classes(task, wrong), kind="wrong")
        german = dict(zip(names, ["Pappe", "Glas", "Metall", "Papier", "Plastik"], strict=True))
        translated = _rename_classes(task, german)
        yield dataclasses.replace(translated, name=f"{task.name}, German", source=[], kind="German")


def list_names_alone(data_dir: Path) -> Iterator[Task]:
    for image_set in _DESCRIBED_SETS:
        for domain in sorted(filter(Path.is_dir, (data_dir / "shifts" / image_set).iterdir())):
            yield Task(f"{image_set}/{domain.name}", [], find_labelled(domain), image_set)


def list_dominated(data_dir: Path) -> Iterator[Task]:
    """TrashNet to RealWaste, with each class in turn as 85% of the target."""
    task = next(list_hard(data_dir))
    for name in list_classes(task.source):
        dominant = filter_classes(task.target, name)
        others = sample_rows(exclude_rows(task.target, dominant), round(len(dominant) * 15 / 85))
        variant = Task(f"{task.name}, 85% {name}", task.source, dominant + others, "lopsided")
        yield _hold_out_other_classes(variant)


def list_halves(data_dir: Path) -> Iterator[Task]:
    """Half of each target adapts, and the other half is held out."""
    for task in list_described(data_dir):
        half = sample_rows(task.target, len(task.target) // 2)
        yield dataclasses.replace(task, target=half, held_out=exclude_rows(task.target, half))


def list_unknown(data_dir: Path) -> Iterator[Task]:
    """A third of the classes leave the source, and stay in the target."""
    for task in [*list_described(data_dir), *list(list_office(data_dir))[1:3]]:
        names = np.random.default_rng(0).permutation(list_classes(task.source)).tolist()
        yield _keep_source_classes(task, names[round(len(names) / 3) :])


def list_wrong_labels(data_dir: Path) -> Iterator[Task]:
    """7% of the source images get another class at random."""
    for task in list_described(data_dir):
        rng, names = np.random.default_rng(0), list_classes(task.source)
        wrong = dict(sample_rows(task.source, round(0.07 * len(task.source))))
        wrong = {
            p: str(rng.choice([other for other in names if other != n])) for p, n in wrong.items()
        }
        source = [(path, wrong.get(path, name)) for path, name in task.source]
        yield dataclasses.replace(task, source=source, wrong_paths=frozenset(wrong))


def list_stress(data_dir: Path) -> Iterator[Task]:
    """Conditions under which a verdict is apt to mislead."""
    tasks = list(list_described(data_dir))[::2]
    for task, other in zip(tasks, tasks[2:] + tasks[:2], strict=True):
        names, replace = list_classes(task.source), dataclasses.replace
        few = [row for name in names for row in sample_rows(filter_classes(task.source, name), 3)]
        unrelated = [(path, NO_CLASS) for path, _ in other.target]
        one_kind = [(p, NO_CLASS) for p, name in other.target if name == other.target[0][1]]
        yield replace(task, name=f"{task.name}, three a class", source=few, kind="few")
        yield replace(task, name=f"{task.name}, unrelated", target=unrelated, kind="unrelated")
        yield replace(
            task, name=f"{task.name}, one unrelated kind", target=one_kind, kind="unrelated"
        )
        yield replace(
            _keep_source_classes(task, names[1:]),
            name=f"{task.name}, a class missing",
            kind="missing",
        )


def list_blurred(data_dir: Path) -> Iterator[Task]:
    """A hundred target images, blurred and at half of their contrast."""
    for task in list(list_described(data_dir))[::2]:
        directory, target = get_cache_directory() / "blurred" / task.image_set, []
        directory.mkdir(parents=True, exist_ok=True)
        for index, (path, name) in enumerate(sample_rows(task.target, 100)):
            image = Image.open(path).convert("RGB").filter(ImageFilter.GaussianBlur(4))
            ImageEnhance.Contrast(image).enhance(0.5).save(copy := directory / f"{index}.png")
            target.append((str(copy), name))
        yield dataclasses.replace(task, target=target)


def list_resnet(data_dir: Path) -> Iterator[Task]:
    for task in list(list_described(data_dir))[::2]:
        yield dataclasses.replace(task, gin=("BACKBONE='hf://timm/resnet18.a1_in1k'",))


def _rename_classes(task: Task, names: dict[str, str]) -> Task:
    source, target = ([(p, names[n]) for p, n in rows] for rows in (task.source, task.target))
    return dataclasses.replace(task, source=source, target=target)


def _keep_source_classes(task: Task, names: list[str]) -> Task:
    target = [(path, name if name in names else NO_CLASS) for path, name in task.target]
    return dataclasses.replace(task, source=filter_classes(task.source, *names), target=target)


def _hold_out_other_classes(task: Task) -> Task:
    dominant = Counter(name for _, name in task.target).most_common(1)[0][0]
    domain = find_labelled(Path(task.target[0][0]).parents[1])
    held_out = exclude_rows(domain, task.target + filter_classes(domain, dominant))
    return dataclasses.replace(task, held_out=held_out)
