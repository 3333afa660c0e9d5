"""First guesses at the state of every frame, from which an HMM's training starts.

A label of -1 gives a frame to no state. No guess depends on the order of the sequences,
or on whether one is repeated or weighted.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import numpy as np
from scipy.optimize import linear_sum_assignment

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.kmeans import kmeans, random_cells
from skdiffusion._core.numerics.tables import indicators
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary, gaps

_REACH = 6  # frames on either side, in a local average
_SYMBOL_SIZE = 32  # a larger alphabet is projected onto this many directions
_FARTHEST = 3.0  # standard deviations that one frame may bring to a local level
_MOST_PAIRS = 45  # those of ten features; among more, one correlation is lost
_EVENNESS = 4.0  # Dirichlet concentration: slices vary by about half their length
_LEAST_ROUGHNESS = 0.01  # so that a smooth feature counts at most ten times
_LEAST_WEIGHT = 1e-300  # keeps a term that is never seen from giving 0 / 0
_LEAST_SPREAD = 1e-6  # a term that varies by rounding alone is not blown up
_MOST_BLOCKS = 20_000  # a longer series is cut between blocks, and EM moves the cuts
_PROPOSALS = 4  # for each segment; a short one inside a long one takes a few to find

Cost = Callable[[Array | int, Array | int], Array]


def slices(data: Sequences, n_states: int, rng: np.random.Generator | None) -> Array:
    """Cut each sequence into slices of time: equal ones, or random ones with `rng`."""
    # A sequence with fewer frames than states gets no further than one a frame.
    spans = data.per_frame(np.maximum(data.lengths, n_states))
    labels = data.positions * n_states // spans
    if rng is not None:
        cuts = rng.dirichlet(np.full(n_states, _EVENNESS)).cumsum()[:-1]
        labels = np.searchsorted(cuts, (data.positions + 0.5) / spans)
        labels = np.minimum(labels, data.positions)
    return overruled(labels, data)


def runs(data: Sequences, durations: Array, rng: np.random.Generator) -> Array:
    """Let the states take turns at random, each for a mean duration of its own."""
    n_frames, n_states = len(data.frames), len(durations)
    states = rng.integers(1, n_states, n_frames).cumsum() % n_states
    stops = rng.geometric(1 / durations[states]).cumsum()
    labels = states[np.searchsorted(stops, np.arange(n_frames), side="right")]
    return overruled(labels, data)


def clusters(
    data: Sequences,
    points: Array,
    n_states: int,
    rng: np.random.Generator,
    *,
    at_random: bool,
) -> Array:
    """Group one point a frame by k-means, or around frames that are drawn at random."""
    seen, labels = ~np.isnan(data.frames).all(axis=1), np.full(len(points), -1)
    weights = data.per_frame(data.weights)
    group = random_cells if at_random else kmeans
    labels[seen] = group(points[seen], weights[seen], n_states, rng)
    if data.states is None:
        return labels
    # Each cluster takes the number of the known state that it overlaps most.
    overlap = indicators(labels, n_states) * weights
    overlap = overlap @ indicators(data.states, n_states).T
    _, numbers = linear_sum_assignment(overlap, maximize=True)
    return overruled(np.where(seen, numbers[labels], -1), data)


def levels(data: Sequences, summary: Summary) -> Array:
    """Return the frames in units of their noise, which the increments show."""
    least = _LEAST_ROUGHNESS * summary.within
    noise = summary.scale * np.sqrt(np.maximum(summary.roughness, least))
    return np.nan_to_num((data.frames - summary.center) / noise)[:, summary.varies]


def symbol_points(data: Sequences, summary: Summary, rng: np.random.Generator) -> Array:
    """Return points for codes, such that no two symbols are closer than others."""
    codes = np.nan_to_num(data.frames[:, summary.varies], nan=-1).astype(np.intp)
    n_symbols = int(summary.maxima.max()) + 1
    size = min(n_symbols, _SYMBOL_SIZE)
    table = np.eye(size) if size == n_symbols else rng.normal(size=(n_symbols, size))
    return np.vstack([table, np.zeros(size)])[codes].reshape(len(codes), -1)


def motions(data: Sequences, summary: Summary) -> Array:
    """Return terms whose averages tell apart levels, drifts, feedback and noise."""
    x = ((data.frames - summary.center) / summary.scale)[:, summary.varies]
    before = np.roll(x, 1, axis=0)
    before[data.starts] = np.nan
    change = (x - before) / np.sqrt(gaps(data, summary.step))[:, None]
    # Roots keep a few large products from claiming a cluster of their own.
    products = np.hstack([before * change, np.roll(before, 1, axis=1) * change])
    feedback = _root(products)
    return _standardised(data, np.hstack([x, change, np.abs(change), feedback]))


def local_moments(data: Sequences, summary: Summary) -> list[Array]:
    """Return the level, the spread and any correlations around each frame."""
    x = ((data.frames - summary.center) / summary.scale)[:, summary.varies]
    # As in `motions`, no few large values may claim a cluster.
    views = [np.clip(x, -_FARTHEST, _FARTHEST), np.sqrt(np.abs(x))]
    left, right = np.triu_indices(x.shape[1], 1)
    if 0 < len(left) <= _MOST_PAIRS:
        views.append(_root(x[:, left] * x[:, right]))
    return [local_average(data, _standardised(data, terms)) for terms in views]


def _root(values: Array) -> Array:
    return np.sign(values) * np.sqrt(np.abs(values))


def _standardised(data: Sequences, terms: Array) -> Array:
    """Give each column mean zero and variance one; a missing entry gets the mean."""
    weights = data.per_frame(data.weights)[:, None] * ~np.isnan(terms)
    weights /= np.maximum(weights.sum(axis=0), _LEAST_WEIGHT)
    terms = np.nan_to_num(terms - np.nansum(weights * terms, axis=0))
    return terms / np.maximum(np.sqrt((weights * terms**2).sum(axis=0)), _LEAST_SPREAD)


def local_average(data: Sequences, points: Array) -> Array:
    """Average the points of each frame and of its neighbours in its sequence."""
    rows = np.arange(len(points))
    first = np.maximum(rows - _REACH, data.per_frame(data.starts))
    stop = np.minimum(rows + _REACH + 1, data.per_frame(data.offsets[1:]))
    sums = np.pad(points.cumsum(axis=0), [(1, 0), (0, 0)])
    return (sums[stop] - sums[first]) / (stop - first)[:, None]


def overruled(labels: Array, data: Sequences) -> Array:
    """Put any known states in place of the guessed ones."""
    if data.states is None:
        return labels
    return np.where(data.states >= 0, data.states, labels).astype(np.intp)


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
