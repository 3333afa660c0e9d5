"""The statistically linearised filter and smoother of a logistic network, compiled.

The first units may be known exactly at every frame. Covariances are kept only for the
`n_latent` units after those. A *pair* is a Gaussian over these units at one frame and
then at the frame before, so its arrays have ``2 * n_latent`` entries an axis.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.law import Law
from skdiffusion._core.network.smc.general_kernels import span
from skdiffusion._core.numerics.gaussian import LOG_2PI
from skdiffusion._core.runtime.compiled import helper, kernel, routine, vector_exp

# Gauss-Hermite quadrature, which gives a logistic function's mean and variance to three
# digits up to a standard deviation of two.
NODES, MASSES = hermegauss(12)
MASSES = MASSES / MASSES.sum()
# A variance that conditioning has shrunk by more than this is rounding error.
_LEAST_SHARE = 1e-12
_LEVEL, _SLOPE, _SECOND, _THIRD, _INVERSE_STD = range(5)  # the rows of an expansion


class Track(NamedTuple):
    """What the filter knows at each frame, and the smoother then revises.

    Attributes
    ----------
    log_frames : ndarray of shape (n_frames,)
        The Gaussian approximation of ``log p(frame | those before)``.
    predicted : ndarray of shape (n_frames, n_units)
        The mean, given the frames before.
    means, covariances : ndarray
        Of the pair that ends at each frame.
    """

    log_frames: Array
    predicted: Array
    means: Array
    covariances: Array


@kernel
def run_filter(
    law: Law,
    frames: Array,
    pushes: Array,
    gaps: Array,
    offsets: Array,
    resume: bool,
    track: Track,
) -> None:
    """Filter each sequence; with `resume`, `track` already describes its first frame.

    `frames` has a column for every unit, and NaN where none is observed. `pushes` is
    the share of the drive that comes from all but the latent units.
    """
    n, k = frames.shape[1], track.means.shape[1] // 2
    low = n - k
    # All units at this frame, then the latent ones at the frame before.
    mean, joint, row = np.empty(n + k), np.empty((n + k, n + k)), np.empty(n + k)
    keep, gain, std = np.ones(n), np.ones(n), np.ones(n)
    noise, weights = np.empty((n, n)), np.empty((k, n))
    expansion, spread = np.empty((5, k)), np.zeros((2 * k, 2 * k))
    # How the step depends on the latent units, and on what linearising them leaves.
    effects, product = np.empty((2 * k, n)), np.empty((2 * k, n))
    carried, gap = np.empty((n, n)), -1.0
    for sequence in range(len(offsets) - 1):
        first = offsets[sequence]
        for t in range(first + resume, offsets[sequence + 1]):
            if t == first:
                for i in range(n + k):
                    mean[i] = law.first_mean[i] if i < n else 0.0
                    for j in range(n + k):
                        joint[i, j] = law.first_covariance[i, j] if max(i, j) < n else 0
            else:
                if gaps[t] != gap:
                    gap = gaps[t]
                    span(law.rates, gap, keep, gain, std)
                    for i in range(n):
                        for j in range(n):
                            noise[i, j] = std[i] * law.noise[i, j] * std[j]
                        for j in range(k):
                            weights[j, i] = gain[i] * law.weights[i, low + j]
                _expand(law, track, t - 1, 0, expansion)
                for i in range(n):
                    own = frames[t - 1, i] if i < low else track.means[t - 1, i - low]
                    mean[i] = keep[i] * own + gain[i] * pushes[t - 1, i]
                for a in range(k):
                    mean[n + a] = track.means[t - 1, a]
                    for i in range(n):
                        mean[i] += weights[a, i] * expansion[_LEVEL, a]
                        effects[a, i] = weights[a, i] * expansion[_SLOPE, a]
                        effects[k + a, i] = weights[a, i]
                    effects[a, low + a] += keep[low + a]
                    for b in range(k):
                        value = track.covariances[t - 1, a, b]
                        joint[n + a, n + b] = spread[a, b] = value
                        spread[k + a, k + b] = _remainder(expansion, a, b, value)
                np.dot(spread, effects, product)
                np.dot(effects.T, product, carried)
                for i in range(n):
                    for j in range(n):
                        joint[i, j] = noise[i, j] + carried[i, j]
                    for a in range(k):
                        joint[i, n + a] = product[a, i]
            for i in range(n):
                track.predicted[t, i] = mean[i]
            track.log_frames[t] = _observe(law, frames, t, low, mean, joint, row)
            for a in range(2 * k):
                track.means[t, a] = mean[low + a]
                for b in range(a, 2 * k):
                    value = joint[low + a, low + b]
                    track.covariances[t, a, b] = track.covariances[t, b, a] = value


@routine
def _expand(law: Law, track: Track, t: int, start: int, expansion: Array) -> None:
    """Expand the activations in Hermite polynomials, for the half of a pair at `start`.

    The third coefficient also takes up the variance of all later ones.
    """
    for a in range(expansion.shape[1]):
        center = track.means[t, start + a]
        std = np.sqrt(max(track.covariances[t, start + a, start + a], 0.0))
        middle = 1 / (1 + vector_exp(-center))
        level = first = second = third = square = 0.0
        for q in range(len(NODES) if std > 0.0 else 0):
            z = NODES[q]
            change = 1 / (1 + vector_exp(-center - std * z)) - middle
            mass = MASSES[q] * change
            level, square = level + mass, square + mass * change
            first, second = first + mass * z, second + mass * (z * z - 1)
            third += mass * z * (z * z - 3)
        inverse = 1 / std if std > 0.0 else 0.0
        rest = max(square - level**2 - first**2 - second**2 / 2, 0.0)
        expansion[_LEVEL, a] = law.offset + law.gain * (middle + level)
        expansion[_SLOPE, a] = law.gain * first * inverse
        expansion[_SECOND, a] = law.gain * second / np.sqrt(2.0)
        expansion[_THIRD, a] = law.gain * np.copysign(np.sqrt(rest), third)
        expansion[_INVERSE_STD, a] = inverse


@helper
def _remainder(expansion: Array, a: int, b: int, covariance: float) -> float:
    """Return the covariance of two activations beyond their slopes (Mehler, 1866)."""
    rho = covariance * expansion[_INVERSE_STD, a] * expansion[_INVERSE_STD, b]
    rho = min(max(rho, -1.0), 1.0)
    second = expansion[_SECOND, a] * expansion[_SECOND, b]
    return rho * rho * (second + rho * expansion[_THIRD, a] * expansion[_THIRD, b])


@routine
def _observe(
    law: Law, frames: Array, t: int, low: int, mean: Array, joint: Array, row: Array
) -> float:
    """Condition on one entry after another, and return their log density.

    Only the upper triangle of `joint` counts, and only from `low` on afterwards.
    """
    size, log_density = len(mean), 0.0
    for i in range(len(law.measurement)):
        if np.isnan(frames[t, i]):
            continue
        variance, surprise = joint[i, i] + law.measurement[i], frames[t, i] - mean[i]
        log_density -= (LOG_2PI + np.log(variance) + surprise**2 / variance) / 2
        start, inverse = min(i + 1, low), 1 / variance
        for a in range(start, size):
            row[a] = joint[min(a, i), max(a, i)]
        for a in range(start, size):
            share = row[a] * inverse
            mean[a] += share * surprise
            for b in range(np.uint64(a), np.uint64(size)):
                joint[a, b] -= share * row[b]
        if law.measurement[i] == 0.0 and i >= low:  # leave no rounding error
            mean[i] = frames[t, i]
            for a in range(size):
                joint[a, i] = joint[i, a] = 0.0
    return log_density


@kernel
def run_smoother(offsets: Array, track: Track) -> None:
    """Turn filtered pairs into smoothed ones, last frame first (Rauch et al., 1965)."""
    means, pairs = track.means, track.covariances
    k = means.shape[1] // 2
    system, slopes = np.empty((k, 2 * k)), np.empty((k, k))
    change, cross, back = np.empty((k, k)), np.empty((k, k)), np.empty((k, k))
    for sequence in range(len(offsets) - 1):
        first = offsets[sequence]
        for t in range(offsets[sequence + 1] - 2, first - 1, -1):
            _regress(pairs, t, system, slopes)
            # The next pair has this frame's smoothed moments as its second half.
            for a in range(k):
                shift = means[t + 1, k + a] - means[t, a]
                means[t, a] = means[t + 1, k + a]
                for b in range(k):
                    means[t, k + b] += shift * slopes[a, b]
                    change[a, b] = pairs[t + 1, k + a, k + b] - pairs[t, a, b]
                    pairs[t, a, b] = pairs[t + 1, k + a, k + b]
            np.dot(change, slopes, cross)
            np.dot(slopes.T, cross, back)
            for a in range(k):
                for b in range(k):
                    pairs[t, a, k + b] += cross[a, b]
                    pairs[t, k + b, a] = pairs[t, a, k + b]
                    pairs[t, k + a, k + b] += (back[a, b] + back[b, a]) / 2


@routine
def _regress(pairs: Array, t: int, system: Array, slopes: Array) -> None:
    """Regress a pair's second half on its first; an entry that is known gets zeros."""
    k = len(slopes)
    for a in range(k):
        for b in range(2 * k):
            system[a, b] = pairs[t, a, b]
    for a in range(k):  # Gauss-Jordan elimination
        is_known = not system[a, a] > _LEAST_SHARE * abs(pairs[t, a, a])
        inverse = 0.0 if is_known else 1 / system[a, a]
        for b in range(2 * k):
            system[a, b] *= inverse
        for other in range(k):
            share = system[other, a]
            for b in range(np.uint64(a), np.uint64(2 * k if other != a else 0)):
                system[other, b] -= share * system[a, b]
    for a in range(k):
        for b in range(k):
            slopes[a, b] = system[a, k + b]


