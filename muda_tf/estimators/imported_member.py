"""Checks the class names and an imported model against each other, when there is no source."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from muda_tf.estimators.members import Member, compute_kappa, create_member, standardize_logits
from muda_tf.estimators.teacher import TeacherEnsemble


def are_names_descriptive(class_names: Sequence[str], has_descriptions: bool) -> bool:
    """Return False for the numbers that stand for a model's unnamed classes."""
    return has_descriptions or not all(name.isdecimal() for name in class_names)


def weigh_text_member(text: Member, imported: Member, is_descriptive: bool) -> Member:
    """Return `text`, with no weight if its names are numbers or the model contradicts them.

    Even a weak model agrees with correct names more often than chance does.
    """
    classes = (standardize_logits(member.logits).argmax(axis=1) for member in (text, imported))
    is_supported = is_descriptive and compute_kappa(*classes) > 0
    return dataclasses.replace(text, weights=text.weights * is_supported)


@dataclasses.dataclass(frozen=True)
class BackboneReference:
    """Predicts the classes of some images independently of how a model preprocesses each one.

    Attributes:
        features: An independent backbone's, for those images.
        text: The zero-shot member, if the class names are descriptive.
    """

    ensemble: TeacherEnsemble
    features: np.ndarray
    text: Member | None

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """Return the zero-shot probabilities, or else what similar images' `logits` predict."""
        if self.text:
            scores = standardize_logits(self.text.logits, centre=False)
        else:
            graph = self.ensemble.build_graph([self.features], logits.shape[1])
            regressor = graph.build_regressor(np.arange(len(logits)), self.ensemble.target_penalty)
            scores = regressor @ standardize_logits(create_member(logits).logits)
        return softmax(self.ensemble.logit_scale * scores, axis=1)
