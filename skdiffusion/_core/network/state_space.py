"""Every network, on some sequences, as one state-space model.

In internal units, and with ``k = kinds[t]``, the state z and the frames are

    z[t] = matrices[k] @ z[t - 1] + drives[t]
           + weights[k] @ expit(projections @ z[t - 1] + thresholds[t])
           + factors(z[t - 1]) * N(0, noises[k]),
    frames[t] = z[t] + N(0, diag(measurement)),    where frames[t] is not NaN.

Each option of a network is a choice of these arrays, which is made here alone:

    a linear network          no projections
    a logistic one            the identity as projections
    fast units                any number of projections, and thresholds from the inputs
    a first frame             kind zero, which has no matrix and no weights
    times, the exact step     a kind for each length of gap
    sub-steps                 blank frames
    inputs                    part of the drives
    lags                      further inputs, or copies of earlier frames in the state
    hidden units              columns of NaN
    units without noise       zero rows in the noises
    state dispersion          the curves that give the factors; otherwise those are one
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.runtime.compiled import plain, routine, vector_exp
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde import lags
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.step import in_steps
from skdiffusion._core.sde.transitions import tabulate
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps as gaps_of

# The kinds of a sequence's first frame, and of the others in the opening of lags.
_FIRST, _OPENING, _STEP = range(3)
_MATRICES_PER_GAP = 6.0  # its tables, and what they are made from
# What is added to a gap before it is rounded down to its sub-steps; and the most of
# them, so that a stray time costs little. The first is a hair over a half, so that
# rounding in the times cannot decide a gap of 2.5 steps.
_CUTS = 0.5 + 1e-6, 64
# The default drift's linear units do not saturate, so a step that is longer than the
# reference step would overshoot, and a run of such steps would diverge.
_DEFAULT_CUTS = 0.95 + 1e-6, 2000


class StateSpace(NamedTuple):
    """The model above. The state has `size` entries, observable units first.

    Attributes
    ----------
    frames, drives : ndarray of shape (n_frames, size)
    inputs : ndarray of shape (n_frames, n_inputs + 1)
        What the drives are made of: the inputs that the step reads, and a one.
    thresholds : ndarray of shape (n_frames, n_activations)
    kinds : ndarray of shape (n_frames,)
    offsets : ndarray of shape (n_sequences + 1,)
    gaps : ndarray of shape (n_kinds,)
        In reference steps. Zero marks frames that are drawn as first ones.
    matrices, noises : ndarray of shape (n_kinds, size, size)
    weights : ndarray of shape (n_kinds, size, n_activations)
    projections : ndarray of shape (n_activations, size)
    measurement : ndarray of shape (size,)
    knots, curves : ndarray
        The fields of `dispersion.Curves`, with no rows if the noise is constant.
    n_observed : int
    """

    frames: Array
    drives: Array
    inputs: Array
    thresholds: Array
    kinds: Array
    offsets: Array
    gaps: Array
    matrices: Array
    noises: Array
    weights: Array
    projections: Array
    measurement: Array
    knots: Array
    curves: Array
    n_observed: int

    def latent(self) -> Array:
        """Return the entries of the state that some frame does not show exactly."""
        return np.flatnonzero(
            np.isnan(self.frames).any(axis=0) | (self.measurement > 0)
        )

    def starting_at(self, means: Array, covariance: Array) -> StateSpace:
        """Give the first states another law, and hide the frames that led to it."""
        frames, drives, noises = map(np.copy, (self.frames, self.drives, self.noises))
        starts = self.offsets[:-1]
        frames[starts], drives[starts], noises[_FIRST] = np.nan, means, covariance
        return self._replace(frames=frames, drives=drives, noises=noises)

    def since(self, row: int) -> StateSpace:
        """Return a single sequence from one row on, as if that were its first."""
        return self._replace(
            frames=self.frames[row:],
            drives=self.drives[row:],
            inputs=self.inputs[row:],
            thresholds=self.thresholds[row:],
            kinds=np.append(_FIRST, self.kinds[row + 1 :]),
            offsets=np.array([0, len(self.frames) - row]),
        )


def state_space(
    params: NetworkParams,
    data: Sequences,
    *,
    companion: bool = False,
    dispersion: Array | None = None,
) -> StateSpace:
    """Write a network on some sequences, which have their sub-steps, as one record.

    Only in the `companion` form are earlier frames part of the state. Otherwise they
    are inputs, and one that is missing is held at its feature's latest value. The units
    have their own `dispersion`, unless one is given.
    """
    settings, form, step = params.settings, params.settings.form, params.step
    n, d = form.n_units, form.n_observed
    size, inputs = n + form.n_lagged * companion, step_inputs(settings, data)
    if form.n_lags > 1 and not companion:
        inputs = form.with_earlier(inputs, earlier_frames(settings, data))
    inputs = np.roll(form.standardise_inputs(inputs, len(data.frames)), 1, axis=0)
    gaps, kinds = _kinds(settings, data)
    require_memory(
        _MATRICES_PER_GAP * len(gaps) * size**2,
        f"A filter of {size} units over {len(gaps)} different gaps",
    )
    noise = step.noise * ~form.noiseless
    if dispersion is not None:
        correlation = form.to_attributes(step)["correlation"]
        noise = form.noise(step.rates, dispersion, correlation)
    *tables, projections = tabulate(
        form,
        step._replace(noise=noise),
        np.where(gaps > 0, gaps, 1.0),
        size,
        exact=settings.is_integrated,
    )
    matrices, noises, weights, currents = (plain(table[0]) for table in tables)
    thresholds = np.zeros((len(kinds), len(projections)))
    if settings.n_fast_units:  # the tables have them among the inputs
        currents, fast, ones = np.split(currents, [settings.n_currents, -1], axis=-1)
        currents = np.dstack([currents, ones + form.offset * fast.sum(-1)[..., None]])
        weights, projections = form.gain * fast, plain(params.projections[:, :n])
        thresholds = inputs @ params.projections[:, n:].T
    if len(gaps) == _STEP + 1:
        drives = inputs @ currents[_STEP].T
    else:
        drives = np.einsum("tij,tj->ti", currents[kinds], inputs)
    # A frame of the opening is a first frame that still shifts the copies along.
    matrices[_FIRST] = matrices[_OPENING, :n] = weights[:_STEP] = 0.0
    drives[kinds < _STEP, :n], noises[:_STEP, :n, :n] = params.first_state

    frames, measurement = np.full((len(kinds), size), np.nan), np.zeros(size)
    frames[:, :d], measurement[:d] = form.standardise(data.frames), params.measurement
    knots, curves = params.curves or (np.zeros((0, 0)), np.zeros((0, 0, 0)))
    return StateSpace(
        frames, drives, inputs, thresholds, kinds, data.offsets.copy(), gaps, matrices,
        noises, weights, projections, measurement, plain(knots), plain(curves), d,
    )  # fmt: skip


def step_inputs(settings: NetworkSettings, data: Sequences) -> Array | None:
    """Return the inputs of the step that leaves each frame: its own, and the next's."""
    if data.inputs is None or not settings.search:
        return data.inputs
    return np.hstack([data.inputs, np.roll(data.inputs, -1, axis=0)])


