"""What a few target labels say of the class prior, and of how far to trust each member."""

import numpy as np
from scipy.special import gammaln, log_softmax, softmax

from muda_tf.data.task import LabelledDomain

# In labels a class: from a prior that two labels overrule, to one that none do.
_PRIOR_STRENGTHS = np.array([0.3, 1, 3, 10, 30, 100])
# The uniform fraction of a prior, so that a label of an absent class is possible.
_PRIOR_SMOOTHING = 0.02


def update_prior(prior: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the posterior mean of the class distribution, under Dirichlet priors about `prior`.

    Each strength counts by its marginal likelihood. Labels that fit `prior` therefore leave it
    almost unchanged, where their own frequencies would add noise, and others replace it.
    """
    counts, smoothed = (
        np.bincount(labels, minlength=len(prior)),
        prior + _PRIOR_SMOOTHING / len(prior),
    )
    before = np.outer(len(prior) * _PRIOR_STRENGTHS, smoothed / smoothed.sum())
    after = before + counts

    def compute_log_beta(parameters: np.ndarray) -> np.ndarray:
        return gammaln(parameters).sum(axis=1) - gammaln(parameters.sum(axis=1))

    likelihoods = softmax(compute_log_beta(after) - compute_log_beta(before))
    return likelihoods @ (after / after.sum(axis=1, keepdims=True))


def fit_member_weights(
    logits: np.ndarray, known: LabelledDomain, prior: np.ndarray, total_weight: float
) -> np.ndarray:
    """Return the weights that maximise the labels' likelihood, under a prior of equal weights.

    Args:
        logits: M x N x K. The first member is the labels' own, with each label left out. That
            understates it, so it keeps at least an equal weight.
        known: The indices of the labelled images, and their labels.
        prior: The class distribution.
        total_weight: The sum of the equal weights.
    """
    from scipy.optimize import minimize  # Slow to import.

    equal, rows = np.full(len(logits), total_weight / len(logits)), np.arange(len(known.labels))

    def compute_loss(weights: np.ndarray) -> float:
        combined = np.tensordot(weights, logits[:, known.inputs], 1) + np.log(prior)
        likelihood = log_softmax(combined, axis=1)[rows, known.labels].sum()
        return float(np.sum((weights - equal) ** 2) - likelihood)

    bounds = [(equal[0], None), *[(0, None)] * (len(logits) - 1)]
    return minimize(compute_loss, equal, bounds=bounds).x
