"""The front end of the default bank: from raw paths to frames with their motion.

Stored models depend on these rules, and on those in `trajectories`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features import trajectories
from skdiffusion._core.features.cleaning import Cleaned, Cleaning
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments, weighted_quantile

NARROW = 3  # features; so few say little about where in a path a frame lies
_LAGS = 4, 10  # frames
_LEAST_ALIGNMENT = 0.08  # repeated movements reach 0.06, and the vaguest words 0.11
_ALIGNED_LENGTH = 50  # five frames for each state of a chain
_UNALIGNED_LENGTH = 300  # with no common course to follow, the detail is all there is
_REACHES = (0.06, 0.18)  # of a path's length


@dataclass(frozen=True, eq=False)
class CausalFeatures:
    """The standardised mean of each block of frames, and its change since the last.

    Attributes
    ----------
    channels : ndarray of int
        The columns of X that are read; the other arrays have an entry for each.
    limits : ndarray of shape (2, n_channels)
        Values beyond these are clipped.
    speed : ndarray of shape (n_channels,)
        The usual size of a change.
    step : float
        The usual time between frames.
    first_change : float
        That of the first block, which has none.
    has_texture : bool
        Whether to append what the means hide, as `trajectories.texture` gives it.
    lags : tuple of int
        Numbers of blocks, over each of which the change is appended too.
    """

    channels: Array
    limits: Array
    mean: Array
    scale: Array
    speed: Array
    block_size: int
    step: float
    first_change: float = np.nan
    has_texture: bool = False
    lags: tuple[int, ...] = ()

    @property
    def lagged(self) -> slice:
        """The columns of `apply` that hold the changes over `lags`."""
        return slice(2 * len(self.channels), (2 + len(self.lags)) * len(self.channels))

    def apply(self, data: Sequences) -> Sequences:
        """Return a frame for each block."""
        blocks = data.with_lengths(-(-data.lengths // self.block_size))
        edges = blocks.per_frame(data.starts) + self.block_size * blocks.positions
        values = data.frames[:, self.channels].clip(*self.limits)
        values = (values - self.mean) / self.scale
        cut = Sequences.from_lengths(values, np.diff(edges, append=len(values)))
        means = trajectories.block_means(cut, values)
        elapsed = blocks.changes(data.clock[edges], 1.0) / (self.step * self.block_size)
        change = blocks.changes(means, self.first_change) / elapsed[:, None]
        change[np.isnan(means)] = np.nan
        columns = [means, trajectories.compressed(change / self.speed)]
        for lag in self.lags:
            before = np.arange(len(means)) - np.minimum(blocks.positions, lag)
            change = (means - means[before]) / (lag * self.speed)
            columns.append(trajectories.compressed(change))
        if self.has_texture:
            # A last block that is too short borrows frames from the one before.
            rows = cut.lasts[:, None] - np.arange(self.block_size)
            rows = np.maximum(rows, blocks.per_frame(data.starts)[:, None])
            full = trajectories.as_sequences(values[rows])
            columns += trajectories.texture(full, full.changes(full.frames))
        return replace(blocks, frames=np.hstack(columns))


@dataclass(frozen=True)
class FrontEnd:
    """The measures of the training paths; `TrajectoryFeatures` describes them.

    Attributes
    ----------
    speeds : list of ndarray of shape (n_features,)
        The usual size of each kind of motion.
    cleaning : Cleaning
        What comes first.
    """

    limits: Array
    mean: Array
    scale: Array
    support: Array
    step: float
    aligned: bool
    block_size: int
    speeds: list[Array]
    cleaning: Cleaning

    @classmethod
    def learn(cls, cleaning: Cleaning, cleaned: Cleaned, codes: Array) -> Self:
        """Measure cleaned paths; `codes` number their classes."""
        data = cleaning.in_units(cleaned.paths)
        limits = trajectories.limits(data)
        mean, scale, varies, _ = column_moments(data, lambda c: c.frames.clip(*limits))
        support, step = varies | (not varies.any()), cleaning.step
        draft = cls(limits, mean, scale, support, step, False, 1, [], cleaning)
        data = draft.standardised(data)
        aligned = trajectories.alignment(data, codes) >= _LEAST_ALIGNMENT
        length = weighted_quantile(data.lengths, data.weights)
        longest = _ALIGNED_LENGTH if aligned else _UNALIGNED_LENGTH
        draft = replace(
            draft, aligned=aligned, block_size=int(np.ceil(length / longest))
        )
        data, _ = trajectories.coarsened(data, draft.block_size)
        speeds = [trajectories.usual_size(data, m) for m in draft.motions(data)]
        return replace(draft, speeds=speeds)

    @property
    def causal(self) -> CausalFeatures:
        """The features that need no later frame, of data in the units of X."""
        used = np.flatnonzero(self.support)
        measures = self.limits[:, used], self.mean[used], self.scale[used]
        # With one feature, such context adds nothing to what Fisher scores see.
        lags = _LAGS if 1 < len(used) <= NARROW else ()
        has_texture = self.block_size > 2  # two frames show only their difference
        sizes = self.speeds[0], self.block_size, self.step
        return CausalFeatures(used, *measures, *sizes, 0.0, has_texture, lags)

    def apply(
        self, cleaned: Cleaned, n_jobs: int | None = 1, *, is_causal: bool = False
    ) -> Sequences:
        """Return the new sequences, for data that `cleaning` has been applied to."""
        if is_causal:
            even, in_units = replace(self.causal, step=1.0), self.cleaning.in_units
            return cleaned.paths.rebuilt(lambda x: even.apply(in_units(x)), n_jobs)
        return cleaned.paths.rebuilt(self._describe, n_jobs)

    def has_moved(self, data: Sequences) -> Array:
        """Mark the features that were left out as constant, and vary in this data."""
        is_constant = ~self.support | (self.limits[0] == self.limits[1])
        is_constant[self.cleaning.static] = False
        limits = trajectories.limits(self.cleaning.readings(data))
        size = np.abs(self.mean) + np.abs(self.cleaning.mean)
        moved = np.abs(limits - self.mean) > 1e-12 * size
        return moved.any(axis=0) & is_constant

    def standardised(self, paths: Sequences) -> Sequences:
        """Clip cleaned paths that are in the units of X, and standardise them."""
        frames = (paths.frames.clip(*self.limits) - self.mean) / self.scale
        return replace(paths, frames=frames[:, self.support])

    def motions(self, data: Sequences) -> list[Array]:
        """Return the velocity and, for narrow paths, longer displacements."""
        motions = [trajectories.velocity(data)]
        if data.frames.shape[1] <= NARROW:
            spans = np.where(self.aligned, data.lengths, _ALIGNED_LENGTH)
            motions += [
                trajectories.displacement(data, sign * reach * spans)
                for reach in _REACHES
                for sign in (-1, 1)
            ]
        return motions

    def _describe(self, data: Sequences) -> Sequences:
        data = self.standardised(self.cleaning.in_units(data))
        data, extras = trajectories.coarsened(data, self.block_size)
        motions = [
            trajectories.compressed(motion / size)
            for motion, size in zip(self.motions(data), self.speeds, strict=True)
        ]
        if data.frames.shape[1] <= NARROW:
            motions.append(trajectories.velocity(replace(data, frames=motions[0])))
        if self.aligned:
            extras.append(trajectories.progress(data)[:, None])
        return replace(data, frames=np.hstack([data.frames, *motions, *extras]))
