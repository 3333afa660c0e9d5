"""When an objective has stopped rising."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Tolerance = float | Literal["auto"]

# What may be left to gain, in nats. Chance alone gives half a nat a parameter.
_LEAST_SLACK = 0.02
_SLACK_A_PARAMETER = 1e-3
_MOST_SLACK_A_FRAME = 1e-3  # so that small weights do not end training early
_ROUNDING = 1e-10  # nats a frame; a lesser gain marks a fixed point


@dataclass(frozen=True)
class StoppingRule:
    """Judges the course of an objective, which is a sum over frames.

    Attributes
    ----------
    tol : float or "auto"
        The least gain of an iteration, per frame; or that what is left to gain decides.
    window : int
        How many iterations are judged together.
    is_monotone : bool
        Whether the objective is free of noise, and never falls.
    n_frames : float
        Each counts with the weight of its sequence.
    n_parameters : int
    """

    tol: Tolerance
    window: int
    is_monotone: bool
    n_frames: float
    n_parameters: int

    def is_met(self, objectives: Sequence[float]) -> bool:
        """Tell whether to stop, given the objective at the start and ever since."""
        recent = objectives[-2 * self.window - 1 :]
        if self.tol != "auto":
            window = 1 if self.is_monotone else self.window
            least = self.tol * self.n_frames
            return self.tol > 0 and _rise(recent, window) / window < least
        if abs(recent[-1] - recent[-2]) < _ROUNDING * self.n_frames:
            return True
        if len(recent) <= 2 * self.window:
            return False
        if self.is_monotone:
            return _left_to_gain(recent, self.window) < self._slack
        error = _noise(recent) * np.sqrt(2 / self.window)
        return _rise(recent, self.window) < max(error, self._slack)

    @property
    def _slack(self) -> float:
        slack = max(_LEAST_SLACK, _SLACK_A_PARAMETER * self.n_parameters)
        return min(slack, _MOST_SLACK_A_FRAME * self.n_frames)


def _rise(objectives: Sequence[float], window: int) -> float:
    """Return the difference between the means of the last two windows."""
    if len(objectives) < 2 * window:
        return np.inf
    earlier, later = objectives[-2 * window : -window], objectives[-window:]
    return (sum(later) - sum(earlier)) / window


def _left_to_gain(objectives: Sequence[float], window: int) -> float:
    """Sum the geometric series of the gains of the last two windows and all later ones.

    This is Aitken's extrapolation. On a plateau the gains are small but do not shrink,
    and the series has no sum. The two windows count because the end of a quick climb
    would hide the rate of a slow one.
    """
    first, middle, last = objectives[::window]
    earlier, later = middle - first, last - middle
    if later <= 0:
        return 0.0
    return earlier / (1 - later / earlier) if later < earlier else np.inf


def _noise(objectives: Sequence[float]) -> float:
    """Estimate the standard deviation about a smooth course, by second differences."""
    bends = np.abs(np.diff(objectives, 2))
    return float(np.median(bends) / (0.6745 * np.sqrt(6)))  # the median of |N(0, 6)|
