"""Custom Keras layers, and utilities that work on any layer."""
