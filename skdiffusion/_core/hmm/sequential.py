"""The recursions in logarithms, one frame after another: exact however small a term.

They are those of `batched`, and serve where that cannot: for a sequence that
underflows, for the filter at every frame, and for the pieces of a `long` sequence that
must be done in order. The *states* are in the SIMD lanes.

A sum over arcs is still taken in plain numbers, without the states that are far behind.
Only where it comes out so small that those might count is it done again in logarithms.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import NEGLIGIBLE, Arcs, Chain
from skdiffusion._core.runtime.compiled import helper, kernel
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    empty,
    exp,
    if_above,
    lane_sum,
    load,
    log,
    maximum,
    splat,
    store,
)

_DROPPED = 1e-170  # a lesser share of the filter is left out of the plain sums
_LOG_DROPPED = float(np.log(_DROPPED))
_LOG_SOUND = float(np.log(1e-130))  # beside a larger sum, that is lost in rounding
_LOG_ROUNDING = 40.0  # a term this far below another is lost in their sum


class Swept(NamedTuple):
    """Some sequences after the forward pass; the rows of any others mean nothing.

    Attributes
    ----------
    log_filtered, log_predicted : ndarray of shape (n_frames, n_states)
        ``log P(state | frames so far)``, with the present frame and without.
    log_frames : ndarray of shape (n_frames,)
        ``log p(frame | those before)``.
    starts, stops : ndarray of shape (n_sequences,)
    log_exits : ndarray of shape (n_sequences,)
        ``log P(exit | frames)``, which none of the above includes.
    scores : ndarray of shape (n_sequences,)
        The log-likelihoods, which do.
    """

    log_filtered: Array
    log_predicted: Array
    log_frames: Array
    starts: Array
    stops: Array
    log_exits: Array
    scores: Array


def forward(
    chain: Chain,
    log_density: Array,
    offsets: Array,
    sequences: Array | slice = slice(None),
    *,
    log_start: Array | None = None,
    best: bool = False,
) -> Swept:
    """Filter some sequences, from the chain's start or from another.

    With `best`, every sum is a maximum, which makes this Viterbi's algorithm.
    """
    starts, stops = offsets[:-1][sequences], offsets[1:][sequences]
    n_states, n_frames = log_density.shape
    log_filtered, log_predicted = np.empty((2, n_frames, n_states))
    results, totals = (log_filtered, log_predicted, np.empty(n_frames)), 0.0 * starts
    _forward(
        chain.in_logs[0] if log_start is None else log_start,
        chain.log_incoming_vectors if best else chain.incoming_vectors,
        chain.log_incoming, best, log_density, starts, stops, *results, totals,
    )  # fmt: skip
    join = np.maximum if best else np.logaddexp
    log_exits = join.reduce(log_filtered[stops - 1] + chain.in_logs[-1], axis=1)
    return Swept(*results, starts, stops, log_exits, totals + log_exits)


def backward(
    chain: Chain, swept: Swept, weights: Array, states: Array, last: Array | None = None
) -> Array:
    """Write the sequences' weighted posteriors to `states`; return their expected arcs.

    `last` has the posterior of each one's last frame; by default the exit follows that.
    An impossible sequence counts nowhere.
    """
    if last is None:
        log_exits = np.where(swept.scores > -np.inf, swept.log_exits, np.inf)[:, None]
        last = np.exp(
            swept.log_filtered[swept.stops - 1] + chain.in_logs[-1] - log_exits
        )
    outgoing, singly = chain.outgoing_vectors, chain.log_incoming
    taken, rare = np.zeros(len(outgoing.value)), np.zeros(len(singly.value))
    _backward(
        outgoing, singly, *swept[:2], swept.starts, swept.stops, last, weights,
        states, taken, rare,
    )  # fmt: skip
    return outgoing.counts(taken) + rare[singly.places]


def trace(
    chain: Chain,
    log_filtered: Array,
    offsets: Array,
    log_end: Array,
    rng: np.random.Generator | None = None,
) -> Array:
    """Draw each sequence's path from its posterior or, without `rng`, take the best."""
    uniforms = np.empty(0) if rng is None else rng.random(len(log_filtered))
    return _trace(chain.log_incoming, log_end, log_filtered, offsets, uniforms)


