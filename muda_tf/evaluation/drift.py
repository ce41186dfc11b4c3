"""Whether new images still have the distribution of the target that a model adapted to."""

import dataclasses
from typing import Any, Self

import numpy as np
from scipy import stats

from muda_tf.data.sampling import sample_indices
from muda_tf.errors import UserError
from muda_tf.estimators.neighbours import normalize_rows
from muda_tf.evaluation import near_duplicates
from muda_tf.evaluation.image_statistics import STATISTIC_NAMES
from muda_tf.evaluation.result import PredictionResult
from muda_tf.evaluation.target_sample import TargetSample

_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT = 10, 10_000
# That of each of the four tests, so that together they stay under 5%.
_SIGNIFICANCE_LEVEL = 0.01
# With thousands of images any difference is significant, so each also needs a minimum effect size.
_MIN_OUTLIER_AUROC, _MIN_TOTAL_VARIATION, _MIN_UNKNOWN_INCREASE = 0.65, 0.05, 0.025
_MIN_QUALITY_AUROC, _MAX_QUALITY_RATIO = 0.7, 0.9
_MAX_UNREADABLE_FRACTION, _MIN_UNREADABLE_COUNT = 0.05, 3
_NEIGHBOUR_COUNT, _OUTLIERS_REPORTED, _MIN_CLASS_SIZE = 5, 10, 5
_MONTE_CARLO_SAMPLES = 2000

_ADVICE = {
    "unreadable": "Many files cannot be read, and get no prediction: check what writes them.",
    "image_quality": "The images have lost sharpness or contrast: check the focus, the lens, the "
    "lighting and the compression.",
    "look": "Check the camera and the outliers, and adapt again with `muda adapt --update`; until "
    "then, accuracy may be below its estimate.",
    "class_mix": "If the new class prior is real and will last, adapt to it with --update.",
    "unknown": "Review the images that `muda predict` marks unknown; they may need a new class.",
}


@dataclasses.dataclass(frozen=True)
class DriftResult:
    """How some images differ from a run's target. The field names are the keys of the JSON output.

    Each test has `changed` and the quantities compared, and a statistical one has its `p_value`.

    Attributes:
        drifted: Whether any test found a change.
        images: The number compared.
        effective_images: The number of independent images that they are worth.
        look: The test for covariate shift. `separation` is the AUROC of the outlier scores.
        class_mix: The test for a shift of the predicted class prior.
        unknown: The test for a larger fraction of unknown images.
        image_quality: For `sharpness` and `contrast`, a test with the median `ratio` to the
            target's. None if the run stored no statistics.
        unreadable: The `share` of the files that could not be read.
        accuracy: The mean confidence `before` and `after`. Under drift it can overstate accuracy.
        most_changed: The paths, or else the indices, of the images with the highest outlier scores.
        skipped: By path, why a file could not be read.
    """

    drifted: bool
    images: int
    effective_images: int
    look: dict[str, Any]
    class_mix: dict[str, Any]
    unknown: dict[str, Any]
    image_quality: dict[str, Any] | None
    unreadable: dict[str, Any]
    accuracy: dict[str, float]
    advice: str
    most_changed: list[str | int]
    skipped: dict[str, str]


@dataclasses.dataclass(frozen=True)
class _Sample:
    """The reference or the new images. Near-duplicates share their value in `groups`."""

    probabilities: np.ndarray
    unknown: np.ndarray
    groups: np.ndarray
    outlier_scores: np.ndarray
    statistics: np.ndarray

    @property
    def classes(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1)

    @property
    def effective_count(self) -> float:
        """It has a floor, so that a covered or frozen camera is still significant."""
        count = near_duplicates.count_effective_samples(self.groups)
        return max(count, min(len(self.groups), _MIN_IMAGE_COUNT))

    def select(self, mask: np.ndarray) -> Self:
        return type(self)(*(column[mask] for column in vars(self).values()))

    def drop_unknown_minority(self) -> Self:
        """A few images of other classes are not covariate shift, but a majority is."""
        return self.select(~self.unknown) if self.unknown.mean() < 0.5 else self


