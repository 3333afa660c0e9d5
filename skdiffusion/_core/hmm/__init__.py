"""The hidden Markov model: its transitions, its starts and its recursions."""
