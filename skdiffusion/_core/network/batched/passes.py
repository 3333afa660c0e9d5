"""The batched filter's passes, forward and back, with a sequence in each SIMD lane.

The particles have the precision of the noise, and the results are float64. Each working
array has one column a lane. The backward pass draws the paths that `paths` draws, and
adds up their rows at once, so that no path is ever stored.

The filter's *history* has a *cloud* for each position, which has these rows:

    values       n_particles * n_hidden  the particles, one after the other
    means        n_particles * n_hidden  where those of the frame before lead
    log weights  n_particles             of those, given this frame
    fits         n_particles             a parent's log weight, plus its shock's density
    parents      n_particles             as floats, so that they fill a vector

A frame's *twist* is its `gaussian.LookAhead`, and has these rows:

    center, slope  n_hidden each
    curvature      n_hidden * n_hidden
    root           n_hidden * n_hidden  of the noise as the twist narrows it; the
                                        entries above its diagonal are not read
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.batched.step import (
    FIRST_MEAN,
    FIRST_STD,
    KEEP,
    STEP_STD,
    RegularStep,
    activate,
)
from skdiffusion._core.network.noise import GOLDEN, LOW_BITS, Noise, resample
from skdiffusion._core.numerics.products import four_rows
from skdiffusion._core.runtime.compiled import helper, kernel, routine
from skdiffusion._core.runtime.simd import (
    Lanes,
    aligned,
    empty,
    exp,
    if_above,
    load,
    log,
    maximum,
    pick,
    prefetch,
    splat,
    store,
    to_lanes,
    width,
    zeros,
)

IMPOSSIBLE = 1e299  # stands for a squared residual that overflows
_LEAST_LOG_SHARE = -40.0  # its square is still a normal float; subnormal ones are slow
_SLACK = 256  # frames by which a sequence may fall short of half its batch's longest
_LOG_DENSITY, _SAMPLE_SIZE = range(2)  # the rows of `totals`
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


@kernel
def run_batched(
    step: RegularStep,
    noise: Noise,
    drives: Array,
    twists: Array,
    offsets: Array,
    order: Array,
    log_frames: Array,
    sums: Sums,
) -> None:
    """Add the particles' part of each step's log density; `order` is longest first.

    `drives` has a column a frame, and `twists` a row: empty for blind particles.
    """
    h, dtype, n_lanes = step.hidden.shape[1], noise.normals.dtype, width(noise.normals)
    n_particles = noise.n_particles
    depth, is_training = (2 * h + 3) * n_particles, len(sums.rows) > 0
    cloud, size = zeros(depth, dtype), n_particles * h
    values, means, rest = cloud[:size], cloud[size : 2 * size], cloud[2 * size :]
    log_weights, fits = rest[:n_particles], rest[n_particles : 2 * n_particles]
    parents, carried = rest[2 * n_particles :], zeros(n_particles, dtype)
    shares, final = zeros(n_particles, dtype), zeros(n_particles, dtype)
    drive, totals = zeros(len(drives), dtype), zeros(2, dtype)
    shocks, block = zeros(n_particles, dtype), zeros(2 * n_lanes, dtype)
    room = zeros(is_training * (4 * h + 2) * (n_particles + 3 * h), dtype)
    starts, lengths = empty(n_lanes, np.int64), empty(n_lanes, np.int64)
    at, places = empty(n_lanes, np.int64), empty(n_lanes, np.int64)
    twist, gradients = zeros(twists.shape[1], dtype), zeros(h, dtype)
    counts = empty(n_particles + 1, np.int64)
    while len(order):
        n = next_batch(offsets, order, starts, lengths)
        history = aligned(is_training * lengths[0] * depth, n, dtype)
        for t in range(lengths[0]):
            for lane in range(n):  # one that has ended stays at its last frame
                at[lane] = starts[lane] + min(t, lengths[lane] - 1)
                for i in range(len(twist)):
                    twist[i, lane] = twists[at[lane], i]
            # 1. Predict, and weigh by the observed increments.
            if t == 0:
                _start(step, values, log_weights)
            else:
                for i in range(len(drive)):
                    for lane in range(n):
                        drive[i, lane] = drives[i, np.uint64(at[lane])]
                _predict(step, drive, carried, values, means, log_weights)
            if len(twist):
                _steer(twist, values, log_weights, gradients)
            _normalise(log_weights, shares, totals)
            for row in range(size):
                store(means, (row, 0), load(values, (row, 0)))
            for p in range(n_particles):
                store(carried, (p, 0), load(log_weights, (p, 0)))
                store(fits, (p, 0), load(log_weights, (p, 0)))
                store(parents, (p, 0), splat(p, parents))
            # 2. Resample the lanes whose weights have grown uneven, one at a time.
            for lane in range(n):
                if t < lengths[lane]:
                    log_frames[at[lane]] += totals[_LOG_DENSITY, lane]
                    if totals[_SAMPLE_SIZE, lane] < noise.threshold * n_particles:
                        uniform = noise.uniforms[t if noise.by_position else at[lane]]
                        resample(lane, uniform, counts, shares, carried, parents)
                        _inherit(lane, parents, means, values, log_weights, fits)
                if t == lengths[lane] - 1:
                    for p in range(n_particles):
                        final[p, lane] = shares[p, lane]
            # 3. Draw the hidden units, and keep what the backward pass needs.
            if len(twist):
                _release(twist, noise, t, values, carried, gradients)
            else:
                _move(step, noise, t, at[:n], values, fits, (places[:n], shocks, block))
            for row in range(is_training * depth):
                store(history, (t * depth + row, 0), load(cloud, (row, 0)))
        if is_training:
            batch = order[:n], starts[:n], lengths[:n]
            _trace_back(step, noise, batch, history, final, sums, room)
        order = order[n:]


@helper
def next_batch(offsets: Array, order: Array, starts: Array, lengths: Array) -> int:
    """Give the lanes the first sequences of `order`, and return how many they took."""
    for lane in range(min(len(starts), len(order))):
        starts[lane] = offsets[order[lane]]
        lengths[lane] = offsets[order[lane] + 1] - starts[lane]
        if lengths[lane] + _SLACK < lengths[0] // 2:
            return lane
    return min(len(starts), len(order))


@helper
def _start(step: RegularStep, values: Array, log_weights: Array) -> None:
    """Put every particle at the mean of the first value, with an even weight."""
    h = step.hidden.shape[1]
    for p in range(len(log_weights)):
        store(log_weights, (p, 0), splat(-np.log(len(log_weights)), log_weights))
        for j in range(h):
            store(values, (p * h + j, 0), splat(step.hidden[FIRST_MEAN, j], values))


@helper
def _predict(
    step: RegularStep,
    drive: Array,
    carried: Array,
    values: Array,
    means: Array,
    log_weights: Array,
) -> None:
    """Weigh each particle (eq. 34); move its `values` to where they lead."""
    h = step.hidden.shape[1]
    for place in range(len(values)):  # on its own, this loop keeps the unit busy
        store(means, (place, 0), activate(step.activation, load(values, (place, 0))))
    for p in range(len(log_weights)):
        # `means` holds this particle's activations until they have been used here.
        first, squares = p * h, splat(0.0, values)
        for i in range(0, len(drive), 4):
            sums = four_rows(step.coupling, i, -first, means, 0, first, first + h)
            for r in range(4):
                if i + r < h:
                    kept = step.hidden[KEEP, i + r] * load(values, (first + i + r, 0))
                    mean = kept + load(drive, (i + r, 0)) + sums[r]
                    store(values, (first + i + r, 0), mean)
                elif i + r < len(drive):
                    miss = load(drive, (i + r, 0)) + sums[r]
                    squares += miss * miss
        # This also catches NaN, which would spread to the other particles.
        squares = if_above(IMPOSSIBLE, squares, squares, IMPOSSIBLE)
        store(log_weights, (p, 0), load(carried, (p, 0)) - 0.5 * squares)


@helper
def _normalise(log_weights: Array, shares: Array, totals: Array) -> None:
    """Make the weights sum to one; write the log density and the sample size."""
    top = splat(-np.inf, shares)
    total = squares = splat(0.0, shares)
    for p in range(len(shares)):
        top = maximum(load(log_weights, (p, 0)), top)
    for p in range(len(shares)):
        share = exp(maximum(load(log_weights, (p, 0)) - top, _LEAST_LOG_SHARE))
        store(shares, (p, 0), share)
        total += share
        squares += share * share
    log_total, inverse = log(total), 1.0 / total
    for p in range(len(shares)):
        store(shares, (p, 0), load(shares, (p, 0)) * inverse)
        store(log_weights, (p, 0), load(log_weights, (p, 0)) - top - log_total)
    store(totals, (_SAMPLE_SIZE, 0), total * total / squares)
    store(totals, (_LOG_DENSITY, 0), top + log_total)


@helper
def _move(
    step: RegularStep,
    noise: Noise,
    t: int,
    at: Array,
    values: Array,
    fits: Array,
    room: tuple[Array, Array, Array],
) -> None:
    """Add the noise; if each lane has its own, add its log density to `fits`."""
    (places, shocks, block), n_particles, h = room, len(fits), step.hidden.shape[1]
    for j in range(h):
        std = step.hidden[STEP_STD if t else FIRST_STD, j]
        if noise.by_position:
            normals = noise.normals[noise.picks[t, j] :]
            for p in range(n_particles):
                place = p * h + j, 0
                store(values, place, load(values, place) + std * normals[p])
        else:
            for lane in range(len(at)):
                places[lane] = noise.picks[at[lane], j]
            to_lanes(noise.normals, places, n_particles, shocks, 1, block)
            for p in range(n_particles):
                place, shock = (p * h + j, 0), load(shocks, (p, 0))
                store(values, place, load(values, place) + std * shock)
                store(fits, (p, 0), load(fits, (p, 0)) - 0.5 * shock * shock)


@helper
def _inherit(
    lane: int,
    parents: Array,
    means: Array,
    values: Array,
    log_weights: Array,
    fits: Array,
) -> None:
    """Start each particle of one lane from its parent's mean and log weight."""
    h = len(means) // len(parents)
    for p in range(len(parents)):
        fits[p, lane] = log_weights[np.uint64(np.int32(parents[p, lane])), lane]
    # With the units innermost, the compiler would gather and scatter, which is slow.
    for j in range(h):
        for p in range(len(parents)):
            row = np.int32(parents[p, lane]) * h + j
            values[np.uint64(p * h + j), lane] = means[np.uint64(row), lane]


