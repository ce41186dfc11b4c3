"""The predictor, its inputs and its results."""
