"""The recursions over one piece of a sequence, with the states in the SIMD lanes.

With the arcs' probabilities A and the frames' densities b, a *sweep* computes

    values[j, t] = b[j, t] * sum_i values[i, t-1] A[i, j]

up to a factor for each frame. That is the filter. Run from the last frame, with the
arcs reversed, it is the density of the frames from t on, given the state at t. The sum
over i is called the *message*.

A sweep of `SUMS` drops tiny densities, and gives up unless every state's message is far
above all that it dropped. One of `LOGS` is slower, and exact however small a term. One
of `MAXIMA` is Viterbi's, and its values are the back-pointers.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Arcs
from skdiffusion._core.hmm.recursions.scaled import NEGLIGIBLE
from skdiffusion._core.runtime.compiled import helper, kernel
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    aligned,
    empty,
    exp,
    from_lanes,
    if_above,
    lane_sum,
    load,
    log,
    maximum,
    reshaped,
    splat,
    store,
    to_lanes,
    zeros,
)

SUMS, LOGS, MAXIMA = range(3)
UNROLL = 4  # rows of arcs that are multiplied side by side

_TILE = 64  # frames that are transposed at once
_LANE_NUMBERS = np.arange(float(WIDTH))
_LOG_DROPPED = float(np.log(1e-150))  # of a density, relative to the frame's largest
_LEAST_MESSAGE = 1e-130  # beside which a dropped term is lost in rounding
_RESCALE = 1e-20  # values are left to shrink this far
_LOG_LOST = -60.0  # a term this far below another does not show in their sum
_LOG_NOTHING = -1e300  # minus infinity would give NaN when it is subtracted


@kernel
def to_ratios(log_density: Array, tops: Array, ratios: Array) -> None:
    """Write each frame's largest log density, and the densities relative to it."""
    for t in range(0, len(tops), WIDTH):
        top = splat(_LOG_NOTHING)
        for j in range(len(ratios)):
            top = maximum(load(log_density, (j, t)), top)
        store(tops, t, top)
        for j in range(len(ratios)):
            below = load(log_density, (j, t)) - top
            store(ratios, (j, t), if_above(below, _LOG_DROPPED, exp(below), 0.0))


@kernel
def sweep(
    mode: int,
    step: int,
    arcs: Arcs,
    frames: Array,
    message: Array,
    shifts: Array,
    values: Array,
) -> bool:
    """Go through the frames by a `step` of 1 or -1, and tell whether that was exact.

    `frames` are ratios for `SUMS`, and else log densities. `message` has a row for each
    vector of states; it comes as that of the first frame, and leaves as that of the
    last. `shifts` come as the tops, and leave as the logarithms of the frames' factors.
    `values` may be `frames` themselves, or have no rows.
    """
    (n_states, n_frames), n_vectors = frames.shape, len(message)
    tile, latest = aligned(_TILE * n_vectors, WIDTH), aligned(2, n_vectors * WIDTH)
    block_in, block_out, floor = zeros(2 * WIDTH), zeros(2 * WIDTH), _LEAST_MESSAGE
    starts, stops = empty(n_states, np.int64), empty(n_states, np.int64)
    source, target = reshaped(frames, frames.size), reshaped(values, values.size)
    for done in range(0, n_frames, _TILE):
        size = min(_TILE, n_frames - done)
        first = done if step > 0 else n_frames - done - size
        for j in range(n_states):
            starts[j], stops[j] = j * n_frames + first, j * n_frames + first + size
        for v in range(n_vectors):
            own = starts[v * WIDTH : (v + 1) * WIDTH]
            to_lanes(source, own, size, tile[v:], n_vectors, block_in)
        work = arcs, tile, message, latest, shifts[first : first + size], done, step
        if mode == SUMS:
            floor = _sums(work, n_states, floor)
            if floor == 0.0:
                return False
        elif mode == LOGS:
            _logs(work, n_states)
        else:
            _maxima(work)
        for v in range(n_vectors if len(values) else 0):
            own, ends = starts[v * WIDTH : (v + 1) * WIDTH], stops[v * WIDTH :]
            from_lanes(tile[v:], n_vectors, target, own, ends, block_out)
    return True


# The arcs; a tile, with a row for each frame and vector; the message; the values at two
# frames in turn; the tile's shifts; the number of frames done before it; and the step.
_Work = tuple[Arcs, Array, Array, Array, Array, int, int]


