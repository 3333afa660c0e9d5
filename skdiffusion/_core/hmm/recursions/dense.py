"""The forward-backward algorithm for a chain in which every state leads to every other.

Each state then inherits a fair share of the filter at every frame, so nothing that
matters can underflow. That needs none of the guards of `scaled`, and the arcs are a
matrix. Each lane has a sequence, and the frames come as a trellis; see `batches`.

With the arcs' probabilities A, and the frames' densities b times any factor,

    filtered[t] = b[t] * (filtered[t-1] @ A)
    onward[t] = b[t] * (A @ onward[t+1])
    smoothed[t] = filtered[t] * (A @ onward[t+1])

With 64 states it scores about 1.7 times as fast as `scaled`; with 8, about as fast.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.batches import gather, next_batch
from skdiffusion._core.hmm.chain import LEAST_DENSE_ARC
from skdiffusion._core.hmm.recursions.scaled import NEGLIGIBLE
from skdiffusion._core.runtime.compiled import helper, kernel, routine
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    aligned,
    exp,
    from_lanes,
    if_above,
    lane_sum,
    load,
    log,
    maximum,
    splat,
    store,
    zeros,
)

SPAN = 8  # positions whose arcs are counted at once, while they are in the cache

# A density this far below its frame's largest is raised. No arcs can make that count.
_LOG_CUTOFF = float(np.log(1e-30 * LEAST_DENSE_ARC**2))
_LOG_NOTHING = -1e300  # minus infinity would give NaN when it is subtracted


@kernel
def sum_paths(
    log_start: Array,
    matrices: Array,
    log_end: Array,
    log_density: Array,
    offsets: Array,
    order: Array,
    weights: Array,
    log_likelihood: Array,
    states: Array,
    arcs: Array,
) -> None:
    """Do what `scaled.sum_paths` does; only an impossible sequence gives NaN."""
    n, done, zero = len(log_start), 0, np.int64(0)
    block, shares = zeros(2 * WIDTH), zeros(1)
    while done < len(order):
        batch, starts, stops, lengths = next_batch(offsets, order[done:])
        trellis, longest = gather(log_density, starts, stops, block), int(lengths[0])
        for lane in range(len(batch)):
            for j in range(n):
                trellis[j, lane] += log_start[j]
                trellis[(int(lengths[lane]) - 1) * n + j, lane] += log_end[j]
        filtered = aligned(len(trellis), trellis.shape[1]) if len(states) else trellis
        log_frames, total = aligned(longest, WIDTH), splat(0.0)
        forward(matrices, trellis, filtered, log_frames)
        for t in range(longest):
            total += if_above(load(lengths, 0), t, load(log_frames, (t, 0)), 0.0)
        store(shares, (0, 0), total)
        for lane in range(len(batch)):
            is_possible = abs(shares[0, lane]) < -_LOG_NOTHING / 2
            log_likelihood[batch[lane]] = shares[0, lane] if is_possible else np.nan
            shares[0, lane] = weights[batch[lane]] if is_possible else 0.0
        if len(states):
            work = zeros((SPAN + 1) * n), zeros(n * n), lengths, shares
            backward(matrices, trellis, filtered, work, zero, longest, arcs)
            for j in range(n):
                from_lanes(trellis[j:], n, states[j], starts, stops, block)
        done += len(batch)


@routine
def forward(
    matrices: Array, trellis: Array, filtered: Array, log_frames: Array
) -> None:
    """Write the filter, up to a factor, and the frames' predictive log densities.

    `matrices` are as `Chain.for_products`. `trellis` comes with the log densities,
    start and exit included, and leaves with the b of `filtered`. The two may be one.
    """
    n, inverse = matrices.shape[2], splat(1.0)
    for t in range(len(log_frames)):
        top, total, now = splat(_LOG_NOTHING), splat(0.0), t * n
        for j in range(n):
            top = maximum(load(trellis, (now + j, 0)), top)
        for j in range(n):
            below = maximum(load(trellis, (now + j, 0)) - top, _LOG_CUTOFF)
            store(trellis, (now + j, 0), exp(below) * inverse)
        for j in range(0, n, 4):
            flows = _four(matrices[1], j, filtered, now - n, n * (t > 0), splat(t == 0))
            for k in range(4):
                if j + k < n:
                    value = flows[k] * load(trellis, (now + j + k, 0))
                    store(filtered, (now + j + k, 0), value)
                    total += value
        store(log_frames, (t, 0), top + log(total))
        inverse = 1 / total


@routine
def backward(
    matrices: Array,
    trellis: Array,
    filtered: Array,
    work: tuple[Array, Array, Array, Array],
    first: int,
    stop: int,
    arcs: Array,
) -> None:
    """Turn positions ``first:stop`` of the trellis into weighted posteriors.

    `arcs`, unless it is empty, gains the expected arcs that leave them. `work` has the
    onward values of ``SPAN + 1`` positions, which begin with those at `stop` and end
    with those at `first`; room for each arc; the lengths; and a row of weights.
    """
    (onward, taken, lengths, weights), n = work, matrices.shape[2]
    length = load(lengths, 0)
    weight = if_above(length, 0.0, load(weights, (0, 0)), 0.0)
    for arc in range(len(arcs)):
        store(taken, (arc, 0), splat(0.0))
    for end in range(stop, first, -SPAN):
        size = min(SPAN, end - first)
        for j in range(n):
            store(onward, (size * n + j, 0), load(onward, (j, 0)))
        for s in range(size - 1, -1, -1):
            t, total = end - size + s, splat(0.0)
            # A lane is zero until its last frame, whose posterior is its filter.
            for i in range(n):
                total += load(filtered, (t * n + i, 0))
            fresh = if_above(length, t + 1, 0.0, if_above(length, t, 1 / total, 0.0))
            for i in range(0, n, 4):
                later = _four(matrices[0], i, onward, s * n + n, n, fresh)
                for k in range(4):
                    if i + k < n:
                        place = t * n + i + k, 0
                        share = later[k] * load(filtered, place)
                        share = if_above(share, NEGLIGIBLE, share * weight, 0.0)
                        value = later[k] * load(trellis, place)
                        store(onward, (s * n + i + k, 0), value)
                        store(trellis, place, share)
        if len(arcs):
            _count(filtered[(end - size) * n : end * n], onward[n:], n, taken)
    for arc in range(len(arcs)):
        count = lane_sum(load(taken, (arc, 0)) * weight)
        arcs[arc] += matrices[0, arc // n, arc % n] * count


@helper
def _four(
    matrix: Array, row: int, vectors: Array, first: int, n: int, initial: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return `initial` plus four rows of ``matrix @ vectors[first : first + n]``."""
    a = b = c = d = initial
    for i in range(n):
        x, column = load(vectors, (first + i, 0)), np.uint64(i)
        a += matrix[np.uint64(row), column] * x
        b += matrix[np.uint64(row + 1), column] * x
        c += matrix[np.uint64(row + 2), column] * x
        d += matrix[np.uint64(row + 3), column] * x
    return a, b, c, d


@helper
def _count(filtered: Array, onward: Array, n: int, taken: Array) -> None:
    """Add the outer products of two trellises, for two by two states at a time."""
    for i in range(0, n, 2):
        for j in range(0, n, 2):
            # Where the number of states is odd, the last one stands for its pair.
            k, m = min(i + 1, n - 1), min(j + 1, n - 1)
            a, b = load(taken, (i * n + j, 0)), load(taken, (i * n + m, 0))
            c, d = load(taken, (k * n + j, 0)), load(taken, (k * n + m, 0))
            for now in range(0, len(filtered), n):
                u, v = load(filtered, (now + i, 0)), load(filtered, (now + k, 0))
                x, y = load(onward, (now + j, 0)), load(onward, (now + m, 0))
                a, b, c, d = a + u * x, b + u * y, c + v * x, d + v * y
            store(taken, (i * n + j, 0), a)
            store(taken, (i * n + m, 0), b)
            store(taken, (k * n + j, 0), c)
            store(taken, (k * n + m, 0), d)
