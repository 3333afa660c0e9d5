"""Where training starts: guesses at the frames' states, and the choice among them.

`Setting.guesses` gives the first start, by an HMM's ``init``, and `Setting.explore` the
later ones. A label of -1 gives a frame to no state. No guess depends on the order of
the sequences, or on whether one is repeated or weighted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.constants import golden
from scipy.optimize import linear_sum_assignment

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Model, Params, add
from skdiffusion._core.numerics.change_points import best_segments
from skdiffusion._core.numerics.kmeans import kmeans, random_cells
from skdiffusion._core.numerics.tables import indicators
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary, gaps

LEAST_STAY = 15  # frames a state, from which a sequence counts as long
_TRIAL_STEPS = 4  # of EM, before two starts are compared
_STRETCH, _STRETCHES_FRAMES = 100, 30_000  # frames in one stretch, and in all
_LEAST_LEAD = 1e-6  # in log-likelihood a frame, so that rounding never picks the start
_SEGMENTED = 2  # sequences, since any one may be unusual or lack a state
_LONGEST_STROKE = 128  # frames, on average
_LEAST_SMOOTHNESS = 0.4  # noise about a level has a third, and a random walk a half
_LEAST_DRAWN = 5  # frames a state, from which a restart fits its emission
_REACH = 6  # frames on either side, in a local average
_SYMBOL_SIZE = 32  # a larger alphabet is projected onto this many directions
_FARTHEST = 3.0  # standard deviations that one frame may bring to a local level
_MOST_PAIRS = 45  # those of ten features; among more, one correlation is lost
_EVENNESS = 4.0  # Dirichlet concentration: slices vary by about half their length
_LEAST_ROUGHNESS = 0.01  # so that a smooth feature counts at most ten times
_LEAST_WEIGHT = 1e-300  # keeps a term that is never seen from giving 0 / 0
_LEAST_SPREAD = 1e-6  # a term that varies by rounding alone is not blown up

_Grouping = Callable[[Array, Array, int, np.random.Generator], Array]


@dataclass(frozen=True)
class Setting:
    """What a guess at the frames' states may know of the model.

    Attributes
    ----------
    summary : Summary
    n_states : int
    is_ordered : bool
        Whether paths pass through the states in order.
    symbolic : list of int
        The features that are codes.
    has_memory : bool
        Whether a frame depends on the one before it.
    """

    summary: Summary
    n_states: int
    is_ordered: bool
    symbolic: Sequence[int]
    has_memory: bool

    def guesses(
        self, init: str, data: Sequences, rng: np.random.Generator
    ) -> list[Array]:
        """Return candidates for the first start, each with a state for every frame."""
        if init == "linear" or self.n_states == 1:
            return [slices(data, self.n_states, None)]
        if self.is_ordered and init == "random":
            return [slices(data, self.n_states, rng)]
        if self.is_ordered and init == "auto":
            return [slices(data, self.n_states, None), *self._segmentations(data, rng)]
        group = random_cells if init == "random" else kmeans
        views = self._points(data, rng)
        if init == "auto":  # also look for states that overlap, but last a while
            views += self._local_moments(data)
        return [self._clusters(data, points, group, rng) for points in views]

    def explore(self, data: Sequences, rng: np.random.Generator) -> tuple[Array, Array]:
        """Draw a restart: labels for the transitions, and others for the emission.

        EM seldom turns brief states into lasting ones, or back, so their durations are
        drawn apart from the frames. And all large samples give much the same emission,
        so it gets a random share of its frames. Both are drawn evenly on a log scale.
        """
        n_states, n_frames = self.n_states, len(data.frames)
        if self.is_ordered:
            path = labels = slices(data, n_states, rng)
        else:
            longest = np.sqrt(data.lengths.max()) ** rng.uniform(0, 1.5)
            path = _runs(data, 1 + longest ** rng.uniform(0.5, 1, n_states), rng)
            is_local = rng.random() < 0.5
            views = self._local_moments(data) if is_local else self._points(data, rng)
            guesses = [self._clusters(data, each, random_cells, rng) for each in views]
            labels = guesses[rng.integers(len(guesses))] if guesses else path
        counts = np.bincount(labels + 1, minlength=n_states + 1)[labels + 1]
        least = _LEAST_DRAWN + data.n_features
        shares = np.minimum(least / counts, 1) ** rng.random()
        return path, np.where(rng.random(n_frames) < shares, labels, -1)

    def terms(self, data: Sequences, rng: np.random.Generator) -> Array:
        """Return columns whose means and variances tell states apart, or NaN."""
        x = self._numbers(data)
        # A correlation shows in the variance of a sum, and feedback in that of a step.
        columns = [x, x[:, 1:] + x[:, :-1]]
        if self.has_memory:
            columns.append(data.changes(x))
        if self.symbolic:
            points = self._symbol_points(data, rng)
            columns.append(np.where(points.any(axis=1, keepdims=True), points, np.nan))
        return np.hstack(columns)

    @property
    def _is_code(self) -> Array:
        return np.isin(np.arange(len(self.summary.scale)), self.symbolic)

    def _numbers(self, data: Sequences, *, codes_too: bool = False) -> Array:
        """Return the standardised features that vary."""
        center, scale, varies = self.summary[:3]
        is_kept = varies & (~self._is_code | codes_too)
        return ((data.frames - center) / scale)[:, is_kept]

    def _points(self, data: Sequences, rng: np.random.Generator) -> list[Array]:
        """Return ways to place each frame as a point, for clustering."""
        summary, views = self.summary, []
        if not self._is_code.all():
            # The levels, in units of their noise, which the increments show.
            noise = np.maximum(summary.roughness, _LEAST_ROUGHNESS * summary.within)
            noise = np.sqrt(noise)[summary.varies & ~self._is_code]
            views.append(np.nan_to_num(self._numbers(data) / noise))
        # One frame may say little of a state that emits symbols, or steps.
        if self.symbolic:
            points = self._symbol_points(data, rng)
            views += [points, _local_average(data, points)]
        if self.has_memory:
            views.append(_local_average(data, self._motions(data)))
        return views

    def _symbol_points(self, data: Sequences, rng: np.random.Generator) -> Array:
        """Return points for codes, such that no two symbols are closer than others."""
        codes = data.frames[:, self.summary.varies & self._is_code]
        codes = np.nan_to_num(codes, nan=-1).astype(np.intp)
        n_symbols = int((self.summary.maxima * self._is_code).max()) + 1
        size = min(n_symbols, _SYMBOL_SIZE)
        table = (
            np.eye(size) if size == n_symbols else rng.normal(size=(n_symbols, size))
        )
        return np.vstack([table, np.zeros(size)])[codes].reshape(len(codes), -1)

    def _motions(self, data: Sequences) -> Array:
        """Return terms whose averages tell apart levels, drifts, feedback and noise."""
        x = self._numbers(data, codes_too=True)
        before = np.roll(x, 1, axis=0)
        before[data.starts] = np.nan
        change = (x - before) / np.sqrt(gaps(data, self.summary.step))[:, None]
        # Roots keep a few large products from claiming a cluster of their own.
        feedback = _root(
            np.hstack([before * change, np.roll(before, 1, axis=1) * change])
        )
        return _standardised(data, np.hstack([x, change, np.abs(change), feedback]))

    def _local_moments(self, data: Sequences) -> list[Array]:
        """Return the level, the spread and any correlations around each frame."""
        if self._is_code.all():
            return []
        x = self._numbers(data)
        # As in `_motions`, no few large values may claim a cluster.
        views = [np.clip(x, -_FARTHEST, _FARTHEST), np.sqrt(np.abs(x))]
        left, right = np.triu_indices(x.shape[1], 1)
        if 0 < len(left) <= _MOST_PAIRS:
            views.append(_root(x[:, left] * x[:, right]))
        return [_local_average(data, _standardised(data, terms)) for terms in views]

    def _clusters(
        self, data: Sequences, points: Array, group: _Grouping, rng: np.random.Generator
    ) -> Array:
        """Label each frame by the group of its point."""
        seen, labels = ~np.isnan(data.frames).all(axis=1), np.full(len(points), -1)
        weights, n_states = data.per_frame(data.weights), self.n_states
        labels[seen] = group(points[seen], weights[seen], n_states, rng)
        if data.states is None:
            return labels
        # Each cluster takes the number of the known state that it overlaps most.
        overlap = indicators(labels, n_states) * weights
        overlap = overlap @ indicators(data.states, n_states).T
        _, numbers = linear_sum_assignment(overlap, maximize=True)
        return _overruled(np.where(seen, numbers[labels], -1), data)

    def _segmentations(self, data: Sequences, rng: np.random.Generator) -> list[Array]:
        """Cut each of the longest sequences at its change points, and label no other.

        From equal slices, EM cannot give up a cut inside a long segment to place it
        among several short ones. Strokes have no change points, and classify best from
        slices.
        """
        if data.lengths.max() < LEAST_STAY * self.n_states or are_strokes(data):
            return []
        guesses, ranks = [], kinds(data)
        for rank in np.unique(ranks)[:_SEGMENTED]:
            is_own = ranks == rank
            one = data.take(is_own.argmax(keepdims=True))
            segments = best_segments(self.terms(one, rng), self.n_states)
            labels = np.full(len(data.frames), -1)
            labels[data.per_frame(is_own)] = np.tile(segments, is_own.sum())
            guesses.append(_overruled(labels, data))
        return guesses


def slices(data: Sequences, n_states: int, rng: np.random.Generator | None) -> Array:
    """Cut each sequence into slices of time: equal ones, or random ones with `rng`."""
    # A sequence with fewer frames than states gets no further than one a frame.
    spans = data.per_frame(np.maximum(data.lengths, n_states))
    labels = data.positions * n_states // spans
    if rng is not None:
        cuts = rng.dirichlet(np.full(n_states, _EVENNESS)).cumsum()[:-1]
        labels = np.searchsorted(cuts, (data.positions + 0.5) / spans)
        labels = np.minimum(labels, data.positions)
    return _overruled(labels, data)


def _runs(data: Sequences, durations: Array, rng: np.random.Generator) -> Array:
    """Let the states take turns at random, each for a mean duration of its own."""
    n_frames, n_states = len(data.frames), len(durations)
    states = rng.integers(1, n_states, n_frames).cumsum() % n_states
    stops = rng.geometric(1 / durations[states]).cumsum()
    labels = states[np.searchsorted(stops, np.arange(n_frames), side="right")]
    return _overruled(labels, data)


def _root(values: Array) -> Array:
    return np.sign(values) * np.sqrt(np.abs(values))


def _standardised(data: Sequences, terms: Array) -> Array:
    """Give each column mean zero and variance one; a missing entry gets the mean."""
    weights = data.per_frame(data.weights)[:, None] * ~np.isnan(terms)
    weights /= np.maximum(weights.sum(axis=0), _LEAST_WEIGHT)
    terms = np.nan_to_num(terms - np.nansum(weights * terms, axis=0))
    return terms / np.maximum(np.sqrt((weights * terms**2).sum(axis=0)), _LEAST_SPREAD)


def _local_average(data: Sequences, points: Array) -> Array:
    """Average the points of each frame and of its neighbours in its sequence."""
    rows = np.arange(len(points))
    first = np.maximum(rows - _REACH, data.per_frame(data.starts))
    stop = np.minimum(rows + _REACH + 1, data.per_frame(data.offsets[1:]))
    sums = np.pad(points.cumsum(axis=0), [(1, 0), (0, 0)])
    return (sums[stop] - sums[first]) / (stop - first)[:, None]


def _overruled(labels: Array, data: Sequences) -> Array:
    """Put any known states in place of the guessed ones."""
    if data.states is None:
        return labels
    return np.where(data.states >= 0, data.states, labels).astype(np.intp)


def are_strokes(data: Sequences) -> bool:
    """Tell whether the sequences are short and smooth, as words and strokes are."""
    return data.n_frames <= _LONGEST_STROKE * data.weights.sum() and is_smooth(data)


def is_smooth(data: Sequences) -> bool:
    """Tell whether steps keep their direction more often than those of noise do."""
    directions = np.sign(np.diff(data.frames, axis=0))
    turns = directions[1:] * directions[:-1]
    weights = (data.per_frame(data.weights) * (data.positions >= 2))[2:]
    kept, changed = (weights @ (turns == sign).sum(axis=1) for sign in (1, -1))
    return bool(kept > _LEAST_SMOOTHNESS * (kept + changed))


def kinds(data: Sequences) -> Array:
    """Rank the sequences, the longest first, whatever their order; copies are level."""
    keys = np.column_stack([-data.lengths, data.sum(np.nansum(data.frames, axis=1))])
    return np.unique(keys, axis=0, return_inverse=True)[1].ravel()


def stretches(data: Sequences, n_states: int) -> Sequences:
    """Stand in for very long sequences by stretches from all over them."""
    length = max(_STRETCH, 4 * n_states)  # leaves room for any minimum durations
    share = _STRETCHES_FRAMES / len(data.frames)
    if share > 0.5:
        return data
    # Steps of the golden ratio cover a sequence evenly, and keep time with no cycle.
    positions = data.positions
    rows = np.flatnonzero(positions // length * golden % 1 < share)
    firsts = np.flatnonzero(positions[rows] % length == 0)
    # A sequence's end may cut its last stretch short; only whole sequences may be so.
    lengths = np.diff(firsts, append=len(rows))
    is_kept = (lengths == length) | (positions[rows[firsts]] == 0)
    return data.gather(rows[np.repeat(is_kept, lengths)], lengths[is_kept])


def most_promising(
    model: Model[Params], candidates: Sequence[Params], data: Sequences
) -> Params:
    """Return the start that a few steps of EM take furthest; the first of equals."""
    if len(candidates) == 1:
        return candidates[0]
    best, record = candidates[0], -np.inf
    for candidate in candidates:
        score = promise(model, candidate, data)
        if score > record + _LEAST_LEAD:
            best, record = candidate, score
    return best


def promise(
    model: Model[Params], params: Params, data: Sequences, n_steps: int = _TRIAL_STEPS
) -> float:
    """Return the log-likelihood per frame that a few steps of EM reach."""
    chunks = model.chunks(data)
    for _ in range(n_steps):
        parts = (model.expect(params, chunk, 0)[1] for chunk in chunks)
        params = model.maximise(params, reduce(add, parts))
    total = sum(chunk.weights @ model.score(params, chunk) for chunk in chunks)
    return float(total / (data.weights @ data.lengths))
