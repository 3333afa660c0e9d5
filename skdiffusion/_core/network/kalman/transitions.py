"""A linear network on some sequences, as a time-varying linear Gaussian model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.numerics.gaussian import outer
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde.exact_step import Flow, Generator
from skdiffusion._core.sde.step import gap_factors, in_steps
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps as gaps_of

_MATRICES_PER_GAP = 16.0  # its tables, and the sums and products of the E-step
_LARGEST_VARIANCE = 1e100  # of one step; the filter's products of more would overflow


class Transitions(NamedTuple):
    """The law ``x[t] = matrices[k] @ x[t - 1] + pushes[t] + N(0, noises[k])``.

    Here ``k = index[t]``. Entry zero of the tables stands for a first frame, and its
    matrix is zero. Each other entry stands for one length of gap.

    Attributes
    ----------
    matrices, noises : ndarray of shape (n_entries, n_units, n_units)
        A noise may be singular.
    gaps : ndarray of shape (n_entries,)
        In reference steps; one for entry zero.
    index : ndarray of shape (n_frames,)
    pushes : ndarray of shape (n_frames, n_units)
        What the biases and the inputs add.
    """

    matrices: Array
    noises: Array
    gaps: Array
    index: Array  # type: ignore[assignment]  # it hides a method of tuples
    pushes: Array


def transitions(
    params: NetworkParams, data: Sequences, dispersion: Array | None = None
) -> Transitions:
    """Tabulate the steps, with the units' own dispersions unless others are given."""
    form, law = params.settings.form, params.law
    gaps, index = _distinct_gaps(data, params.settings.summary.step)
    require_memory(
        _MATRICES_PER_GAP * len(gaps) * form.n_units**2,
        f"A filter of {form.n_units} units over {len(gaps)} different gaps",
    )
    noise = law.noise
    if dispersion is not None:
        correlation = form.to_attributes(params.step)["correlation"]
        (noise,) = form.noise(params.step.rates, dispersion, correlation)
    tabulate = _exact_steps if params.settings.is_integrated else _held_steps
    matrices, noises, pushes = tabulate(params, noise, gaps, index, data.inputs)
    matrices[0], noises[0] = 0.0, law.first_covariance
    pushes[data.starts] = law.first_mean
    return Transitions(plain(matrices), plain(noises), gaps, index, plain(pushes))


def _distinct_gaps(data: Sequences, step: float) -> tuple[Array, Array]:
    """Return the `gaps` and the `index` of `Transitions`."""
    if data.times is None:
        gaps, index = np.ones(1), np.zeros(len(data.frames), dtype=np.intp)
    else:
        gaps, index = np.unique(in_steps(gaps_of(data, step), 1.0), return_inverse=True)
    index += 1
    index[data.starts] = 0
    return np.append(1.0, gaps), index


def _held_steps(
    params: NetworkParams, noise: Array, gaps: Array, index: Array, inputs: Array | None
) -> tuple[Array, Array, Array]:
    """Return the matrices, noises and pushes of `sde.step`."""
    law = params.law
    gain, spread = gap_factors(law.rates, gaps[:, None])
    gain, spread = gain * gaps[:, None], spread * np.sqrt(gaps)[:, None]
    drift = law.weights + np.diag(np.expm1(-law.rates))
    matrices = np.eye(len(drift)) + gain[..., None] * drift
    pushes = gain.take(index, axis=0)
    pushes *= _currents(params, inputs)
    return matrices, noise * outer(spread, spread), pushes


def _exact_steps(
    params: NetworkParams, noise: Array, gaps: Array, index: Array, inputs: Array | None
) -> tuple[Array, Array, Array]:
    """Return the matrices, noises and pushes of `sde.exact_step`."""
    form, n = params.settings.form, len(noise)
    flow = Flow(Generator.of(params.step._replace(noise=noise[None])), gaps)
    overflows = ~(np.abs(flow.covariances).max(axis=(1, 2)) < _LARGEST_VARIANCE)
    if overflows.any() or not np.isfinite(flow.increments).all():
        raise np.linalg.LinAlgError(
            "The network is unstable, and its state grows out of bounds over a gap of "
            f"{gaps.max() * form.step:.3g}. Cut the sequence at that gap."
        )
    pushes = flow.increments[index, :, -1]
    if inputs is not None:
        before = (np.roll(inputs, 1, axis=0) - form.input_center) / form.input_scale
        for column, values in enumerate(before.T, start=n):
            pushes += flow.increments[index, :, column] * values[:, None]
    return np.eye(n) + flow.increments[..., :n], flow.covariances, pushes


def _currents(params: NetworkParams, inputs: Array | None) -> Array:
    """Return the drive of the biases, and of the inputs at the frame before."""
    form, drive = params.settings.form, params.step.drive[0]
    if inputs is None:
        return drive[:, -1]
    before = (np.roll(inputs, 1, axis=0) - form.input_center) / form.input_scale
    return drive[:, -1] + before @ drive[:, form.n_units : -1].T
