"""Target accuracy in per cent, from the tables of Lee and Lee (ICIP 2020).

Their Office-31 figures are from a fine-tuned ResNet-50, and VisDA's from a ResNet-101.
"""

import ast
from collections.abc import Mapping

_SMALL_TASKS = ("svhn>mnist", "signs", "mnist>usps subset", "mnist>usps", "usps>mnist")
_SMALL = {
    "SourceOnly": (67.1, 85.1, 76.7, 79.4, 63.4),
    "DANN": (71.1, 88.7, 77.1, 85.1, 73.0),
    "ADDA": (76.0, None, 89.4, None, 90.1),
    "MCD": (96.2, 94.4, 94.2, 96.5, 94.1),
    "CADA": (90.9, None, 96.4, None, 97.0),
    "GPDA": (98.2, 96.2, 96.5, 98.1, 96.4),
    "MUDA": (99.1, 98.6, 97.9, 98.5, 96.7),
}
OFFICE_PAIRS = (
    "amazon:webcam", "dslr:webcam", "webcam:dslr", "amazon:dslr", "dslr:amazon", "webcam:amazon"
)  # fmt: skip
_OFFICE = {
    "SourceOnly": (68.4, 96.7, 99.3, 68.9, 62.5, 60.7),
    "DANN": (82.0, 96.9, 99.1, 79.7, 68.2, 67.4),
    "ADDA": (86.2, 96.2, 98.4, 77.8, 69.5, 68.9),
    "JAN": (85.4, 97.4, 99.8, 84.7, 68.6, 70.0),
    "MADA": (90.0, 97.4, 99.6, 87.8, 70.3, 66.4),
    "GPDA": (83.9, 97.3, 100.0, 85.5, 72.3, 68.8),
    "MUDA": (88.2, 98.7, 99.8, 90.0, 71.2, 69.0),
}
_OFFICE_MEAN = {
    "SourceOnly": 76.1, "DANN": 82.2, "ADDA": 82.8, "JAN": 84.3, "MADA": 85.3, "GPDA": 84.6,
    "MUDA": 86.1,
}  # fmt: skip
_VISDA_MEAN = {
    "SourceOnly": 52.4,
    "DAN": 61.1,
    "DANN": 57.4,
    "MCD": 71.9,
    "GPDA": 73.3,
    "MUDA": 78.5,
}
_VISDA_MUDA = {
    "aeroplane": 92.2, "bicycle": 79.5, "bus": 80.8, "car": 70.2, "horse": 91.9, "knife": 78.5,
    "motorcycle": 90.8, "person": 81.9, "plant": 93.0, "skateboard": 62.5, "train": 88.7,
    "truck": 31.9,
}  # fmt: skip


def get_task_name(settings: Mapping[str, str]) -> str:
    """Return the name, in these tables, of the task that a config's settings describe."""
    task = settings["Recipe.task"].lstrip("@").rpartition(".")[2]
    if task != "digits":
        return task
    source, target, subset = (
        ast.literal_eval(settings[f"digits.{n}"]) for n in ("source", "target", "subset")
    )
    return f"{source}>{target}{' subset' if subset else ''}"


def get_published_accuracies(task: str, method: str) -> dict[str, float | None]:
    """Return the accuracies on a task, by the column names of a sweep's table."""
    if task == "office31":
        pairs = dict(zip(OFFICE_PAIRS, _OFFICE.get(method, ()), strict=False))
        return {**pairs, "mean": _OFFICE_MEAN.get(method)}
    if task == "visda":
        return {**(_VISDA_MUDA if method == "MUDA" else {}), "mean": _VISDA_MEAN.get(method)}
    by_task = dict(zip(_SMALL_TASKS, _SMALL.get(method, ()), strict=False))
    return {"accuracy": by_task.get(task)}
