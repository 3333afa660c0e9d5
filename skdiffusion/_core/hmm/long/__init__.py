"""One long sequence, which would fill a single lane and leave the cache.

The `sequence` is cut into pieces, and `sweeps` carry a recursion from each to the next.
The `kernels` for that put the *states* in the lanes. Most chains soon forget their
past, and then threads can guess whole pieces ahead of the sweep, with `blocks` of
frames in the lanes. The sweep takes a guess only if it proves right, so the cuts change
nothing but rounding.
"""
