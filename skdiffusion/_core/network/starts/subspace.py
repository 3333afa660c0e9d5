"""Hidden units in closed form: the canonical variates of the past against the future.

The hidden state is that part of the earlier frames which best predicts the later ones,
beyond what the present frame predicts (Larimore, 1990). It is a filter of the past, so
it has no noise of its own, and EM could not move it. But a Gaussian process has many
Markov states, from that filter to its mirror image in the future (Faurre, 1976). The
one chosen here lies between them: its hidden units know a share of the coming noise.
Last, a change of basis makes their noise white, and independent of all other noise.

Only the covariance of windows of frames enters. Where entries are missing or times are
irregular, the windows are interpolated, which is good enough for a start.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, solve_discrete_lyapunov, solve_triangular

from skdiffusion._core.arrays import Array
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import in_steps
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps

_MOST_LAGS = 8  # on either side, unless there are more hidden units than that can fill
_FRAMES_PER_COLUMN = 20  # of the past; with fewer, canonical variates fit the noise
_MOST_COLUMNS = 256  # on either side; it bounds the cost
_SEQUENCE_SHARE = 0.25  # that one side of a window may span
_RIDGE = 0.1  # of each variance, where there are as many columns as windows
_LEAST_RIDGE = 1e-8  # for columns that repeat each other
_JITTER = 0.3  # of a correlation's standard error: restarts differ where data is weak
_HIDDEN_SHARE = 0.5  # of the way from the filter of the past to that of the future
_LEAST_EDGE = 0.5  # bounds the correction of an eigenvalue from very few windows
_LEAST_SIGNAL = 0.15  # of any direction's variance, once measurement noise is taken out
_SLOWEST_DECAY = 0.99  # of the filter, where its response is summed
_BLOCK_VALUES = 1 << 18  # of the windows that are in memory together
_MOST_WINDOWS = 100_000  # plenty for a covariance


class Subspace(NamedTuple):
    """The moments of a linear network's step, in internal units.

    The hidden units' noise has unit variance.

    Attributes
    ----------
    mean, covariance : ndarray
        Of all units after a reference step, all units before it, and the inputs.
    decay : ndarray of shape (n_hidden,)
        The share of each hidden unit's own value that survives the step.
    first_mean, first_variance : ndarray of shape (n_hidden,)
        Of the hidden units at the first frame.
    measurement : ndarray of shape (n_observed,)
        The variance of the measurement noise.
    n_steps : float
        The weight of the steps behind these moments.
    """

    mean: Array
    covariance: Array
    decay: Array
    first_mean: Array
    first_variance: Array
    measurement: Array
    n_steps: float


def fit_subspace(
    settings: NetworkSettings, data: Sequences, rng: np.random.Generator
) -> Subspace | None:
    """Return a linear network's moments, or None if the data holds too few steps."""
    live, h = np.flatnonzero(settings.summary.varies), settings.n_hidden
    d, n_steps = len(live), float(data.weights @ (data.lengths - 1))
    if d == 0 or n_steps <= 2 * (d + h + settings.n_currents):
        return None
    n_lags = _n_lags(settings, d, n_steps)
    windows = Windows(settings.form, data, live, n_lags)
    mean, covariance, count = windows.moments()
    if not count > 0:
        return None
    ridge = _LEAST_RIDGE + _RIDGE * (len(mean) / count) ** 2
    variances = np.diag(covariance)
    covariance += np.diag(ridge * np.where(variances > 0, variances, 1.0))
    measurement = np.zeros(settings.form.n_observed)
    if settings.has_measurement_noise:
        covariance, measurement[live] = _without_white_noise(
            windows, covariance, count, rng
        )

    # Each of these maps takes a window, less its mean, to what the map is named for.
    variates = _canonical_variates(windows, covariance, count, h, rng)
    select = np.eye(len(mean))
    later, state = (
        np.vstack(
            [
                select[windows.frames(t, t)],
                variates @ select[windows.frames(t - windows.n_lags, t - 1)],
            ]
        )
        for t in (1, 0)
    )
    maps = np.vstack([later, state, select[windows.inputs]])
    joint = maps @ covariance @ maps.T
    first_mean, first_covariance, _ = windows.moments(first=True)
    first_mean = state @ (first_mean - mean)
    first_covariance = state @ first_covariance @ state.T

    n = d + h
    unknown = _unknown_part(joint, d, n)
    joint, first_covariance = joint + unknown, first_covariance + unknown[:n, :n]
    basis = _white_basis(joint, first_covariance, d, n)
    change = np.eye(len(joint))
    change[:n, :n] = change[n : 2 * n, n : 2 * n] = basis
    joint = change @ joint @ change.T

    centre = maps @ mean
    centre[d:n] = centre[n + d : 2 * n] = 0.0  # a hidden unit's origin is free
    return Subspace(
        *_with_constant_features(settings, centre, joint),
        np.diag(_regress(joint, n)[0])[d:],
        basis[d:] @ first_mean,
        np.diag(basis @ first_covariance @ basis.T)[d:],
        measurement,
        count,
    )


