"""The times of frames, from the index of pandas objects."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import is_pandas, plain_column


def with_times(data: Sequences, items: Iterable[object]) -> Sequences:
    """Attach the times of the `items` that `data` was stacked from."""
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
            f"has type {type(item).__name__}. Did an earlier step drop the index? "
            "split_table makes one from a column of times."
        )
    clock = item.index
    if not isinstance(clock.dtype, np.dtype):
        clock = plain_column(clock)
    if clock.dtype.kind in "mM":
        return np.asarray((clock - clock[0]).total_seconds())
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
