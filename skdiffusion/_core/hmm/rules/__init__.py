"""`Transitions` beyond the plain matrix: minimum `durations`, a `stationary` start."""
