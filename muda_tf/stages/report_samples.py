"""The bounded samples in evidence.npz, so that a run's report needs no data.

STAGE is `before` or `after`, and SPLIT is `target` or the labelled `test`. The report takes its
accuracies from metrics.json instead, which scores every label.

- STAGE_SPLIT_probabilities, STAGE_SPLIT_uncertainty, test_labels: Predictions and labels.
- STAGE_source_features, STAGE_target_features, STAGE_is_aligned, embedded_source_labels,
  embedded_rows: The inputs of t-SNE. The rows index `test`, or else `target`.
- uncertain_*, explained_*, novel_*: `images`, file `names` and target `rows`. The last also has
  `novelty` and `unknown`.
- STAGE_explained_gradients: Grad-CAM's gradients at a frozen backbone's output.
- group_*: `images`, `names`, group `ids` and `sizes`.
- issue_*: `images`, `names`, `labels`, `suggested_labels`, `scores` and the total `count`.
- source_points, target_points: Two-dimensional inputs.
- boundary_*: A `grid`, `steps`, and probabilities as `frames` and `samples`.
"""

import os
from collections.abc import Sequence

import numpy as np

from muda_tf.data.batches import resize_all
from muda_tf.data.framing import Framing
from muda_tf.data.sampling import sample_indices
from muda_tf.data.task import Task, are_paths, to_path_array
from muda_tf.estimators.unknown_groups import group_unknown_images
from muda_tf.evaluation.grad_cam import compute_score_gradients
from muda_tf.mc_dropout import sample_with_shared_masks
from muda_tf.stages.checkpoint_evaluator import CheckpointEvaluator, EvaluatedCheckpoint
from muda_tf.uncertainty import softmax

type Arrays = dict[str, np.ndarray]

_MAX_SCORED, _MAX_EMBEDDED = 10_000, 300
_UNCERTAIN_IMAGE_COUNT, _EXPLAINED_IMAGE_COUNT, _NOVEL_IMAGE_COUNT = 24, 6, 12
_IMAGES_PER_GROUP, _LABEL_ISSUE_COUNT, _THUMBNAIL_SIZE = 8, 24, 160
_GRID_SIDE, _GRID_MARGIN = 80, 0.15
_FRAME_COUNT, _BOUNDARY_SAMPLE_COUNT = 30, 20


def collect_report_samples(
    task: Task,
    evaluator: CheckpointEvaluator,
    served: EvaluatedCheckpoint,
    label_issues: Sequence[tuple[str, str, str, float]] = (),
) -> Arrays:
    """Return the arrays of evidence.npz.

    Args:
        task: Not encoded.
        evaluator: That of the encoded task.
        served: The checkpoint to serve.
        label_issues: Rows of path, label, suggested label and score, most suspect first.
    """
    source, target, arrays = _select_embedded_inputs(evaluator)
    baseline, framing = evaluator.evaluate(0), served.model.framing
    for stage, checkpoint in (("before", baseline), ("after", served)):
        owner = evaluator.get_owner(checkpoint)
        source, target, _ = _select_embedded_inputs(owner)
        domains = {"source": owner.shift_source(source, checkpoint.step), "target": target}
        arrays[f"{stage}_is_aligned"] = np.array(not np.array_equal(domains["source"], source))
        for domain, inputs in domains.items():
            if len(inputs):
                features = np.clip(checkpoint.model.run_head(inputs)["features"], -6e4, 6e4)
                arrays[f"{stage}_{domain}_features"] = features.astype(np.float16)
        splits = {"target": checkpoint.target}
        if test := evaluator.predict_test(checkpoint):
            splits["test"] = test.select(sample_indices(len(test.uncertainty), _MAX_SCORED))
        for split, predictions in splits.items():
            arrays[f"{stage}_{split}_probabilities"] = predictions.probabilities
            arrays[f"{stage}_{split}_uncertainty"] = predictions.uncertainty
    if framing:
        images = task.target[evaluator.target_indices]
        arrays |= _collect_images(images, framing, baseline, served)
        arrays |= _collect_gradients(arrays["explained_rows"], baseline, served)
        arrays |= collect_unknown_groups(images, framing, served.target_outputs)
        arrays |= collect_label_issues(label_issues, framing)
    elif source.shape[1:] == (2,):
        arrays |= _collect_boundaries(source, target, evaluator, served)
    return arrays


def _select_embedded_inputs(
    evaluator: CheckpointEvaluator,
) -> tuple[np.ndarray, np.ndarray, Arrays]:
    """Return the source and target inputs for t-SNE, and the arrays that identify them."""
    task = evaluator.task
    source = task.source.select(sample_indices(len(task.source.inputs), _MAX_EMBEDDED))
    arrays = {"embedded_source_labels": source.labels}
    inputs, candidates = task.target, evaluator.target_indices
    if test := task.target_test:  # Labelled inputs can be coloured by their true class.
        inputs, candidates = test.inputs, sample_indices(len(test.inputs), _MAX_SCORED)
        arrays["test_labels"] = test.labels[candidates]
    arrays["embedded_rows"] = sample_indices(len(candidates), _MAX_EMBEDDED)
    return source.inputs, inputs[candidates[arrays["embedded_rows"]]], arrays


