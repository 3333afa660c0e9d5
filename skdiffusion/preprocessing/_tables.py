"""From long tables to sequences, and between intervals and the labels of frames."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Hashable, Mapping
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._input.arguments import check_integer
from skdiffusion._input.containers import (
    Labelled,
    as_sequence,
    foreign_frame,
    is_pandas,
    plain_column,
    unwrapped,
    without_na,
)
from skdiffusion._input.targets import Unlabelled, choose_unlabelled, read_frame_labels
from skdiffusion._input.times import is_dated

if TYPE_CHECKING:
    from pandas import DataFrame, Index

_ROW_NUMBERS = r"Unnamed: \d+|index|level_\d+"  # from read_csv and reset_index
_INTERVAL_COLUMNS = ("starts", "stops", "labels")


def split_frames(frames: Labelled | ArrayLike, lengths: ArrayLike) -> list[Labelled]:
    """Cut stacked frames, as hmmlearn takes them, into sequences.

    Parameters
    ----------
    frames : array-like or DataFrame of shape (n_frames, n_features) or (n_frames,)
        The frames of all sequences, one below the other.
    lengths : array-like of int of shape (n_sequences,)
        The number of frames in each sequence.

    Returns
    -------
    list of ndarray or DataFrame
        Views of `frames`. Data frames keep their labels.

    Examples
    --------
    >>> from skdiffusion.preprocessing import split_frames
    >>> [x.shape for x in split_frames([[0.0], [1.0], [2.0]], [2, 1])]
    [(2, 1), (1, 1)]
    """
    frames = as_sequence(frames)
    if getattr(frames, "ndim", 2) not in (1, 2):
        raise ValueError(
            f"frames has shape {frames.shape}; it must be (n_frames, n_features)."
        )
    sizes = np.asarray(lengths)
    is_flat = sizes.ndim == 1 and sizes.size and sizes.dtype.kind in "iuf"
    if not (is_flat and ((sizes >= 1) & (sizes == np.floor(sizes))).all()):
        raise ValueError("lengths must be a list of positive whole numbers.")
    total = sizes.sum(dtype=np.float64)
    if total != len(frames):
        raise ValueError(
            f"lengths sum to {total:.0f}, but there are {len(frames)} frames."
        )
    rows = frames.iloc if is_pandas(frames) else frames
    edges = [0, *sizes.astype(np.int64).cumsum().tolist()]
    return [rows[start:stop] for start, stop in pairwise(edges)]


def split_table(
    table: DataFrame,
    *,
    id_column: Hashable | list[Hashable],
    time_column: Hashable | None = None,
    target_column: Hashable | None = None,
    group_column: Hashable | None = None,
    feature_columns: list[Hashable] | None = None,
) -> Bunch:
    """Cut a long table, with one row a frame, into sequences.

    Parameters
    ----------
    table : DataFrame
        Of pandas, polars, pyarrow or another library that narwhals reads. It is not
        changed. A named level of a pandas index can serve as a column.
    id_column : column name or list of them
        What tells the sequences apart. They come out in the order of their ids, in
        which a number within text counts as a number: "s2" is before "s10".
    time_column : column name, default=None
        Numbers, datetimes or timedeltas. They order the frames, and become each
        sequence's index, where `dt` finds them. None keeps the rows' order, and the
        table's index.
    target_column : column name, default=None
        The label of each sequence or, if it changes within any, of each frame. Only a
        frame's label may be missing.
    group_column : column name, default=None
        The subject, which must be constant within a sequence.
    feature_columns : list of column names, default=None
        None means all other columns. Text counts as symbols, and is refused if it
        is constant within every sequence, as a label is.

    Returns
    -------
    Bunch
        ``data`` is a list of pandas DataFrames. ``ids``, ``target`` and ``groups`` have
        one entry a sequence; the last two are None without their columns. Labels of
        frames are an array for each sequence, as `SequenceLabeler` takes them.

    Examples
    --------
    >>> import pandas as pd
    >>> from skdiffusion.preprocessing import split_table
    >>> table = pd.DataFrame({"take": [2, 1, 1], "t": [0, 5, 3], "x": [7.0, 8.0, 9.0]})
    >>> data = split_table(table, id_column="take", time_column="t")
    >>> data.ids.tolist(), data.data[0]["x"].to_dict()
    ([1, 2], {3: 9.0, 5: 8.0})
    """
    table = _as_pandas(table)
    keys = _listed(id_column)
    others = time_column, target_column, group_column
    roles = keys + [name for name in others if name is not None]
    columns = {name: _column(table, name) for name in roles}
    for name in (*keys, time_column, group_column):
        if name is not None:
            _require_known(columns[name], name)
    if not (keys and len(table)):
        raise ValueError("The table needs at least one row, and one id_column.")
    features = _features(table, feature_columns, roles)

    ranks = [_ranks(columns[name]) for name in keys]
    clock = [] if time_column is None else [_clock(columns[time_column])]
    order = np.lexsort([*clock, *reversed(ranks)])
    is_first = np.abs(np.diff(np.array(ranks)[:, order], prepend=-1)).sum(axis=0) > 0
    starts = np.flatnonzero(is_first)
    parts = [columns[name].to_numpy()[order[starts]] for name in keys]
    ids = parts[0] if len(keys) == 1 else np.fromiter(zip(*parts, strict=True), object)
    owners = is_first.cumsum() - 1

    def changes(name: Hashable) -> Array:
        """Return the sequences in which a column has several known values."""
        codes = columns[name].factorize()[0][order]
        highest = np.maximum.reduceat(codes, starts)[owners]
        return np.asarray(owners[(codes != highest) & (codes >= 0)])

    def values(name: Hashable) -> Array:
        return np.asarray(columns[name].infer_objects().to_numpy()[order])

    target: Array | list[Array] | None = None
    groups = None
    if group_column is not None:
        if (changing := changes(group_column)).size:
            raise ValueError(
                f"Column {group_column!r} changes within sequence {ids[changing[0]]}. "
                "If ids repeat across subjects, pass a list as id_column."
            )
        groups = values(group_column)[starts]
    if clock and (repeats := (np.diff(clock[0][order]) == 0) & ~is_first[1:]).any():
        first = int(repeats.argmax())
        raise ValueError(
            f"Sequence {ids[owners[first]]} has two rows at one time: rows "
            f"{order[first]} and {order[first + 1]} of the table, at "
            f"{columns[time_column][order[first]]}. "
            + _mend_repeats(features.iloc[order], repeats, roles)
        )
    if target_column is not None and changes(target_column).size:
        target = np.split(without_na(values(target_column)), starts[1:])
    elif target_column is not None:
        _require_known(columns[target_column], target_column)
        target = values(target_column)[starts]
    features = features.iloc[order]
    if feature_columns is None:
        _refuse_notes(features, starts[owners])
    if time_column is not None:
        features = features.set_axis(columns[time_column][order])
    data = split_frames(features, np.bincount(owners))
    return Bunch(data=data, target=target, groups=groups, ids=ids)


def _mend_repeats(features: DataFrame, repeats: Array, roles: list[Hashable]) -> str:
    """Say how to give each time one row; `repeats` marks those that the next shares."""
    for name, column in features.items():
        codes = column.factorize()[0]
        rest = [other for other in features.columns if other != name]
        # The name of a variable recurs, and tells the rows of one time apart.
        is_name = column.dtype.kind != "f" and 2 * (codes.max() + 1) <= len(codes)
        if is_name and rest and (np.diff(codes)[repeats] != 0).mean() > 0.5:
            return (
                f"If {name!r} says what each row measures, give each variable a "
                f"column: table.pivot_table(index={roles}, columns={name!r}, values="
                f"{rest[0] if len(rest) == 1 else rest!r}).reset_index(). If not, "
                "merge such rows, or pass a list as id_column."
            )
    return (
        f"Merge such rows, as by table.groupby({roles}, as_index=False).mean(). If "
        "they are of two sequences, pass a list as id_column; if the clock is coarser "
        "than the frames, leave time_column out."
    )


def _as_pandas(table: object) -> DataFrame:
    if is_pandas(table) and table.ndim == 2:
        return table
    frame = foreign_frame(table)
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            "table must be a pandas DataFrame, or one of polars or pyarrow, got "
            f"{type(table).__name__}."
        )
    import pandas

    return pandas.DataFrame({name: plain_column(frame[name]) for name in frame.columns})


def _listed(names: Any) -> list[Hashable]:
    return list(names) if np.ndim(names) and not isinstance(names, tuple) else [names]


def _column(table: DataFrame, name: Hashable) -> Index:
    """Return a column, or a level of the index, as an index."""
    count = list(table.columns).count(name)
    if count == 1:
        return plain_column(table[name])
    if count == 0 and name is not None and name in table.index.names:
        return plain_column(table.index.get_level_values(name))
    raise ValueError(
        f"The table needs one column {name!r}, and has {list(table.columns)}."
    )


def _require_known(column: Index, name: Hashable) -> None:
    if column.hasnans:
        raise ValueError(
            f"Column {name!r} is missing in row {column.isna().argmax()} of the table. "
            "Fill it in, or drop such rows."
        )


def _features(
    table: DataFrame, chosen: list[Hashable] | None, roles: list[Hashable]
) -> DataFrame:
    rest = [name for name in table.columns if name not in roles]
    names = rest if chosen is None else _listed(chosen)
    columns = {name: _column(table, name) for name in names}
    for name, column in columns.items():
        if chosen is None and re.fullmatch(_ROW_NUMBERS, str(name)):
            raise ValueError(
                f"Column {name!r} looks like row numbers, which can give the labels "
                "away. Drop it, or name the features in feature_columns."
            )
        if column.dropna().infer_objects().dtype.kind not in "fiubOU":
            raise TypeError(
                f"Column {name!r} does not hold numbers or symbols. Convert it, or "
                "name the others in feature_columns."
            )
    if not names:
        raise ValueError("No column of the table is left to be a feature.")
    return type(table)(columns).set_axis(table.index)


def _refuse_notes(features: DataFrame, firsts: Array) -> None:
    """Refuse text that is constant in each sequence: a label or a note, not symbols."""
    for name, column in features.items():
        if column.dropna().infer_objects().dtype.kind in "fiub":
            continue
        codes = column.factorize()[0]
        if (codes == codes[firsts]).all():
            raise TypeError(
                f"Column {name!r} does not hold numbers, and changes within no "
                "sequence. Drop it, or name the features in feature_columns."
            )


def _ranks(column: Index) -> Array:
    """Return the place of each id in their natural order."""
    codes, unique = column.factorize()
    values = unique.tolist()
    if column.dtype.kind == "O":
        values = [(_natural(str(value)), repr(value)) for value in values]
    return np.argsort(sorted(range(len(values)), key=values.__getitem__))[codes]


def _natural(text: str) -> tuple[str | float, ...]:
    if re.fullmatch(r"-?\d+(\.\d*)?", text):
        return "", float(text)
    parts = re.split(r"(\d+)", text)
    return tuple(int(part) if place % 2 else part for place, part in enumerate(parts))


def _clock(column: Index) -> Array:
    if column.dtype.kind not in "fiumM" and not is_dated(column[0]):
        raise TypeError(
            f"Column {column.name!r} holds {column.dtype}, not times. Convert it with "
            "pandas.to_datetime, to_timedelta or to_numeric."
        )
    return np.asarray(column.factorize(sort=True)[0])


def intervals_to_labels(
    intervals: Mapping[str, ArrayLike] | ArrayLike, frames: int | ArrayLike
) -> Array:
    """Give each frame of one recording the label of the interval that it lies in.

    Parameters
    ----------
    intervals : DataFrame, mapping, or list of (start, stop, label)
        A table of any library, a mapping or each record of a list has the names
        "starts", "stops" and "labels", or the same in the singular. An interval
        includes its start and not its stop.
    frames : int or array-like of shape (n_frames,)
        The number of frames, if the intervals count frames. Or else the ascending time
        of each frame, such as a DataFrame's index, in the intervals' unit.

    Returns
    -------
    ndarray of shape (n_frames,)
        Outside every interval, -1 among numbers and None among text.

    Examples
    --------
    >>> from skdiffusion.preprocessing import intervals_to_labels
    >>> intervals_to_labels([(0, 2, "sit"), (3, 5, "walk")], 5).tolist()
    ['sit', 'sit', None, 'walk', 'walk']
    """
    starts, stops, labels = _interval_columns(intervals)
    if isinstance(frames, Integral):
        check_integer(frames, "frames", minimum=0)
        frames = np.arange(int(frames))
    times = _times(frames)
    if times.ndim != 1 or not (times[1:] >= times[:-1]).all():
        raise ValueError("frames must be a number of frames, or their ascending times.")
    classes, codes = read_frame_labels([labels])
    found = np.full(len(times), -1)
    for index, (start, stop, code) in enumerate(zip(starts, stops, codes, strict=True)):
        if not start <= stop:
            raise ValueError(f"Interval {index} runs from {start} to {stop}.")
        try:
            inside = found[bisect_left(times, start) : bisect_left(times, stop)]
        except TypeError as error:
            raise TypeError(
                f"Interval {index} starts at {start!r}, and the frames' times are like "
                f"{times[0]!r}. Give both as numbers, or both as dates, not as text."
            ) from error
        if code < 0:
            continue
        if ((inside >= 0) & (inside != code)).any():
            raise ValueError(f"Interval {index} overlaps one with another label.")
        inside[:] = code
    names = [*classes.tolist(), None if classes.dtype.kind == "U" else -1]
    return np.array(names)[found]


def labels_to_intervals(labels: ArrayLike, *, unlabelled: Unlabelled = "auto") -> Bunch:
    """Find the runs of equal labels in one recording.

    Parameters
    ----------
    labels : array-like of shape (n_frames,)
        With None, NaN or `unlabelled` where a frame has none. Those are in no interval.
    unlabelled : "auto", label or None, default="auto"
        As in `SequenceLabeler`.

    Returns
    -------
    Bunch
        The `starts`, `stops` and `labels` of the intervals, in frames. A stop is the
        first frame after its interval. ``pandas.DataFrame`` makes a table of it.

    Examples
    --------
    >>> from skdiffusion.preprocessing import labels_to_intervals
    >>> labels_to_intervals([7, 7, -1, 4])
    {'starts': array([0, 3]), 'stops': array([2, 4]), 'labels': array([7, 4])}
    """
    unlabelled = choose_unlabelled([labels], unlabelled)
    classes, codes = read_frame_labels([labels], unlabelled)
    edges = np.flatnonzero(np.diff(codes, prepend=-1, append=-1))
    is_labelled = codes[edges[:-1]] >= 0
    starts, stops = edges[:-1][is_labelled], edges[1:][is_labelled]
    return Bunch(starts=starts, stops=stops, labels=classes[codes[starts]])


def _interval_columns(intervals: Any) -> list[Array]:
    """Return the starts, the stops and the labels: by name, if there are names."""
    table = _by_name(intervals)
    for names in (
        _INTERVAL_COLUMNS,
        [name.removesuffix("s") for name in _INTERVAL_COLUMNS],
    ):
        if all(name in table for name in names):
            starts, stops, labels = (table[name] for name in names)
            return [_times(starts), _times(stops), labels]
    # Named tuples with other names are still tuples.
    if table and not (isinstance(intervals, list) and isinstance(intervals[0], tuple)):
        raise ValueError(
            f"intervals needs the columns {_INTERVAL_COLUMNS}, not {list(table)}."
        )
    rows = np.array(intervals, dtype=object)
    if rows.size and rows.shape[1:] != (3,):
        raise ValueError("Each interval must be a (start, stop, label).")
    return list(rows.reshape(-1, 3).T)


def _by_name(intervals: Any) -> dict[str, Array]:
    """Return the columns of a table or of records; plain rows have none."""
    if hasattr(intervals, "keys"):
        return dict(intervals)
    if isinstance(frame := foreign_frame(intervals), nw.DataFrame):
        return {name: frame[name].to_native() for name in frame.columns}
    if isinstance(intervals, np.ndarray):
        return {name: intervals[name] for name in intervals.dtype.names or ()}
    rows = [row._asdict() if hasattr(row, "_asdict") else row for row in intervals]
    if not (rows and all(isinstance(row, Mapping) for row in rows)):
        return {}
    return {name: np.array([row[name] for row in rows], object) for name in rows[0]}


def _times(values: ArrayLike) -> Array:
    """Return numbers or dates as an array; NumPy would drop a foreign column's zone."""
    has_zone = getattr(getattr(foreign_frame(values), "dtype", None), "time_zone", None)
    return np.asarray(unwrapped(values) if has_zone else values)