@helper
def _flow(arcs: Arcs, row: int, latest: Array, before: int) -> Lanes:
    """Return what one state sends to a vector of states."""
    place = np.uint64(row)
    return latest[np.uint64(before), arcs.other[place]] * load(arcs.value, (place, 0))


@helper
def _log_flow(arcs: Arcs, row: int, latest: Array, before: int) -> Lanes:
    """Return the same in logarithms."""
    place = np.uint64(row)
    return latest[np.uint64(before), arcs.other[place]] + load(arcs.value, (place, 0))


@helper
def _sums(work: _Work, n_states: int, floor: float) -> float:
    """Sweep a tile; return what the next message must exceed, or zero if one failed."""
    arcs, tile, message, latest, shifts, done, step = work
    n_vectors, size, n_sound = len(message), len(shifts), splat(0.0)
    for k in range(size):
        t, now, total = k if step > 0 else size - 1 - k, k & 1, splat(0.0)
        for v in range(n_vectors):
            if done + k:
                a = b = c = d = splat(0.0)
                row = arcs.edges[v]
                while row < arcs.edges[v + 1]:
                    a += _flow(arcs, row, latest, 1 - now)
                    b += _flow(arcs, row + 1, latest, 1 - now)
                    c += _flow(arcs, row + 2, latest, 1 - now)
                    d += _flow(arcs, row + 3, latest, 1 - now)
                    row += UNROLL
                arriving = (a + b) + (c + d)
                n_sound += if_above(arriving, floor, 1.0, 0.0)
                if k == size - 1:
                    store(message, (v, 0), arriving)
            else:
                arriving = load(message, (v, 0))
            value = arriving * load(tile, (t * n_vectors + v, 0))
            store(latest, (now, v * WIDTH), value)
            store(tile, (t * n_vectors + v, 0), value)
            total += value
        # Rescaling is rare, so the next frame need not wait for the sum. It magnifies
        # what was dropped as well.
        scale, floor = lane_sum(total), _LEAST_MESSAGE
        if scale < _RESCALE:
            shifts[t] += np.log(scale)
            floor /= scale
            for v in range(n_vectors):
                value = load(latest, (now, v * WIDTH)) * (1 / scale)
                store(latest, (now, v * WIDTH), value)
                store(tile, (t * n_vectors + v, 0), value)
    return floor if lane_sum(n_sound) == n_states * (size - (done == 0)) else 0.0


@helper
def _logs(work: _Work, n_states: int) -> None:
    """Sweep a tile in logarithms, of which the largest is zero at each frame."""
    arcs, tile, message, latest, shifts, done, step = work
    n_vectors, size = len(message), len(shifts)
    for k in range(size):
        t, now = k if step > 0 else size - 1 - k, k & 1
        for v in range(n_vectors):
            if done + k:
                top, total = splat(-np.inf), splat(0.0)
                for row in range(arcs.edges[v], arcs.edges[v + 1]):
                    top = maximum(_log_flow(arcs, row, latest, 1 - now), top)
                for row in range(arcs.edges[v], arcs.edges[v + 1]):
                    below = _log_flow(arcs, row, latest, 1 - now) - top
                    total += exp(maximum(below, _LOG_LOST))
                store(message, (v, 0), top + log(maximum(total, 1.0)))
            density = load(tile, (t * n_vectors + v, 0)) - shifts[t]
            store(latest, (now, v * WIDTH), load(message, (v, 0)) + density)
        largest = _LOG_NOTHING
        for j in range(n_states):
            largest = max(largest, latest[now, j])
        shifts[t] += largest
        for v in range(n_vectors):
            value = load(latest, (now, v * WIDTH)) - largest
            store(latest, (now, v * WIDTH), value)
            store(tile, (t * n_vectors + v, 0), value)


@helper
def _maxima(work: _Work) -> None:
    """Sweep a tile forwards for the best scores, and leave the back-pointers in it."""
    arcs, tile, message, latest, shifts, done, _ = work
    n_vectors = len(message)
    for t in range(len(shifts)):
        now = t & 1
        for v in range(n_vectors):
            top, source = (
                splat(-np.inf) if done + t else load(message, (v, 0)),
                splat(0),
            )
            for row in range(arcs.edges[v], arcs.edges[v + 1] if done + t else 0):
                score = _log_flow(arcs, row, latest, 1 - now)
                state = np.int64(arcs.other[np.uint64(row)])
                source, top = if_above(score, top, state, source), maximum(score, top)
            store(latest, (now, v * WIDTH), top + load(tile, (t * n_vectors + v, 0)))
            store(tile, (t * n_vectors + v, 0), source)
            store(message, (v, 0), top)


