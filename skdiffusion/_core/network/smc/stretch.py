"""What the general filter does, compiled, for a dispersion that depends on the state.

A step's noise is scaled by a factor for each observable unit. The particles share those
factors if the frame before is complete, and `stretch` then only scales `std`. Otherwise
`std` takes their mean, and each particle keeps its *ratios* to it. The filter goes on
as if the noise were shared, on distances from each particle's predicted mean that are
divided by its ratios; the other routines here lead into those coordinates and back.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.law import Law
from skdiffusion._core.runtime.compiled import routine, vector_exp

_FAR = 1e6  # in standard deviations of a move: no particle could have made it


class Stretch(NamedTuple):
    """Working arrays, of shape (n_observed, n_particles) but for the last.

    Attributes
    ----------
    ratios : ndarray
    origins : ndarray
        The predicted means.
    drawn : ndarray of shape (n_slots, n_particles)
        The particles before they were stretched, which is how the guides saw them.
    """

    ratios: Array
    origins: Array
    drawn: Array


@routine
def _locate(knots: Array, unit: int, x: float) -> tuple[int, float]:
    """Return the knot below a value, and its share of the way to the next."""
    below = 0
    for k in range(1, knots.shape[1] - 1):
        below += x > knots[unit, k]
    share = (x - knots[unit, below]) / (knots[unit, below + 1] - knots[unit, below])
    return below, min(max(share, 0.0), 1.0)


@routine
def stretch(
    law: Law,
    frames: Array,
    slots: Array,
    t: int,
    values: Array,
    std: Array,
    work: Stretch,
) -> bool:
    """Scale the step from frame t; tell whether the particles' factors differ."""
    curves, ratios = law.curves, work.ratios
    n_observed, n_particles = ratios.shape
    differ = False
    for j in range(n_observed):
        if not np.isnan(frames[t, j]):
            k, share = _locate(law.knots, j, frames[t, j])
            for i in range(n_observed):
                low, high = curves[i, j, k], curves[i, j, k + 1]
                std[i] *= vector_exp(low + share * (high - low))
            continue
        for p in range(n_particles):
            k, share = _locate(law.knots, j, values[slots[j], p])
            for i in range(n_observed):
                low, high = curves[i, j, k], curves[i, j, k + 1]
                before = ratios[i, p] if differ else 0.0
                ratios[i, p] = before + low + share * (high - low)
        differ = True
    for i in range(n_observed if differ else 0):
        mean = 0.0
        for p in range(n_particles):
            mean += ratios[i, p] / n_particles
        std[i] *= vector_exp(mean)
        for p in range(n_particles):
            ratios[i, p] = vector_exp(ratios[i, p] - mean)
    return differ


@routine
def shrink_residuals(
    frames: Array, t: int, means: Array, log_weights: Array, work: Stretch
) -> None:
    """Divide the residuals of the observed entries, and the weights, by the ratios."""
    for i in range(len(work.ratios)):
        value = frames[t, i]
        for p in range(len(log_weights)):
            work.origins[i, p] = means[i, p]
        for p in range(0 if np.isnan(value) else len(log_weights)):
            means[i, p] = value - (value - means[i, p]) / work.ratios[i, p]
            log_weights[p] -= np.log(work.ratios[i, p])


@routine
def stretch_moments(
    frames: Array,
    t: int,
    means: Array,
    weights: Array,
    work: Stretch,
    mean: Array,
    variance: Array,
) -> None:
    """Correct the `mean` and the `variance` of the missing entries of frame t."""
    for i in range(len(work.ratios)):
        if not np.isnan(frames[t, i]):
            continue
        move, total, squares, growth = variance[i], 0.0, 0.0, 0.0
        for p in range(len(weights)):
            origin, ratio = work.origins[i, p], work.ratios[i, p]
            offset = origin + ratio * (means[i, p] - origin) - mean[i]
            move -= weights[p] * (means[i, p] - mean[i]) ** 2
            total += weights[p] * offset
            squares += weights[p] * offset**2
            growth += weights[p] * ratio**2
        mean[i] += total
        variance[i] = max(squares - total**2, 0.0) + growth * max(move, 0.0)


@routine
def stretch_moves(
    frames: Array,
    slots: Array,
    t: int,
    ancestors: Array,
    values: Array,
    centers: Array,
    work: Stretch,
) -> None:
    """Multiply the moves of the missing entries by their ancestors' ratios.

    Such a move has no density that all ancestors share, so their `centers` are set far
    apart, and the backward pass keeps the ancestor that made it.
    """
    for i in range(len(work.ratios)):
        slot = slots[i]
        for p in range(len(ancestors) if np.isnan(frames[t, i]) else 0):
            origin, ratio = work.origins[i, ancestors[p]], work.ratios[i, ancestors[p]]
            work.drawn[slot, p] = values[slot, p]
            values[slot, p] = origin + ratio * (values[slot, p] - origin)
            if len(centers):
                centers[t, slot, p] = _FAR * p
