"""Training a drift on its free runs.

One-step likelihood is nearly blind to errors that build up slowly, and EM moves slowly
where the state has little noise. So L-BFGS lowers the error of `multi_step` instead, in
stages whose horizons grow. Held-out windows stop each stage, and choose among them.

The *loss* of a drift is the mean logarithm of its errors' standard deviations, so a
difference of 0.1 is about a tenth of the error, in any units.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from skdiffusion._core.arrays import Array
from skdiffusion._core.network import gaussian, kalman
from skdiffusion._core.network.params import NetworkLearner, NetworkParams
from skdiffusion._core.network.starts.multi_step import (
    Drift,
    Windows,
    cut_windows,
    free_run,
)
from skdiffusion._core.network.state_space import StateSpace, state_space
from skdiffusion._core.numerics.optimise import flatten, unflatten
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sde.settings import Search
from skdiffusion._core.sde.step import gap_factors
from skdiffusion._core.sequences import Sequences

N_FOLDS = 5
_FEW_ENTRIES = 2000
_LONGEST = 1000  # frames; no horizon is longer, or more than a third of a sequence
_SHORTEST = 16  # frames; the first stage's horizon is at most this
_GROWTH = 3  # of the horizon, from one stage to the next
_LEAD = 16  # frames of a lead-in, or a fifth of a sequence if that is less
_STEPS = 12_000  # in all the windows of a stage, which bounds the cost of an iteration
_STEPS_A_FRAME = 5  # in small data; windows that overlap more add little
_FEWEST_WINDOWS = 16
_GAIN_FRAMES = 2000  # enough to find the filter's gain
_PRECISION_PER_ALPHA = 10.0  # of the prior on a coordinate, as for the linear network
# The size of a unit step of L-BFGS in the linear part, the projections and the weights.
# They make the curvatures alike, and its first step short.
_STEP_SIZES = 0.1, 0.2, 0.025
_DAMPING = 0.3  # of whitening: directions in which the data hardly varies stay small
_MEMORY = 30  # past steps that L-BFGS keeps
_MOST_ITERATIONS = 500  # of one stage
_CHECK_EVERY, _LEAST_GAIN = 5, 2e-3  # iterations, and the loss that counts as progress
_PATIENCE = 25, 80  # iterations without progress: in general, and in few data
_PATIENCE_SHARE = 0.3  # of the iterations that made progress, which is added
_STIFFNESS = 100.0  # of the penalty on unstable poles: an excess of 0.01 costs 0.01
_BAD = 1e3  # the objective of a drift whose runs overflow
_LEAST_SIZE = 1e-9  # of a standardised value; a lesser one is that of a constant


class Stage(NamedTuple):
    """A drift, the horizon that it was trained on, and its held-out loss."""

    drift: Drift
    horizon: int
    loss: float


def drift_of(params: NetworkParams) -> Drift:
    """Return the drift of a network's reference step."""
    (rates,), (drive,), _ = params.step
    fast = params.settings.fast_columns
    linear = np.delete(drive, fast, axis=1)
    linear += np.eye(*linear.shape) * np.expm1(-rates)[:, None]
    return Drift(linear, params.projections, drive[:, fast])


def with_drift(params: NetworkParams, drift: Drift, horizon: int) -> NetworkParams:
    """Invert `drift_of`. The leak stays as it is, and self-weights make up the rest."""
    size = len(drift.projections)
    settings = replace(params.settings, n_fast_units=size, horizon=horizon)
    linear = drift.linear - np.eye(*drift.linear.shape) * np.expm1(-params.step.rates.T)
    drive = np.hstack([linear[:, :-1], drift.weights, linear[:, -1:]])
    return replace(
        params,
        learner=NetworkLearner(settings),
        step=params.step._replace(drive=drive[None]),
        projections=drift.projections,
    )


