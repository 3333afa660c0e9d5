"""A Markov chain as a list of arcs, which is all that the recursions know of it.

A path ``s[0], ..., s[T-1]`` has the probability

    start[s[0]] * prod_t probability[arc from s[t-1] to s[t]] * end[s[T-1]].
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import indicators, log
from skdiffusion._core.runtime.compiled import plain

LEAST_DENSE_ARC = 1e-50
LEAST_ARC = 1e-100  # the scaled pass raises lesser arcs to this, against underflow


class Arcs(NamedTuple):
    """The arcs of a chain, grouped by the state at one of their ends.

    Attributes
    ----------
    edges : ndarray of shape (n_states + 1,)
        Where each state's arcs start.
    other : ndarray of shape (n_arcs,)
        The state at the other end.
    value : ndarray of shape (n_arcs,)
        The probability, or its logarithm.
    """

    edges: Array
    other: Array
    value: Array


@dataclass(frozen=True)
class Chain:
    """A Markov chain as a list of arcs, sorted by their source and then their target.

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
    emitters : ndarray of shape (n_states,) or None
        Which of the emission's states each state emits from, where several share one:
        a minimum duration is a row of such states. None means one each, in order.
    """

    start: Array
    source: Array
    target: Array
    probability: Array
    end: Array
    emitters: Array | None = None

    @classmethod
    def from_matrix(
        cls, start: Array, transitions: Array, end: Array, emitters: Array | None = None
    ) -> Chain:
        """Keep the arcs that can be taken."""
        arcs = transitions.nonzero()
        source, target = arcs[0].astype(np.uint64), arcs[1].astype(np.uint64)
        return cls(start, source, target, transitions[arcs], end.copy(), emitters)

    @classmethod
    def from_arcs(
        cls,
        start: Array,
        source: Array,
        target: Array,
        probability: Array,
        end: Array,
        emitters: Array | None = None,
    ) -> Chain:
        """Sort arcs that come in any order."""
        order = np.lexsort([target, source])
        source, target = (index[order].astype(np.uint64) for index in (source, target))
        return cls(start, source, target, probability[order], end, emitters)

    def sparse(self) -> csr_array:
        """Lay out the probabilities by source and target, in memory for the arcs."""
        arcs = self.source.astype(np.intp), self.target.astype(np.intp)
        return csr_array((self.probability, arcs), shape=(len(self.end),) * 2)

    def matrix(self, values: Array) -> Array:
        """Lay out one value an arc by source and target, with zeros elsewhere."""
        result = np.zeros((len(self.end), len(self.end)))
        result[self.source, self.target] = values
        return result

    @property
    def n_emitters(self) -> int:
        """The number of the emission's states."""
        return len(self.end) if self.emitters is None else int(self.emitters.max()) + 1

    def expand(self, values: Array) -> Array:
        """Turn a row for each state of the emission into one for each of the chain."""
        return values if self.emitters is None else values[self.emitters]

    def collapse(self, values: Array) -> Array:
        """Add up the rows of the states that share a state of the emission."""
        if self.emitters is None:
            return values
        return indicators(self.emitters, self.n_emitters) @ values

    def emitters_of(self, path: Array) -> Array:
        """Return the emission's state at each step of a path."""
        return path if self.emitters is None else self.emitters[path]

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
    def is_dense(self) -> bool:
        """Whether every state leads to every state, by no less than a fixed chance."""
        is_full = len(self.source) == len(self.end) ** 2
        return is_full and self.probability.min() >= LEAST_DENSE_ARC

    @cached_property
    def for_products(self) -> Array:
        """A dense chain's matrix and its transpose, filled up to fours of rows."""
        n = len(self.end)
        matrices = np.zeros((2, n + -n % 4, n))
        matrices[0, :n] = self.probability.reshape(n, n)
        matrices[1, :n] = matrices[0, :n].T
        return matrices

    @cached_property
    def for_sums(self) -> tuple[Array, Arcs, Arcs, Array]:
        """The start, the incoming and the outgoing arcs, and the end."""
        chances = np.maximum(self.probability, LEAST_ARC)
        incoming = self._grouped(self.target, self.source, chances)
        outgoing = self._grouped(self.source, self.target, chances)
        return plain(self.start), incoming, outgoing, self.end

    @cached_property
    def for_stacking(self) -> tuple[tuple[bytes, bytes], Array]:
        """What identifies the arcs; the start, the end and the arcs in one vector."""
        start, (edges, sources, chances), _, end = self.for_sums
        return (edges.tobytes(), sources.tobytes()), np.hstack([start, end, chances])

    @cached_property
    def for_maxima(self) -> tuple[Array, Arcs, Array]:
        """The start, the incoming arcs and the end, in logarithms."""
        log_start, source, target, log_chances, log_end = self.in_logs
        return log_start, self._grouped(target, source, log_chances), log_end

    def _grouped(self, key: Array, other: Array, values: Array) -> Arcs:
        order = key.argsort(kind="stable")
        edges = key[order].searchsorted(np.arange(len(self.end) + 1, dtype=key.dtype))
        return Arcs(edges.astype(np.uint64), other[order], values[order])
