"""The ensemble weights of the served model's heads and linear probe."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class HeadWeighting:
    """Divides the served model's output between its trained heads and its linear probe.

    Args:
        head_weight: The total weight of the heads on a balanced target. The probe gets the rest,
            to offset their overconfidence.
        full_weight_balance: The class balance below which that weight falls linearly to zero,
            because the heads split the dominant class of a class-imbalanced target.
        member_dropout_rate: The probability that a dropout sample omits a head, which turns
            their disagreement into uncertainty. The probe is never omitted.
    """

    head_weight: float = 0.7
    full_weight_balance: float = 2 / 3
    member_dropout_rate: float = 0.25

    def compute_weights(self, head_count: int, class_balance: float = 1.0) -> np.ndarray:
        """Return the weight of each head, and then the probe's."""
        total = self.head_weight * min(1, class_balance / self.full_weight_balance)
        return np.array([total / head_count] * head_count + [1 - total])
