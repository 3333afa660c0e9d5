"""The scaled forward-backward algorithm, with one sequence in each SIMD lane.

The frames of a batch come as a *trellis*, which `batches` describes.

The forward pass works with scaled probabilities, and runs twice side by side. The upper
pass raises the probability of a reachable state to `TINY` rather than let it underflow,
which can only overstate the likelihood. The lower one drops such states, which can only
understate it. Arcs below `LEAST_ARC` are raised and dropped in the same way. A sequence
on which the two disagree is marked *inexact*, and is done again in `log_space`.

Posteriors come from the filtered probabilities alone, by

    smoothed[t, i] = filtered[t, i] * sum_j A[i, j] smoothed[t+1, j] / predicted[t+1, j]

which, unlike the usual backward variable, cannot overflow.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.batches import gather, next_batch
from skdiffusion._core.hmm.chain import LEAST_ARC, Arcs
from skdiffusion._core.runtime.compiled import helper, kernel
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    aligned,
    binary_scale,
    exp,
    from_lanes,
    if_above,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    zeros,
)

TINY = 1e-200  # its product with LEAST_ARC is still a normal number
NEGLIGIBLE = 1e-14  # a lesser posterior counts as zero, and costs no further work

_LOG_CUTOFF = float(np.log(TINY)) - 1  # lesser densities are raised or dropped anyway
_AGREEMENT = 1 - 1e-12  # of the two passes, which rounding alone does not break
_LOG_NOTHING = -1e300  # minus infinity would give NaN when it is subtracted
_LEAST_DIVISOR = 1e-305  # below every real value, so it only turns 0 / 0 into 0


@kernel
def sum_paths(
    start: Array,
    incoming: Arcs,
    outgoing: Arcs,
    end: Array,
    log_density: Array,
    offsets: Array,
    order: Array,
    weights: Array,
    log_likelihood: Array,
    states: Array,
    arcs: Array,
) -> None:
    """Write the log-likelihoods, or NaN where inexact; `order` is longest first.

    If `states` has rows, also write the exact sequences' weighted posteriors, and add
    their expected arcs in the order of `outgoing`.
    """
    n_states, done = len(start), 0
    scratch, taken, block = zeros(4 * n_states + 3), zeros(len(arcs)), zeros(2 * WIDTH)
    while done < len(order):
        batch, starts, stops, lengths = next_batch(offsets, order[done:])
        joint = gather(log_density, starts, stops, block)
        predicted = aligned(len(joint) if len(states) else 0, len(batch))
        _filter(start, incoming, end, lengths, joint, predicted, scratch)
        # An inexact sequence gets no weight here, since it is done again.
        for lane, sequence in enumerate(batch):
            log_likelihood[sequence] = score = _outcome(scratch, lane)
            scratch[-2, lane] = 0.0 if np.isnan(score) else weights[sequence]
        if len(states):
            _smooth(outgoing, end, lengths, joint, predicted, scratch, taken)
            for j in range(n_states):
                from_lanes(joint[j:], n_states, states[j], starts, stops, block)
        done += len(batch)
    for arc in range(len(arcs)):
        arcs[arc] += outgoing.value[arc] * lane_sum(load(taken, (arc, 0)))


@kernel
def sum_chains(
    start: Array, incoming: Arcs, end: Array, log_density: Array, log_likelihood: Array
) -> None:
    """Do the same for one sequence, with one of up to `WIDTH` chains in each lane.

    The probabilities have a column for each chain, and the chains' log densities follow
    each other as those of sequences would.
    """
    order = np.arange(len(log_likelihood))
    offsets = np.arange(len(order) + 1) * (log_density.shape[1] // len(order))
    _, starts, stops, lengths = next_batch(offsets, order)
    scratch, block = zeros(4 * len(start) + 3), zeros(2 * WIDTH)
    joint = gather(log_density, starts, stops, block)
    _filter(start, incoming, end, lengths, joint, joint[:0], scratch)
    for lane in order:
        log_likelihood[lane] = _outcome(scratch, lane)


@helper
def _entry(probabilities: Array, index: int) -> Lanes:
    """Return a probability that all lanes share, or a row with one for each."""
    if probabilities.ndim == 1:
        return splat(probabilities[index])
    return load(probabilities, (index, 0))


@helper
def _outcome(scratch: Array, lane: int) -> float:
    """Return the log-likelihood that `_filter` found, or NaN if it is inexact."""
    total, lower = scratch[-1, lane], scratch[-2, lane]
    is_exact = lower > max(_AGREEMENT * total, TINY * LEAST_ARC)
    return np.log(total) + scratch[-3, lane] if is_exact else np.nan


@helper
def _filter(
    start: Array,
    incoming: Arcs,
    end: Array,
    lengths: Array,
    joint: Array,
    predicted: Array,
    scratch: Array,
) -> None:
    """Turn a trellis of log densities into the filter, before it is normalised.

    `scratch` holds both passes' values at two positions in turn. It ends with the last
    filter in its first rows. Its last three are the logarithm of the scale, and the
    understated and overstated likelihood.
    """
    n, (edges, sources, chances), length = len(start), incoming, load(lengths, 0)
    inverse, log_scale, before, now = splat(1.0), splat(0.0), 2 * n, 0
    power = splat(0.0)
    for t in range(len(joint) // n):
        before, now = now, before
        # Densities are taken relative to the largest, which goes into the scale.
        top, total = splat(_LOG_NOTHING), splat(0.0)
        for j in range(n):
            top = maximum(load(joint, (t * n + j, 0)), top)
        for j in range(n):
            # Predict, in both passes. The lower one leaves out arcs that were raised.
            flow = lower = splat(0.0) if t else _entry(start, j)
            for arc in range(edges[j], edges[j + 1] if t else edges[j]):
                chance, row = _entry(chances, arc), before + np.int64(sources[arc])
                flow += chance * load(scratch, (row, 0))
                more = lower + chance * load(scratch, (row + n, 0))
                lower = if_above(chance, LEAST_ARC, more, lower)
            # Update, and undo the scale of the position before. What would underflow is
            # raised in the upper pass, and dropped in the lower.
            density = exp(maximum(load(joint, (t * n + j, 0)) - top, _LOG_CUTOFF))
            value = if_above(flow, 0.0, maximum(flow * inverse * density, TINY), 0.0)
            lower = lower * inverse * density
            lower = if_above(lower, TINY, lower, 0.0)
            # A lane whose sequence has ended keeps its values.
            value = if_above(length, t, value, load(scratch, (before + j, 0)))
            lower = if_above(length, t, lower, load(scratch, (before + n + j, 0)))
            store(scratch, (now + j, 0), value)
            store(scratch, (now + n + j, 0), lower)
            total += value
            if len(predicted):
                store(joint, (t * n + j, 0), value)
                store(predicted, (t * n + j, 0), flow)
        # Scale by a power of two, which is exact and takes no logarithm.
        log_scale += if_above(length, t, top + power * np.log(2.0), 0.0)
        power, inverse = binary_scale(maximum(total, TINY))
    # Leave the chain, and hand over the results.
    total = lower = splat(0.0)
    for j in range(n):
        value = load(scratch, (now + j, 0))
        total += _entry(end, j) * value
        lower += _entry(end, j) * load(scratch, (now + n + j, 0))
        store(scratch, (j, 0), value)
    store(scratch, (4 * n, 0), log_scale)
    store(scratch, (4 * n + 1, 0), lower)
    store(scratch, (4 * n + 2, 0), total)


@helper
def _smooth(
    outgoing: Arcs,
    end: Array,
    lengths: Array,
    joint: Array,
    predicted: Array,
    scratch: Array,
    taken: Array,
) -> None:
    """Turn the filter into weighted posteriors; its scale cancels with `predicted`.

    `scratch` is as `_filter` leaves it, but with the weights in its last row but one.
    `taken` gains each arc's expected count, divided by its probability.
    """
    n, (edges, targets, chances), length = len(end), outgoing, load(lengths, 0)
    # The last posterior is the last filter times the exit.
    weight = if_above(length, 0.0, load(scratch, (4 * n + 1, 0)), 0.0)
    total = maximum(load(scratch, (4 * n + 2, 0)), _LEAST_DIVISOR)
    for j in range(n):
        store(scratch, (j, 0), load(scratch, (j, 0)) * end[j] / total)
    for t in range(len(joint) // n - 1, -1, -1):
        for j in range(n):
            # Keep the ratio smoothed / predicted, and write the weighted posterior.
            share = load(scratch, (j, 0))
            share = if_above(length, t, if_above(share, NEGLIGIBLE, share, 0.0), 0.0)
            flow = maximum(load(predicted, (t * n + j, 0)), _LEAST_DIVISOR)
            store(scratch, (n + j, 0), share / flow)
            store(joint, (t * n + j, 0), share * weight)
        for i in range(n if t else 0):
            # Pass the ratios back along the arcs, and count the use of each.
            filtered, onward = load(joint, (t * n - n + i, 0)), splat(0.0)
            for arc in range(edges[i], edges[i + 1]):
                ratio = load(scratch, (n + np.int64(targets[arc]), 0))
                onward += chances[arc] * ratio
                store(
                    taken, (arc, 0), load(taken, (arc, 0)) + filtered * weight * ratio
                )
            kept = load(scratch, (i, 0))
            store(scratch, (i, 0), if_above(length, t, filtered * onward, kept))
