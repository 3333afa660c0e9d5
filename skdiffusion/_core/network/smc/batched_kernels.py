"""The particle filter for complete frames at regular times, one sequence in each lane.

It is the filter of `particles`, on the same random numbers, for the usual case in which
only hidden units are latent and every step is alike. That allows two savings. The
observed units' noise is whitened and rotated beforehand, so that no more of its
directions depend on a particle than there are hidden units. And all sequences do the
same arithmetic, so they fill the lanes however few particles there are.

A step's *row* is here ``(increments, activations, values, inputs, 1)`` of the observed
units, then ``(increments, activations, values)`` of the hidden ones. Arrays of
particles have one row for each particle and hidden unit, and one column a sequence.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.batches import next_batch
from skdiffusion._core.numerics.products import multiply
from skdiffusion._core.runtime.compiled import helper, kernel, routine
from skdiffusion._core.runtime.noise import GOLDEN, LOW_BITS
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    aligned,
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
    to_lanes,
    zeros,
)

Three = tuple[Lanes, Lanes, Lanes]

IMPOSSIBLE = 1e299  # stands for a squared residual that overflows


class Step(NamedTuple):
    """One network, in internal units.

    Attributes
    ----------
    units : ndarray of shape (2, n_observed)
        The centre and the inverse scale of the frames.
    activation : ndarray of shape (2,) or (0,)
        The offset and gain of a logistic activation; nothing for a linear one.
    shared : ndarray of shape (n_hidden + n_observed, n_shared)
        From the observed part of a row to the hidden units' drive, then to the
        whitened and rotated residuals.
    coupling : ndarray of shape (n_hidden + n_directions, n_hidden)
        What a particle's activations add to the first of those.
    hidden : ndarray of shape (4, n_hidden)
        The share that survives a step, the noise of a step, and the first value's mean
        and standard deviation.
    """

    units: Array
    activation: Array
    shared: Array
    coupling: Array
    hidden: Array


class Noise(NamedTuple):
    """The random numbers, as the general filter takes them.

    If `is_shared`, `picks` and `uniforms` have one row a position, not one a frame.
    """

    normals: Array
    picks: Array
    uniforms: Array
    turns: Array
    is_shared: bool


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


@kernel
def run_batched(
    step: Step,
    noise: Noise,
    frames: Array,
    inputs: Array,
    offsets: Array,
    order: Array,
    weights: Array,
    n_particles: int,
    threshold: float,
    log_frames: Array,
    sums: Sums,
) -> None:
    """Write each step's log density, less its constant; `order` is longest first."""
    h, done = step.hidden.shape[1], 0
    row, drive = zeros(step.shared.shape[1]), zeros(len(step.shared))
    own, totals = zeros(len(step.coupling)), zeros(3)
    values, means = zeros(n_particles * h), zeros(n_particles * h)
    log_weights, shares = zeros(n_particles), zeros(n_particles)
    parents, fits, final = zeros(n_particles), zeros(n_particles), zeros(n_particles)
    counts, at = np.empty(n_particles + 1, np.int64), np.empty(WIDTH, np.int64)
    scratch = np.empty(WIDTH, np.int64), np.empty(WIDTH, np.int64), zeros(2 * WIDTH)
    columns, rows = (frames.ravel(), inputs.ravel()), sums.rows.ravel()
    depth = (2 * h + 3) * n_particles if len(rows) else 0
    while done < len(order):
        batch, starts, stops, lengths = next_batch(offsets, order[done:])
        longest, n_lanes = stops[0] - starts[0], len(batch)
        history = aligned(longest * depth, n_lanes)
        for t in range(longest):
            for lane in range(WIDTH):  # a spare lane repeats the first
                source = lane if lane < n_lanes else 0
                at[lane] = min(starts[source] + t, stops[source] - 1)
            for p in range(n_particles):
                store(parents, (p, 0), splat(p))
            if t == 0:
                _start(step, means, log_weights, shares)
            else:
                _read(step, columns, at, row, scratch)
                multiply(step.shared, row, drive)
                _predict(step, drive, values, own, means, log_weights)
                _normalise(drive, len(own), log_weights, shares, totals)
            if depth:
                _record(means, history, t * depth + n_particles * h)
                _record(log_weights, history, t * depth + 2 * n_particles * h)
                _record(log_weights, fits, np.int64(0))
                _write(
                    row,
                    rows,
                    sums.rows.shape[1],
                    np.int64(0),
                    starts,
                    stops,
                    t,
                    scratch,
                )
            for lane in range(n_lanes):
                if 0 < t < lengths[lane]:
                    log_frames[at[lane]] = totals[0, lane]
                    if totals[1, lane] < threshold * n_particles:
                        uniform = noise.uniforms[t if noise.is_shared else at[lane]]
                        _choose(lane, uniform, counts, shares, log_weights, parents)
                        _inherit(lane, parents, values, means)
                        if depth:
                            _inherit(lane, parents, values, fits)
            _move(step, noise, t, at, means, values, fits, scratch)
            if depth:
                _record(values, history, t * depth)
                _record(fits, history, (t + 1) * depth - 2 * n_particles)
                _record(parents, history, (t + 1) * depth - n_particles)
                for p in range(n_particles):
                    share, kept = load(shares, (p, 0)), load(final, (p, 0))
                    store(final, (p, 0), if_above(load(lengths, 0), t, share, kept))
        if depth:
            lanes = batch, starts, stops, lengths
            _trace(step, noise, lanes, weights, history, final, sums, scratch)
        done += n_lanes


