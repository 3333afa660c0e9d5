"""The clock's parameters, its coordinates and its time, and the way to its filter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import gammaln
from scipy.stats import binom

from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.filter import (
    DEGREES,
    LONGEST_GAP,
    MOST_CHANCE,
    MOST_DURATION,
    Frames,
    Grid,
    Sums,
    Trace,
    run,
    run_each,
)
from skdiffusion._core.model import FilterState
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import aligned
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Course, Summary, weighted_quantile

_LATE_START = 30.0  # nats, were the clock to start at its end
_CONSTANT_VARIANCE = 1e-6  # of a feature that never varied
_FURTHEST = 1e100  # deviations; the square of an error must be finite

Task = Literal["scores", "statistics", "history"]
_KEPT = {
    "scores": (),
    "statistics": ("trust", "arrivals", "predicted", "errors", "scales"),
    "history": Trace._fields,
}
_STATE = "filtered", "units", "variances"

GLITCH = 6.0
"""In deviations. Before a model can weigh it, a larger value counts as no more."""
LEAST_PERIOD = 4
"""In frames."""
_LEAST_TURNS = 3
_MOST_FRAMES = 5000  # of one sequence, in the search for its period
_NEAR = 0.75  # of the highest peak; the period's multiples are peaks too


@dataclass(frozen=True, eq=False)
class ClockParams:
    """One class's parameters, in the coordinates of the basis.

    Attributes
    ----------
    path : ndarray of shape (n_points, n_features)
    noise : ndarray of shape (n_points, n_correlated, n_correlated)
        The scale matrix of the first coordinates; the others have unit scale.
    speed : float
        In points a step.
    """

    path: Array
    noise: Array
    speed: float

    @cached_property
    def roots(self) -> Array:
        """The Cholesky factors of the noise."""
        return np.linalg.cholesky(self.noise)


class Run(NamedTuple):
    """The filter's results. Only `scores` leave out the blank frames in long gaps.

    Attributes
    ----------
    given : ndarray of shape (n_frames,)
        The rows of the frames that were given.
    state : tuple
        What the filter needs to go on, after a run that kept its history.
    """

    scores: Array
    frames: Frames
    given: Array
    trace: Trace
    sums: Sums
    state: FilterState


@dataclass(frozen=True, eq=False)
class Space:
    """The coordinates of some classes' clocks. Constant features have none."""

    summary: Summary
    course: Course

    @property
    def n_points(self) -> int:
        """The size of the clock's grid."""
        return len(self.course.path)

    @cached_property
    def live(self) -> Array:
        """Marks the features that have coordinates."""
        return self.summary.varies | (not self.summary.varies.any())

    @cached_property
    def loadings(self) -> Array:
        """What each coordinate adds to the features, in the data's units."""
        result = np.zeros((len(self.course.basis), len(self.live)))
        result[:, self.live] = np.linalg.inv(self.course.basis)
        return result * self.summary.scale

    def standardised(self, frames: Array) -> Array:
        """Return the features that vary, in deviations from their means."""
        values = frames - self.summary.center
        values /= self.summary.scale
        values.clip(-_FURTHEST, _FURTHEST, out=values)
        return values if self.live.all() else values.compress(self.live, axis=1)

    def restored(self, coordinates: Array) -> Array:
        """Return the frames that have some coordinates."""
        return self.summary.center + coordinates @ self.loadings

    def steps(self, data: Sequences) -> Array:
        """Return each frame's time, in usual gaps."""
        return steps_of(data, self.summary)

    def grid(self, params: ClockParams) -> Grid:
        """Lay out the parameters for the filter."""
        course, n, diagonal = (
            self.course,
            self.n_points,
            np.arange(self.course.n_correlated),
        )
        factors = aligned(len(diagonal) ** 2, n).reshape(-1, len(diagonal), n)
        factors[:] = params.roots.transpose(1, 2, 0)
        factors[diagonal, diagonal] = 1 / factors[diagonal, diagonal]
        start = np.exp(-_LATE_START * np.arange(n) / n * (not course.is_cyclic))
        # Enough for a step that is two deviations longer than the usual one.
        n_trials = min(int(np.ceil(params.speed + 2 * params.speed**0.5)), n - 1)
        return Grid(
            plain(params.path.T),
            factors,
            np.log(factors[diagonal, diagonal]).sum(axis=0),
            start / start.sum(),
            plain(course.basis),
            plain(course.variances),
            plain(course.rates),
            params.speed,
            course.steadiness,
            course.jitter,
            n_trials,
            bool(course.is_cyclic),
        )

    def step_chances(self, params: ClockParams) -> Array:
        """Return the probability of each size of step, at the usual speed."""
        most, jitter = self.grid(params).n_trials, self.course.jitter
        sizes, chance = np.arange(most + 1), min(params.speed / most, MOST_CHANCE)
        rounded = np.maximum(1 - np.abs(chance * most - sizes), 0)
        return np.asarray(
            jitter * binom.pmf(sizes, most, chance) + (1 - jitter) * rounded
        )

    def run(
        self,
        params: ClockParams,
        data: Sequences,
        task: Task,
        state: FilterState | None = None,
    ) -> Run:
        """Filter some sequences; to keep the history, or go on from a `state`, one."""
        grid, clock = self.grid(params), self.steps(data)
        before, elapsed, *arrays = state or (clock[0], 0.0)
        gaps = data.changes(clock, clock[0] - before)
        gaps = np.minimum(gaps, LONGEST_GAP * self.n_points / grid.speed)
        frames, given = self._frames(grid, data, gaps, elapsed)
        trace, sums = self._room(grid, frames, task, is_resumed=state is not None)
        for name, last in zip(_STATE, arrays, strict=False):
            getattr(trace, name)[-1] = last
        scores = np.empty(len(frames.gaps))
        run(grid, frames, trace, sums, scores)
        last = (frames.offsets[-1] - frames.offsets[-2] - 1) * (task == "history")
        arrays = [getattr(trace, name)[last].copy() for name in _STATE]
        state = clock[-1], frames.clock[-1], *arrays
        scores = scores[given] + self._constants(data)
        return Run(scores, frames, given, trace, sums, state)

    def grids(self, params: Sequence[ClockParams]) -> Grid:
        """Lay out the parameters of several classes, for `run_each`."""
        each = list(map(self.grid, params))
        own = "path", "factors", "log_peaks", "speed", "n_trials"
        stacked = {name: np.array([getattr(g, name) for g in each]) for name in own}
        return Grid._make((each[0]._asdict() | stacked).values())

    def run_each(
        self, grids: Grid, state: FilterState | None, block: Sequences
    ) -> tuple[FilterState, Array, Array]:
        """Go on with one sequence under several classes, in a single call.

        Returns the new state, the log densities, and the clocks' mean readings from 0
        to 1. Both have the shape (n_classes, n_frames).
        """
        (n_classes, d, n), clock = grids.path.shape, self.steps(block)
        if state is None:
            shapes = (), (n,), (d + 1, np.max(grids.n_trials) + n), (d,)
            state = clock[0], *(np.zeros((n_classes, *shape)) for shape in shapes)
        before, *arrays = state
        values = np.full((len(clock) + 1, d), np.nan)
        values[:-1] = self.standardised(block.frames)
        gaps = np.zeros(len(values))
        gaps[:-1], gaps[0] = block.changes(clock), clock[0] - before
        frames = self._coordinates(values, gaps, gaps, block.offsets, block.weights)
        later = tuple(each.copy() for each in arrays)
        scores, readings = np.zeros((2, n_classes, len(clock)))
        run_each(grids, frames, later, scores, readings)
        return (clock[-1], *later), scores + self._constants(block), readings

    def log_frames(self, params: ClockParams, data: Sequences) -> Array:
        """Return the log density of each frame at each point, were it a first frame."""
        grid, n_frames, results = self.grid(params), len(data.frames), []
        grid = grid._replace(start=np.full(self.n_points, 1 / self.n_points))
        singles = data.gather(np.arange(n_frames), np.ones(n_frames, dtype=np.int64))
        for part in singles.chunks(4096):
            zeros = np.zeros(len(part))
            frames, _ = self._frames(grid, part, zeros, 0.0)
            # As one sequence, whose gaps of zero start the filter afresh.
            frames = frames._replace(offsets=part.offsets[[0, -1]], weights=zeros[:1])
            trace, sums = self._room(grid, frames, "scores", is_resumed=False)
            trace = trace._replace(log_frames=np.empty((len(part), self.n_points)))
            run(grid, frames, trace, sums, np.empty(len(part)))
            is_seen = ~frames.is_missing.all(axis=1)
            shared = self._constants(part)
            shared -= is_seen * np.log1p(grid.variances).sum() / 2
            results.append(trace.log_frames + shared[:, None])
        return np.vstack(results)

    def _frames(
        self, grid: Grid, data: Sequences, gaps: Array, elapsed: float
    ) -> tuple[Frames, Array]:
        """Cut long gaps by blank frames; also return the rows of the given ones."""
        values, offsets = self.standardised(data.frames), data.offsets
        longest = max(grid.n_trials / (2 * grid.speed), 1.0)
        clock = gaps.cumsum()
        clock += data.per_frame(elapsed + (gaps - clock)[data.starts])
        counts = np.maximum(np.ceil(gaps / longest - 1e-9), 1).astype(np.int64)
        given = np.cumsum(counts) - 1
        if given[-1] >= len(given):
            n_rows = given[-1] + 1
            require_memory(n_rows * (values.shape[1] + 4.0), "Crossing these gaps")
            blanks = np.full((n_rows, values.shape[1]), np.nan)
            blanks[given], gaps = values, np.repeat(gaps / counts, counts)
            to_go = np.repeat(given, counts) - np.arange(n_rows)
            values, clock = blanks, np.repeat(clock, counts) - to_go * gaps
            offsets = np.append(0, given[data.lasts] + 1)
        return self._coordinates(values, gaps, clock, offsets, data.weights), given

    def _coordinates(
        self, values: Array, gaps: Array, clock: Array, offsets: Array, weights: Array
    ) -> Frames:
        """Take standardised values, which are used up, to the filter's coordinates."""
        is_missing, n_before = np.isnan(values), np.zeros(len(values) + 1, np.int64)
        if is_missing.any():
            values[is_missing] = 0.0
            np.cumsum(is_missing.sum(axis=1) % values.shape[1], out=n_before[1:])
        values, times = values @ self.course.basis, (plain(gaps), plain(clock))
        return Frames(values, is_missing, *times, n_before, offsets, plain(weights))

    def _room(
        self, grid: Grid, frames: Frames, task: Task, *, is_resumed: bool
    ) -> tuple[Trace, Sums]:
        (d, n), m, most = grid.path.shape, self.course.n_correlated, grid.n_trials
        longest = int(np.diff(frames.offsets).max())
        shapes = 4 * [(n,)] + [(most + 1, n), (d, n), (d, n), (d + 1, most + n)]
        shapes += [(d,), (d,)]
        shapes = [
            (max(longest + is_resumed, 2) if name in _KEPT[task] else 2, *shape)
            for name, shape in zip(Trace._fields, shapes, strict=False)
        ]
        shapes += [(frames.n_before[-1], d), (len(frames.weights), n)]
        shapes += [(len(frames.gaps) * (task != "scores"), n)]
        shapes += [(n,), (n,), (n, d), (n, d), (n, m, m), (2,)]
        size = sum(map(math.prod, shapes))
        require_memory(size, f"The clock of a sequence of {longest} frames")
        arrays, n_traced = list(map(np.zeros, shapes)), len(Trace._fields)
        return Trace(*arrays[:n_traced]), Sums(*arrays[n_traced:])

    def _constants(self, data: Sequences) -> Array:
        """Return the part of each frame's log density that the filter leaves out."""
        summary, live, is_seen = self.summary, self.live, 1.0 * ~np.isnan(data.frames)
        result = self._by_size[(is_seen @ live).astype(int)]
        result -= is_seen @ np.log(summary.scale)
        if not live.all():
            squares = (data.frames - summary.center)[:, ~live] ** 2 / _CONSTANT_VARIANCE
            result -= np.nansum(squares + np.log(2 * np.pi * _CONSTANT_VARIANCE), 1) / 2
        return result

    @cached_property
    def _by_size(self) -> Array:
        """The log constant of Student's t, by the number of entries that are seen."""
        sizes = np.arange(self.live.sum() + 1)
        result = gammaln((DEGREES + sizes) / 2) - gammaln(DEGREES / 2)
        result += (sizes > 0) * np.linalg.slogdet(self.course.basis)[1]
        return result - sizes / 2 * np.log(DEGREES * np.pi)


