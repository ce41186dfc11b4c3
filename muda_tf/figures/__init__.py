"""Each figure as a function, for the report and for the TensorBoard callbacks."""
