"""An emission whose states are of different families."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes, Before, Evaluation, Family, Statistics
from skdiffusion._core.sequences import Sequences


@dataclass(frozen=True)
class Heterogeneous:
    """One single-state family for each state; parameters are a list of theirs."""

    families: Sequence[Family]

    @property
    def n_states(self) -> int:
        """The number of families."""
        return len(self.families)

    @property
    def has_memory(self) -> bool:
        """Whether any state depends on the frame before."""
        return any(family.has_memory for family in self.families)

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return sum(family.width for family in self.families)

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> list[Any]:
        """Start each family from its own frames."""
        return [
            family.initialise(data, np.where(labels == state, 0, -1), rng)
            for state, family in enumerate(self.families)
        ]

    def evaluate(self, params: list[Any], data: Sequences, hard: bool) -> Evaluation:
        """Stack the families' densities."""
        parts = [family.evaluate(own, data, hard) for family, own in self._each(params)]
        return Evaluation(
            np.vstack([part.log_density for part in parts]),
            lambda weights: {
                state: part.accumulate(weights[state : state + 1])
                for state, part in enumerate(parts)
            },
        )

    def maximise(self, params: list[Any], statistics: Statistics) -> list[Any]:
        """Update each family."""
        return [
            family.maximise(own, statistics[state])
            for state, (family, own) in enumerate(self._each(params))
        ]

    def log_prior(self, params: list[Any]) -> float:
        """Add the families' log priors."""
        return sum(family.log_prior(own) for family, own in self._each(params))

    def gradient(self, params: list[Any], statistics: Statistics) -> list[Array]:
        """Join the families' gradients."""
        return [
            part
            for state, (family, own) in enumerate(self._each(params))
            for part in family.gradient(own, statistics[state])
        ]

    def move(self, params: list[Any], steps: Iterator[Array]) -> list[Any]:
        """Let each family take its steps."""
        return [family.move(own, steps) for family, own in self._each(params)]

    def n_parameters(self, params: list[Any]) -> int:
        """Add the families' counts."""
        return sum(family.n_parameters(own) for family, own in self._each(params))

    def symbols(self, params: list[Any]) -> Array | None:
        """Stack the families' tables, if all emit symbols."""
        tables = [family.symbols(own) for family, own in self._each(params)]
        known = [table for table in tables if table is not None]
        if len(known) < len(tables):
            return None
        stacked = np.zeros((len(known), *np.max([t.shape[1:] for t in known], axis=0)))
        for row, (table,) in zip(stacked, known, strict=True):
            row[:, : table.shape[1]] = table
        return stacked

    def moments(self, params: list[Any], data: Sequences) -> tuple[Array, Array]:
        """Stack the families' moments."""
        shape = (1, *data.frames.shape)
        parts = [family.moments(own, data) for family, own in self._each(params)]
        mean, variance = (
            np.concatenate([np.broadcast_to(part, shape) for part in column])
            for column in zip(*parts, strict=True)
        )
        return mean, variance

    def draw(
        self, params: list[Any], states: Array, before: Before, rng: np.random.Generator
    ) -> Array:
        """Let each family draw the frames of its state."""
        frames = np.empty(before.frames.shape)
        for state, (family, own) in enumerate(self._each(params)):
            rows = np.flatnonzero(states == state)
            past = Before(*(column[rows] for column in before))
            frames[rows] = family.draw(own, np.zeros_like(rows), past, rng)
        return frames

    def to_attributes(self, params: list[Any]) -> list[Attributes]:
        """Express each state in the data's units."""
        return [family.to_attributes(own)[0] for family, own in self._each(params)]

    def from_attributes(self, states: Sequence[Attributes]) -> list[Any]:
        """Invert `to_attributes`."""
        return [family.from_attributes([own]) for family, own in self._each(states)]

    def _each(self, values: Sequence[Any]) -> Iterator[tuple[Family, Any]]:
        return zip(self.families, values, strict=True)
