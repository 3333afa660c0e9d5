"""First guesses at the state of every frame, from which an HMM's training starts.

A label of -1 gives a frame to no state. No guess depends on the order of the sequences,
or on whether one is repeated or weighted.
"""

from __future__ import annotations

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
