"""One frame and its time, as the online filters get them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import feature_names
from skdiffusion._input.forms import as_cells
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.symbols import encode
from skdiffusion._input.times import UNEVEN, is_dated, time_between


def check_frame(schema: DataSchema, frame: ArrayLike) -> Array:
    """Return one frame as a row, if it has the columns of the fit."""
    values = frame_cells(frame, schema)
    absent = schema.absent(int(np.prod(np.shape(frame))))
    names = [] if schema.names is None else np.delete(schema.names, absent).tolist()
    if names and feature_names(frame) not in ([], names):
        raise ValueError(f"The feature names should be {names}, in that order.")
    if values.shape[1] != schema.n_features:
        raise ValueError(
            f"frame has {values.shape[1]} values, but the model expects "
            f"{schema.n_features} features."
        )
    if schema.alphabets:
        values = encode(Sequences.from_lengths(values, [1]), schema.alphabets).frames
    row = np.array(values, np.float64)  # a copy, since the caller may reuse its buffer
    if np.isinf(row).any():
        raise ValueError("frame contains infinity; pass NaN for an unknown value.")
    return row


def frame_cells(frame: Any, schema: DataSchema) -> Array:
    """Return the values of one frame as a row, with NaN for a missing one."""
    values = as_cells(frame)
    if values.size != np.atleast_1d(values).shape[-1]:
        raise ValueError(
            f"update takes one frame of {schema.n_features} features, got "
            f"shape {values.shape}."
        )
    if isinstance(frame, np.ma.MaskedArray):
        values = np.where(frame.mask, np.nan, values)
    row = values.reshape(1, -1)
    if absent := schema.absent(row.size):
        row = row.astype(float if row.dtype.kind in "biuf" else object)
        return np.insert(row, absent, np.nan, axis=1)
    return row


def check_time(
    schema: DataSchema, time: object, origin: object, latest: float, *, timed: bool
) -> float:
    """Return the time since `origin`, past `latest`; without times, count frames."""
    needs_dates = schema.spacing == UNEVEN
    if (timed or needs_dates) == (time is None):
        raise ValueError(
            'Pass `time` if, and only if, the model has dt="index", or was fitted on '
            "unevenly spaced dates."
        )
    if time is None:
        return max(latest + 1, 0.0)
    if needs_dates and not is_dated(time):
        raise TypeError(f"time must be a date or a timedelta, as in fit; got {time!r}.")
    elapsed = time_between(origin, time) / (schema.date_gap or 1.0)
    if not latest < elapsed < np.inf:
        raise ValueError(
            f"time {time!r} is not finite, or not later than the last frame's."
        )
    return elapsed
