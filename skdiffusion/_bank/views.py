"""Sources of class scores. A bank has several, and a calibrator joins them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol, Self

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


class View(Protocol):
    """One fitted way to look at the data."""

    def evidence(self, batch: Batch) -> Array:
        """Return a score for each sequence and class, for the calibrator to weigh."""

    def updated(self, batch: Batch, codes: Array, past_weight: float) -> Self:
        """Return the view that has also learned from a batch of classes `codes`."""
