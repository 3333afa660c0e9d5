"""Transitions that depend on covariates, through a multinomial logit.

With the covariates ``x[t]`` of the frame that a move reaches, less their training mean,

    P(state j at t | state i at t - 1) = A[i, j] exp(coef[i, j] @ x[t]) / Z[t, i],

so ``A = transmat`` holds at the mean, and its zeros stay zero. In each row, the
coefficients of one *reference* arc are zero: that of staying, where it is allowed.

The recursions know only constant arcs. So they run on a chain whose state is the arc
that was last taken, and the factor by which the covariates change that arc's
probability joins the density of the frame. The posterior of such a state is the
expected count of one move at one frame, which is what the logit is fitted to.

A logit has no sufficient statistics of a fixed size. Those here describe the quadratic
expansion of EM's auxiliary function at the present coefficients, and they add.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain, Counts
from skdiffusion._core.hmm.transitions import Topology
from skdiffusion._core.model import Attributes, Evaluation, Statistics, leaf
from skdiffusion._core.numerics.gaussian import diagonal_matrix, outer
from skdiffusion._core.numerics.tables import indicators, log
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments

_LEAST = 1e-300  # stands in for a probability that has underflowed
_RIDGE = 1e-12  # of a row's information: a direction that the data leaves open
_FIRST_CURVATURE = 0.25  # the most that one stationary start adds to a logit's


@dataclass(frozen=True, kw_only=True)
class ArcChain(Chain):
    """A chain whose states are first those of a `plain` one, and then its arcs.

    The former serve only the first frame, which no arc leads to.

    Attributes
    ----------
    plain : Chain
    moves : ndarray of shape (n_plain_states + n_plain_arcs,)
        The flat index in ``transmat`` of each state's move, or -1 where nothing was
        chosen: at a first frame, and while a minimum duration runs.
    """

    plain: Chain
    moves: Array

    @cached_property
    def heads(self) -> Array:
        """The state of the plain chain that each state is in."""
        return np.append(np.arange(len(self.plain.end)), self.plain.target)


@dataclass(frozen=True, kw_only=True)
class Covariates(Topology):
    """A `plain` topology, with the further table ``transition_coef``.

    That has the shape (n_states, n_states, n_covariates), in the data's units. On
    standardised covariates, each coefficient has a Gaussian prior of precision `alpha`.

    Attributes
    ----------
    plain : Topology
    scales : ndarray of shape (3, n_covariates)
        What `measure_covariates` gives.
    """

    plain: Topology
    scales: Array = field(repr=False)

    @classmethod
    def on(cls, plain: Topology, scales: Array) -> Covariates:
        """Let covariates change the transitions of a topology."""
        settings = plain.alpha, plain.frozen, plain.masks, plain.min_duration
        return cls(plain.initial, *settings, plain=plain, scales=scales)

    @cached_property
    def n_chain_states(self) -> int:
        """The number of states that the recursions see."""
        n_waiting = self.plain.n_chain_states - len(self.allowed)
        return self.plain.n_chain_states + n_waiting + int(self.allowed.sum())

    @cached_property
    def allowed(self) -> Array:
        """Marks the moves that may happen."""
        return self.tables["transmat"].allowed

    @cached_property
    def reference(self) -> Array:
        """The target of each row's reference arc."""
        states = np.arange(len(self.allowed))
        return np.where(self.allowed.diagonal(), states, self.allowed.argmax(axis=1))

    @cached_property
    def free(self) -> Array:
        """Marks what is learned of each move: its logit, and then its coefficients."""
        names = "transmat", *["transition_coef"] * self.scales.shape[1]
        others = self.allowed & ~indicators(self.reference, len(self.allowed)).T
        return others[..., None] & np.array([name not in self.frozen for name in names])

    def start(self, data: Sequences, labels: Array) -> Attributes:
        """Start from covariates that have no effect."""
        none = np.zeros(self.free[..., 1:].shape)
        return self.plain.start(data, labels) | {"transition_coef": none}

    def chain(self, tables: Attributes) -> ArcChain:
        """Let each state lead to the arcs that leave the plain state that it is in."""
        plain, n_states = self.plain.chain(tables), len(self.allowed)
        n, emitters = len(plain.end), self.plain.emitters
        heads = np.append(np.arange(n), plain.target)
        source, arcs = np.nonzero(heads[:, None] == plain.source)
        is_choice = plain.source == self.plain.settled[emitters[plain.source]]
        moves = emitters[plain.source] * n_states + emitters[plain.target]
        return ArcChain(
            np.append(plain.start, np.zeros(len(moves))),
            source.astype(np.int64),
            (n + arcs).astype(np.int64),
            plain.probability[arcs],
            plain.end[heads],
            emitters[heads],
            plain=plain,
            moves=np.append(np.full(n, -1), np.where(is_choice, moves, -1)),
        )

    def probabilities(self, tables: Attributes, data: Sequences) -> Array:
        """Return the matrix of the move into each frame, with the frames last."""
        log_factors = self._log_factors(tables, self._regressors(data))
        return np.exp(log(tables["transmat"])[..., None] + log_factors)

    def evaluate(self, tables: Attributes, chain: Chain, data: Sequences) -> Evaluation:
        """Return the log factor of each state's move, and how to count the moves."""
        assert isinstance(chain, ArcChain)
        x, n = self._regressors(data), len(self.allowed)
        log_factors = self._log_factors(tables, x)
        by_move = np.vstack([log_factors.reshape(n * n, -1), np.zeros(x.shape[1])])

        def accumulate(weights: Array) -> Statistics:
            taken = (indicators(chain.moves, n * n) @ weights).reshape(n, n, -1)
            leaving = taken.sum(axis=1, keepdims=True)
            chances = np.exp(log(tables["transmat"])[..., None] + log_factors)
            gradient = (taken - leaving * chances) @ x.T
            information = _information(chances, leaving, x)
            expected = _times(information, self._logits(tables))
            return {"information": information, "target": gradient + expected}

        return Evaluation(by_move[chain.moves], accumulate)

    def statistics(self, chain: Chain, counts: Counts) -> Statistics:
        """Count the start, the arcs and the exits of the plain chain."""
        assert isinstance(chain, ArcChain)
        plain, n = chain.plain, len(chain.plain.end)
        arcs = np.bincount(chain.target - n, counts.arcs, len(plain.target))
        end = np.bincount(chain.heads, counts.end, n)
        return self.plain.statistics(plain, Counts(counts.start[:n], arcs, end))

    def maximise(self, params: Attributes, statistics: Statistics) -> Attributes:
        """Take a step of Newton's method in each row, shortened so that it must gain.

        If a step changes no log-odds by more than r, the curvature of a logit grows by
        at most ``exp(r)``. The best share of the step is then ``log(1 + r) / r``
        (Bach, "Self-concordant analysis for logistic regression", 2010).
        """
        parts, n = self.gradient(params, statistics), len(self.allowed)
        gradient = np.dstack([parts[self._place], parts[-1]]) * self.free
        curvature = leaf(statistics, "information") + self._prior_curvature(params)
        least = _RIDGE * curvature.trace(axis1=1, axis2=2) + _LEAST
        extra = least[:, None, None] + ~self.free
        if "startprob" not in self.tables:
            extra[..., 0] += _FIRST_CURVATURE * leaf(statistics, "startprob").sum()
        free = self.free.reshape(n, -1)
        system = curvature * outer(free, free) + diagonal_matrix(extra.reshape(n, -1))
        steps = np.linalg.solve(system, gradient.reshape(n, -1, 1)).reshape(extra.shape)
        changes = np.abs(steps[:, None] - steps[:, :, None])
        reach = (changes @ np.append(1, self.scales[2])).max(axis=(1, 2)) + _LEAST
        steps *= (np.log1p(reach) / reach)[:, None, None]
        others = {
            name: table.maximise(params[name], leaf(statistics, name))
            for name, table in self.tables.items()
            if name != "transmat"
        }
        return others | {
            "transmat": self.tables["transmat"].move(params["transmat"], steps[..., 0]),
            "transition_coef": self._moved(params, steps[..., 1:]),
        }

    def log_prior(self, params: Attributes) -> float:
        """Add that of the coefficients to the tables'."""
        slopes = (self._logits(params) * self.free)[..., 1:]
        return self.plain.log_prior(params) - self.alpha * float((slopes**2).sum()) / 2

    def gradient(self, params: Attributes, statistics: Statistics) -> list[Array]:
        """Differentiate for the tables' logits, and the standardised coefficients."""
        uncounted = statistics | {"transmat": np.zeros(self.allowed.shape)}
        parts = self.plain.gradient(params, uncounted)  # of the prior and the start
        logits = self._logits(params)
        expected = _times(leaf(statistics, "information"), logits)
        by_logits = leaf(statistics, "target") - expected
        parts[self._place] += by_logits[..., 0] * ("transmat" not in self.frozen)
        return [*parts, ((by_logits - self.alpha * logits) * self.free)[..., 1:]]

    def move(self, params: Attributes, steps: Iterator[Array]) -> Attributes:
        """Step along the coordinates of `gradient`."""
        tables = self.plain.move(params, steps)
        return tables | {"transition_coef": self._moved(params, next(steps))}

    def n_parameters(self, params: Attributes) -> int:
        """Count the free probabilities and coefficients."""
        return self.plain.n_parameters(params) + int(self.free[..., 1:].sum())

    @cached_property
    def _place(self) -> int:
        """Where a gradient has the transition matrix."""
        return list(self.tables).index("transmat")

    def _regressors(self, data: Sequences) -> Array:
        """Return a row of ones, and a row for each standardised covariate."""
        values = (_covariates(data) - self.scales[0]) / self.scales[1]
        return np.vstack([np.ones(len(values)), np.nan_to_num(values.T)])

    def _logits(self, tables: Attributes) -> Array:
        """Return what multiplies the regressors, as (n_states, n_states, n_rows)."""
        logs = np.log(np.maximum(tables["transmat"], _LEAST)) * self.allowed
        return np.dstack([logs, tables["transition_coef"] * self.scales[1]])

    def _log_factors(self, tables: Attributes, x: Array) -> Array:
        """Return ``coef @ x - log Z``, as (n_states, n_states, n_frames)."""
        shifts = tables["transition_coef"] * self.scales[1] @ x[1:]
        logs = log(tables["transmat"])[..., None] + shifts
        top = logs.max(axis=1, keepdims=True)
        return shifts - top - np.log(np.exp(logs - top).sum(axis=1, keepdims=True))

    def _moved(self, params: Attributes, step: Array) -> Array:
        return params["transition_coef"] + step * self.free[..., 1:] / self.scales[1]

    def _prior_curvature(self, params: Attributes) -> Array:
        """Return the prior's information: its counts are moves at the mean."""
        at_mean = np.eye(self.free.shape[2], 1)
        counts = self.alpha * self.allowed.sum(axis=1)[:, None, None]
        slopes = np.diag(np.tile(1 - at_mean[:, 0], len(self.allowed)))
        moves = _information(params["transmat"][..., None], counts, at_mean)
        return moves + self.alpha * slopes


