"""The particle filter batched over sequences, one in each SIMD lane, compiled.

It is the filter of `general_kernels`, on the same random numbers, for the usual case in
which only hidden units are latent and every step is alike. That allows two savings. The
algebra that no particle changes is done beforehand, in `RegularStep`. And all sequences
do the same arithmetic, so they fill the vectors however few particles there are.

A step's *row* is here ``(increments, activations, values, inputs, 1)`` of the observed
units, then ``(increments, activations, values)`` of the hidden ones. Each working array
has one column a lane, and this many rows:

    row                                 n_shared                the observed part
    drive                               n_hidden + n_observed   `step.shared` @ row
    coupled                             n_hidden + n_directions one particle's addition
    values, means                       n_particles * n_hidden  particle after particle
    log_weights, shares, parents, fits  n_particles
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.batches import next_batch
from skdiffusion._core.network.law import (
    FIRST_MEAN,
    FIRST_STD,
    KEEP,
    STEP_STD,
    RegularStep,
)
from skdiffusion._core.network.smc.batched_paths import (
    Scratch,
    Sums,
    activate,
    trace_back,
    write_rows,
)
from skdiffusion._core.network.smc.shared import Noise, resample
from skdiffusion._core.numerics.products import multiply
from skdiffusion._core.runtime.compiled import helper, kernel
from skdiffusion._core.runtime.simd import (
    WIDTH,
    aligned,
    exp,
    if_above,
    load,
    maximum,
    splat,
    store,
    to_lanes,
    zeros,
)

IMPOSSIBLE = 1e299  # stands for a squared residual that overflows
_LEAST_LOG_SHARE = -300.0  # its square is still a normal float; subnormal ones are slow
_LOG_DENSITY, _SAMPLE_SIZE, _SPARE = range(3)  # the rows of `totals`


@kernel
def run_batched(
    step: RegularStep,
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
    coupled, totals = zeros(len(step.coupling)), zeros(3)
    values, means = zeros(n_particles * h), zeros(n_particles * h)
    log_weights, shares = zeros(n_particles), zeros(n_particles)
    parents, fits, final = zeros(n_particles), zeros(n_particles), zeros(n_particles)
    counts, at = np.empty(n_particles + 1, np.int64), np.empty(WIDTH, np.int64)
    scratch = np.empty(WIDTH, np.int64), np.empty(WIDTH, np.int64), zeros(2 * WIDTH)
    columns, rows = (frames.ravel(), inputs.ravel()), sums.rows.ravel()
    row_size, zero = sums.rows.shape[1], np.int64(0)  # a literal would compile anew
    # The rows of history for one position; see `batched_paths`. Scores need none.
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
            # 1. Predict, and weigh by the observed increments.
            if t == 0:
                _start(step, means, log_weights, shares)
            else:
                _read(step, columns, at, row, scratch)
                multiply(step.shared, row, drive)
                _predict(step, drive, values, coupled, means, log_weights)
                _normalise(drive, len(coupled), log_weights, shares, totals)
            # 2. Keep what the backward pass needs from before the resampling.
            if depth:
                _record(means, history, t * depth + n_particles * h)
                _record(log_weights, history, t * depth + 2 * n_particles * h)
                _record(log_weights, fits, zero)
                write_rows(row, rows, row_size, zero, starts, stops, t, scratch)
            # 3. Resample the lanes whose weights have grown uneven, one at a time.
            # `values` is free until the move, and serves as room to copy in.
            for lane in range(n_lanes):
                if 0 < t < lengths[lane]:
                    log_frames[at[lane]] = totals[_LOG_DENSITY, lane]
                    if totals[_SAMPLE_SIZE, lane] < threshold * n_particles:
                        uniform = noise.uniforms[t if noise.by_position else at[lane]]
                        resample(lane, uniform, counts, shares, log_weights, parents)
                        _inherit(lane, parents, values, means)
                        if depth:
                            _inherit(lane, parents, values, fits)
            # 4. Draw the hidden units, and keep them.
            _move(step, noise, t, at, means, values, fits, scratch)
            if depth:
                _record(values, history, t * depth)
                _record(fits, history, (t + 1) * depth - 2 * n_particles)
                _record(parents, history, (t + 1) * depth - n_particles)
                # A lane that has ended keeps the shares of its last frame.
                for p in range(n_particles):
                    share, kept = load(shares, (p, 0)), load(final, (p, 0))
                    store(final, (p, 0), if_above(load(lengths, 0), t, share, kept))
        if depth:
            lanes = batch, starts, stops, lengths
            trace_back(step, noise, lanes, weights, history, final, sums, scratch)
        done += n_lanes


@helper
def _start(step: RegularStep, means: Array, log_weights: Array, shares: Array) -> None:
    """Put every particle at the mean of the first value, with an even weight."""
    h, n_particles = step.hidden.shape[1], len(shares)
    for p in range(n_particles):
        store(log_weights, (p, 0), splat(-np.log(n_particles)))
        store(shares, (p, 0), splat(1 / n_particles))
        for j in range(h):
            store(means, (p * h + j, 0), splat(step.hidden[FIRST_MEAN, j]))


@helper
def _read(
    step: RegularStep,
    columns: tuple[Array, Array],
    at: Array,
    row: Array,
    scratch: Scratch,
) -> None:
    """Write the observed part of the row of the step to the frames `at`."""
    (frames, inputs), (places, _, block), d = columns, scratch, step.units.shape[1]
    n_inputs = len(row) - 3 * d - 1
    # Transpose into the lanes: this frame, the one before, and the inputs at that one.
    for source, n, first, lag in (
        (frames, d, 0, 0),
        (frames, d, 2 * d, 1),
        (inputs, n_inputs, 3 * d, 1),
    ):
        for lane in range(WIDTH):
            places[lane] = max(at[lane] - lag, 0) * n
        to_lanes(source, places, n, row[first:], np.int64(1), block)
    # Standardise, and turn the two frames into increments, activations and values.
    for i in range(d):
        center, inverse = step.units[0, i], step.units[1, i]
        x = (load(row, (2 * d + i, 0)) - center) * inverse
        store(row, (i, 0), (load(row, (i, 0)) - center) * inverse - x)
        store(row, (d + i, 0), activate(step, x))
        store(row, (2 * d + i, 0), x)
    store(row, (len(row) - 1, 0), splat(1.0))


@helper
def _predict(
    step: RegularStep,
    drive: Array,
    values: Array,
    coupled: Array,
    means: Array,
    log_weights: Array,
) -> None:
    """Weigh each particle (eq. 34), and write where its step leads before noise."""
    h = step.hidden.shape[1]
    for place in range(len(values)):  # on its own, this loop keeps the unit busy
        store(means, (place, 0), activate(step, load(values, (place, 0))))
    for p in range(len(log_weights)):
        # `means` holds this particle's activations until they have been used here.
        multiply(step.coupling, means[p * h : p * h + h], coupled)
        squares = splat(0.0)
        for i in range(h, len(coupled)):
            miss = load(drive, (i, 0)) + load(coupled, (i, 0))
            squares += miss * miss
        # This also catches NaN, which would spread to the other particles.
        squares = if_above(IMPOSSIBLE, squares, squares, IMPOSSIBLE)
        store(log_weights, (p, 0), load(log_weights, (p, 0)) - 0.5 * squares)
        for j in range(h):
            kept = step.hidden[KEEP, j] * load(values, (p * h + j, 0))
            store(
                means,
                (p * h + j, 0),
                kept + load(drive, (j, 0)) + load(coupled, (j, 0)),
            )


@helper
def _normalise(
    drive: Array, n_coupled: int, log_weights: Array, shares: Array, totals: Array
) -> None:
    """Make the weights sum to one; write the log density and the sample size."""
    top, total, squares = splat(-np.inf), splat(0.0), splat(0.0)
    for p in range(len(shares)):
        top = maximum(load(log_weights, (p, 0)), top)
    for p in range(len(shares)):
        share = exp(maximum(load(log_weights, (p, 0)) - top, _LEAST_LOG_SHARE))
        store(shares, (p, 0), share)
        total += share
        squares += share * share
    store(totals, (_SAMPLE_SIZE, 0), total * total / squares)
    store(totals, (_SPARE, 0), total)
    # There is no vector logarithm, and one a frame costs little.
    for lane in range(WIDTH):
        totals[_SPARE, lane] = np.log(totals[_SPARE, lane])
    log_total, inverse = load(totals, (_SPARE, 0)), 1.0 / total
    for p in range(len(shares)):
        store(shares, (p, 0), load(shares, (p, 0)) * inverse)
        store(log_weights, (p, 0), load(log_weights, (p, 0)) - top - log_total)
    # The residuals that no hidden unit reaches are the same for all particles.
    squares = splat(0.0)
    for i in range(n_coupled, len(drive)):
        squares += load(drive, (i, 0)) * load(drive, (i, 0))
    store(totals, (_LOG_DENSITY, 0), top + log_total - 0.5 * squares)


@helper
def _inherit(lane: int, parents: Array, spare: Array, means: Array) -> None:
    """Give each particle of one lane its parent's rows of `means`."""
    h = len(means) // len(parents)
    for place in range(len(means)):
        spare[place, lane] = means[place, lane]
    for p in range(len(parents)):
        parent = int(parents[p, lane])
        for j in range(h):
            means[np.uint64(p * h + j), lane] = spare[np.uint64(parent * h + j), lane]


@helper
def _move(
    step: RegularStep,
    noise: Noise,
    t: int,
    at: Array,
    means: Array,
    values: Array,
    fits: Array,
    scratch: Scratch,
) -> None:
    """Add the noise to the means, and its log density, less a constant, to `fits`."""
    std = step.hidden[STEP_STD if t else FIRST_STD]
    (places, _, block), n_particles, h = scratch, len(fits), len(std)
    # Noise that differs by lane is first transposed into `values`.
    for j in range(0 if noise.by_position else h):
        for lane in range(WIDTH):
            places[lane] = noise.picks[at[lane], j]
        to_lanes(noise.normals, places, n_particles, values[j:], h, block)
    for p in range(n_particles):
        squares = splat(0.0)
        for j in range(h):
            place = p * h + j, 0
            shock = (
                splat(noise.normals[np.uint64(noise.picks[t, j] + p)])
                if noise.by_position
                else load(values, place)
            )
            store(values, place, load(means, place) + std[j] * shock)
            squares += shock * shock
        store(fits, (p, 0), load(fits, (p, 0)) - 0.5 * squares)


@helper
def _record(source: Array, history: Array, first: int) -> None:
    for place in range(len(source)):
        store(history, (first + place, 0), load(source, (place, 0)))
