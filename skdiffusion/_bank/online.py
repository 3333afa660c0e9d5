"""The probabilities of the classes while a sequence arrives.

Causal densities give ``q[c]``, the posterior of class ``c`` given the beginning so far,
and ``w``, the chance that this beginning is nearly all of the sequence. With the whole
bank's posterior ``v``, the answer is ``(1 - w) * q + w * v``. The whole bank takes as
long as dozens of frames, so it is asked only now and then, as `Pacing` says. In
between, ``v`` changes by the same factors as ``q``.
"""

from __future__ import annotations

import warnings
from dataclasses import replace
from itertools import count

import numpy as np
from scipy.special import softmax
from sklearn.utils import Bunch

from skdiffusion._bank.fitted import FittedBank
from skdiffusion._bank.followers import States
from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.stream import Stream

_BUFFER = 4  # usual lengths; few sequences are longer
_LATE_TIME = (0.7, 1.1)  # usual lengths, over which a sequence comes to count as whole
_NEGLIGIBLE = 0.01  # a posterior of less weight is not worth its time
_TINY = 1e-300  # keeps the logarithm of a probability finite
_HURRY = 5  # so many times sooner is the bank asked again, if another class leads


class OnlineBankFilter(Stream[Bunch]):
    """The running class probabilities of one sequence, at a bounded cost a frame.

    It is made by `LikelihoodBankClassifier.online_filter`, and not directly. Each
    answer has the ``probabilities`` of the classes, and the likeliest ``label``. A
    later fit of the bank does not reach it, and it can be pickled at any frame.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the probabilities.
    n_frames : int
        The number of frames so far.
    """

    # Of the latest time that the bank was asked: log(v / q), the frame, and who led.
    _verdict: tuple[Array, int, int] | None = None

    def __init__(self, bank: FittedBank) -> None:
        self.classes_, self.n_frames, self._bank = bank.classes.copy(), 0, bank
        self._frames, self._times = np.empty((0, bank.schema.n_features)), np.empty(0)
        self._monitor, self._believed = bank.monitor(), self._frames
        self._restart()

    def _reading(self) -> tuple[DataSchema, bool]:
        return self._bank.schema, self._bank.traits.is_timed

    def _advance(self, data: Sequences, cells: Array) -> list[Bunch]:
        rows = self._follow(data.frames, data.clock, self.n_frames)
        labels = self.classes_[rows.argmax(axis=1)]
        return [
            Bunch(label=label, probabilities=row)
            for label, row in zip(labels, rows, strict=True)
        ]

    def _restart(self) -> None:
        self._states: States | None = None
        self._verdict = None
        self._scores = np.full(len(self.classes_), -np.inf)
        self._scores[self._bank.followers.codes] = 0.0
        self._progress, self._n_scored = np.zeros(len(self.classes_)), 0

    def _follow(self, frames: Array, times: Array, first: int) -> Array:
        """Return the probabilities after each frame; `first` frames came before."""
        bank, before, believed = self._bank, self._monitor, frames
        if before and len(frames) > 1 and before.would_report(frames):
            rows = zip(frames[:, None], times[:, None], count(first))
            return np.vstack([self._follow(*row) for row in rows])
        has_failed = False
        if before:
            monitor, believed = before.advanced(bank.schema, frames)
            has_failed = (monitor.is_reported != before.is_reported).any()
            self._monitor = monitor
        self._frames = np.concatenate([self._frames, frames])
        self._believed = np.concatenate([self._believed, believed])
        self._times = np.concatenate([self._times, times])
        n_kept, stop = self._n_kept, first + len(frames)
        if before and has_failed and stop <= n_kept:
            # Take back the readings of the broken sensor, and follow the rest anew.
            data = before.clocks.removed(self._rows(self._frames, slice(None)))
            self._believed = data.without(before.sensors.scan(data)[0]).frames
            self._restart()
            self._listen(0, first, 0)
        shift = len(self._frames) - stop  # from a frame's number to its row
        early, weights = self._early(*self._listen(first, stop, shift), first)
        result = self._with_verdicts(early, weights, first, shift)
        self._frames, self._times = self._frames[-n_kept:], self._times[-n_kept:]
        self._believed = self._believed[-n_kept:]
        return result

    @property
    def _n_past(self) -> int:
        """How many earlier blocks the features of a block read."""
        features = self._bank.causal_features
        return max((1, *features.lags)) if features else 0

    @property
    def _n_kept(self) -> int:
        n_blocks = max(_BUFFER * self._bank.causal_summary.length, self._n_past + 1)
        return int(n_blocks * self._bank.block_size)

    def _rows(self, frames: Array, rows: slice) -> Sequences:
        times = None if self._origin is None else self._times[rows]
        return Sequences.from_lengths(frames[rows], [len(frames[rows])], times)

    def _listen(self, first: int, stop: int, shift: int) -> tuple[Array, Array, Array]:
        """Take the causal densities through the blocks that some frames complete.

        Returns, after each of those frames, each class's score and progress, and the
        number of blocks that had any entry.
        """
        bank, features = self._bank, self._bank.causal_features
        size, codes = bank.block_size, bank.followers.codes
        begun, n_new = first // size, stop // size - first // size
        scores = self._scores[None].repeat(n_new + 1, axis=0)
        progress = self._progress[None].repeat(n_new + 1, axis=0)
        n_scored = np.full(n_new + 1, self._n_scored)
        if n_new:
            n_past, start = min(self._n_past, begun), begun * size + shift
            rows = slice(start - n_past * size, start + n_new * size)
            data = self._rows(self._believed, rows)
            if not features:  # an input may be a function of the time
                data = bank.causal_frames(replace(data, times=self._times[rows]))
            else:
                data = bank.causal_frames(data)
                times = self._times[start + size - 1 : rows.stop : size]
                times = times / (features.step * size)
                data = replace(data.piece(n_past, n_past + n_new), times=times)
            self._states, gains, places = bank.followers.advance(self._states, data)
            scores[1:, codes] += gains.T.cumsum(axis=0)
            progress[1:, codes] = places.T
            n_scored[1:] += np.cumsum(~np.isnan(data.frames).all(axis=1))
            if scores[-1].max() == -np.inf < scores[0].max():
                warnings.warn(
                    "The frames so far have probability zero under every class, so "
                    "the filter gives the priors from here on. Raise alpha.",
                    UserWarning,
                    stacklevel=6,
                )
            self._scores, self._progress = scores[-1], progress[-1]
            self._n_scored = int(n_scored[-1])
        latest = np.arange(first + 1, stop + 1) // size - begun
        return scores[latest], progress[latest], n_scored[latest]

    def _early(
        self, scores: Array, progress: Array, n_scored: Array, first: int
    ) -> tuple[Array, Array]:
        """Return the members' posterior after each frame, and the bank's weight."""
        bank, pacing = self._bank, self._bank.pacing
        length, is_recipe = bank.causal_summary.length, bank.causal_features is not None
        if is_recipe or bank.members.sharpness is not None:
            own = pacing.sharpness_at(n_scored) if is_recipe else bank.members.sharpness
            units = np.maximum(n_scored, 1) * np.sqrt(bank.causal.plan.n_varying)
            scores = scores * (own / units)[:, None]
        early = np.exp(bank.log_posteriors(scores + log(bank.priors)))
        if not (is_recipe or bank.views):
            return early, np.zeros(len(early))
        elapsed = (first + 1 + np.arange(len(early))) / (length * bank.block_size)
        # Of a repeated movement, any part is about as good as the whole.
        is_repeated = is_recipe and not getattr(bank.members.front_end, "aligned_", 1)
        late = pacing.late_in_repeats if is_repeated else _LATE_TIME
        progress = (early * progress).sum(axis=1) * (not is_repeated)
        return early, np.maximum(np.interp(elapsed, late, (0, 1)), progress)

    def _with_verdicts(
        self, early: Array, weights: Array, first: int, shift: int
    ) -> Array:
        """Mix in the whole bank's latest posterior, and ask anew when that is due."""
        bank, pacing, result = self._bank, self._bank.pacing, early.copy()
        log_early = np.log(early + _TINY)
        for row in np.flatnonzero(weights >= _NEGLIGIBLE).tolist():
            now, leader, weight = first + row, int(early[row].argmax()), weights[row]
            is_due = weight >= pacing.least_weight
            if self._verdict is not None:
                _, then, former = self._verdict
                is_due &= (now - then) * (
                    _HURRY if leader != former else 1
                ) >= pacing.interval
            stop = now + 1 + shift
            recent = slice(max(stop - self._n_kept, 0), stop)
            if is_due and not np.isnan(self._frames[recent]).all():
                so_far = self._rows(self._frames, recent)
                (whole,) = bank.classify_pieces(so_far, has_ended=False)
                self._verdict = whole - log_early[row], now, leader
            if self._verdict is not None:
                whole = softmax(self._verdict[0] + log_early[row])
                result[row] += weight * (whole - early[row])
        return result
