"""What an HMM asks of its transitions: to give a `Chain`, and to learn from its use.

A strategy keeps its parameters as named tables, and nothing else reads those names.
`Topology` is the plain transition matrix: which paths it allows, and how it is learned.
The strategies in `rules` derive the start from the arcs, and give each state of the
emission several in the chain.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse.csgraph import connected_components, shortest_path

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.model import (
    Attributes,
    Learnable,
    Statistics,
    leaf,
)
from skdiffusion._core.numerics.tables import Table, normalise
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
    """A map from tables to a chain, and back from the chain's counts to tables."""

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


@dataclass(frozen=True)
class Topology:
    """The `Transitions` of a plain HMM, as tables with the names of its attributes.

    ``startprob`` is the row of the non-emitting entry state. ``transmat`` is
    conditional on going on. ``exitprob``, which only a chain with an exit state has,
    holds the probabilities of going on and of leaving in its two columns.

    Attributes
    ----------
    initial : dict of ndarray
        Start values. Their zeros are forbidden for good.
    alpha : float
        The pseudo-count of each allowed entry.
    frozen : frozenset
        Names of the tables that are not learned.
    masks : frozenset
        Names of the tables for which only the zeros were given.
    """

    initial: Attributes
    alpha: float = 0.0
    frozen: frozenset[str] = field(default_factory=frozenset)
    masks: frozenset[str] = field(default_factory=frozenset)

    @classmethod
    def single_state(cls) -> Topology:
        """Return the chain under which frames are independent."""
        return cls({"startprob": np.ones(1), "transmat": np.ones((1, 1))})

    @property
    def is_ordered(self) -> bool:
        """Whether no arc leads back to an earlier state."""
        return is_ordered(self.initial["transmat"])

    @property
    def n_chain_states(self) -> int:
        """The number of states that the recursions see."""
        return len(self.initial["transmat"])

    @cached_property
    def tables(self) -> dict[str, Table]:
        """How each table is learned."""
        return {
            name: Table(values > 0, self.alpha, name in self.frozen)
            for name, values in self.initial.items()
        }

    def start(self, data: Sequences, labels: Array) -> Attributes:
        """Return the start values; where none were given, count them in the labels.

        Even odds would make every state last two frames. They would drive the paths of
        a left-to-right chain into its last state, and hide all memory from EM.
        """
        n_states = len(self.initial["transmat"])
        weights = data.per_frame(data.weights) * (labels >= 0)
        steps = weights[:-1] * (labels[1:] >= 0) * (data.positions[1:] > 0)
        arcs, last = np.zeros((n_states, n_states)), data.offsets[1:] - 1
        np.add.at(arcs, (labels[:-1], labels[1:]), steps)
        exits = np.bincount(np.maximum(labels[last], 0), weights[last], n_states)
        counts = {"transmat": arcs, "exitprob": np.column_stack([arcs.sum(1), exits])}
        return self.initial | {
            name: normalise((counts[name] + 1) * (self.initial[name] > 0))
            for name in self.masks - self.frozen
        }

    def chain(self, tables: Attributes) -> Chain:
        """Return the arcs whose probability is not zero."""
        start, transitions = tables["startprob"], tables["transmat"]
        if "exitprob" not in tables:
            return Chain.from_matrix(start, transitions, np.ones(len(start)))
        go_on, leave = tables["exitprob"].T
        return Chain.from_matrix(start, transitions * go_on[:, None], leave)

    def statistics(self, chain: Chain, counts: Counts) -> Statistics:
        """Lay the expected counts out like the tables."""
        transitions = chain.matrix(counts.arcs)
        return {
            "startprob": counts.start,
            "transmat": transitions,
            "exitprob": np.array([transitions.sum(axis=1), counts.end]).T,
        }

    def maximise(self, params: Attributes, statistics: Statistics) -> Attributes:
        """Normalise the expected counts plus the pseudo-counts, as in Baum-Welch."""
        return {
            name: table.maximise(params[name], leaf(statistics, name))
            for name, table in self.tables.items()
        }

    def log_prior(self, params: Attributes) -> float:
        """Add the tables' log priors."""
        return sum(table.log_prior(params[name]) for name, table in self.tables.items())

    def gradient(self, params: Attributes, statistics: Statistics) -> list[Array]:
        """Differentiate with respect to each table's logits."""
        return [
            table.gradient(params[name], leaf(statistics, name))
            for name, table in self.tables.items()
        ]

    def move(self, params: Attributes, steps: Iterator[Array]) -> Attributes:
        """Add a step to each table's logits."""
        return {
            name: table.move(params[name], next(steps))
            for name, table in self.tables.items()
        }

    def n_parameters(self, params: Attributes) -> int:
        """Count the free probabilities."""
        return sum(table.n_parameters() for table in self.tables.values())

    def shortest_length(self) -> float:
        """Return the fewest frames in which the exit can be reached."""
        if "exitprob" not in self.initial:
            return 1
        entries = np.flatnonzero(self.initial["startprob"])
        n_arcs = shortest_path(
            self.initial["transmat"] > 0, unweighted=True, indices=entries
        )
        return float(n_arcs[:, self.initial["exitprob"][:, 1] > 0].min() + 1)


def is_ordered(transitions: Array) -> bool:
    """Tell whether no arc leads back to an earlier state."""
    return not np.tril(transitions, -1).any()


def entry_probabilities(transitions: Array) -> Array:
    """Enter an ordered chain where no other state leads, and any other anywhere."""
    if is_ordered(transitions):
        return normalise(np.where(np.triu(transitions, 1).any(axis=0), 0.0, 1.0))
    return normalise(np.ones(len(transitions)))


def is_connected(transitions: Array) -> bool:
    """Tell whether a path leads from every state to every other."""
    return bool(connected_components(transitions > 0, connection="strong")[0] == 1)


def stationary(start: Array, transitions: Array, durations: Array | int = 1) -> Array:
    """Return the long-run share of time in each state, from a given start.

    Each visit to a state first waits for all but one frame of its minimum duration.
    """
    n_frames = 1 + (durations - 1) * (1 - transitions.diagonal())  # for each step
    _, classes = connected_components(transitions > 0, connection="strong")
    source, target = np.nonzero(transitions)
    transient = np.isin(classes, classes[source[classes[source] != classes[target]]])
    # Find how much of the start ends up in each closed class of states.
    stay = transitions[np.ix_(transient, transient)]
    visits = np.linalg.solve(np.eye(len(stay)) - stay.T, start[transient])
    arrivals = start + visits @ transitions[transient]
    shares = np.zeros(len(start))
    for label in np.unique(classes[~transient]):
        members = np.flatnonzero(classes == label)
        # Adding a one to every entry makes the solution sum to one.
        balance = np.eye(len(members)) - transitions[np.ix_(members, members)].T + 1
        steps = np.linalg.solve(balance, np.ones(len(members)))
        shares[members] = arrivals[members].sum() * normalise(steps * n_frames[members])
    return shares
