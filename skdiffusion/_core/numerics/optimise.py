"""Gradient ascent in the local coordinates that `model` describes.

The coordinates move with the parameters, so there is no fixed vector of them that
SciPy's optimisers could work on. A direction is carried from one point to the next
unchanged, which is accurate for the small steps taken here.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Params

Objective = Callable[[Params], tuple[float, Callable[[], list[Array]]]]
"""From parameters to a value, and a function that computes the gradient there."""

# Lengths are those of the largest coordinate, in units of the model's noise.
_FIRST_STEP = 0.1  # short enough for a parabola to fit
_LONGEST_STEP = 3.0  # beyond it, local coordinates mean little
_TRUST = 10  # the factor by which one parabola may change the length
_NEAR_TOP = 0.1  # a length within this share of the top needs no second trial
_MAX_BACKTRACKS = 20  # each at least halves the length
_LEAST_SIZE = 1e-6  # of a gradient's entry, absolutely and beside the largest
_MEMORY = 30  # past steps that BFGS keeps; each costs little beside an objective
_BACKTRACK = 3.0  # the factor by which a BFGS step that fails is shortened
_HOPELESS = 0.01  # of the least gain; a step that promises less is not shortened again
_PATIENCE = 3  # steps of little gain; the first ones along a ridge are such steps


def flatten(arrays: list[Array]) -> Array:
    """Join the arrays of a gradient into one vector."""
    return np.concatenate([array.ravel() for array in arrays])


def unflatten(vector: Array, like: list[Array]) -> Iterator[Array]:
    """Cut a vector into steps with the shapes of a gradient."""
    start = 0
    for array in like:
        yield vector[start : start + array.size].reshape(array.shape)
        start += array.size


@dataclass
class Adam:
    """The running moments of Kingma and Ba's method, with their usual decay rates."""

    mean: Array | float = 0.0
    square: Array | float = 0.0
    n_steps: int = 0

    def steps(self, gradient: list[Array], learning_rate: float) -> Iterator[Array]:
        """Return the steps that go up a noisy gradient."""
        flat = flatten(gradient)
        self.n_steps += 1
        self.mean = 0.9 * self.mean + 0.1 * flat
        self.square = 0.999 * self.square + 0.001 * flat**2
        mean = self.mean / (1 - 0.9**self.n_steps)
        size = np.sqrt(self.square / (1 - 0.999**self.n_steps))
        # Entries that are zero but for rounding must not be blown up to full steps.
        size = size + _LEAST_SIZE * size.max(initial=0) + _LEAST_SIZE
        return unflatten(learning_rate * mean / size, gradient)


def conjugate_gradient(
    objective: Objective[Params],
    move: Callable[[Params, Iterator[Array]], Params],
    params: Params,
    n_steps: int,
) -> Params:
    """Take Polak-Ribiere steps, each to the top of a parabola. None goes down."""
    # A start value may lie outside what `move` reaches, and no short step would gain.
    params = move(params, map(np.zeros_like, objective(params)[1]()))
    value, differentiate = objective(params)
    direction = previous = None
    length = _FIRST_STEP
    for _ in range(n_steps):
        shapes = differentiate()
        gradient = flatten(shapes)
        # Turn the old direction towards the gradient; restart if it leads down.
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
            # The parabola has the value and slope at the start, and the trial's value.
            shortfall = slope * tried - (trial_value - start_value)
            top = slope * tried**2 / (2 * shortfall) if shortfall > 0 else np.inf
            length = min(np.clip(top, tried / _TRUST, tried * _TRUST), _LONGEST_STEP)
            if value > start_value and (attempt or abs(length / tried - 1) < _NEAR_TOP):
                break
        if value == start_value:
            break
    return params


def quasi_newton(
    objective: Objective[Params],
    move: Callable[[Params, Iterator[Array]], Params],
    params: Params,
    n_steps: int,
    *,
    least_gain: float,
    precondition: Callable[[list[Array]], list[Array]],
) -> Params:
    """Take BFGS steps, until a few in a row gain little. None goes down.

    `precondition` is the first guess at the linear map from a gradient to its step.
    """
    value, differentiate = objective(params)
    shapes = differentiate()
    gradient, n_idle = flatten(shapes), 0
    pairs: deque[tuple[Array, Array]] = deque(maxlen=_MEMORY)

    def guess(vector: Array) -> Array:
        return flatten(precondition(list(unflatten(vector, shapes))))

    for _ in range(n_steps):
        step, start = _newton_step(gradient, pairs, guess), value
        step /= max(np.abs(step).max(initial=0) / _LONGEST_STEP, 1.0)
        for _ in range(_MAX_BACKTRACKS):
            # A trial may be so unstable that it overflows. It is then just a bad one.
            with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
                trial = move(params, unflatten(step, shapes))
                trial_value, differentiate = objective(trial)
                if start < trial_value < np.inf:
                    params, value = trial, trial_value
            if value > start or step @ gradient < _HOPELESS * least_gain:
                break
            step /= _BACKTRACK
        n_idle = n_idle + 1 if value - start < least_gain else 0
        if n_idle == _PATIENCE or (value == start and not pairs):
            break
        if value == start:
            pairs.clear()
            continue
        previous, gradient = gradient, flatten(differentiate())
        if step @ (previous - gradient) > 0:
            pairs.append((step, previous - gradient))
    return params


def _newton_step(
    gradient: Array, pairs: deque[tuple[Array, Array]], guess: Callable[[Array], Array]
) -> Array:
    """Run the two-loop recursion, over past steps and the gradient that each lost."""
    shares = []
    for step, lost in reversed(pairs):
        shares.append(step @ gradient / (step @ lost))
        gradient = gradient - shares[-1] * lost
    result = guess(gradient)
    if pairs:
        step, lost = pairs[-1]
        result *= step @ lost / (lost @ guess(lost))
    for step, lost in pairs:
        result += (shares.pop() - lost @ result / (step @ lost)) * step
    return result
