"""The probabilities of the classes while a sequence arrives.

Causal densities give ``q[c]``, the posterior of class ``c`` given the beginning so far,
and ``w``, the chance that this beginning is nearly all of the sequence. With the whole
bank's posterior ``v`` for the same frames, the answer is ``(1 - w) * q + w * v``.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch

from skdiffusion._bank.fitted import FittedBank
from skdiffusion._core.arrays import Array
from skdiffusion._core.model import FilterState
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.sequences import Sequences
from skdiffusion._persistence import Stored

_BUFFER = 4  # usual lengths; few sequences are longer
_SHARPNESS = 5.0  # of the recipe's members, while they speak alone
_LATE_STATES = (0.7, 0.9)  # along a chain or a clock, where a sequence counts as whole
_LATE_TIME = (0.7, 1.1)  # the same in usual lengths, for one that fits no chain well
_NEGLIGIBLE = 0.01  # a prediction of less weight is not worth its time


class OnlineBankFilter(Stored):
    """The running class probabilities of one sequence, at a bounded cost a frame.

    It is made by `LikelihoodBankClassifier.online_filter`, and not directly. A later
    fit of the bank does not reach it, and it can be pickled at any frame.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the probabilities.
    n_frames : int
        The number of frames so far.
    """

    def __init__(self, bank: FittedBank) -> None:
        self.classes_, self.n_frames = bank.classes.copy(), 0
        self._bank = bank
        self._origin: object = None
        self._frames, self._times = np.empty((0, bank.schema.n_features)), np.empty(0)
        self._monitor, self._believed = bank.monitor(), self._frames
        self._restart()

    def update(self, frame: ArrayLike, *, time: object = None) -> Bunch:
        """Take in the next frame.

        {takes_frame_and_time}

        Returns
        -------
        Bunch
            The ``probabilities`` of the classes, and the likeliest ``label``. After an
            error, the filter is as it was before.
        """
        bank, origin = self._bank, time if self.n_frames == 0 else self._origin
        latest = self._times[-1] if self.n_frames else -np.inf
        clock = bank.schema.read_time(time, origin, latest, timed=bank.traits.is_timed)
        row = bank.schema.read_frame(frame)
        n_kept = int(_BUFFER * bank.causal_summary.length * bank.block_size)
        before = dict(vars(self))
        try:
            self._frames = np.vstack([self._frames, row])[-n_kept:]
            self._times = np.append(self._times, clock)[-n_kept:]
            self._origin, self.n_frames = origin, self.n_frames + 1
            self._believe(row)
            if self.n_frames % bank.block_size == 0:
                self._advance(len(self._frames))
            probabilities = self._probabilities()
        except BaseException:
            vars(self).update(before)
            raise
        label = self.classes_[probabilities.argmax()]
        return Bunch(label=label, probabilities=probabilities)

    def _restart(self) -> None:
        self._states: dict[int, FilterState] = {}
        self._scores = np.full(len(self.classes_), -np.inf)
        self._scores[list(self._bank.causal_handles)] = 0.0
        self._progress = np.zeros(len(self.classes_))
        self._n_scored = 0

    def _believe(self, row: Array) -> None:
        """Keep a frame without its faulty readings; take back those of a new fault."""
        if (before := self._monitor) is None:
            self._believed = self._frames
            return
        self._monitor, row = before.advanced(self._bank.schema, row)
        self._believed = np.vstack([self._believed, row])[-len(self._frames) :]
        has_failed = (self._monitor.is_reported != before.is_reported).any()
        if has_failed and len(self._frames) == self.n_frames:
            data = before.clocks.removed(self._rows(self._frames))
            self._believed = data.without(before.sensors.scan(data)[0]).frames
            self._restart()
            size = self._bank.block_size
            for stop in range(size, self.n_frames, size):
                self._advance(stop)

    def _rows(self, frames: Array, rows: slice = slice(None)) -> Sequences:
        times = None if self._origin is None else self._times[rows]
        return Sequences.from_lengths(frames[rows], [len(frames[rows])], times)

    def _advance(self, stop: int) -> None:
        """Take each causal density's filter through the block that ends at `stop`."""
        bank, features = self._bank, self._bank.causal_features
        n_blocks = 1 + max((1, *features.lags) if features else (0,))
        latest = slice(max(stop - n_blocks * bank.block_size, 0), stop)
        data = bank.causal_frames(self._rows(self._believed, latest))
        data = data.gather(data.lasts, np.ones(1, dtype=np.int64))
        unit = features.step * features.block_size if features else 1.0
        data = replace(data, times=self._times[stop - 1 : stop] / unit)
        states, scores, progress = {}, self._scores.copy(), self._progress.copy()
        for code, handle in bank.causal_handles.items():
            states[code], result = handle.model.advance(
                handle.params, self._states.get(code), data
            )
            scores[code] += result["log_density"][0]
            if features and "clock" in result:
                progress[code] = np.interp(result["clock"][0], _LATE_STATES, (0, 1))
            elif features:
                shares = result["probabilities"][0]
                places = np.arange(1, len(shares) + 1) / len(shares)
                progress[code] = shares @ np.interp(places, _LATE_STATES, (0, 1))
        self._states, self._scores, self._progress = states, scores, progress
        self._n_scored += int(not np.isnan(data.frames).all())

    def _probabilities(self) -> Array:
        bank = self._bank
        is_recipe = bank.causal_features is not None
        sharpness = _SHARPNESS if is_recipe else bank.members.sharpness
        scores = self._scores
        if sharpness is not None:
            units = max(self._n_scored, 1) * np.sqrt(bank.causal.plan.n_varying)
            scores = scores * (sharpness / units)
        early = np.exp(bank.log_posteriors(scores + log(bank.priors)))
        if not (is_recipe or bank.views) or np.isnan(self._frames).all():
            return early
        elapsed = self.n_frames / (bank.causal_summary.length * bank.block_size)
        weight = float(np.interp(elapsed, _LATE_TIME, (0, 1)))
        if (front_end := bank.members.front_end) is not None:
            # Of a repeated movement, any part is as good as the whole.
            progress = float(early @ self._progress) if front_end.aligned_ else 1.0
            weight = max(weight, progress)
        if weight < _NEGLIGIBLE:
            return early
        (whole,) = bank.classify_pieces(self._rows(self._frames), has_ended=False)
        return np.asarray((1 - weight) * early + weight * np.exp(whole))
