"""The ends of recordings: padding, and stillness beyond what training shows.

An axis of length two stands for the start and the end of a sequence.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.profiles import marks_a_class, profile, quantiles
from skdiffusion._core.runtime.compiled import kernel, plain
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

_RARE = 0.05  # a share of the sequences that says nothing about the rest
_LOPSIDED = 3  # padding lies at one end, and a baseline of zeros at both
_STRAY = 0.1  # of the padding; with more such rows elsewhere, they are readings
_JUMP = 1.5  # times the largest step in training
_TOLERANCES = (0.0, 0.2)  # in deviations: a frame that is held, and a sensor at rest
_LEEWAY = 2  # times the longest common stillness; only a longer one is cut


@dataclass(frozen=True)
class Padding:
    """Which rows at the ends are no part of a recording. Rows of NaN never are.

    Attributes
    ----------
    zeros, repeats : ndarray of bool of shape (2,)
        Whether rows of zeros are padding at that end, and whether any repeated row is.
    fill : ndarray of shape (n_features,)
        Another row that the training data is padded with, or NaN.
    jump : ndarray of shape (n_features,)
        A repeated row is padding if a step leads to it that is larger than this, and
        than all others of its sequence.
    """

    zeros: Array
    repeats: Array
    fill: Array
    jump: Array

    @classmethod
    def learn(cls, data: Sequences, codes: Array) -> Self:
        """Take zeros for padding where training has none; find any of its own."""
        data = without_empty_ends(data)
        is_zero, weights = _is_zero(data), data.weights
        zeros = _runs(data, is_zero)
        is_unusual = weights @ (zeros > 0) <= _RARE * weights.sum()
        is_unusual &= ~marks_a_class(zeros > 0, codes, weights)
        fill, bare = np.full(data.n_features, np.nan), data
        are_zeros, are_repeats = is_unusual, np.zeros(2, dtype=bool)
        if _common_length(data):
            # Positions then mean something, so any doubt keeps them.
            are_zeros = ~is_unusual & _pad(data, zeros, is_zero) | (not is_zero.any())
            repeats = _repeats(data)
            are_repeats = _pad(data, repeats, _is_repeated(data))
            are_repeats |= _is_foreign(data, repeats) & (np.ptp(repeats, axis=0) > 0)
            are_repeats &= quantiles(repeats, weights, 0.5) > 0
        for end in np.flatnonzero(are_repeats):
            fill = _commonest(data.frames[_end_rows(data)[:, end]], weights)
            bare = _trimmed(data, (repeats + (repeats > 0)) * are_repeats)
        jump = _JUMP * np.fmax.reduce(_largest_steps(bare))
        return cls(are_zeros, are_repeats, fill, np.where(jump > 0, jump, np.nan))

    def allowing(self, data: Sequences) -> Self:
        """Keep the rows in which new classes end, unless they fill up to one length.

        A sequence's class is unknown when it is cleaned, so this holds for all classes.
        """
        is_cut = self.removed(data).lengths < without_empty_ends(data).lengths
        if len(data) < 3 or 2 * is_cut.sum() <= len(data) or _common_length(data):
            return self
        return replace(self, zeros=np.zeros(2, dtype=bool), jump=np.nan * self.jump)

    def removed(self, data: Sequences) -> Sequences:
        """Return the sequences without padding; one that is all padding stays."""
        data = without_empty_ends(data)
        cuts = _runs(data, _is_zero(data)) * self.zeros
        if self.repeats.any():
            is_fill = np.all(data.frames == self.fill, axis=1)
            cuts = np.maximum(cuts, _runs(data, is_fill) * self.repeats)
        if (repeats := _repeats(data)).any():
            inward = np.minimum(repeats + 1, data.lengths[:, None] - 1) * [1, -1]
            ends = _end_rows(data)
            steps = np.abs(data.frames[ends + inward] - data.frames[ends])
            own = _largest_steps(_trimmed(data, repeats + (repeats > 0)))
            jump = np.maximum(self.jump, np.nan_to_num(own))[:, None]
            is_apart = (repeats > 0) & (steps > jump).any(axis=2)
            cuts = np.maximum(
                cuts, np.where(is_apart, repeats + 1, repeats * self.repeats)
            )
        return _trimmed(data, cuts)


@dataclass(frozen=True)
class Stillness:
    """For how many frames the training sequences stay at their first and last frame.

    Attributes
    ----------
    usual, longest : ndarray of shape (2, 2)
        For each of the `tolerances`: the median run, and the longest that stays.
    length : int
        The length of nearly all training sequences, or zero if they differ.
    tolerances : ndarray of shape (2,)
        How near a frame is to the end if it is held, and if the sensor is at rest.
    """

    usual: Array
    longest: Array
    length: int
    tolerances: Array

    @classmethod
    def learn(cls, data: Sequences, codes: Array) -> Self:
        """Measure standardised sequences; `codes` number their classes."""
        tolerances, weights = np.array(_TOLERANCES), data.weights
        runs = _still_runs(data, tolerances).reshape(len(data), -1)
        usual, common = (quantiles(runs, weights, q) for q in (0.5, 1 - _RARE))
        is_long = runs > _LEEWAY * common
        of_class = quantiles(np.where(is_long, runs, np.nan), weights, 1.0)
        # Some writers hesitate before some letters, and that must not make it usual.
        is_signal = marks_a_class(is_long, codes, weights, least_share=0.5)
        common = np.where(is_signal, of_class, common)
        longest = _LEEWAY * common.reshape(2, 2)
        return cls(usual.reshape(2, 2), longest, _common_length(data), tolerances)

    def removed(self, data: Sequences) -> Sequences:
        """Cut unusual stillness down to the usual, or to the common length."""
        runs = _still_runs(data, self.tolerances)
        if not self.length:
            is_long = runs > self.longest
            held, resting = np.where(is_long, runs - self.usual, 0).swapaxes(0, 1)
            return _trimmed(data, np.where(held > 0, held, resting))
        # Here the excess is known. It comes off the held frames or, if those are too
        # few, off the frames at rest. What is left of them is shared as is usual.
        excess = np.maximum(data.lengths - self.length, 0)
        held, resting = (runs - 1).swapaxes(0, 1)
        spare = np.where((held.sum(axis=1) >= excess)[:, None], held, resting)
        slack = np.maximum(spare.sum(axis=1) - excess, 0)
        kept = slack * self.usual[0, 0] // self.usual[0].sum()
        first = np.clip(spare[:, 0] - kept, 0, excess)
        last = np.minimum(excess - first, spare[:, 1])
        first = np.minimum(excess - last, spare[:, 0])
        return _trimmed(data, np.column_stack([first, last]))


def without_empty_ends(data: Sequences) -> Sequences:
    """Drop the rows of NaN at both ends of each sequence that has any other."""
    if not np.isnan(data.frames.min()):
        return data
    return _trimmed(data, _runs(data, np.all(np.isnan(data.frames), axis=1)))


def measured_part(data: Sequences) -> Sequences:
    """Do the same, and keep a single row of a sequence that is all NaN."""
    cuts = _runs(data, np.all(np.isnan(data.frames), axis=1))
    cuts[:, 0] = np.minimum(cuts[:, 0], data.lengths - 1)
    cuts[:, 1] %= data.lengths
    return _trimmed(data, cuts)


def openings(data: Sequences, n_frames: Array | int) -> Sequences:
    """Cut each sequence after so many frames."""
    excess = np.maximum(data.lengths - n_frames, 0)
    return _trimmed(data, np.outer(excess, [0, 1]))


def from_time_zero(data: Sequences) -> Sequences:
    """Count any times from each sequence's first frame."""
    if data.times is None:
        return data
    return replace(data, times=data.times - data.per_frame(data.times[data.starts]))


