"""Smooth functions of a positive number, known by their values at a few nodes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial import chebyshev

from skdiffusion._core.arrays import Array

_N_TRIALS = 129  # evenly spaced, so that the best is within Newton's reach of the top
_N_NEWTON_STEPS = 3


@dataclass(frozen=True)
class LogGrid:
    """Chebyshev interpolation in the logarithm, from `low` to `high`.

    ``values`` hold one function a row, and one node a column.
    """

    low: float
    high: float
    n_nodes: int

    @cached_property
    def nodes(self) -> Array:
        """Where a function must be known."""
        return self._from_unit(chebyshev.chebpts1(self.n_nodes))

    def shares(self, points: Array) -> Array:
        """Return each node's weight in the value at each point, along a new axis."""
        return self._terms(self._to_unit(points)) @ self._series[0]

    def slope(self, values: Array, points: Array) -> Array:
        """Differentiate each function at its own point, along `move`."""
        unit = self._to_unit(points)
        return self._derivative(values, unit, 1) * (1 - unit**2) / self._half_width

    def move(self, points: Array, step: Array) -> Array:
        """Step in the logarithm, and ever less far towards the ends of the range."""
        with np.errstate(divide="ignore"):
            unbounded = np.arctanh(self._to_unit(points))
        return self._from_unit(np.tanh(unbounded + step / self._half_width))

    def argmax(self, values: Array) -> Array:
        """Return where each function is largest."""
        values = values - values.max(axis=1, keepdims=True)
        trials, spacing = np.linspace(-1, 1, _N_TRIALS, retstep=True)
        best = trials[(values @ (self._terms(trials) @ self._series[0]).T).argmax(1)]
        low, high = np.maximum(best - spacing, -1), np.minimum(best + spacing, 1)
        for _ in range(_N_NEWTON_STEPS):
            slope, bend = (self._derivative(values, best, order) for order in (1, 2))
            step = np.divide(slope, bend, out=np.zeros(len(best)), where=bend < 0)
            best = np.clip(best - step, low, high)
        return self._from_unit(best)

    @cached_property
    def _series(self) -> list[Array]:
        """The maps from values to the series of a function and of two derivatives."""
        series = np.linalg.inv(self._terms(chebyshev.chebpts1(self.n_nodes)))
        return [
            np.pad(chebyshev.chebder(series, n), [(0, n), (0, 0)]) for n in range(3)
        ]

    @property
    def _half_width(self) -> float:
        return float(np.log(self.high / self.low)) / 2

    def _terms(self, unit: Array) -> Array:
        return np.cos(np.arccos(unit)[..., None] * np.arange(self.n_nodes))

    def _derivative(self, values: Array, unit: Array, order: int) -> Array:
        return np.asarray((self._terms(unit) @ self._series[order] * values).sum(1))

    def _to_unit(self, points: Array) -> Array:
        return np.clip(np.log(points / self.low) / self._half_width - 1, -1, 1)

    def _from_unit(self, unit: Array) -> Array:
        return np.minimum(
            self.low * (self.high / self.low) ** ((unit + 1) / 2), self.high
        )
