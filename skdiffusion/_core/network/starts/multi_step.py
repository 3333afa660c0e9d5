"""The error of a network's free runs over windows of frames, and its gradient.

A *window* starts from a filtered state. Over its first frames, the *lead-in*, a
constant gain corrects the state by the frames, as the filter would; that lets it settle
under a drift which is not the filter's. Then it runs freely, without noise, for
`horizon` frames. In internal units, and with ``x = (state, inputs, 1)``, a step adds

    gains * (linear @ x + weights @ activation(projections @ x)),

where the gains scale the reference step to the gap, as in `sde.step`. The gradient is
found by back-propagation through time. Arrays have the window as their last axis, so
each step of a batch is a few matrix products.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.state_space import StateSpace
from skdiffusion._core.runtime.compiled import kernel, plain, vector_exp

_BATCH = 64  # windows; their steps then stay in the processor's cache


class Drift(NamedTuple):
    """The mean increment of one reference step.

    Attributes
    ----------
    linear : ndarray of shape (n_units, n_regressors)
    projections : ndarray of shape (n_fast_units, n_regressors)
    weights : ndarray of shape (n_units, n_fast_units)
    """

    linear: Array
    projections: Array
    weights: Array


class Windows(NamedTuple):
    """A batch of windows.

    Attributes
    ----------
    regressors : ndarray of shape (n_steps + 1, n_regressors, n_windows)
        The inputs, and the first state. Each run writes the later states.
    frames : ndarray of shape (n_steps, n_observed, n_windows)
        NaN where an entry is missing, or lies outside the sequence.
    gains : ndarray of shape (n_steps, n_units, n_windows)
        Zero outside the sequence.
    weights : ndarray of shape (n_windows,)
    n_lead : int
        The number of steps of the lead-in.
    """

    regressors: Array
    frames: Array
    gains: Array
    weights: Array
    n_lead: int

    def counts(self) -> Array:
        """Return the weight of the entries at each step of the free run, by feature."""
        return ~np.isnan(self.frames[self.n_lead :]) @ self.weights


def cut_windows(
    space: StateSpace,
    states: Array,
    gains: Array,
    weights: Array,
    origins: Array,
    shape: tuple[int, int],
) -> list[Windows]:
    """Return the windows that run freely from the frames at some rows, the `origins`.

    The filtered `states`, the `gains` and the `weights` have one row a frame. The
    `shape` is the length of the lead-in and the horizon.
    """
    (n_lead, horizon), n, batches = shape, states.shape[1], []
    for start in range(0, len(origins), _BATCH):
        own = origins[start : start + _BATCH]
        owners = np.searchsorted(space.offsets, own, side="right") - 1
        first, stop = space.offsets[owners], space.offsets[owners + 1]
        rows = own + np.arange(1 - n_lead, horizon + 1)[:, None]
        is_inside = ((first < rows) & (rows < stop))[:, None]
        rows = rows.clip(0, len(states) - 1)
        regressors = np.zeros((len(rows) + 1, n + space.inputs.shape[1], len(own)))
        regressors[:-1, n:] = space.inputs[rows].swapaxes(1, 2)
        regressors[0, :n] = states[np.maximum(own - n_lead, first)].T
        frames = space.frames[rows, : space.n_observed].swapaxes(1, 2)
        frames = plain(np.where(is_inside, frames, np.nan))
        inside = plain(gains[rows].swapaxes(1, 2) * is_inside)
        batches.append(Windows(regressors, frames, inside, weights[own], n_lead))
    return batches


def free_run(
    drift: Drift, correction: Array, windows: Windows, precisions: Array | None = None
) -> tuple[Array, Drift]:
    """Return the summed squared errors, of shape (horizon, n_observed), and a gradient.

    It is that of half their sum times the `precisions`, and zero without those. The
    `correction` is the gain of the lead-in. Both results add across batches.
    """
    n_steps, d, _ = windows.frames.shape
    maps, squares = np.vstack(drift[:2]), np.zeros((n_steps, d))
    by_maps, by_weights = np.zeros(maps.shape), np.zeros(drift.weights.shape)
    scaled = np.zeros((0 if precisions is None else n_steps, d))
    if precisions is not None:
        scaled[windows.n_lead :] = precisions
    weights = plain(drift.weights)
    _run(maps, weights, correction, windows, scaled, squares, by_maps, by_weights)
    n = len(weights)
    return squares[windows.n_lead :], Drift(by_maps[:n], by_maps[n:], by_weights)


@kernel
def _run(
    maps: Array,
    weights: Array,
    correction: Array,
    windows: Windows,
    precisions: Array,
    squares: Array,
    by_maps: Array,
    by_weights: Array,
) -> None:
    """Run forwards and, given `precisions`, backwards. `maps` read the regressors."""
    regressors, frames, gains, shares, n_lead = windows
    (n_steps, d, size), (n, m) = frames.shape, weights.shape
    errors, activations = np.empty(frames.shape), np.empty((n_steps, m, size))
    sums, change = np.empty((n + m, size)), np.zeros((n, size))
    for t in range(n_steps):
        before = regressors[t]
        state = regressors[t + 1]
        error = errors[t]
        fast = activations[t]
        np.dot(maps, before, sums)
        for a in range(m):
            for w in range(size):
                fast[a, w] = 4 / (1 + vector_exp(-sums[n + a, w])) - 2
        if m:
            np.dot(weights, fast, change)
        for i in range(n):
            for w in range(size):
                added = sums[i, w] + change[i, w] if m else sums[i, w]
                state[i, w] = before[i, w] + gains[t, i, w] * added
        for i in range(d):
            total = 0.0
            for w in range(size):
                value = frames[t, i, w]
                error[i, w] = 0.0 if np.isnan(value) else value - state[i, w]
                total += shares[w] * error[i, w] ** 2
            squares[t, i] = total
        if t < n_lead:
            np.dot(correction, error, change)
            for i in range(n):
                for w in range(size):
                    state[i, w] += change[i, w]
    # The adjoint is the derivative for the state, and `sums` become theirs.
    adjoint, by_error = np.zeros((n, size)), np.zeros((d, size))
    on_state, into = np.ascontiguousarray(maps[:, :n].T), np.empty(maps.shape)
    for t in range(len(precisions) - 1, -1, -1):
        error, fast = errors[t], activations[t]
        if t < n_lead:
            np.dot(correction.T, adjoint, by_error)
        for i in range(d):
            for w in range(size):
                own = by_error[i, w] + precisions[t, i] * shares[w] * error[i, w]
                adjoint[i, w] -= 0.0 if np.isnan(frames[t, i, w]) else own
        for i in range(n):
            for w in range(size):
                sums[i, w] = adjoint[i, w] * gains[t, i, w]
        if m:
            by_weights += np.dot(sums[:n], fast.T)
            np.dot(weights.T, sums[:n], sums[n:])
        for a in range(m):
            for w in range(size):
                sums[n + a, w] *= 1 - fast[a, w] ** 2 / 4
        by_maps += np.dot(sums, regressors[t].T, into)
        adjoint += np.dot(on_state, sums, change)
