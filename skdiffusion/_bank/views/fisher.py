"""The view of Fisher scores: a ridge regression of the classes on them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._bank.views.base import Batch, Learned, Lesson, spread
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.identity import distinct
from skdiffusion._core.fisher.patches import (
    READINGS,
    PatchMixture,
    PatchScores,
    Reading,
)
from skdiffusion._core.fisher.ridge import Memory, Ridge, Sample, choose
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._persistence import stored_as

stored_as("patch mixture")(PatchMixture)
stored_as("patch scores")(PatchScores)
stored_as("ridge")(Ridge)
stored_as("ridge memory")(Memory)

# One exact fit is cubic in its sequences, and holds all their scores.
_PART_SEQUENCES, _PART_SCORES = 2500, 160_000_000
_SEARCH_SEQUENCES = 700  # that choose the weights of the readings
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

    def evidence(self, batch: Batch) -> Array:
        """Return the predicted indicators, which are about zero or one."""
        paths = batch.cleaned.paths
        chunks = paths.chunks(_CHUNK_SEQUENCES * len(paths.frames) // len(paths))
        return np.vstack(list(map_threads(self._predict, chunks, batch.n_jobs)))

    def updated(self, batch: Batch, codes: Array, past_weight: float) -> Self:
        """Update the ridge; the mixtures stay."""
        ridge, n_classes = self.ridge, len(self.ridge.intercepts)
        examples = _Examples.of(batch, codes, n_classes, np.arange(len(codes)))
        for part in examples.parts(self.patches):
            sample = examples.sample(part, self.patches, batch.n_jobs)
            (ridge, _), past_weight = ridge.updated(sample, past_weight), 1.0
        return replace(self, ridge=ridge)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes, whose indicators were zero on all past rows."""
        ridge = replace(
            self.ridge,
            coefficients=spread(self.ridge.coefficients, is_known),
            intercepts=spread(self.ridge.intercepts, is_known),
        )
        return replace(self, ridge=ridge)

    def _predict(self, paths: Sequences) -> Array:
        predicted, usual = (
            self.ridge.predict(self.patches.transform(paths)),
            self.ridge.intercepts,
        )
        present = 1 - np.isnan(paths.frames[paths.starts]).mean(axis=1, keepdims=True)
        return usual + present**_ABSTENTION * (predicted - usual)


def learn(lesson: Lesson, readings: tuple[Reading, ...] = READINGS) -> Learned:
    """Fit the mixtures, choose the readings' weights, and fit the ridge."""
    batch, ridge, start = lesson.batch, None, None
    examples = _Examples.of(batch, lesson.codes, lesson.n_classes, lesson.blocks)
    patches = PatchScores.learn(examples.paths, lesson.seed, batch.n_jobs, readings)
    held_out, sizes = np.empty(examples.targets.shape), patches.group_sizes
    for index, part in enumerate(examples.parts(patches)):
        sample = examples.sample(part, patches, batch.n_jobs)
        if start is None:
            stride = -(-len(part) // _SEARCH_SEQUENCES)
            some = Sample(*(values[::stride] for values in sample))
            start = Ridge.start(sizes, *choose(some, sizes), lesson.shares)
        new, held_out[part] = start.updated(sample)
        ridge = new if ridge is None else ridge.averaged(new, 1 / (index + 1))
        del sample  # before the next is made
    assert ridge is not None
    return Learned(FisherView(patches, ridge), held_out[examples.ranks])


@dataclass(frozen=True)
class _Examples:
    """The distinct sequences of a batch; `ranks` says which of them each sequence is.

    A target is the share of each class among the copies.
    """

    paths: Sequences
    targets: Array
    blocks: Array
    ranks: Array

    @classmethod
    def of(cls, batch: Batch, codes: Array, n_classes: int, blocks: Array) -> Self:
        paths, ranks = distinct(batch.cleaned.paths)
        targets, least = (
            np.zeros((len(paths), n_classes)),
            np.full(len(paths), blocks.max()),
        )
        np.add.at(targets, (ranks, codes), batch.data.weights)
        np.minimum.at(least, ranks, blocks)
        return cls(paths, targets / paths.weights[:, None], least, ranks)

    def parts(self, patches: PatchScores) -> list[Array]:
        """Deal the sequences of each class out to as few parts as fit."""
        size = min(_PART_SEQUENCES, max(_PART_SCORES // patches.n_scores, 1))
        n_parts = -(-len(self.paths) // size)
        order = np.argsort(self.targets.argmax(axis=1), kind="stable")
        return [order[first::n_parts] for first in range(n_parts)]

    def sample(self, part: Array, patches: PatchScores, n_jobs: int | None) -> Sample:
        paths = self.paths.take(part)
        scores = patches.transform(paths, n_jobs)
        return Sample(scores, self.targets[part], paths.weights, self.blocks[part])
