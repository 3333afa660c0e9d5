"""The backward pass of the batched filter: from particles to sufficient statistics.

It draws the paths that `general_paths.trace_back` draws, one sequence in each SIMD
lane, and adds up their rows at once, so that no path is ever stored.

For each position, the filter leaves these rows of *history*, one after the other:

    values       n_particles * n_hidden  the particles
    means        n_particles * n_hidden  where those of the frame before lead
    log weights  n_particles             of those, given this frame
    fits         n_particles             a parent's log weight, plus its shock's density
    parents      n_particles             as floats, so that they fill a vector
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.law import (
    STEP_STD,
    RegularStep,
)
from skdiffusion._core.network.smc.shared import Noise
from skdiffusion._core.runtime.compiled import helper, kernel, routine
from skdiffusion._core.runtime.noise import GOLDEN, LOW_BITS
from skdiffusion._core.runtime.simd import (
    Lanes,
    exp,
    from_lanes,
    if_above,
    lane_sum,
    load,
    maximum,
    pick,
    prefetch,
    splat,
    store,
    zeros,
)

Three = tuple[Lanes, Lanes, Lanes]
Scratch = tuple[Array, Array, Array]
"""Room for two indices a lane, and for a block that is being transposed."""


class Sums(NamedTuple):
    """What training needs of the paths. Without `rows`, none are drawn.

    Attributes
    ----------
    rows : ndarray of shape (n_frames, row_size)
        The mean row of the step to each frame.
    scatter : ndarray of shape (3 * n_hidden, 3 * n_hidden)
        The weighted Gram matrix of the hidden part of the rows.
    first : ndarray of shape (n_sequences, n_particles, n_hidden + 1)
        Each path's first value, and its share.
    """

    rows: Array
    scatter: Array
    first: Array


@helper
def activate(step: RegularStep, x: Lanes) -> Lanes:
    """Apply eq. 5, or nothing, to standardised values."""
    if len(step.activation) == 0:
        return x
    return step.activation[0] + step.activation[1] / (1.0 + exp(0.0 - x))


@routine
def write_rows(
    part: Array,
    rows: Array,
    size: int,
    first: int,
    starts: Array,
    stops: Array,
    t: int,
    scratch: Scratch,
) -> None:
    """Copy part of each lane's row at position t to the flat `rows`."""
    low, high, block = scratch
    for lane in range(len(starts)):
        low[lane] = (starts[lane] + t) * size + first
        high[lane] = low[lane] + len(part) * (0 < t < stops[lane] - starts[lane])
    from_lanes(part, np.int64(1), rows, low[: len(starts)], high, block)


