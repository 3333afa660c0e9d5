"""Diffusion networks: the `estimator`, and its `blueprint`."""
