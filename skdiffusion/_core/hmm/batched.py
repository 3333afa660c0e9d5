"""Forward-backward and Viterbi, with one sequence in each lane of a SIMD vector.

Both take the frames' log densities, of shape ``(n_states, n_frames)``, and the offsets
of the sequences. A *batch* holds up to `WIDTH` sequences of similar length. Its
*trellis* has shape ``(longest * n_states, n_lanes)``: a row a position and state.

With the arcs' probabilities A and the frames' densities b, start and exit included,

    predicted[t] = filtered[t-1] @ A
    filtered[t] = predicted[t] * b[t], up to a factor
    smoothed[t] = filtered[t] * (A @ (smoothed[t+1] / predicted[t+1]))
    best[t, j] = max_i (best[t-1, i] + log A[i, j]) + log b[t, j]

Unlike the usual backward variable, `smoothed` cannot overflow. The filter could
underflow, so a possible state is raised to `_TINY`, and an arc to `LEAST_ARC`. That can
only overstate the likelihood, and in a dense chain by nothing that shows, since every
state inherits a fair share at each frame. For any other chain a *lower* filter runs
alongside, which drops such states and arcs, and so can only understate it. A sequence
on which the two disagree is *inexact*, and `sequential` does it again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm import sequential
from skdiffusion._core.hmm.chain import LEAST_ARC, NEGLIGIBLE, Arcs, Chain
from skdiffusion._core.numerics.tables import indicators
from skdiffusion._core.runtime.compiled import helper, kernel, plain
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    aligned,
    empty,
    exp_in_range,
    from_lanes,
    if_above,
    load,
    log,
    maximum,
    splat,
    store,
    to_lanes,
    zeros,
)

_WIDE_ROWS = 1 << 16  # whole vectors are faster, but spare lanes take memory
_SLACK = 256  # frames by which a sequence may fall short of half its batch's longest
_SPAN = 8  # positions whose arcs are counted at once, while they are in the cache
_TINY = 1e-200  # its product with LEAST_ARC is still a normal number
_LOG_CUTOFF = float(np.log(_TINY)) - 1  # lesser densities are raised or dropped anyway
_AGREEMENT = 1 - 1e-12  # of the two filters, which rounding alone does not break
_LOG_NOTHING = -1e300  # minus infinity would give NaN when it is subtracted
_LEAST_DIVISOR = 1e-305  # below every real value, so it only turns 0 / 0 into 0


class Posterior(NamedTuple):
    """What the frames say of the states.

    Attributes
    ----------
    log_likelihood : ndarray of shape (n_sequences,)
        ``log p(frames)``.
    states : ndarray of shape (n_states, n_frames)
        ``P(state | frames)``, times the sequence's weight; zero if it is impossible.
    arcs : ndarray of shape (n_arcs,)
        The expected number of times that each arc is taken, weighted alike.
    """

    log_likelihood: Array
    states: Array
    arcs: Array


def log_likelihood(chain: Chain, log_density: Array, offsets: Array) -> Array:
    """Return ``log p(frames)`` for each sequence, by the forward pass alone."""
    if chain.is_trivial:
        return np.add.reduceat(log_density[0], offsets[:-1])
    scores, nothing = np.empty(len(offsets) - 1), np.empty((0, 0))
    batches = log_density, offsets, _longest_first(offsets)
    sum_paths(*chain.for_batches, *batches, np.empty(0), scores, nothing, nothing)
    (again,) = np.isnan(scores).nonzero()
    if again.size:
        scores[again] = sequential.forward(chain, log_density, offsets, again).scores
    return scores


def posterior(
    chain: Chain, log_density: Array, offsets: Array, weights: Array | None = None
) -> Posterior:
    """Run the forward-backward algorithm, which is the E-step of Baum-Welch.

    Without `weights`, each sequence counts once, and the arcs mean nothing: to count
    them takes as long as the rest of the backward pass.
    """
    counts = weights is not None
    weights = np.ones(len(offsets) - 1) if weights is None else plain(weights)
    if chain.is_trivial:
        lengths = offsets[1:] - offsets[:-1]
        return Posterior(
            log_likelihood(chain, log_density, offsets),
            np.repeat(weights, lengths)[None],
            np.array([weights @ (lengths - 1)]),
        )
    scores, states = np.empty(len(weights)), np.empty(log_density.shape)
    outgoing = chain.for_batches[-1]
    batches = log_density, offsets, _longest_first(offsets)
    taken = np.zeros((len(outgoing.value), WIDTH))
    results = scores, states, taken if counts else taken[:0]
    sum_paths(*chain.for_batches, *batches, weights, *results)
    arcs = outgoing.counts(taken.sum(axis=1))
    (again,) = np.isnan(scores).nonzero()
    if again.size:
        swept = sequential.forward(chain, log_density, offsets, again)
        scores[again] = swept.scores
        arcs += sequential.backward(chain, swept, weights[again], states)
    return Posterior(scores, states, arcs)


def best_paths(chain: Chain, log_density: Array, offsets: Array) -> tuple[Array, Array]:
    """Return each sequence's best joint log density, and each frame's state in it."""
    scores, path = np.empty(len(offsets) - 1), np.empty(offsets[-1], dtype=np.int64)
    log_start, *_, log_end = chain.in_logs
    batches = log_density, offsets, _longest_first(offsets)
    _best_paths(log_start, log_end, chain.log_incoming_pairs, *batches, scores, path)
    return scores, path


def path_posterior(
    chain: Chain, scores: Array, path: Array, offsets: Array, weights: Array
) -> Posterior:
    """Give one path of each sequence all the probability, as Viterbi training does."""
    n_states, frame_weights = len(chain.start), np.repeat(weights, np.diff(offsets))
    states = indicators(path, n_states) * frame_weights
    frame_weights[offsets[:-1]] = 0.0  # no arc leads to a first frame
    keys = chain.source * n_states + chain.target
    taken = np.searchsorted(keys, path[:-1] * n_states + path[1:])
    arcs = np.bincount(taken, frame_weights[1:], len(keys))[: len(keys)]
    return Posterior(scores, states, arcs.astype(np.float64))


class SideBySide:
    """Up to `WIDTH` chains. If they share their arcs, each takes a lane."""

    def __init__(self, chains: Sequence[Chain]) -> None:
        self.chains, self.lanes = chains, None
        patterns = {(*chain.pattern, chain.is_dense) for chain in chains}
        if len(patterns) == 1:
            tables = (chain.for_batches for chain in chains)
            rows = [
                (start, end, arcs.value, lower) for start, end, arcs, lower, _ in tables
            ]
            self.lanes = [np.array(table).T.copy() for table in zip(*rows, strict=True)]

    def log_likelihoods(self, log_densities: Sequence[Array]) -> Array:
        """Score one sequence, from its log densities in each chain's states."""
        n_chains, (n, length) = len(self.chains), log_densities[0].shape
        scores = np.full(n_chains, np.nan)
        if self.lanes is not None:
            log_start, log_end, upper, lower = self.lanes
            starts, lengths = (
                length * np.arange(n_chains),
                np.full(n_chains, 1.0 * length),
            )
            trellis = gather(np.concatenate(log_densities, axis=1), starts, length)
            trellis[:n, :n_chains] += log_start
            trellis[-n:, :n_chains] += log_end
            incoming = self.chains[0].for_batches[2]._replace(value=upper)
            _, log_frames = forward(incoming, lower, lengths, trellis, n, False)
            scores = log_frames.sum(axis=0)[:n_chains]
        for index in np.isnan(scores).nonzero()[0]:
            chain, offsets = self.chains[index], np.array([0, length])
            (scores[index],) = log_likelihood(chain, log_densities[index], offsets)
        return scores


