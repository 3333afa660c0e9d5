"""The arithmetic of parameters that all states share.

Each state keeps its own copy of a tied parameter, so frames are scored as ever. Arrays
have the state as their first axis, or the state and then a mixture's component: each
component is tied to those of the same number in the other states.

A gradient has one coordinate for all copies. A tied *centre* (a mean, or a location)
steps in units of the states' mean precision, since their own noises may differ.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.gaussian import transpose, whitener

N_ROUNDS = 5
"""How often an M-step alternates between a tied centre and the states' own noises.
Each round gains, so EM reaches the same top with any number."""

_LEAST_COUNT = 1e-12  # a centre with less weight than this keeps its value


@dataclass(frozen=True)
class Ties:
    """Which parameters are tied. For any other name, a method changes nothing."""

    n_states: int
    names: frozenset[str]

    def share(self, name: str) -> float:
        """Return the part of a parameter's prior that each of its copies bears."""
        return 1 / self.n_states if name in self.names else 1.0

    def total(self, name: str, values: Array) -> Array:
        """Add up the states' values."""
        return self._by_state(values).sum(axis=0) if name in self.names else values

    def repeated(self, name: str, values: Array) -> Array:
        """Give one state's values to all."""
        return np.concatenate(
            [values] * self.n_states if name in self.names else [values]
        )

    def averaged(self, name: str, values: Array) -> Array:
        """Give each state the mean of all states' values."""
        return self.repeated(name, self.share(name) * self.total(name, values))

    def equalised(self, name: str, values: Array) -> Array:
        """Give each state the first one's values, so that rounding parts no copies."""
        if name not in self.names:
            return values
        return self.repeated(name, self._by_state(values)[0])

    def count(self, n_in_all: int, n_untied: int) -> int:
        """Count the parameters, from their number with and without the tied copies."""
        return n_untied + (n_in_all - n_untied) // self.n_states

    def best_centre(
        self, name: str, centres: Array, noise: Array, mass: Array, sums: Array
    ) -> Array:
        """Return the mean of all frames, each weighted by its state's precision.

        `sums` are the frames' weighted sums, and `mass` broadcasts to them.
        """
        centres, precisions = self.equalised(name, centres), np.linalg.inv(noise)
        pull = self.total(name, precisions @ (sums - mass * centres)[..., None])
        stiffness = self.total(name, mass[..., None] * precisions)
        has_frames = self.total(name, mass)[..., None] > _LEAST_COUNT
        stiffness = np.where(has_frames, stiffness, np.eye(noise.shape[-1]))
        shift = np.linalg.solve(stiffness, pull * has_frames)[..., 0]
        return centres + self.repeated(name, shift)

    def centre_gradient(self, name: str, noise: Array, gradient: Array) -> Array:
        """Join the gradients of the copies, each in units of its own state's noise."""
        if name not in self.names:
            return gradient
        maps = transpose(self._to_own_units(name, noise))
        return self.total(name, (maps @ gradient[..., None])[..., 0])

    def centre_step(self, name: str, noise: Array, step: Array) -> Array:
        """Return the step of each copy, in units of its own state's noise."""
        if name not in self.names:
            return step
        steps = self.repeated(name, step)[..., None]
        return np.asarray((self._to_own_units(name, noise) @ steps)[..., 0])

    def _to_own_units(self, name: str, noise: Array) -> Array:
        whiten, _ = whitener(noise)
        common, _ = whitener(self.averaged(name, transpose(whiten) @ whiten))
        return whiten @ transpose(common)

    def _by_state(self, values: Array) -> Array:
        return values.reshape(self.n_states, -1, *values.shape[1:])
