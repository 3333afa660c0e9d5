"""What a recorder adds to a signal: clocks and glitches.

A *clock* is a column that only tells the time, such as an export's time stamps or frame
counter. A model would learn from it when a recording was made, and how long it lasted.
A *glitch* is one or two entries far outside the range that a signal sustains.

Everything is in the units of X, and arrays have one entry a feature.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features import trajectories
from skdiffusion._core.features.profiles import (
    FEWEST_ENTRIES,
    Profile,
    marks_a_class,
    profile,
    quantiles,
)
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

_FALLS = 0.05  # the share of the steps at which a clock may go back, as stamps jitter
_MOST_BEND = 0.08  # of its rise; the mean distance of a clock from a straight line
_SAME_RATE = 1.5, 1.1  # ratios of the rates: of their quartiles, and among the classes
_EPOCH = 1e6  # a level so many times the step has no other use than as a date
_EXACT = 1e-3  # of its rise; no measurement stays so near a straight line

_UNCOMMON = 0.1  # the share of sequences that may have glitches of any size

# The height of a spike, in ranges of the rest of the signal.
_LEAST_GLITCH = 15.0  # household loads reach 4, and few flares of stars more
_LEEWAY = 10.0  # times the height of common spikes
_ABSURD = 1000.0  # no reading is so high, however common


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
        steps = data.changes(data.frames)
        falls = (data.weights @ data.sum(steps < 0)) / (data.weights @ data.lengths)
        is_complete = data.sum(~np.isnan(steps)) > data.lengths[:, None] / 2
        rising = moves & (falls <= _FALLS) & is_complete.all(axis=0)
        candidates = np.flatnonzero(rising).tolist()
        columns = [i for i in candidates if _is_steady(data.of_columns([i]), codes)]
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
        judged = np.where(column.lengths >= FEWEST_ENTRIES, values, np.nan)
        return weighted_quantile(judged, weights, share)

    values = column.frames[:, 0]
    first, last = values[column.starts], values[column.lasts]
    rise = last - first
    if quantile(first) > _EPOCH * quantile(rise / column.lengths, 0.9) > 0:
        return True
    durations = column.clock[column.lasts]
    rates = rise / np.where(durations > 0, durations, np.nan)
    lead = values - column.per_frame(first) - column.per_frame(rates) * column.clock
    bends = np.abs(column.sum(lead)) / column.lengths / np.where(rise > 0, rise, np.nan)
    slow, quick = quantile(rates, 0.25), quantile(rates, 0.75)
    if not (slow > 0 and quantile(bends) <= _MOST_BEND):
        return False
    # Devices may sample at several rates, as long as those do not follow the classes.
    by_class = [np.where(codes == code, rates, np.nan) for code in set(codes)]
    lows, highs = ([quantile(own, share) for own in by_class] for share in (0.1, 0.9))
    is_exact = quantile(column.sum(np.abs(lead)) / column.lengths - _EXACT * rise) <= 0
    return bool(
        np.fmax.reduce(lows) <= _SAME_RATE[1] * np.fmin.reduce(highs)
        and (quick <= _SAME_RATE[0] * slow or (is_exact and len(lows) > 1))
    )


@dataclass(frozen=True)
class Glitches:
    """How high a spike must be to count as missing.

    Attributes
    ----------
    floor, ceiling : ndarray of shape (n_features,)
        The range that most training sequences stay in. A sequence may widen it.
    height : ndarray of shape (n_features,)
        How many such ranges outside it a glitch lies.
    in_bursts : bool
        Whether a run of one value counts as one entry. Real signals have plateaus, so
        then only an absurd value is a glitch.
    highest : float
        A spike that stays is clipped to this height, or it would set the scale.
    fewest_entries : int
        A sequence with fewer is left alone.
    """

    floor: Array
    ceiling: Array
    height: Array
    in_bursts: bool
    highest: float = _ABSURD
    fewest_entries: int = FEWEST_ENTRIES

    @classmethod
    def learn(cls, data: Sequences, codes: Array, *, in_bursts: bool) -> Self:
        """Measure the spikes of the training data, which may itself have glitches."""
        seen, weights = profile(data, in_bursts), data.weights
        draft = cls(
            quantiles(seen.floor, weights, _UNCOMMON),
            quantiles(seen.ceiling, weights, 1 - _UNCOMMON),
            np.full(data.frames.shape[1], _ABSURD),
            in_bursts,
        )
        floor, ceiling = draft.sustained(seen)
        peaks = np.array([-seen.low, seen.high])
        heights = (peaks - [-floor, ceiling]) / (ceiling - floor)
        limit = draft.height
        if not in_bursts:
            # One extreme value that keeps coming back is a code, such as 9999.
            is_record = peaks == np.fmax.reduce(peaks, axis=1, keepdims=True)
            is_code = heights > np.where(is_record, _LEAST_GLITCH, _ABSURD)
            real = np.where(is_code, 0.0, heights).max(axis=0)
            common = quantiles(real, weights, 1 - _UNCOMMON)
            limit = np.fmax(_LEEWAY * common, _LEAST_GLITCH)
        for side in heights:
            is_over = side > limit
            typical = quantiles(np.where(is_over, side, np.nan), weights, 0.5)
            is_signal = marks_a_class(is_over, codes, weights)
            limit = np.where(is_signal, _LEEWAY * typical, limit)
        return replace(draft, height=limit)

    def removed(self, data: Sequences) -> Sequences:
        """Return the sequences with NaN for each glitch."""
        seen = profile(data, self.in_bursts)
        floor, ceiling = self.sustained(seen)

        def bounds(height: Array | float) -> tuple[Array, Array]:
            margin = height * (ceiling - floor)
            return floor - margin, ceiling + margin

        low, high = bounds(np.minimum(self.height, self.highest))
        if not ((seen.low < low) | (seen.high > high)).any():
            return data
        frames, (low, high) = data.frames, map(data.per_frame, bounds(self.height))
        is_wild = (frames < low) | (frames > high)
        # The same code elsewhere in the frame is no reading either.
        code = np.fmax.reduce(np.where(is_wild, frames, np.nan), axis=1, keepdims=True)
        is_wild |= frames == code
        low, high = map(data.per_frame, bounds(self.highest))
        frames = np.select(
            [is_wild, frames < low, frames > high], [np.nan, low, high], frames
        )
        return replace(data, frames=frames)

    def sustained(self, seen: Profile) -> tuple[Array, Array]:
        """Return each sequence's range; NaN where it cannot judge, as for a flag."""
        floor = np.minimum(seen.floor, self.floor)
        ceiling = np.maximum(seen.ceiling, self.ceiling)
        can_judge = (ceiling > floor) & (seen.n_entries >= self.fewest_entries)
        return np.where(can_judge, floor, np.nan), ceiling
