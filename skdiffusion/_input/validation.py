"""From X, y and the weights, in any form that a user holds them, to `Sequences`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import (
    check_array,
    check_consistent_length,
    column_or_1d,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import usual_gap

_TRANSPOSE = "transpose the sequences with [x.T for x in X]."
_FEWEST_GAPS, _SUSPICIOUS_RATIO = 10, 8.0


def is_table(X: Any) -> bool:
    """Tell a plain table, whose rows are one-frame sequences, from sequences."""
    if isinstance(X, list | tuple):
        return len(X) > 0 and all(
            np.isscalar(row) or (_is_flat_list(row) and len(row) == len(X[0]))
            for row in X
        )
    if issparse(X) or hasattr(X, "columns"):
        return True
    X = np.asarray(X)
    if X.ndim == 1 and X.dtype == object:
        return len(X) > 0 and np.isscalar(X[0])
    return X.ndim <= 2


def is_pandas(value: Any) -> bool:
    """Tell whether this is a DataFrame or a Series, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def is_bag(X: Any) -> bool:
    """Tell whether this is a Dask bag, without importing Dask."""
    module = sys.modules.get("dask.bag")
    return module is not None and isinstance(X, module.Bag)


def check_sequences(
    estimator: BaseEstimator, X: Any, *, reset: bool, timed: bool = False
) -> Sequences:
    """Validate X, and its features against those that the estimator knows.

    Parameters
    ----------
    estimator : estimator
        Holds `n_features_in_` and `feature_names_in_`.
    X : sequences
        In any accepted form.
    reset : bool
        Whether to record the features, as `fit` does, or to compare them.
    timed : bool, default=False
        Whether to read each sequence's times from its index.

    Returns
    -------
    Sequences
        Its frames may be a view of X, and must not be written to.
    """
    if is_bag(X):
        raise TypeError(
            "Only the fit, partial_fit, score and score_samples of a density take a "
            "Dask bag. Pass X.compute()."
        )
    unlisted = isinstance(X, Mapping | str | set) or hasattr(X, "__next__")
    if unlisted and not issparse(X):  # One sparse format is a dict.
        raise TypeError(
            f"X must be a list of sequences, got {type(X).__name__}. Put the "
            "sequences in a list, in the order of their labels."
        )
    if is_table(X):
        if not reset and isinstance(X, list | tuple):
            _check_not_univariate(estimator, X[0])
        frames = validate_data(
            estimator, X, reset=reset, order="C", ensure_all_finite=False
        ).astype(np.float64, copy=False)
        if np.ma.is_masked(X):
            frames = np.ascontiguousarray(np.where(X.mask, np.nan, frames))
        if reset:
            vars(estimator).pop("_column_labels", None)
            vars(estimator).pop("_usual_gap", None)
        times = np.zeros(len(frames)) if timed else None
        data = Sequences.from_lengths(frames, np.ones(len(frames), np.int64), times)
        _check_finite(data)
        return data

    items = X if isinstance(X, list | tuple) else np.asanyarray(X)
    if len(items) == 0:
        raise ValueError("X holds no sequences; pass at least one.")
    data = _stack(items)
    _check_orientation(estimator, items, data, reset)
    _check_features(estimator, items, data.frames, reset)
    _check_finite(data)
    if timed:
        data = _with_times(data, items)
        _check_unit_of_time(estimator, data, reset)
    return data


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


def weighted(data: Sequences, sample_weight: ArrayLike | None) -> Sequences:
    """Attach the weights, and drop the sequences that count for nothing."""
    data = replace(data, weights=check_weights(sample_weight, len(data)))
    return data if data.weights.all() else data.take(np.flatnonzero(data.weights))


def check_labels(y: Any, data: Sequences) -> Array:
    """Return one class label a sequence."""
    if y is None:
        raise ValueError("The bank requires y to be passed, but the target y is None.")
    labels = column_or_1d(y, warn=True)
    if labels.dtype == object and not any(isinstance(own, str) for own in labels):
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


