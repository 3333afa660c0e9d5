"""Features of paths."""
