"""Other libraries' containers, turned into arrays or into pandas objects.

narwhals reads the data frames that are not pandas'. xarray and sktime are built on
pandas, so their sequences become DataFrames, which hold both names and times.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import narwhals.stable.v2 as nw
import numpy as np

from skdiffusion._core.arrays import Array

if TYPE_CHECKING:
    import pandas
    from xarray import DataArray

Labelled: TypeAlias = "pandas.DataFrame | pandas.Series"
Foreign: TypeAlias = "nw.DataFrame[Any] | nw.Series[Any]"

LARGEST_EXACT = 2**53  # from here on, a float cannot tell whole numbers apart

_TIME_NAMES = {"time", "t", "timepoint", "timestep", "frame", "step", "lag", "window"}
_FEATURE_NAMES = {"feature", "channel", "variable", "sensor", "column"}


def is_pandas(value: object) -> TypeGuard[Labelled]:
    """Tell whether this is a DataFrame or a Series, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def is_xarray(value: object) -> TypeGuard[DataArray]:
    """Tell whether this is a DataArray, without importing xarray."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.DataArray)


def is_missing(value: object) -> bool:
    """Tell whether this is None, NaN or one of pandas' marks for a missing value."""
    pandas = sys.modules.get("pandas")
    if value is None or (pandas and (value is pandas.NA or value is pandas.NaT)):
        return True
    return isinstance(value, float | np.floating) and value != value


def foreign_frame(value: object) -> Foreign | None:
    """Wrap a frame or a column of polars, pyarrow and the like; None for all else."""
    if isinstance(value, np.ndarray | list | tuple) or is_pandas(value):
        return None
    wrapped = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame) and not hasattr(value, "__array__"):
        raise TypeError("A lazy frame has no rows yet; collect it first.")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def column_labels(table: object) -> list[Hashable]:
    """Return the labels of a data frame's columns; an array has none."""
    frame = foreign_frame(table)
    return list(getattr(table if frame is None else frame, "columns", ()))


def feature_names(frame: object) -> list[Hashable]:
    """Return the labels of the entries of one frame, if it has any."""
    if is_xarray(frame):
        names = _names(frame, frame.dims[-1]) if frame.ndim else None
        return [] if names is None else list(names)
    return list(frame.keys()) if hasattr(frame, "keys") else column_labels(frame)


def unwrapped(value: Any) -> Any:
    """Return a foreign frame or a nullable column as an array; all else as it is."""
    plain = getattr(getattr(value, "dtype", None), "numpy_dtype", None)
    if plain is not None and plain.kind in "biu" and not value.isna().any():
        return value.to_numpy(plain)  # scikit-learn would make floats of these
    frame = foreign_frame(value)
    if frame is None:
        return value
    if isinstance(frame, nw.Series):
        return _values(frame)
    columns = [_values(frame.get_column(name)) for name in frame.columns]
    if not columns:
        return np.empty((len(frame), 0))
    are_alike = len({column.dtype for column in columns}) == 1
    if not (are_alike or all(map(_fits_floats, columns))):
        columns = [column.astype(object) for column in columns]
    return np.column_stack(columns)


def without_na(array: Array) -> Array:
    """Put NaN in place of `pandas.NA`, which is neither a number nor true or false."""
    pandas = sys.modules.get("pandas")
    if pandas is None or array.dtype != object:
        return array
    return np.where(pandas.isna(array), np.nan, array)


def plain_column(column: pandas.Index | pandas.Series | nw.Series[Any]) -> pandas.Index:
    """Return a column of any library as a pandas index of an ordinary type."""
    import pandas

    if isinstance(column, pandas.Index | pandas.Series):
        if column.dtype == np.float16:  # An index cannot hold these.
            column = column.astype(np.float64)
        if not isinstance(column.dtype, pandas.ArrowDtype):
            needs_no_mask = hasattr(column.dtype, "numpy_dtype") and not column.hasnans
            dtype = column.dtype.numpy_dtype if needs_no_mask else None
            return pandas.Index(column, dtype=dtype)
        import pyarrow

        chunks = pyarrow.table({"": pyarrow.array(column.array)})
        return plain_column(nw.from_native(chunks)[""]).rename(column.name)
    is_time = column.dtype in (nw.Date, nw.Datetime, nw.Duration)
    values = column.to_numpy() if is_time else _values(column)
    index = plain_column(pandas.Series(values, name=column.name).infer_objects())
    if zone := getattr(column.dtype, "time_zone", None):
        return index.tz_localize("UTC").tz_convert(zone)
    return index.astype("category") if column.dtype == nw.Categorical else index


def _values(column: nw.Series[Any]) -> Array:
    """Return numbers with NaN for null, or else objects with None."""
    if column.dtype == nw.Decimal:
        column = column.cast(nw.Float64)
    if column.dtype.is_numeric():
        values: Array = column.to_numpy()
        if _fits_floats(values) or not column.null_count():
            return values if column.dtype.is_integer() else values.astype(np.float64)
    # Not `to_numpy`: for a null in a dictionary, pyarrow's gives one of the categories.
    return np.fromiter(column.to_list(), object)


