"""From recordings as they come to paths that every view of the data can rely on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features import trajectories
from skdiffusion._core.features.ends import Padding, Stillness, without_empty_ends
from skdiffusion._core.features.faults import Extremes, Glitches
from skdiffusion._core.features.profiles import Profile, profile
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments

_OFTEN_ABSENT = 0.05  # of sequences; to marginalise a channel in more is too slow
_DIGITS = 9  # beyond these, rounding would decide between columns of one shape
# In steps. Clocks tick in simple fractions of a step, and this is far from all of them,
# so the rounding of large times cannot change a length.
_OVERHANG = 0.382


@dataclass(frozen=True)
class Cleaned:
    """What changes within each sequence, and what does not.

    Attributes
    ----------
    paths : Sequences
        Standardised and evenly spaced, with at least one column. Only a channel that a
        sequence never shows may be NaN.
    static : ndarray of shape (n_sequences, n_static)
        Standardised; NaN where it is unknown.
    """

    paths: Sequences
    static: Array


@dataclass(frozen=True)
class Cleaning:
    """What is usual in the training data. The manual gives the rules.

    Attributes
    ----------
    mean, scale : ndarray of shape (n_features,)
        Of the frames, without padding and glitches.
    channels, static : ndarray of int
        The columns of X that the paths and the static values come from. Their order
        follows from their values, so that the order in X cannot matter.
    step : float
        The time between resampled frames, or one if there are no times.
    fills : bool
        Whether a channel that a sequence never shows is set to its mean.
    """

    padding: Padding
    bursts: Glitches
    spikes: Glitches
    stillness: Stillness
    extremes: Extremes
    mean: Array
    scale: Array
    channels: Array
    static: Array
    step: float
    fills: bool

    @classmethod
    def learn(cls, data: Sequences) -> Self:
        """Measure the training data, each step on what the one before leaves."""
        padding = Padding.learn(data)
        data = padding.removed(data)
        bursts = Glitches.learn(data, in_bursts=True)
        data = bursts.removed(data)
        spikes = Glitches.learn(data, in_bursts=False)
        data = without_empty_ends(spikes.removed(data))
        mean, scale, varies, _ = column_moments(data)
        seen = profile(data)
        moves = varies & (seen.n_changes > 0).any(axis=0)
        if not moves.any():  # as in a plain table, whose rows are all there is
            moves = varies | (not varies.any())
        data = replace(data, frames=(data.frames - mean) / scale)
        order = _by_shape(data)
        is_partial = (seen.n_entries[:, moves] == 0).any(axis=1)
        return cls(
            padding,
            bursts,
            spikes,
            Stillness.learn(data),
            Extremes.learn(seen, data.weights),
            mean,
            scale,
            channels=order[moves[order]],
            static=order[(varies & ~moves)[order]],
            step=trajectories.grid_step(data),
            fills=bool(np.average(is_partial, weights=data.weights) > _OFTEN_ABSENT),
        )

    def apply(self, data: Sequences) -> Cleaned:
        """Clean each sequence on its own."""
        parts = list(data.map(self._cleaned))
        if len(parts) == 1:
            return parts[0]
        paths = Sequences.joined([part.paths for part in parts])
        return Cleaned(paths, np.concatenate([part.static for part in parts]))

    def readings(self, data: Sequences) -> Sequences:
        """Return the data without padding and glitches, in its own units."""
        data = self.bursts.removed(self.padding.removed(data))
        return without_empty_ends(self.spikes.removed(data))

    def faults(self, data: Sequences) -> tuple[Array, Array]:
        """Mark each sequence's dead features, and the features in other units."""
        parts = data.map(lambda chunk: profile(self.readings(chunk)))
        seen = Profile(*np.concatenate(list(parts), axis=1))
        return self.extremes.dead(seen), self.extremes.in_other_units(seen)

    def in_units(self, paths: Sequences) -> Sequences:
        """Give paths the columns and units of X; other columns are at their mean."""
        frames = np.zeros((len(paths.frames), len(self.mean)))
        frames[:, self.channels] = paths.frames
        return replace(paths, frames=self.mean + self.scale * frames)

    def _cleaned(self, data: Sequences) -> Cleaned:
        data = self.readings(data)
        data = replace(data, frames=(data.frames - self.mean) / self.scale)
        static = np.fmax.reduceat(data.frames[:, self.static], data.starts)
        data = self.stillness.removed(data)
        data = replace(data, frames=data.frames.take(self.channels, axis=1))
        data = trajectories.interpolated(data)
        if self.fills:
            data = replace(data, frames=np.nan_to_num(data.frames))
        if data.times is not None:
            data = trajectories.on_grid(data, self.step, _OVERHANG)
        return Cleaned(data, static)


def _by_shape(data: Sequences) -> Array:
    """Order standardised columns by their mean magnitude, which has no unit."""
    magnitude = column_moments(data, lambda chunk: np.abs(chunk.frames))[0]
    return np.argsort(magnitude.round(_DIGITS), kind="stable")
