"""The forms in which users hold sequences, and the mistakes that those invite.

A plain table is read as sequences of one frame, in which a model of time has nothing to
learn, and channels-first data as frames that are its channels.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.threads import LONG
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import (
    LARGEST_EXACT,
    Labelled,
    as_sequence,
    has_cases_in_index,
    is_missing,
    is_nested,
    is_pandas,
    is_xarray,
    oriented,
    unnested,
    unwrapped,
    without_na,
)

if TYPE_CHECKING:
    from dask.bag import Bag

Values = TypeVar("Values")

SequencesLike: TypeAlias = Iterable[ArrayLike] | ArrayLike
"""X: a list of arrays or DataFrames, a 3-D array, or a plain table."""

Items: TypeAlias = "list[Labelled | Array] | Array"
"""The sequences of an X that is no plain table, each as the user gave it."""

TRANSPOSE = (
    "put preprocessing.ChannelsFirst() first in a pipeline, or transpose the sequences "
    "with [x.T for x in X]."
)


# Rows, columns and entries. Estimators must fit the tables of scikit-learn's checks.
_SMALL_TABLE = (300, 30, 2000)
_FEWEST_FRAMES = 7  # a time series in the wrong layout has more than this
_ENOUGH_ENTRIES = 100_000  # to tell along which axis the data is smooth
_SMOOTHER = 0.75  # the ratio of mean steps that counts as such
_CONTINUOUS = 0.2  # the correlation of neighbours' signs; 0.3 for Gaussian values


class SequenceList(list["Labelled | Array"]):
    """What our transformers return: sequences whose layout is not in doubt.

    `FeatureUnion` hands its transformers' results to NumPy, which would take lists of
    equally long sequences for 3-D arrays, and join them along time. This list refuses.
    """

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Items, ...],
        kwargs: dict[str, object],
    ) -> object:
        is_across = function is np.concatenate and kwargs.get("axis") == 1
        if (is_across or function is np.hstack) and args and len(args[0]) > 1:
            raise ValueError(
                "Lists of sequences cannot be put side by side, as FeatureUnion does. "
                "Chain the transformers in a Pipeline, since DeltaFeatures and "
                "ClockFeatures keep their input, or use Framewise(FeatureUnion(...))."
            )
        return np.empty(0).__array_function__(function, (), args, kwargs)


class FramesFirst(np.ndarray):
    """A 3-D array that this library has cut, so that its layout is not in doubt."""


def frames_first(windows: Array) -> Array:
    """Mark windows that could be taken for channels-first data."""
    return windows.view(FramesFirst) if windows.shape[2] > windows.shape[1] else windows


def is_table(X: object) -> bool:
    """Tell a plain table, whose rows are one-frame sequences, from sequences."""
    if isinstance(X, list | tuple):
        if X and isinstance(X[0], np.ndarray):
            return False
        if X and _is_flat_list(X[0]) and any(isinstance(cell, str) for cell in X[0]):
            return False  # a sequence of words
        return len(X) > 0 and all(
            _is_cell(row) or (_is_flat_list(row) and len(row) == len(X[0])) for row in X
        )
    if is_bag(X):
        return False
    if issparse(X) or hasattr(X, "columns"):
        return not is_nested(X)
    if is_xarray(X):
        return bool(X.ndim <= 2)
    X = np.asarray(X)
    if X.ndim == 1 and X.dtype == object:
        return len(X) > 0 and _is_cell(X[0])
    return X.ndim <= 2


def require_sequences(X: object) -> None:
    """Refuse a collection that has no order, or that is not all there."""
    if is_bag(X):
        raise TypeError(
            "This method takes no Dask bag. Pass X.compute(), or call it on each "
            "partition by X.map_partitions."
        )
    unlisted = isinstance(X, Mapping | str | set) or hasattr(X, "__next__")
    if unlisted and not issparse(X):  # One sparse format is a dict.
        raise TypeError(
            f"X must be a list of sequences, got {type(X).__name__}. Put the "
            "sequences in a list, in the order of their labels."
        )


def sequences_in(X: object) -> Items | None:
    """Return the sequences as a list or an array; None for a plain table."""
    require_sequences(X)
    if is_table(X):
        return None
    if is_nested(X):
        return unnested(X)
    if is_xarray(X):
        X = list(oriented(X))
    items = list(X) if isinstance(X, list | tuple) else np.asanyarray(X)
    if len(items) == 0:
        raise ValueError("X holds no sequences; pass at least one.")
    if not _has_xarrays(items):
        return items
    return [as_sequence(x) if is_xarray(x) else x for x in items]


def dimensions_of(X: object, known: list[str]) -> list[str]:
    """Return the names of the frames' and the features' dimensions, if X has any.

    They must not be the `known` ones, or those of its first sequence, the other way.
    """
    if not (is_xarray(X) or isinstance(X, list | tuple)):
        return known
    items = [X] if is_xarray(X) else X if _has_xarrays(X) else ()
    for item in items:
        if is_xarray(item) and item.ndim > 1:
            dims = list(map(str, oriented(item).dims[-2:]))
            if dims == known[::-1]:
                raise ValueError(
                    f"X has frames and features along {dims}, where earlier sequences "
                    f"had {known}. Transpose it."
                )
            known = known or dims
    return known


def _has_xarrays(items: Iterable[object]) -> bool:
    xarray = sys.modules.get("xarray")
    if xarray is None or getattr(items, "ndim", 1) > 1:
        return False
    return any(issubclass(kind, xarray.DataArray) for kind in set(map(type, items)))


def is_bag(X: object) -> TypeGuard[Bag]:
    """Tell whether this is a Dask bag, without importing Dask."""
    module = sys.modules.get("dask.bag")
    return module is not None and isinstance(X, module.Bag)


def computed(values: Values) -> Values:
    """Return a Dask bag's items as a list, and anything else as it is."""
    return values.compute() if is_bag(values) else values