def earlier_frames(settings: NetworkSettings, data: Sequences) -> Array:
    """Return the frames before each frame, with missing entries held."""
    center = settings.summary.center
    return lags.earlier(lags.held(data, center), data, settings.n_lags, center)


def _kinds(settings: NetworkSettings, data: Sequences) -> tuple[Array, Array]:
    """Return the `gaps` and the `kinds` of a `StateSpace`."""
    gaps, kinds = np.ones(1), np.zeros(len(data.frames), dtype=np.int64)
    if data.times is not None:
        elapsed = in_steps(gaps_of(data, settings.summary.step), 1.0)
        gaps, kinds = np.unique(elapsed, return_inverse=True)
    if not gaps[0] > 0:
        raise ValueError("Two times are so close that the gap between them is zero.")
    kinds += _STEP
    if settings.n_lags > 1:
        lags.require_steps(gaps)
        kinds[data.clock < settings.n_lags - 0.5] = _OPENING
    kinds[data.starts] = _FIRST
    return np.append(np.zeros(_STEP), gaps), kinds


def takes_sub_steps(settings: NetworkSettings, data: Sequences) -> bool:
    """Tell whether gaps may be long, and one step must not cross them."""
    is_cut = settings.search or (settings.has_exact_step and not settings.is_integrated)
    if not is_cut or settings.n_lags > 1:
        return False
    return any(data.map(lambda chunk: chunk.times is not None))


def with_sub_steps(
    settings: NetworkSettings, data: Sequences
) -> tuple[Sequences, Array | slice]:
    """Cut long gaps by blank frames, if need be; also return the given frames' rows.

    A gap is cut into as many equal parts as it has reference steps. The cuts depend
    on no parameter, so training always sees one model.
    """
    if not takes_sub_steps(settings, data):
        return data, slice(None)
    # Each frame is followed by the blanks of the next gap, which hold its inputs.
    step = settings.summary.step
    n_steps = np.roll(gaps_of(data, step), -1)
    up, most = _DEFAULT_CUTS if settings.search else _CUTS
    counts = np.clip(np.floor(n_steps + up), 1, most).astype(int)
    require_memory(
        float(counts.sum()) * (data.n_features + 3),
        f"Cutting the gaps into {counts.sum()} sub-steps",
    )
    rows = np.repeat(np.arange(len(counts)), counts)
    given, fine = np.cumsum(counts) - counts, data.gather(rows, data.sum(counts))
    places = np.arange(len(rows)) - given[rows]
    fine.frames[places > 0] = np.nan
    times = data.clock[rows] + places * (step * n_steps / counts)[rows]
    return replace(fine, times=times), given


@routine
def noise_factors(space: StateSpace, t: int, state: Array, factors: Array) -> None:
    """Write the factors on the noise of the step from a `state` to frame t."""
    knots, curves = space.knots, space.curves
    factors.fill(0.0)
    for j in range(len(knots) if space.gaps[space.kinds[t]] > 0 else 0):
        k = 0
        for inner in range(1, knots.shape[1] - 1):
            k += state[j] > knots[j, inner]
        share = (state[j] - knots[j, k]) / (knots[j, k + 1] - knots[j, k])
        share = min(max(share, 0.0), 1.0)
        for i in range(len(curves)):
            factors[i] += (1 - share) * curves[i, j, k] + share * curves[i, j, k + 1]
    for i in range(len(factors)):
        factors[i] = vector_exp(factors[i])
