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

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, solve_discrete_lyapunov, solve_triangular

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.subspace.windows import Windows
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sequences import Sequences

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
    if d == 0 or n_steps <= 2 * (d + h + len(settings.summary.input_scale)):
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
