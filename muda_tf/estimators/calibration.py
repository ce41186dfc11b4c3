"""Temperature scaling of a model's probabilities."""

import numpy as np
from scipy import optimize, special

_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.25, 100.0


def apply_temperature(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    logits = np.log(np.maximum(probabilities.astype(np.float64), 1e-38))
    return special.softmax(logits / temperature, axis=1).astype(np.float32)


def fit_temperature(probabilities: np.ndarray, accuracy: float) -> float:
    """Return the divisor of the logits at which the mean confidence equals `accuracy`."""

    def compute_overconfidence(log_temperature: float) -> float:
        scaled = apply_temperature(probabilities, np.exp(log_temperature))
        return float(scaled.max(axis=1).mean() - accuracy)

    low, high = np.log([_MIN_TEMPERATURE, _MAX_TEMPERATURE])
    if compute_overconfidence(low) <= 0:
        return _MIN_TEMPERATURE
    if compute_overconfidence(high) >= 0:
        return _MAX_TEMPERATURE
    return round(float(np.exp(optimize.brentq(compute_overconfidence, low, high))), 3)
