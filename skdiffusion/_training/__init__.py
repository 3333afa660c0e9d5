"""The one training loop, and the solvers that it runs."""
