"""The densities of one frame, for all states at once: one family a file."""
