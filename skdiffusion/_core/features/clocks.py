"""Columns that only tell the time, such as an export's time stamps or frame counter.

A model would learn from them when a recording was made, and how long it had lasted.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features import trajectories
from skdiffusion._core.features.profiles import profile, quantiles
from skdiffusion._core.sequences import Sequences

_FEWEST_FRAMES = 5  # fewer may well rise by chance
_FALLS = 0.05  # the share of the steps at which a clock may go back, as stamps jitter
_MOST_BEND = 0.08  # of its rise; the mean distance of a clock from a straight line
_SAME_RATE = 1.5, 1.1  # ratios of the rates: of their quartiles, and among the classes
_EPOCH = 1e6  # a level so many times the step has no other use than as a date
_EXACT = 1e-3  # of its rise; no measurement stays so near a straight line


@dataclass(frozen=True)
class Clocks:
    """The columns that rise steadily, and equally fast, in the training sequences.

    Attributes
    ----------
    columns : ndarray of int
    """

    columns: Array

    @classmethod
    def learn(cls, data: Sequences, codes: Array) -> Self:
        """Find them, unless nothing else moves. `codes` number the classes."""
        seen = profile(data)
        moves = (seen.n_changes > 0).any(axis=0)
        steps = np.diff(data.frames, axis=0, prepend=np.nan)
        steps[data.starts] = np.nan
        falls = (data.weights @ data.sum(steps < 0)) / (data.weights @ data.lengths)
        is_complete = data.sum(~np.isnan(steps)) > data.lengths[:, None] / 2
        rising = moves & (falls <= _FALLS) & is_complete.all(axis=0)
        columns = [
            column
            for column in np.flatnonzero(rising)
            if _is_steady(replace(data, frames=data.frames[:, [column]]), codes)
        ]
        return cls(np.array(columns if len(columns) < moves.sum() else [], dtype=int))

    def removed(self, data: Sequences) -> Sequences:
        """Return the sequences with zeros for the clocks; NaN in an empty frame."""
        if not self.columns.size:
            return data
        frames = data.frames.copy()
        frames[:, self.columns] = np.nan
        is_empty = np.isnan(frames).all(axis=1, keepdims=True)
        frames[:, self.columns] = np.where(is_empty, np.nan, 0.0)
        return replace(data, frames=frames)


def _is_steady(column: Sequences, codes: Array) -> bool:
    """Tell whether a column that hardly ever falls rises as a clock does."""
    column, weights = trajectories.interpolated(column), column.weights

    def quantile(values: Array, share: float = 0.5) -> float:
        judged = np.where(column.lengths >= _FEWEST_FRAMES, values, np.nan)
        return float(quantiles(judged[:, None], weights, share)[0])

    values = column.frames[:, 0]
    first, last = values[column.starts], values[column.offsets[1:] - 1]
    rise = last - first
    if quantile(first) > _EPOCH * quantile(rise / column.lengths, 0.9) > 0:
        return True
    durations = column.clock[column.offsets[1:] - 1]
    rates = rise / np.where(durations > 0, durations, np.nan)
    lead = values - column.per_frame(first) - column.per_frame(rates) * column.clock
    bends = np.abs(column.sum(lead)) / column.lengths / np.where(rise > 0, rise, np.nan)
    slow, quick = quantile(rates, 0.25), quantile(rates, 0.75)
    if not (slow > 0 and quantile(bends) <= _MOST_BEND):
        return False
    # Devices may sample at several rates, as long as those do not follow the classes.
    lows, highs = np.transpose(
        [
            [quantile(np.where(codes == c, rates, np.nan), q) for q in (0.1, 0.9)]
            for c in set(codes)
        ]
    )
    is_exact = quantile(column.sum(np.abs(lead)) / column.lengths - _EXACT * rise) <= 0
    return bool(
        np.fmax.reduce(lows) <= _SAME_RATE[1] * np.fmin.reduce(highs)
        and (quick <= _SAME_RATE[0] * slow or (is_exact and len(lows) > 1))
    )