def measure_covariates(data: Sequences) -> Array:
    """Return their means, their deviations, and how many of those they reach."""
    center, scale, _, _ = column_moments(data, _covariates)
    center = np.nan_to_num(center)
    reaches = data.map(
        lambda chunk: np.nan_to_num(np.abs(_covariates(chunk) - center)).max(axis=0)
    )
    return np.array([center, scale, np.max(list(reaches), axis=0) / scale])


def _covariates(data: Sequences) -> Array:
    assert data.covariates is not None
    return data.covariates


def _information(chances: Array, leaving: Array, x: Array) -> Array:
    """Return ``sum_t leaving (diag(p) - p p') (x) x x'`` for each row of the matrix.

    The result has the shape (n_states, size, size), for ``size = n_states * len(x)``.
    """
    n, m = len(chances), len(x)
    rows = (chances[:, :, None] * x).reshape(n, n * m, -1)
    weighted = rows * leaving
    result = -(weighted @ rows.swapaxes(1, 2)).reshape(n, n, m, n, m)
    own = (weighted @ x.T).reshape(n, n, m, m)
    result[:, np.arange(n), :, np.arange(n)] += own.swapaxes(0, 1)
    return result.reshape(n, n * m, n * m)


def _times(information: Array, logits: Array) -> Array:
    """Multiply each row's information by its logits."""
    return (information @ logits.reshape(len(logits), -1, 1)).reshape(logits.shape)