@kernel
def follow(pointers: Array, state: int, path: Array) -> None:
    """Write the path that ends in a state."""
    for t in range(len(path) - 1, -1, -1):
        path[t] = state
        state = int(pointers[np.uint64(state), np.uint64(t)])


@kernel
def join_sums(outgoing: Arcs, ahead: Array, states: Array, counts: Array) -> None:
    """Turn a forward sweep's values into posteriors, with those of a backward sweep.

    `counts`, unless it is empty, gains the arcs that are expected. The last frame has
    none ahead of it, and is left zero.
    """
    (n, n_frames), (edges, targets, chances) = states.shape, outgoing
    here, there, joint = aligned(n, _TILE), aligned(n, _TILE), aligned(n, WIDTH)
    taken = zeros(len(counts))
    for first in range(0, n_frames, _TILE):
        size = min(_TILE, n_frames - first)
        for k in range(0, size, WIDTH):
            t, total = first + k, splat(0.0)
            for j in range(n):
                store(there, (j, k), _next(ahead, j, t, 0.0))
            for i in range(n):
                onward = splat(0.0)
                for arc in range(edges[i], edges[i + 1]):
                    onward += chances[arc] * load(there, (targets[arc], k))
                onward *= load(states, (i, t))
                store(joint, (i, 0), onward)
                total += onward
            inverse = if_above(total, 0.0, 1 / total, 0.0)
            for i in range(n):
                store(here, (i, k), load(states, (i, t)) * inverse)
                store(states, (i, t), _notable(load(joint, (i, 0)) * inverse))
        for i in range(n if len(counts) else 0):
            for arc in range(edges[i], edges[i + 1]):
                flow = load(taken, (arc, 0))
                for k in range(0, size, WIDTH):
                    flow += load(here, (i, k)) * load(there, (targets[arc], k))
                store(taken, (arc, 0), flow)
    for arc in range(len(counts)):
        counts[arc] += chances[arc] * lane_sum(load(taken, (arc, 0)))


@kernel
def join_logs(outgoing: Arcs, ahead: Array, states: Array, counts: Array) -> None:
    """Do the same where the arcs and the values are logarithms."""
    (n, n_frames), (edges, targets, log_chances) = states.shape, outgoing
    flows, taken, there = zeros(len(targets)), zeros(len(targets)), zeros(n)
    for t in range(0, n_frames, WIDTH):
        top, total = splat(_LOG_NOTHING), splat(0.0)
        for j in range(n):
            store(there, (j, 0), _next(ahead, j, t, -np.inf))
        for i in range(n):
            for arc in range(edges[i], edges[i + 1]):
                flow = load(states, (i, t)) + load(there, (targets[arc], 0))
                store(flows, (arc, 0), flow + log_chances[arc])
                top = maximum(flow + log_chances[arc], top)
        for arc in range(len(targets)):
            below = load(flows, (arc, 0)) - top
            flow = if_above(below, _LOG_LOST, exp(below), 0.0)
            store(flows, (arc, 0), flow)
            total += flow
        inverse = 1 / maximum(total, 1.0)
        for i in range(n):
            share = splat(0.0)
            for arc in range(edges[i], edges[i + 1]):
                flow = load(flows, (arc, 0)) * inverse
                store(taken, (arc, 0), load(taken, (arc, 0)) + flow)
                share += flow
            store(states, (i, t), _notable(share))
    for arc in range(len(counts)):
        counts[arc] += lane_sum(load(taken, (arc, 0)))


@helper
def _next(values: Array, state: int, t: int, nothing: float) -> Lanes:
    """Return a state's values from frame ``t + 1`` on, and `nothing` past the end."""
    n_left = values.shape[1] - 1 - t
    later = load(values, (state, t + min(n_left, 1)))
    return if_above(n_left, load(_LANE_NUMBERS, 0), later, nothing)


@helper
def _notable(share: Lanes) -> Lanes:
    return if_above(share, NEGLIGIBLE, share, 0.0)