@dataclass(frozen=True)
class FreeRuns:
    """A network's filter on some data, and the windows that start from its states."""

    params: NetworkParams
    data: Sequences
    search: Search

    @cached_property
    def longest(self) -> int:
        """The horizon at which drifts are compared."""
        return self.search.horizon or self.reach

    @property
    def reach(self) -> int:
        """The longest horizon that the data supports."""
        return max(int(min(_LONGEST, self._length / 3, len(self.data.frames) / 10)), 1)

    @property
    def is_few(self) -> bool:
        """Whether one fold is too little evidence, and its loss too noisy to trust."""
        n_varying = self.params.settings.summary.varies.sum()
        return bool(len(self.data.frames) * n_varying < _FEW_ENTRIES)

    @cached_property
    def regressors(self) -> Array:
        """The filtered state at each frame, and the inputs of the step to it."""
        means = _filter(self._space, keep=False).filtered.means
        return np.hstack([means[:, : len(self._space.measurement)], self._space.inputs])

    @cached_property
    def correction(self) -> Array:
        """The filter's mean gain, were no entry missing."""
        data = self.data.at_most(_GAIN_FRAMES)
        space = state_space(
            self.params, replace(data, frames=np.nan_to_num(data.frames))
        )
        if len(space.projections):  # the gain then depends on the values
            space = state_space(self.params, data)
            means = _filter(space, keep=False).filtered.means[:, : data.n_features]
            seen = space.frames[:, : data.n_features]
            seen[np.isnan(seen)] = means[np.isnan(seen)]
        tree, n, d = _filter(space, keep=True).tree, *self._shape
        later = np.flatnonzero(
            data.positions >= min(self._n_lead, data.lengths.max() - 1)
        )
        swept = tree.swept[tree.nodes[tree.node_of[later], kalman.SLOT], :, :d]
        scales = np.where(np.arange(n) < d, space.measurement, 1.0)
        return plain(np.eye(n, d) + scales[:, None] * swept.mean(axis=0))

    def held_out(self, fold: int) -> Array:
        """Mark a fold's frames: every fifth sequence, or else every fifth stretch.

        Sequences serve if there are enough, and none is a large part of the data. Fold
        zero has the end of the data, which shows whether a drift extrapolates.
        """
        data, n_frames = self.data, len(self.data.frames)
        if len(data) >= N_FOLDS and data.lengths.max() <= 2 * n_frames / N_FOLDS:
            return data.per_frame(np.arange(len(data))[::-1] % N_FOLDS == fold)
        stretch = max(self.longest, n_frames // (10 * N_FOLDS))
        return np.arange(n_frames)[::-1] // stretch % N_FOLDS == fold

    def windows(
        self, is_used: Array, horizon: int, share: float = 1.0
    ) -> list[Windows]:
        """Return evenly spaced windows whose free runs stay among the frames used."""
        data, rows, n_others = self.data, np.arange(len(is_used)), np.cumsum(~is_used)
        ends = np.minimum(rows + horizon, data.per_frame(data.offsets[1:]) - 1)
        origins = np.flatnonzero((n_others[ends] == n_others) & (ends > rows))
        n_steps = share * min(_STEPS, _STEPS_A_FRAME * len(rows))
        n_windows = max(int(n_steps / (horizon + self._n_lead)), _FEWEST_WINDOWS)
        places = np.linspace(0, len(origins) - 1, min(n_windows, len(origins)))
        return self._cut(origins[places.astype(int)], horizon)

    def whole_runs(self) -> list[Windows]:
        """Return a window for each of some sequences, through to its end."""
        data = self.data
        origins = data.starts + np.minimum(self._n_lead, data.lengths - 1)
        longest = np.argsort(-data.lengths, kind="stable")[:_FEWEST_WINDOWS]
        return [
            self._cut(origins[[i]], max(int(data.lengths[i]) - self._n_lead - 1, 1))[0]
            for i in longest
        ]

    def errors(self, drift: Drift, windows: list[Windows]) -> tuple[Array, Array]:
        """Return the summed squared errors and their counts, by step and feature."""
        run = partial(free_run, drift, self.correction)
        squares = sum(own for own, _ in map_threads(run, windows, self.search.n_jobs))
        counts = sum(batch.counts() for batch in windows)
        return np.asarray(squares), counts * self.params.settings.summary.varies

    def loss(self, drift: Drift, windows: list[Windows]) -> float:
        """Return the loss on some windows of one horizon; zero on none."""
        return _pooled(*self.errors(drift, windows))[0] if windows else 0.0

    def widened(self, drift: Drift, size: int, rng: np.random.Generator) -> Drift:
        """Add fast units that bend among the data, and as yet have weights of zero."""
        x = self.regressors[:, :-1]
        varies = x.std(axis=0) > _LEAST_SIZE  # so a constant changes no other draw
        new = np.zeros((size - len(drift.projections), x.shape[1]))
        new[:, varies] = rng.standard_normal((len(new), varies.sum()))
        new[:, varies] /= x.std(axis=0)[varies]
        new /= np.maximum((x @ new.T).std(axis=0), _LEAST_SIZE)[:, None]
        biases = rng.standard_normal(len(new)) - new @ x.mean(axis=0)
        return Drift(
            drift.linear,
            np.vstack([drift.projections, np.column_stack([new, biases])]),
            np.pad(drift.weights, [(0, 0), (0, len(new))]),
        )

    def train(
        self, start: Drift, is_held: Array, horizons: list[int], share: float = 1.0
    ) -> Stage:
        """Return the best stage. The prior is on the distance from the `start`.

        If the data is only a `share` of all that was seen, the target is that share of
        the frames, plus the rest of what the start predicts. That stands for the past.
        """
        judges = self.windows(is_held, self.longest)
        coordinates = _Coordinates(start, *self._scales)
        vector, stages = flatten([np.zeros(part.shape) for part in start]), []
        for horizon in horizons:
            vector = self._descend(coordinates, vector, is_held, horizon, share)
            drift = coordinates.drift(vector)
            stages.append(Stage(drift, horizon, self.loss(drift, judges)))
        return min(stages, key=lambda stage: stage.loss)

    def horizons(self) -> list[int]:
        """Return the horizon of each stage.

        In few data, even a short one has a shorter before it: long runs teach only the
        mean path, and so little of paths that branch. In more, that forecasts worse.
        """
        horizons = [self.longest]
        if self.is_few and self.longest > 2 * _GROWTH:
            horizons.insert(0, self.longest // _GROWTH)
        while horizons[0] > _SHORTEST:
            horizons.insert(0, horizons[0] // _GROWTH)
        return horizons

    def _descend(
        self,
        coordinates: _Coordinates,
        vector: Array,
        is_held: Array,
        horizon: int,
        share: float,
    ) -> Array:
        """Lower the error over one horizon, for as long as the held-out frames gain."""
        windows = self.windows(~is_held, horizon)
        held = self.windows(is_held, horizon, 0.5)
        if not (windows and held and self.search.max_iter):
            return vector
        for batch in windows if share < 1 else ():
            free_run(coordinates.origin, self.correction, batch)
            targets, d = batch.frames[batch.n_lead :], self.data.n_features
            targets += (1 - share) * (
                batch.regressors[batch.n_lead + 1 :, :d] - targets
            )
        squares, counts = self.errors(coordinates.drift(vector), windows)
        _, precisions = _pooled(squares, counts)
        # Windows that overlap do not count an entry again.
        n_entries = min(counts.sum(), self.data.n_frames * counts.any(axis=0).sum())
        prior = _PRECISION_PER_ALPHA * self.params.settings.alpha / max(n_entries, 1.0)
        prior *= _STEP_SIZES[0] ** 2

        def objective(vector: Array) -> tuple[float, Array]:
            drift = coordinates.drift(vector)
            run = partial(free_run, drift, self.correction, precisions=precisions)
            squares, parts = zip(
                *map_threads(run, windows, self.search.n_jobs), strict=True
            )
            total = float((sum(squares) * precisions).sum())
            if not 0 < total < np.inf:
                return _BAD, np.zeros(len(vector))
            gradient = Drift(
                *(np.sum(each, 0) / total for each in zip(*parts, strict=True))
            )
            penalty = _instability(drift.linear, self._radius, gradient.linear)
            value = np.log(total) / 2 + penalty + prior * (vector @ vector) / 2
            return value, coordinates.gradient(gradient) + prior * vector

        def judge(vector: Array) -> float:
            drift = coordinates.drift(vector)
            return self.loss(drift, held) + _instability(drift.linear, self._radius)

        best, least, n_done, n_useful = vector, judge(vector), 0, 0

        def check(vector: Array) -> None:
            nonlocal best, least, n_done, n_useful
            n_done += 1
            if n_done % _CHECK_EVERY == 0 and (loss := judge(vector)) < least:
                n_useful = n_done if loss < least - _LEAST_GAIN else n_useful
                best, least = vector.copy(), loss
            if n_done > (1 + _PATIENCE_SHARE) * n_useful + _PATIENCE[self.is_few]:
                raise StopIteration

        n_iterations = min(self.search.max_iter, _MOST_ITERATIONS)
        options = {"maxiter": n_iterations, "maxcor": _MEMORY, "ftol": 0, "gtol": 0}
        with np.errstate(all="ignore"):
            last = minimize(
                objective,
                vector,
                jac=True,
                method="L-BFGS-B",
                callback=check,
                options=options,
            ).x
            return last if judge(last) < least else best

    def _cut(self, origins: Array, horizon: int) -> list[Windows]:
        space, gaps = self._space, self._space.gaps[:, None]
        gains = (gaps * gap_factors(self.params.step.rates, gaps)[0])[space.kinds]
        states, weights = self.regressors[:, : self._shape[0]], self.data.weights
        shape, weights = (self._n_lead, horizon), self.data.per_frame(weights)
        return cut_windows(space, states, gains, weights, origins, shape)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.params.settings.form.n_units, self.data.n_features

    @property
    def _length(self) -> float:
        """That of the sequence which an average frame is in, without blank frames."""
        is_seen = ~np.isnan(self.data.frames).all(axis=1)
        lengths = np.maximum(self.data.sum(is_seen.astype(float)), 1.0)
        return float(np.average(lengths, weights=lengths))

    @property
    def _n_lead(self) -> int:
        return int(min(_LEAD, self._length / 5))

    @cached_property
    def _space(self) -> StateSpace:
        return state_space(self.params, self.data)

    @cached_property
    def _radius(self) -> float:
        """The modulus beyond which a pole is penalised; at least that of the start."""
        linear, n = drift_of(self.params).linear, self._shape[0]
        own = np.abs(np.linalg.eigvals(np.eye(n) + linear[:, :n])).max()
        return max(float(own), 1 - 1 / (_GROWTH * self.longest + _SHORTEST))

    @cached_property
    def _scales(self) -> tuple[Array, Array]:
        """The size of each unit's changes, and a damped whitening of the regressors."""
        x, states = self.regressors, self.regressors[:, : self._shape[0]]
        sizes = np.sqrt((x**2).mean(axis=0))
        inverse = np.divide(
            1, sizes, out=np.zeros(len(sizes)), where=sizes > _LEAST_SIZE
        )
        energies, axes = np.linalg.eigh((x * inverse).T @ (x * inverse) / len(x))
        whiten = axes / np.sqrt(energies + _DAMPING) @ axes.T * inverse
        # Midway between a unit's spread and its increments, which may be far smaller.
        steps = np.diff(states, axis=0)[self.data.positions[1:] > 0]
        return np.sqrt(states.std(axis=0) * steps.std(axis=0))[:, None], whiten


class _Coordinates(NamedTuple):
    """The linear map from L-BFGS's vector to a drift."""

    origin: Drift
    sizes: Array
    whiten: Array

    def drift(self, vector: Array) -> Drift:
        """Apply the map."""
        linear, projections, weights = self._scaled(
            *unflatten(vector, list(self.origin))
        )
        changes = linear @ self.whiten, projections @ self.whiten, weights
        return Drift(*map(np.add, self.origin, changes))

    def gradient(self, by: Drift) -> Array:
        """Apply its transpose to the gradient for a drift."""
        parts = by.linear @ self.whiten.T, by.projections @ self.whiten.T, by.weights
        return flatten(self._scaled(*parts))

    def _scaled(self, *parts: Array) -> list[Array]:
        rows = self.sizes, np.ones(1), self.sizes
        return [
            a * b * part for a, b, part in zip(_STEP_SIZES, rows, parts, strict=True)
        ]


def _filter(space: StateSpace, *, keep: bool) -> kalman.Run:
    if len(space.projections):
        return gaussian.run_filter(space)
    return kalman.run_filter(space, keep=keep)


def _pooled(squares: Array, counts: Array) -> tuple[float, Array]:
    """Return the loss, and the precisions under which squared errors have its gradient.

    Errors are pooled by feature, and over groups of steps that double along the
    horizon. A group counts by the root of its size, since its errors are alike.
    """
    groups = np.log2(np.arange(len(squares)) + 1).astype(int)
    edges = np.flatnonzero(np.diff(groups, prepend=-1))
    squares, counts = (np.add.reduceat(each, edges) for each in (squares, counts))
    shares, is_seen = np.sqrt(counts) / (np.sqrt(counts).sum() or 1.0), counts > 0
    squares = np.where(is_seen, squares + _LEAST_SIZE**2 * counts, 1.0)
    loss = (shares * np.log(squares / np.where(is_seen, counts, 1.0))).sum() / 2
    return float(loss) if np.isfinite(loss) else np.inf, (shares / squares)[groups]


def _instability(linear: Array, radius: float, gradient: Array | None = None) -> float:
    """Return a penalty on poles beyond a radius, and add to any `gradient`.

    The fast units are bounded, so free runs are if the linear part is stable.
    """
    n = len(linear)
    matrix = np.eye(n) + linear[:, :n]
    if np.abs(np.linalg.eigvals(matrix)).max() <= radius:
        return 0.0
    poles, right = np.linalg.eig(matrix)
    excess = np.maximum(np.abs(poles) - radius, 0.0)
    if gradient is not None:
        by_poles = 2 * _STIFFNESS * excess * np.exp(-1j * np.angle(poles))
        gradient[:, :n] += (right * by_poles @ np.linalg.pinv(right)).real.T
    return _STIFFNESS * float(excess @ excess)
