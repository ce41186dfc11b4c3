"""A user's trained classifier: its formats, its preprocessing, and its trainable parts."""
