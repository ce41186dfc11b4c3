"""Finds source images whose label is probably wrong."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from muda_tf.data.task import LabelledDomain
from muda_tf.estimators.base import Estimator
from muda_tf.estimators.members import fit_source_classifier
from muda_tf.storage import schemas


class LabelIssue(NamedTuple):
    """A row of label_issues.csv."""

    path: str
    label: str
    suggested_label: str
    score: float


@dataclasses.dataclass(eq=False)
class LabelIssueDetector(Estimator):
    """Confident learning (Northcutt et al., JAIR 2021) on leave-one-out predictions.

    Args:
        threshold: The score above which a label is suspect. The score is the lead of the best
            other class over the given one, as a fraction of a correct label's median lead.
        ridge_penalty: That of the classifier.
        min_class_size: A smaller class cannot be predicted without its own image, so it is exempt.
        max_class_fraction: The most of a class that can be suspect. More is a hard class.

    Attributes:
        indices_: Those of the suspect images, most suspect first.
        suggested_labels_, scores_: For each of them.
    """

    threshold: float = 0.4
    ridge_penalty: float = 3.0
    min_class_size: int = 8
    max_class_fraction: float = 0.25

    schema = schemas.LABEL_ISSUE_DETECTOR
    indices_: np.ndarray = dataclasses.field(init=False, repr=False)
    suggested_labels_: np.ndarray = dataclasses.field(init=False, repr=False)
    scores_: np.ndarray = dataclasses.field(init=False, repr=False)

    def fit(self, source: LabelledDomain, num_classes: int) -> Self:
        """Return the fitted detector, from a frozen backbone's features of the source."""
        labels, rows = source.labels, np.arange(len(source.labels))
        if not len(labels):
            return self._with_fitted(indices_=rows, suggested_labels_=rows, scores_=np.zeros(0))
        logits = fit_source_classifier(source, num_classes, self.ridge_penalty).held_out
        own = logits[rows, labels]
        logits[rows, labels] = -np.inf
        leads = own - logits.max(axis=1)
        scores = -leads / (np.median(leads[leads > 0]) if (leads > 0).any() else np.inf)
        is_suspect = np.zeros(len(labels), bool)
        for label in np.flatnonzero(np.bincount(labels) >= self.min_class_size):
            members = np.flatnonzero(labels == label)
            worst = members[
                np.argsort(-scores[members])[: int(self.max_class_fraction * len(members))]
            ]
            is_suspect[worst] = scores[worst] > self.threshold
        indices = np.flatnonzero(is_suspect)[np.argsort(-scores[is_suspect])]
        return self._with_fitted(
            indices_=indices,
            suggested_labels_=logits[indices].argmax(axis=1),
            scores_=scores[indices],
        )
