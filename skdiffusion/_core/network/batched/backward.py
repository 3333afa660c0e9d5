"""The backward pass of the batched filter: from particles to sufficient statistics.

It draws the paths that `paths` draws, one sequence in each SIMD
lane, and adds up their rows at once, so that no path is ever stored.

The filter's *history* has a *cloud* for each position, which has these rows:

    values       n_particles * n_hidden  the particles, one after the other
    means        n_particles * n_hidden  where those of the frame before lead
    log weights  n_particles             of those, given this frame
    fits         n_particles             a parent's log weight, plus its shock's density
    parents      n_particles             as floats, so that they fill a vector
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.batched.step import STEP_STD, RegularStep, activate
from skdiffusion._core.network.noise import GOLDEN, LOW_BITS, Noise
from skdiffusion._core.runtime.compiled import helper, routine
from skdiffusion._core.runtime.simd import (
    Lanes,
    exp,
    if_above,
    load,
    pick,
    prefetch,
    splat,
    sqrt,
    store,
)

Three = tuple[Lanes, Lanes, Lanes]

_STRETCH = 64  # steps that are added in the particles' precision, and then in float64


class Sums(NamedTuple):
    """What training needs of the paths. Without `rows`, none are drawn.

    Attributes
    ----------
    weights : ndarray of shape (n_sequences,)
        What each sequence counts for in `scatter`.
    rows : ndarray of shape (n_frames, row_size)
        The mean row of the step to each frame; see `step`.
    scatter : ndarray of shape (3 * n_hidden, 3 * n_hidden)
        The covariances of the rows' hidden part, summed; only the lower triangle.
    first : ndarray of shape (n_sequences, n_particles, n_hidden + 1)
        Each path's first value, and its share.
    """

    weights: Array
    rows: Array
    scatter: Array
    first: Array


@routine
def trace_back(
    step: RegularStep,
    noise: Noise,
    batch: tuple[Array, Array, Array],
    history: Array,
    shares: Array,
    sums: Sums,
    room: Array,
) -> None:
    """Follow each path back from its final share, and add its rows to `sums`."""
    sequences, starts, lengths = batch
    h, n_particles = step.hidden.shape[1], len(shares)
    size, depth, n = n_particles * h, n_particles * (2 * h + 3), 3 * h
    # `rows` has the hidden part of each path's row: increments, activations, values.
    # `current` is the particle that each path has reached, and `values` is its value.
    rows, values = room[: 3 * size], room[3 * size : 4 * size]
    rest = room[4 * size :]
    scatter, mean, current, spare = (
        rest[: n * n],
        rest[n * n :],
        rest[n * n + n :],
        rest[-1],
    )
    for p in range(n_particles):
        store(current, (p, 0), splat(p, current))
    for place in range(size):
        store(values, (place, 0), load(history, (len(history) - depth + place, 0)))
    for t in range(lengths[0] - 1, 0, -1):
        before, means = history[(t - 1) * depth :], history[t * depth + size :]
        log_weights, fits = means[size:], means[size + n_particles :]
        parents = fits[n_particles:]
        # 1. Resampling used the high bits of the frame's number; the low ones are
        # fresh. A lane that has not begun gets -1, and its paths keep their particles.
        for lane in range(len(starts)):
            bits = noise.uniforms[starts[lane] + min(t, lengths[lane] - 1)] * LOW_BITS
            spare[lane] = bits - np.floor(bits) if t < lengths[lane] else -1.0
        uniform = begun = load(spare, 0)
        # 2. One Metropolis step: another parent's fit, against that of the present one.
        for p in range(n_particles):
            particle, other = load(current, (p, 0)), p + noise.turns[t]
            other -= n_particles * (other >= n_particles)
            odds = load(log_weights, (other, 0)) - pick(fits, particle)
            for j in range(h):
                shock = load(values, (p * h + j, 0)) - load(means, (other * h + j, 0))
                odds -= shock * shock * (0.5 / step.hidden[STEP_STD, j] ** 2)
            uniform += if_above(uniform + GOLDEN, 1.0, GOLDEN - 1.0, GOLDEN)
            parent = if_above(exp(odds), uniform, other, pick(parents, particle))
            store(current, (p, 0), if_above(begun, -1.0, parent, particle))
        # 3. Step back to the parents, and meanwhile fetch an earlier cloud.
        for p in range(n_particles):
            first = load(current, (p, 0)) * h
            for j in range(h):
                value = pick(before, first + j)
                store(rows, (p * n + j, 0), load(values, (p * h + j, 0)) - value)
                store(rows, (p * n + h + j, 0), activate(step.activation, value))
                store(rows, (p * n + 2 * h + j, 0), value)
                store(values, (p * h + j, 0), value)
            for ahead in range(p * (2 * h + 3), (p + 1) * (2 * h + 3)):
                prefetch(history, (max(t - 2, 0) * depth + ahead, 0))
        # 4. Average over the paths.
        _center(rows, shares, begun, mean[:n])
        _add_products(rows, n, scatter)
        for lane in range(len(starts)):
            if t < lengths[lane]:
                hidden = sums.rows[starts[lane] + t, sums.rows.shape[1] - n :]
                for i in range(n):
                    hidden[i] = mean[i, lane]
        if t % _STRETCH == 1:
            for place in range(n * n):
                total = 0.0
                for lane in range(len(sequences)):
                    total += sums.weights[sequences[lane]] * scatter[place, lane]
                sums.scatter[place // n, place % n] += total
                store(scatter, (place, 0), splat(0.0, scatter))
    for lane in range(len(sequences)):
        for p in range(n_particles):
            sums.first[sequences[lane], p, h] = shares[p, lane]
            for j in range(h):
                sums.first[sequences[lane], p, j] = values[p * h + j, lane]


@helper
def _center(rows: Array, shares: Array, begun: Lanes, mean: Array) -> None:
    """Write the rows' mean, subtract it, and scale them by their shares' roots."""
    n, zero = len(mean), splat(0.0, rows)
    for i in range(0, n, 3):
        sums = zero, zero, zero
        for p in range(len(shares)):
            sums = _plus(sums, load(shares, (p, 0)), _three(rows, p * n + i))
        for k in range(3):
            store(mean, (i + k, 0), sums[k])
    for p in range(len(shares)):
        root = sqrt(load(shares, (p, 0)))
        for i in range(n):
            away = root * (load(rows, (p * n + i, 0)) - load(mean, (i, 0)))
            store(rows, (p * n + i, 0), if_above(begun, -1.0, away, 0.0))


@helper
def _add_products(rows: Array, n: int, scatter: Array) -> None:
    """Add the lower triangle of the outer product of each path's n rows."""
    zero = splat(0.0, rows)
    # Tiles of three by three keep nine sums in registers; n is 3 * n_hidden.
    for i in range(0, n, 3):
        for j in range(0, i + 1, 3):
            a = b = c = zero, zero, zero
            for first in range(0, len(rows), n):
                x, y = _three(rows, first + i), _three(rows, first + j)
                a, b, c = _plus(a, x[0], y), _plus(b, x[1], y), _plus(c, x[2], y)
            for k, products in enumerate((a, b, c)):
                for m in range(3):
                    place = (i + k) * n + j + m, 0
                    store(scatter, place, load(scatter, place) + products[m])


@helper
def _three(rows: Array, i: int) -> Three:
    return load(rows, (i, 0)), load(rows, (i + 1, 0)), load(rows, (i + 2, 0))


@helper
def _plus(sums: Three, factor: Lanes, x: Three) -> Three:
    return sums[0] + factor * x[0], sums[1] + factor * x[1], sums[2] + factor * x[2]
