"""Discriminative training by maximum mutual information (MMI).

Each member takes one displacement from its generative fit, in the local coordinates
that `_core.model` describes, so it stays a proper density. The displacements maximise

    sum_i weight[i] * log softmax(logits[i])[class of i] - PULL / 2 * |displacements|^2

where a logit is the member's score, scaled as for probabilities, plus its log prior.
The right class has to win by a margin, so that sequences which are only just right
count too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Model, Params, scaled
from skdiffusion._core.numerics.optimise import flatten, unflatten
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fitted import Fitted
from skdiffusion._training.solvers import Problem

SHARPNESS = 5.0
"""The inverse temperature at which trained members give calibrated probabilities."""
# Training is colder than prediction, so that its few steps go to the near misses.
_TRAINING_SHARPNESS = 8.0
_MARGIN = 2.0
_PULL = 0.1
_N_STEPS = 8  # of L-BFGS; stopping early is part of the regularisation
_N_RIVALS = 3
_LEAST_LOG_ODDS = -6.0  # a rival that starts out less likely keeps its first score
_LEAST_ERROR = 1e-3  # a sequence with less adds nothing to the gradient
_LONGEST_STEP = 3.0  # in any one coordinate
_WITHOUT_PRIOR = 2.0**70  # statistics times this drown the prior's part of a gradient


@dataclass(frozen=True)
class _Contender(Generic[Params]):
    """A member, with the training sequences that it competes for."""

    model: Model[Params]
    start: Params
    data: Sequences
    shapes: list[Array]

    def moved(self, displacement: Array) -> Params:
        """Return the parameters at a displacement from the start."""
        return self.model.move(self.start, unflatten(displacement, self.shapes))

    def score(self, params: Params) -> Array:
        """Return the scores of the sequences."""
        if len(self.data) == 0:
            return np.zeros(0)
        return Problem(self.model, self.data).score(params)

    def gradient(self, params: Params, weights: Array) -> Array:
        """Differentiate the weighted sum of the scores."""
        used = np.flatnonzero(weights)
        if used.size == 0:
            return np.zeros(sum(shape.size for shape in self.shapes))
        data = replace(self.data, weights=weights).take(used)
        _, statistics = Problem(self.model, data).expect(params, 0)
        gradient = self.model.gradient(params, scaled(statistics, _WITHOUT_PRIOR))
        return flatten(gradient) / _WITHOUT_PRIOR


def displacements(
    members: list[Fitted[Any, Any]],
    data: Sequences,
    codes: Array,
    units: Array,
    log_priors: Array,
    n_jobs: int | None,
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
    """
    classes = range(len(members))

    def each(function: Callable[[int], Any]) -> list[Any]:
        return list(map_threads(function, classes, n_jobs))

    is_own = codes[:, None] == classes
    scale, offsets = _TRAINING_SHARPNESS / units[:, None], log_priors - _MARGIN * is_own
    scores = np.column_stack(each(lambda k: members[k].score(data)))
    weights = data.weights * np.isfinite((scores + offsets)[is_own])
    offsets[is_own & (weights == 0)[:, None]] = 0.0
    active = _contests(log_softmax(scale * scores + offsets, axis=1), is_own)
    contenders = [
        _contender(member, data.take(np.flatnonzero(rows)))
        for member, rows in zip(members, active.T, strict=True)
    ]
    sizes = [sum(shape.size for shape in own.shapes) for own in contenders]

    def split(vector: Array) -> list[Array]:
        bounded = np.clip(vector, -_LONGEST_STEP, _LONGEST_STEP)
        return np.split(bounded, np.cumsum(sizes)[:-1])

    def loss(vector: Array) -> tuple[float, Array]:
        steps = split(vector)

        def visit(k: int) -> Any:
            params = contenders[k].moved(steps[k])
            scores[active[:, k], k] = contenders[k].score(params)
            return params

        params = each(visit)
        log_proba = log_softmax(scale * scores + offsets, axis=1)
        errors = is_own - np.exp(log_proba)
        slopes = weights[:, None] * scale * errors * (np.abs(errors) > _LEAST_ERROR)
        gradients = each(
            lambda k: contenders[k].gradient(params[k], slopes[active[:, k], k])
        )
        value = _PULL * (vector @ vector) / 2 - weights @ log_proba[is_own]
        return value, _PULL * vector - flatten(gradients)

    options = {"maxiter": _N_STEPS, "maxfun": 2 * _N_STEPS}
    best = minimize(
        loss, np.zeros(sum(sizes)), jac=True, method="L-BFGS-B", options=options
    )
    return [
        list(unflatten(step, own.shapes))
        for own, step in zip(contenders, split(best.x), strict=True)
    ]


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
