"""The run directory, its schemas and migrations, caches, and atomic file writes."""
