"""Sequential Monte Carlo: inference by a particle filter, for any network.

There is one algorithm, compiled twice. The `general` filter takes any times and any
pattern of NaN, and vectorises over particles. The `batched` one takes complete frames
at regular times, and vectorises over sequences. They draw the same random numbers and
resample alike (`shared`), so they agree but for rounding, which in the batched filter
is mostly that of float32. `inference` chooses.
"""