@helper
def _activate(step: Step, x: Lanes) -> Lanes:
    if len(step.activation) == 0:
        return x
    return step.activation[0] + step.activation[1] / (1.0 + exp(0.0 - x))


@helper
def _start(step: Step, means: Array, log_weights: Array, shares: Array) -> None:
    h, n_particles = step.hidden.shape[1], len(shares)
    for p in range(n_particles):
        store(log_weights, (p, 0), splat(-np.log(n_particles)))
        store(shares, (p, 0), splat(1 / n_particles))
        for j in range(h):
            store(means, (p * h + j, 0), splat(step.hidden[2, j]))


@helper
def _read(step: Step, columns: Any, at: Array, row: Array, scratch: Any) -> None:
    """Write the observed part of the row of the step to the frames `at`."""
    (frames, inputs), (places, _, block), d = columns, scratch, step.units.shape[1]
    n_inputs = len(row) - 3 * d - 1
    for source, n, first, lag in (
        (frames, d, 0, 0),
        (frames, d, 2 * d, 1),
        (inputs, n_inputs, 3 * d, 1),
    ):
        for lane in range(WIDTH):
            places[lane] = max(at[lane] - lag, 0) * n
        to_lanes(source, places, n, row[first:], np.int64(1), block)
    for i in range(d):
        center, inverse = step.units[0, i], step.units[1, i]
        x = (load(row, (2 * d + i, 0)) - center) * inverse
        store(row, (i, 0), (load(row, (i, 0)) - center) * inverse - x)
        store(row, (d + i, 0), _activate(step, x))
        store(row, (2 * d + i, 0), x)
    store(row, (len(row) - 1, 0), splat(1.0))


@routine
def _write(
    part: Array,
    rows: Array,
    size: int,
    first: int,
    starts: Array,
    stops: Array,
    t: int,
    scratch: Any,
) -> None:
    """Copy part of each lane's row at position t to the flat `rows`."""
    low, high, block = scratch
    for lane in range(len(starts)):
        low[lane] = (starts[lane] + t) * size + first
        high[lane] = low[lane] + len(part) * (0 < t < stops[lane] - starts[lane])
    from_lanes(part, np.int64(1), rows, low[: len(starts)], high, block)


