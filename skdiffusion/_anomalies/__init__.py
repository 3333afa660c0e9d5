"""The anomaly detector: its estimator, its fitted model, and its online filter."""