def _longest_first(offsets: Array) -> Array:
    """Return the order in which `_next_batch` takes the sequences."""
    return (offsets[:-1] - offsets[1:]).argsort(kind="stable")


@kernel
def _next_batch(offsets: Array, order: Array) -> tuple[Array, Array, Array, Array]:
    """Return the first sequences of `order`, their starts and their stops.

    Last comes the length in each of the `WIDTH` lanes, which is zero in a spare one.
    """
    starts, stops = empty(WIDTH, np.int64), empty(WIDTH, np.int64)
    lengths, n = empty(WIDTH), 0
    store(lengths, 0, splat(0.0))
    for sequence in order[:WIDTH]:
        starts[n], stops[n] = offsets[sequence], offsets[sequence + 1]
        if stops[n] - starts[n] + _SLACK >= (stops[0] - starts[0]) // 2:
            lengths[n] = stops[n] - starts[n]
            n += 1
    return order[:n], starts[:n], stops[:n], lengths


@kernel
def gather(log_density: Array, starts: Array, longest: int) -> Array:
    """Return the trellis of log densities. Past a sequence's end, they mean nothing."""
    n_states, block = len(log_density), zeros(2 * WIDTH)
    n_rows = longest * n_states
    trellis = aligned(n_rows, WIDTH if n_rows < _WIDE_ROWS else len(starts))
    for j in range(n_states):
        to_lanes(log_density[j], starts, longest, trellis[j:], n_states, block)
    return trellis