def _is_flat_list(row: object) -> bool:
    """Tell whether this is a list or a tuple of numbers."""
    return isinstance(row, list | tuple) and (not row or _is_cell(row[0]))


def _is_cell(value: object) -> bool:
    """Tell a single value, which may be missing, from a row or a sequence."""
    return np.isscalar(value) or is_missing(value)


def stack(items: Items, *, symbols: bool = False) -> Sequences:
    """Put the frames of a list of sequences, or of a 3-D array, below each other.

    With `symbols` the frames are objects, unless floats hold every value as it is.
    """
    if isinstance(items, np.ndarray) and items.ndim == 3:
        n_sequences, length, n_features = items.shape
        if length == 0:
            raise ValueError("Sequence 0 is empty; remove it, with its label.")
        rows = items.reshape(n_sequences * length, n_features)
        frames = _as_frames(rows, "X", symbols)
        frames = np.ascontiguousarray(
            frames, object if frames.dtype == object else float
        )
        return Sequences.from_lengths(frames, np.full(n_sequences, length))
    arrays = [
        # Plain arrays, the usual case, cost three comparisons each.
        item
        if type(item) is np.ndarray and item.ndim == 2 and item.dtype.kind == "f"
        else _as_frames(item, f"Sequence {index}", symbols)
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
                f" These look channels-first: {TRANSPOSE}"
                if (lengths == lengths[0]).all()
                else ""
            )
        )
    has_objects = symbols and any(array.dtype == object for array in arrays)
    if len(arrays) == 1 and lengths[0] > LONG and not has_objects:
        return Sequences.from_lengths(np.ascontiguousarray(arrays[0], float), lengths)
    frames = np.empty((lengths.sum(), widths[0]), object if has_objects else float)
    return Sequences.from_lengths(np.concatenate(arrays, out=frames), lengths)


def as_numbers(array: Array, name: str) -> Array:
    """Return an array of real numbers, with NaN for None, or refuse it."""
    if array.dtype == object and all(
        value is None or isinstance(value, Real | np.bool_) for value in array.flat
    ):
        return array.astype(np.float64)
    if array.dtype.kind not in "fiub":
        raise TypeError(
            f"{name} holds text or other values that are not real numbers. Drop or "
            "encode those columns, or model them with a CategoricalDensity; times "
            "belong in the index. If the text says which variable a row measures, "
            "pivot the table to one column a variable."
        )
    return array


def as_cells(item: object) -> Array:
    """Return values of any type as objects, unless floats can hold them as they are."""
    item = unwrapped(item)
    array = np.asarray(item)
    if array.dtype.kind in "fiu":
        is_large = (np.abs(array, dtype=np.float64) >= LARGEST_EXACT).any()
        if not (is_large or categorical_columns(item)):
            return array
    elif array.dtype.kind not in "bOSTU":
        return as_numbers(array, "X")
    # NumPy's own choice of a type would turn a NaN among text into "nan".
    cells = np.asarray(item.astype(object) if is_pandas(item) else item, dtype=object)
    return without_na(cells)


def categorical_columns(item: object) -> list[int]:
    """Return the positions of the columns that pandas holds as categories."""
    if not is_pandas(item):
        return []
    return [
        column
        for column, dtype in enumerate(item.dtypes if item.ndim > 1 else [item.dtype])
        if dtype == "category" or str(dtype).startswith("dictionary")
    ]


def _as_frames(item: Any, name: str, symbols: bool) -> Array:
    """Return one sequence as an array of shape (n_frames, n_features)."""
    if issparse(item):
        raise TypeError(f"{name} is sparse; convert it with .toarray().")
    item = unwrapped(item)
    try:
        if isinstance(item, list | tuple) and any(map(np.ma.isMaskedArray, item)):
            item = np.ma.stack(item)
        array = as_cells(item) if symbols else without_na(np.asarray(item))
    except ValueError as error:
        raise ValueError(f"{name} has frames of differing sizes.") from error
    if not symbols:
        array = as_numbers(array, name)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} has shape {array.shape}; it must be (n_frames, n_features)."
        )
    if np.ma.is_masked(item):
        array = np.where(item.mask, np.nan, array)
    return array[:, None] if array.ndim == 1 else array


def check_table(X: object, data: Sequences, y: object, *, needs_y: bool) -> None:
    """Refuse to fit a model of time to a plain table, unless it is small and shuffled.

    Rows that have labels may be sorted by them. With `needs_y`, rows without labels
    are refused in any order: noise that changes its level is a sequence too.
    """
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