def steps_of(data: Sequences, summary: Summary) -> Array:
    """Return each frame's time, in usual gaps."""
    return data.clock / (1.0 if data.times is None else summary.step)


def durations_of(data: Sequences, summary: Summary) -> Array:
    """Return the steps that each sequence takes, but for long pauses."""
    durations = steps_of(data, summary)[data.lasts] + 1
    most = MOST_DURATION * weighted_quantile(durations, data.weights)
    return np.asarray(np.minimum(durations, most))


def periods(data: Sequences, summary: Summary) -> tuple[Array, Array]:
    """Return each sequence's period in steps, and the autocorrelation at that lag.

    A peak counts only after the autocorrelation has been negative. A sequence without
    one is a single turn, of strength zero.
    """
    results = []
    for one in data.chunks(1):
        values = ((one.frames - summary.center) / summary.scale)[:_MOST_FRAMES]
        clock = steps_of(one, summary)[: len(values)]
        # Uneven frames go to the nearest step, and the steps between them stay blank.
        places = np.rint(clock[clock < _MOST_FRAMES]).astype(int)
        even = np.full((places[-1] + 1, values.shape[1]), np.nan)
        even[places] = values[: len(places)].clip(-GLITCH, GLITCH)
        results.append(_period(even))
    return tuple(np.transpose(results))


def _period(values: Array) -> tuple[float, float]:
    n_frames, is_seen = len(values), ~np.isnan(values)
    means = np.nansum(values, axis=0) / np.maximum(is_seen.sum(axis=0), 1)
    products, counts = (
        np.fft.irfft((np.abs(np.fft.rfft(each, 2 * n_frames, axis=0)) ** 2).sum(axis=1))
        for each in (np.nan_to_num(values - means), is_seen)
    )
    shares = (products / np.maximum(counts, 1))[: n_frames // _LEAST_TURNS + 2]
    shares = shares / max(shares[0], np.finfo(float).tiny)
    lags = np.arange(1, len(shares) - 1)
    is_peak = (shares[lags] >= np.maximum(shares[lags - 1], shares[lags + 1])) & (
        (np.minimum.accumulate(shares)[lags] < 0) & (shares[lags] > 0)
    )
    if not (peaks := lags[is_peak]).size:
        return float(n_frames), 0.0
    lag = peaks[np.argmax(shares[peaks] >= _NEAR * shares[peaks].max())]
    return float(lag), float(shares[lag]) * (lag >= LEAST_PERIOD)
