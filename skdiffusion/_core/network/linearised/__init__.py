"""Inference in a logistic network by a Gaussian approximation of its state.

The activation is elementwise, so its moments under a Gaussian are integrals in one
dimension. The filter and smoother of `kernels` keep only those moments: statistical
linearisation, or assumed-density filtering. `smoother` runs them and gives EM's
statistics (Ghahramani and Roweis, 1999). They are approximate, so scores still come
from particles, which the smoother can steer (`twisted`, and `batched` for complete
frames at regular times). `inference` chooses, and `start` prepares EM.
"""
