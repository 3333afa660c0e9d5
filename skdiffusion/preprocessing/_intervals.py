"""From a table of labelled intervals to a label for each frame, and back."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._input.arguments import check_integer
from skdiffusion._input.containers import foreign_frame, unwrapped
from skdiffusion._input.frame_labels import (
    Unlabelled,
    choose_unlabelled,
    read_frame_labels,
)

_COLUMNS = ("starts", "stops", "labels")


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
    starts, stops, labels = _columns(intervals)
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
        inside = found[bisect_left(times, start) : bisect_left(times, stop)]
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


def _columns(intervals: Any) -> list[Any]:
    """Return the starts, the stops and the labels: by name, if there are names."""
    table = _by_name(intervals)
    for names in (_COLUMNS, [name.removesuffix("s") for name in _COLUMNS]):
        if all(name in table for name in names):
            starts, stops, labels = (table[name] for name in names)
            return [_times(starts), _times(stops), labels]
    # Named tuples with other names are still tuples.
    if table and not (isinstance(intervals, list) and isinstance(intervals[0], tuple)):
        raise ValueError(f"intervals needs the columns {_COLUMNS}, not {list(table)}.")
    rows = np.array(intervals, dtype=object)
    if rows.size and rows.shape[1:] != (3,):
        raise ValueError("Each interval must be a (start, stop, label).")
    return list(rows.reshape(-1, 3).T)


def _by_name(intervals: Any) -> dict[str, Any]:
    """Return the columns of a table or of records; plain rows have none."""
    if hasattr(intervals, "keys"):
        return dict(intervals)
    if hasattr(frame := foreign_frame(intervals), "columns"):
        return {name: frame[name].to_native() for name in frame.columns}
    if isinstance(intervals, np.ndarray):
        return {name: intervals[name] for name in intervals.dtype.names or ()}
    rows = [row._asdict() if hasattr(row, "_asdict") else row for row in intervals]
    if not (rows and all(isinstance(row, Mapping) for row in rows)):
        return {}
    return {name: np.array([row[name] for row in rows], object) for name in rows[0]}


def _times(values: Any) -> Array:
    """Return numbers or dates as an array; NumPy would drop a foreign column's zone."""
    has_zone = getattr(getattr(foreign_frame(values), "dtype", None), "time_zone", None)
    return np.asarray(unwrapped(values) if has_zone else values)
