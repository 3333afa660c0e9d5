"""The particle filter of a logistic network, batched over sequences.

It is the filter of `particles`, on the same random numbers, for the plain case in which
only hidden units are latent and every step is alike. That allows two savings. The
algebra that no particle changes is done beforehand, in `step`. And all sequences do the
same arithmetic, so they fill the SIMD lanes however few particles there are. `filter`
runs the kernels: any `look_ahead`, and then the forward and backward `passes`.
"""