@kernel
def expand_steps(law: Law, track: Track, later: Array) -> Array:
    """Expand the activations that drive the steps to the `later` frames."""
    k = track.means.shape[1] // 2
    expansions = np.empty((len(later), 5, k))
    for step in range(len(later)):
        _expand(law, track, later[step], k, expansions[step])
    return expansions


def mean_activations(expansions: Array) -> Array:
    """Return the means of the activations that `expand_steps` has expanded."""
    return expansions[:, _LEVEL]


@kernel
def scatter_of_rows(
    track: Track, later: Array, expansions: Array, gaps: Array, weights: Array
) -> Array:
    """Sum the covariances of the latent increments, activations and values in rows."""
    pairs, k = track.covariances, expansions.shape[2]
    total = np.zeros((3 * k, 3 * k))
    for step in range(len(later)):
        t, gap, weight = later[step], gaps[step], weights[step]
        expansion, short, long = expansions[step], weight / gap, weight * gap
        for a in range(k):
            for b in range(k):
                before, slope = pairs[t, k + a, k + b], expansion[_SLOPE, b]
                moved = pairs[t, a, k + b] - before
                total[a, b] += short * (pairs[t, a, b] - pairs[t, k + a, b] - moved)
                # By Stein's lemma, an activation covaries as its mean slope says.
                total[a, k + b] += weight * moved * slope
                total[a, 2 * k + b] += weight * moved
                linear = long * expansion[_SLOPE, a] * before
                rest = long * _remainder(expansion, a, b, before)
                total[k + a, k + b] += linear * slope + rest
                total[k + a, 2 * k + b] += linear
                total[2 * k + a, 2 * k + b] += long * before
    for a in range(3 * k):
        for b in range(a):
            total[a, b] = total[b, a]
    return total
