"""Discriminative training by maximum mutual information (MMI).

Each member takes one displacement from its generative fit, in the local coordinates
that `_core.model` describes, so it stays a proper density. The displacements maximise

    sum_i weight[i] * log softmax(logits[i])[class of i] - p / 2 * |displacements|^2

where p is the precision of a prior. A logit is the member's score, scaled as for
probabilities, plus its log prior. The right class has to win by a margin, so that
sequences which are only just right count too.

Scoring every sequence under every class at each step would cost too much. So a *round*
rescores only the *contests*, each sequence's own class and its strongest rivals, and
keeps the other scores fixed. That approximation holds only near the round's start: a
member could seem to gain while it raises scores that are not recomputed. So each round
is short, its step is halved until the whole objective has risen without more errors,
and the next round adds the new rivals.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.fisher.gradients import likelihood_gradient
from skdiffusion._core.numerics.optimise import flatten, unflatten
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fitted import Handle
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

Steps = list[list[Array]]
"""For each member, the steps of its displacement."""


@dataclass(frozen=True)
class _Objective:
    """The objective, negated, as a function of all displacements in one vector.

    Attributes
    ----------
    data : Sequences
        As the members' models take them. Being copies of one template, they agree.
    shapes : Steps
        Arrays whose shapes are those of the steps.
    """

    members: list[Handle]
    data: Sequences
    shapes: Steps
    is_own: Array
    scale: Array
    log_priors: Array
    n_jobs: int | None

    def steps(self, vector: Array) -> Steps:
        """Cut a vector into each member's steps."""
        steps = unflatten(vector, [shape for own in self.shapes for shape in own])
        return [list(islice(steps, len(own))) for own in self.shapes]

    def rescored(
        self, vector: Array, scores: Array, active: Array
    ) -> tuple[Array, list[object]]:
        """Return the scores, renewed where `active`, and the members' parameters."""
        steps, scores = self.steps(vector), scores.copy()

        def visit(k: int) -> object:
            model, rows = self.members[k].model, np.flatnonzero(active[:, k])
            params = model.move(self.members[k].params, iter(steps[k]))
            if rows.size:
                data = self.data if active[:, k].all() else self.data.take(rows)
                scores[rows, k] = Problem(model, data).score(params)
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
            _PRIOR_PRECISION * (vector @ vector) / 2 - self.data.weights @ log_right
        )

    def errors(self, scores: Array) -> float:
        """Return the weight of the sequences that get another class."""
        best = (self.scale * scores + self.log_priors).argmax(axis=1)
        return float(self.data.weights @ (best != self.is_own.argmax(axis=1)))

    def in_contests(
        self, scores: Array, active: Array, vector: Array
    ) -> tuple[float, Array]:
        """Return the loss and its gradient, if only the `active` scores can change."""
        bounded = np.clip(vector, -_LONGEST_STEP, _LONGEST_STEP)
        # The first round starts without a displacement, where `scores` are known.
        scores, params = self.rescored(bounded, scores, active & vector.any())
        errors = self.is_own - np.exp(self.log_proba(scores))
        errors *= active & (np.abs(errors) > _LEAST_ERROR)
        slopes = self.data.weights[:, None] * self.scale * errors

        def differentiate(k: int) -> Array:
            model, rows = self.members[k].model, np.flatnonzero(slopes[:, k])
            if not rows.size:
                return np.zeros_like(flatten(self.shapes[k]))
            data = replace(self.data, weights=slopes[:, k]).take(rows)
            _, statistics = Problem(model, data).expect(params[k], 0)
            return likelihood_gradient(model, params[k], statistics)

        gradients = map_threads(differentiate, range(len(params)), self.n_jobs)
        gradient = flatten(list(gradients)) * (bounded == vector)
        return self.value(vector, scores), _PRIOR_PRECISION * vector - gradient


def displacements(
    members: list[Handle],
    data: Sequences,
    codes: Array,
    units: Array,
    log_priors: Array,
    n_jobs: int | None,
    n_rounds: int,
) -> Steps:
    """Return the steps of each class's member, after `n_rounds` choices of rivals.

    Sequence ``i`` is of class ``codes[i]``. At a sharpness of one, its scores are
    divided by ``units[i]``.
    """
    is_own = codes[:, None] == range(len(members))
    scores = np.column_stack(
        list(map_threads(lambda m: m.score(data), members, n_jobs))
    )
    # A sequence whose own class is impossible has nothing to teach.
    rows = np.flatnonzero(np.isfinite((scores + log_priors)[is_own]))
    data, scores, is_own = data.take(rows), scores[rows], is_own[rows]
    data = members[0].columns.separate(data)
    shapes = [
        each.model.gradient(each.params, each.state.statistics) for each in members
    ]
    scale = _TRAINING_SHARPNESS / units[rows, None]
    objective = _Objective(members, data, shapes, is_own, scale, log_priors, n_jobs)
    vector = np.zeros(sum(shape.size for own in shapes for shape in own))
    active = np.zeros(is_own.shape, dtype=bool)
    for _ in range(n_rounds):
        active |= _contests(objective.log_proba(scores), is_own)
        if active.any():
            vector, scores = _round(objective, vector, scores, active)
    return objective.steps(vector)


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


def displaced(member: Handle, steps: list[Array]) -> BaseDensity:
    """Return a copy of a member, with its parameters moved."""
    return member.with_params(member.model.move(member.params, iter(steps)))


def _contests(log_proba: Array, is_own: Array) -> Array:
    """Mark the strongest rivals of each sequence and, if it has any, its own class."""
    rivals = np.where(is_own, -np.inf, log_proba)
    weakest = np.sort(rivals, axis=1)[:, -min(_N_RIVALS, rivals.shape[1])]
    active = rivals >= np.maximum(weakest - 1e-6, _LEAST_LOG_ODDS)[:, None]
    return active | (is_own & active.any(axis=1, keepdims=True))
