"""Discriminative training by maximum mutual information (MMI).

Each member takes one displacement from its generative fit, in the local coordinates
that `_core.model` describes, so it stays a proper density. The displacements maximise

    sum_i weight[i] * log softmax(logits[i])[class of i] - p / 2 * |displacements|^2

where p is the precision of a prior. A logit is the member's score, scaled as for
probabilities, plus its log prior. The right class has to win by a margin, so that
sequences which are only just right count too.

Scoring every sequence under every class at each step would cost too much. So a *round*
rescores only the *contests*, each sequence's own class and its strongest rivals, and
the other scores stand still. That stand-in is right only near the round's start: a
member can gain on it by swamping sequences that it is not watched on. So each round is
short, its step is halved until the whole objective has risen without more errors, and
the next round adds the new rivals.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.gradients import likelihood_gradient
from skdiffusion._core.model import Model, Params
from skdiffusion._core.numerics.optimise import flatten, unflatten
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fitted import Fitted
from skdiffusion._training.solvers import Problem

SHARPNESS = 5.0
"""The inverse temperature at which members usually give calibrated probabilities."""
# Training is colder than prediction, so that its few steps go to the near misses.
_TRAINING_SHARPNESS = 8.0
_MARGIN = 2.0
_PRIOR_PRECISION = 0.1
N_ROUNDS = 2
_N_STEPS = 4  # of L-BFGS in a round; stopping early is part of the regularisation
_STEP_SHARES = (1.0, 0.5, 0.25)  # of a round's step, tried in turn
_N_RIVALS = 3
_LEAST_LOG_ODDS = -6.0  # a rival that is less likely stays out of the contest
_LEAST_ERROR = 1e-3  # a sequence with less adds nothing to the gradient
_LONGEST_STEP = 3.0  # in any one coordinate


@dataclass(frozen=True)
class _Contender(Generic[Params]):
    """A member, with the training sequences as its model takes them."""

    model: Model[Params]
    start: Params
    data: Sequences
    shapes: list[Array]

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return sum(shape.size for shape in self.shapes)

    def moved(self, displacement: Array) -> Params:
        """Return the parameters at a displacement from the start."""
        return self.model.move(self.start, unflatten(displacement, self.shapes))

    def score(self, params: Params, chosen: Array) -> Array:
        """Return the scores of the sequences that a mask chooses."""
        if not chosen.any():
            return np.zeros(0)
        data = self.data if chosen.all() else self.data.take(np.flatnonzero(chosen))
        return Problem(self.model, data).score(params)

    def gradient(self, params: Params, weights: Array) -> Array:
        """Differentiate the weighted sum of the scores."""
        used = np.flatnonzero(weights)
        if used.size == 0:
            return np.zeros(self.size)
        data = replace(self.data, weights=weights).take(used)
        _, statistics = Problem(self.model, data).expect(params, 0)
        return likelihood_gradient(self.model, params, statistics)


@dataclass(frozen=True)
class _Objective:
    """The objective, negated, as a function of all displacements in one vector."""

    contenders: list[_Contender[Any]]
    is_own: Array
    weights: Array
    scale: Array
    log_priors: Array
    n_jobs: int | None

    def split(self, vector: Array) -> list[Array]:
        """Return each member's part of a vector."""
        sizes = [contender.size for contender in self.contenders]
        return np.split(vector, np.cumsum(sizes)[:-1])

    def rescored(
        self, vector: Array, scores: Array, active: Array
    ) -> tuple[Array, list[Any]]:
        """Return the scores, renewed where `active`, and the members' parameters."""
        steps, scores = self.split(vector), scores.copy()

        def visit(k: int) -> Any:
            params = self.contenders[k].moved(steps[k])
            scores[active[:, k], k] = self.contenders[k].score(params, active[:, k])
            return params

        return scores, list(map_threads(visit, range(len(steps)), self.n_jobs))

    def log_proba(self, scores: Array) -> Array:
        """Return the log posteriors, with the right class held back by the margin."""
        logits = self.scale * scores + self.log_priors - _MARGIN * self.is_own
        return np.asarray(log_softmax(logits, axis=1))

    def value(self, vector: Array, scores: Array) -> float:
        """Return the loss, given the scores at a displacement."""
        log_right = self.log_proba(scores)[self.is_own]
        return float(
            _PRIOR_PRECISION * (vector @ vector) / 2 - self.weights @ log_right
        )

    def errors(self, scores: Array) -> float:
        """Return the weight of the sequences that get another class."""
        best = (self.scale * scores + self.log_priors).argmax(axis=1)
        return float(self.weights @ (best != self.is_own.argmax(axis=1)))

    def in_contests(
        self, scores: Array, active: Array, vector: Array
    ) -> tuple[float, Array]:
        """Return the loss and its gradient, if only the `active` scores can change."""
        bounded = np.clip(vector, -_LONGEST_STEP, _LONGEST_STEP)
        scores, params = self.rescored(bounded, scores, active)
        errors = self.is_own - np.exp(self.log_proba(scores))
        errors *= active & (np.abs(errors) > _LEAST_ERROR)
        slopes = self.weights[:, None] * self.scale * errors
        gradients = map_threads(
            lambda k: self.contenders[k].gradient(params[k], slopes[:, k]),
            range(len(params)),
            self.n_jobs,
        )
        gradient = flatten(list(gradients)) * (bounded == vector)
        return self.value(vector, scores), _PRIOR_PRECISION * vector - gradient