def _with_constant_features(
    settings: NetworkSettings, mean: Array, covariance: Array
) -> tuple[Array, Array]:
    """Widen the moments of a step, from the units that vary to all."""
    form, summary = settings.form, settings.summary
    hidden, inputs = np.ones(form.n_hidden), np.ones(len(form.input_scale))
    varies = np.r_[summary.varies, hidden, summary.varies, hidden, inputs] > 0
    constant = form.standardise(summary.center)
    full_mean = np.r_[constant, hidden, constant, hidden, inputs]
    full = np.zeros((len(varies), len(varies)))
    full_mean[varies], full[np.ix_(varies, varies)] = mean, covariance
    return full_mean, full


def _n_lags(settings: NetworkSettings, d: int, n_steps: float) -> int:
    """Return how many frames a window holds before the present one, and after it."""
    wanted = max(_MOST_LAGS, 2 * settings.n_hidden / d)
    affordable = min(
        n_steps / (_FRAMES_PER_COLUMN * d),
        _MOST_COLUMNS / d,
        _SEQUENCE_SHARE * settings.summary.length,
    )
    return max(int(min(wanted, affordable)), 1)


def _regress(covariance: Array, n: int) -> tuple[Array, Array]:
    """Regress the first n variables on the others; return slopes and residuals."""
    std = np.sqrt(np.diag(covariance)[n:])
    std = np.where(std > 0, std, 1.0)
    inverse = np.linalg.pinv(covariance[n:, n:] / np.outer(std, std), hermitian=True)
    slopes = (covariance[:n, n:] / std) @ inverse / std
    return slopes, covariance[:n, :n] - slopes @ covariance[n:, :n]


