"""A linear classifier on standardised features, fitted in closed form."""

import dataclasses
from typing import Self

import numpy as np

from muda_tf.data.task import LabelledDomain
from muda_tf.estimators.base import Estimator
from muda_tf.estimators.ridge import compute_balanced_weights, encode_centred
from muda_tf.storage import schemas


@dataclasses.dataclass(eq=False)
class LinearProbe(Estimator):
    """Ridge regression to one-hot labels, with the classes weighted equally.

    Args:
        ridge_penalty: For features of unit variance. A strong penalty keeps the probe to the
            directions that the images of a class share.
        logit_margin: The mean lead of a source image's class over the others, in logits.
        target_weight: The total weight of the target labels, where the source's is 1.
        distilled_ridge_penalty, distilled_source_weight: The penalty, and the source's weight
            beside the pseudo-labels' 1, where a teacher has labelled the target.
    """

    ridge_penalty: float = 10.0
    logit_margin: float = 9.0
    target_weight: float = 1.0
    distilled_ridge_penalty: float = 1.0
    distilled_source_weight: float = 0.5

    schema = schemas.LINEAR_PROBE
    kernel_: np.ndarray = dataclasses.field(init=False, repr=False)
    bias_: np.ndarray = dataclasses.field(init=False, repr=False)

    def fit(
        self, source: LabelledDomain, num_classes: int, target: LabelledDomain | None = None
    ) -> Self:
        """Return the probe of the source and of the user's `target` labels, if there are any."""
        count = len(target.labels) if target else 0
        weights = 1.0, np.ones(count) * self.target_weight / max(count, 1), self.ridge_penalty
        return self._solve(source, target, num_classes, *weights, reference=source)

    def fit_to_pseudo_labels(
        self, source: LabelledDomain, num_classes: int, target: LabelledDomain, source_weight: float
    ) -> Self:
        """Return the probe that reproduces a teacher's labels of `target`.

        Its classes weigh the same, so that a dominant one does not absorb the others. The source,
        at `source_weight`, supplies those that the target has few images of.
        """
        weights = (
            source_weight * self.distilled_source_weight,
            compute_balanced_weights(target.labels),
            self.distilled_ridge_penalty,
        )
        return self._solve(source, target, num_classes, *weights, reference=target)

    def _solve(
        self,
        source: LabelledDomain,
        target: LabelledDomain | None,
        num_classes: int,
        source_weight: float,
        target_weights: np.ndarray,
        penalty: float,
        reference: LabelledDomain,
    ) -> Self:
        """Only `target` has an intercept.

        Without one, class-imbalanced target labels would bias the kernel towards their own
        appearance. The logits are scaled to `logit_margin` on `reference`.
        """
        import scipy.linalg  # Slow to import, and prediction never needs it.

        weighted = [(source, source_weight * compute_balanced_weights(source.labels))]
        if target:
            weighted.append((target, target_weights))
        gram, moments = (
            np.diag([penalty] * source.inputs.shape[1] + [target_weights.sum() or 1]),
            0.0,
        )
        for domain, weights in weighted:
            features = np.pad(domain.inputs, [(0, 0), (0, 1)], constant_values=domain is target)
            columns = features.T * weights.astype(np.float32)
            gram = gram + columns @ features
            moments = moments + columns @ encode_centred(domain.labels, num_classes)
        solution = scipy.linalg.solve(gram, moments, assume_a="pos")
        class_logits = compute_class_means(reference) @ solution[:-1] + solution[-1] * (
            reference is target
        )
        classes = np.unique(reference.labels)
        margin = class_logits[np.arange(len(classes)), classes].mean() / (1 - 1 / num_classes)
        solution = (self.logit_margin * solution / max(margin, 1e-6)).astype(np.float32)
        return self._with_fitted(kernel_=solution[:-1], bias_=solution[-1])

    def predict_logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel_ + self.bias_


def compute_class_means(domain: LabelledDomain) -> np.ndarray:
    """Return the mean input of each class that is present, in label order."""
    classes = np.unique(domain.labels)
    return np.stack([domain.inputs[domain.labels == label].mean(axis=0) for label in classes])
