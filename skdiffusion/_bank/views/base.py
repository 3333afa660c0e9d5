"""Sources of class scores. A bank has several, and a calibrator joins them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaned
from skdiffusion._core.features.identity import ranks
from skdiffusion._core.numerics.tables import normalise
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments
from skdiffusion._input.containers import unwrapped
from skdiffusion._input.forms import SequencesLike, computed
from skdiffusion._input.targets import check_labels, weighted

Item = TypeVar("Item")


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
    """

    X: SequencesLike
    data: Sequences
    n_jobs: int | None = None
    verbose: int = 0
    is_weighted: bool = False
    cleaning_result: Cleaned | None = None

    @property
    def cleaned(self) -> Cleaned:
        """The data as the bank's cleaning leaves it."""
        assert self.cleaning_result is not None
        return self.cleaning_result


def labelled(
    batch: Batch,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    classes: ArrayLike | None,
) -> tuple[Batch, Array, Array]:
    """Return the weighted batch, the sorted classes, and each sequence's code."""
    labels, data = check_labels(y, batch.data), weighted(batch.data, sample_weight)
    labels = labels[data.ids]
    classes = np.unique(labels if classes is None else unwrapped(classes))
    unknown = ~np.isin(labels, classes)
    if unknown.any():
        raise ValueError(f"y holds {labels[unknown][0]!r}, which is not in classes.")
    batch = replace(batch, data=data, is_weighted=sample_weight is not None)
    return batch, classes, np.searchsorted(classes, labels)


@dataclass(frozen=True)
class TrainingSet:
    """The training data of a view.

    Attributes
    ----------
    batch : Batch
    codes : ndarray of shape (n_sequences,)
        The class of each sequence, below `n_classes`. A class may have no sequence.
    blocks : ndarray of shape (n_sequences,)
        Sequences of one block are held out together: those of a subject, or copies.
        Blocks are numbered from zero, whatever the order of the sequences.
    seed : int
        Of any random choice.
    known : ndarray of shape (n_sequences, n_classes) or None
        For the view that is learned last, the held-out evidence of the others together.
    """

    batch: Batch
    codes: Array
    n_classes: int
    blocks: Array
    seed: int
    known: Array | None = None

    @property
    def shares(self) -> Array:
        """Each class's share of the weight."""
        counts = np.bincount(self.codes, self.batch.data.weights, self.n_classes)
        return normalise(counts)

    def folds(self, n_folds: int) -> Array:
        """Deal out the blocks, class by class, and return each sequence's fold."""
        classes = np.full(self.blocks.max() + 1, self.n_classes)
        np.minimum.at(classes, self.blocks, self.codes)
        turns = np.argsort(np.argsort(classes, kind="stable"))
        return turns[self.blocks] % n_folds


def content_ranks(data: Sequences) -> Array:
    """Rank the sequences by their content, whatever its units; copies tie."""
    center, scale, varies, _ = column_moments(data)

    def standardised(part: Sequences) -> Sequences:
        return replace(part, frames=((part.frames - center) / scale)[:, varies])

    return ranks(data.transformed(standardised))


def check_groups(groups: ArrayLike, data: Sequences) -> Array:
    """Return the number of each sequence's group, in the order of their labels."""
    labels = np.asarray(computed(groups))
    if labels.shape != (len(data),):
        raise ValueError(
            f"groups has shape {labels.shape}; it needs one label for each of the "
            f"{len(data)} sequences."
        )
    if any(label is None or label != label for label in labels.tolist()):
        raise ValueError("groups holds NaN or None. Each sequence needs a group.")
    return np.unique(labels, return_inverse=True)[1]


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
    """One fitted way to look at the data."""

    def evidence(self, batch: Batch) -> Array:
        """Return a score for each sequence and class, for the calibrator to weigh."""

    def updated(self, batch: Batch, codes: Array, past_weight: float) -> Self:
        """Return the view that has also learned from a batch of classes `codes`."""

    def widened(self, is_known: Array) -> Self:
        """Return the view with room for new classes, which `updated` then teaches it.

        `is_known` has an entry for each class to be, and marks the present ones.
        """


def spread(values: Array, is_known: Array, axis: int = 0) -> Array:
    """Insert zeros for new classes along the axis of the classes."""
    places = np.cumsum(is_known)[~is_known]
    return np.insert(values, places, 0, axis=axis)


def spread_list(items: list[Item], is_known: Array, blank: Item) -> list[Item]:
    """Insert `blank` for new classes in a list that has an item for each class."""
    known = iter(items)
    return [next(known) if flag else blank for flag in is_known]


class Learned(NamedTuple):
    """A new view, and its evidence on each sequence while its block is held out.

    A row of NaN leaves a sequence out of calibration.
    """

    view: View
    held_out: Array


Learner = Callable[[TrainingSet], Learned | None]
"""Fits a view, or returns None if that kind of view has nothing to say on the data."""


class Source(NamedTuple):
    """A kind of view, and the weight that usually makes a logit of its evidence."""

    learn: Learner
    weight: float
