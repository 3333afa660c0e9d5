"""An emission whose states are of different families."""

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
    branch,
)
from skdiffusion._core.sde.lags import n_lags_of
from skdiffusion._core.sequences import Sequences


@dataclass(frozen=True)
class Composite(Generic[Params]):
    """Families that learn apart; parameters are a list of theirs."""

    families: Sequence[Family[Params]]

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return sum(family.width for family in self.families)

    def maximise(self, params: list[Params], statistics: Statistics) -> list[Params]:
        """Update each family."""
        return [
            family.maximise(part, branch(statistics, k))
            for k, (family, part) in enumerate(self._each(params))
        ]

    def log_prior(self, params: list[Params]) -> float:
        """Add the families' log priors."""
        return sum(family.log_prior(part) for family, part in self._each(params))

    def gradient(self, params: list[Params], statistics: Statistics) -> list[Array]:
        """Join the families' gradients."""
        return [
            array
            for k, (family, part) in enumerate(self._each(params))
            for array in family.gradient(part, branch(statistics, k))
        ]

    def move(self, params: list[Params], steps: Iterator[Array]) -> list[Params]:
        """Let each family take its steps."""
        return [family.move(part, steps) for family, part in self._each(params)]

    def n_parameters(self, params: list[Params]) -> int:
        """Add the families' counts."""
        return sum(family.n_parameters(part) for family, part in self._each(params))

    def _each(self, params: list[Params]) -> Iterator[tuple[Family[Params], Params]]:
        return zip(self.families, params, strict=True)


@dataclass(frozen=True)
class Heterogeneous(Composite[Params]):
    """One single-state family for each state."""

    @property
    def n_states(self) -> int:
        """The number of families."""
        return len(self.families)

    @property
    def has_memory(self) -> bool:
        """Whether any state depends on the frame before."""
        return any(family.has_memory for family in self.families)

    @property
    def n_lags(self) -> int:
        """The most frames that any state looks back."""
        return max(map(n_lags_of, self.families))

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> list[Params]:
        """Start each family from its state's frames."""
        return [
            family.initialise(data, np.where(labels == state, 0, -1), rng)
            for state, family in enumerate(self.families)
        ]

    def evaluate(self, params: list[Params], data: Sequences, hard: bool) -> Evaluation:
        """Stack the families' densities."""
        views = [
            family.evaluate(part, data, hard) for family, part in self._each(params)
        ]
        return Evaluation(
            np.vstack([view.log_density for view in views]),
            lambda weights: {
                state: view.accumulate(weights[state : state + 1])
                for state, view in enumerate(views)
            },
        )

    def symbols(self, params: list[Params]) -> Array | None:
        """Stack the families' tables, if all emit symbols."""
        tables = [family.symbols(part) for family, part in self._each(params)]
        known = [table for table in tables if table is not None]
        if len(known) < len(tables):
            return None
        stacked = np.zeros((len(known), *np.max([t.shape[1:] for t in known], axis=0)))
        for row, (table,) in zip(stacked, known, strict=True):
            row[:, : table.shape[1]] = table
        return stacked

    def moments(self, params: list[Params], data: Sequences) -> tuple[Array, Array]:
        """Stack the families' moments."""
        shape = (1, *data.frames.shape)
        moments = [family.moments(part, data) for family, part in self._each(params)]
        mean, variance = (
            np.concatenate([np.broadcast_to(row, shape) for row in column])
            for column in zip(*moments, strict=True)
        )
        return mean, variance

    def draw(
        self,
        params: list[Params],
        states: Array,
        before: Before,
        rng: np.random.Generator,
    ) -> Array:
        """Let each family draw the frames of its state."""
        frames = np.empty(before.frames.shape)
        for state, (family, part) in enumerate(self._each(params)):
            rows = np.flatnonzero(states == state)
            past = Before(*(column[rows] for column in before))
            frames[rows] = family.draw(part, np.zeros_like(rows), past, rng)
        return frames

    def to_attributes(self, params: list[Params]) -> list[Attributes]:
        """Express each state in the data's units."""
        return [family.to_attributes(part)[0] for family, part in self._each(params)]

    def from_attributes(self, states: Sequence[Attributes]) -> list[Params]:
        """Invert `to_attributes`."""
        pairs = zip(self.families, states, strict=True)
        return [family.from_attributes([state]) for family, state in pairs]
