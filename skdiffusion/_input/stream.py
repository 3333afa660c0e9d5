"""What all online filters share: reading the frames of one sequence as they arrive."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input import containers, forms
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.symbols import encode
from skdiffusion._input.times import UNEVEN, is_dated, time_between
from skdiffusion._persistence import Stored

Answer = TypeVar("Answer")


class Stream(Stored, ABC, Generic[Answer]):
    """A filter that takes frames in blocks of any size, and answers for each frame.

    A subclass replaces its attributes and never changes one in place, so that a
    failed call can be undone.
    """

    n_frames: int = 0
    _origin: object = None  # the first frame's time, as it was given
    _clock: float = -np.inf  # the latest frame's, counted from that

    def update(self, frame: ArrayLike, *, time: object = None) -> Answer:
        """Take in the next frame. After an error, the filter is as it was before.

        {takes_frame_and_time}

        Returns
        -------
        Bunch or None
            The filter's answer, which its class describes.
        """
        cells = _cells(frame)
        if cells.size != np.atleast_1d(cells).shape[-1]:
            raise ValueError(
                f"update takes one frame, got shape {cells.shape}. Pass a block of "
                "frames to extend."
            )
        times = None if time is None else [time]
        return self._take(frame, cells.reshape(1, -1), times)[0]

    def extend(
        self, frames: ArrayLike, *, times: ArrayLike | None = None
    ) -> list[Answer]:
        """Take in a block of frames, much faster than one by one.

        Parameters
        ----------
        frames : array-like of shape (n_frames, n_features)
            With NaN, or a mask, where an entry is missing. It may be flat if there is
            one feature.
        times : array-like of shape (n_frames,), default=None
            If the model needs times. None then means the index of `frames`.

        Returns
        -------
        list
            What `update` would have given for each frame.
        """
        cells, (schema, is_timed) = _cells(frames), self._reading()
        if cells.shape[:1] == (0,):
            return []
        if cells.ndim == 1 and schema.n_features - (schema.optional is not None) == 1:
            cells = cells[:, None]
        if cells.ndim != 2:
            raise ValueError(
                f"extend takes a block of shape (n_frames, {schema.n_features}), got "
                f"shape {cells.shape}. Pass a single frame to update."
            )
        needs_times = is_timed or schema.spacing == UNEVEN
        given: Any = times
        if given is None and needs_times and containers.is_pandas(frames):
            given = frames.index
        if given is not None and np.shape(given) != (len(cells),):
            raise ValueError(f"times needs one entry for each of {len(cells)} frames.")
        is_flat = np.ndim(frames) == 1  # so that its labels are not those of columns
        return self._take(None if is_flat else frames, cells, given)

    @abstractmethod
    def _reading(self) -> tuple[DataSchema, bool]:
        """Return the schema of the fit, and whether any index holds times."""

    @abstractmethod
    def _advance(self, data: Sequences, cells: Array) -> list[Answer]:
        """Answer for a block, which is one sequence with times since the first frame.

        `cells` are its values as they were given, and `n_frames` does not yet count it.
        """

    def _take(self, given: object, cells: Array, times: Any) -> list[Answer]:
        schema, is_timed = self._reading()
        times = None if times is None else list(times)
        origin = times[0] if times and self.n_frames == 0 else self._origin
        clock = self._read_times(schema, is_timed, times, origin, len(cells))
        cells = _with_all_columns(schema, given, cells)
        data = Sequences.from_lengths(_numbers(schema, cells), [len(cells)], clock)
        before = dict(vars(self))
        try:
            self._origin = origin
            answers = self._advance(data, cells)
            self._clock, self.n_frames = float(clock[-1]), self.n_frames + len(cells)
        except BaseException:
            self.__dict__ = before
            raise
        return answers

    def _read_times(
        self,
        schema: DataSchema,
        is_timed: bool,
        times: Sequence[object] | None,
        origin: object,
        n_frames: int,
    ) -> Array:
        """Return the times since the `origin`; where there are none, count frames."""
        needs_dates = schema.spacing == UNEVEN
        if (is_timed or needs_dates) == (times is None):
            raise ValueError(
                'Pass `time` if, and only if, the model has dt="index", or was fitted '
                "on unevenly spaced dates."
            )
        if times is None:
            return np.arange(self.n_frames, self.n_frames + n_frames, dtype=np.float64)
        clock = [self._clock]
        for time in times:
            if needs_dates and not is_dated(time):
                raise TypeError(
                    f"time must be a date or a timedelta, as in fit; got {time!r}."
                )
            clock.append(time_between(origin, time) / (schema.date_gap or 1.0))
            if not clock[-2] < clock[-1] < np.inf:
                raise ValueError(
                    f"time {time!r} is not finite, or not later than the last frame's."
                )
        return np.array(clock[1:])


def _cells(frames: ArrayLike) -> Array:
    """Return the values, with NaN for a missing one."""
    values = forms.as_cells(frames)
    if isinstance(frames, np.ma.MaskedArray):
        return np.where(frames.mask, np.nan, values)
    return values


def _with_all_columns(schema: DataSchema, given: object, cells: Array) -> Array:
    """Check the columns against the fit's, and add any optional one that is absent."""
    absent = schema.absent(cells.shape[1])
    if schema.names is not None:
        names = np.delete(schema.names, absent).tolist()
        if containers.feature_names(given) not in ([], names):
            raise ValueError(f"The feature names should be {names}, in that order.")
    if absent:
        cells = cells.astype(float if cells.dtype.kind in "biuf" else object)
        cells = np.insert(cells, absent, np.nan, axis=1)
    if cells.shape[1] != schema.n_features:
        raise ValueError(
            f"A frame has {cells.shape[1]} values, but the model expects "
            f"{schema.n_features} features."
        )
    return cells


def _numbers(schema: DataSchema, cells: Array) -> Array:
    """Return the frames as a copy, since the caller may reuse its buffer."""
    if schema.alphabets:
        data = Sequences.from_lengths(cells, [len(cells)])
        cells = encode(data, schema.alphabets).frames
    frames = np.array(cells, np.float64, order="C")
    if np.isinf(frames).any():
        raise ValueError("A frame contains infinity; pass NaN for an unknown value.")
    return frames
