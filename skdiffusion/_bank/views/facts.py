"""The view of what holds for a whole sequence: static columns, and `Cleaned.facts`.

A density would count a static column, such as an age, once a frame. Here it counts once
a sequence, in a naive Bayes model with Student's t for each class and column. Class
means shrink to the common mean by as much as their differences look like noise
(empirical Bayes), so a useless column gives next to no evidence.

`Neighbours` then adds what that model misses: the codes of a category, interactions,
and the other facts. Its examples also tell how unusual the facts of a sequence are.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from skdiffusion._bank.views.base import (
    Batch,
    Learned,
    TrainingSet,
    with_new_classes,
)
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import is_in_path
from skdiffusion._core.features.profiles import content_ranks, even_sample
from skdiffusion._core.numerics.neighbours import Examples, Neighbours
from skdiffusion._core.numerics.tables import indicators, log
from skdiffusion._persistence import stored_as

stored_as("examples")(Examples)
stored_as("neighbours")(Neighbours)

_N_EXAMPLES = 500  # the search for the kernel takes a time that is quadratic in them
_N_FOLDS = 20  # each is then scored by nearly all of the data
_DEGREES = 4.0  # of freedom; with such tails one odd value decides no class
_POOLED_COUNT = 20.0  # pseudo-counts of the pooled variance in that of a class
_LEAST_VARIANCE = 0.01  # of the column's; a flag may be the same throughout a class
_NOISE_MARGIN = 2.0  # class means count as far as they spread more than twice by chance


@stored_as("facts")
@dataclass(frozen=True, eq=False)
class FactsView:
    """Scores classes by the standardised static values and the facts of a sequence.

    Attributes
    ----------
    moments : ndarray of shape (3, n_classes, n_static)
        The weighted sums of 1, x and x**2 over the known static values.
    examples : Examples
        Training sequences, as `_points`.
    capacity : int
        About the most examples that are kept.
    """

    moments: Array
    examples: Examples
    neighbours: Neighbours
    capacity: int

    def evidence(self, batch: Batch) -> Array:
        """Return the log-likelihood of each class, up to a constant a sequence."""
        naive = _naive_evidence(self.moments, batch.cleaned.static)
        return naive + self.log_ratios(batch, np.full(len(naive), -1))

    def log_ratios(self, batch: Batch, blocks: Array) -> Array | float:
        """Return what the neighbours add, without those in a sequence's own block."""
        if not self.neighbours.columns.size:
            return 0.0
        points = _points(batch)
        return self.neighbours.log_ratios(self.examples, self.logits, points, blocks)

    def distances(self, batch: Batch) -> Array:
        """Return the largest difference in any fact from the most similar example.

        A fact that varies by more than one among the examples counts in deviations.
        """
        points, known = _points(batch), self.examples.points
        if not len(known):
            return np.zeros(len(points))
        # An unknown static value stands at its mean.
        points, known = np.nan_to_num(points), np.nan_to_num(known)
        unit = np.maximum(known.std(axis=0), 1)
        return np.asarray(cdist(points / unit, known / unit, "chebyshev").min(axis=1))

    def updated(self, training: TrainingSet, past_weight: float) -> Self:
        """Return the view that has also learned from more sequences."""
        first = self.examples.blocks.max(initial=-1) + 1
        blocks = first + content_ranks(training.without_clocks)
        # The views' weights stay, so nothing may join that others have counted already.
        is_shared = is_in_path(training.cleaned.facts.shape[1])
        shared = self.moments.shape[2] + np.flatnonzero(is_shared)
        barred = np.setdiff1d(shared, self.neighbours.columns)
        return self.taught(replace(training, blocks=blocks), past_weight, barred)

    def taught(self, training: TrainingSet, past_weight: float, barred: Array) -> Self:
        """Add to the moments and the examples, and choose anew among the columns.

        Only a view without examples can use what `training` says is `known`.
        """
        (_, n_classes, n_static), known = self.moments.shape, training.known
        codes, weights = training.codes, training.data.weights
        new = Examples(_points(training), codes, weights, training.blocks)
        moments = _moments(training.cleaned.static, weights, codes, n_classes)
        view = replace(self, moments=past_weight * self.moments + moments)
        if not self.capacity:
            return view
        if past_weight and len(self.examples.codes):
            past = self.examples._replace(weights=past_weight * self.examples.weights)
            new = Examples(*map(np.concatenate, zip(past, new, strict=True)))
        examples, rows = _thinned(new, self.capacity)
        view = replace(view, examples=examples)
        others = np.zeros((len(rows), n_classes)) if known is None else known[rows]
        columns = np.setdiff1d(np.arange(examples.points.shape[1]), barred)
        neighbours = Neighbours.learn(
            examples, view.logits, others, columns, paired=columns[:n_static]
        )
        return replace(view, neighbours=neighbours)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes."""
        codes = np.flatnonzero(is_known)[self.examples.codes]
        return replace(
            self,
            moments=with_new_classes(self.moments, is_known, axis=1),
            examples=self.examples._replace(codes=codes),
        )

    @cached_property
    def logits(self) -> Array:
        """Of the examples, by naive Bayes."""
        points, codes, weights, _ = self.examples
        _, n_classes, n_static = self.moments.shape
        naive = _naive_evidence(self.moments, points[:, :n_static].astype(float))
        return naive + log(np.bincount(codes, weights, n_classes))


def learn(training: TrainingSet) -> Learned:
    """Fit the view. Where no fact tells the classes apart, its evidence is zero."""
    codes, n_classes, none = training.codes, training.n_classes, np.zeros(0, int)
    values, weights = training.cleaned.static, training.data.weights
    blank = FactsView(
        np.zeros((3, n_classes, values.shape[1])),
        Examples(none, none, none, none),
        Neighbours(none, none, 1.0),
        _N_EXAMPLES,
    )
    view = blank.taught(training, 1.0, barred=none)
    folds, out_of_fold = training.folds(_N_FOLDS), np.zeros((len(codes), n_classes))
    for fold in np.unique(folds) if values.size else ():
        rest = folds != fold
        moments = _moments(values[rest], weights[rest], codes[rest], n_classes)
        out_of_fold[~rest] = _naive_evidence(moments, values[~rest])
    return Learned(view, out_of_fold + view.log_ratios(training, training.blocks))


def _points(batch: Batch) -> Array:
    """Return the static values and then the facts, without the noise of rounding."""
    points = np.hstack([batch.cleaned.static, batch.cleaned.facts])
    return points.clip(-1e30, 1e30).round(5).astype(np.float32)


def _thinned(examples: Examples, capacity: int) -> tuple[Examples, Array]:
    """Merge copies, sort by content and thin the largest classes; also give rows."""
    points, codes, weights, blocks = examples
    keys = np.column_stack([codes, blocks, np.nan_to_num(points, nan=np.inf)])
    _, first, which = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    weights, sizes = np.bincount(which.ravel(), weights), np.bincount(codes[first])
    quotas = np.arange(1, sizes.max() + 1)
    fits = np.minimum(quotas[:, None], sizes).sum(axis=1) <= capacity
    quota, starts = max(fits.sum(), 2), np.cumsum(sizes) - sizes
    pairs = zip(starts, sizes, strict=True)
    kept = np.concatenate([start + even_sample(size, quota) for start, size in pairs])
    rows = first[kept]
    return Examples(points[rows], codes[rows], weights[kept], blocks[rows]), rows


def _moments(values: Array, weights: Array, codes: Array, n_classes: int) -> Array:
    powers = np.nan_to_num([~np.isnan(values), values, values**2])
    return (indicators(codes, n_classes) * weights) @ powers


def _naive_evidence(moments: Array, values: Array) -> Array:
    evidence = np.zeros((len(values), moments.shape[1]))
    if not values.size:
        return evidence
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
