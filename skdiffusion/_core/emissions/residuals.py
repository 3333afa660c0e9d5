"""Quantile residuals (Dunn and Smyth, 1996), from the tails of distributions.

    residual = Phi^-1(P(X < x) + u P(X = x)),    u uniform between 0 and 1,

where X is one feature, given the earlier frames. *Tails* hold the logarithm of that
probability and of its complement, along a first axis of length two. Each is computed on
its own, so that both ends keep their digits. Those of a mixture are the weighted sums
of its parts' tails, under the same `uniforms` u.
"""

from __future__ import annotations

import zlib

import numpy as np
from scipy import special

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences

_LEAST_TAIL = 1e-280  # SciPy's lose their digits a little below it
# On an arc over which the density falls by at most exp(-_DROP), these nodes give its
# integral to ten digits; and what lies further out is lost in rounding.
_DROP, _NODES = 36.0, np.polynomial.legendre.leggauss(24)


def draw_uniforms(data: Sequences, n_features: int, seed: int) -> list[Array]:
    """Draw u for each sequence, from a stream that its own values choose.

    Equal sequences continue one stream; else a table of counts would repeat a few u.
    """
    frames = data.split(np.nan_to_num(data.frames))
    keys = [zlib.crc32(own.tobytes()) for own in frames]
    streams = {key: np.random.default_rng([seed, key]) for key in set(keys)}
    pairs = zip(keys, data.lengths, strict=True)
    return [streams[key].random((length, n_features)) for key, length in pairs]


def from_tails(tails: Array) -> Array:
    """Return the standard normal values that have these tails."""
    return np.copysign(special.ndtri_exp(tails.min(axis=0)), tails[0] - tails[1])


def mixed(tails: Array, weights: Array, axis: int) -> Array:
    """Return the tails of a mixture whose parts lie along an axis."""
    return np.asarray(np.logaddexp.reduce(tails + np.log(weights), axis=axis))


def randomised(before: Array, after: Array, uniforms: Array) -> Array:
    """Go a share u of the way through the jump of a distribution function."""
    return np.logaddexp(before + np.log1p(-uniforms), after + np.log(uniforms))


def normal_tails(z: Array) -> Array:
    """Return the tails of the standard normal distribution."""
    return np.asarray(special.log_ndtr([z, -z]))


def student_tails(t: Array, df: Array) -> Array:
    """Return the tails of Student's t distribution."""
    log_odds = 2 * np.log(np.abs(t)) - np.log(df)
    share = special.expit(log_odds)
    log_density = log_odds / 2 - (df + 1) / 2 * np.logaddexp(0, log_odds)
    return _continued(
        special.stdtr(df, np.array([t, -t])),
        log_density - special.betaln(df / 2, 0.5),
        1 - (df + 1) * share,
        -2 * (df + 1) * share * (1 - share),
    )


def gamma_tails(x: Array, shape: Array) -> Array:
    """Return the tails of a gamma distribution of scale one."""
    tails = np.array([special.gammainc(shape, x), special.gammaincc(shape, x)])
    log_density = shape * np.log(x) - x - special.gammaln(shape)
    return _continued(tails, log_density, shape - x, -x)


def von_mises_tails(angles: Array, location: Array, concentration: Array) -> Array:
    """Return the tails of von Mises's distribution, on a circle that is cut at pi."""
    edges = np.array(np.broadcast_arrays(-np.pi, angles, np.pi, location)[:3])
    total = np.full(edges[1:].shape, -np.inf)
    # Offsets from the location span four half turns; on each the density is monotone.
    for turn in np.pi * np.arange(-2, 2):
        own = np.clip(edges - location, turn, turn + np.pi)
        own = np.abs(own - 2 * np.pi * np.round((turn + np.pi / 2) / (2 * np.pi)))
        near, far = np.minimum(own[:-1], own[1:]), np.maximum(own[:-1], own[1:])
        reach = np.arccos(np.maximum(np.cos(near) - _DROP / concentration, -1))
        half = (np.clip(reach, near, far) - near) / 2
        top, area = np.cos(near), np.zeros(near.shape)
        for node, weight in zip(*_NODES, strict=True):
            fall = top - np.cos(near + half * (1 + node))
            area += weight * half * np.exp(-concentration * fall)
        total = np.logaddexp(total, concentration * (top - 1) + np.log(area))
    return np.asarray(total - np.log(2 * np.pi * special.i0e(concentration)))


def _continued(tails: Array, log_density: Array, slope: Array, bend: Array) -> Array:
    """Take logarithms, and two terms of Laplace's expansion where a tail underflows.

    The density is that of ``log|x|``, and `slope` and `bend` are the derivatives of its
    logarithm. So far out, the tail is then right to five digits.
    """
    far = log_density - np.log(np.abs(slope)) + bend / slope / slope
    return np.where(tails < _LEAST_TAIL, far, np.log(tails))
