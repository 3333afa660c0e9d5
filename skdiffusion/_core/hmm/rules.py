"""`Transitions` beyond the plain matrix: minimum durations, and a stationary start.

With minimum durations, a state that is entered lasts for some frames before it may end.
A state of duration ``d`` is a row of ``d`` states of the chain, which share its
emission. The first ``d - 1`` are *waiting*, and must move on. The last is *settled*,
and has the state's row of ``transmat`` and its exit. So the chain has one more arc for
each frame of waiting, and its probabilities still sum to one at every length: without
an exit, a sequence may end in the middle of a row.

With a stationary start, the chain had been running for long before its first frame.
With ``A = transmat`` and ``v A = v``, the first frame is in

    the settled state of row i        with odds  v[i]
    each waiting state of that row    with odds  v[i] (1 - A[i, i])

so that without minimum durations the start is ``v``. It has no table and no prior of
its own. EM's auxiliary function for ``A`` gains the log probability of the expected
first states, and so has no closed maximum: BFGS finds it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from scipy.sparse.csgraph import shortest_path

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.hmm.transitions import Counts, Topology
from skdiffusion._core.model import Attributes, Statistics, leaf
from skdiffusion._core.numerics.optimise import quasi_newton
from skdiffusion._core.numerics.tables import normalise

_LEAST_ARC = 1e-30  # keeps the chain connected where a fit without a prior cuts an arc
_TINY = 1e-250  # stands in for a zero that is divided by, or whose logarithm is taken
_MAX_STEPS = 100  # of BFGS in one M-step; about five are taken
_LEAST_GAIN = 1e-14  # a count; rounding hides any less
_OPENING = 0.01  # the share of the first frames that opens arcs without any count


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


@dataclass(frozen=True)
class StationaryStart(MinimumDurations):
    """`Transitions` whose start follows from their arcs, and is not among `initial`."""

    def chain(self, tables: Attributes) -> Chain:
        """Return the arcs, and the start that they leave unchanged."""
        arcs = self._changes(tables["transmat"])
        shares, _ = _balance(arcs)
        odds = (shares * arcs.sum(axis=1))[self.emitters]
        odds[self.settled] = shares
        chain = super().chain(tables | {"startprob": shares})
        return replace(chain, start=normalise(odds))

    def statistics(self, chain: Chain, counts: Counts) -> Statistics:
        """Also count the first frames that are in waiting states."""
        waiting = counts.start.copy()
        waiting[self.settled] = 0.0
        return super().statistics(chain, counts) | {"waiting": chain.collapse(waiting)}

    def maximise(self, params: Attributes, statistics: Statistics) -> Attributes:
        """Climb from about Baum-Welch's update, or from `params` if they are better."""
        result, table = super().maximise(params, statistics), self.tables["transmat"]
        n_first = leaf(statistics, "startprob").sum()
        if table.frozen or n_first <= 0:
            return result
        counts = (leaf(statistics, "transmat") + self.alpha) * table.allowed
        objective = partial(self._auxiliary, statistics)
        guess = normalise(counts + _OPENING * n_first * params["transmat"])
        best = max(guess, params["transmat"], key=lambda each: objective(each)[0])
        # In a logit, the counts curve by about their number, and first frames by less.
        curvature = counts + n_first * normalise(1.0 * table.allowed) * guess + _TINY
        curvature += guess * counts.sum(axis=1, keepdims=True)
        result["transmat"] = quasi_newton(
            objective,
            lambda transitions, steps: table.move(transitions, next(steps)),
            best,
            _MAX_STEPS,
            least_gain=_LEAST_GAIN * (counts.sum() + n_first),
            precondition=lambda gradient: [2 * gradient[0] / curvature],
        )
        return result

    def gradient(self, params: Attributes, statistics: Statistics) -> list[Array]:
        """Differentiate, with the first frames' pull added to the counts of arcs."""
        _, pull = self._first_frames(params["transmat"], statistics)
        counts = leaf(statistics, "transmat") + pull
        return super().gradient(params, statistics | {"transmat": counts})

    def shortest_length(self) -> float:
        """Tell that a sequence may begin in the state that it exits from."""
        return 1

    def _changes(self, transitions: Array) -> Array:
        """Return the probabilities of the arcs from one state to another."""
        arcs = np.maximum(transitions, _LEAST_ARC * self.tables["transmat"].allowed)
        np.fill_diagonal(arcs, 0.0)
        return arcs

    def _first_frames(
        self, transitions: Array, statistics: Statistics
    ) -> tuple[float, Array]:
        """Return their states' log probability, and its derivative by ``log A``."""
        first = leaf(statistics, "startprob")
        waiting = leaf(statistics, "waiting") if "waiting" in statistics else 0 * first
        arcs, n_waiting = self._changes(transitions), self.durations - 1
        shares, pull_back = _balance(arcs)
        shares, leaves = np.maximum(shares, _TINY), np.maximum(arcs.sum(axis=1), _TINY)
        sizes = 1 + n_waiting * leaves
        total, n_first = shares @ sizes, first.sum()
        value = first @ np.log(shares / total) + waiting @ np.log(leaves)
        by_shares = first / shares - n_first * sizes / total
        by_leaves = waiting / leaves - n_first * n_waiting * shares / total
        return float(value), arcs * (pull_back(by_shares) + by_leaves[:, None])

    def _auxiliary(
        self, statistics: Statistics, transitions: Array
    ) -> tuple[float, Callable[[], list[Array]]]:
        """Return what the M-step maximises, with a way to get its gradient."""
        table, counts = self.tables["transmat"], leaf(statistics, "transmat")
        value, pull = self._first_frames(transitions, statistics)
        value += table.log_prior(transitions)
        value += (counts * np.log(np.maximum(transitions, _TINY))).sum()
        return value, lambda: [table.gradient(transitions, counts + pull)]


def _balance(arcs: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Return the stationary distribution, by Grassmann, Taksar and Heyman's reduction.

    It subtracts nothing, so it keeps its digits however rarely states change. The
    second result turns a derivative by the distribution into one by `arcs`, for a
    function that does not depend on the distribution's sum.
    """
    n, reduced = len(arcs), arcs.copy()
    shares, leaves = np.ones(n), np.ones(n)
    for k in range(n - 1, 0, -1):  # remove a state, and reroute the paths through it
        leaves[k] = max(reduced[k, :k].sum(), _TINY)
        reduced[:k, k] /= leaves[k]
        reduced[:k, :k] += reduced[:k, k, None] * reduced[k, :k]
    for k in range(1, n):  # put it back, where its inflow balances its outflow
        shares[k] = shares[:k] @ reduced[:k, k]
        shares[: k + 1] /= shares[: k + 1].sum()

    def pull_back(derivative: Array) -> Array:
        by_shares, by_arcs = derivative.copy(), np.zeros((n, n))
        for k in range(n - 1, 0, -1):  # the same steps, in reverse
            by_arcs[:k, k] = by_shares[k] * shares[:k]
            by_shares[:k] += by_shares[k] * reduced[:k, k]
        for k in range(1, n):
            inward = (by_arcs[:k, k] + by_arcs[:k, :k] @ reduced[k, :k]) / leaves[k]
            by_arcs[k, :k] = reduced[:k, k] @ by_arcs[:k, :k] - inward @ reduced[:k, k]
            by_arcs[:k, k] = inward
        return by_arcs

    return shares, pull_back
