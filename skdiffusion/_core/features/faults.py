"""Faults of sensors, told from real signals by what the training data shows.

Everything is in the units of X, and arrays have one entry a feature.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.profiles import Profile, profile, quantiles
from skdiffusion._core.sequences import Sequences

_FEWEST_ENTRIES = 5  # fewer do not show what is normal in a sequence
_UNCOMMON = 0.1  # the share of sequences that may have glitches of any size

# The height of a spike, in ranges of the rest of the signal.
_LEAST_GLITCH = 15.0  # household loads reach 4, and few flares of stars more
_LEEWAY = 10.0  # times the height of common spikes
_ABSURD = 1000.0  # above this a spike is a glitch, however common

_MISSED_CHANGES = 4  # of the dullest training sequence; fewer may be chance
_WIDER, _NARROWER = 10.0, 30.0  # than in training; a short excerpt is narrow too
_OUTLYING = 0.05  # the share of sequences at either end of the ranges in training
_CROWD = 10  # so many sequences are not all outliers by chance


@dataclass(frozen=True)
class Glitches:
    """A glitch is one or two entries far outside the range that a signal sustains.

    Attributes
    ----------
    floor, ceiling : ndarray of shape (n_features,)
        The range that most training sequences stay in. A sequence may widen it.
    height : ndarray of shape (n_features,)
        How many such ranges outside it a glitch lies.
    in_bursts : bool
        Whether a run of one value counts as one entry. Real signals have plateaus, so
        then only an absurd value is a glitch.
    """

    floor: Array
    ceiling: Array
    height: Array
    in_bursts: bool

    @classmethod
    def learn(cls, data: Sequences, *, in_bursts: bool) -> Self:
        """Measure the spikes of the training data, which may itself have glitches."""
        seen, weights = profile(data, in_bursts), data.weights
        draft = cls(
            quantiles(seen.floor, weights, _UNCOMMON),
            quantiles(seen.ceiling, weights, 1 - _UNCOMMON),
            np.full(data.frames.shape[1], _ABSURD),
            in_bursts,
        )
        if in_bursts:
            return draft
        floor, ceiling = draft._sustained(seen)
        peaks = np.array([-seen.low, seen.high])
        heights = (peaks - [-floor, ceiling]) / (ceiling - floor)
        # One extreme value that keeps coming back is a code, such as 9999.
        is_record = peaks == np.fmax.reduce(peaks, axis=1, keepdims=True)
        heights[heights > np.where(is_record, _LEAST_GLITCH, _ABSURD)] = 0.0
        common = quantiles(heights.max(axis=0), weights, 1 - _UNCOMMON)
        return replace(draft, height=np.fmax(_LEEWAY * common, _LEAST_GLITCH))

    def removed(self, data: Sequences) -> Sequences:
        """Return the sequences with NaN for each glitch."""
        seen = profile(data, self.in_bursts)
        floor, ceiling = self._sustained(seen)
        margin = self.height * (ceiling - floor)
        low, high = floor - margin, ceiling + margin
        if not ((seen.low < low) | (seen.high > high)).any():
            return data
        frames = data.frames
        is_wild = (frames < data.per_frame(low)) | (frames > data.per_frame(high))
        # The same code elsewhere in the frame is no reading either.
        code = np.fmax.reduce(np.where(is_wild, frames, np.nan), axis=1, keepdims=True)
        return replace(
            data, frames=np.where(is_wild | (frames == code), np.nan, frames)
        )

    def _sustained(self, seen: Profile) -> tuple[Array, Array]:
        """Return each sequence's range; NaN where it cannot judge, as for a flag."""
        floor = np.minimum(seen.floor, self.floor)
        ceiling = np.maximum(seen.ceiling, self.ceiling)
        can_judge = (ceiling > floor) & (seen.n_entries >= _FEWEST_ENTRIES)
        return np.where(can_judge, floor, np.nan), ceiling


@dataclass(frozen=True)
class Extremes:
    """The bounds of all training sequences; NaN where none is long enough to tell.

    Attributes
    ----------
    low, high : ndarray of shape (n_features,)
        The least and the greatest value.
    narrowest, widest : ndarray of shape (2, n_features)
        The least and the greatest range in a sequence: of all, and of all but outliers.
    dullest : ndarray of shape (n_features,)
        The least share of a sequence's steps at which the value changes.
    """

    low: Array
    high: Array
    narrowest: Array
    widest: Array
    dullest: Array

    @classmethod
    def learn(cls, seen: Profile, weights: Array) -> Self:
        """Take the bounds of sequences without padding or glitches."""
        spans, least, most = _spans(seen), np.fmin.reduce, np.fmax.reduce
        n_steps = np.where(np.isnan(spans), np.nan, seen.n_entries - 1)
        dullest = least(seen.n_changes / n_steps)
        spans[spans == 0] = np.nan
        narrowest = np.array([least(spans), quantiles(spans, weights, _OUTLYING)])
        widest = np.array([most(spans), quantiles(spans, weights, 1 - _OUTLYING)])
        return cls(least(seen.low), most(seen.high), narrowest, widest, dullest)

    def dead(self, seen: Profile) -> Array:
        """Mark, for each sequence, the features that stand still and never did."""
        expected = self.dullest * (seen.n_entries - 1)
        return (_spans(seen) == 0) & (expected >= _MISSED_CHANGES)

    def in_other_units(self, seen: Profile) -> Array:
        """Mark the features whose range or level is far off in most sequences."""
        spans, reach = _spans(seen), _WIDER * (self.high - self.low)
        is_crowd = (spans > 0).sum(axis=0) >= _CROWD
        narrow = np.choose(is_crowd, self.narrowest) / _NARROWER
        is_off = spans > _WIDER * np.choose(is_crowd, self.widest)
        is_off |= (spans > 0) & (spans < narrow)
        is_far = (seen.low > self.high + reach) | (seen.high < self.low - reach)
        is_off |= is_far & (reach > 0) & ~self.dead(seen)
        return 2 * is_off.sum(axis=0) > (seen.n_entries > 0).sum(axis=0)


def _spans(seen: Profile) -> Array:
    return np.where(seen.n_entries >= _FEWEST_ENTRIES, seen.high - seen.low, np.nan)
