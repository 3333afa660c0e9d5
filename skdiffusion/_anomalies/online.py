"""Alarms while a stream arrives."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch

from skdiffusion._anomalies.model import Detector
from skdiffusion._core.model import FilterState
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import fitted
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import Stored


class OnlineAnomalyFilter(Stored):
    """The running scores of one stream, at a constant cost a frame.

    It is made by `SequenceAnomalyDetector.online_filter`, and not directly. Its scores
    are those of ``score_frames``, which reads the frames on both sides of a frame. So
    they come `delay` frames late.

    Attributes
    ----------
    delay : int
        How many frames must follow a frame before it is scored.
    n_frames : int
        The number of frames so far.
    """

    def __init__(
        self, model: Detector, schema: DataSchema, is_timed: bool, offset: float
    ) -> None:
        self.delay, self.n_frames = model.judge.reach + model.judge.hop, 0
        self._model, self._schema = model, schema
        self._is_timed, self._offset = is_timed, offset
        self._origin: object = None
        self._clock = -np.inf
        self._state: FilterState | None = None
        # The latest prepared frames and their surprise; the first is number `_first`.
        self._rows, self._first = np.empty((0, len(model.judge.scale) + 1)), 0
        # Where the frames without an answer stand, and the answers that are ready.
        self._waiting: list[int] = []
        self._ready: list[float] = []

    def update(self, frame: ArrayLike, *, time: object = None) -> Bunch | None:
        """Take in the next frame.

        {takes_frame_and_time}

        Returns
        -------
        Bunch or None
            For the frame that came `delay` frames ago, if any: its ``index``, its
            ``score``, and its ``label``, which is -1 for an alarm and else 1.
        """
        judge, origin = self._model.judge, time if self.n_frames == 0 else self._origin
        clock = self._schema.read_time(time, origin, self._clock, timed=self._is_timed)
        row, surprise = self._schema.read_frame(frame), np.zeros((1, 1))
        if judge.density is not None:
            handle = fitted(judge.density)
            data = handle.separate(Sequences.from_lengths(row, [1], np.array([clock])))
            self._state, result = handle.model.advance(handle.params, self._state, data)
            row, surprise = (
                data.frames,
                judge.surprise(result["log_density"][0], data.frames),
            )
        n_slots = (
            int(judge.slots(np.array(clock - self._clock))) if self.n_frames else 1
        )
        new = np.full((n_slots, self._rows.shape[1]), np.nan)
        new[-1:] = np.hstack([judge.standardised(row), surprise])
        self._rows = np.vstack([self._rows, new])
        self._waiting = [*self._waiting, self._first + len(self._rows) - 1]
        self._origin, self._clock, self.n_frames = origin, clock, self.n_frames + 1
        if self.n_frames <= self.delay:
            return None
        if not self._ready:
            self._ready = self._scores(judge.hop)
            self._waiting = self._waiting[judge.hop :]
            start = max(self._waiting[0] - judge.reach, 0) // judge.hop * judge.hop
            self._rows, self._first = self._rows[start - self._first :], start
        score, *self._ready = self._ready
        return self._answer(self.n_frames - 1 - self.delay, score)

    def pending(self) -> list[Bunch]:
        """Answer for the last frames, as if the stream ended here.

        Returns
        -------
        list of Bunch
            What `update` has yet to give, in order. The filter can still go on.
        """
        scores = self._ready + (
            self._scores(len(self._waiting)) if self._waiting else []
        )
        first = self.n_frames - len(scores)
        return [self._answer(first + k, score) for k, score in enumerate(scores)]

    def _scores(self, n_frames: int) -> list[float]:
        frames, surprise = np.hsplit(self._rows, [-1])
        data = replace(Sequences.from_lengths(frames, [len(frames)]), inputs=surprise)
        rows = np.subtract(self._waiting[:n_frames], self._first)
        return [float(-x) for x in self._model.oddness(data)[rows].sum(axis=1)]

    def _answer(self, index: int, score: float) -> Bunch:
        return Bunch(index=index, score=score, label=-1 if score < self._offset else 1)
