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
from skdiffusion._core.features.profiles import distinct, ranks
from skdiffusion._core.fisher.kernels import Grid
from skdiffusion._core.fisher.patches import PatchMixture, PatchScores
from skdiffusion._core.fisher.ridge import (
    N_FOLDS,
    Coded,
    Memory,
    Ridge,
    Sample,
    choose,
    grams_of,
    solve,
)
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._input import bags
from skdiffusion._persistence import stored_as
from skdiffusion._training import workers

Result = TypeVar("Result")

stored_as("coded")(Coded)
stored_as("grid")(Grid)
stored_as("patch mixture")(PatchMixture)
stored_as("patch scores")(PatchScores)
stored_as("ridge")(Ridge)
stored_as("ridge memory")(Memory)

# An exact fit is cubic in its sequences and holds all their scores, so more are
# solved by conjugate gradients, in parts of this size.
_PART_SEQUENCES, _PART_SCORES = 2500, 160_000_000
_ROWS_A_CLASS = 20  # of scores, which those would hold beside a part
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
            [(ridge, _)], past_weight = parts.map(update, [rows]), 1.0
            parts.kept.clear()
        return replace(self, ridge=ridge)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes, whose indicators were zero on all past rows."""
        parts = self.ridge.coefficients, self.ridge.intercepts
        ridge = self.ridge.with_map(*(with_new_classes(x, is_known) for x in parts))
        return replace(self, ridge=ridge)

    def _predict(self, paths: Sequences) -> Array:
        predicted = self.ridge.predict(self.patches.transform(paths))
        usual = self.ridge.intercepts.mean()  # which favours no class
        present = 1 - np.isnan(paths.frames[paths.starts]).mean(axis=1, keepdims=True)
        return usual + present**self.abstention * (predicted - usual)


def learn(training: TrainingSet) -> Learned:
    """Fit the mixtures, weigh the groups of scores, and fit the ridge."""
    paths, n_jobs = training.cleaned.paths, training.n_jobs
    # Many sequences support finer slices, as far as their scores fit a full part.
    are_many = len(paths) > _PART_SEQUENCES and ranks(paths).max() >= _PART_SEQUENCES
    room = _PART_SCORES // _PART_SEQUENCES if are_many else 0
    patches = PatchScores.learn(paths, training.seed, n_jobs, room=room)
    parts = _Parts(patches, training)
    total = parts.paths.weights.sum() if len(parts.rows) > 1 else None
    begin = partial(_begin, patches.group_sizes, training.shares, total, n_jobs)
    [(ridge, out_of_fold)] = parts.map(begin, parts.rows[:1])
    if out_of_fold is None:
        ridge, out_of_fold = solve(ridge, parts.map, n_jobs)
    return Learned(FisherView(patches, ridge), out_of_fold[parts.ranks])


def _begin(
    sizes: Array, shares: Array, total: float | None, n_jobs: int | None, part: Sample
) -> tuple[Ridge, Array | None]:
    """Choose the weights. Solve a single part, or sketch several that count `total`."""
    stride = -(-len(part.scores) // _SEARCH_SEQUENCES)
    some = Sample(*(values[::stride] for values in part))
    grams = np.array(list(grams_of(some.scores, sizes, n_jobs)), dtype=np.float64)
    start = Ridge.start(sizes, *choose(some, grams), shares)
    if total is None:
        return start.updated(part, 1.0, n_jobs, grams if stride == 1 else None)
    return start.sketched(part, total, n_jobs), None


class _Parts:
    """The distinct sequences of a batch, dealt to as few parts as one exact fit allows.

    `ranks` says which of them each sequence is, and `rows` which are in each part. A
    target is the share of each class among the copies.
    """

    def __init__(self, patches: PatchScores, training: TrainingSet) -> None:
        self.patches, self.n_jobs = patches, training.n_jobs
        paths, rank = distinct(training.cleaned.paths)
        targets = training.class_totals(rank) / paths.weights[:, None]
        size = min(_PART_SEQUENCES, max(_PART_SCORES // patches.n_scores, 1))
        if len(paths) <= size + _ROWS_A_CLASS * training.n_classes:
            size = _PART_SEQUENCES
        n_parts = -(-len(paths) // size)
        by_class = np.argsort(targets.argmax(axis=1), kind="stable")
        dealt = [by_class[first::n_parts] for first in range(n_parts)]
        self.paths, order = bags.regrouped(paths, dealt), np.concatenate(dealt)
        self.rows = np.array_split(np.arange(len(order)), n_parts)
        self.ranks, self.targets = np.argsort(order)[rank], targets[order]
        blocks = N_FOLDS * training.blocks + training.folds(N_FOLDS)
        self.blocks = least_of_each(self.ranks, blocks)
        self.kept: dict[int, Array] = {}

    def map(
        self, function: Callable[[Sample], Result], parts: list[Array] | None = None
    ) -> Iterator[Result]:
        """Score some parts or all, and give each to the function in the same place."""

        def task(rows: Array) -> Callable[[Sequences], Result]:
            scoring = self.patches, self.kept, rows[0], self.n_jobs
            labels = self.targets[rows], self.blocks[rows]
            return partial(_on_part, function, *scoring, *labels)

        return workers.on_subsets(task, self.paths, parts or self.rows, self.n_jobs)


def _on_part(
    function: Callable[[Sample], Result],
    patches: PatchScores,
    kept: dict[int, Array],
    key: int,
    n_jobs: int | None,
    targets: Array,
    blocks: Array,
    paths: Sequences,
) -> Result:
    """Score a part, and keep it while there is room; a remote task keeps nothing."""
    scores = kept[key] if key in kept else patches.transform(paths, n_jobs)
    if sum(each.size for each in [scores, *kept.values()]) <= _PART_SCORES:
        kept[key] = scores
    return function(Sample(scores, targets, paths.weights, blocks))
