"""Labels that come one a frame, and may be missing."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._input.containers import unwrapped

Unlabelled: TypeAlias = int | str | None
"""The label that means no label, as None and NaN always do; or "auto"."""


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


def _known(row: Any, unlabelled: Unlabelled) -> tuple[Array, Array]:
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