@kernel
def scatter(trellis: Array, starts: Array, stops: Array, result: Array) -> None:
    """Undo `gather`, up to each lane's stop."""
    block = aligned(2 * WIDTH, WIDTH)
    for j in range(len(result)):
        from_lanes(trellis[j:], len(result), result[j], starts, stops, block)


@kernel
def sum_paths(
    log_start: Array,
    log_end: Array,
    incoming: Arcs,
    lower_arcs: Array,
    outgoing: Arcs,
    log_density: Array,
    offsets: Array,
    order: Array,
    weights: Array,
    scores: Array,
    states: Array,
    taken: Array,
) -> None:
    """Write the log-likelihoods, or NaN where inexact.

    If `states` has rows, also write the exact sequences' weighted posteriors, and add
    to `taken` as `backward` does.
    """
    n, done, smooths = len(log_start), 0, len(states) > 0
    while done < len(order):
        batch, starts, stops, lengths = _next_batch(offsets, order[done:])
        trellis = gather(log_density, starts, stops[0] - starts[0])
        for j in range(n):
            store(trellis, (j, 0), load(trellis, (j, 0)) + log_start[j])
            for lane in range(len(batch)):
                trellis[(stops[lane] - starts[lane] - 1) * n + j, lane] += log_end[j]
        predicted, log_frames = forward(
            incoming, lower_arcs, lengths, trellis, n, smooths
        )
        total, values = splat(0.0), empty(WIDTH)
        for t in range(len(log_frames)):
            total += load(log_frames, (t, 0))
        store(values, 0, total)
        for lane in range(len(batch)):
            # An inexact sequence gets no weight here, since it is done again.
            scores[batch[lane]] = score = values[lane]
            values[lane] = weights[batch[lane]] if smooths and score > -np.inf else 0.0
        if smooths:
            backward(outgoing, lengths, values, trellis, predicted, n, 0, taken)
            scatter(predicted, starts, stops, states)
        done += len(batch)


