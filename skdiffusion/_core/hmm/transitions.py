"""An HMM's transitions: they give a `Chain`, and learn from its expected counts.

Their parameters are named tables, and nothing else reads those names. `Topology` is the
transition matrix: which paths it allows, and how it is learned. Another rule for the
arcs is a subclass, as `StationaryStart` and `covariates.Covariates` are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.sparse.csgraph import connected_components, shortest_path

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain, Counts
from skdiffusion._core.model import Attributes, Evaluation, Statistics, leaf
from skdiffusion._core.numerics.optimise import quasi_newton
from skdiffusion._core.numerics.tables import Table, normalise
from skdiffusion._core.sequences import Sequences

_LEAST_ARC = 1e-30  # keeps the chain connected where a fit without a prior cuts an arc
_TINY = 1e-250  # stands in for a zero that is divided by, or whose logarithm is taken
_MAX_STEPS = 100  # of BFGS in one M-step; about five are taken
_LEAST_GAIN = 1e-14  # a count; rounding hides any less
_OPENING = 0.01  # the share of the first frames that opens arcs without any count


@dataclass(frozen=True)
class Topology:
    """The transitions of an HMM, as tables with the names of its attributes.

    ``startprob`` is the row of the non-emitting entry state. ``transmat`` is
    conditional on going on. ``exitprob``, which only a chain with an exit state has,
    holds the probabilities of going on and of leaving in its two columns.

    A state of `min_duration` d is a row of ``d`` states of the chain, which share its
    emission. The first ``d - 1`` are *waiting*, and must move on. The last is
    *settled*, and has the state's row of ``transmat`` and its exit. So the chain has
    one more arc for each frame of waiting, and its probabilities still sum to one at
    every length: without an exit, a sequence may end in the middle of a row.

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
    min_duration : ndarray of shape (n_states,) or int
    """

    initial: Attributes
    alpha: float = 0.0
    frozen: frozenset[str] = frozenset()
    masks: frozenset[str] = frozenset()
    min_duration: Array | int = 1

    @classmethod
    def single_state(cls) -> Topology:
        """Return the chain under which frames are independent."""
        return cls({"startprob": np.ones(1), "transmat": np.ones((1, 1))})

    @property
    def is_ordered(self) -> bool:
        """Whether no arc leads back to an earlier state."""
        return is_ordered(self.initial["transmat"])

    @property
    def is_symmetric(self) -> bool:
        """Whether nothing that was given tells one state from another."""
        arcs, n_states = self.initial["transmat"], len(self.durations)
        others = (table for name, table in self.initial.items() if name != "transmat")
        kinds = arcs.diagonal(), arcs[~np.eye(n_states, dtype=bool)], self.durations
        return all((each == each[:1]).all() for each in (*kinds, *others))

    @cached_property
    def n_chain_states(self) -> int:
        """The number of states that the recursions see."""
        return int(self.durations.sum())

    @cached_property
    def durations(self) -> Array:
        """The fewest frames of a visit to each state."""
        return np.broadcast_to(self.min_duration, len(self.initial["transmat"]))

    @cached_property
    def emitters(self) -> Array:
        """The row that each state of the chain is in."""
        return np.repeat(np.arange(len(self.durations)), self.durations)

    @cached_property
    def settled(self) -> Array:
        """The last state of each row."""
        return self.durations.cumsum() - 1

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
        arcs, last = np.zeros((n_states, n_states)), data.lasts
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
        leave = np.ones(len(start))
        if "exitprob" in tables:
            go_on, leave = tables["exitprob"].T
            transitions = transitions * go_on[:, None]
        plain, size = Chain.from_matrix(start, transitions, leave), self.n_chain_states
        if size == len(start):
            return plain
        settled = self.settled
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

    def probabilities(self, tables: Attributes, data: Sequences) -> Array:
        """Return the matrix of the move into each frame, with the frames last."""
        return tables["transmat"][..., None].repeat(len(data.frames), axis=2)

    def evaluate(
        self, tables: Attributes, chain: Chain, data: Sequences
    ) -> Evaluation | None:
        """Return what the frames change of the arcs into each state: here, nothing."""
        return None

    def statistics(self, chain: Chain, counts: Counts) -> Statistics:
        """Lay the expected counts out like the tables; the key "emission" is taken."""
        source, target, arcs, end = chain.source, chain.target, counts.arcs, counts.end
        if chain.emitters is not None:  # a forced step tells nothing
            is_choice = source == self.settled[chain.emitters[source]]
            source, target = chain.emitters[[source[is_choice], target[is_choice]]]
            arcs, end = arcs[is_choice], end[self.settled]
        transitions = np.zeros((len(end), len(end)))
        transitions[source, target] = arcs
        return {
            "startprob": chain.collapse(counts.start),
            "transmat": transitions,
            "exitprob": np.array([transitions.sum(axis=1), end]).T,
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
        costs = (self.initial["transmat"] > 0) * self.durations
        lengths = self.durations[entries, None] + shortest_path(costs, indices=entries)
        return float(lengths[:, self.initial["exitprob"][:, 1] > 0].min())


@dataclass(frozen=True)
class StationaryStart(Topology):
    """A chain that had been running for long before its first frame.

    With ``A = transmat`` and ``v A = v``, the first frame is in

        the settled state of row i        with odds  v[i]
        each waiting state of that row    with odds  v[i] (1 - A[i, i])

    so that without minimum durations the start is ``v``. It has no table and no prior
    of its own. EM's auxiliary function for ``A`` gains the log probability of the
    expected first states, and so has no closed maximum: BFGS finds it.
    """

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
        """Differentiate, with the first frames' part added to the counts of arcs."""
        _, by_first = self._first_frames(params["transmat"], statistics)
        counts = leaf(statistics, "transmat") + by_first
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
        shares, backpropagate = _balance(arcs)
        shares, leaves = np.maximum(shares, _TINY), np.maximum(arcs.sum(axis=1), _TINY)
        sizes = 1 + n_waiting * leaves
        total, n_first = shares @ sizes, first.sum()
        value = first @ np.log(shares / total) + waiting @ np.log(leaves)
        by_shares = first / shares - n_first * sizes / total
        by_leaves = waiting / leaves - n_first * n_waiting * shares / total
        return float(value), arcs * (backpropagate(by_shares) + by_leaves[:, None])

    def _auxiliary(
        self, statistics: Statistics, transitions: Array
    ) -> tuple[float, Callable[[], list[Array]]]:
        """Return what the M-step maximises, with a way to get its gradient."""
        table, counts = self.tables["transmat"], leaf(statistics, "transmat")
        value, by_first = self._first_frames(transitions, statistics)
        value += table.log_prior(transitions)
        value += (counts * np.log(np.maximum(transitions, _TINY))).sum()
        return value, lambda: [table.gradient(transitions, counts + by_first)]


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

    def backpropagate(derivative: Array) -> Array:
        by_shares, by_arcs = derivative.copy(), np.zeros((n, n))
        for k in range(n - 1, 0, -1):  # the same steps, in reverse
            by_arcs[:k, k] = by_shares[k] * shares[:k]
            by_shares[:k] += by_shares[k] * reduced[:k, k]
        for k in range(1, n):
            inward = (by_arcs[:k, k] + by_arcs[:k, :k] @ reduced[k, :k]) / leaves[k]
            by_arcs[k, :k] = reduced[:k, k] @ by_arcs[:k, :k] - inward @ reduced[:k, k]
            by_arcs[:k, k] = inward
        return by_arcs

    return shares, backpropagate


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
