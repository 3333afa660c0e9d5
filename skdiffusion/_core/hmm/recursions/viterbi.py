"""The Viterbi algorithm, with one sequence in each lane of a SIMD vector.

With the arcs' probabilities A and the frames' densities b,

    best[t, j] = max_i (best[t-1, i] + log A[i, j]) + log b[j, t].
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.batches import gather, longest_first, next_batch
from skdiffusion._core.hmm.chain import Arcs, Chain
from skdiffusion._core.hmm.recursions.forward_backward import Posterior
from skdiffusion._core.numerics.tables import indicators
from skdiffusion._core.runtime.compiled import kernel, routine
from skdiffusion._core.runtime.simd import (
    WIDTH,
    aligned,
    empty,
    if_above,
    load,
    maximum,
    splat,
    store,
    zeros,
)


def best_paths(chain: Chain, log_density: Array, offsets: Array) -> tuple[Array, Array]:
    """Return each sequence's best joint log density, and each frame's state in it."""
    scores, path = np.empty(len(offsets) - 1), np.empty(offsets[-1], dtype=np.int64)
    order = longest_first(offsets)
    _best_paths(*chain.for_maxima, log_density, offsets, order, scores, path)
    return scores, path


def posterior(
    chain: Chain, log_density: Array, offsets: Array, weights: Array
) -> Posterior:
    """Give the best path all the probability, as Viterbi training does."""
    return credit(chain, *best_paths(chain, log_density, offsets), offsets, weights)


def credit(
    chain: Chain, scores: Array, path: Array, offsets: Array, weights: Array
) -> Posterior:
    """Count the states and the arcs of given paths."""
    n_states, frame_weights = len(chain.start), np.repeat(weights, np.diff(offsets))
    states = indicators(path, n_states) * frame_weights
    frame_weights[offsets[:-1]] = 0.0  # no arc leads to a first frame
    keys = (chain.source * n_states + chain.target).astype(np.int64)
    taken = np.searchsorted(keys, path[:-1] * n_states + path[1:])
    arcs = np.bincount(taken, frame_weights[1:], len(keys))[: len(keys)]
    return Posterior(scores, states, arcs.astype(np.float64))


@kernel
def _best_paths(
    log_start: Array,
    incoming: Arcs,
    log_end: Array,
    log_density: Array,
    offsets: Array,
    order: Array,
    scores: Array,
    path: Array,
) -> None:
    """Write each sequence's best joint log density, and each frame's state in it."""
    n_states, done = len(log_start), 0
    best = aligned(2 * n_states, WIDTH)
    current, block = empty(WIDTH, np.int64), zeros(2 * WIDTH)
    while done < len(order):
        batch, starts, stops, lengths = next_batch(offsets, order[done:])
        trellis = gather(log_density, starts, stops, block)
        longest = len(trellis) // n_states
        for j in range(n_states):
            store(best, (j, 0), log_start[j] + load(trellis, (j, 0)))
        extend(incoming, lengths, trellis, best, np.int64(1), longest)
        # Choose the best last state, with its exit.
        for lane, sequence in enumerate(batch):
            state = 0
            for j in range(n_states):
                if best[j, lane] + log_end[j] > best[state, lane] + log_end[state]:
                    state = j
            scores[sequence], current[lane] = best[state, lane] + log_end[state], state
        # Follow the back-pointers, in all lanes in turn.
        for t in range(longest - 1, -1, -1):
            for lane in range(len(batch)):
                if starts[lane] + t < stops[lane]:
                    state = current[lane]
                    path[np.uint64(starts[lane] + t)] = state
                    current[lane] = trellis[np.uint64(t * n_states + state), lane]
        done += len(batch)


@routine
def extend(
    incoming: Arcs, lengths: Array, trellis: Array, best: Array, first: int, stop: int
) -> None:
    """Take the scores through positions ``first:stop``, and leave back-pointers there.

    The scores are the first half of `best`, and the rest is room.
    """
    n, length = len(best) // 2, load(lengths, 0)
    edges, sources, log_chances = incoming
    for t in range(first, stop):
        for j in range(n):
            top, source = splat(-np.inf), splat(0.0)
            for arc in range(edges[j], edges[j + 1]):
                score = load(best, (sources[arc], 0)) + log_chances[arc]
                source = if_above(score, top, np.int64(sources[arc]), source)
                top = maximum(score, top)
            # A lane whose sequence has ended keeps its scores.
            top += load(trellis, (t * n + j, 0))
            store(best, (n + j, 0), if_above(length, t, top, load(best, (j, 0))))
            store(trellis, (t * n + j, 0), source)
        for j in range(n):
            store(best, (j, 0), load(best, (n + j, 0)))
