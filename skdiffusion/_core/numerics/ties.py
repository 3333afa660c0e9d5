"""Parameters that several states share.

Each state keeps its own *copy* of a tied parameter, so frames are scored as ever. Only
learning differs: the copies' statistics are added up, and all take the same step.

Arrays have the state as their first axis, or the state and then a mixture's component:
each component is tied to those of the same number in the other states.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array


class Tie(NamedTuple):
    """How many copies a parameter has. With one, no method changes anything."""

    n_copies: int = 1

    def total(self, values: Array) -> Array:
        """Add up the copies' values."""
        if self.n_copies == 1:
            return values
        return np.asarray(values.reshape(self.n_copies, -1, *values.shape[1:]).sum(0))

    def first(self, values: Array) -> Array:
        """Return the values of one copy."""
        return values[: len(values) // self.n_copies]

    def repeated(self, values: Array) -> Array:
        """Give one copy's values to all."""
        if self.n_copies == 1:
            return values
        return np.concatenate([values] * self.n_copies)

    def averaged(self, values: Array) -> Array:
        """Give each copy the mean of all their values."""
        return self.repeated(self.total(values) / self.n_copies)

    def equalised(self, values: Array) -> Array:
        """Give each copy the first one's values, so that rounding parts none."""
        return self.repeated(self.first(values))

    def checked(self, values: Array, name: str) -> Array:
        """Return the values of a fitted attribute, and refuse copies that differ."""
        if self.n_copies > 1 and not np.array_equal(self.equalised(values), values):
            raise ValueError(
                f"{name}_ is tied, but differs between the emissions_. Set it in "
                "every state, or fit afresh."
            )
        return values


UNTIED = Tie()
