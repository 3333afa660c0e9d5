"""The times of frames: from the index of pandas objects, or given one by one.

``dt="index"`` reads any index, and dates in seconds. ``dt="auto"`` reads dates alone,
since numbers may be those of rows, and in units of their usual gap in training, so that
one step is one frame whether or not the frames are evenly spaced. Here timedeltas and
periods count as dates.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile
from skdiffusion._input.containers import Labelled, is_pandas, is_xarray, plain_column
from skdiffusion._input.forms import SequencesLike, sequences_in

if TYPE_CHECKING:
    import pandas

EVEN, UNEVEN, BUSINESS = "even", "uneven", "business"

_JITTER = 0.2  # of the usual gap; months and rounded stamps vary less than that
_HOLIDAYS = 0.1  # of the business days; exchanges close on 3 to 7%


def with_times(data: Sequences, items: Iterable[object]) -> Sequences:
    """Attach the times of the `items` that `data` was stacked from."""
    with np.errstate(invalid="ignore"):  # Infinite times are refused below.
        times = np.concatenate([_elapsed(x, index) for index, x in enumerate(items)])
        _require_rising(data, times, "")
    return replace(data, times=times)


def with_dates(
    data: Sequences, items: Iterable[object], spacing: str, gap: float
) -> Sequences:
    """Attach the items' dates in units of `gap`, unless all frames are one step apart.

    After a fit on even dates, a sequence without any is taken to be spaced as those.
    """
    parts, is_regular = [], spacing == EVEN
    for index, (item, length) in enumerate(zip(items, data.lengths, strict=True)):
        if (dates := dates_of(item)) is not None:
            gaps = steps(np.diff(_seconds(dates), prepend=0.0), spacing, gap)
            parts.append(gaps.cumsum())
            is_regular = is_regular and bool((gaps[1:] == 1).all())
        elif spacing == EVEN:
            parts.append(np.arange(float(length)))
        else:
            raise ValueError(
                "The dates in fit were unevenly spaced, so they are used, but "
                f"sequence {index} has none in its index. Give it them or, to count "
                "frames, fit with dt=1.0 or without the index."
            )
    if is_regular:
        return data
    times = np.concatenate(parts)
    _require_rising(data, times, " To count frames, pass dt=1.0, or drop the index.")
    return replace(data, times=times)


def steps(seconds: Array, spacing: str | None, gap: float) -> Array:
    """Count the times between frames in units of `gap`; even ones are exactly one."""
    ratios = seconds / gap
    return np.where((spacing == EVEN) & (np.abs(ratios - 1) <= _JITTER), 1.0, ratios)


def date_gaps(items: Iterable[object]) -> Array:
    """Describe the seconds between the dates of each sequence that has two or more.

    A row holds their number, sum, least, median and greatest, and how many of them lead
    to the next business day or hour.
    """
    rows = []
    for dates in map(dates_of, items):
        if dates is not None and len(dates) > 1:
            gaps = np.nan_to_num(np.diff(_seconds(dates)))
            ranked = np.sort(gaps)[[0, len(gaps) // 2, -1]]
            rows.append([len(gaps), gaps.sum(), *ranked, _n_business_steps(dates)])
    return np.reshape(rows, (-1, 6))


def spacing_of(gaps: Array) -> tuple[str | None, float | None]:
    """Return how the dates with these `date_gaps` are spaced, and their usual gap."""
    if not len(gaps):
        return None, None
    counts, sums, least, medians, greatest, n_business = gaps.T
    if least.min() <= 0:
        return UNEVEN, 1.0  # `with_dates` names the sequence
    mean = float(sums.sum() / counts.sum())
    if (steps(np.array([least.min(), greatest.max()]), EVEN, mean) == 1).all():
        return EVEN, mean
    if n_business.sum() >= (1 - _HOLIDAYS) * counts.sum():
        return BUSINESS, None
    return UNEVEN, float(weighted_quantile(medians, counts))


def dates_of(item: object) -> pandas.Index | None:
    """Return a sequence's index as datetimes or timedeltas; None if it holds others."""
    if not is_pandas(item) or item.index.dtype.kind in "fiub":
        return None
    clock = _clock(item)
    return clock if clock.dtype.kind in "mM" else None


def is_dated(time: object) -> bool:
    """Tell a date, a timedelta or a period from a number."""
    kinds = date | timedelta | np.datetime64 | np.timedelta64
    return isinstance(_absolute(time), kinds)