@kernel
def trace_back(
    step: RegularStep,
    noise: Noise,
    lanes: tuple[Array, Array, Array, Array],
    weights: Array,
    history: Array,
    shares: Array,
    sums: Sums,
    scratch: Scratch,
) -> None:
    """Follow each path back from its final share, and add its rows to `sums`."""
    batch, starts, stops, lengths = lanes
    h, n_particles, length = step.hidden.shape[1], len(shares), load(lengths, 0)
    size, depth = n_particles * h, n_particles * (2 * h + 3)
    # `rows` has the hidden part of each path's row, column after column: increments,
    # activations, values. `current` is the particle that each path has reached.
    current, rows, mean = zeros(n_particles), zeros(3 * size), zeros(3 * h)
    values, scatter, spare = rows[2 * size :], zeros(9 * h * h), zeros(np.int64(1))[0]
    flat, row_size = sums.rows.ravel(), sums.rows.shape[1]
    for lane in range(len(batch)):
        spare[lane] = weights[batch[lane]]
    weight = load(spare, 0)
    # Each path starts at its own particle, in its lane's last frame. A lane waits
    # there, with no weight, until t has come down to its length.
    for p in range(n_particles):
        store(current, (p, 0), splat(p))
        store(shares, (p, 0), if_above(length, 0.0, load(shares, (p, 0)), 0.0))
        for j in range(h):
            last = maximum(length - 1.0, 0.0) * depth
            store(values, (j * n_particles + p, 0), pick(history, last + (p * h + j)))
    for t in range(len(history) // depth - 1, 0, -1):
        # 1. Resampling used the high bits of the frame's number; the low ones are
        # fresh.
        for lane in range(len(batch)):
            bits = noise.uniforms[min(starts[lane] + t, stops[lane] - 1)] * LOW_BITS
            spare[lane] = bits - np.floor(bits)
        uniform, means = load(spare, 0), t * depth + size
        log_weights, fits = means + size, means + size + n_particles
        # 2. One Metropolis step: another parent's fit, against that of the present one.
        for p in range(n_particles):
            particle, other = load(current, (p, 0)), (p + noise.turns[t]) % n_particles
            odds = load(history, (log_weights + other, 0)) - pick(
                history, particle + fits
            )
            for j in range(h):
                value = load(values, (j * n_particles + p, 0))
                shock = value - load(history, (means + other * h + j, 0))
                odds -= shock * shock * (0.5 / step.hidden[STEP_STD, j] ** 2)
            uniform += if_above(uniform + GOLDEN, 1.0, GOLDEN - 1.0, GOLDEN)
            parent = pick(history, particle + (fits + n_particles))
            parent = if_above(exp(odds), uniform, other, parent)
            store(current, (p, 0), if_above(length, t, parent, particle))
        # 3. Step back to the parents, which gives the increments and the values.
        for p in range(n_particles):
            first = load(current, (p, 0)) * h + (t - 1) * depth
            for j in range(h):
                place = j * n_particles + p
                later = load(values, (place, 0))
                before = if_above(length, t, pick(history, first + j), later)
                store(rows, (place, 0), later - before)
                store(values, (place, 0), before)
        # 4. Add the activations, and meanwhile fetch the history of an earlier frame.
        for place in range(size):
            store(rows, (size + place, 0), activate(step, load(values, (place, 0))))
            for ahead in range(3 * place, min(3 * place + 3, depth)):
                prefetch(history, (max(t - 2, 0) * depth + ahead, 0))
        # 5. Average over the paths.
        _add_moments(rows, shares, if_above(length, t, weight, 0.0), mean, scatter)
        write_rows(mean, flat, row_size, row_size - 3 * h, starts, stops, t, scratch)
    # Add up the lanes, and mirror the lower triangle.
    for i in range(3 * h):
        for j in range(3 * h):
            place = max(i, j) * 3 * h + min(i, j)
            sums.scatter[i, j] += lane_sum(load(scatter, (place, 0)))
    for lane, sequence in enumerate(batch):
        for p in range(n_particles):
            sums.first[sequence, p, h] = shares[p, lane]
            for j in range(h):
                sums.first[sequence, p, j] = values[j * n_particles + p, lane]


@helper
def _add_moments(
    rows: Array, shares: Array, weight: Lanes, mean: Array, scatter: Array
) -> None:
    """Average the rows over the paths, and add their lower triangle of products."""
    n_particles, n = len(shares), len(mean)
    # Tiles of three by three keep nine sums in registers; n is 3 * n_hidden.
    for i in range(0, n, 3):
        for j in range(0, i + 1, 3):
            a = b = c = (splat(0.0), splat(0.0), splat(0.0))
            for p in range(n_particles):
                x, y = _three(rows, i, p, n_particles), _three(rows, j, p, n_particles)
                share = load(shares, (p, 0))
                a = _plus(a, share * x[0], y)
                b = _plus(b, share * x[1], y)
                c = _plus(c, share * x[2], y)
            for k, products in enumerate((a, b, c)):
                for m in range(3):
                    place = (i + k) * n + j + m, 0
                    store(scatter, place, load(scatter, place) + weight * products[m])
        a = (splat(0.0), splat(0.0), splat(0.0))
        for p in range(n_particles):
            a = _plus(a, load(shares, (p, 0)), _three(rows, i, p, n_particles))
        for k in range(3):
            store(mean, (i + k, 0), a[k])


@helper
def _three(rows: Array, i: int, p: int, n_particles: int) -> Three:
    first = i * n_particles + p
    return (
        load(rows, (first, 0)),
        load(rows, (first + n_particles, 0)),
        load(rows, (first + 2 * n_particles, 0)),
    )


@helper
def _plus(sums: Three, factor: Lanes, x: Three) -> Three:
    return sums[0] + factor * x[0], sums[1] + factor * x[1], sums[2] + factor * x[2]
