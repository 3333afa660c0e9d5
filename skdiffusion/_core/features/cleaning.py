"""From recordings as they come to paths that every view of the data can rely on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features import trajectories
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments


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
    """What is usual in the training data."""

    mean: Array
    scale: Array
    channels: Array
    step: float

    @classmethod
    def learn(cls, data: Sequences) -> Self:
        """Measure the training data."""
        mean, scale, varies, _ = column_moments(data)
        channels = np.flatnonzero(varies | (not varies.any()))
        return cls(mean, scale, channels, trajectories.grid_step(data))

    def apply(self, data: Sequences) -> Cleaned:
        """Clean each sequence on its own."""
        frames = ((data.frames - self.mean) / self.scale).take(self.channels, axis=1)
        data = trajectories.interpolated(replace(data, frames=frames))
        if data.times is not None:
            data = trajectories.on_grid(data, self.step)
        return Cleaned(data, np.empty((len(data), 0)))

    def in_units(self, paths: Sequences) -> Sequences:
        """Give paths the columns and units of X; other columns are at their mean."""
        frames = np.zeros((len(paths.frames), len(self.mean)))
        frames[:, self.channels] = paths.frames
        return replace(paths, frames=self.mean + self.scale * frames)