def time_between(origin: object, time: object) -> float:
    """Subtract two numbers, or give the seconds between two dates."""
    try:
        elapsed = _absolute(time) - _absolute(origin)
        if isinstance(elapsed, np.timedelta64):
            return float(elapsed / np.timedelta64(1, "s"))
        return float(elapsed.total_seconds() if is_dated(elapsed) else elapsed)
    except TypeError as error:
        raise TypeError(
            "time must be a number, a datetime or a timedelta, and of the same kind at "
            f"every frame, with a zone or without; got {time!r} after {origin!r}."
        ) from error


def new_times(times: Array, past: SequencesLike | None) -> Array:
    """Return timedeltas in seconds, and dates in seconds since the first of them.

    With a `past`, dates count from the end of each of its sequences: one row for each.
    """
    seconds = np.array([time_between(times[0], time) for time in times])
    if isinstance(times[0], timedelta | np.timedelta64):
        return seconds + time_between(0 * times[0], times[0])
    if past is None:
        return seconds
    items, starts = sequences_in(past), []
    for index, dates in enumerate(map(dates_of, [None] if items is None else items)):
        if dates is None or dates.dtype.kind != "M":
            raise ValueError(
                f"times holds dates, but sequence {index} has none in its index. Give "
                "it them, or give times as timedeltas since its last frame."
            )
        starts.append(time_between(dates[-1], times[0]))
    return np.add.outer(starts, seconds)


def _require_rising(data: Sequences, times: Array, advice: str) -> None:
    wrong = ~((data.changes(times, 1.0) > 0) & np.isfinite(times))
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(
            f"The times of sequence {data.id_of_frame(row)} repeat, go backwards or "
            f"are missing, first at frame {data.positions[row]}. Sort its index and "
            f"merge frames of equal time.{advice}"
        )


def _elapsed(item: object, index: int) -> Array:
    """Return the time since the first frame; seconds, for an index of dates."""
    if not is_pandas(item):
        raise ValueError(
            f'dt="index" reads times from a DataFrame\'s index, but sequence {index} '
            f"has type {type(item).__name__}. Did an earlier step drop the index? "
            "split_table makes one from a column of times."
        )
    clock = _clock(item)
    if clock.dtype.kind in "mM":
        return _seconds(clock)
    if clock.dtype.kind not in "fiu":
        raise TypeError(
            f"The index of sequence {index} must hold numbers, datetimes or "
            f"timedeltas, got {clock.dtype}."
        )
    if clock.hasnans:
        return np.full(len(item), np.nan)
    # Integers are subtracted first: nanosecond counts do not fit a float.
    times = clock.to_numpy(np.float64 if clock.dtype.kind == "f" else np.int64)
    return (times - times[0]).astype(np.float64)


def _clock(item: Labelled) -> pandas.Index:
    """Return the index in an ordinary type; a period stands for its start."""
    import pandas

    clock = item.index
    if isinstance(clock, pandas.PeriodIndex):
        return clock.to_timestamp()
    if clock.dtype == object and len(clock) and is_dated(clock[0]):
        return pandas.Index(list(map(_absolute, clock)))
    is_plain = isinstance(clock.dtype, np.dtype | pandas.DatetimeTZDtype)
    return clock if is_plain else plain_column(clock)


def _seconds(dates: pandas.Index) -> Array:
    values = dates.values  # in UTC, and far quicker to subtract than the index
    return np.asarray((values - values[0]) / np.timedelta64(1, "s"))


def _n_business_steps(dates: pandas.Index) -> int:
    """Count the dates that follow the last by one business day, at the same hour."""
    if "Business" in type(dates.freq).__name__:
        return len(dates) - 1
    if dates.dtype.kind == "m" or dates.hasnans:
        return 0
    local = (dates if dates.tz is None else dates.tz_localize(None)).values
    days = local.astype("M8[D]")
    if np.ptp(local - days) or not np.is_busday(days).all():
        return 0
    return int((np.busday_count(days[:-1], days[1:]) == 1).sum())


def _absolute(time: Any) -> Any:
    """Return a time in a form whose differences are the time that has passed."""
    if is_xarray(time) or isinstance(time, np.ndarray):
        time = np.asarray(time)[()]
    time = getattr(time, "start_time", time)  # of a period
    if isinstance(time, datetime):
        # Within a zone, Python subtracts wall clocks.
        return time if time.tzinfo is None else time.astimezone(UTC)
    if isinstance(time, date):
        return datetime(time.year, time.month, time.day)
    if isinstance(time, np.datetime64):
        return time + np.timedelta64(0, "s")  # Months differ by no number of seconds.
    return int(time) if isinstance(time, np.unsignedinteger) else time  # no wrapping
