"""The diffusion network, and its ways to infer what is not observed.

`model` holds the network and the table of those ways, `inference` their protocol, and
`params` the parameters that they read. `exact`, `kalman` and `smc` are the ways
themselves.
"""
