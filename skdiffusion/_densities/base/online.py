"""Filtering a sequence while it arrives."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch, check_array

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.blueprint import blueprint_of
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fitted import Fitted, fitted
from skdiffusion._densities.base.symbols import in_symbols
from skdiffusion._input.forms import as_cells
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.symbols import encode


class OnlineFilter:
    """The running filter of one sequence, at a constant cost a frame.

    It is made by the ``online_filter`` method of a fitted HMM or network, and gives
    the same results as that model's ``filter``.

    Parameters
    ----------
    estimator : HMMDensity or DiffusionNetworkDensity
        The fitted model. A later fit of it does not reach the filter.

    Attributes
    ----------
    n_frames : int
        The number of frames so far.
    log_likelihood : float
        Their log density. If an HMM has an exit state, it is that of a sequence which
        *starts* with these frames, while ``score_samples`` also has it end there. For
        that score, add ``np.log(latest.probabilities @ hmm.exitprob_)``, where
        ``latest`` is what the last `update` returned.
    """

    def __init__(self, estimator: BaseDensity) -> None:
        self._estimator = copy.deepcopy(blueprint_of(estimator).portable().density)
        self._state: object = None
        self._origin: object = None
        self._clock = -np.inf
        self.n_frames = 0
        self.log_likelihood = 0.0

    def update(self, frame: ArrayLike, *, time: object = None) -> Bunch:
        """Take in the next frame.

        Parameters
        ----------
        frame : array-like of shape (n_features,)
            With NaN, or a mask, where an entry is missing.
        time : number, datetime or timedelta, default=None
            Its time. Needed if, and only if, the model has ``dt="index"``.

        Returns
        -------
        Bunch
            One row of what ``filter`` returns, and the frame's ``log_density`` given
            those before it.
        """
        origin = time if self.n_frames == 0 else self._origin
        handle = self._handle
        clock = check_time(time, origin, self._clock, timed=handle.blueprint.is_timed)
        schema = handle.state.schema
        row = check_frame(schema, frame)
        data = Sequences.from_lengths(row, [1], np.array([clock]))
        self._state, result = handle.model.advance(
            handle.params, self._state, handle.separate(data)
        )
        self._origin, self._clock = origin, clock
        self.n_frames += 1
        self.log_likelihood += float(result["log_density"])
        given = _cells(frame, schema) if schema.alphabets else row
        return Bunch(**in_symbols(handle, result, given[0]))

    def __getstate__(self) -> dict[str, object]:
        # The estimator carries the format number, and gives the model again.
        return {k: value for k, value in vars(self).items() if k != "_handle"}

    @cached_property
    def _handle(self) -> Fitted[Any, Any]:
        return fitted(self._estimator)


def check_frame(schema: DataSchema, frame: ArrayLike) -> Array:
    """Return one frame as a row, if it has the columns of the fit."""
    values = _cells(frame, schema)
    absent = schema.absent(np.size(frame))
    names = [] if schema.names is None else np.delete(schema.names, absent).tolist()
    if names and hasattr(frame, "keys") and list(frame.keys()) != names:
        raise ValueError(f"The feature names should be {names}, in that order.")
    if values.shape[1] != schema.n_features:
        raise ValueError(
            f"frame has {values.shape[1]} values, but the model expects "
            f"{schema.n_features} features."
        )
    if schema.alphabets:
        values = encode(Sequences.from_lengths(values, [1]), schema.alphabets).frames
    row = check_array(values, ensure_all_finite="allow-nan", input_name="frame")
    return np.array(row, np.float64)  # a copy, since the caller may reuse its buffer


def _cells(frame: Any, schema: DataSchema) -> Array:
    """Return the values of one frame as a row, with NaN for a missing one."""
    values = as_cells(frame)
    if values.size != np.atleast_1d(values).shape[-1]:
        raise ValueError(f"update takes one frame, got shape {values.shape}.")
    if isinstance(frame, np.ma.MaskedArray):
        values = np.where(frame.mask, np.nan, values)
    elif hasattr(frame, "isna"):
        values = np.where(frame.isna(), np.nan, values)
    row = values.reshape(1, -1)
    if absent := schema.absent(row.size):
        row = row.astype(float if row.dtype.kind in "biuf" else object)
        return np.insert(row, absent, np.nan, axis=1)
    return row


def check_time(time: object, origin: object, latest: float, *, timed: bool) -> float:
    """Return the time since `origin`, past `latest`; without times, count frames."""
    if timed == (time is None):
        raise ValueError('Pass `time` if, and only if, the model has dt="index".')
    if time is None:
        return max(latest + 1, 0.0)
    try:
        elapsed = _signed(time) - _signed(origin)
    except TypeError as error:
        raise TypeError(
            "time must be a number, a datetime or a timedelta, and of the same "
            f"kind at every frame; got {time!r}."
        ) from error
    if isinstance(elapsed, np.timedelta64):
        elapsed = elapsed / np.timedelta64(1, "s")
    elif hasattr(elapsed, "total_seconds"):
        elapsed = elapsed.total_seconds()
    if not latest < elapsed < np.inf:
        raise ValueError(
            f"time {time!r} is not finite, or not later than the last frame's."
        )
    return float(elapsed)


def _signed(time: object) -> Any:
    """Keep an unsigned time that goes backwards from wrapping round."""
    return int(time) if isinstance(time, np.unsignedinteger) else time
