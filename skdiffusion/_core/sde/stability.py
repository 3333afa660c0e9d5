"""Keeps a linear network stable, unless the data shows that it grows.

On few or slow sequences, the best fit to a stationary process can be unstable by
chance, and its long samples then grow without bound. Such a fit gives way to a stable
one that is nearly as likely. That one is also no less likely than the parameters before
the M-step, so EM still rises at every step.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics
from skdiffusion._core.numerics.gaussian import outer
from skdiffusion._core.sde.learner import StepLearner
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.step import Grams, StepParams

# The log-likelihood that growth must gain. By chance it gains half a squared normal
# deviate, so this is four standard errors.
_EVIDENCE = 8.0
_MOST_PULLS = 50  # each moves the largest pole, and may push others out
_PULL_LENGTHS = 10.0  # a pole that is pulled in forgets over this many sequences
_RIDGE = 1e-10  # of the mean curvature, for regressors that repeat each other


def stabilised(
    settings: NetworkSettings,
    best: StepParams,
    statistics: Statistics,
    before: StepParams | None = None,
) -> StepParams:
    """Return an M-step's `best` result, or a stable step in its place.

    An M-step of EM gives the step that it began with, as `before`. A start gives none:
    it is made stable at any cost but that of its start values, and EM may undo that.
    """
    is_one_step = settings.n_lags == 1 and not settings.has_exact_step
    is_free = settings.is_linear and settings.horizon == 1
    if not (is_free and is_one_step) or _is_stable(best):
        return best
    learner = settings.unknown if before is None else settings.learner
    grams, length = learner.grams(statistics), settings.summary.length
    pulled = _pull_in(learner, best, grams, np.exp(-1 / (_PULL_LENGTHS * length)))
    if before is None:
        return pulled if _is_stable(pulled) else best
    rivals = pulled, learner.update_noise(before, grams)
    values = [learner.objective(rival, grams) for rival in rivals]
    least = max(learner.objective(best, grams) - _EVIDENCE, values[-1])
    for rival, value in zip(rivals, values, strict=True):
        if value >= least and _is_stable(rival):
            return rival
    return best


def _is_stable(step: StepParams) -> bool:
    """Tell whether all poles of a single linear network lie inside the unit circle."""
    return bool(np.abs(np.linalg.eigvals(_transition(step))).max() < 1)


def _transition(step: StepParams) -> Array:
    rates = step.rates[0]
    return np.asarray(np.diag(np.exp(-rates)) + step.drive[0, :, : len(rates)])


def _pull_in(
    learner: StepLearner, step: StepParams, grams: Grams, radius: float
) -> StepParams:
    """Move one pole after another to a radius, by the changes that cost least."""
    n, z, free = learner.form.n_units, learner.form.z_columns, learner.free.drive
    gram = grams.matrices[0].sum(axis=0)[z, z]
    gram += _RIDGE * gram.trace() * np.eye(len(gram))
    patterns, kinds = np.unique(free, axis=0, return_inverse=True)
    spreads = np.linalg.pinv(gram * outer(patterns, patterns), hermitian=True)
    # Only units with the same regressors can make up for each other's changes.
    noise = step.noise[0] * np.equal.outer(kinds.ravel(), kinds.ravel())
    for _ in range(_MOST_PULLS):
        poles, right = np.linalg.eig(_transition(step))
        k = np.abs(poles).argmax()
        if abs(poles[k]) < np.sqrt(radius):
            break
        # The derivative of the pole's modulus, from its left and right eigenvectors.
        left = np.linalg.pinv(right)[k] * abs(poles[k]) / poles[k]
        slope, change = np.zeros((2, *free.shape))
        slope[:, :n] = np.outer(left, right[:, k]).real
        for gradient, kind, row in zip(
            noise @ slope, kinds.ravel(), change, strict=True
        ):
            row[:] = gradient @ spreads[kind]
        effect = (slope * change * free).sum()
        if not effect > 0:
            break  # held weights fix this pole
        change *= free * (radius - abs(poles[k])) / effect
        step = step._replace(drive=step.drive + change)
    return learner.update_noise(learner.favour_leak(step), grams)
