"""From recordings as they come to paths that every model of them can rely on.

Clocks, padding, glitches and the readings of broken sensors are removed, in that order.
Each step learns from the training data what is usual, and spares what marks a class.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features import trajectories
from skdiffusion._core.features.artefacts import Clocks, Glitches
from skdiffusion._core.features.ends import Padding, Stillness, without_empty_ends
from skdiffusion._core.features.profiles import profile
from skdiffusion._core.features.sensors import Sensors
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments

_OFTEN_ABSENT = 0.05  # of sequences; to marginalise a channel in more is too slow
_LARGE_CLASS = 4.5  # sequences; among fewer, what one shows may mark the class
_DIGITS = 9  # beyond these, rounding would decide between columns of one shape
# In steps. Clocks tick in simple fractions of a step, and this is far from all of them,
# so the rounding of large times cannot change a length.
_OVERHANG = 0.382

LENGTH = 0
"""The column of the fact that is unknown until a sequence has ended."""

_PER_LOG_LENGTH = 3.0  # so three is a factor of 2.7
_PER_SHARE = 6.0  # half of a channel's entries
_PER_CUT = 15.0  # a fifth of the frames
_PER_LOG_HEIGHT = 2.0  # 3.5 deviations


@dataclass(frozen=True)
class Cleaned:
    """What changes within each sequence, and what holds for all of it.

    Attributes
    ----------
    paths : Sequences
        Standardised and evenly spaced, with at least one column. Only a channel that a
        sequence never shows may be NaN.
    static : ndarray of shape (n_sequences, n_static)
        Standardised; NaN where it is unknown.
    facts : ndarray of shape (n_sequences, n_facts)
        What the paths no longer show; see `_facts`.
    faults : ndarray of bool of shape (n_sequences, n_features)
        The features whose sensor is taken to be broken.
    """

    paths: Sequences
    static: Array
    facts: Array
    faults: Array

    def take(self, rows: Array) -> Cleaned:
        """Copy the chosen sequences."""
        tables = self.static, self.facts, self.faults
        return Cleaned(self.paths.take(rows), *(table[rows] for table in tables))


@dataclass(frozen=True)
class Cleaning:
    """What is usual in the training data. The manual gives the rules.

    Attributes
    ----------
    mean, scale : ndarray of shape (n_features,)
        Of the `readings`.
    channels, static : ndarray of int
        The columns of X that the paths and the static values come from. Their order
        follows from their values, so that the order in X cannot matter.
    step : float
        The time between resampled frames, or one if there are no times.
    fills : bool
        Whether a channel that a sequence never shows is set to its mean.
    overhang, longest_gap : float
        The arguments of `trajectories.on_grid`.
    """

    clocks: Clocks
    padding: Padding
    bursts: Glitches
    spikes: Glitches
    sensors: Sensors
    stillness: Stillness
    mean: Array
    scale: Array
    channels: Array
    static: Array
    step: float
    fills: bool
    overhang: float = _OVERHANG
    longest_gap: float = trajectories.LONGEST_GAP

    @classmethod
    def learn(cls, data: Sequences, codes: Array | None = None) -> Self:
        """Measure the training data, whose classes `codes` may number."""
        codes = np.zeros(len(data), dtype=int) if codes is None else codes
        # Padding hides a clock, and a clock that runs on hides padding.
        padding = Padding.learn(data, codes)
        clocks = Clocks.learn(padding.removed(data), codes)
        if clocks.columns.size:
            data = clocks.removed(data)
            padding = Padding.learn(data, codes)
        data = padding.removed(data)
        bursts = Glitches.learn(data, codes, in_bursts=True)
        data = bursts.removed(data)
        spikes = Glitches.learn(data, codes, in_bursts=False)
        data = spikes.removed(data)
        sensors = Sensors.learn(data, codes)
        data = without_empty_ends(data.without(sensors.faults(data).entries))
        mean, scale, varies, _ = column_moments(data)
        seen = profile(data)
        moves = varies & (seen.n_changes > 0).any(axis=0)
        is_stray = _is_stray(seen.n_changes > 0, data.weights, codes)
        if (moves & ~is_stray).any():
            varies, moves = varies & ~is_stray, moves & ~is_stray
        if not moves.any():  # as in a plain table, whose rows are all there is
            moves = varies | (not varies.any())
        data = replace(data, frames=(data.frames - mean) / scale)
        order = _by_shape(data)
        is_partial = (seen.n_entries[:, moves] == 0).any(axis=1)
        return cls(
            clocks,
            padding,
            bursts,
            spikes,
            sensors,
            Stillness.learn(data, codes),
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
        return Cleaned(
            Sequences.joined([part.paths for part in parts]),
            np.concatenate([part.static for part in parts]),
            np.concatenate([part.facts for part in parts]),
            np.concatenate([part.faults for part in parts]),
        )

    def readings(self, data: Sequences) -> Sequences:
        """Return what is believed of the data, in its own units."""
        data = self._without_glitches(self._recorded(data))
        return without_empty_ends(data.without(self.sensors.faults(data).entries))

    def allowing(self, data: Sequences, codes: Array, *, are_new: bool) -> Self:
        """Widen the limits for more training data; see `Sensors.allowing`."""
        data = self.clocks.removed(data)
        padding = self.padding.allowing(data) if are_new else self.padding
        data = self._without_glitches(padding.removed(data))
        sensors = self.sensors.allowing(data, codes, are_new=are_new)
        return replace(self, padding=padding, sensors=sensors)

    def in_units(self, paths: Sequences) -> Sequences:
        """Give paths the columns and units of X; other columns are at their mean."""
        frames = np.zeros((len(paths.frames), len(self.mean)))
        frames[:, self.channels] = paths.frames
        return replace(paths, frames=self.mean + self.scale * frames)

    def standardised(self, data: Sequences) -> Sequences:
        """Return the data in deviations from its mean in training."""
        return replace(data, frames=(data.frames - self.mean) / self.scale)

    def _recorded(self, data: Sequences) -> Sequences:
        return self.padding.removed(self.clocks.removed(data))

    def _without_glitches(self, data: Sequences) -> Sequences:
        return self.spikes.removed(self.bursts.removed(data))

    def _cleaned(self, data: Sequences) -> Cleaned:
        recorded = self._recorded(data)
        data = self._without_glitches(recorded)
        faults = self.sensors.faults(data)
        believed = self.standardised(data.without(faults.entries))
        data = without_empty_ends(believed)
        static = np.fmax.reduceat(data.frames[:, self.static], data.starts)
        moving = self.stillness.removed(data)
        data = trajectories.interpolated(moving.of_columns(self.channels))
        if self.fills:
            data = replace(data, frames=np.nan_to_num(data.frames))
        if data.times is not None:
            data = trajectories.on_grid(
                data, self.step, self.overhang, self.longest_gap
            )
        stages = self.standardised(recorded), believed, moving, data
        return Cleaned(data, static, _facts(*stages, self.channels), faults.features)


def _is_stray(changes: Array, weights: Array, codes: Array) -> Array:
    """Mark the columns that change in one sequence, and in no other of its class.

    Such a flag has next to no spread, so it would drown the other channels if it rose.
    """
    classes = np.bincount(codes, weights)[codes[changes.argmax(axis=0)]]
    n_moving = weights @ changes
    return np.asarray((n_moving > 0) & (n_moving < 1.5) & (classes > _LARGE_CLASS))


def _by_shape(data: Sequences) -> Array:
    """Order standardised columns by their mean magnitude, which has no unit."""
    magnitude = column_moments(data, lambda chunk: np.abs(chunk.frames))[0]
    return np.argsort(magnitude.round(_DIGITS), kind="stable")


def is_in_path(n_facts: int) -> Array:
    """Mark the facts that a path hints at too: its length, and its repeats."""
    by_channel = np.repeat([False, True, False], (n_facts - 5) // 3)
    return np.append([True, False, False, True, False], by_channel)


def _facts(
    recorded: Sequences,
    believed: Sequences,
    moving: Sequences,
    paths: Sequences,
    channels: Array,
) -> Array:
    """Return what holds for a whole sequence, and its cleaned path hardly shows.

    These facts compare the stages of the cleaning, which are all standardised. Each is
    scaled so that a difference of three is one that anybody would notice.

    Parameters
    ----------
    recorded : Sequences
        Without padding.
    believed : Sequences
        The same rows, with NaN for glitches and for the readings of broken sensors.
    moving : Sequences
        Without the still ends of those.
    paths : Sequences
        Evenly spaced.
    channels : ndarray of int
        The columns that change within a sequence.

    Returns
    -------
    ndarray of shape (n_sequences, 5 + 3 * n_channels)
        The length of the path, and the share of the frames that were cut. Then, for
        all channels together and for each: the share of missing entries, the share of
        steps without a change, and the most extreme reading that was removed.
    """
    seen = profile(moving)
    n_entries, n_changes = seen.n_entries[:, channels], seen.n_changes[:, channels]
    missing = _PER_SHARE * (1 - n_entries / moving.lengths[:, None])
    n_steps = np.maximum(n_entries - 1, 0)
    repeated = _PER_SHARE * (n_steps - n_changes) / np.maximum(n_steps, 1)
    removed = np.zeros(missing.shape)
    if (is_missing := np.isnan(believed.frames)).any():
        values = np.nan_to_num(recorded.frames * is_missing)[:, channels]
        low, high = (f.reduceat(values, recorded.starts) for f in (np.fmin, np.fmax))
        height = _PER_LOG_HEIGHT * np.log1p(np.maximum(high, -low))
        removed = np.where(high >= -low, height, -height)
    columns = [
        _PER_LOG_LENGTH * np.log(paths.lengths),
        _PER_CUT * (1 - moving.lengths / recorded.lengths),
        missing.mean(axis=1),
        repeated.mean(axis=1),
        np.abs(removed).max(axis=1),
    ]
    return np.column_stack([*columns, missing, repeated, removed])
