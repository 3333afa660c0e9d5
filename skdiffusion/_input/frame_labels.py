"""Labels that come one a frame, and may be missing."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._input.containers import unwrapped


def read_frame_labels(rows: Sequence[ArrayLike]) -> tuple[Array, Array]:
    """Return the classes and, for all rows in one, each frame's index among them.

    That is -1 for -1, None and NaN, and for what NumPy makes of -1 and NaN among text.
    """
    masks, parts = zip(*map(_known, rows), strict=True)
    filled = [part for part in parts if part.size] or [np.zeros(0, dtype=np.int64)]
    if len({part.dtype.kind == "U" for part in filled}) > 1:
        raise ValueError("The labels must be all text or all numbers.")
    classes, known_codes = np.unique(np.concatenate(filled), return_inverse=True)
    is_known = np.concatenate(masks)
    codes = np.full(len(is_known), -1)
    codes[is_known] = known_codes
    return classes, codes


def _known(row: ArrayLike) -> tuple[Array, Array]:
    """Return which frames have a label, and those labels."""
    labels = np.asarray(unwrapped(row))
    if labels.ndim != 1:
        raise ValueError(f"Expected one label a frame, got shape {labels.shape}.")
    is_known = ~np.ma.getmaskarray(row) if np.ma.isMaskedArray(row) else True
    if hasattr(row, "isna"):
        is_known = ~np.asarray(row.isna())
    is_known = np.full(len(labels), is_known)
    if labels.dtype.kind in "OT":
        is_known[is_known] = [
            x is not None and x == x and x != -1 for x in labels[is_known]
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
        is_label = ~np.isin(labels, ["-1", "nan"])
    else:
        is_label = (labels == labels) & (labels != -1)
    is_known[is_known], labels = is_label, labels[is_label]
    if labels.dtype.kind != "f":
        return is_known, labels
    if not (np.isfinite(labels) & (labels == labels.round())).all():
        raise ValueError("Labels are text or whole numbers, and these are continuous.")
    return is_known, labels.astype(np.int64)
