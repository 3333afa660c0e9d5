"""Glitches: one or two entries far outside the range that a signal sustains.

Everything is in the units of X, and arrays have one entry a feature.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.profiles import (
    Profile,
    marks_a_class,
    profile,
    quantiles,
)
from skdiffusion._core.sequences import Sequences

_FEWEST_ENTRIES = 5  # fewer do not show what is normal in a sequence
_UNCOMMON = 0.1  # the share of sequences that may have glitches of any size

# The height of a spike, in ranges of the rest of the signal.
_LEAST_GLITCH = 15.0  # household loads reach 4, and few flares of stars more
_LEEWAY = 10.0  # times the height of common spikes
_ABSURD = 1000.0  # no reading is so high, however common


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
    fewest_entries: int = _FEWEST_ENTRIES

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
        floor, ceiling = draft._sustained(seen)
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
        floor, ceiling = self._sustained(seen)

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

    def _sustained(self, seen: Profile) -> tuple[Array, Array]:
        """Return each sequence's range; NaN where it cannot judge, as for a flag."""
        floor = np.minimum(seen.floor, self.floor)
        ceiling = np.maximum(seen.ceiling, self.ceiling)
        can_judge = (ceiling > floor) & (seen.n_entries >= self.fewest_entries)
        return np.where(can_judge, floor, np.nan), ceiling
