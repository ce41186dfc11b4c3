"""Config files and automatic selection, resolved to a typed recipe."""
