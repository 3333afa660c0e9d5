"""A network's steps as matrices, and their linearisation under a Gaussian.

Over one gap, the *state* z, in the internal units of `step`, goes to

    matrix @ z + weights @ expit(projections @ z) + currents @ (inputs, 1) + noise.

The state is the units. In the *companion form* of a network with lags, copies of the
earlier frames follow them, and a step shifts those along. A linear network has no
activations, so its `weights` have no columns.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.gaussian import outer
from skdiffusion._core.runtime.compiled import helper, kernel, routine
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    exp,
    if_above,
    load,
    maximum,
    splat,
    sqrt,
    store,
)
from skdiffusion._core.sde.exact import Flow, Generator
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import StepParams, gap_factors

LEVEL, SLOPE, SECOND, THIRD, INVERSE_STD = range(5)  # the terms that `expand` returns

_LARGEST_VARIANCE = 1e100  # of one step; a filter's products of more would overflow
# Gauss-Hermite quadrature, which gives a logistic function's mean and variance to three
# digits up to a standard deviation of two.
_NODES, _MASSES = hermegauss(12)
_MASSES = _MASSES / _MASSES.sum()
_LEAST_STD = 1e-6  # below this the tangent is exact, and the quadrature only rounding


class Transitions(NamedTuple):
    """The steps of several networks over several gaps.

    Attributes
    ----------
    matrices, noises : ndarray of shape (n_networks, n_gaps, size, size)
    weights : ndarray of shape (n_networks, n_gaps, size, n_activations)
    currents : ndarray of shape (n_networks, n_gaps, size, n_inputs + 1)
        Earlier frames count among the inputs, unless they are in the state.
    projections : ndarray of shape (n_activations, size)
    """

    matrices: Array
    noises: Array
    weights: Array
    currents: Array
    projections: Array


def tabulate(
    form: StandardForm, step: StepParams, gaps: Array, size: int, *, exact: bool = False
) -> Transitions:
    """Return the held step, or the `exact` one, for a state of `size` entries."""
    n, d = form.n_units, form.n_observed
    decay, drive, noise = (_exact_steps if exact else _held_steps)(form, step, gaps)
    matrices, noises, weights = np.zeros((3, *drive.shape[:2], size, size))
    matrices[..., np.arange(n), np.arange(n)] = decay
    noises[..., :n, :n], weights[..., :n, :n] = noise, drive[..., :n]
    if size > n:
        matrices[..., np.arange(n, size), np.r_[:d, n : size - d]] = 1.0
        weights[..., :n, n : n + form.n_lagged] = drive[..., form.lag_columns]
        drive = np.delete(drive, form.lag_columns, axis=-1)
    currents = np.zeros((*matrices.shape[:3], drive.shape[-1] - n))
    currents[..., :n, :] = drive[..., n:]
    if form.is_linear:
        none = np.zeros((0, size))
        return Transitions(matrices + weights, noises, weights[..., :0], currents, none)
    currents[..., -1] += form.offset * weights.sum(axis=-1)
    return Transitions(matrices, noises, form.gain * weights, currents, np.eye(size))


def _held_steps(
    form: StandardForm, step: StepParams, gaps: Array
) -> tuple[Array, Array, Array]:
    """Return the decay, the drive and the noise, by network and gap."""
    rates, gaps = step.rates[:, None], gaps[:, None]
    gain, spread = gap_factors(rates, gaps)
    drive, std = (gaps * gain)[..., None] * step.drive[:, None], np.sqrt(gaps) * spread
    return np.exp(-rates * gaps), drive, step.noise[:, None] * outer(std, std)


def _exact_steps(
    form: StandardForm, step: StepParams, gaps: Array
) -> tuple[Array, Array, Array]:
    """Return the same for one linear network, whose leak is part of its drive."""
    flow = Flow(Generator.of(step), gaps)
    is_bounded = np.abs(flow.covariances).max() < _LARGEST_VARIANCE
    if not (is_bounded and np.isfinite(flow.increments).all()):
        raise np.linalg.LinAlgError(
            "The network is unstable, and its state grows out of bounds over a gap of "
            f"{gaps.max() * form.step:.3g}. Cut the sequence at that gap."
        )
    return np.ones(1), flow.increments[None], flow.covariances[None]


@helper
def expand(center: Lanes, std: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    """Expand the logistic function of a Gaussian variable in Hermite polynomials.

    The first two terms are its mean and its regression slope. The third coefficient
    also takes up the variance of all later ones.
    """
    middle = 1.0 / (1.0 + exp(0.0 - center))
    level = first = second = third = square = splat(0.0)
    for q in range(len(_NODES)):
        z = _NODES[q]
        change = 1.0 / (1.0 + exp(0.0 - center - std * z)) - middle
        mass = _MASSES[q] * change
        level, square = level + mass, square + mass * change
        first, second = first + mass * z, second + mass * (z * z - 1)
        third += mass * (z * (z * z - 3))
    inverse = if_above(std, _LEAST_STD, 1.0 / std, 0.0)
    slope = if_above(std, _LEAST_STD, first * inverse, middle * (1.0 - middle))
    rest = square - level * level - first * first - 0.5 * second * second
    third = sqrt(maximum(rest, 0.0)) * if_above(0.0, third, -1.0, 1.0)
    return middle + level, slope, second * 0.5**0.5, third, inverse


@helper
def remainder(correlation: Lanes, seconds: Lanes, thirds: Lanes) -> Lanes:
    """Return the covariance of two activations beyond their slopes (Mehler, 1866).

    `seconds` and `thirds` are the products of their terms of `expand`.
    """
    rho = maximum(correlation, -1.0)
    rho = if_above(rho, 1.0, 1.0, rho)
    return rho * rho * (seconds + rho * thirds)


def linearising_room(projections: Array) -> Array:
    """Return the working array of `linearise`."""
    return np.zeros((len(projections) + 8, max(projections.shape)))


@routine
def linearise(
    weights: Array,
    projections: Array,
    thresholds: Array,
    before: tuple[Array, Array],
    step: tuple[Array, Array, Array],
    room: Array,
) -> None:
    """Add the activations to a linear `step`: to its matrix, its drive and its noise.

    This is statistical linearisation. Under the Gaussian `before`, a mean and a
    covariance, each activation is replaced by its regression on the state, and what
    the regressions leave becomes noise. The `thresholds` add to their arguments.
    """
    (mean, covariance), (matrix, drive, noise) = before, step
    (m, n), terms = projections.shape, room[:5]
    centers, row, column, with_state = room[5], room[6], room[7], room[8:]
    # The mean and the variance of each activation's argument.
    for a in range(m):
        centers[a], row[a] = thresholds[a], 0.0
        with_state[a].fill(0.0)
        for j in range(n):
            if projections[a, j] != 0.0:
                centers[a] += projections[a, j] * mean[j]
                for i in range(n):
                    with_state[a, i] += projections[a, j] * covariance[j, i]
        for j in range(n):
            row[a] += projections[a, j] * with_state[a, j]
    for a in range(0, m, WIDTH):
        std = sqrt(maximum(load(row, (a,)), 0.0))
        for k, term in enumerate(expand(load(centers, (a,)), std)):
            store(terms, (k, a), term)
    for a in range(m):
        slope, inverse = terms[SLOPE, a], terms[INVERSE_STD, a]
        intercept = terms[LEVEL, a] - slope * (centers[a] - thresholds[a])
        for i in range(len(drive)):
            drive[i] += weights[i, a] * intercept
        for j in range(n):
            for i in range(len(drive) if projections[a, j] != 0.0 else 0):
                matrix[i, j] += weights[i, a] * slope * projections[a, j]
        if inverse == 0.0:
            continue
        # Row a of the remainders' covariance, and its way through the weights.
        for b in range(m):
            total = 0.0
            for j in range(n):
                total += with_state[a, j] * projections[b, j]
            row[b] = total * inverse * terms[INVERSE_STD, b]
        for b in range(0, m, WIDTH):
            seconds = terms[SECOND, a] * load(terms, (SECOND, b))
            thirds = terms[THIRD, a] * load(terms, (THIRD, b))
            store(row, (b,), remainder(load(row, (b,)), seconds, thirds))
        for i in range(len(drive)):
            total = 0.0
            for b in range(m):
                total += weights[i, b] * row[b]
            column[i] = total
        for i in range(len(drive)):
            for j in range(len(drive)):
                noise[i, j] += weights[i, a] * column[j]


@kernel
def linearise_each(
    weights: Array,
    projections: Array,
    thresholds: Array,
    before: tuple[Array, Array],
    steps: tuple[Array, Array, Array],
    room: Array,
) -> None:
    """Apply `linearise` along a first axis of all but the projections and the room."""
    for t in range(len(weights)):
        step = steps[0][t], steps[1][t], steps[2][t]
        own = before[0][t], before[1][t]
        linearise(weights[t], projections, thresholds[t], own, step, room)
