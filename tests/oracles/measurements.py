"""The statistics of one channel's measurements, one at a time."""

from itertools import pairwise
from math import exp, isnan, nan


def channel_statistics(values, times):
    """`times` start at zero, and `values` is NaN where nothing was measured."""
    pairs = [(t, x) for t, x in zip(times, values, strict=True) if not isnan(x)]
    if not pairs:
        return [nan] * 12
    shares = [t / times[-1] if times[-1] else 0.0 for t, _ in pairs]
    seen = [x for _, x in pairs]

    def mean_near(centre):
        weights = [exp(-6 * abs(share - centre)) for share in shares]
        return sum(w * x for w, x in zip(weights, seen, strict=True)) / sum(weights)

    changes = [abs(b - a) for a, b in pairwise(seen)] or [0.0]
    return [
        *(seen[0], seen[-1], min(seen), max(seen)),
        *(mean_near(0), mean_near(0.5), mean_near(1)),
        sum(changes) / len(changes),
        *(len(seen), sum(shares) / len(shares), pairs[-1][0]),
        max(b - a for a, b in pairwise([0, *shares, 1])),
    ]
