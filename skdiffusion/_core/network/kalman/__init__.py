"""Exact inference in a linear network, by the Kalman filter and smoother.

`transitions` writes the network as a linear Gaussian model. `forward` and `backward`
are the two passes over it, on the small matrices of `algebra`, and `inference` turns
their results into what a network asks for.
"""