def _without_white_noise(
    windows: Windows, covariance: Array, count: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the covariance less the most white noise that it holds, and that noise.

    At regular times, any smaller noise explains the frames as well; the largest leaves
    the smoothest state. Each feature's is in proportion to its variance given the rest
    of the window.
    """
    d, size = len(windows.features), len(covariance)
    columns = windows.frames(-windows.n_lags, windows.n_lags)
    white = windows.white_noise(rng)
    precision = np.linalg.inv(covariance)
    alone = 1 / np.diag(precision @ white)[columns].reshape(-1, d).mean(axis=0)
    white[columns] *= np.resize(alone, len(columns))[:, None]
    shares, vectors = eigh(white, covariance)
    # A sample's least eigenvalue falls short of the true one (Marchenko and Pastur).
    shortfall = max(1 - np.sqrt(size / count), _LEAST_EDGE)
    level = 1 / (shares[-1] * shortfall)
    left = np.maximum(1 - level * shares, _LEAST_SIGNAL)
    loadings = covariance @ vectors
    return loadings * left @ loadings.T, level * alone


def _canonical_variates(
    windows: Windows, covariance: Array, count: float, h: int, rng: np.random.Generator
) -> Array:
    """Return the map from the past to its h best variates, or to as many and zeros."""
    past = windows.frames(-windows.n_lags, -1)
    future = windows.frames(1, windows.n_lags)
    order = np.r_[past, future, windows.frames(0, 0), windows.inputs]
    p = len(past)
    _, partial = _regress(covariance[np.ix_(order, order)], p + len(future))
    of_past = np.linalg.cholesky(partial[:p, :p])
    of_future = np.linalg.cholesky(partial[p:, p:])
    half = solve_triangular(of_past, partial[:p, p:], lower=True)
    correlation = solve_triangular(of_future, half.T, lower=True)
    correlation += _JITTER / np.sqrt(count) * rng.standard_normal(correlation.shape)
    directions = np.linalg.svd(correlation)[2][:h]
    # A direction's sign is arbitrary, and must not hang on rounding.
    directions *= np.sign(directions @ rng.standard_normal(p))[:, None]
    variates = np.zeros((h, p))
    variates[:p] = solve_triangular(of_past.T, directions.T).T
    return variates


def _unknown_part(joint: Array, d: int, n: int) -> Array:
    """Return the moments that the hidden units gain by knowing some of the future.

    The most that they can gain, with the law of the frames unchanged, is the inverse of
    the information that all later frames hold about them.
    """
    added = np.zeros(joint.shape)
    if n == d:
        return added
    slopes, noise = _regress(joint, n)
    outward, decay = slopes[:d, d:n], slopes[d:, d:n]
    decay = decay / max(np.abs(np.linalg.eigvals(decay)).max() / _SLOWEST_DECAY, 1.0)
    # A unit that the frames hardly show gains no more than a variate's own variance.
    per_step = outward.T @ np.linalg.solve(noise[:d, :d], outward) + np.eye(n - d)
    information = solve_discrete_lyapunov(decay.T, per_step)
    gained = _HIDDEN_SHARE * np.linalg.inv(information)
    added[d:n, d:n] = added[n + d : 2 * n, n + d : 2 * n] = gained
    added[:n, n + d : 2 * n] = slopes[:, d:n] @ gained
    added[n + d : 2 * n, :n] = added[:n, n + d : 2 * n].T
    return added


def _white_basis(joint: Array, first_covariance: Array, d: int, n: int) -> Array:
    """Return the basis in which hidden noise is white, and the start uncorrelated."""
    _, noise = _regress(joint, n)
    order = np.r_[d:n, :d]
    slopes, own = _regress(noise[np.ix_(order, order)], n - d)
    variances, vectors = np.linalg.eigh(own)
    variances = np.maximum(variances, _LEAST_RIDGE)
    hidden = (
        vectors / np.sqrt(variances) @ vectors.T @ np.hstack([-slopes, np.eye(n - d)])
    )
    _, rotation = np.linalg.eigh(hidden @ first_covariance @ hidden.T)
    rotation *= np.copysign(1.0, rotation.sum(axis=0))
    return np.vstack([np.eye(d, n), rotation.T @ hidden])


@dataclass(frozen=True)
class Windows:
    """Each frame, with `n_lags` reference steps on either side, and its inputs.

    A window is one row: its frames in the order of time, then the inputs. Values
    are interpolated between those that were seen, and held beyond them.

    Attributes
    ----------
    features : ndarray of int
        Those that the windows hold.
    """

    form: StandardForm
    data: Sequences
    features: Array
    n_lags: int

    def frames(self, first: int, last: int) -> Array:
        """Return the columns of a range of frames, counted from the present one."""
        d = len(self.features)
        return np.arange((self.n_lags + first) * d, (self.n_lags + last + 1) * d)

    @property
    def inputs(self) -> Array:
        """The columns of the inputs."""
        n_values = (2 * self.n_lags + 1) * len(self.features)
        return n_values + np.arange(len(self.form.input_scale))

    def moments(self, *, first: bool = False) -> tuple[Array, Array, float]:
        """Return the mean, covariance and weight of all windows, or of the first ones.

        A window counts as far as its present frame and the next one were seen.
        """
        data = self.data
        weights = data.per_frame(data.weights)
        if first:
            rows = data.starts
        else:
            seen = np.mean(~np.isnan(data.frames[:, self.features]), axis=1)
            weights = weights * seen * np.roll(seen, -1)
            weights[data.offsets[1:] - 1] = 0.0
            rows = np.flatnonzero(weights)
            rows = rows[:: len(rows) // _MOST_WINDOWS + 1]
        origin = self._windows(data.starts[:1])[0]  # near enough to keep the digits
        total, gram = np.zeros(len(origin)), np.zeros((len(origin), len(origin)))
        for block in np.array_split(rows, len(rows) * len(origin) // _BLOCK_VALUES + 1):
            windows = self._windows(block) - origin
            total += weights[block] @ windows
            gram += windows.T * weights[block] @ windows
        count = float(weights[rows].sum())
        shift = total / (count or 1.0)
        return origin + shift, gram / (count or 1.0) - np.outer(shift, shift), count

    def white_noise(self, rng: np.random.Generator) -> Array:
        """Return what noise of unit variance on each entry adds to the covariance.

        It is simulated, since it is interpolated and held as the entries are.
        """
        frames, d = self.data.frames, len(self.features)
        noise = np.zeros(frames.shape)
        noise[:, self.features] = rng.standard_normal((len(frames), d))
        form = replace(self.form, center=0 * self.form.center, scale=self.form.scale**0)
        data = replace(self.data, frames=noise + 0 * frames)
        _, covariance, _ = replace(self, form=form, data=data).moments()
        columns = self.frames(-self.n_lags, self.n_lags)
        is_own = np.zeros(covariance.shape, dtype=bool)
        is_own[np.ix_(columns, columns)] = (columns[:, None] - columns) % d == 0
        return np.where(is_own, covariance, 0.0)

    def _windows(self, rows: Array) -> Array:
        data, clock = self.data, self._clock
        owners = np.searchsorted(data.offsets, rows, side="right") - 1
        first, last = data.starts[owners, None], data.offsets[owners + 1, None] - 1
        times = clock[rows, None] + np.arange(-self.n_lags, self.n_lags + 1)
        times = np.clip(times, clock[first], clock[last])
        before = np.searchsorted(clock, times, side="right") - 1
        frames = self._filled[before]
        if data.times is not None:
            after = np.minimum(before + 1, last)
            span = clock[after] - clock[before]
            share = (times - clock[before]) / np.where(span > 0, span, 1.0)
            frames += share[..., None] * (self._filled[after] - frames)
        inputs = None if data.inputs is None else data.inputs[rows]
        inputs = self.form.standardise_inputs(inputs, len(rows))[:, :-1]
        return np.hstack([*frames.swapaxes(0, 1), inputs])

    @cached_property
    def _clock(self) -> Array:
        """Time in reference steps, running on through all sequences."""
        return np.cumsum(in_steps(gaps(self.data, self.form.step), 1.0))

    @cached_property
    def _filled(self) -> Array:
        """The features in internal units, without missing entries."""
        data, clock = self.data, self._clock
        values = self.form.standardise(data.frames)[:, self.features]
        first = data.per_frame(data.starts)
        last = data.per_frame(data.offsets[1:] - 1)
        for column in values.T:
            missing = np.isnan(column)
            if missing.all():
                column[:] = 0.0
            elif missing.any():
                seen, holes = np.flatnonzero(~missing), np.flatnonzero(missing)
                # The first and last value that each hole's sequence shows, if any.
                low = np.searchsorted(seen, first[holes])
                high = np.searchsorted(seen, last[holes], side="right") - 1
                ends = clock[seen[np.minimum(low, high)]], clock[seen[high]]
                inside = np.interp(
                    np.clip(clock[holes], *ends), clock[seen], column[seen]
                )
                column[holes] = np.where(low <= high, inside, column[seen].mean())
        return values
