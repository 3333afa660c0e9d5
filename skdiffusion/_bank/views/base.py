"""Sources of class scores. A bank has several, and a calibrator joins them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaned, Cleaning
from skdiffusion._core.features.profiles import content_ranks
from skdiffusion._core.numerics.tables import normalise
from skdiffusion._core.sequences import Sequences
from skdiffusion._input import bags
from skdiffusion._input.forms import SequencesLike


@dataclass(frozen=True)
class Batch:
    """Validated sequences, and how to work on them.

    Attributes
    ----------
    X : sequences
        As the user gave them, for members from other libraries.
    data : Sequences
        The same, less any of weight zero.
    cleaning_result : Cleaned or None
        None in a bank that has only members of the user's choice.
    cleaning : Cleaning or None
        What gave that result, for the views that read `data` itself.
    """

    X: SequencesLike
    data: Sequences
    n_jobs: int | None = None
    verbose: int = 0
    cleaning_result: Cleaned | None = None
    cleaning: Cleaning | None = None

    @property
    def without_clocks(self) -> Sequences:
        """The data with zeros in the columns that only tell the time."""
        if self.cleaning is None:
            return self.data
        return self.data.transformed(self.cleaning.clocks.removed)

    @property
    def cleaned(self) -> Cleaned:
        """The data as the bank's cleaning leaves it."""
        assert self.cleaning_result is not None
        return self.cleaning_result


AnyBatch = TypeVar("AnyBatch", bound=Batch)


@dataclass(frozen=True, kw_only=True)
class TrainingSet(Batch):
    """A batch with labels.

    Attributes
    ----------
    codes : ndarray of shape (n_sequences,)
        The class of each sequence, below `n_classes`. A class may have no sequence.
    blocks : ndarray of shape (n_sequences,)
        Sequences of one block are held out together: those of a subject, or copies.
        Blocks are numbered from zero, whatever the order of the sequences.
    is_weighted : bool
        Whether the user gave weights.
    seed : int
        Of any random choice.
    known : ndarray of shape (n_sequences, n_classes) or None
        For a residual view, the out-of-fold evidence of the others together.
    """

    codes: Array
    n_classes: int
    blocks: Array
    is_weighted: bool = False
    seed: int = 0
    known: Array | None = None

    @property
    def shares(self) -> Array:
        """Each class's share of the weight."""
        counts = np.bincount(self.codes, self.data.weights, self.n_classes)
        return normalise(counts)

    def take(self, rows: Array) -> Self:
        """Choose sequences, without what the cleaning has made of them."""
        data, codes, blocks = self.data.take(rows), self.codes[rows], self.blocks[rows]
        return replace(
            self, data=data, codes=codes, blocks=blocks, cleaning_result=None
        )

    def sampled(self) -> tuple[Self, Array]:
        """Return what `bags.sample` keeps, and which of the sequences those are."""
        data, rows = bags.sample(self.data, self.codes)
        codes, blocks = self.codes[rows], self.blocks[rows]
        return replace(self, data=data, codes=codes, blocks=blocks), rows

    def class_totals(self, groups: Array) -> Array:
        """Return the weight of each class in each group, numbered from zero."""
        totals = np.zeros((groups.max() + 1, self.n_classes))
        np.add.at(totals, (groups, self.codes), self.data.weights)
        return totals

    def folds(self, n_folds: int) -> Array:
        """Deal out the blocks, class by class, and return each sequence's fold."""
        return deal_folds(least_of_each(self.blocks, self.codes), n_folds)[self.blocks]


def deal_folds(classes: Array, n_folds: int) -> Array:
    """Return the fold of each item, dealt in turn so that each fold gets each class."""
    return np.argsort(np.argsort(classes, kind="stable")) % n_folds


def least_of_each(groups: Array, values: Array) -> Array:
    """Return the least value in each of some groups, which are numbered from zero."""
    least = np.full(groups.max() + 1, values.max())
    np.minimum.at(least, groups, values)
    return least


def blocks_of(data: Sequences, codes: Array, groups: Array | None) -> Array:
    """Return the blocks of a `TrainingSet`.

    A class that only one group shows would vanish with it, so its sequences are held
    out one by one, as all are where there are no groups.
    """
    keys = content_ranks(data)
    if groups is not None:
        n_groups = np.bincount(np.unique([codes, groups], axis=1)[0])
        keys = np.where(n_groups[codes] > 1, -1 - groups, keys)
    return np.unique(keys, return_inverse=True)[1]


class View(Protocol):
    """A fitted source of class scores."""

    def evidence(self, batch: Batch) -> Array:
        """Return a score for each sequence and class, for the calibrator to weigh."""

    def updated(self, training: TrainingSet, past_weight: float) -> Self:
        """Return the view that has also learned from more sequences."""

    def widened(self, is_known: Array) -> Self:
        """Return the view with room for new classes, which `updated` then teaches it.

        `is_known` has an entry for each class to be, and marks the present ones.
        """


def with_new_classes(values: Array, is_known: Array, axis: int = 0) -> Array:
    """Insert zeros for new classes along the axis of the classes."""
    places = np.cumsum(is_known)[~is_known]
    return np.insert(values, places, 0, axis=axis)


class Learned(NamedTuple):
    """A new view, and its evidence on each sequence while its block is held out.

    A row of NaN leaves a sequence out of calibration.
    """

    view: View
    out_of_fold: Array
