"""The paper's data sets, its published figures, and sweeps over them."""
