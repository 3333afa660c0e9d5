"""What models of time offer beyond scores: tracking, forecasts and timed samples."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base import BaseDensity
from skdiffusion._densities.online import OnlineFilter
from skdiffusion._input.arguments import check_integer, check_values


class TemporalDensity(BaseDensity):
    """A density under which a frame depends on the frames before it."""

    _is_of_time = True

    def filter(self, X: Any) -> list[Bunch]:
        """Describe each frame, given itself and the frames before it.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences, with NaN where an entry is missing.

        Returns
        -------
        list of Bunch
            For each sequence, arrays with one row a frame. ``mean`` and ``std``
            describe the features; an observed entry is its own mean, with zero
            ``std``. An HMM adds its states' ``probabilities``, and a network
            ``hidden_mean`` and ``hidden_std``.
        """
        data = self._read(X)
        return _bunches(data, self._map("filter", data))

    def smooth(self, X: Any) -> list[Bunch]:
        """Describe each frame, given its whole sequence.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences, with NaN where an entry is missing.

        Returns
        -------
        list of Bunch
            As from `filter`.
        """
        data = self._read(X)
        return _bunches(data, self._map("smooth", data))

    def forecast(
        self,
        X: Any,
        n_frames: int | None = None,
        *,
        times: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
    ) -> list[Bunch]:
        """Describe the frames that follow each sequence.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences so far.
        n_frames : int, default=None
            How many frames to look ahead, at steps of `dt` or of the median training
            gap. Not needed with `times`.
        times : array-like of shape (n_frames,), default=None
            How long after each sequence's last frame the new frames come.
        inputs : array-like of shape ([n_sequences,] n_frames, n_columns), default=None
            The values of the `input_columns` at the new frames.

        Returns
        -------
        list of Bunch
            As from `filter`, for the new frames alone.
        """
        data = self._read(X)
        if times is None:
            check_integer(n_frames, "n_frames", minimum=1)
        lengths = self._lengths(len(data), _length(n_frames, times))
        future, horizon = self._blank(lengths, times, inputs), int(lengths[0])
        ahead = future.clock + self._summary.step * (times is None)
        if not (ahead > 0).all():
            raise ValueError("times count from the last frame, and must be positive.")
        ends = np.repeat(data.offsets[1:], horizon)
        whole = Sequences.from_lengths(
            np.insert(data.frames, ends, future.frames, axis=0),
            data.lengths + horizon,
            np.insert(data.clock * 1.0, ends, data.clock[ends - 1] + ahead),
        )
        return [
            Bunch(**{name: values[-horizon:] for name, values in bunch.items()})
            for bunch in _bunches(whole, self._map("forecast", whole, horizon))
        ]

    def online_filter(self) -> OnlineFilter:
        """Start to filter a sequence that arrives one frame at a time.

        Returns
        -------
        OnlineFilter
            It holds all the state; the estimator does not change.
        """
        check_is_fitted(self)
        return OnlineFilter(self)

    def _blank(
        self, lengths: Array, times: ArrayLike | None, inputs: ArrayLike | None
    ) -> Sequences:
        """Return sequences in the columns of X that hold nothing but their inputs."""
        columns = self._columns()
        require_memory(lengths.sum() * self._model().width, "This many frames")
        frames = np.full((lengths.sum(), self.n_features_in_), np.nan)
        blank = Sequences.from_lengths(frames, lengths)
        if bool(columns.inputs) != (inputs is not None):
            raise ValueError(
                "Pass `inputs` if, and only if, the model has input_columns: it needs "
                "their values at every new frame."
            )
        if inputs is not None:
            values, shape = np.asarray(inputs), (len(lengths), int(lengths.max()))
            values = values[:, None] if values.ndim == 1 else values
            values = check_values(values, "inputs", (*shape, len(columns.inputs)))
            frames[:, columns.inputs] = values[np.arange(shape[1]) < lengths[:, None]]
        if times is None:
            return replace(blank, times=blank.positions * self._summary.step)
        grid = check_values(times, "times", (int(lengths[0]),))
        if (np.diff(grid) <= 0).any():
            raise ValueError("times must rise strictly.")
        return replace(blank, times=np.tile(grid / columns.dt, len(lengths)))

    def _blank_sample(
        self,
        n_samples: int,
        n_frames: ArrayLike | None,
        times: ArrayLike | None,
        inputs: ArrayLike | None,
    ) -> Sequences:
        """Return blank sequences whose time starts at zero."""
        lengths = self._lengths(n_samples, _length(n_frames, times))
        blank = self._blank(lengths, times, inputs)
        return replace(blank, times=blank.clock - blank.clock[0])


def _length(n_frames: ArrayLike | None, times: Any) -> ArrayLike | None:
    if times is None:
        return n_frames
    is_flat = np.ndim(times) == 1 and len(times) > 0
    if not (is_flat and (n_frames is None or np.all(np.equal(n_frames, len(times))))):
        raise ValueError("times must be a flat array, with one entry for each frame.")
    return len(times)


def _bunches(data: Sequences, chunks: list[Attributes]) -> list[Bunch]:
    columns = {
        name: data.split(np.concatenate([chunk[name] for chunk in chunks]))
        for name in chunks[0]
    }
    return [
        Bunch(**dict(zip(columns, row, strict=True)))
        for row in zip(*columns.values(), strict=True)
    ]
