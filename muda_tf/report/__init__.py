"""A run's report, and each of its figures as a function. docs/report.md describes them."""

from muda_tf.figures.boundaries import Plane, animate_boundary, plot_boundaries
from muda_tf.figures.canvas import render_figure
from muda_tf.figures.classes import (
    plot_class_accuracy,
    plot_class_mix,
    plot_confusion,
    plot_precision_recall,
)
from muda_tf.figures.confidence import plot_coverage, plot_reliability, plot_uncertainty
from muda_tf.figures.curves import plot_training_curves
from muda_tf.figures.embedding import plot_embedding_by_class, plot_embedding_by_domain
from muda_tf.figures.images import (
    plot_grad_cam,
    plot_label_issues,
    plot_novel_images,
    plot_uncertain_images,
    plot_unknown_group,
)
from muda_tf.figures.projection import Projection, compute_proxy_a_distance, project
from muda_tf.report.page import write_report

__all__ = [
    "Plane",
    "Projection",
    "animate_boundary",
    "compute_proxy_a_distance",
    "plot_boundaries",
    "plot_class_accuracy",
    "plot_class_mix",
    "plot_confusion",
    "plot_coverage",
    "plot_embedding_by_class",
    "plot_embedding_by_domain",
    "plot_grad_cam",
    "plot_label_issues",
    "plot_novel_images",
    "plot_precision_recall",
    "plot_reliability",
    "plot_training_curves",
    "plot_uncertain_images",
    "plot_uncertainty",
    "plot_unknown_group",
    "project",
    "render_figure",
    "write_report",
]
