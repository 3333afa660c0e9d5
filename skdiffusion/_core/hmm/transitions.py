"""What an HMM asks of its transitions: to give a `Chain`, and to learn from its use.

A strategy keeps its parameters as named tables, and nothing else reads those names.
`Topology` is the plain transition matrix. The strategies in `rules` derive the start
from the arcs, and give each state of the emission several in the chain.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.model import (
    Attributes,
    Learnable,
    Statistics,
)
from skdiffusion._core.sequences import Sequences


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


class Transitions(Learnable[Attributes], Protocol):
    """A way from tables to a chain, and back from the chain's counts to tables."""

    @property
    def initial(self) -> Attributes:
        """The tables before any data is seen."""

    @property
    def is_ordered(self) -> bool:
        """Whether no path leads back to an earlier state of the emission."""

    @property
    def n_chain_states(self) -> int:
        """The number of states that the recursions see."""

    def start(self, data: Sequences, labels: Array) -> Attributes:
        """Return tables to start from, given a guess at each frame's state."""

    def chain(self, tables: Attributes) -> Chain:
        """Return the arcs that the tables stand for."""

    def statistics(self, chain: Chain, counts: Counts) -> Statistics:
        """Return the sufficient statistics, under any keys but "emission"."""
