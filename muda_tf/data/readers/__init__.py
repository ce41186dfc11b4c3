"""Readers that turn directories, annotation files and DataFrames into paths and class names."""
