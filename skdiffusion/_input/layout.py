"""Telling when the axis of time is not where it would be read.

A plain table is read as sequences of one frame, in which a model of time has nothing to
learn, and channels-first data as frames that are its channels.
"""

from __future__ import annotations

import warnings

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import has_cases_in_index
from skdiffusion._input.forms import TRANSPOSE, SequencesLike, is_table

# Rows, columns and entries. Estimators must fit the tables of scikit-learn's checks.
_SMALL_TABLE = (300, 30, 2000)
_FEWEST_FRAMES = 7  # a time series in the wrong layout has more than this
_ENOUGH_ENTRIES = 100_000  # to tell along which axis the data is smooth
_SMOOTHER = 0.75  # the ratio of mean steps that counts as such
_CONTINUOUS = 0.2  # the correlation of neighbours' signs; 0.3 for Gaussian values


def check_table(
    X: SequencesLike, data: Sequences, y: object, *, needs_y: bool = False
) -> None:
    """Refuse to fit a model of time to a plain table, unless it is small and shuffled.

    Rows that have labels may be sorted by them. With `needs_y`, rows without labels
    are refused in any order: noise that changes its level is a sequence too.
    """
    if not is_table(X):
        return
    table = data.frames
    refuse_or_warn(
        refuse=bool(np.greater((*table.shape, table.size), _SMALL_TABLE).any())
        or has_cases_in_index(X)
        or (data.n_features > _FEWEST_FRAMES and _is_continuous(table, axis=1))
        or (y is None and (needs_y or _is_continuous(table, axis=0)))
    )


def refuse_or_warn(*, refuse: bool) -> None:
    """Say how a plain table is read, and how to pass what may have been meant."""
    message = "X is a plain table, whose rows count as sequences of one frame each"
    if not refuse:
        warnings.warn(
            f"{message}; for one sequence pass `[X]`. If the rows are sequences, give "
            "each the shape (n_frames, 1).",
            UserWarning,
            stacklevel=5,
        )
        return
    raise ValueError(
        f"{message}, and those show no course of time. For one sequence x, pass [x]. "
        "If each row is a sequence, give each the shape (n_frames, 1) by "
        "np.asarray(X)[:, :, None], or put preprocessing.ChannelsFirst() first in a "
        "pipeline, which also serves inside tools that need a table, such as "
        "BaggingClassifier. If the rows are the frames of several sequences, cut them "
        "with preprocessing.split_frames or split_table."
    )


class FramesFirst(np.ndarray):
    """A 3-D array that this library has cut, so that its layout is not in doubt."""


def frames_first(windows: Array) -> Array:
    """Mark windows that could be taken for channels-first data."""
    return windows.view(FramesFirst) if windows.shape[2] > windows.shape[1] else windows


def refuse_channels_first(data: Sequences) -> None:
    """Refuse sequences of one length whose features look like the course of time."""
    length, n_features = int(data.offsets[1]), data.n_features
    if n_features <= max(length, _FEWEST_FRAMES) or (data.lengths != length).any():
        return
    cases = data.frames.reshape(-1, length, n_features)
    cases = cases[:: 1 + cases.size // _ENOUGH_ENTRIES]
    # With one frame, the neighbours to compare with are the other sequences.
    by_frame = _roughness(cases, axis=1 if length > 1 else 0)
    by_feature = _roughness(cases, axis=2)
    is_wide = n_features > (max(10 * length, 64) if length > 1 else 20)
    if is_wide and length > 1 and by_frame < _SMOOTHER * by_feature:
        # Embeddings are alike from frame to frame, but so are nearby electrodes.
        is_wide = _is_continuous(cases.reshape(-1, n_features), axis=1)
    if is_wide or by_feature < _SMOOTHER * by_frame:
        raise ValueError(
            f"X has {n_features} features and {length} frames, and looks "
            f"channels-first: {TRANSPOSE} If its frames are that wide, name their "
            'columns: [pandas.DataFrame(x).add_prefix("x") for x in X].'
        )


def _roughness(cases: Array, axis: int) -> float:
    """Return half the mean step between neighbours, which cannot overflow."""
    steps = np.abs(np.diff(cases / 2, axis=axis))
    steps = steps[~np.isnan(steps)]
    return float((steps / steps.size).sum()) if steps.size else np.nan


def _is_continuous(table: Array, axis: int) -> bool:
    """Tell whether neighbours are related, by the sides of their columns' medians."""
    middle = (~np.isnan(table)).sum(axis=0, keepdims=True) // 2
    medians = np.take_along_axis(np.sort(table, axis=0), middle, axis=0)
    signs = 1.0 * (table > medians) - (table < medians)
    # With ties at the median, as among symbols, a column's signs lean to one side.
    signs -= signs.mean(axis=0)
    signs = np.moveaxis(signs / np.maximum(signs.std(axis=0), 1e-9), axis, 0)
    products = signs[1:] * signs[:-1]
    n_pairs = np.count_nonzero(products)
    # Two standard errors keep chance from deciding in a tiny table.
    return bool(abs(products.sum()) > _CONTINUOUS * n_pairs + 2 * np.sqrt(n_pairs))
