"""Which paths a Markov chain allows, and where its tables start."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from scipy.sparse.csgraph import connected_components, shortest_path

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes
from skdiffusion._core.numerics.tables import Table, normalise
from skdiffusion._core.sequences import Sequences


@dataclass(frozen=True)
class Topology:
    """The tables of a chain, by the names of their attributes.

    ``startprob`` is the row of the non-emitting entry state. ``transmat`` is
    conditional on going on. ``exitprob``, which only a chain with an exit state has,
    holds the probabilities of going on and of leaving in its two columns.

    Attributes
    ----------
    initial : dict of ndarray
        Start values. Their zeros are forbidden for good.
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
        n_states = len(self.initial["startprob"])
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


def stationary(start: Array, transitions: Array) -> Array:
    """Return the long-run share of time in each state, from a given start."""
    _, classes = connected_components(transitions > 0, connection="strong")
    source, target = np.nonzero(transitions)
    transient = np.isin(classes, classes[source[classes[source] != classes[target]]])
    stay = transitions[np.ix_(transient, transient)]
    visits = np.linalg.solve(np.eye(len(stay)) - stay.T, start[transient])
    arrivals = start + visits @ transitions[transient]
    shares = np.zeros(len(start))
    for label in np.unique(classes[~transient]):
        own = classes == label
        # Adding a one to every entry makes the solution sum to one.
        balance = np.eye(own.sum()) - transitions[np.ix_(own, own)].T + 1
        shares[own] = np.linalg.solve(balance, np.full(own.sum(), arrivals[own].sum()))
    return shares
