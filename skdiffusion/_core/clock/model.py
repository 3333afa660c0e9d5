"""The network with a clock, as a `Model`: one class's mean path, noise and speed.

Training is approximate EM. The mean path is that of the aligned frames, over which the
slow units average out, and the noise is that of the filter's errors. So an iteration
need not gain, and `gradient` leaves out what a step does to the slow units.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from skdiffusion._core.arrays import Array
from skdiffusion._core.clock import paths
from skdiffusion._core.clock.filter import Sums
from skdiffusion._core.clock.space import (
    GLITCH,
    ClockParams,
    Space,
    durations_of,
    periods,
)
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.model import Attributes, FilterState, Statistics, leaf
from skdiffusion._core.numerics.tables import indicators, log, normalise
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

_CHUNK_FRAMES = 8192
_START_FRAMES = 100_000
_LEAST_GAIN = 0.008  # of an iteration, in nats an entry

# The priors at alpha=1. A *pass* is one run of the clock over all its points.
_SMOOTHING = 1.0  # passes that say that neighbouring points are alike
_SHARED_PATH = 4.0  # passes along the path that all classes share
_SHARED_NOISE = 10.0  # frames of the shared noise, for each correlated coordinate
_SHARED_SPEED = 2.0  # passes at the shared speed
_NOISE_WIDTH = 0.03  # of the path; the points that are this near pool their noise
_FLOOR = 1e-3  # frames; it keeps an unvisited point defined without any prior
_ALL_OFFSETS = 5.0  # times the variance of the slow units, which take only a part
_NO_EXIT = 1e-9  # what rounding leaves of a chance of zero
_TEMPLATE_TURNS = 2  # over more, the tempo drifts


@dataclass(frozen=True)
class Clock:
    """A network with a clock. `Model` describes its methods."""

    space: Space
    alpha: float

    is_symbolic = False

    @property
    def width(self) -> int:
        """About how many working values one frame takes, outside the filter."""
        return 8 * len(self.space.summary.scale) + self.space.n_points

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces of a good size to work on."""
        return data.chunks(_CHUNK_FRAMES)

    def is_exact(self, data: Sequences) -> bool:
        """Say that there is no Monte Carlo error."""
        return True

    def tolerance(self, params: ClockParams) -> float:
        """Let little be enough: later iterations only fit the training data."""
        return _LEAST_GAIN * params.path.shape[1]

    def initialise(self, data: Sequences, rng: object = None) -> ClockParams:
        """Start from equal slices of time, of all sequences or of a few repetitions.

        On its own, a network has found a better path already, with its course.
        """
        space, data = self.space, data.at_most(_START_FRAMES)
        n, m = space.n_points, space.course.n_correlated
        clock, weights = space.steps(data), data.per_frame(data.weights)
        durations = durations_of(data, space.summary)
        places = (clock + 0.5) / data.per_frame(clock[data.lasts] + 1)
        if space.course.is_cyclic:
            durations, strengths = periods(data, space.summary)
            places, is_used = _template(data, clock, durations, strengths)
            weights = weights * is_used
        members = weights[:, None] * indicators((places * n).astype(int), n).T
        values = space.standardised(data.frames).clip(-GLITCH, GLITCH)
        counts = members.T @ ~np.isnan(values)
        means = members.T @ np.nan_to_num(values) / np.maximum(counts, _FLOOR)
        trust = members.T @ ~np.isnan(values).all(axis=1)
        statistics: Statistics = {
            "counts": np.zeros(n),
            "trust": trust,
            "path": trust[:, None] * means @ space.course.basis,
            "scatter": np.zeros((n, m, m)),
            "advance": np.array([n * data.weights.sum(), data.weights @ durations]),
        }
        start = self.maximise(None, statistics)
        is_known = space.course.path.any() and not space.summary.is_shared
        return replace(start, path=space.course.path) if is_known else start

    restart = initialise

    def expect(
        self, params: ClockParams, data: Sequences, draw: int = 0
    ) -> tuple[Array, Statistics]:
        """Return the log-likelihoods and the statistics."""
        run = self.space.run(params, data, "statistics")
        return data.sum(run.scores), statistics_of(params, run.sums)

    def score(self, params: ClockParams, data: Sequences) -> Array:
        """Return the log density of each sequence."""
        return data.sum(self.score_frames(params, data))

    def score_frames(self, params: ClockParams, data: Sequences) -> Array:
        """Return the log density of each frame, given those before it."""
        return self.space.run(params, data, "scores").scores

    def maximise(self, params: object, statistics: Statistics) -> ClockParams:
        """Take the M-step, which needs no earlier parameters."""
        course, n = self.space.course, self.space.n_points
        trust, scatter = leaf(statistics, "trust"), leaf(statistics, "scatter")
        a_pass = course.duration / n  # frames at each point
        normal = np.diag(trust + _FLOOR) + self.alpha * a_pass * self._roughness
        path = np.linalg.solve(normal, leaf(statistics, "path") + _FLOOR * course.path)
        # Along a direction in which classes differ little, most of a difference is
        # noise. A class that stands out there by itself keeps its difference.
        own = (path - course.path) @ course.contrasts
        squares, is_flat = (own**2).mean(axis=0), course.spreads < _FLOOR**2
        # Where the classes do not differ at all, the directions are arbitrary.
        squares[is_flat] = squares[is_flat].sum() / max(is_flat.sum(), 1)
        spread = np.maximum(course.spreads, squares / 2)
        noise = self.alpha * _SHARED_PATH * a_pass / (trust.mean() + _FLOOR)
        path -= own * (noise / (noise + spread + _FLOOR**2)) @ course.contrasts.T

        m = self.space.course.n_correlated
        shared = self.alpha * _SHARED_NOISE * m + _FLOOR
        size = 1.0
        if course.is_cyclic:  # kinds of movement differ in vigour, and words hardly
            total = leaf(statistics, "counts").sum() + m
            size = (np.trace(scatter.sum(axis=0)) / m + m) / total
        pooled = np.tensordot(self._neighbours, scatter, 1) + shared * size * np.eye(m)
        counts = self._neighbours @ leaf(statistics, "counts") + shared
        prior = _SHARED_SPEED * np.array([n, course.duration])
        points, steps = leaf(statistics, "advance") + prior
        return ClockParams(path, pooled / counts[:, None, None], float(points / steps))

    def log_prior(self, params: ClockParams) -> float:
        """Return zero: the priors are pseudo-counts, and only the M-step has them."""
        return 0.0

    def gradient(self, params: ClockParams, statistics: Statistics) -> list[Array]:
        """Differentiate along `move`."""
        trust = leaf(statistics, "trust")[:, None]
        errors = leaf(statistics, "path") - leaf(statistics, "units")
        errors, m = errors - trust * params.path, len(params.noise[0])
        errors[:, :m] = np.linalg.solve(params.roots, errors[:, :m, None])[..., 0]
        return [self._neighbours.T @ errors]

    def move(self, params: ClockParams, steps: Iterator[Array]) -> ClockParams:
        """Move the mean path smoothly, in units of the noise."""
        step, m = self._neighbours @ next(steps), len(params.noise[0])
        step[:, :m] = (params.roots @ step[:, :m, None])[..., 0]
        return replace(params, path=params.path + step)

    def n_parameters(self, params: ClockParams) -> int:
        """Count them as if no prior tied them together."""
        (n, d), m = params.path.shape, len(params.noise[0])
        return n * (d + m * (m + 1) // 2) + 1 + d * self.space.course.n_units

    def residuals(
        self, params: ClockParams, data: Sequences, uniforms: Sequence[Array]
    ) -> Array:
        """Refuse: the filter keeps no distribution of a single feature."""
        raise ValueError("A network with a clock has no residuals. Set clock=False.")

    def filter(self, params: ClockParams, data: Sequences) -> Attributes:
        """Describe each frame and the hidden units, given it and its past."""
        return paths.describe(self.space, params, data, smooths=False)

    def smooth(self, params: ClockParams, data: Sequences) -> Attributes:
        """Describe the same, given the whole sequence."""
        return paths.describe(self.space, params, data, smooths=True)

    def forecast(
        self, params: ClockParams, data: Sequences, horizon: int
    ) -> Attributes:
        """Filter through the blank frames."""
        return self.filter(params, data)

    def impute(self, params: ClockParams, data: Sequences) -> Array:
        """Fill in the smoothed mean."""
        return self.smooth(params, data)["mean"]

    def innovations(self, params: ClockParams, data: Sequences) -> Array:
        """Return each frame less its prediction; zero for a first frame."""
        each = [paths.predictions(self.space, params, one) for one in data.chunks(1)]
        return (data.frames - np.vstack(each)) * (data.positions > 0)[:, None]

    def advance(
        self, params: ClockParams, state: FilterState | None, block: Sequences
    ) -> tuple[FilterState, Attributes]:
        """Filter the next frames."""
        run = self.space.run(params, block, "history", state)
        result = paths.described(self.space, params, block, run, smooths=False)
        return run.state, result | {"log_density": run.scores}

    def sample(
        self, params: ClockParams, blank: Sequences, rng: np.random.Generator
    ) -> Array:
        """Draw whole recordings."""
        each = [paths.draw(self.space, params, one, rng) for one in blank.chunks(1)]
        return np.vstack(each)

    def sample_ahead(
        self,
        params: ClockParams,
        data: Sequences,
        horizon: int,
        n_paths: int,
        rng: np.random.Generator,
    ) -> Array:
        """Draw the blank end of one sequence, as (n_paths, horizon, n_features)."""
        return paths.draw_ahead(self.space, params, data, horizon, n_paths, rng)

    # Decoding joins the classes as HMMs: the points are states, the steps are broadened
    # for the unknown speed, and a subject's offsets count as noise.

    def log_density(self, params: ClockParams, data: Sequences) -> Array:
        """Return that of each frame on its own, with a row for each point."""
        course = self.space.course
        course = course._replace(variances=_ALL_OFFSETS * course.variances)
        return replace(self.space, course=course).log_frames(params, data).T

    def chain(self, params: ClockParams) -> Chain:
        """Return the clock's steps. One that runs once has an exit past its end."""
        grid, n = self.space.grid(params), self.space.n_points
        chances = normalise(np.sqrt(self.space.step_chances(params)))
        ahead = np.arange(n) - np.arange(n)[:, None]
        ahead = ahead % n if grid.is_cyclic else ahead
        arcs = (ahead[..., None] == np.arange(len(chances))) @ chances
        end = np.ones(n) if grid.is_cyclic else np.clip(1 - arcs.sum(axis=1), 0, 1)
        return Chain.from_matrix(grid.start, arcs, end * (end > _NO_EXIT))

    @cached_property
    def _distances(self) -> Array:
        n = self.space.n_points
        apart = np.abs(np.arange(n) - np.arange(n)[:, None])
        return np.minimum(apart, n - apart) if self.space.course.is_cyclic else apart

    @cached_property
    def _roughness(self) -> Array:
        """The matrix of the summed squared differences between neighbouring points."""
        is_next = self._distances == 1
        return _SMOOTHING * (np.diag(is_next.sum(axis=1)) - is_next)

    @cached_property
    def _neighbours(self) -> Array:
        apart = self._distances / (_NOISE_WIDTH * self.space.n_points)
        return np.exp(-(apart**2) / 2)


class WholeWord(Clock):
    """A clock whose score is no density, but tells a word from a longer one's start."""

    def score(self, params: ClockParams, data: Sequences) -> Array:
        """Return the log density, less a charge for stopping short of the end."""
        if self.space.course.is_cyclic:
            return super().score(params, data)
        run = self.space.run(params, data, "scores")
        # The whole way costs one of the units in which a bank compares scores.
        units = data.lengths[:, None] * np.sqrt(params.path.shape[1])
        costs = units * np.linspace(1, 0, self.space.n_points)
        return data.sum(run.scores) + logsumexp(log(run.trace.endings) - costs, axis=1)


def statistics_of(params: ClockParams, sums: Sums) -> Statistics:
    """Return the sums of a run in a form that holds under other parameters."""
    return {
        "counts": sums.counts,
        "trust": sums.trust,
        "path": sums.errors + sums.units + sums.trust[:, None] * params.path,
        "units": sums.units,
        "scatter": sums.scatter,
        "advance": sums.advance,
    }


def _template(
    data: Sequences, clock: Array, durations: Array, strengths: Array
) -> tuple[Array, Array]:
    """Return the frames' phases, and mark the middle of the most regular sequence.

    Only a sequence with the usual period counts, since that of another may be doubled.
    """
    usual = weighted_quantile(durations, data.weights)
    best = np.argmax(strengths - np.abs(np.log(durations / usual)))
    turns = (clock - clock[(data.starts + data.lasts)[best] // 2]) / durations[best]
    is_best = data.per_frame(np.arange(len(data)) == best)
    return turns % 1 % 1, is_best & (np.abs(turns) <= _TEMPLATE_TURNS / 2)