@helper
def _predict(
    step: Step,
    drive: Array,
    values: Array,
    own: Array,
    means: Array,
    log_weights: Array,
) -> None:
    """Weigh each particle (eq. 34), and write where its step leads before noise."""
    h = step.hidden.shape[1]
    for place in range(len(values)):  # on its own, this loop keeps the unit busy
        store(means, (place, 0), _activate(step, load(values, (place, 0))))
    for p in range(len(log_weights)):
        multiply(step.coupling, means[p * h : p * h + h], own)
        squares = splat(0.0)
        for i in range(h, len(own)):
            miss = load(drive, (i, 0)) + load(own, (i, 0))
            squares += miss * miss
        squares = if_above(IMPOSSIBLE, squares, squares, IMPOSSIBLE)
        store(log_weights, (p, 0), load(log_weights, (p, 0)) - 0.5 * squares)
        for j in range(h):
            kept = step.hidden[0, j] * load(values, (p * h + j, 0))
            store(means, (p * h + j, 0), kept + load(drive, (j, 0)) + load(own, (j, 0)))


@helper
def _normalise(
    drive: Array, n_own: int, log_weights: Array, shares: Array, totals: Array
) -> None:
    """Make the weights sum to one; write the log density and the sample size."""
    top, total, squares = splat(-np.inf), splat(0.0), splat(0.0)
    for p in range(len(shares)):
        top = maximum(load(log_weights, (p, 0)), top)
    for p in range(len(shares)):
        share = exp(maximum(load(log_weights, (p, 0)) - top, -300.0))
        store(shares, (p, 0), share)
        total += share
        squares += share * share
    store(totals, (1, 0), total * total / squares)
    store(totals, (2, 0), total)
    for lane in range(WIDTH):
        totals[2, lane] = np.log(totals[2, lane])
    log_total, inverse = load(totals, (2, 0)), 1.0 / total
    for p in range(len(shares)):
        store(shares, (p, 0), load(shares, (p, 0)) * inverse)
        store(log_weights, (p, 0), load(log_weights, (p, 0)) - top - log_total)
    squares = splat(0.0)
    for i in range(n_own, len(drive)):
        squares += load(drive, (i, 0)) * load(drive, (i, 0))
    store(totals, (0, 0), top + log_total - 0.5 * squares)


@helper
def _choose(
    lane: int,
    uniform: float,
    counts: Array,
    shares: Array,
    log_weights: Array,
    parents: Array,
) -> None:
    """Resample one lane systematically, by counting the edges below each mark."""
    n_particles, edge = len(shares), 1.0 - uniform
    for p in range(n_particles):
        counts[p] = 0
    for p in range(n_particles - 1):
        edge += shares[p, lane] * n_particles
        counts[np.uint64(min(int(edge), n_particles))] += 1
    parent, even = 0, -np.log(n_particles)
    for p in range(n_particles):
        parent += counts[p]
        parents[p, lane], log_weights[p, lane] = parent, even
        shares[p, lane] = 1 / n_particles


@helper
def _inherit(lane: int, parents: Array, spare: Array, means: Array) -> None:
    h = len(means) // len(parents)
    for place in range(len(means)):
        spare[place, lane] = means[place, lane]
    for p in range(len(parents)):
        parent = int(parents[p, lane])
        for j in range(h):
            means[np.uint64(p * h + j), lane] = spare[np.uint64(parent * h + j), lane]