def detect_drift(
    target: TargetSample, result: PredictionResult, statistics: np.ndarray | None = None
) -> DriftResult:
    """Compare new images with a run's target.

    Args:
        target: The run's stored sample.
        result: The run's predictions for the new images, with embeddings.
        statistics: Their `measure_images`, with a row for each of `result`.

    Raises:
        UserError: If either side has under 10 readable images.
    """
    rows = np.flatnonzero(result.readable)
    skipped = {path: e for path, e in zip(result.paths, result.errors, strict=True) if e}
    _require_image_counts(len(target.paths), len(rows), skipped)
    rows = rows[sample_indices(len(rows), _MAX_IMAGE_COUNT)]
    reference, new = _build_samples(target, result, rows, statistics)
    known = reference.drop_unknown_minority(), new.drop_unknown_minority()
    tests: dict[str, Any] = {
        "unreadable": _test_unreadable_fraction(result.readable),
        "image_quality": _test_image_quality(reference, new),
        "look": _test_covariate_shift(*known),
        "class_mix": _test_class_prior(*known, result.class_names),
        "unknown": _test_unknown_fraction(reference, new),
    }
    advice = [_ADVICE[name] for name, test in tests.items() if test and test["changed"]]
    before, after = (float(sample.probabilities.max(axis=1).mean()) for sample in known)
    outliers = rows[np.argsort(-new.outlier_scores)[:_OUTLIERS_REPORTED]]
    default_advice = "Check the unreadable files." if skipped else "Nothing needs to be done."
    return DriftResult(
        drifted=bool(advice),
        images=len(rows),
        effective_images=round(new.effective_count),
        **tests,
        accuracy={"before": before, "after": after},
        advice=" ".join(advice) or default_advice,
        most_changed=[result.paths[row] or int(row) for row in outliers],
        skipped=skipped,
    )


def _require_image_counts(target_count: int, new_count: int, skipped: dict[str, str]) -> None:
    for count, role in (new_count, "readable images"), (target_count, "images in the run's target"):
        if count < _MIN_IMAGE_COUNT:
            message = f"Drift needs at least {_MIN_IMAGE_COUNT} {role}, not {count}."
            for path, error in list(skipped.items())[:1]:
                message += f" {len(skipped)} files cannot be read, such as {path}: {error}."
            raise UserError(message)


def _build_samples(
    target: TargetSample, result: PredictionResult, rows: np.ndarray, statistics: np.ndarray | None
) -> tuple[_Sample, _Sample]:
    mean = target.embeddings.mean(axis=0, dtype=np.float32)
    units = [normalize_rows(x - mean) for x in (target.embeddings, result.embeddings[rows])]
    radius = near_duplicates.estimate_duplicate_radius(
        units[0], target.probabilities.argmax(axis=1)
    )
    groups = [near_duplicates.group_near_duplicates(x, radius) for x in units]
    references = units[0][np.unique(groups[0])]
    scores = [_compute_outlier_scores(x, references, radius) for x in units]
    if statistics is None or target.image_statistics is None:
        measured = [np.full((len(x), len(STATISTIC_NAMES)), np.nan) for x in units]
    else:
        measured = [target.image_statistics, statistics[rows]]
    return (
        _Sample(target.probabilities, target.unknown, groups[0], scores[0], measured[0]),
        _Sample(
            result.probabilities[rows], result.unknown[rows], groups[1], scores[1], measured[1]
        ),
    )


