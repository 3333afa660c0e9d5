"""Recursions over a Markov chain.

They see a `Chain`, the frames' log densities of shape ``(n_states, n_frames)`` and the
sequences' offsets. Their cost is proportional to the number of arcs. The fast ones are
in `scaled`; those here work in logarithms, and are exact however small a probability.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm import scaled
from skdiffusion._core.hmm.scaled import LEAST_ARC, NEGLIGIBLE, Arcs
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.runtime.compiled import kernel, plain


@dataclass(frozen=True)
class Chain:
    """A Markov chain as a list of arcs, sorted by their source.

    Attributes
    ----------
    start : ndarray of shape (n_states,)
        ``P(first state)``.
    source, target : ndarray of shape (n_arcs,)
        Unsigned, which spares the kernels the test for negative indices.
    probability : ndarray of shape (n_arcs,)
        ``P(target, and no exit | source)``.
    end : ndarray of shape (n_states,)
        ``P(exit | state)``, or ones for a chain that is told its length.
    """

    start: Array
    source: Array
    target: Array
    probability: Array
    end: Array

    @classmethod
    def from_matrix(cls, start: Array, transitions: Array, end: Array) -> Chain:
        """Keep the arcs that can be taken."""
        arcs = np.nonzero(transitions)
        source, target = (index.astype(np.uint64) for index in arcs)
        return cls(start, source, target, transitions[arcs], end.copy())

    @cached_property
    def in_logs(self) -> tuple[Array, Array, Array, Array, Array]:
        """The attributes, with the probabilities as logarithms."""
        log_arcs = self.source, self.target, log(self.probability)
        return log(self.start), *log_arcs, log(self.end)

    @cached_property
    def is_trivial(self) -> bool:
        """Whether frames are independent, and need no recursion."""
        return len(self.end) == 1 and self.end[0] == self.probability.sum() == 1

    @cached_property
    def for_sums(self) -> tuple[Array, Arcs, Arcs, Array]:
        """The start, the incoming and the outgoing arcs, and the end."""
        chances = np.maximum(self.probability, LEAST_ARC)
        incoming = self._grouped(self.target, self.source, chances)
        outgoing = self._grouped(self.source, self.target, chances)
        return plain(self.start), incoming, outgoing, self.end

    @cached_property
    def for_lanes(self) -> tuple[tuple[bytes, bytes], Array]:
        """What identifies the arcs; the start, the end and the arcs in one vector."""
        start, (edges, sources, chances), _, end = self.for_sums
        return (edges.tobytes(), sources.tobytes()), np.hstack([start, end, chances])

    @cached_property
    def for_maxima(self) -> tuple[Array, Arcs, Array]:
        """The start, the incoming arcs and the end, in logarithms."""
        log_start, source, target, log_chances, log_end = self.in_logs
        return log_start, self._grouped(target, source, log_chances), log_end

    def _grouped(self, own: Array, other: Array, values: Array) -> Arcs:
        order = np.argsort(own, kind="stable")
        edges = np.searchsorted(own[order], np.arange(len(self.end) + 1))
        return Arcs(edges.astype(np.uint64), other[order], values[order])


class Posterior(NamedTuple):
    """What the frames say of the states.

    Attributes
    ----------
    log_likelihood : ndarray of shape (n_sequences,)
        ``log p(frames)``.
    states : ndarray of shape (n_states, n_frames)
        ``P(state | frames)``, times the sequence's weight.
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
    weights = np.zeros(len(offsets) - 1)
    result = Posterior(np.empty(len(weights)), np.empty((0, 0)), np.empty(0))
    return _sum_paths(chain, log_density, offsets, weights, result).log_likelihood