@helper
def _move(
    step: Step,
    noise: Noise,
    t: int,
    at: Array,
    means: Array,
    values: Array,
    fits: Array,
    scratch: Any,
) -> None:
    """Add the noise to the means, and its log density, less a constant, to `fits`."""
    std, n_particles, (places, _, block) = (
        step.hidden[1 if t else 3],
        len(fits),
        scratch,
    )
    h = len(std)
    for j in range(0 if noise.is_shared else h):
        for lane in range(WIDTH):
            places[lane] = noise.picks[at[lane], j]
        to_lanes(noise.normals, places, n_particles, values[j:], h, block)
    for p in range(n_particles):
        squares = splat(0.0)
        for j in range(h):
            place = p * h + j, 0
            shock = (
                splat(noise.normals[np.uint64(noise.picks[t, j] + p)])
                if noise.is_shared
                else load(values, place)
            )
            store(values, place, load(means, place) + std[j] * shock)
            squares += shock * shock
        store(fits, (p, 0), load(fits, (p, 0)) - 0.5 * squares)


@helper
def _record(source: Array, history: Array, first: int) -> None:
    for place in range(len(source)):
        store(history, (first + place, 0), load(source, (place, 0)))


@kernel
def _trace(
    step: Step,
    noise: Noise,
    lanes: Any,
    weights: Array,
    history: Array,
    shares: Array,
    sums: Sums,
    scratch: Any,
) -> None:
    """Follow each path back as `passes.trace_back` does, and add up its rows.

    For each position, `history` holds the values, the means, the log weights, how well
    each particle fits its parent, and the parents.
    """
    batch, starts, stops, lengths = lanes
    h, n_particles, length = step.hidden.shape[1], len(shares), load(lengths, 0)
    size, depth = n_particles * h, n_particles * (2 * h + 3)
    current, rows, mean = zeros(n_particles), zeros(3 * size), zeros(3 * h)
    values, scatter, spare = rows[2 * size :], zeros(9 * h * h), zeros(np.int64(1))[0]
    flat, row_size = sums.rows.ravel(), sums.rows.shape[1]
    for lane in range(len(batch)):
        spare[lane] = weights[batch[lane]]
    weight = load(spare, 0)
    for p in range(n_particles):
        store(current, (p, 0), splat(p))
        store(shares, (p, 0), if_above(length, 0.0, load(shares, (p, 0)), 0.0))
        for j in range(h):
            last = maximum(length - 1.0, 0.0) * depth
            store(values, (j * n_particles + p, 0), pick(history, last + (p * h + j)))
    for t in range(len(history) // depth - 1, 0, -1):
        for lane in range(len(batch)):
            bits = noise.uniforms[min(starts[lane] + t, stops[lane] - 1)] * LOW_BITS
            spare[lane] = bits - np.floor(bits)
        uniform, means = load(spare, 0), t * depth + size
        log_weights, fits = means + size, means + size + n_particles
        for p in range(n_particles):
            own, other = load(current, (p, 0)), (p + noise.turns[t]) % n_particles
            odds = load(history, (log_weights + other, 0)) - pick(history, own + fits)
            for j in range(h):
                value = load(values, (j * n_particles + p, 0))
                shock = value - load(history, (means + other * h + j, 0))
                odds -= shock * shock * (0.5 / step.hidden[1, j] ** 2)
            uniform += if_above(uniform + GOLDEN, 1.0, GOLDEN - 1.0, GOLDEN)
            parent = pick(history, own + (fits + n_particles))
            parent = if_above(exp(odds), uniform, other, parent)
            store(current, (p, 0), if_above(length, t, parent, own))
        for p in range(n_particles):
            first = load(current, (p, 0)) * h + (t - 1) * depth
            for j in range(h):
                place = j * n_particles + p
                later = load(values, (place, 0))
                before = if_above(length, t, pick(history, first + j), later)
                store(rows, (place, 0), later - before)
                store(values, (place, 0), before)
        for place in range(size):
            store(rows, (size + place, 0), _activate(step, load(values, (place, 0))))
            for ahead in range(3 * place, min(3 * place + 3, depth)):
                prefetch(history, (max(t - 2, 0) * depth + ahead, 0))
        _add_moments(rows, shares, if_above(length, t, weight, 0.0), mean, scatter)
        _write(mean, flat, row_size, row_size - 3 * h, starts, stops, t, scratch)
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
