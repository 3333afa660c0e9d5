"""What comes with each sequence: its label and its weight."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import unwrapped
from skdiffusion._input.forms import computed


def check_weights(sample_weight: ArrayLike | None, n_sequences: int) -> Array:
    """Return one finite, non-negative weight a sequence, not all of them zero."""
    if sample_weight is None:
        return np.ones(n_sequences)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n_sequences, sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (n_sequences,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}; it needs one weight for each "
            f"of the {n_sequences} sequences."
        )
    if (weights < 0).any():
        raise ValueError(
            f"sample_weight is negative for sequence {np.argmax(weights < 0)}."
        )
    if not weights.any():
        raise ValueError("Every sample_weight is zero; at least one must be positive.")
    return weights


def as_counts(weights: Array, units: Array | float) -> Array:
    """Divide so that equal weights give exactly one, though their mean is rounded."""
    counts = weights / units
    return np.where(np.abs(counts - 1) < 1e-9, 1.0, counts)


def weighted(
    data: Sequences, sample_weight: ArrayLike | None, unit: float = 1.0
) -> Sequences:
    """Attach the weights in some unit, and drop the sequences of weight zero."""
    data = replace(
        data, weights=as_counts(check_weights(sample_weight, len(data)), unit)
    )
    return data if data.weights.all() else data.take(np.flatnonzero(data.weights))


def _is_one_a_frame(y: ArrayLike) -> bool:
    rows = y if isinstance(y, list | tuple) else np.atleast_1d(np.asarray(y))
    return len(rows) > 0 and np.size(rows[0]) > 1


def check_labels(y: ArrayLike | None, data: Sequences) -> Array:
    """Return one class label a sequence."""
    if y is None:
        raise ValueError("The bank requires y to be passed, but the target y is None.")
    y = computed(y)
    if _is_one_a_frame(y):
        raise ValueError(
            "y has several labels for a sequence, and the bank takes one. For a label "
            "a frame, use SequenceLabeler."
        )
    labels = column_or_1d(unwrapped(y), warn=True)
    if labels.dtype == object and not any(isinstance(x, str) for x in labels):
        labels = np.array(labels.tolist())
    is_mixed = labels.dtype == object and not all(isinstance(x, str) for x in labels)
    if is_mixed or (labels.dtype.kind == "f" and not np.isfinite(labels).all()):
        raise ValueError(
            "Input y contains NaN, infinity, None or labels of mixed type. Each "
            "sequence needs a label, and they must be all text or all numbers."
        )
    check_classification_targets(labels)
    check_consistent_length(data.ids, labels)
    return np.asarray(labels)


def class_codes(y: ArrayLike | None, data: Sequences) -> Array:
    """Return class numbers for a transformer's y; all zero if it holds no classes."""
    y = None if y is None else computed(y)
    if y is None or _is_one_a_frame(y):
        return np.zeros(len(data), dtype=int)
    labels = np.asarray(unwrapped(y)).ravel()
    if labels.dtype.kind == "f" and (labels % 1).any():
        return np.zeros(len(data), dtype=int)
    return np.asarray(np.unique(check_labels(y, data), return_inverse=True)[1])
