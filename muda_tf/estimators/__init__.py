"""The default algorithm as NumPy estimators, each with `fit`, parameters and saved state."""