def _collect_images(
    target: np.ndarray, framing: Framing, baseline: EvaluatedCheckpoint, served: EvaluatedCheckpoint
) -> Arrays:
    outputs, shuffled = served.target_outputs, np.random.default_rng(0).permutation(len(target))
    is_unchanged = (baseline.target.classes == served.target.classes)[shuffled]
    groups = {
        "uncertain": np.argsort(-outputs["uncertainty"])[:_UNCERTAIN_IMAGE_COUNT],
        "explained": shuffled[np.argsort(is_unchanged, kind="stable")][:_EXPLAINED_IMAGE_COUNT],
        "novel": np.argsort(-outputs["novelty"])[:_NOVEL_IMAGE_COUNT],
    }
    arrays = {f"novel_{name}": outputs[name][groups["novel"]] for name in ("novelty", "unknown")}
    for name, indices in groups.items():
        arrays[f"{name}_rows"] = indices
        arrays |= _read_images(name, target[indices], framing)
    return arrays


def _collect_gradients(
    indices: np.ndarray, baseline: EvaluatedCheckpoint, served: EvaluatedCheckpoint
) -> Arrays:
    """If both models share an encoder, Grad-CAM needs only these gradients of their heads."""
    if served.model.encoder is None or served.model.encoder is not baseline.model.encoder:
        return {}
    return {
        f"{stage}_explained_gradients": compute_score_gradients(
            checkpoint.model.head,
            checkpoint.target_outputs["embedding"][indices],
            checkpoint.target.classes[indices],
        )
        for stage, checkpoint in (("before", baseline), ("after", served))
    }


def collect_unknown_groups(target: np.ndarray, framing: Framing, outputs: Arrays) -> Arrays:
    """Return the `group_` arrays, from the served model's `outputs` on the images `target`."""
    groups = group_unknown_images(outputs["embedding"], outputs["unknown"])
    if not groups:
        return {}
    # From the centroid to the edge, so that a mixed group looks mixed.
    positions = np.linspace(0, 1, _IMAGES_PER_GROUP, endpoint=False)
    shown = [group[np.unique((positions * len(group)).astype(int))] for group in groups]
    return {
        "group_sizes": np.array(list(map(len, groups))),
        "group_ids": np.repeat(np.arange(len(groups)), list(map(len, shown))),
        **_read_images("group", target[np.concatenate(shown)], _to_thumbnail_framing(framing)),
    }


def collect_label_issues(issues: Sequence[tuple[str, str, str, float]], framing: Framing) -> Arrays:
    """Return the `issue_` arrays, for the first rows of label_issues.csv."""
    if not issues:
        return {}
    paths, labels, suggested_labels, scores = zip(*issues[:_LABEL_ISSUE_COUNT], strict=True)
    return {
        "issue_count": np.array(len(issues)),
        "issue_labels": np.array(labels),
        "issue_suggested_labels": np.array(suggested_labels),
        "issue_scores": np.array(scores),
        **_read_images("issue", to_path_array(paths), _to_thumbnail_framing(framing)),
    }


def _to_thumbnail_framing(framing: Framing) -> Framing:
    return Framing(min(framing.size, _THUMBNAIL_SIZE), framing.channels)


def _read_images(prefix: str, inputs: np.ndarray, framing: Framing) -> Arrays:
    arrays = {f"{prefix}_images": framing.crop(resize_all(inputs, framing))}
    if are_paths(inputs):
        arrays[f"{prefix}_names"] = np.array([_shorten_path(path) for path in inputs])
    return arrays


def _shorten_path(path: str) -> str:
    """Keep the parent directory, because class directories often repeat the same file names."""
    return os.path.join(os.path.basename(os.path.dirname(path)), os.path.basename(path))


def _collect_boundaries(
    source: np.ndarray,
    target: np.ndarray,
    evaluator: CheckpointEvaluator,
    served: EvaluatedCheckpoint,
) -> Arrays:
    """Return probabilities on a grid: of each checkpoint, and of the served model's MC samples."""
    grid, all_steps = (
        _create_grid(np.concatenate([source, target])),
        evaluator.checkpoints.list_steps(),
    )
    positions = np.linspace(0, len(all_steps) - 1, _FRAME_COUNT).round().astype(int)
    points, steps = grid.reshape(-1, 2), sorted({served.step, *(all_steps[i] for i in positions)})
    frames = [softmax(evaluator.build_head(step)(points, training=False)) for step in steps]
    samples = sample_with_shared_masks(served.model.head, points, _BOUNDARY_SAMPLE_COUNT)
    return {
        "source_points": source,
        "target_points": target,
        "boundary_grid": grid,
        "boundary_steps": np.array(steps),
        "boundary_frames": np.reshape(frames, (len(steps), *grid.shape[:2], -1)),
        "boundary_samples": np.reshape(samples, (_BOUNDARY_SAMPLE_COUNT, *grid.shape[:2], -1)),
    }


def _create_grid(points: np.ndarray) -> np.ndarray:
    margin = _GRID_MARGIN * np.ptp(points, axis=0)
    axes = np.linspace(points.min(axis=0) - margin, points.max(axis=0) + margin, _GRID_SIDE)
    return np.stack(np.meshgrid(*axes.T), axis=-1).astype(np.float32)
