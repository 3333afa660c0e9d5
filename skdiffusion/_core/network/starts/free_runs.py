"""Training a drift on its free runs, from a linear fit.

One-step likelihood is nearly blind to errors that build up slowly, and EM moves slowly
where the state has little noise. So L-BFGS lowers the error of `multi_step` instead.
Fast units join with weights of zero, so each stage starts as the one before it ended.
Stages add fast units, and then lengthen the horizon. Held-out windows stop each stage,
and choose among the stages and the linear fit.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from skdiffusion._core.arrays import Array
from skdiffusion._core.network import gaussian, kalman
from skdiffusion._core.network.multi_step import Drift, Windows, cut_windows, free_run
from skdiffusion._core.network.params import NetworkLearner, NetworkParams
from skdiffusion._core.network.state_space import StateSpace, state_space
from skdiffusion._core.numerics.optimise import flatten, unflatten
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sde.step import gap_factors
from skdiffusion._core.sequences import Sequences

C = dict(
    Hmax=1000, lead=16, budget=12000, sizes=(0, 16), v0=1.4, vs=2.0, ws=0.25, H0=8, ratio=3,
    prior=10.0, pat=25, it=500, cor=30, eps=0.1, inc=0.5, pw=0.5, gain=0.02, stab=100.0, log=0, polish=0, hp=0, rew=1,
)


class Stage(NamedTuple):
    """A drift, the horizon that it was trained on, and its held-out loss."""

    drift: Drift
    horizon: int
    loss: float


def train_drift(
    params: NetworkParams,
    data: Sequences,
    rng: np.random.Generator,
    *,
    n_fast_units: int | None,
    horizon: int | None,
    max_iter: int,
    n_jobs: int | None,
) -> NetworkParams:
    """Improve a linear network; None leaves a setting to the held-out windows."""
    runs = FreeRuns(params, data, max_iter, n_jobs)
    horizons = [horizon or runs.longest]
    while horizons[0] > 2 * C["H0"]:
        horizons.insert(0, horizons[0] // C["ratio"])
    linear = current = Stage(runs.start, 1, runs.held_out_loss(runs.start))
    stages = []
    for size in C["sizes"] if n_fast_units is None else [n_fast_units]:
        trial = runs.stage(runs.widened(current.drift, size, rng), horizons[0])
        stages.append(trial)
        if size == 0 or C.get('grow', 1) : current = trial
    for longer in horizons[1:]:
        current = runs.stage(current.drift, longer)
        stages.append(current)
    best = linear
    for stage in stages:
        if stage.loss < best.loss - (C["gain"] if best is linear else 0.002):
            best = stage
    if C["log"]:
        print([f"{len(s.drift.projections)}/{s.horizon}:{s.loss - linear.loss:.2f}" for s in stages], end=" ")
    if best is not linear and C["polish"]:
        best = best._replace(drift=runs.stage(best.drift, best.horizon, C["polish"]).drift)
    return params if best is linear else with_drift(params, best.drift, best.horizon)


def with_drift(params: NetworkParams, drift: Drift, horizon: int) -> NetworkParams:
    """Return the network with another drift, whose leak stays as it is."""
    settings = replace(
        params.settings, n_fast_units=len(drift.projections), horizon=horizon
    )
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
    max_iter: int
    n_jobs: int | None

    @cached_property
    def start(self) -> Drift:
        """The network's own drift."""
        (rates,), (drive,), _ = self.params.step
        fast = self.params.settings.fast_columns
        linear = np.delete(drive, fast, axis=1)
        linear += np.eye(*linear.shape) * np.expm1(-rates)[:, None]
        return Drift(linear, self.params.projections, drive[:, fast])

    @cached_property
    def longest(self) -> int:
        """The horizon at which drifts are compared."""
        length = len(self.data.frames) / len(self.data)
        return max(int(min(C["Hmax"], length / 3, len(self.data.frames) / 10)), 1)

    def widened(self, drift: Drift, size: int, rng: np.random.Generator) -> Drift:
        """Add fast units, up to a number, along random directions among the data."""
        x = self._regressors
        new = rng.standard_normal((size - len(drift.projections), x.shape[1] - 1))
        new /= np.where(x[:, :-1].std(0) > 1e-9, x[:, :-1].std(0), np.inf)
        new *= C["v0"] / (x[:, :-1] @ new.T).std(axis=0)[:, None]
        biases = C["v0"] * rng.standard_normal(len(new)) - new @ x[:, :-1].mean(axis=0)
        return Drift(
            drift.linear,
            np.vstack([drift.projections, np.column_stack([new, biases])]),
            np.pad(drift.weights, [(0, 0), (0, len(new))]),
        )

    def held_out_loss(self, drift: Drift) -> float:
        """Return the loss by which drifts are compared."""
        loss = self._loss(drift, self._judges)
        if self.data.inputs is not None:
            loss += max(self._loss(drift, self._whole, 1.0) - self._whole_linear, 0.0)
        return loss

    @cached_property
    def _whole(self):
        return self._windows_at(self.data.starts + np.minimum(C["lead"], self.data.lengths - 1), int(self.data.lengths.max()))

    @cached_property
    def _whole_linear(self):
        return self._loss(self.start, self._whole, 1.0)

    def stage(self, start: Drift, horizon: int, polish: int = 0) -> Stage:
        """Lower the error over a horizon, for as long as held-out windows gain."""
        windows = self._windows(~self._is_held | (polish > 0), horizon, C["budget"])
        held = self._windows(self._is_held, horizon, C["budget"] // 2)
        squares, counts = self._sums(start, windows)
        precisions = _pooled(squares, counts)[1]
        n_entries = min(counts.sum(), self.data.n_frames * counts.shape[1])
        prior = C["prior"] * self.params.settings.alpha / n_entries * horizon ** C["hp"]
        rows, whiten = self._scales
        # The prior is on the distance from the network's own drift.
        origin = Drift(self.start.linear, start.projections, 0 * start.weights)
        origin.weights[:, : self.start.weights.shape[1]] = self.start.weights
        back = np.linalg.pinv(whiten)
        safe = np.where(rows > 0, rows, 1.0)
        first = [(start.linear - origin.linear) / safe @ back, 0 * start.projections, (start.weights - origin.weights) / safe / C["ws"]]

        def drift_at(vector: Array) -> Drift:
            linear, projections, weights = unflatten(0.1 * vector, first)
            return Drift(
                origin.linear + rows * linear @ whiten,
                origin.projections + C["vs"] * projections @ whiten,
                origin.weights + C["ws"] * rows * weights,
            )

        def objective(vector: Array) -> tuple[float, Array]:
            drift = drift_at(vector)
            parts = list(map_threads(lambda w: free_run(drift, self._correction, w, precisions), windows, self.n_jobs))
            total = (sum(part[0] for part in parts) * precisions).sum()
            if not 0 < total < np.inf:
                return 1e3, 0 * vector
            by = Drift(*(sum(each) / total for each in zip(*(p[1] for p in parts), strict=True)))
            penalty, by_linear = self._instability(drift.linear)
            gradient = flatten([rows * (by.linear + by_linear) @ whiten.T, C["vs"] * by.projections @ whiten.T, C["ws"] * rows * by.weights])
            value = np.log(total) / 2 + penalty + prior * 0.01 * (vector @ vector) / 2
            return value, 0.1 * gradient + prior * 0.01 * vector

        vector = 10 * flatten(first)
        best, losses = [vector], [self._loss(start, held)]
        state = [0, 0]

        def judge(vector: Array) -> None:
            state[0] += 1
            if state[0] % 5 or polish:
                return
            loss = self._loss(drift_at(vector), held) + self._instability(drift_at(vector).linear)[0]
            if loss < min(losses) - 1e-3 * C.get("tol", 2):
                state[1] = state[0]
            if loss < min(losses):
                best[0] = vector.copy()
            losses.append(loss)
            if state[0] > 1.3 * state[1] + C["pat"]:
                raise StopIteration

        options = {"maxiter": polish or min(self.max_iter, C["it"]), "maxcor": C["cor"], "ftol": 0, "gtol": 0}
        with suppress(StopIteration), np.errstate(all="ignore"):
            result = minimize(objective, vector, jac=True, method="L-BFGS-B", callback=judge, options=options)
        drift = drift_at(result.x if polish else best[0])
        if C["log"]: print(f"{state[1]}/{state[0]}", end=" ")
        return Stage(drift, horizon, self.held_out_loss(drift))

    def _instability(self, linear: Array) -> tuple[float, Array]:
        """Return a penalty on poles outside the unit circle, and its gradient."""
        n, gradient = len(linear), np.zeros(linear.shape)
        poles, right = np.linalg.eig(np.eye(n) + linear[:, :n])
        excess = np.maximum(np.abs(poles) - self._radius, 0.0)
        if excess.any():
            by_poles = 2 * C["stab"] * excess * np.exp(-1j * np.angle(poles))
            gradient[:, :n] = ((right * by_poles) @ np.linalg.pinv(right)).real.T
        return C["stab"] * float(excess @ excess), gradient

    @cached_property
    def _radius(self) -> float:
        n = len(self.start.linear)
        poles = np.linalg.eigvals(np.eye(n) + self.start.linear[:, :n])
        return max(float(np.abs(poles).max()), 1 - 1 / (3 * self.longest + 30))

    def _sums(self, drift: Drift, windows: list[Windows]) -> tuple[Array, Array]:
        parts = map_threads(lambda w: free_run(drift, self._correction, w)[0], windows, self.n_jobs)
        return sum(parts), sum(w.counts() for w in windows) * self.params.settings.summary.varies

    def _loss(self, drift: Drift, windows: list[Windows], power=None) -> float:
        loss = _pooled(*self._sums(drift, windows), power)[0]
        return loss if np.isfinite(loss) else np.inf

    @cached_property
    def _judges(self) -> list[Windows]:
        return self._windows(self._is_held, self.longest, C["budget"])

    @cached_property
    def _is_held(self) -> Array:
        """Which frames are held out: every fifth sequence, or every fifth stretch."""
        data, n_frames = self.data, len(self.data.frames)
        if len(data) >= 5:
            return data.per_frame(np.arange(len(data)) % 5 == 2)
        return np.arange(n_frames) // max(self.longest, n_frames // 50) % 5 == 2

    def _windows(self, is_used: Array, horizon: int, n_steps: int) -> list[Windows]:
        """Return evenly spaced windows whose free runs stay among the frames used."""
        data, rows = self.data, np.arange(len(is_used))
        n_others = np.cumsum(~is_used)
        ends = np.minimum(rows + horizon, data.per_frame(data.offsets[1:]) - 1)
        origins = np.flatnonzero((n_others[ends] == n_others) & (ends > rows) & (data.positions > 0))
        n_windows = min(max(n_steps // (horizon + self._n_lead), 16), len(origins))
        return self._windows_at(origins[np.linspace(0, len(origins) - 1, n_windows).astype(int)], horizon)

    def _windows_at(self, origins: Array, horizon: int) -> list[Windows]:
        space, data = self._space, self.data
        gaps = space.gaps[:, None]
        gains = (gaps * gap_factors(self.params.step.rates, gaps)[0])[space.kinds]
        shape, weights = (self._n_lead, horizon), data.per_frame(data.weights)
        return cut_windows(space, self._states, gains, weights, origins, shape)

    @cached_property
    def _n_lead(self) -> int:
        return int(min(C["lead"], len(self.data.frames) / len(self.data) / 5))

    @cached_property
    def _space(self) -> StateSpace:
        return state_space(self.params, self.data)

    def _filter(self, space: StateSpace) -> kalman.Run:
        if len(space.projections):
            return gaussian.run_filter(space)
        return kalman.run_filter(space, keep=True)

    @cached_property
    def _states(self) -> Array:
        return self._filter(self._space).filtered.means[:, : len(self.start.linear)]

    @cached_property
    def _regressors(self) -> Array:
        return np.hstack([self._states, self._space.inputs])

    @cached_property
    def _correction(self) -> Array:
        """The filter's mean gain, were no entry missing."""
        space, (n_frames, n) = self._space, self._states.shape
        frames, d = space.frames.copy(), space.n_observed
        frames[:, :d] = np.where(np.isnan(frames), self._states, frames)[:, :d]
        tree = self._filter(space._replace(frames=frames)).tree
        rows = np.flatnonzero(self.data.positions >= self._n_lead)[:: n_frames // 500 + 1]
        swept = tree.swept[tree.nodes[tree.node_of[rows], kalman.SLOT], :, :d].mean(axis=0)
        scales = np.where(np.arange(n) < d, space.measurement, 1.0)
        return plain(np.eye(n, d) + scales[:, None] * swept)

    @cached_property
    def _scales(self) -> tuple[Array, Array]:
        """The size of each unit, and the map that nearly whitens the regressors."""
        x, states = self._regressors, self._states
        sizes = np.sqrt((x**2).mean(axis=0))
        inverse = np.divide(1, sizes, out=np.zeros(len(sizes)), where=sizes > 1e-9)
        energies, axes = np.linalg.eigh((x * inverse).T @ (x * inverse) / len(x))
        whiten = axes / np.sqrt(energies + C["eps"]) @ axes.T * inverse
        steps = np.diff(states, axis=0)[self.data.positions[1:] > 0].std(axis=0)
        return (states.std(axis=0) ** (1 - C["inc"]) * steps ** C["inc"])[:, None], whiten


def _pooled(squares: Array, counts: Array, power=None) -> tuple[float, Array]:
    """Return the mean log of the errors' size, and their precisions.

    Errors are pooled by feature, over steps whose number doubles along the horizon.
    """
    groups = np.log2(np.arange(len(squares)) + 1).astype(int) * (power is None)
    edges = np.flatnonzero(np.diff(groups, prepend=-1))
    squares, counts = (np.add.reduceat(each, edges) for each in (squares, counts))
    shares = counts ** C["pw"] / (counts ** C["pw"]).sum()
    squares = squares + 1e-12 * counts + 1e-300
    variances = np.divide(squares, counts, out=np.ones(counts.shape), where=counts > 0)
    return float((shares * np.log(variances)).sum() / 2), (shares / squares)[groups]
