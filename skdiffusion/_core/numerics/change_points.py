"""The best cuts of one series into segments, each with its own mean and variance."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import numpy as np

from skdiffusion._core.arrays import Array

_MOST_BLOCKS = 20_000  # a longer series is cut between blocks, and EM moves the cuts
_PROPOSALS = 4  # for each segment; a short one inside a long one takes a few to find

Cost = Callable[[Array | int, Array | int], Array]


def best_segments(terms: Array, n_segments: int) -> Array:
    """Return each frame's segment, from zero, under the best cuts of one series.

    Each segment is a Gaussian with a mean and a variance of its own in every column of
    `terms`, which have the shape (n_frames, n_terms) and NaN where they are missing.
    Binary segmentation proposes several times as many cuts as are needed, and dynamic
    programming keeps the best of those. So the time is linear in the length.
    """
    size = -(-len(terms) // _MOST_BLOCKS)
    firsts = np.arange(0, len(terms), size)
    cost = partial(_cost, _running_moments(terms, firsts))
    edges = _proposed_edges(cost, len(firsts), _PROPOSALS * n_segments)
    cuts = firsts[_best_cuts(cost, edges, min(n_segments, len(edges) - 1))]
    return np.searchsorted(cuts, np.arange(len(terms)), side="right")


def _running_moments(terms: Array, firsts: Array) -> Array:
    """Return the count, sum and sum of squares before each block, in units of noise."""
    seen = ~np.isnan(terms)
    steps = np.diff(terms, axis=0)
    noise = np.nansum(steps**2, axis=0) / np.maximum(2 * seen.sum(axis=0), 1)
    center = np.nansum(terms, axis=0) / np.maximum(seen.sum(axis=0), 1)
    x = np.nan_to_num(terms - center) / np.sqrt(np.where(noise > 0, noise, np.inf))
    powers = seen & (noise > 0), x, x**2
    sums = [np.add.reduceat(power, firsts, dtype=np.float64) for power in powers]
    return np.pad(np.cumsum(sums, axis=1), [(0, 0), (1, 0), (0, 0)])


def _cost(moments: Array, first: Array | int, stop: Array | int) -> Array:
    """Return minus twice the log-likelihood of the blocks from `first` to `stop`."""
    first, stop = np.broadcast_arrays(first, stop)
    count, total, squares = moments[:, stop] - moments[:, first]
    scatter = np.maximum(squares - total**2 / np.maximum(count, 1), 0)
    # One pseudo-count of the noise keeps a few equal values from having no variance.
    return np.asarray((count * np.log((scatter + 1) / (count + 1))).sum(axis=-1))


def _proposed_edges(cost: Cost, n_blocks: int, n_cuts: int) -> Array:
    """Cut in two, again and again, whichever segment gains most by it."""

    @cache
    def best_split(first: int, stop: int) -> tuple[float, int]:
        inner = np.arange(first + 1, stop)
        gains = cost(first, stop) - cost(first, inner) - cost(inner, stop)
        return gains.max(), int(inner[gains.argmax()])

    edges = [0, n_blocks]
    for _ in range(min(n_cuts, n_blocks - 1)):
        _, cut = max(best_split(a, b) for a, b in pairwise(edges) if b - a > 1)
        edges = sorted([*edges, cut])
    return np.array(edges)


def _best_cuts(cost: Cost, edges: Array, n_segments: int) -> Array:
    """Choose the inner edges that leave `n_segments` of the least total cost."""
    costs = np.full((len(edges), len(edges)), np.inf)
    for place, first in enumerate(edges[:-1]):
        costs[place, place + 1 :] = cost(first, edges[place + 1 :])
    least, origins = costs[0], []  # of reaching each edge in so many segments
    for _ in range(n_segments - 1):
        totals = least[:, None] + costs
        origins.append(totals.argmin(axis=0))
        least = totals.min(axis=0)
    places = [len(edges) - 1]
    for origin in reversed(origins):
        places.append(origin[places[-1]])
    return edges[places[:0:-1]]
