"""Inference in a network whose drift reads earlier frames; see `sde.lags`.

`regressors` hands those frames to another way as inputs. Where a linear network misses
some of them, `companion` integrates them out instead.
"""