def displacements(
    members: list[Fitted[Any, Any]],
    data: Sequences,
    codes: Array,
    units: Array,
    log_priors: Array,
    n_jobs: int | None,
    n_rounds: int,
) -> list[list[Array]]:
    """Return each member's steps for `displaced`.

    Parameters
    ----------
    members : list of Fitted
        One for each class.
    data : Sequences
        Their training data.
    codes : ndarray of shape (n_sequences,)
        The class of each sequence.
    units : ndarray of shape (n_sequences,)
        What a score is divided by, at a sharpness of one.
    log_priors : ndarray of shape (n_classes,)
        Of the classes.
    n_jobs : int or None
        How many classes are worked on at once.
    n_rounds : int
        How often the rivals are chosen.
    """
    is_own = codes[:, None] == range(len(members))
    scores = np.column_stack(
        list(map_threads(lambda m: m.score(data), members, n_jobs))
    )
    # A sequence whose own class is impossible has nothing to teach.
    rows = np.flatnonzero(np.isfinite((scores + log_priors)[is_own]))
    data, scores, is_own = data.take(rows), scores[rows], is_own[rows]
    contenders = [_contender(member, data) for member in members]
    scale = _TRAINING_SHARPNESS / units[rows, None]
    objective = _Objective(contenders, is_own, data.weights, scale, log_priors, n_jobs)
    vector = np.zeros(sum(contender.size for contender in contenders))
    active = np.zeros(is_own.shape, dtype=bool)
    for _ in range(n_rounds):
        active |= _contests(objective.log_proba(scores), is_own)
        if active.any():
            vector, scores = _round(objective, vector, scores, active)
    return [
        list(unflatten(step, contender.shapes))
        for contender, step in zip(contenders, objective.split(vector), strict=True)
    ]


def _round(
    objective: _Objective, start: Array, scores: Array, active: Array
) -> tuple[Array, Array]:
    """Return a displacement that is no worse than `start`, and all its scores."""

    def loss(vector: Array) -> tuple[float, Array]:
        try:
            return objective.in_contests(scores, active, vector)
        except np.linalg.LinAlgError:  # a trial so unstable that a long gap overflows
            return np.inf, np.zeros(len(vector))

    best = minimize(
        loss,
        start,
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _N_STEPS, "maxfun": 2 * _N_STEPS},
    )
    step = np.clip(best.x, -_LONGEST_STEP, _LONGEST_STEP) - start
    value, errors = objective.value(start, scores), objective.errors(scores)
    for share in _STEP_SHARES:
        vector = start + share * step
        new, _ = objective.rescored(vector, scores, np.ones_like(active))
        if objective.value(vector, new) < value and objective.errors(new) <= errors:
            return vector, new
    return start, scores


def displaced(member: Fitted[Any, Any], steps: list[Array]) -> BaseDensity:
    """Return a copy of a member, with its parameters moved."""
    return member.with_params(member.model.move(member.params, iter(steps)))


def _contests(log_proba: Array, is_own: Array) -> Array:
    """Mark the strongest rivals of each sequence and, if it has any, its own class."""
    rivals = np.where(is_own, -np.inf, log_proba)
    weakest = np.sort(rivals, axis=1)[:, -min(_N_RIVALS, rivals.shape[1])]
    active = rivals >= np.maximum(weakest - 1e-6, _LEAST_LOG_ODDS)[:, None]
    return active | (is_own & active.any(axis=1, keepdims=True))


def _contender(member: Fitted[Any, Params], data: Sequences) -> _Contender[Params]:
    shapes = member.model.gradient(member.params, member.state.statistics)
    return _Contender(
        member.model, member.params, member.columns.separate(data), shapes
    )
