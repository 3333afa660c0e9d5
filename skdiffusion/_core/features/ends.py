"""The ends of recordings: padding, and stillness beyond what training shows.

An axis of length two stands for the start and the end of a sequence.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.profiles import quantiles
from skdiffusion._core.runtime.compiled import kernel, plain
from skdiffusion._core.sequences import Sequences

_RARE = 0.05  # a share of the sequences that says nothing about the rest
_LOPSIDED = 3  # padding lies at one end, and a baseline of zeros at both
_STRAY_ZEROS = 0.1  # of the padding; with more zeros elsewhere, zero is a value
_TOLERANCES = (0.0, 0.2)  # in deviations: a frame that is held, and a sensor at rest
_LEEWAY = 2  # times the longest common stillness; only a longer one is cut


@dataclass(frozen=True)
class Padding:
    """Which rows at the ends are no part of a recording. Rows of NaN never are.

    Attributes
    ----------
    zeros : ndarray of bool of shape (2,)
        Whether rows of zeros are padding at that end.
    """

    zeros: Array

    @classmethod
    def learn(cls, data: Sequences) -> Self:
        """Take zeros for padding where training has none, or is padded with them."""
        data = without_empty_ends(data)
        is_zero, weights = _is_zero(data), data.weights
        runs = _runs(data, is_zero)
        is_unusual = weights @ (runs > 0) <= _RARE * weights.sum()
        if not _common_length(data):
            return cls(is_unusual)
        at_ends = weights @ runs
        within = weights @ data.sum(is_zero.astype(np.int64)) - at_ends.sum()
        is_padded = (
            ~is_unusual
            & (np.ptp(runs, axis=0) > 0)
            & (at_ends > _LOPSIDED * at_ends[::-1])
            & (within <= _STRAY_ZEROS * at_ends)
        )
        # Positions in sequences of one length mean something, so any doubt keeps them.
        return cls(is_padded | (not is_zero.any()))

    def removed(self, data: Sequences) -> Sequences:
        """Return the sequences without padding; one that is all padding stays."""
        data = without_empty_ends(data)
        return _trimmed(data, _runs(data, _is_zero(data)) * self.zeros)


@dataclass(frozen=True)
class Stillness:
    """For how many frames the training sequences stay at their first and last frame.

    Attributes
    ----------
    usual, longest : ndarray of shape (n_tolerances, 2)
        The median, and the most in all but a few sequences.
    length : int
        The length of nearly all training sequences, or zero if they differ.
    """

    usual: Array
    longest: Array
    length: int

    @classmethod
    def learn(cls, data: Sequences) -> Self:
        """Measure standardised sequences."""
        runs = _still_runs(data).reshape(len(data), -1)
        usual, longest = (
            quantiles(runs, data.weights, share).reshape(-1, 2)
            for share in (0.5, 1 - _RARE)
        )
        return cls(usual, longest, _common_length(data))

    def removed(self, data: Sequences) -> Sequences:
        """Cut unusual stillness down to the usual, or to the common length."""
        runs = _still_runs(data)
        if not self.length:
            is_long = runs > _LEEWAY * self.longest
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


def _is_zero(data: Sequences) -> Array:
    return np.all(data.frames == 0, axis=1)


def _common_length(data: Sequences) -> int:
    shortest, longest = (
        quantiles(data.lengths[:, None], data.weights, share)[0]
        for share in (_RARE, 1 - _RARE)
    )
    return int(longest) if shortest == longest else 0


def _runs(data: Sequences, marked: Array) -> Array:
    """Count the marked rows in a row at each end of each sequence."""
    others = np.concatenate([[-1], np.flatnonzero(~marked), [len(marked)]])
    bounds = np.searchsorted(others, data.offsets)
    leading = others[bounds[:-1]] - data.starts
    trailing = data.offsets[1:] - 1 - others[bounds[1:] - 1]
    return np.minimum(np.column_stack([leading, trailing]), data.lengths[:, None])


def _trimmed(data: Sequences, cuts: Array) -> Sequences:
    """Drop rows at the ends of each sequence, unless none would be left."""
    if not cuts.any():
        return data
    cuts = cuts * (cuts.sum(axis=1) < data.lengths)[:, None]
    kept = data.with_lengths(data.lengths - cuts.sum(axis=1))
    rows = kept.per_frame(data.starts + cuts[:, 0]) + kept.positions
    data = data.gather(rows, kept.lengths)
    if data.times is None:
        return data
    return replace(data, times=data.times - data.per_frame(data.times[data.starts]))


def _still_runs(data: Sequences) -> Array:
    runs = np.empty((len(data), len(_TOLERANCES), 2), dtype=np.int64)
    _write_still_runs(plain(data.frames), data.offsets, runs)
    return runs


@kernel
def _write_still_runs(frames: Array, offsets: Array, runs: Array) -> None:
    """Count the frames from each end on that are near it, and have its gaps."""
    for s, level, side in np.ndindex(runs.shape):
        end, way = (offsets[s], 1) if side == 0 else (offsets[s + 1] - 1, -1)
        run, is_still = 1, True
        while is_still and run < offsets[s + 1] - offsets[s]:
            for i in range(frames.shape[1]):
                x, y = frames[end, i], frames[end + way * run, i]
                is_near = abs(x - y) <= _TOLERANCES[level]
                is_still &= is_near or (np.isnan(x) and np.isnan(y))
            run += is_still
        runs[s, level, side] = run
