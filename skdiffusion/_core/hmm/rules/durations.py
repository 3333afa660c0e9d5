"""Minimum durations: a state that is entered lasts for some frames before it may end.

A state of duration ``d`` is a row of ``d`` states of the chain, which share its
emission. The first ``d - 1`` are *waiting*, and must move on. The last is *settled*,
and has the state's row of ``transmat`` and its exit. So the chain has one more arc for
each frame of waiting, and its probabilities still sum to one at every length: without
an exit, a sequence may end in the middle of a row.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.sparse.csgraph import shortest_path

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.hmm.topology import Topology
from skdiffusion._core.hmm.transitions import Counts
from skdiffusion._core.model import Attributes, Statistics


@dataclass(frozen=True)
class MinimumDurations(Topology):
    """The tables of a `Topology`, which apply once a state has lasted long enough.

    Attributes
    ----------
    durations : ndarray of shape (n_states,)
        The fewest frames of a visit to each state.
    """

    durations: Array = field(kw_only=True)

    @property
    def n_chain_states(self) -> int:
        """The number of states that the recursions see."""
        return int(self.durations.sum())

    @cached_property
    def emitters(self) -> Array:
        """The row that each state of the chain is in."""
        return np.repeat(np.arange(len(self.durations)), self.durations)

    @cached_property
    def settled(self) -> Array:
        """The last state of each row."""
        return self.durations.cumsum() - 1

    def chain(self, tables: Attributes) -> Chain:
        """Return the rows, with the arcs that join them."""
        plain, settled, size = super().chain(tables), self.settled, self.n_chain_states
        if size == len(settled):
            return plain
        entries = settled - self.durations + 1
        waiting = np.delete(np.arange(size), settled)
        stays = plain.source == plain.target
        arrivals = np.where(stays, settled[plain.target], entries[plain.target])
        start, end = np.zeros(size), np.full(size, float("exitprob" not in tables))
        start[entries], end[settled] = plain.start, plain.end
        return Chain.from_arcs(
            start,
            np.append(settled[plain.source], waiting),
            np.append(arrivals, waiting + 1),
            np.append(plain.probability, np.ones(len(waiting))),
            end,
            self.emitters,
        )

    def statistics(self, chain: Chain, counts: Counts) -> Statistics:
        """Count the choices of settled states; a forced step tells nothing."""
        source, target = self.emitters[chain.source], self.emitters[chain.target]
        is_choice = chain.source == self.settled[source]
        transitions = np.zeros((len(self.durations),) * 2)
        transitions[source[is_choice], target[is_choice]] = counts.arcs[is_choice]
        exits = np.column_stack([transitions.sum(axis=1), counts.end[self.settled]])
        start = chain.collapse(counts.start)
        return {"startprob": start, "transmat": transitions, "exitprob": exits}

    def shortest_length(self) -> float:
        """Return the fewest frames in which the exit can be reached."""
        if "exitprob" not in self.initial:
            return 1
        entries = np.flatnonzero(self.initial["startprob"])
        costs = (self.initial["transmat"] > 0) * self.durations
        lengths = self.durations[entries, None] + shortest_path(costs, indices=entries)
        return float(lengths[:, self.initial["exitprob"][:, 1] > 0].min())