@kernel
def _forward(
    log_start: Array,
    incoming: Arcs,
    singly: Arcs,
    best: bool,
    log_density: Array,
    starts: Array,
    stops: Array,
    log_filtered: Array,
    log_predicted: Array,
    log_frames: Array,
    totals: Array,
) -> None:
    """Write each frame's row of the three results, and each sequence's total."""
    n, total, log_total = len(log_start), 1.0, 0.0
    size = (len(incoming.edges) - 1) * WIDTH
    logs, joint, odds = empty(size), empty(size), empty(size)
    flows, message = empty(size), empty(size)
    for j in range(size):
        logs[j] = joint[j] = -np.inf
    for sequence in range(len(starts)):
        for t in range(starts[sequence], stops[sequence]):
            peak = -np.inf
            for j in range(n):
                logs[j] = log_density[j, t]
                peak = max(peak, logs[j])
            # Predict: the start at the first frame, and later the flow along the arcs.
            is_later, top = t > starts[sequence], -np.inf
            is_plain = is_later and not best
            for j in range(0, n if is_later else 0, WIDTH):
                if best:
                    store(message, j, _best_flow(incoming, j, log_filtered, t - 1))
                else:
                    flow = maximum(_flow(incoming, j, odds) * (1 / total), _DROPPED)
                    store(flows, j, flow)
                    store(message, j, log(flow))
            for j in range(n):
                value = message[j] if is_later else log_start[j]
                if value <= _LOG_SOUND and is_later and not best:
                    value, is_plain = -np.inf, False
                    for arc in range(singly.edges[j], singly.edges[j + 1]):
                        before = log_filtered[t - 1, singly.other[arc]]
                        value = log_add(value, before + singly.value[arc])
                log_predicted[t, j], joint[j] = value, value + logs[j]
                top = max(top, joint[j])
            # Update. If plain numbers will do, the next frame waits for no logarithm.
            is_possible, sums = top > -np.inf, splat(0.0)
            if is_plain and top > peak - _LOG_ROUNDING:
                top = peak
                for j in range(0, n, WIDTH):
                    store(odds, j, load(flows, j) * _plain(load(logs, j) - peak))
                    sums += load(odds, j)
            else:
                if not is_possible:  # such a frame says nothing about the state
                    top = 0.0
                    for j in range(n):
                        joint[j] = log_predicted[t, j]
                for j in range(0, 0 if best else n, WIDTH):
                    store(odds, j, _plain(load(joint, j) - top))
                    sums += load(odds, j)
            # The frame's predictive density is the normaliser.
            total = lane_sum(sums) if is_possible and not best else 1.0
            log_total = np.log(total)
            for j in range(n):
                log_filtered[t, j] = joint[j] - top - log_total
            log_frames[t] = top + log_total if is_possible else -np.inf
            totals[sequence] += log_frames[t]


