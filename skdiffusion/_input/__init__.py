"""From the user's data and arguments to `Sequences`, once."""
