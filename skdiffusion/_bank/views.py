"""Sources of class scores. A bank has several, and a calibrator joins them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.targets import check_labels, weighted


@dataclass(frozen=True)
class Batch:
    """Validated sequences, and how to work on them.

    Attributes
    ----------
    X : sequences
        As the user gave them, for members from other libraries.
    data : Sequences
        The same, less any of weight zero.
    """

    X: SequencesLike
    data: Sequences
    n_jobs: int | None = None
    verbose: int = 0
    is_weighted: bool = False


def labelled(
    batch: Batch,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    classes: ArrayLike | None,
) -> tuple[Batch, Array, Array]:
    """Return the weighted batch, the sorted classes, and each sequence's code."""
    labels, data = check_labels(y, batch.data), weighted(batch.data, sample_weight)
    labels = labels[data.ids]
    classes = np.unique(labels if classes is None else classes)
    unknown = ~np.isin(labels, classes)
    if unknown.any():
        raise ValueError(f"y holds {labels[unknown][0]!r}, which is not in classes.")
    batch = replace(batch, data=data, is_weighted=sample_weight is not None)
    return batch, classes, np.searchsorted(classes, labels)


@dataclass(frozen=True)
class Lesson:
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
    """

    batch: Batch
    codes: Array
    n_classes: int
    blocks: Array
    seed: int


class View(Protocol):
    """One fitted way to look at the data."""

    def evidence(self, batch: Batch) -> Array:
        """Return a score for each sequence and class, for the calibrator to weigh."""

    def updated(self, batch: Batch, codes: Array, past_weight: float) -> Self:
        """Return the view that has also learned from a batch of classes `codes`."""


class Learned(NamedTuple):
    """A new view, and its evidence on each sequence while its block is held out."""

    view: View
    held_out: Array


Learner = Callable[[Lesson], Learned | None]
"""Fits a view, or returns None if that kind of view has nothing to say on the data."""
