"""The part of each step that no particle changes.

A step's *row* is here ``(increments, activations, values, inputs, 1)`` of the observed
units, then ``(increments, activations, values)`` of the hidden ones. The observed part
follows from two frames, so each SIMD lane takes a frame. It is always in float64, since
frames may be far from zero, and their increments small.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.numerics.products import four_rows
from skdiffusion._core.runtime.compiled import helper, kernel, plain
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    empty,
    exp,
    from_lanes,
    load,
    reshaped,
    splat,
    store,
    to_lanes,
    zeros,
)

KEEP, STEP_STD, FIRST_MEAN, FIRST_STD = range(4)  # the rows of `RegularStep.hidden`


class RegularStep(NamedTuple):
    """The step between complete frames that are one reference step apart.

    The observed units' residuals are whitened, then rotated so that the hidden units
    reach only the first ``n_directions = min(n_observed, n_hidden)`` of them. What is
    *shared* by all particles is a linear map of the observed part of the step's row,
    ``(increments, activations, values, inputs, 1)``.

    Attributes
    ----------
    units : ndarray of shape (2, n_observed)
        The centre and the inverse scale of the frames.
    activation : ndarray of shape (2,)
        Its offset and its gain.
    shared : ndarray of shape (n_hidden + n_observed, n_shared)
        From the observed part of a row to the hidden units' drive, then to the
        whitened and rotated residuals.
    coupling : ndarray of shape (n_hidden + n_directions, n_hidden)
        What a particle's activations add to the first of those.
    hidden : ndarray of shape (4, n_hidden)
        The share that survives a step, the noise of a step, and the first value's mean
        and standard deviation.
    log_peak : float
        The log density of a step without residuals, in the data's units.
    """

    units: Array
    activation: Array
    shared: Array
    coupling: Array
    hidden: Array
    log_peak: float

    def astype(self, dtype: type) -> RegularStep:
        """Return the same step for particles of a given precision."""
        return self._replace(
            activation=self.activation.astype(dtype),
            coupling=self.coupling.astype(dtype),
            hidden=self.hidden.astype(dtype),
        )


def regular_step(params: NetworkParams) -> RegularStep:
    """Do the algebra that no frame changes."""
    form, (rates, drive, noise) = params.settings.form, (v[0] for v in params.step)
    d, n, (first_mean, first) = form.n_observed, form.n_units, params.first_state
    whiten, log_peak = gaussian.whitener(noise[:d, :d])
    rotation, triangle = np.linalg.qr(whiten @ drive[:d, d:n], mode="complete")
    # From the observed part of a row to each unit's mean increment.
    observed = np.eye(n, d)
    leak = observed * np.expm1(-rates[:d])
    drift = np.hstack([np.zeros((n, d)), drive[:, :d], leak, drive[:, n:]])
    residuals = rotation.T @ whiten @ (np.eye(d, drift.shape[1]) - drift[:d])
    noise, first = (np.diag(c)[d:] for c in (noise * ~form.noiseless, first))
    return RegularStep(
        units=np.array([form.center[:d], 1 / form.scale[:d]]),
        activation=np.array([form.offset, form.gain]),
        shared=plain(np.vstack([drift[d:], residuals])),
        coupling=plain(np.vstack([drive[d:, d:n], -triangle[: n - d]])),
        hidden=np.array([np.exp(-rates[d:]), noise**0.5, first_mean[d:], first**0.5]),
        log_peak=float(log_peak - np.log(form.scale[:d]).sum()),
    )


@helper
def activate(activation: Array, x: Lanes) -> Lanes:
    """Apply eq. 5 to standardised values."""
    return activation[0] + activation[1] / (1.0 + exp(0.0 - x))


@kernel
def observe(
    step: RegularStep,
    frames: Array,
    inputs: Array,
    drive: Array,
    squares: Array,
    rows: Array,
) -> None:
    """Apply `step.shared` to the step to each frame; a first frame gets nonsense.

    The entries that particles add to go to `drive`, which has a column a frame. The two
    rows of `squares` get the sum of their squares, and that of the other entries. If
    there are `rows`, their observed part is written.
    """
    (n_frames, d), (n_results, n_shared) = frames.shape, step.shared.shape
    row, block = zeros(n_shared), zeros(2 * WIDTH)
    places, stops = empty(WIDTH, np.int64), empty(WIDTH, np.int64)
    store(row, (n_shared - 1, 0), splat(1.0))
    for t in range(0, n_frames, WIDTH):
        # Transpose into the lanes: each frame, the one before, and the inputs at that.
        for source, first, lag in (
            (frames, 0, 0),
            (frames, 2 * d, 1),
            (inputs, 3 * d, 1),
        ):
            n = source.shape[1]
            for lane in range(WIDTH):
                places[lane] = max(t + lane - lag, 0) * n
            to_lanes(reshaped(source, source.size), places, n, row[first:], 1, block)
        # Standardise, and turn the two frames into increments, activations and values.
        for i in range(d):
            center, inverse = step.units[0, i], step.units[1, i]
            x = (load(row, (2 * d + i, 0)) - center) * inverse
            store(row, (i, 0), (load(row, (i, 0)) - center) * inverse - x)
            store(row, (d + i, 0), activate(step.activation, x))
            store(row, (2 * d + i, 0), x)
        coupled = rest = splat(0.0)
        for i in range(0, n_results, 4):
            sums = four_rows(step.shared, i, 0, row, 0, 0, n_shared)
            for r in range(4):
                if i + r < len(drive):
                    store(drive, (i + r, t), sums[r])
                    coupled += sums[r] * sums[r]
                elif i + r < n_results:
                    rest += sums[r] * sums[r]
        store(squares, (0, t), coupled)
        store(squares, (1, t), rest)
        if len(rows):
            n = min(WIDTH, n_frames - t)
            for lane in range(n):
                places[lane] = (t + lane) * rows.shape[1]
                stops[lane] = places[lane] + n_shared
            from_lanes(row, 1, reshaped(rows, rows.size), places[:n], stops, block)
