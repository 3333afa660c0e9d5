"""What comes with X: the weights and labels of sequences, and the labels of frames."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import unwrapped
from skdiffusion._input.forms import computed

Unlabelled: TypeAlias = int | str | None
"""The label that means no label, as None and NaN always do; or "auto"."""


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


def class_codes(y: ArrayLike | None, data: Sequences) -> Array:
    """Return class numbers for a transformer's y; all zero if it holds no classes."""
    y = None if y is None else computed(y)
    if y is None or _is_one_a_frame(y):
        return np.zeros(len(data), dtype=int)
    labels = np.asarray(unwrapped(y)).ravel()
    if labels.dtype.kind == "f" and (labels % 1).any():
        return np.zeros(len(data), dtype=int)
    return np.asarray(np.unique(check_labels(y, data), return_inverse=True)[1])


def read_frame_labels(
    rows: Sequence[ArrayLike], unlabelled: Unlabelled = -1
) -> tuple[Array, Array]:
    """Return the classes and, for all rows in one, each frame's index among them.

    That is -1 for `unlabelled`, None and NaN, and for what NumPy makes of them in text.
    """
    masks, parts = zip(*(_known(row, unlabelled) for row in rows), strict=True)
    filled = [part for part in parts if part.size] or [np.zeros(0, dtype=np.int64)]
    if len({part.dtype.kind == "U" for part in filled}) > 1:
        raise ValueError("The labels must be all text or all numbers.")
    classes, known_codes = np.unique(np.concatenate(filled), return_inverse=True)
    is_known = np.concatenate(masks)
    codes = np.full(len(is_known), -1)
    codes[is_known] = known_codes
    return classes, codes


def choose_unlabelled(rows: Sequence[ArrayLike], unlabelled: Unlabelled) -> Unlabelled:
    """Resolve "auto" to -1; or, where -1 may be a class, to None if no frame has it.

    It may be one among signs (-1, 0 and 1), and beside other negative labels.
    """
    if not isinstance(unlabelled, Real | str | None):
        raise TypeError(f"unlabelled must be one label or None, got {unlabelled!r}.")
    if unlabelled != "auto":
        return unlabelled
    classes = read_frame_labels(rows)[0]
    names = {str(name) for name in classes}
    is_signed = any(name[:1] == "-" and name[1:].isdigit() for name in names)
    if not (is_signed or names - {"0"} == {"1"}):
        return -1
    if len(read_frame_labels(rows, None)[0]) > len(classes):
        raise ValueError(
            f"Beside the labels {classes}, -1 may be a class or mark frames that have "
            "no label. Pass unlabelled=None if it is a class, and else unlabelled=-1."
        )
    return None


def _known(row: ArrayLike, unlabelled: Unlabelled) -> tuple[Array, Array]:
    """Return which frames have a label, and those labels."""
    is_nullable = hasattr(getattr(row, "dtype", None), "na_value")
    labels = np.asarray(unwrapped(row), dtype=object if is_nullable else None)
    if labels.ndim != 1:
        raise ValueError(f"Expected one label a frame, got shape {labels.shape}.")
    is_known = ~np.ma.getmaskarray(row) if np.ma.isMaskedArray(row) else True
    is_known = np.full(len(labels), is_known)
    if labels.dtype.kind in "OT":
        # NaN does not equal itself, and pandas' NA does not say.
        is_known[is_known] = [
            x is not None and str(x == x) == "True" and x != unlabelled
            for x in labels[is_known]
        ]
        values = labels[is_known].tolist()
        types = set(map(type, values))
        if not any(
            all(issubclass(t, kind) for t in types) for kind in (str, Real | np.bool_)
        ):
            raise ValueError("The labels must be all text or all numbers.")
        labels = np.array(values)
    else:
        labels = labels[is_known]
    if labels.dtype.kind in "SU":
        labels = labels.astype(str)
        is_label = labels != "nan"
        is_label &= unlabelled is None or labels != str(unlabelled)
    else:
        is_label = labels == labels
        is_label &= not isinstance(unlabelled, Real) or labels != unlabelled
    is_known[is_known], labels = is_label, labels[is_label]
    if labels.dtype.kind != "f":
        return is_known, labels
    if not (np.isfinite(labels) & (labels == labels.round())).all():
        raise ValueError("Labels are text or whole numbers, and these are continuous.")
    return is_known, labels.astype(np.int64)
