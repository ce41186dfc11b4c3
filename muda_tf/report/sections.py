"""The report's sections, in order, with their figures and captions."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from muda_tf.evaluation.grad_cam import MissingFeatureMapError
from muda_tf.evaluation.metrics import compute_confusion_matrix
from muda_tf.figures import boundaries, classes, confidence, curves, embedding, images
from muda_tf.figures.projection import Projection, project
from muda_tf.report import tables
from muda_tf.report.explanations import compute_explanations
from muda_tf.report.report_data import ReportData


@dataclasses.dataclass(frozen=True)
class ReportFigure:
    """A figure or an animation's frames. One with a `narrow` form for phones spans the page."""

    name: str
    figure: Figure | list[Image.Image]
    caption: str
    narrow: Figure | None = None


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    text: str
    figures: list[ReportFigure]
    table: tables.Table | None = None


def build_sections(data: ReportData) -> Iterator[Section]:
    """Yield the sections for which the run has data. Those that ask for action come first."""
    with ThreadPoolExecutor(1) as pool:  # t-SNE releases the GIL, so it overlaps the other work.
        has_features = "before_source_features" in data.arrays
        projections = pool.submit(_project_stages, data) if has_features else None
        if "issue_images" in data.arrays:
            yield _build_label_issue_section(data)
        if "novel_images" in data.arrays:
            yield _build_unknown_section(data)
        if "boundary_frames" in data.arrays:
            yield _build_boundary_section(data)
        yield _build_class_section(data)
        if data.labels is not None:
            yield _build_error_section(data, data.labels)
        if "uncertain_images" in data.arrays:
            yield _build_image_section(data)
        if projections:
            yield _build_feature_section(data, projections.result())
        yield _build_training_section(data)


def _build_boundary_section(data: ReportData) -> Section:
    arrays = data.arrays
    plane = boundaries.Plane(
        arrays["boundary_grid"],
        arrays["source_points"],
        arrays["embedded_source_labels"],
        arrays["target_points"],
        data.class_names,
    )
    steps, frames = arrays["boundary_steps"].tolist(), arrays["boundary_frames"]
    # When adaptation was rejected outright, the middle panel shows what it did.
    second = "earlier" if data.selected == "earlier" else "adapted"
    panels = {
        data.titles[model]: frames[steps.index(data.metrics[model]["step"])]
        for model in ("source_only", second)
    }
    panels["MC samples"] = arrays["boundary_samples"]
    static = ReportFigure(
        "boundaries",
        boundaries.plot_boundaries(plane, panels),
        "The last panel has a boundary for each of the selected model's dropout samples.",
        narrow=boundaries.plot_boundaries(plane, panels, side_by_side=False),
    )
    animation = ReportFigure(
        "boundary_animation",
        boundaries.animate_boundary(plane, steps, frames),
        "The boundary at each saved step of adaptation.",
    )
    text = "Adaptation should move the boundary off the target points, whose labels it never sees."
    return Section("Boundary", text, [static, animation])


def _build_training_section(data: ReportData) -> Section:
    figures = []
    if data.history:
        start = data.history[-1]["step"] - data.metrics["adapted"]["step"]
        selected_step = None if data.selected == "adapted" else start + data.selected_step
        figure = curves.plot_training_curves(data.history, start, selected_step)
        figures.append(ReportFigure("training", figure, "Means over the training batches."))
    uncertainty = confidence.plot_uncertainty(data.get_predictions_by_title())
    caption = "How much the predictions for one input disagree under dropout."
    figures.append(ReportFigure("uncertainty", uncertainty, caption))
    text = (
        "The target's uncertainty should fall, and any source accuracy stay high. That alone "
        "proves nothing: a model that always predicts one class is certain too, so check the "
        "class distribution."
    )
    return Section("Training", text, figures)


def _project_stages(data: ReportData) -> dict[str, Projection]:
    arrays, projections = data.arrays, {}
    for stage in data.stages:
        # Where the run did not record it, only the baseline is certainly not aligned.
        is_aligned = bool(arrays.get(f"{stage}_is_aligned", stage == "after"))
        features = arrays[f"{stage}_source_features"], arrays[f"{stage}_target_features"]
        projections[stage] = project(*features, with_distance=not is_aligned)
    return projections


def _build_feature_section(data: ReportData, projections: dict[str, Projection]) -> Section:
    arrays, by_domain, by_class = data.arrays, [], []
    label_type = "predicted" if data.labels is None else "true"
    for stage, title in data.stages.items():
        points = projections[stage]
        figure = embedding.plot_embedding_by_domain(points, title)
        caption = f"{title}, by domain."
        if arrays.get(f"{stage}_is_aligned"):
            caption += (
                " Feature alignment gives both domains the same mean, so their proxy A-distance "
                "would be 0 by construction."
            )
        by_domain.append(ReportFigure(f"embedding_domains_{stage}", figure, caption))
        target_classes = data.get_predictions(stage).classes if data.labels is None else data.labels
        labels = arrays["embedded_source_labels"], target_classes[arrays["embedded_rows"]]
        figure = embedding.plot_embedding_by_class(points, *labels, data.class_names, title)
        caption = f"{title}, with the target coloured by its {label_type} class."
        by_class.append(ReportFigure(f"embedding_classes_{stage}", figure, caption))
    text = (
        f"A t-SNE of the features of {len(points.source)} source and {len(points.target)} target "
        "inputs. Target points should join the source cluster of their class. The proxy "
        "A-distance measures covariate shift: it is 0 when a linear classifier cannot separate the "
        "domains, and 2 when it always can. It can stay high while accuracy improves."
    )
    return Section("Features", text, by_domain + by_class)