@helper
def _evaluate(twist: Array, values: Array, first: int, gradients: Array) -> Lanes:
    """Return the twist of the particle at row `first`, and write its gradient."""
    h, total = len(gradients), splat(0.0, values)
    for a in range(h):
        gradient = slope = load(twist, (h + a, 0))
        for b in range(h):
            distance = load(values, (first + b, 0)) - load(twist, (b, 0))
            gradient -= load(twist, ((2 + a) * h + b, 0)) * distance
        store(gradients, (a, 0), gradient)
        total += (load(values, (first + a, 0)) - load(twist, (a, 0))) * (
            slope + gradient
        )
    return 0.5 * total


@routine
def _steer(twist: Array, values: Array, log_weights: Array, gradients: Array) -> None:
    """Weigh each mean by the twist, integrated over the noise, and shift it."""
    h = len(gradients)
    for p in range(len(log_weights)):
        total = load(log_weights, (p, 0)) + _evaluate(twist, values, p * h, gradients)
        for a in range(h):
            column, shock = (2 + h) * h + a, splat(0.0, values)
            for b in range(a, h):
                shock += load(twist, (column + b * h, 0)) * load(gradients, (b, 0))
            total += 0.5 * shock * shock
            for b in range(a, h):
                place, root = (p * h + b, 0), load(twist, (column + b * h, 0))
                store(values, place, load(values, place) + root * shock)
        store(log_weights, (p, 0), total)