@kernel
def _backward(
    outgoing: Arcs,
    singly: Arcs,
    log_filtered: Array,
    log_predicted: Array,
    starts: Array,
    stops: Array,
    last: Array,
    weights: Array,
    states: Array,
    taken: Array,
    rare: Array,
) -> None:
    """Let each state hand its posterior to its predecessors, by their share in it.

    `taken` gains the counts of the plain sums over their arcs' probabilities, laid out
    like ``outgoing.value``. `rare` gains the other counts, like ``singly.value``.
    """
    n, size = len(states), (len(outgoing.edges) - 1) * WIDTH
    smoothed, later, ratios = empty(size), empty(size), empty(size)
    for j in range(size):
        later[j] = 0.0
    for sequence in range(len(starts)):
        weight = weights[sequence]
        for j in range(n):
            smoothed[j] = last[sequence, j]
        for t in range(stops[sequence] - 1, starts[sequence] - 1, -1):
            # Normalising keeps rounding from adding up over a long sequence.
            total = 0.0
            for j in range(n):
                total += smoothed[j]
            inverse = 1 / total if total > 0 else 0.0
            for j in range(n):
                later[j] = smoothed[j] * inverse if smoothed[j] > NEGLIGIBLE else 0.0
                states[j, t] = weight * later[j]
            if t == starts[sequence]:
                break
            # Where the prediction is sound, pass smoothed / predicted back.
            for j in range(0, n, WIDTH):
                logs = load(log_predicted, (t, j))
                scale = if_above(logs, _LOG_SOUND, exp(0.0 - logs), 0.0)
                store(ratios, j, load(later, j) * scale)
            for i in range(0, n, WIDTH):
                filtered, group = _plain(load(log_filtered, (t - 1, i))), i // WIDTH
                store(smoothed, i, filtered * _flow(outgoing, i, ratios))
                for row in range(outgoing.edges[group], outgoing.edges[group + 1]):
                    ratio = weight * ratios[outgoing.other[row]]
                    store(
                        taken, row * WIDTH, load(taken, row * WIDTH) + ratio * filtered
                    )
            # Elsewhere, take each arc's share in logarithms.
            for j in range(n):
                if log_predicted[t, j] <= _LOG_SOUND and later[j] > 0:
                    for arc in range(singly.edges[j], singly.edges[j + 1]):
                        log_flow = log_filtered[t - 1, singly.other[arc]]
                        log_flow += singly.value[arc]
                        flow = later[j] * np.exp(log_flow - log_predicted[t, j])
                        smoothed[singly.other[arc]] += flow
                        rare[arc] += weight * flow


@kernel
def _trace(
    singly: Arcs, log_end: Array, log_filtered: Array, offsets: Array, uniforms: Array
) -> Array:
    """Go backwards: ``P(i | next is j)`` goes as ``filtered[t, i] * A[i, j]``."""
    n_frames, n = log_filtered.shape
    path, odds = empty(n_frames, np.int64), empty(n)
    for sequence in range(len(offsets) - 1):
        first, stop, state = offsets[sequence], offsets[sequence + 1], 0
        for t in range(stop - 1, first - 1, -1):
            for i in range(n):
                odds[i] = log_filtered[t, i] + log_end[i] if t == stop - 1 else -np.inf
            if t < stop - 1:
                for arc in range(singly.edges[state], singly.edges[state + 1]):
                    i = singly.other[arc]
                    odds[i] = log_filtered[t, i] + singly.value[arc]
            state, top, total = 0, -np.inf, -np.inf
            for i in range(n):
                if odds[i] > top:
                    state, top = i, odds[i]
            if len(uniforms):
                # Invert the cumulated odds. Rounding never picks an impossible state.
                for i in range(n):
                    total = log_add(total, odds[i])
                remaining = uniforms[t]
                for i in range(n):
                    if remaining >= 0.0 and odds[i] > -np.inf:
                        remaining, state = remaining - np.exp(odds[i] - total), i
            path[t] = state
    return path


@helper
def _plain(logs: Lanes) -> Lanes:
    """Return the exponentials, and zero for those that are dropped."""
    return if_above(logs, _LOG_DROPPED, exp(logs), 0.0)


@helper
def _flow(arcs: Arcs, state: int, values: Array) -> Lanes:
    """Return what a vector of states gets from the values at their arcs' other ends."""
    total, group = splat(0.0), state // WIDTH
    for row in range(arcs.edges[group], arcs.edges[group + 1]):
        value = values[np.uint64(arcs.other[np.uint64(row)])]
        total += value * load(arcs.value, row * WIDTH)
    return total


@helper
def _best_flow(log_arcs: Arcs, state: int, logs: Array, t: int) -> Lanes:
    """Return the largest term of such a sum, in logarithms, from row t of `logs`."""
    top, group = splat(-np.inf), state // WIDTH
    for row in range(log_arcs.edges[group], log_arcs.edges[group + 1]):
        value = logs[np.uint64(t), np.uint64(log_arcs.other[np.uint64(row)])]
        top = maximum(value + load(log_arcs.value, row * WIDTH), top)
    return top


@helper
def log_add(a: float, b: float) -> float:
    """Return ``log(exp(a) + exp(b))``."""
    high, low = max(a, b), min(a, b)
    return high + np.log1p(np.exp(low - high)) if low > high - _LOG_ROUNDING else high
