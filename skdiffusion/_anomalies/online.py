"""Alarms while a stream arrives."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from sklearn.utils import Bunch

from skdiffusion._anomalies.model import Detector
from skdiffusion._core.arrays import Array
from skdiffusion._core.model import FilterState
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.stream import Stream


class OnlineAnomalyFilter(Stream[Bunch | None]):
    """The running scores of one stream, at a constant cost a frame.

    It is made by `SequenceAnomalyDetector.online_filter`, and not directly. Its scores
    are those of ``score_frames``, which reads the frames on both sides of a frame. So
    they come `delay` frames late, and the answers before that are None. An answer is a
    Bunch of a frame's ``index``, its ``score``, and its ``label``, which is -1 for an
    alarm and else 1.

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
        self._state: FilterState | None = None
        # The latest prepared frames and their surprise; the first is number `_first`.
        self._rows, self._first = np.empty((0, len(model.judge.scale) + 1)), 0
        # Where the frames without an answer stand, and the answers that are ready.
        self._waiting: list[int] = []
        self._ready: list[float] = []

    def pending(self) -> list[Bunch]:
        """Answer for the last frames, as if the stream ended here.

        Returns
        -------
        list of Bunch
            What `update` has yet to give, in order. The filter can still go on.
        """
        return self._answers(self.n_frames, self._ready + self._scores(self._waiting))

    def _reading(self) -> tuple[DataSchema, bool]:
        return self._schema, self._is_timed

    def _advance(self, data: Sequences, cells: Array) -> list[Bunch | None]:
        judge, n_frames = self._model.judge, self.n_frames + len(cells)
        self._append(data)
        n_due = min(max(n_frames - self.delay, 0), len(cells))
        if n_due > len(self._ready):
            # That is a `hop` more than is due, so the next frames cost next to nothing.
            self._ready = self._ready + self._scores(self._waiting[: -judge.reach])
            self._waiting = self._waiting[-judge.reach :]
            start = max(self._waiting[0] - judge.reach, 0) // judge.hop * judge.hop
            self._rows, self._first = self._rows[start - self._first :], start
        scores, self._ready = self._ready[:n_due], self._ready[n_due:]
        answers = self._answers(n_frames - self.delay, scores)
        return [*[None] * (len(cells) - n_due), *answers]

    def _append(self, data: Sequences) -> None:
        """Prepare a block of frames, with blank ones in the gaps between its times."""
        judge, surprise = self._model.judge, np.zeros((len(data.frames), 1))
        before = self._clock if self.n_frames else data.clock[0]
        places = (
            judge.slots(data.clock - np.append(before, data.clock[:-1])).cumsum() - 1
        )
        if judge.density is not None:
            handle = judge.handle
            data = handle.separate(data)
            self._state, result = handle.model.advance(handle.params, self._state, data)
            surprise = judge.surprise(result["log_density"], data.frames)
        new = np.full((places[-1] + 1, self._rows.shape[1]), np.nan)
        new[places, :-1], new[places, -1:] = judge.standardised(data.frames), surprise
        self._waiting = (
            self._waiting + (self._first + len(self._rows) + places).tolist()
        )
        self._rows = np.concatenate([self._rows, new])

    def _scores(self, places: list[int]) -> list[float]:
        if not places:
            return []
        frames, surprise = np.hsplit(self._rows, [-1])
        data = replace(Sequences.from_lengths(frames, [len(frames)]), inputs=surprise)
        rows = np.subtract(places, self._first)
        oddness = self._model.of_stretch(data, rows[0], rows[-1] + 1)
        return [-x for x in oddness[rows - rows[0]].sum(axis=1).tolist()]

    def _answers(self, stop: int, scores: list[float]) -> list[Bunch]:
        """Describe the frames just before number `stop`."""
        return [
            Bunch(index=index, score=score, label=-1 if score < self._offset else 1)
            for index, score in enumerate(scores, stop - len(scores))
        ]
