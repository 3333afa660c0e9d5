"""One long sequence, which would fill a single lane and leave the cache.

Its `kernels` put the *states* in the lanes. The `sequence` is cut into pieces, which
threads score and count, while `sweeps` carry the recursion from each to the next. No
step is approximate, so the cuts change nothing but rounding.
"""
