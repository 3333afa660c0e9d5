"""Sums over all paths: the likelihood, and the posteriors of states and arcs.

The dense or the scaled pass does every sequence, and marks those on which it may have
lost digits. The log-space pass does those again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.batches import longest_first
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.hmm.recursions import dense, log_space, scaled
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.runtime.compiled import plain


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


class SideBySide:
    """Up to `WIDTH` chains. If they share their arcs, each takes a lane."""

    def __init__(self, chains: Sequence[Chain]) -> None:
        patterns, columns = zip(*(chain.for_stacking for chain in chains), strict=True)
        self.chains, self.lanes = chains, None
        if len(set(patterns)) == 1:
            table, n = np.array(columns).T.copy(), len(chains[0].end)
            incoming = chains[0].for_sums[1]._replace(value=table[2 * n :])
            self.lanes = table[:n], incoming, table[n : 2 * n]

    def log_likelihoods(self, log_densities: Sequence[Array]) -> Array:
        """Score one sequence, from its log densities in each chain's states."""
        scores = np.full(len(self.chains), np.nan)
        if self.lanes is not None:
            log_density = np.concatenate(log_densities, axis=1)
            scaled.sum_chains(*self.lanes, log_density, scores)
        for index in np.isnan(scores).nonzero()[0]:
            rows = log_densities[index]
            offsets = np.array([0, rows.shape[1]])
            (scores[index],) = log_likelihood(self.chains[index], rows, offsets)
        return scores


def posterior(
    chain: Chain, log_density: Array, offsets: Array, weights: Array
) -> Posterior:
    """Run the forward-backward algorithm, which is the E-step of Baum-Welch."""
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


def _sum_paths(
    chain: Chain, log_density: Array, offsets: Array, weights: Array, result: Posterior
) -> Posterior:
    """Fill in `result`: scaled where that is exact, and else in logarithms."""
    order = longest_first(offsets)
    batches = log_density, offsets, order, weights, *result
    if chain.is_dense:
        dense.sum_paths(log(chain.start), chain.for_products, log(chain.end), *batches)
    else:
        scaled.sum_paths(*chain.for_sums, *batches)
    (again,) = np.isnan(result.log_likelihood).nonzero()
    if again.size:
        log_space.sum_paths(
            *chain.in_logs, log_density, offsets, weights, again, *result
        )
    return result