def log_likelihoods(chains: Sequence[Chain], log_densities: Sequence[Array]) -> Array:
    """Score one sequence under up to `WIDTH` chains: at once, if they share arcs."""
    patterns, columns = zip(*(chain.for_lanes for chain in chains), strict=True)
    (n, n_frames), scores = log_densities[0].shape, np.full(len(chains), np.nan)
    if len(set(patterns)) == 1:
        table, (edges, sources, _) = np.array(columns).T.copy(), chains[0].for_sums[1]
        incoming = Arcs(edges, sources, table[2 * n :])
        log_density = np.concatenate(log_densities, axis=1)
        scaled.sum_chains(table[:n], incoming, table[n : 2 * n], log_density, scores)
    for index in np.isnan(scores).nonzero()[0]:
        own = chains[index], log_densities[index], np.array([0, n_frames])
        (scores[index],) = log_likelihood(*own)
    return scores


def posterior(
    chain: Chain, log_density: Array, offsets: Array, weights: Array
) -> Posterior:
    """Run forward and backward."""
    if chain.is_trivial:
        lengths = offsets[1:] - offsets[:-1]
        return Posterior(
            log_likelihood(chain, log_density, offsets),
            np.repeat(weights, lengths)[None],
            np.array([weights @ (lengths - 1)]),
        )
    result = Posterior(
        np.empty(len(weights)), np.empty(log_density.shape), np.zeros(len(chain.source))
    )
    return _sum_paths(chain, log_density, offsets, plain(weights), result)


def forward(chain: Chain, log_density: Array, offsets: Array) -> tuple[Array, Array]:
    """Return ``log P(state | frames so far)`` and ``log p(frame | those before)``.

    The first has shape (n_frames, n_states). Neither includes the exit.
    """
    return _forward(*chain.in_logs[:4], log_density, offsets)


def viterbi(chain: Chain, log_density: Array, offsets: Array) -> tuple[Array, Array]:
    """Return each sequence's best joint log density, and each frame's state in it."""
    scores, path = np.empty(len(offsets) - 1), np.empty(offsets[-1], dtype=np.int64)
    order = _longest_first(offsets)
    scaled.best_paths(*chain.for_maxima, log_density, offsets, order, scores, path)
    return scores, path


def sample_paths(
    chain: Chain, log_filtered: Array, offsets: Array, rng: np.random.Generator
) -> Array:
    """Draw each sequence's states from their posterior, last frame first."""
    uniforms = rng.random(len(log_filtered))
    return _sample_paths(*chain.in_logs[1:], log_filtered, offsets, uniforms)


def _longest_first(offsets: Array) -> Array:
    return (offsets[:-1] - offsets[1:]).argsort(kind="stable")


def _sum_paths(
    chain: Chain, log_density: Array, offsets: Array, weights: Array, result: Posterior
) -> Posterior:
    """Fill in `result`: scaled where that is exact, and else in logarithms."""
    order = _longest_first(offsets)
    scaled.sum_paths(*chain.for_sums, log_density, offsets, order, weights, *result)
    (again,) = np.isnan(result.log_likelihood).nonzero()
    if again.size:
        _smooth_in_logs(*chain.in_logs, log_density, offsets, weights, again, *result)
    return result


@kernel
def _log_add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    return high + np.log1p(np.exp(low - high)) if low > high - 40.0 else high


@kernel
def _filter_in_logs(
    log_start: Array,
    source: Array,
    target: Array,
    log_probability: Array,
    log_density: Array,
    first: int,
    stop: int,
    log_predicted: Array,
    log_filtered: Array,
    log_frames: Array,
) -> None:
    """Fill in rows ``first:stop`` of the last three arrays, for one sequence."""
    for t in range(first, stop):
        for j in range(len(log_start)):
            log_predicted[t, j] = log_start[j] if t == first else -np.inf
        for arc in range(len(source) if t > first else 0):
            flow = log_filtered[t - 1, source[arc]] + log_probability[arc]
            j = target[arc]
            log_predicted[t, j] = _log_add(log_predicted[t, j], flow)
        total = -np.inf
        for j in range(len(log_start)):
            total = _log_add(total, log_predicted[t, j] + log_density[j, t])
        log_frames[t] = total
        for j in range(len(log_start)):
            # A frame that no state can emit says nothing about the state.
            evidence = log_density[j, t] - total if total > -np.inf else 0.0
            log_filtered[t, j] = log_predicted[t, j] + evidence


