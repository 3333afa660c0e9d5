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
from skdiffusion._input.containers import is_pandas, is_xarray, plain_column
from skdiffusion._input.forms import SequencesLike, sequences_in

if TYPE_CHECKING:
    import pandas

EVEN, UNEVEN, BUSINESS = "even", "uneven", "business"

_JITTER = 0.2  # of the usual gap; months and rounded stamps vary less than that
_HOLIDAYS = 0.1  # of the business days; exchanges close on 3 to 7%
_SHORTEST_DAY = 23 * 3600  # seconds, as daylight saving begins
_LONGEST_CALENDAR = 1_000_000  # steps; all the dates on the way are made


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
    clock = _clock(item.index)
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


def require_next(offered: pandas.Index | None, clock: pandas.Index | None) -> None:
    """Refuse dates of inputs that run backwards, or begin long after a sequence."""
    if (
        offered is None
        or clock is None
        or offered.dtype != clock.dtype
        or len(clock) < 2
    ):
        return
    gaps, wait = (clock[1:] - clock[:-1]).total_seconds(), offered[0] - clock[-1]
    # Months differ in length, and a daily series may end before its first holiday.
    longest = max(1.2 * gaps.max(), 5 * gaps.min() * (gaps.min() == 24 * 3600))
    if wait.total_seconds() > longest or not offered.is_monotonic_increasing:
        raise ValueError(
            f"inputs run from {offered[0]} to {offered[-1]}, and the sequence ends at "
            f"{clock[-1]}. Give a row for each frame that follows it, in order."
        )