@kernel
def forward(
    incoming: Arcs,
    lower_arcs: Array,
    lengths: Array,
    trellis: Array,
    n: int,
    keep: bool,
) -> tuple[Array, Array]:
    """Turn a trellis of log densities in `n` states into the filter, up to a factor.

    Returns the trellis of predictions, if it is to `keep` them, and a row of
    ``log p(frame | those before)`` for each position. That is zero past a lane's end,
    and NaN at the end of an inexact one. No `lower_arcs` means no lower filter.
    """
    predicted = aligned(len(trellis) * keep, trellis.shape[1])
    log_frames, lower = aligned(len(trellis) // n, WIDTH), aligned(n, WIDTH)
    flows, lower_flows = aligned(n + 3, WIDTH), aligned(n + 3, WIDTH)
    for j in range(n):  # the first densities include the start
        store(flows, (j, 0), splat(1.0))
        store(lower_flows, (j, 0), splat(1.0))
    inverse, length, has_lower = splat(1.0), load(lengths, 0), len(lower_arcs) > 0
    for t in range(len(log_frames)):
        # Densities are taken relative to the largest, which goes into the score.
        top, total, lower_total = splat(_LOG_NOTHING), splat(0.0), splat(0.0)
        for j in range(n):
            top = maximum(load(trellis, (t * n + j, 0)), top)
        for j in range(n):
            # Update, and undo the factor of the position before.
            logs, flow = load(trellis, (t * n + j, 0)), load(flows, (j, 0))
            density = exp_in_range(maximum(logs - top, _LOG_CUTOFF)) * inverse
            # What would underflow is raised, unless it is truly zero, or else dropped.
            least = if_above(flow, 0.0, if_above(logs, _LOG_NOTHING, _TINY, 0.0), 0.0)
            value = if_above(flow * density, _TINY, flow * density, least)
            store(trellis, (t * n + j, 0), value)
            total += value
            if has_lower:
                value = load(lower_flows, (j, 0)) * density
                value = if_above(value, _TINY, value, 0.0)
                store(lower, (j, 0), value)
                lower_total += value
            if keep:
                store(predicted, (t * n + j, 0), flow)
        inverse = 1 / maximum(total, _TINY)
        _multiply(incoming, incoming.value, trellis, t * n, flows)
        score = if_above(total, 0.0, top + log(maximum(total, _TINY)), -np.inf)
        if has_lower:
            _multiply(incoming, lower_arcs, lower, 0, lower_flows)
            checked = if_above(_AGREEMENT * total, lower_total, np.nan, score)
            score = if_above(length, t + 1, score, checked)
        store(log_frames, (t, 0), if_above(length, t, score, 0.0))
    return predicted, log_frames


@kernel
def backward(
    outgoing: Arcs,
    lengths: Array,
    weights: Array,
    filtered: Array,
    predicted: Array,
    n: int,
    margin: int,
    taken: Array,
) -> None:
    """Turn the predictions into posteriors, times each lane's weight.

    `taken`, unless it is empty, has a row for each of ``outgoing.value``, and gains
    that arc's expected count over its probability. The first `margin` positions are
    left alone, and the arcs that leave the last `margin` are not counted.
    """
    # These are smoothed / predicted, for a span and the position after it.
    ratios, length, weight = zeros((_SPAN + 1) * n), load(lengths, 0), load(weights, 0)
    end, later = len(filtered) // n, aligned(n + 3, WIDTH)
    counted = end - margin
    while end > margin:
        first = counted if end > counted else margin
        size = _SPAN if end - first > _SPAN else end - first
        for j in range(n):
            store(ratios, (size * n + j, 0), load(ratios, (j, 0)))
        for s in range(size - 1, -1, -1):
            # A lane is zero until its last frame, whose posterior is its filter.
            t, total = end - size + s, splat(_LEAST_DIVISOR)
            for i in range(n):
                total += load(filtered, (t * n + i, 0))
            fresh = if_above(length, t + 1, 0.0, if_above(length, t, 1 / total, 0.0))
            _multiply(outgoing, outgoing.value, ratios, s * n + n, later)
            for i in range(n):
                place = t * n + i, 0
                share = (load(later, (i, 0)) + fresh) * load(filtered, place)
                share = if_above(share, LEAST_ARC, share, 0.0)  # or it would underflow
                flow = maximum(load(predicted, place), _LEAST_DIVISOR)
                store(ratios, (s * n + i, 0), share / flow)
                store(
                    predicted, place, if_above(share, NEGLIGIBLE, share * weight, 0.0)
                )
        if len(taken) and end <= counted:
            _count(outgoing, filtered, (end - size) * n, ratios, size, n, weight, taken)
        end -= size


@helper
def _entry(values: Array, index: int) -> Lanes:
    """Return a probability that all lanes share, or a row with one for each."""
    if values.ndim == 1:
        return splat(values[np.uint64(index)])
    return load(values, (index, 0))


@helper
def _multiply(
    arcs: Arcs, values: Array, trellis: Array, first: int, result: Array
) -> None:
    """Write what each state gets along its arcs from the rows from `first` on.

    Each vector that is loaded feeds four sums, so `result` needs three rows to spare.
    """
    for group in range(len(arcs.edges) - 1):
        a = b = c = d = splat(0.0)
        for row in range(arcs.edges[group], arcs.edges[group + 1]):
            x = load(trellis, (first + arcs.other[np.uint64(row)], 0))
            a += _entry(values, 4 * row) * x
            b += _entry(values, 4 * row + 1) * x
            c += _entry(values, 4 * row + 2) * x
            d += _entry(values, 4 * row + 3) * x
        store(result, (4 * group, 0), a)
        store(result, (4 * group + 1, 0), b)
        store(result, (4 * group + 2, 0), c)
        store(result, (4 * group + 3, 0), d)


@helper
def _count(
    outgoing: Arcs,
    filtered: Array,
    first: int,
    ratios: Array,
    size: int,
    n: int,
    weight: Lanes,
    taken: Array,
) -> None:
    """Add ``filtered[t, source] * ratios[t + 1, target]`` over one span, weighted."""
    for group in range(len(outgoing.edges) - 1):
        for row in range(outgoing.edges[group], outgoing.edges[group + 1]):
            target = n + outgoing.other[np.uint64(row)]
            for member in range(4):
                place, source = 4 * row + member, first + 4 * group + member
                if outgoing.value[np.uint64(place)] > 0:
                    total = splat(0.0)
                    for now in range(0, size * n, n):
                        ratio = load(ratios, (now + target, 0))
                        total += load(filtered, (now + source, 0)) * ratio
                    store(taken, (place, 0), load(taken, (place, 0)) + weight * total)


@kernel
def _best_paths(
    log_start: Array,
    log_end: Array,
    incoming: Arcs,
    log_density: Array,
    offsets: Array,
    order: Array,
    scores: Array,
    path: Array,
) -> None:
    """Write each sequence's best joint log density, and each frame's state in it."""
    n, done = len(log_start), 0
    best, states = aligned(2 * n, WIDTH), empty(WIDTH, np.int64)
    while done < len(order):
        batch, starts, stops, lengths = _next_batch(offsets, order[done:])
        trellis = gather(log_density, starts, stops[0] - starts[0])
        for j in range(n):
            store(best, (j, 0), log_start[j] + load(trellis, (j, 0)))
        extend(incoming, lengths, trellis, best, 1, len(trellis) // n)
        # Choose the best last state, with its exit.
        for lane, sequence in enumerate(batch):
            state = 0
            for j in range(n):
                if best[j, lane] + log_end[j] > best[state, lane] + log_end[state]:
                    state = j
            scores[sequence], states[lane] = best[state, lane] + log_end[state], state
        retrace(trellis, n, states, starts, stops, path)
        done += len(batch)


@kernel
def extend(
    incoming: Arcs, lengths: Array, trellis: Array, best: Array, first: int, stop: int
) -> None:
    """Take the scores through positions ``first:stop``, and leave back-pointers there.

    The scores are the first half of `best`, and the rest is room.
    """
    n, length = len(best) // 2, load(lengths, 0)
    edges, sources, log_chances, _ = incoming
    for t in range(first, stop):
        for pair in range(len(edges) - 1):
            # Two states share each load, and neither waits for the other.
            a = b = splat(-np.inf)
            from_a = from_b = splat(0.0)
            for row in range(np.uint64(edges[pair]), np.uint64(edges[pair + 1])):
                x, source = load(best, (sources[row], 0)), splat(sources[row])
                to_a = x + log_chances[np.uint64(2 * row)]
                to_b = x + log_chances[np.uint64(2 * row + 1)]
                from_a, a = if_above(to_a, a, source, from_a), maximum(to_a, a)
                from_b, b = if_above(to_b, b, source, from_b), maximum(to_b, b)
            _arrive(trellis, t, 2 * pair, a, from_a, length, best)
            if 2 * pair + 1 < n:
                _arrive(trellis, t, 2 * pair + 1, b, from_b, length, best)
        for j in range(n):
            store(best, (j, 0), load(best, (n + j, 0)))


@helper
def _arrive(
    trellis: Array,
    t: int,
    j: int,
    top: Lanes,
    source: Lanes,
    length: Lanes,
    best: Array,
) -> None:
    """Write state j's new score and its back-pointer; an ended lane keeps its score."""
    n = len(best) // 2
    top += load(trellis, (t * n + j, 0))
    store(best, (n + j, 0), if_above(length, t, top, load(best, (j, 0))))
    store(trellis, (t * n + j, 0), source)


@kernel
def retrace(
    pointers: Array, n: int, states: Array, starts: Array, stops: Array, path: Array
) -> None:
    """Follow the back-pointers from each lane's last state, in all lanes in turn."""
    for t in range(len(pointers) // n - 1, -1, -1):
        for lane in range(len(starts)):
            if starts[lane] + t < stops[lane]:
                path[np.uint64(starts[lane] + t)] = state = states[lane]
                if t:
                    states[lane] = pointers[np.uint64(t * n + state), lane]
