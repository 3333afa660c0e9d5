"""The view of Fisher scores: a ridge regression of the classes on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeVar

import numpy as np

from skdiffusion._bank.views.base import (
    Batch,
    Learned,
    TrainingSet,
    least_of_each,
    with_new_classes,
)
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.profiles import distinct
from skdiffusion._core.fisher.kernels import Grid
from skdiffusion._core.fisher.patches import PatchMixture, PatchScores
from skdiffusion._core.fisher.ridge import Memory, Ridge, Sample, choose
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._persistence import stored_as
from skdiffusion._training import workers

Result = TypeVar("Result")

stored_as("grid")(Grid)
stored_as("patch mixture")(PatchMixture)
stored_as("patch scores")(PatchScores)
stored_as("ridge")(Ridge)
stored_as("ridge memory")(Memory)

# One exact fit is cubic in its sequences, and holds all their scores.
_PART_SEQUENCES, _PART_SCORES = 2500, 160_000_000
_SEARCH_SEQUENCES = 700  # that choose the weights of the groups of scores
# Patches cannot do without a feature, and the members can. So evidence fades with this
# power of the share of the features that a sequence has: to a half for one in twelve.
_ABSTENTION = 8
_CHUNK_SEQUENCES = 64  # whose scores are held at once in a prediction


@stored_as("fisher view")
@dataclass(frozen=True, eq=False)
class FisherView:
    """Predicts the indicator of each class from a sequence's scores."""

    patches: PatchScores
    ridge: Ridge
    abstention: float = _ABSTENTION

    def evidence(self, batch: Batch) -> Array:
        """Return the predicted indicators, which are about zero or one."""
        paths = batch.cleaned.paths
        chunks = paths.chunks(_CHUNK_SEQUENCES * len(paths.frames) // len(paths))
        return np.vstack(list(map_threads(self._predict, chunks, batch.n_jobs)))

    def updated(self, training: TrainingSet, past_weight: float) -> Self:
        """Update the ridge; the mixtures stay."""
        ridge, n_jobs = self.ridge, training.n_jobs
        parts = _Parts(self.patches, training)
        for rows in parts.rows:
            update = partial(ridge.updated, past_weight=past_weight, n_jobs=n_jobs)
            [(ridge, _)], past_weight = parts.solve(update, [rows]), 1.0
        return replace(self, ridge=ridge)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes, whose indicators were zero on all past rows."""
        ridge = replace(
            self.ridge,
            coefficients=with_new_classes(self.ridge.coefficients, is_known),
            intercepts=with_new_classes(self.ridge.intercepts, is_known),
        )
        return replace(self, ridge=ridge)

    def _predict(self, paths: Sequences) -> Array:
        predicted = self.ridge.predict(self.patches.transform(paths))
        usual = self.ridge.intercepts
        present = 1 - np.isnan(paths.frames[paths.starts]).mean(axis=1, keepdims=True)
        return usual + present**self.abstention * (predicted - usual)


def learn(training: TrainingSet) -> Learned:
    """Fit the mixtures, weigh the groups of scores, and fit the ridge."""
    n_jobs = training.n_jobs
    patches = PatchScores.learn(training.cleaned.paths, training.seed, n_jobs)
    parts = _Parts(patches, training)
    (first, *others), out_of_fold = parts.rows, np.empty(parts.targets.shape)
    begin = partial(_begin, patches.group_sizes, training.shares, n_jobs)
    [(start, ridge, out_of_fold[first])] = parts.solve(begin, [first])
    solved = parts.solve(partial(start.updated, n_jobs=n_jobs), others)
    for index, (new, predicted) in enumerate(solved):
        ridge = ridge.averaged(new, 1 / (index + 2))
        out_of_fold[others[index]] = predicted
    return Learned(FisherView(patches, ridge), out_of_fold[parts.ranks])


def _begin(
    sizes: Array, shares: Array, n_jobs: int | None, sample: Sample
) -> tuple[Ridge, Ridge, Array]:
    """Return the ridge that all parts start from, and what the first makes of it."""
    stride = -(-len(sample.scores) // _SEARCH_SEQUENCES)
    some = Sample(*(values[::stride] for values in sample))
    start = Ridge.start(sizes, *choose(some, sizes, n_jobs), shares)
    return start, *start.updated(sample, n_jobs=n_jobs)


class _Parts:
    """The distinct sequences of a batch, dealt to as few parts as one exact fit allows.

    `ranks` says which of them each sequence is, and `rows` which are in each part. A
    target is the share of each class among the copies.
    """

    def __init__(self, patches: PatchScores, training: TrainingSet) -> None:
        self.patches, self.n_jobs = patches, training.n_jobs
        self.paths, self.ranks = distinct(training.cleaned.paths)
        self.targets = training.class_totals(self.ranks) / self.paths.weights[:, None]
        self.blocks = least_of_each(self.ranks, training.blocks)
        size = min(_PART_SEQUENCES, max(_PART_SCORES // patches.n_scores, 1))
        n_parts = -(-len(self.paths) // size)
        order = np.argsort(self.targets.argmax(axis=1), kind="stable")
        self.rows = [order[first::n_parts] for first in range(n_parts)]

    def solve(
        self, solver: Callable[[Sample], Result], parts: list[Array]
    ) -> Iterator[Result]:
        """Score each part and give it to the solver, both in one place."""

        def task(rows: Array) -> Callable[[Sequences], Result]:
            targets, blocks = self.targets[rows], self.blocks[rows]
            return partial(_solve, solver, self.patches, targets, blocks, self.n_jobs)

        return workers.on_subsets(task, self.paths, parts, self.n_jobs)


def _solve(
    solver: Callable[[Sample], Result],
    patches: PatchScores,
    targets: Array,
    blocks: Array,
    n_jobs: int | None,
    paths: Sequences,
) -> Result:
    scores = patches.transform(paths, n_jobs)
    return solver(Sample(scores, targets, paths.weights, blocks))
