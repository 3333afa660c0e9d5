"""Measurement noise: a frame is its units' state plus independent Gaussian noise.

The parameters are the noise's variances, of shape (n_observed,) and in internal units.
They are zero in a network without such noise.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics, leaf
from skdiffusion._core.sde.settings import NetworkSettings

# Of an increment's mean square. Noise alone would make it a half, and none zero.
_USUAL_SHARE = 0.25
_FLOOR = 1e-6  # of the usual variance; it only keeps the noise from collapsing
_LONGEST_MOVE = 5.0  # of a log standard deviation, in one step of a line search


@dataclass(frozen=True)
class MeasurementLearner:
    """The learnable noise. Its prior is `alpha` pseudo-counts of the usual size."""

    settings: NetworkSettings

    def start(self, step_variance: Array) -> Array:
        """Return the given variances, or a share of what a first fit leaves open."""
        if not self.settings.has_measurement_noise:
            return np.zeros(len(step_variance))
        if "measurement_std" in self.settings.given:
            return self.from_std(self.settings.given["measurement_std"])
        return np.where(self._live, _USUAL_SHARE * step_variance, _FLOOR * self._usual)

    def maximise(self, variance: Array, statistics: Statistics) -> Array:
        """Return the mean square of the errors, the pseudo-counts among them."""
        if not self._free.any():
            return variance
        squares, counts = self._with_prior(statistics)
        best = np.divide(squares, counts, out=variance.copy(), where=counts > 0)
        return self._floored(best, variance)

    def log_prior(self, variance: Array) -> float:
        """Return the log density of the pseudo-counts, up to a constant."""
        ratio = self._usual[self._free] / variance[self._free]
        return self.settings.alpha * float((np.log(ratio) - ratio).sum()) / 2

    def gradient(self, variance: Array, statistics: Statistics) -> list[Array]:
        """Differentiate for the log standard deviations, if any is learned."""
        if not self._free.any():
            return []
        squares, counts = self._with_prior(statistics)
        return [(squares / variance - counts) * self._free]

    def move(self, variance: Array, steps: Iterator[Array]) -> Array:
        """Step along the coordinates of `gradient`."""
        if not self._free.any():
            return variance
        step = np.clip(next(steps), -_LONGEST_MOVE, _LONGEST_MOVE)
        return self._floored(variance * np.exp(2 * step), variance)

    def n_parameters(self, variance: Array) -> int:
        """Count the variances that are learned."""
        return int(self._free.sum())

    def to_std(self, variance: Array) -> Array:
        """Return the standard deviations, in the data's units."""
        return np.sqrt(variance) * self._scale

    def from_std(self, std: Array) -> Array:
        """Invert `to_std`."""
        return (std / self._scale) ** 2

    def _with_prior(self, statistics: Statistics) -> tuple[Array, Array]:
        alpha = self.settings.alpha
        squares, counts = leaf(statistics, "squares"), leaf(statistics, "counts")
        return squares + alpha * self._usual, counts + alpha

    def _floored(self, variance: Array, held: Array) -> Array:
        return np.where(self._free, np.maximum(variance, _FLOOR * self._usual), held)

    @property
    def _scale(self) -> Array:
        return self.settings.form.scale[: self.settings.form.n_observed]

    @property
    def _usual(self) -> Array:
        summary = self.settings.summary
        return _USUAL_SHARE * summary.roughness * (summary.scale / self._scale) ** 2

    @property
    def _live(self) -> Array:
        """A constant feature must favour no model."""
        return self.settings.summary.varies | (not self.settings.standardise)

    @property
    def _free(self) -> Array:
        settings = self.settings
        is_held = "measurement_std" in settings.frozen
        return self._live & (settings.has_measurement_noise and not is_held)
