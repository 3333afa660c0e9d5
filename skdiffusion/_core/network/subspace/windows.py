"""Windows of frames on a regular grid, whatever the times and missing entries."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import in_steps
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps

_BLOCK_VALUES = 1 << 18  # of the windows that are in memory together
_MOST_WINDOWS = 100_000  # plenty for a covariance


@dataclass(frozen=True)
class Windows:
    """Each frame, with `n_lags` reference steps on either side, and its inputs.

    A window is one row: its frames in the order of time, then the inputs. Values
    are interpolated between those that were seen, and held beyond them.

    Attributes
    ----------
    features : ndarray of int
        Those that the windows hold.
    """

    form: StandardForm
    data: Sequences
    features: Array
    n_lags: int

    def frames(self, first: int, last: int) -> Array:
        """Return the columns of a range of frames, counted from the present one."""
        d = len(self.features)
        return np.arange((self.n_lags + first) * d, (self.n_lags + last + 1) * d)

    @property
    def inputs(self) -> Array:
        """The columns of the inputs."""
        n_values = (2 * self.n_lags + 1) * len(self.features)
        return n_values + np.arange(len(self.form.input_scale))

    def moments(self, *, first: bool = False) -> tuple[Array, Array, float]:
        """Return the mean, covariance and weight of all windows, or of the first ones.

        A window counts as far as its present frame and the next one were seen.
        """
        data = self.data
        weights = data.per_frame(data.weights)
        if first:
            rows = data.starts
        else:
            seen = np.mean(~np.isnan(data.frames[:, self.features]), axis=1)
            weights = weights * seen * np.roll(seen, -1)
            weights[data.offsets[1:] - 1] = 0.0
            rows = np.flatnonzero(weights)
            rows = rows[:: len(rows) // _MOST_WINDOWS + 1]
        origin = self._windows(data.starts[:1])[0]  # near enough to keep the digits
        total, gram = np.zeros(len(origin)), np.zeros((len(origin), len(origin)))
        for block in np.array_split(rows, len(rows) * len(origin) // _BLOCK_VALUES + 1):
            windows = self._windows(block) - origin
            total += weights[block] @ windows
            gram += windows.T * weights[block] @ windows
        count = float(weights[rows].sum())
        shift = total / (count or 1.0)
        return origin + shift, gram / (count or 1.0) - np.outer(shift, shift), count

    def white_noise(self, rng: np.random.Generator) -> Array:
        """Return what noise of unit variance on each entry adds to the covariance.

        It is simulated, since it is interpolated and held as the entries are.
        """
        frames, d = self.data.frames, len(self.features)
        noise = np.zeros(frames.shape)
        noise[:, self.features] = rng.standard_normal((len(frames), d))
        form = replace(self.form, center=0 * self.form.center, scale=self.form.scale**0)
        data = replace(self.data, frames=noise + 0 * frames)
        _, covariance, _ = replace(self, form=form, data=data).moments()
        columns = self.frames(-self.n_lags, self.n_lags)
        is_own = np.zeros(covariance.shape, dtype=bool)
        is_own[np.ix_(columns, columns)] = (columns[:, None] - columns) % d == 0
        return np.where(is_own, covariance, 0.0)

    def _windows(self, rows: Array) -> Array:
        data, clock = self.data, self._clock
        owners = np.searchsorted(data.offsets, rows, side="right") - 1
        first, last = data.starts[owners, None], data.offsets[owners + 1, None] - 1
        times = clock[rows, None] + np.arange(-self.n_lags, self.n_lags + 1)
        times = np.clip(times, clock[first], clock[last])
        before = np.searchsorted(clock, times, side="right") - 1
        frames = self._filled[before]
        if data.times is not None:
            after = np.minimum(before + 1, last)
            span = clock[after] - clock[before]
            share = (times - clock[before]) / np.where(span > 0, span, 1.0)
            frames += share[..., None] * (self._filled[after] - frames)
        inputs = np.zeros((len(rows), 0))
        if data.inputs is not None:
            inputs = (
                data.inputs[rows] - self.form.input_center
            ) / self.form.input_scale
        return np.hstack([*frames.swapaxes(0, 1), inputs])

    @cached_property
    def _clock(self) -> Array:
        """Time in reference steps, running on through all sequences."""
        return np.cumsum(in_steps(gaps(self.data, self.form.step), 1.0))

    @cached_property
    def _filled(self) -> Array:
        """The features in internal units, without missing entries."""
        data, clock = self.data, self._clock
        values = self.form.standardise(data.frames)[:, self.features]
        first = data.per_frame(data.starts)
        last = data.per_frame(data.offsets[1:] - 1)
        for column in values.T:
            missing = np.isnan(column)
            if missing.all():
                column[:] = 0.0
            elif missing.any():
                seen, holes = np.flatnonzero(~missing), np.flatnonzero(missing)
                # The first and last value that each hole's sequence shows, if any.
                low = np.searchsorted(seen, first[holes])
                high = np.searchsorted(seen, last[holes], side="right") - 1
                ends = clock[seen[np.minimum(low, high)]], clock[seen[high]]
                inside = np.interp(
                    np.clip(clock[holes], *ends), clock[seen], column[seen]
                )
                column[holes] = np.where(low <= high, inside, column[seen].mean())
        return values
