"""A Markov chain as a list of arcs, which is all that the recursions know of it.

A path ``s[0], ..., s[T-1]`` has the probability

    start[s[0]] * prod_t probability[arc from s[t-1] to s[t]] * end[s[T-1]].
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import indicators, log
from skdiffusion._core.runtime.simd import WIDTH

LEAST_DENSE_ARC = 1e-50
LEAST_ARC = 1e-100  # `batched` raises lesser arcs to this, against underflow
NEGLIGIBLE = 1e-14  # a lesser posterior counts as zero, and costs no further work


class Counts(NamedTuple):
    """How often paths are expected to use each part of a `Chain`.

    Attributes
    ----------
    start, end : ndarray of shape (n_states,)
        As the first state, and as the last.
    arcs : ndarray of shape (n_arcs,)
    """

    start: Array
    arcs: Array
    end: Array


class Arcs(NamedTuple):
    """A sparse matrix of arcs, by groups of `size` consecutive states at one end.

    A group has a row for each state at the other end of any of its arcs.

    Attributes
    ----------
    edges : ndarray of shape (n_groups + 1,)
        Where each group's rows start.
    other : ndarray of shape (n_rows,)
        The state at the other end, ascending within a group.
    value : ndarray of shape (n_rows * size,)
        The probability, or its logarithm, for each row and member of the group.
    places : ndarray of shape (n_arcs,)
        Where each of the chain's arcs is in `value`.
    """

    edges: Array
    other: Array
    value: Array
    places: Array

    def counts(self, taken: Array) -> Array:
        """Return each arc's probability times its entry in an array like `value`."""
        return np.asarray(taken[self.places] * self.value[self.places])


@dataclass(frozen=True)
class Chain:
    """A Markov chain as a list of arcs, sorted by their source and then their target.

    Attributes
    ----------
    start : ndarray of shape (n_states,)
        ``P(first state)``.
    source, target : ndarray of shape (n_arcs,)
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
        source, target = (index.astype(np.int64) for index in arcs)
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
        source, target = (index[order].astype(np.int64) for index in (source, target))
        return cls(start, source, target, probability[order], end, emitters)

    def sparse(self) -> csr_array:
        """Lay out the probabilities by source and target, in memory for the arcs."""
        arcs = self.source, self.target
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

    def predict(
        self, log_filtered: Array | None, join: np.ufunc = np.logaddexp
    ) -> Array:
        """Return the log probabilities of the next state; after None, the first."""
        log_start, source, target, log_chances, _ = self.in_logs
        if log_filtered is None:
            return log_start
        log_predicted = np.full(len(log_filtered), -np.inf)
        join.at(log_predicted, target, log_filtered[source] + log_chances)
        return log_predicted

    @cached_property
    def pattern(self) -> tuple[int, bytes, bytes]:
        """What identifies the arcs: the number of states, the sources, the targets."""
        return len(self.end), self.source.tobytes(), self.target.tobytes()

    @cached_property
    def for_batches(self) -> tuple[Array, Array, Arcs, Array, Arcs]:
        """The start and end in logarithms, and the arcs in groups of four.

        These are the incoming arcs; their values in the lower filter, which a dense
        chain does without; and the outgoing arcs.
        """
        log_start, *_, log_end = self.in_logs
        raised = np.maximum(self.probability, LEAST_ARC)
        incoming = self._grouped(raised, 4)
        upper = incoming.value[:0] if self.is_dense else incoming.value
        outgoing = self._grouped(raised, 4, leaving=True)
        return log_start, log_end, incoming, upper * (upper > LEAST_ARC), outgoing

    @cached_property
    def log_incoming(self) -> Arcs:
        """The logarithms of the arcs into each state."""
        return self._grouped(self.in_logs[3], 1)

    @cached_property
    def log_incoming_pairs(self) -> Arcs:
        """Those into each pair of states."""
        arcs = self._grouped(self.probability, 2)
        return arcs._replace(value=log(arcs.value))

    @cached_property
    def incoming_vectors(self) -> Arcs:
        """The arcs into each SIMD vector of states."""
        return self._grouped(self.probability, WIDTH)

    @cached_property
    def log_incoming_vectors(self) -> Arcs:
        """Their logarithms."""
        return self.incoming_vectors._replace(value=log(self.incoming_vectors.value))

    @cached_property
    def outgoing_vectors(self) -> Arcs:
        """The arcs out of each SIMD vector of states."""
        return self._grouped(self.probability, WIDTH, leaving=True)

    def _grouped(self, values: Array, size: int, *, leaving: bool = False) -> Arcs:
        n_states, source, target = self.pattern
        ends = (source, target) if leaving else (target, source)
        edges, other, places = _layout(n_states, *ends, size)
        value = np.zeros(len(other) * size)
        value[places] = values
        return Arcs(edges, other, value, places)


@lru_cache(maxsize=10)  # each step of training makes a new chain with the same arcs
def _layout(n_states: int, near: bytes, far: bytes, size: int) -> tuple[Array, ...]:
    """Return the `edges`, `other` and `places` of arcs, grouped by their near ends."""
    groups, members = np.divmod(np.frombuffer(near, np.int64), size)
    keys = groups * n_states + np.frombuffer(far, np.int64)
    keys, rows = np.unique(keys, return_inverse=True)
    edges = keys.searchsorted(n_states * np.arange(-(-n_states // size) + 1))
    return edges, keys % n_states, rows * size + members