def _is_zero(data: Sequences) -> Array:
    return np.all(data.frames == 0, axis=1)


def _is_repeated(data: Sequences) -> Array:
    """Mark the rows that equal the one before them."""
    return np.all(data.changes(data.frames) == 0, axis=1)


def _repeats(data: Sequences) -> Array:
    """Count the copies of the row at each end."""
    return _still_runs(data, np.zeros(1))[:, 0] - 1


def _largest_steps(data: Sequences) -> Array:
    return np.fmax.reduceat(np.abs(data.changes(data.frames)), data.starts)


def _is_foreign(data: Sequences, repeats: Array) -> Array:
    """Tell at which end the repeated row mostly lies far outside the rest's range."""
    rest = profile(_trimmed(data, repeats + (repeats > 0)))
    ends = data.frames[_end_rows(data)]
    reach = rest.ceiling - rest.floor
    low, high = (rest.floor - reach)[:, None], (rest.ceiling + reach)[:, None]
    is_far = (((ends < low) | (ends > high)) & (reach > 0)[:, None]).any(axis=2)
    return np.asarray(2 * data.weights @ (is_far & (repeats > 0)) > data.weights.sum())


def _end_rows(data: Sequences) -> Array:
    return np.column_stack([data.starts, data.lasts])


def _commonest(rows: Array, weights: Array) -> Array:
    """Return the row that has most of the weight, or NaN if none has."""
    median = quantiles(rows, weights, 0.5)
    has_most = 2 * weights @ np.all(rows == median, axis=1) > weights.sum()
    return median if has_most else np.nan * median