def check_observed(estimator: Any, maxima: Array, columns: Any) -> None:
    """Refuse a feature that is never seen; `columns` are the features' places in X."""
    unseen = np.isnan(maxima)
    if unseen.any():
        raise ValueError(
            f"Column {_name(estimator, columns[unseen.argmax()])} of X is NaN in every "
            "frame, so nothing can be learned about it. Drop it."
        )


def check_constant(estimator: Any, moved: Array, columns: Any) -> None:
    """Refuse further training if a feature that was constant has `moved`."""
    if moved.any():
        raise ValueError(
            f"Column {_name(estimator, columns[moved.argmax()])} of X was constant in "
            "the first fit, which fixed the model's scale, and now is not. Fit afresh "
            "on data in which it varies."
        )


def _name(estimator: Any, column: int) -> str:
    names = getattr(estimator, "feature_names_in_", None)
    return str(column) if names is None else repr(names[column])


def _is_flat_list(row: Any) -> bool:
    return isinstance(row, list | tuple) and (not row or np.isscalar(row[0]))


def _stack(items: Any) -> Sequences:
    if isinstance(items, np.ndarray) and items.ndim == 3:
        n_sequences, length, n_features = items.shape
        if length == 0:
            raise ValueError("Sequence 0 is empty; remove it, with its label.")
        frames = _as_frames(items.reshape(n_sequences * length, n_features), "X")
        return Sequences.from_lengths(
            np.ascontiguousarray(frames, dtype=np.float64), np.full(n_sequences, length)
        )
    arrays = [
        # Plain arrays, the usual case, cost three comparisons each.
        item
        if type(item) is np.ndarray and item.ndim == 2 and item.dtype.kind == "f"
        else _as_frames(item, f"Sequence {index}")
        for index, item in enumerate(items)
    ]
    lengths, widths = np.array([array.shape for array in arrays]).T
    if not lengths.all():
        raise ValueError(
            f"Sequence {np.argmin(lengths)} is empty; remove it, with its label."
        )
    if (widths != widths[0]).any():
        index = np.argmax(widths != widths[0])
        raise ValueError(
            f"Sequence {index} has {widths[index]} features, but sequence 0 has "
            f"{widths[0]}. Each must have shape (n_frames, n_features)."
            + (
                f" These look channels-first: {_TRANSPOSE}"
                if (lengths == lengths[0]).all()
                else ""
            )
        )
    frames = np.empty((lengths.sum(), widths[0]))
    return Sequences.from_lengths(np.concatenate(arrays, out=frames), lengths)


def _as_frames(item: Any, name: str) -> Array:
    """Return one sequence as a numeric array of shape (n_frames, n_features)."""
    if issparse(item):
        raise TypeError(f"{name} is sparse; convert it with .toarray().")
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise ValueError(f"{name} has frames of differing sizes.") from error
    if array.dtype == object:
        if is_pandas(item):
            array = np.where(np.asarray(item.isna()), np.nan, array)
        if all(
            value is None or isinstance(value, Real | np.bool_) for value in array.flat
        ):
            array = array.astype(np.float64)
    if array.dtype.kind not in "fiub":
        raise TypeError(
            f"{name} holds text or other values that are not real numbers. Drop or "
            "encode those columns; times belong in the index."
        )
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} has shape {array.shape}; it must be (n_frames, n_features)."
        )
    if np.ma.is_masked(item):
        array = np.where(item.mask, np.nan, array)
    return array[:, None] if array.ndim == 1 else array


def _check_not_univariate(estimator: Any, row: Any) -> None:
    is_long = _is_flat_list(row) and len(row) > 1
    if is_long and getattr(estimator, "n_features_in_", None) == 1:
        raise ValueError(
            f"X has {len(row)} features, but {type(estimator).__name__} is expecting 1 "
            "features as input. Flat lists of equal length are read as a table; for "
            "sequences of one feature, pass [np.array(x) for x in X]."
        )


def _check_orientation(
    estimator: Any, items: Any, data: Sequences, reset: bool
) -> None:
    length, n_features = data.offsets[1], data.frames.shape[1]
    if reset:
        if isinstance(items, np.ndarray) and n_features > max(10 * length, 64):
            warnings.warn(
                f"X has {n_features} features and {length} frames. If it is "
                f"channels-first, {_TRANSPOSE}",
                UserWarning,
                stacklevel=2,
            )
    elif n_features != getattr(estimator, "n_features_in_", n_features) == length:
        raise ValueError(
            f"X has {n_features} features, but {type(estimator).__name__} is expecting "
            f"{length} features as input. If it is channels-first, {_TRANSPOSE}"
        )


