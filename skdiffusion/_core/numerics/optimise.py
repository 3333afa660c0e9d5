"""Gradient ascent in the local coordinates that `model` describes.

The coordinates move with the parameters, so there is no fixed vector of them that
SciPy's optimisers could work on. A direction is carried from one point to the next
unchanged, which is accurate for the small steps taken here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from skdiffusion._core.arrays import Array

Objective = Callable[[Any], tuple[float, Callable[[], list[Array]]]]
"""From parameters to a value, and a function that computes the gradient there."""

_MAX_BACKTRACKS = 20
_LONGEST_STEP = 3.0  # in any one coordinate


def flatten(arrays: list[Array]) -> Array:
    """Join the arrays of a gradient into one vector."""
    return np.concatenate([array.ravel() for array in arrays])


def unflatten(vector: Array, like: list[Array]) -> Iterator[Array]:
    """Cut a vector into steps with the shapes of a gradient."""
    start = 0
    for array in like:
        yield vector[start : start + array.size].reshape(array.shape)
        start += array.size


class Adam:
    """The running moments of Kingma and Ba's method, with their usual decay rates."""

    def __init__(self) -> None:
        self.mean: Array = np.zeros(())
        self.square: Array = np.zeros(())
        self.n_steps = 0

    def steps(self, gradient: list[Array], learning_rate: float) -> Iterator[Array]:
        """Return the steps that go up a noisy gradient."""
        flat = flatten(gradient)
        self.n_steps += 1
        self.mean = 0.9 * self.mean + 0.1 * flat
        self.square = 0.999 * self.square + 0.001 * flat**2
        mean = self.mean / (1 - 0.9**self.n_steps)
        size = np.sqrt(self.square / (1 - 0.999**self.n_steps))
        # Entries that are zero but for rounding must not be blown up to full steps.
        return unflatten(
            learning_rate * mean / (size + 1e-6 * size.max(initial=0) + 1e-6), gradient
        )


def conjugate_gradient(
    objective: Objective,
    move: Callable[[Any, Iterator[Array]], Any],
    params: Any,
    n_steps: int,
) -> Any:
    """Take Polak-Ribiere steps, each to the top of a parabola. None goes down."""
    # A start value may lie outside what `move` reaches, and no short step would gain.
    params = move(params, map(np.zeros_like, objective(params)[1]()))
    value, differentiate = objective(params)
    direction = previous = None
    length = 0.1
    for _ in range(n_steps):
        shapes = differentiate()
        gradient = flatten(shapes)
        if direction is not None and previous is not None:
            turn = max(gradient @ (gradient - previous) / (previous @ previous), 0.0)
            direction = gradient + turn * direction
        if direction is None or direction @ gradient <= 0:
            direction = gradient
        if not direction.any():
            break
        unit, previous = direction / np.abs(direction).max(), gradient
        slope, start, start_value = gradient @ unit, params, value
        for attempt in range(_MAX_BACKTRACKS):
            tried = length
            trial = move(start, unflatten(tried * unit, shapes))
            trial_value, trial_gradient = objective(trial)
            if trial_value > value:
                params, value, differentiate = trial, trial_value, trial_gradient
            shortfall = slope * tried - (trial_value - start_value)
            top = slope * tried**2 / (2 * shortfall) if shortfall > 0 else np.inf
            length = min(np.clip(top, tried / 10, tried * 10), _LONGEST_STEP)
            if value > start_value and (attempt or abs(length / tried - 1) < 0.1):
                break
        if value == start_value:
            break
    return params