def _pad(data: Sequences, runs: Array, is_marked: Array) -> Array:
    """Tell at which end some runs of marked rows only fill sequences up.

    Such runs are of unequal length, mostly at one end, and hardly seen elsewhere.
    """
    at_ends = data.weights @ runs
    within = data.weights @ data.sum(is_marked.astype(np.int64)) - at_ends.sum()
    return np.asarray(
        (np.ptp(runs, axis=0) > 0)
        & (at_ends > _LOPSIDED * at_ends[::-1])
        & (within <= _STRAY * at_ends)
    )


def _common_length(data: Sequences) -> int:
    shortest = weighted_quantile(data.lengths, data.weights, _RARE)
    longest = weighted_quantile(data.lengths, data.weights, 1 - _RARE)
    return int(longest) if shortest == longest else 0


def _runs(data: Sequences, marked: Array) -> Array:
    """Count the marked rows in a row at each end of each sequence."""
    others = np.concatenate([[-1], np.flatnonzero(~marked), [len(marked)]])
    bounds = np.searchsorted(others, data.offsets)
    leading = others[bounds[:-1]] - data.starts
    trailing = data.lasts - others[bounds[1:] - 1]
    return np.minimum(np.column_stack([leading, trailing]), data.lengths[:, None])


def _trimmed(data: Sequences, cuts: Array) -> Sequences:
    """Drop rows at the ends of each sequence, unless none would be left."""
    if not cuts.any():
        return data
    cuts = cuts * (cuts.sum(axis=1) < data.lengths)[:, None]
    kept = data.with_lengths(data.lengths - cuts.sum(axis=1))
    rows = kept.per_frame(data.starts + cuts[:, 0]) + kept.positions
    return from_time_zero(data.gather(rows, kept.lengths))


def _still_runs(data: Sequences, tolerances: Array) -> Array:
    runs = np.empty((len(data), len(tolerances), 2), dtype=np.int64)
    _write_still_runs(plain(data.frames), data.offsets, plain(tolerances), runs)
    return runs


@kernel
def _write_still_runs(
    frames: Array, offsets: Array, tolerances: Array, runs: Array
) -> None:
    """Count the frames from each end on that are near it, and have its gaps."""
    for s, level, side in np.ndindex(runs.shape):
        end, stride = (offsets[s], 1) if side == 0 else (offsets[s + 1] - 1, -1)
        run, is_still = 1, True
        while is_still and run < offsets[s + 1] - offsets[s]:
            for i in range(frames.shape[1]):
                x, y = frames[end, i], frames[end + stride * run, i]
                is_near = abs(x - y) <= tolerances[level]
                is_still &= is_near or (np.isnan(x) and np.isnan(y))
            run += is_still
        runs[s, level, side] = run
