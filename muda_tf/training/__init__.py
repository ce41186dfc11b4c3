"""The recipe, training datasets, the loop and checkpoints."""