def continued(
    index: pandas.Index,
    ahead: Array,
    unit: float | None,
    *,
    is_timed: bool,
    is_business: bool,
    times: Array | None,
    offered: pandas.Index | None,
) -> pandas.Index:
    """Return the index of frames that lie `ahead` of the last one of a sequence.

    Parameters
    ----------
    index : Index
        That of the sequence. If it holds no rising numbers or dates, the result is
        `ahead` itself, under that name.
    ahead : ndarray of shape (n_frames,)
        In the model's steps.
    unit : float or None
        The seconds in a step; None if the model counts frames.
    is_timed, is_business : bool
        Whether steps are in the unit of any index, and whether they are business days.
    times : ndarray of shape (n_frames,) or None
        What the user asked for, if anything.
    offered : Index or None
        Dates that came with the new frames' inputs. They stand in for the calendar.
    """
    import pandas

    clock = index if index.nlevels > 1 else _clock(index)
    is_rising = clock.is_monotonic_increasing and clock.is_unique
    plain = pandas.Index(_whole(ahead), name="ahead")
    if not (clock.dtype.kind in "fiumM" and is_rising):
        return plain
    last, gaps = clock[-1], clock[1:] - clock[:-1]
    gap = gaps.sort_values()[(len(gaps) - 1) // 2] if len(gaps) else None
    if clock.dtype.kind in "fiu":
        size = 1 if is_timed else gap or getattr(index, "step", 1)
        return pandas.Index(
            np.asarray(last).item() + _whole(ahead * size), name=index.name
        )
    if times is not None and is_dated(times[0]):
        given = _clock(pandas.Index(list(times)))
        return _as(index, last + given if given.dtype.kind == "m" else given)
    if offered is not None and times is None and _follows(offered, clock, len(ahead)):
        calendar = offered
    else:
        calendar = _calendar(index, gap, ahead, is_business=is_business)
    if calendar is not None and unit is not None:
        # Months and days differ in length, and still stand for the model's step.
        seconds = np.diff((calendar - last).total_seconds(), prepend=0.0)
        ratios = steps(seconds / np.diff(ahead, prepend=0.0), EVEN, unit)
        is_exact = is_timed and seconds.max() < _SHORTEST_DAY
        calendar = calendar if (ratios == 1).all() and not is_exact else None
    if calendar is not None:
        return _as(index, calendar)
    if unit is None and gap is None:
        return plain
    seconds = ahead * (unit or pandas.Timedelta(gap).total_seconds())
    return _as(index, last + pandas.to_timedelta(seconds, unit="s"))


def _follows(dates: pandas.Index, past: pandas.Index, n_frames: int) -> bool:
    """Tell whether these can be the dates of the frames after a `past`."""
    both = past[-1:].append(dates)
    is_rising = both.is_monotonic_increasing and both.is_unique
    return both.dtype.kind in "mM" and is_rising and len(dates) == n_frames


def _calendar(
    index: pandas.Index, gap: Any, ahead: Array, *, is_business: bool
) -> pandas.Index | None:
    """Return the dates that are whole steps ahead by an index's own rule, if any."""
    import pandas

    counts, dates = _whole(ahead), _clock(index)
    if counts.dtype.kind == "f" or counts[-1] > _LONGEST_CALENDAR:
        return None
    if isinstance(index, pandas.PeriodIndex):
        stride = int(np.diff(index.asi8).min()) if len(index) > 1 else 1
        stride = max(stride // index.freq.n, 1)
        return _clock(pandas.PeriodIndex([index[-1] + int(k) for k in stride * counts]))
    if dates.dtype.kind == "m":
        return None
    if (rule := _frequency(dates, gap, is_business=is_business)) is None:
        return None
    later = pandas.date_range(dates[-1], periods=counts[-1] + 1, freq=rule)
    return later[int(later[0] == dates[-1]) :].take(counts - 1)


def _frequency(dates: pandas.Index, gap: Any, *, is_business: bool) -> Any:
    """Return the offset from one date to the next; some of them may be missing."""
    import pandas

    if is_business and (gap is None or gap.total_seconds() >= _SHORTEST_DAY):
        return dates.freq if "Business" in type(dates.freq).__name__ else "B"
    if dates.freq is not None or gap is None:
        return dates.freq
    if (rule := pandas.DatetimeIndex(dates, freq="infer").freq) is not None:
        return rule
    months = int(np.diff(12 * dates.year + dates.month).min())
    if months and dates.is_month_end.all():
        return pandas.offsets.MonthEnd(months)
    if months and dates.day.nunique() == 1:
        return pandas.DateOffset(months=months)
    if _n_business_steps(dates) >= (1 - _HOLIDAYS) * (len(dates) - 1):
        return "B"
    # Dates at one hour of the day keep it across a change of daylight saving.
    is_daily = len(set(dates.time)) == 1
    return f"{round(gap / pandas.Timedelta(days=1))}D" if is_daily else gap


def _as(index: pandas.Index, dates: pandas.Index) -> pandas.Index:
    """Give dates the name of an index and, if nothing is lost, its type."""
    import pandas

    if isinstance(index, pandas.PeriodIndex):
        periods = dates.to_period(index.freq)
        dates = periods if (_clock(periods) == dates).all() else dates
    elif type(index[0]) is date and dates.is_normalized:
        dates = pandas.Index(dates.date)
    elif getattr(index, "tz", None) not in (None, getattr(dates, "tz", None)):
        dates = dates.tz_convert(index.tz)
    return dates.rename(index.name)


def _whole(values: Array) -> Array:
    """Return integers if, but for rounding, all the values are."""
    rounded = np.rint(values)
    is_whole = np.allclose(values, rounded, rtol=1e-9, atol=0) and values[-1] < 2.0**62
    return rounded.astype(np.int64) if is_whole else values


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
    clock = _clock(item.index)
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


def _clock(clock: pandas.Index) -> pandas.Index:
    """Return the index in an ordinary type; a period stands for its start."""
    import pandas

    if isinstance(clock, pandas.PeriodIndex):
        return clock.to_timestamp()
    if clock.dtype == object and len(clock) and is_dated(clock[0]):
        return pandas.Index(list(map(_absolute, clock)))
    is_plain = isinstance(clock.dtype, np.dtype | pandas.DatetimeTZDtype)
    return clock if is_plain else plain_column(clock)


def _seconds(dates: pandas.Index) -> Array:
    in_utc = dates if getattr(dates, "tz", None) is None else dates.tz_convert(None)
    values = in_utc.values  # far quicker to subtract than the index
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
