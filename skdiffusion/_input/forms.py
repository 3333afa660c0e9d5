"""The forms in which users hold sequences, and how they are stacked."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.threads import LONG
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import (
    LARGEST_EXACT,
    from_xarray,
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

SequencesLike: TypeAlias = Iterable[ArrayLike] | ArrayLike
"""X: a list of arrays or DataFrames, a 3-D array, or a plain table."""

TRANSPOSE = (
    "put preprocessing.ChannelsFirst() first in a pipeline, or transpose the sequences "
    "with [x.T for x in X]."
)


class SequenceList(list[Any]):
    """What our transformers return: sequences whose layout is not in doubt.

    `FeatureUnion` hands its transformers' results to NumPy, which would take lists of
    equally long sequences for 3-D arrays, and join them along time. This list refuses.
    """

    def __array_function__(
        self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        is_across = function is np.concatenate and kwargs.get("axis") == 1
        if (is_across or function is np.hstack) and args and len(args[0]) > 1:
            raise ValueError(
                "Lists of sequences cannot be put side by side, as FeatureUnion does. "
                "Chain the transformers in a Pipeline, since DeltaFeatures and "
                "ClockFeatures keep their input, or use Framewise(FeatureUnion(...))."
            )
        return np.empty(0).__array_function__(function, (), args, kwargs)


def is_table(X: Any) -> bool:
    """Tell a plain table, whose rows are one-frame sequences, from sequences."""
    if isinstance(X, list | tuple):
        if X and isinstance(X[0], np.ndarray):
            return False
        if X and is_flat_list(X[0]) and any(isinstance(cell, str) for cell in X[0]):
            return False  # a sequence of words
        return len(X) > 0 and all(
            _is_cell(row) or (is_flat_list(row) and len(row) == len(X[0])) for row in X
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


def require_sequences(X: Any) -> None:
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


def sequences_in(X: Any) -> Any:
    """Return the sequences as a list, a tuple or an array; None for a plain table."""
    require_sequences(X)
    if is_table(X):
        return None
    if is_nested(X):
        return unnested(X)
    items = _listed(X)
    if len(items) == 0:
        raise ValueError("X holds no sequences; pass at least one.")
    if not _has_xarrays(items):
        return items
    return [from_xarray(oriented(x)) if is_xarray(x) else x for x in items]


def dimensions_of(X: Any, known: list[str]) -> list[str]:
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


def _listed(X: Any) -> Any:
    if is_xarray(X):
        return list(oriented(X))
    if isinstance(X, list | tuple):
        return X
    return np.asanyarray(X)


def _has_xarrays(items: Any) -> bool:
    xarray = sys.modules.get("xarray")
    if xarray is None or getattr(items, "ndim", 1) > 1:
        return False
    return any(issubclass(kind, xarray.DataArray) for kind in set(map(type, items)))


def is_bag(X: object) -> TypeGuard[Bag]:
    """Tell whether this is a Dask bag, without importing Dask."""
    module = sys.modules.get("dask.bag")
    return module is not None and isinstance(X, module.Bag)


def computed(values: Any) -> Any:
    """Return a Dask bag's items as a list, and anything else as it is."""
    return values.compute() if is_bag(values) else values


def is_flat_list(row: object) -> bool:
    """Tell whether this is a list or a tuple of numbers."""
    return isinstance(row, list | tuple) and (not row or _is_cell(row[0]))


def _is_cell(value: object) -> bool:
    """Tell a single value, which may be missing, from a row or a sequence."""
    missing = getattr(sys.modules.get("pandas"), "NA", None)
    return np.isscalar(value) or value is None or value is missing


def stack(items: Any, *, symbols: bool = False) -> Sequences:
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


def as_cells(item: Any) -> Array:
    """Return values of any type as objects, unless floats can hold them as they are."""
    item = unwrapped(item)
    array = np.asarray(item)
    if array.dtype.kind in "fiu":
        is_large = (np.abs(array, dtype=np.float64) >= LARGEST_EXACT).any()
        if not (is_large or _has_categories(item)):
            return array
    elif array.dtype.kind not in "bOSTU":
        return as_numbers(array, "X")
    # NumPy's own choice of a type would turn a NaN among text into "nan".
    cells = np.asarray(item.astype(object) if is_pandas(item) else item, dtype=object)
    return without_na(cells)


def _has_categories(item: Any) -> bool:
    if not is_pandas(item):
        return False
    return any(
        dtype == "category" or str(dtype).startswith("dictionary")
        for dtype in (item.dtypes if item.ndim > 1 else [item.dtype])
    )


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