def _check_unit_of_time(estimator: Any, data: Sequences, reset: bool) -> None:
    gap = usual_gap(data) if len(data.frames) - len(data) >= _FEWEST_GAPS else None
    if reset:
        estimator._usual_gap = gap
    known = getattr(estimator, "_usual_gap", None)
    if gap and known and max(gap / known, known / gap) > _SUSPICIOUS_RATIO:
        warnings.warn(
            f"The frames of X are about {gap:.3g} apart, and those in fit were "
            f"{known:.3g}. Is the index in another unit, or was it reset? Datetimes "
            "and timedeltas count in seconds.",
            UserWarning,
            stacklevel=2,
        )


def _check_features(
    estimator: BaseEstimator, items: Any, frames: Array, reset: bool
) -> None:
    if frames.shape[1] == 0:
        raise ValueError("The sequences have no features; each needs at least one.")
    stacked = isinstance(items, np.ndarray) and items.ndim == 3
    named = [] if stacked else [x for x in enumerate(items) if hasattr(x[1], "columns")]
    is_nameless = not (reset or named or hasattr(estimator, "feature_names_in_"))
    if is_nameless and frames.shape[1] == getattr(estimator, "n_features_in_", None):
        return  # `validate_data` would take as long as scoring a short sequence
    first, example = named[0] if named else (0, frames)
    validate_data(estimator, example, reset=reset, skip_check_array=True)
    columns = list(getattr(example, "columns", ()))
    labels = list(map(str, columns))  # scikit-learn compares only names that are text
    if reset:
        estimator._column_labels = labels
    known = getattr(estimator, "_column_labels", None)
    if labels and known and labels != known:
        raise ValueError(
            "The feature names should match those that were passed during fit, in "
            f"order: {known}, not {labels}."
        )
    for index, item in named:
        if list(item.columns) != columns:
            raise ValueError(
                f"Sequence {index} has the columns {list(item.columns)}, but sequence "
                f"{first} has {columns}. The feature names should match, in order."
            )


def _check_finite(data: Sequences) -> None:
    if any(data.map(lambda chunk: np.isinf(chunk.frames).any())):
        row = int(np.isinf(data.frames).any(axis=1).argmax())
        raise ValueError(
            f"Sequence {data.id_of_frame(row)} contains infinity. Replace it, with NaN "
            "if the value is unknown."
        )


def _with_times(data: Sequences, items: Any) -> Sequences:
    with np.errstate(invalid="ignore"):  # Infinite times are refused below.
        times = np.concatenate([_elapsed(x, index) for index, x in enumerate(items)])
        rising = np.diff(times, prepend=0.0) > 0
    rising[data.starts] = True
    wrong = ~(rising & np.isfinite(times))
    if wrong.any():
        raise ValueError(
            f"The times of sequence {data.id_of_frame(int(wrong.argmax()))} repeat, go "
            "backwards or are missing. Sort its index and merge frames of equal time."
        )
    return replace(data, times=times)


def _elapsed(item: Any, index: int) -> Array:
    """Return the time since the first frame; seconds, for an index of dates."""
    if not is_pandas(item):
        raise ValueError(
            f'dt="index" reads times from a DataFrame\'s index, but sequence {index} '
            f"has type {type(item).__name__}. Did an earlier step drop the index?"
        )
    if item.index.dtype.kind in "mM":
        return np.asarray((item.index - item.index[0]).total_seconds())
    if item.index.dtype.kind not in "fiu":
        raise TypeError(
            f"The index of sequence {index} must hold numbers, datetimes or "
            f"timedeltas, got {item.index.dtype}."
        )
    if item.index.hasnans:
        return np.full(len(item), np.nan)
    # Integers are subtracted first: nanosecond counts do not fit a float.
    times = item.index.to_numpy(
        np.float64 if item.index.dtype.kind == "f" else np.int64
    )
    return (times - times[0]).astype(np.float64)