@routine
def _release(
    twist: Array,
    noise: Noise,
    t: int,
    values: Array,
    log_weights: Array,
    gradients: Array,
) -> None:
    """Add the narrowed noise of position t, and divide the weights by the twist."""
    h = len(gradients)
    for p in range(len(log_weights)):
        for b in range(h):
            value = load(values, (p * h + b, 0))
            for a in range(b + 1):
                shock = noise.normals[np.uint64(noise.picks[t, a] + p)]
                value += load(twist, ((2 + h + b) * h + a, 0)) * shock
            store(values, (p * h + b, 0), value)
        twisted = _evaluate(twist, values, p * h, gradients)
        store(log_weights, (p, 0), load(log_weights, (p, 0)) - twisted)


@routine
def _trace_back(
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
    scatter = rest[: n * n]
    mean = rest[n * n :]
    current = rest[n * n + n :]
    spare = rest[-1]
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
        _add_scatter(rows, shares, begun, mean[:n], scatter)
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
def _add_scatter(
    rows: Array, shares: Array, begun: Lanes, mean: Array, scatter: Array
) -> None:
    """Write the mean of the paths' rows; add the lower triangle of their covariance."""
    n = len(mean)
    for i in range(n):
        total = splat(0.0, rows)
        for p in range(len(shares)):
            total += load(shares, (p, 0)) * load(rows, (p * n + i, 0))
        store(mean, (i, 0), total)
        for p in range(len(shares)):
            away = load(rows, (p * n + i, 0)) - total
            store(rows, (p * n + i, 0), if_above(begun, -1.0, away, 0.0))
        for j in range(0, i + 1, 3):  # three sums at a time; n is 3 * n_hidden
            a = b = c = splat(0.0, rows)
            for p in range(len(shares)):
                x = load(shares, (p, 0)) * load(rows, (p * n + i, 0))
                a += x * load(rows, (p * n + j, 0))
                b += x * load(rows, (p * n + j + 1, 0))
                c += x * load(rows, (p * n + j + 2, 0))
            for k, product in enumerate((a, b, c)):
                place = i * n + j + k, 0
                store(scatter, place, load(scatter, place) + product)