def _compute_outlier_scores(units: np.ndarray, references: np.ndarray, radius: float) -> np.ndarray:
    """Return a simplified local outlier factor (Breunig et al., 2000) for each unit vector.

    It is the distance to the nearest references over their own such distance, so it does not grow
    when a diffuse class becomes more frequent. References within `radius` are ignored, for the
    target's images and new ones alike; otherwise only the former would have near-duplicates.
    """
    count = min(_NEIGHBOUR_COUNT, len(references))

    def find_neighbours(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices, means = [], []
        for chunk in np.array_split(queries, len(queries) // 1000 + 1):
            distances = 1 - chunk @ references.T
            distances[distances < radius] = 2  # The largest cosine distance.
            indices.append(np.argpartition(distances, count - 1, axis=1)[:, :count].copy())
            means.append(np.take_along_axis(distances, indices[-1], axis=1).mean(axis=1))
        return np.concatenate(indices), np.concatenate(means)

    neighbours, distances = find_neighbours(units)
    return distances / find_neighbours(references)[1][neighbours].mean(axis=1)


def _compare_ranks(
    lower: np.ndarray, higher: np.ndarray, reference: _Sample, new: _Sample
) -> tuple[float, float]:
    """Return the AUROC, and the one-sided Mann-Whitney p-value at the effective sample sizes."""
    auroc = stats.mannwhitneyu(higher, lower).statistic / len(lower) / len(higher)
    standard_error = np.sqrt((1 / reference.effective_count + 1 / new.effective_count) / 12)
    return float(auroc), float(stats.norm.sf((auroc - 0.5) / standard_error))


def _test_covariate_shift(reference: _Sample, new: _Sample) -> dict[str, Any]:
    auroc, p_value = _compare_ranks(reference.outlier_scores, new.outlier_scores, reference, new)
    changed = p_value < _SIGNIFICANCE_LEVEL and auroc > _MIN_OUTLIER_AUROC
    return {"changed": changed, "p_value": p_value, "separation": auroc}


def _test_class_prior(reference: _Sample, new: _Sample, names: list[str]) -> dict[str, Any]:
    """Pearson's test with Rao and Scott's correction, by Monte Carlo since counts may be small."""
    counts = np.stack([np.bincount(s.classes, minlength=len(names)) for s in (reference, new)])
    before, after = counts / counts.sum(axis=1, keepdims=True)
    table, p_value = counts[:, counts.any(axis=0)], 1.0
    if table.shape[1] > 1:
        null = stats.random_table(table.sum(axis=1), table.sum(axis=0), seed=0)
        tables = np.concatenate([[table], null.rvs(_MONTE_CARLO_SAMPLES)])
        chi_squared = np.sum((tables - null.mean()) ** 2 / null.mean(), axis=(1, 2))
        effective_variance = 1 / reference.effective_count + 1 / new.effective_count
        design_effect = effective_variance / np.sum(1 / table.sum(axis=1))
        p_value = float(np.mean(chi_squared >= chi_squared[0] / design_effect - 1e-9))
    total_variation = np.abs(after - before).sum() / 2
    return {
        "changed": bool(p_value < _SIGNIFICANCE_LEVEL and total_variation > _MIN_TOTAL_VARIATION),
        "p_value": p_value,
        "before": dict(zip(names, before.tolist(), strict=True)),
        "after": dict(zip(names, after.tolist(), strict=True)),
    }


def _test_unknown_fraction(reference: _Sample, new: _Sample) -> dict[str, Any]:
    before, after = float(reference.unknown.mean()), float(new.unknown.mean())
    table = [
        np.round(sample.effective_count * np.array([fraction, 1 - fraction]))
        for sample, fraction in ((new, after), (reference, before))
    ]
    p_value = float(stats.fisher_exact(table, alternative="greater").pvalue)
    changed = p_value < _SIGNIFICANCE_LEVEL and after - before > _MIN_UNKNOWN_INCREASE
    return {"changed": changed, "p_value": p_value, "before": before, "after": after}


def _test_image_quality(reference: _Sample, new: _Sample) -> dict[str, Any] | None:
    """Each statistic is relative to its class's median, so a new class prior does not move it."""
    reference, new = (s.select(~np.isnan(s.statistics[:, 0])) for s in (reference, new))
    if not (len(reference.groups) and len(new.groups)):
        return None
    medians = np.tile(np.median(reference.statistics, axis=0), (new.probabilities.shape[1], 1))
    for label in np.flatnonzero(np.bincount(reference.classes) >= _MIN_CLASS_SIZE):
        medians[label] = np.median(reference.statistics[reference.classes == label], axis=0)
    before, after = ((s.statistics + 1e-3) / (medians[s.classes] + 1e-3) for s in (reference, new))
    tests = {}
    for column, name in enumerate(STATISTIC_NAMES):
        auroc, p_value = _compare_ranks(after[:, column], before[:, column], reference, new)
        ratio = float(np.median(after[:, column]) / np.median(before[:, column]))
        is_large = auroc > _MIN_QUALITY_AUROC and ratio < _MAX_QUALITY_RATIO
        changed = is_large and p_value < _SIGNIFICANCE_LEVEL / len(STATISTIC_NAMES)
        tests[name] = {"changed": changed, "p_value": p_value, "ratio": ratio}
    return {"changed": any(test["changed"] for test in tests.values()), **tests}


def _test_unreadable_fraction(is_readable: np.ndarray) -> dict[str, Any]:
    count, fraction = int(np.sum(~is_readable)), float(np.mean(~is_readable))
    changed = count >= _MIN_UNREADABLE_COUNT and fraction > _MAX_UNREADABLE_FRACTION
    return {"changed": changed, "share": fraction}