def _fits_floats(values: Array) -> bool:
    if values.dtype.kind not in "fiu":
        return False
    sizes = np.abs(values, dtype=np.float64)
    return not ((sizes >= LARGEST_EXACT) & (sizes < np.inf)).any()


def is_nested(X: object) -> bool:
    """Tell whether this is sktime's DataFrame with a whole series in each cell."""
    if not (is_pandas(X) and X.ndim == 2 and len(X)):
        return False
    (objects,) = np.nonzero(X.dtypes.to_numpy() == np.dtype(object))
    return any(np.ndim(X.iat[0, column]) == 1 for column in objects)


def unnested(X: pandas.DataFrame) -> list[pandas.DataFrame]:
    """Return a DataFrame for each row; Series are aligned, and scalars repeated."""
    import pandas

    cases = []
    for index, row in enumerate(X.to_numpy()):
        try:
            case = pandas.DataFrame(dict(enumerate(row)))
        except ValueError as error:
            raise ValueError(
                f"The cells in row {index} of the nested DataFrame do not line up "
                f"({error}). Give them one length, or make each a Series of its times."
            ) from error
        cases.append(case.set_axis(X.columns, axis=1))
    return cases


def has_cases_in_index(X: object) -> TypeGuard[Labelled]:
    """Tell whether this is a long table with a MultiIndex of cases and times."""
    if not (is_pandas(X) and X.index.nlevels > 1):
        return False
    return bool(X.index.droplevel(-1).has_duplicates)


def oriented(array: DataArray, *, swap: bool = False) -> DataArray:
    """Put a DataArray's frames before its features; `swap` decides if no label does."""
    if array.ndim < 2:
        return array
    *cases, rows, columns = (_likeness_to_time(array, dim) for dim in array.dims)
    if cases and (cases[0] < -1 or (cases[0] > 0 and max(rows, columns) <= 0)):
        raise ValueError(
            f"X has the dimensions {array.dims}, and the first must run over the "
            "sequences. Transpose it to (sequences, frames, features), or rename it."
        )
    if rows > columns or (rows == columns and not swap):
        return array
    return array.transpose(..., array.dims[-1], array.dims[-2])


def as_sequence(item: object, *, swap: bool = False) -> Labelled | Array:
    """Return one sequence as an array, or as a data frame that keeps its labels."""
    if is_xarray(item):
        return from_xarray(oriented(item, swap=swap))
    is_labelled = is_pandas(item) or foreign_frame(item) is not None
    return item if is_labelled else np.asanyarray(item)


def from_xarray(array: DataArray) -> Labelled | Array:
    """Return rows by columns as a pandas object, or as an array if it has no labels."""
    if array.ndim not in (1, 2):
        return array.to_numpy()
    times = _times(array, array.dims[0])
    names = _names(array, array.dims[1]) if array.ndim == 2 else None
    if times is None and names is None:
        return array.to_numpy()
    import pandas

    if array.ndim == 1:
        return pandas.Series(array.to_numpy(), times, name=array.name)
    return pandas.DataFrame(array.to_numpy(), times, names)


def _coordinates(array: DataArray, dim: Hashable) -> tuple[list[DataArray], ...]:
    """Return a dimension's own coordinate, if any, and others that could stand in.

    One that repeats, as units or the days of a session do, only describes the entries.
    """
    along = [each for each in array.coords.values() if each.dims == (dim,)]
    others = [each for each in along if each.name != dim and each.to_index().is_unique]
    return [each for each in along if each.name == dim], others


def _names(array: DataArray, dim: Hashable) -> pandas.Index | None:
    """Return the labels of the features: the dimension's own, or else other text."""
    own, others = _coordinates(array, dim)
    found = own + [each for each in others if each.dtype.kind in "OSTU"]
    return found[0].to_index() if found else None


def _times(array: DataArray, dim: Hashable) -> pandas.Index | None:
    """Return the index of the frames: dates, what is called time, or its own labels."""
    own, others = _coordinates(array, dim)
    dates = [each for each in own + others if each.dtype.kind in "mM"]
    found = dates + [each for each in own + others if _word(each.name) == "time"] + own
    return found[0].to_index() if found else None


def _likeness_to_time(array: DataArray, dim: Hashable) -> int:
    """Return 2 or -2 for the name of time or of features, or else 1 or -1 by labels."""
    if _word(dim) in _TIME_NAMES | _FEATURE_NAMES:
        return 2 if _word(dim) in _TIME_NAMES else -2
    kind = array[dim].dtype.kind
    return 1 if kind in "mM" else -1 if kind in "OSTU" else 0


def _word(name: object) -> str:
    return str(name).lower().removeprefix("n_").removesuffix("s")