@kernel
def _forward(
    log_start: Array,
    source: Array,
    target: Array,
    log_probability: Array,
    log_density: Array,
    offsets: Array,
) -> tuple[Array, Array]:
    n_states, n_frames = log_density.shape
    log_predicted = np.empty((n_frames, n_states))
    log_filtered, log_frames = np.empty((n_frames, n_states)), np.empty(n_frames)
    for sequence in range(len(offsets) - 1):
        _filter_in_logs(
            log_start, source, target, log_probability, log_density,
            offsets[sequence], offsets[sequence + 1],
            log_predicted, log_filtered, log_frames,
        )  # fmt: skip
    return log_filtered, log_frames


@kernel
def _smooth_in_logs(
    log_start: Array,
    source: Array,
    target: Array,
    log_probability: Array,
    log_end: Array,
    log_density: Array,
    offsets: Array,
    weights: Array,
    sequences: Array,
    log_likelihood: Array,
    states: Array,
    arcs: Array,
) -> None:
    """Fill in a `Posterior` for some sequences; an impossible one counts nowhere."""
    n_states, n_frames = log_density.shape
    log_predicted = np.empty((n_frames, n_states))
    log_filtered, log_frames = np.empty((n_frames, n_states)), np.empty(n_frames)
    smoothed, later = np.empty(n_states), np.empty(n_states)
    for sequence in sequences:
        first, stop = offsets[sequence], offsets[sequence + 1]
        _filter_in_logs(
            log_start, source, target, log_probability, log_density, first, stop,
            log_predicted, log_filtered, log_frames,
        )  # fmt: skip
        log_exit = -np.inf
        for j in range(n_states):
            log_exit = _log_add(log_exit, log_filtered[stop - 1, j] + log_end[j])
        total = log_exit
        for t in range(first, stop):
            total += log_frames[t]
        log_likelihood[sequence] = total
        for j in range(n_states):
            log_share = log_filtered[stop - 1, j] + log_end[j] - log_exit
            smoothed[j] = np.exp(log_share) if total > -np.inf else 0.0
        for t in range(stop - 1, first - 1 if len(states) else stop, -1):
            for j in range(n_states):
                later[j] = smoothed[j] if smoothed[j] > NEGLIGIBLE else 0.0
                states[j, t] = weights[sequence] * later[j]
                smoothed[j] = 0.0
            for arc in range(len(source) if t > first else 0):
                i, j = source[arc], target[arc]
                if later[j] > 0.0:
                    log_flow = log_filtered[t - 1, i] + log_probability[arc]
                    flow = later[j] * np.exp(log_flow - log_predicted[t, j])
                    smoothed[i] += flow
                    arcs[arc] += weights[sequence] * flow


@kernel
def _sample_paths(
    source: Array,
    target: Array,
    log_probability: Array,
    log_end: Array,
    log_filtered: Array,
    offsets: Array,
    uniforms: Array,
) -> Array:
    n_frames, n_states = log_filtered.shape
    path, odds = np.empty(n_frames, dtype=np.int64), np.empty(n_states)
    for sequence in range(len(offsets) - 1):
        first, stop = offsets[sequence], offsets[sequence + 1]
        for t in range(stop - 1, first - 1, -1):
            for i in range(n_states):
                odds[i] = log_filtered[t, i] + log_end[i] if t == stop - 1 else -np.inf
            for arc in range(len(source) if t < stop - 1 else 0):
                if target[arc] == path[t + 1]:
                    i = source[arc]
                    odds[i] = log_filtered[t, i] + log_probability[arc]
            total = -np.inf
            for i in range(n_states):
                total = _log_add(total, odds[i])
            remaining, path[t] = uniforms[t], 0
            for i in range(n_states):
                if remaining >= 0.0 and odds[i] > -np.inf:
                    remaining, path[t] = remaining - np.exp(odds[i] - total), i
    return path
