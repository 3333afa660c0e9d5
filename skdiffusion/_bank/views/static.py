"""The view of columns that are constant within each sequence, such as an age.

A density would count such a column once a frame. Here it counts once a sequence, in a
naive Bayes model with Student's t for each class and column. Class means shrink to the
common mean by as much as their differences look like noise (empirical Bayes), so a
useless column gives next to no evidence.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._bank.views.base import Batch, Learned, Lesson, spread
from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import indicators
from skdiffusion._persistence import stored_as

_N_FOLDS = 20  # each is then scored by nearly all of the data
_DEGREES = 4.0  # of freedom; with such tails one odd value decides no class
_POOLED_COUNT = 20.0  # pseudo-counts of the pooled variance in that of a class
_LEAST_VARIANCE = 0.01  # of the column's; a flag may be the same throughout a class
_NOISE_MARGIN = 2.0  # class means count as far as they spread more than twice by chance


@stored_as("static")
@dataclass(frozen=True)
class StaticView:
    """Scores classes by the standardised static values of a sequence.

    Attributes
    ----------
    moments : ndarray of shape (3, n_classes, n_static)
        The weighted sums of 1, x and x**2 over the known values.
    """

    moments: Array

    def evidence(self, batch: Batch) -> Array:
        """Return the log-likelihood of each class, less the mean over classes."""
        return _evidence(self.moments, batch.cleaned.static)

    def updated(self, batch: Batch, codes: Array, past_weight: float) -> Self:
        """Return the view that has also learned from a batch of classes `codes`."""
        n_classes = self.moments.shape[1]
        new = _moments(batch.cleaned.static, batch.data.weights, codes, n_classes)
        return replace(self, moments=past_weight * self.moments + new)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes."""
        return replace(self, moments=spread(self.moments, is_known, axis=1))


def learn(lesson: Lesson) -> Learned | None:
    """Fit the view, if there are static columns."""
    values, weights = lesson.batch.cleaned.static, lesson.batch.data.weights
    if values.shape[1] == 0:
        return None

    def moments(rows: Array | slice) -> Array:
        codes = lesson.codes[rows]
        return _moments(values[rows], weights[rows], codes, lesson.n_classes)

    folds = lesson.folds(_N_FOLDS)
    held_out = np.empty((len(values), lesson.n_classes))
    for fold in np.unique(folds):
        rows = folds == fold
        held_out[rows] = _evidence(moments(~rows), values[rows])
    return Learned(StaticView(moments(slice(None))), held_out)


def _moments(values: Array, weights: Array, codes: Array, n_classes: int) -> Array:
    powers = np.nan_to_num([~np.isnan(values), values, values**2])
    return (indicators(codes, n_classes) * weights) @ powers


def _evidence(moments: Array, values: Array) -> Array:
    evidence = np.zeros((len(values), moments.shape[1]))
    means, variances = _predictive(*moments)
    for column, mean, variance in zip(values.T, means.T, variances.T, strict=True):
        distances = (column[:, None] - mean) ** 2 / (_DEGREES * variance)
        costs = np.log(variance) + (_DEGREES + 1) * np.log1p(distances)
        evidence -= np.nan_to_num(costs) / 2
    return evidence - evidence.mean(axis=1, keepdims=True)


def _predictive(counts: Array, sums: Array, squares: Array) -> tuple[Array, Array]:
    """Return the location and the squared scale of a new value in each class."""
    total, n_present = counts.sum(axis=0), (counts > 0).sum(axis=0)
    common = sums.sum(axis=0) / np.where(total > 0, total, 1.0)
    means = sums / np.where(counts > 0, counts, 1.0)
    scatter = squares - sums * means
    # One pseudo-count of the column's own variance serves classes of one sequence.
    within = (scatter.sum(axis=0) + 1) / (np.maximum(total - n_present, 0) + 1)
    within = np.maximum(within, _LEAST_VARIANCE)

    # The variance of the true class means, as in a one-way analysis of variance.
    between = (counts * (means - common) ** 2).sum(axis=0)
    between -= _NOISE_MARGIN * np.maximum(n_present - 1, 1) * within
    between = np.maximum(between, 0) / np.maximum(total, 1)
    trust = counts * between / (counts * between + within)

    n_free = np.maximum(counts - 1, 0)
    variances = (scatter + _POOLED_COUNT * within) / (n_free + _POOLED_COUNT)
    return common + trust * (means - common), variances + (1 - trust) * between