def _build_image_section(data: ReportData) -> Section:
    arrays, names = data.arrays, data.class_names
    predictions = data.get_predictions("after").select(arrays["uncertain_rows"])
    figure = images.plot_uncertain_images(arrays["uncertain_images"], predictions, names)
    caption = "Under each: its predicted class, rank and uncertainty."
    figures = [ReportFigure("uncertain_images", figure, caption)]
    text = "The target images with the highest uncertainty under the selected model"
    try:
        figure = images.plot_grad_cam(arrays["explained_images"], compute_explanations(data), names)
    except MissingFeatureMapError:
        text += ". There is no Grad-CAM, because this network has no feature map."
    else:
        text += ", and the regions that its predictions depend on."
        caption = (
            "Grad-CAM: brighter regions raise the score of the predicted class, named below. "
            "Images whose prediction changed come first, so this is not a typical sample."
        )
        figures.append(ReportFigure("grad_cam", figure, caption))
    return Section("Images", text, figures, tables.build_uncertain_table(data, predictions))


def _build_unknown_section(data: ReportData) -> Section:
    arrays, figures = data.arrays, []
    for index, size in enumerate(arrays.get("group_sizes", ())):
        thumbnails = arrays["group_images"][arrays["group_ids"] == index]
        title = f"Group {index + 1}: {_format_count(size, 'image')}"
        figure = images.plot_unknown_group(thumbnails, title)
        caption = f"{title}. It shows {len(thumbnails)}, from the most typical to the least."
        figures.append(ReportFigure(f"unknown_group_{index + 1}", figure, caption))
    text = f"The model flags {data.metrics['unknown_share']:.1%} of the target as unknown."
    if figures:
        text += (
            " Those images are grouped by similarity; one class may span several groups. To add a "
            "class, label a few of its images with a new name, on the page from `muda suggest` or "
            "in any CSV for `--labels`. Label irrelevant images “none of these”."
        )
    figure = images.plot_novel_images(
        arrays["novel_images"], arrays["novel_novelty"], arrays["novel_unknown"]
    )
    caption = "Under each: whether the model flags it as unknown, its rank and its novelty."
    figures.append(ReportFigure("novel_images", figure, caption))
    return Section("Unknown images", text, figures, tables.build_unknown_table(data))


def _build_label_issue_section(data: ReportData) -> Section:
    arrays = data.arrays
    names = arrays["issue_labels"].tolist(), arrays["issue_suggested_labels"].tolist()
    figure = images.plot_label_issues(arrays["issue_images"], *names)
    caption = "Most suspect first. Under each: its label, then the suggested one."
    text = (
        f"{_format_count(int(arrays['issue_count']), 'source image')} may have the wrong label. "
        "Training left out these suspects, which `label_issues.csv` lists. Correct the labels that "
        "are wrong, and adapt again."
    )
    figures = [ReportFigure("label_issues", figure, caption)]
    return Section("Source labels", text, figures, tables.build_label_issue_table(data))


def _build_class_section(data: ReportData) -> Section:
    names = data.class_names
    figure = classes.plot_class_mix(data.get_class_metric("class_mix"), names)
    caption = "The fraction of the target that is assigned to each class."
    figures = [ReportFigure("class_mix", figure, caption)]
    if data.labels is not None:
        figure = classes.plot_class_accuracy(data.get_class_metric("target_class_accuracy"), names)
        caption = "A class with no labelled target input has no marker."
        figures.append(ReportFigure("class_accuracy", figure, caption))
    text = (
        "Compare the predicted class distribution with what you know of the target. A class that "
        "is far more or less frequent than you expect is a warning."
    )
    return Section("Classes", text, figures, tables.build_class_table(data))


def _build_error_section(data: ReportData, labels: np.ndarray) -> Section:
    models, figures = data.get_predictions_by_title("test"), []
    selected_title = data.titles[data.selected]
    confusion = compute_confusion_matrix(models[selected_title], labels)
    figure = classes.plot_precision_recall(confusion, data.class_names, selected_title)
    caption = (
        "Precision is the fraction of a class's predictions that are correct. Recall is the "
        "fraction of its inputs that the model finds."
    )
    precision_recall = ReportFigure("precision_recall", figure, caption)
    for stage, title in data.stages.items():
        figure = classes.plot_confusion(models[title], labels, data.class_names, title)
        caption = "The confusion matrix: errors lie off the diagonal."
        figures.append(ReportFigure(f"confusion_{stage}", figure, caption))
    caption = "Below the diagonal, a model is overconfident. Larger markers hold more predictions."
    figure = confidence.plot_reliability(models, labels)
    figures.append(ReportFigure("reliability", figure, caption))
    caption = "The accuracy after rejecting the most uncertain predictions."
    figures.append(ReportFigure("coverage", confidence.plot_coverage(models, labels), caption))
    text = f"From {len(labels):,} labelled target inputs. Their labels serve only for scoring."
    table = tables.build_precision_recall_table(confusion, data.class_names)
    return Section("Errors", text, [*figures, precision_recall], table)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
