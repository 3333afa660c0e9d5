"""States that share every parameter, and so are one density."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import (
    Attributes,
    Before,
    Evaluation,
    Family,
    Params,
    Statistics,
)
from skdiffusion._core.sequences import Sequences


@dataclass(frozen=True)
class Repeated(Generic[Params]):
    """A family of one state, which stands for `n_states` and learns from them all."""

    family: Family[Params]
    n_states: int

    @property
    def has_memory(self) -> bool:
        """Whether a frame depends on the one before it."""
        return self.family.has_memory

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return self.family.width + self.n_states

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> Params:
        """Start from the frames of all states."""
        return self.family.initialise(data, np.minimum(labels, 0), rng)

    def evaluate(self, params: Params, data: Sequences, hard: bool) -> Evaluation:
        """Score the frames once."""
        log_density, accumulate = self.family.evaluate(params, data, hard)
        return Evaluation(
            log_density.repeat(self.n_states, axis=0),
            lambda weights: accumulate(weights.sum(axis=0, keepdims=True)),
        )

    def maximise(self, params: Params, statistics: Statistics) -> Params:
        """Update the one density."""
        return self.family.maximise(params, statistics)

    def log_prior(self, params: Params) -> float:
        """Count its prior once."""
        return self.family.log_prior(params)

    def gradient(self, params: Params, statistics: Statistics) -> list[Array]:
        """Return its gradient."""
        return self.family.gradient(params, statistics)

    def move(self, params: Params, steps: Iterator[Array]) -> Params:
        """Let it take its steps."""
        return self.family.move(params, steps)

    def n_parameters(self, params: Params) -> int:
        """Count its parameters once."""
        return self.family.n_parameters(params)

    def symbols(self, params: Params) -> Array | None:
        """Repeat its table, if it emits symbols."""
        table = self.family.symbols(params)
        return None if table is None else table.repeat(self.n_states, axis=0)

    def moments(self, params: Params, data: Sequences) -> tuple[Array, Array]:
        """Return its moments, which broadcast over the states."""
        return self.family.moments(params, data)

    def draw(
        self, params: Params, states: Array, before: Before, rng: np.random.Generator
    ) -> Array:
        """Draw from it, whatever the states."""
        return self.family.draw(params, np.zeros_like(states), before, rng)

    def to_attributes(self, params: Params) -> list[Attributes]:
        """Give each state its attributes."""
        return self.family.to_attributes(params) * self.n_states

    def from_attributes(self, states: Sequence[Attributes]) -> Params:
        """Invert `to_attributes`, and refuse states that differ."""
        for name, values in states[0].items():
            if not all(np.array_equal(state[name], values) for state in states):
                raise ValueError(
                    f"{name}_ is tied, but differs between the emissions_. Set it in "
                    "every state, or fit afresh."
                )
        return self.family.from_attributes(states[:1])
