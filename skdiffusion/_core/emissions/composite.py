"""Emissions that are made of several families: one a state, or one a set of columns."""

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
    angles_of,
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

    @property
    def angles(self) -> list[int]:
        """The features that any state takes for angles."""
        return sorted({i for family in self.families for i in angles_of(family)})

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

    def tails(self, params: list[Params], data: Sequences, uniforms: Array) -> Array:
        """Stack the families' tails."""
        each = self._each(params)
        return np.hstack([family.tails(part, data, uniforms) for family, part in each])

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


@dataclass(frozen=True)
class ColumnProduct(Composite[Params]):
    """Families without memory; each has all the states, and some of the columns.

        p(x | state) = prod_k families[k].p(x[columns[k]] | state)

    Its attributes are those of the parts, each with its part's number before its name.
    """

    columns: Sequence[list[int]]
    has_memory = False

    @property
    def n_states(self) -> int:
        """The number of densities."""
        return self.families[0].n_states

    @property
    def angles(self) -> list[int]:
        """The features that are angles."""
        pairs = zip(self.families, self.columns, strict=True)
        return [columns[i] for family, columns in pairs for i in angles_of(family)]

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> list[Params]:
        """Start each family from its columns."""
        return [
            family.initialise(data.of_columns(columns), labels, rng)
            for family, columns in zip(self.families, self.columns, strict=True)
        ]

    def evaluate(self, params: list[Params], data: Sequences, hard: bool) -> Evaluation:
        """Add the families' log densities."""
        views = [
            family.evaluate(part, data.of_columns(columns), hard)
            for family, part, columns in self._parts(params)
        ]
        return Evaluation(
            np.sum([view.log_density for view in views], axis=0),
            lambda weights: {
                k: view.accumulate(weights) for k, view in enumerate(views)
            },
        )

    def symbols(self, params: list[Params]) -> Array | None:
        """Put the families' tables side by side, with zeros for columns of numbers."""
        tables = [
            (table, columns)
            for family, part, columns in self._parts(params)
            if (table := family.symbols(part)) is not None
        ]
        if not tables:
            return None
        n_symbols = max(table.shape[-1] for table, _ in tables)
        joined = np.zeros((self.n_states, self._n_features, n_symbols))
        for table, columns in tables:
            joined[:, columns, : table.shape[-1]] = table
        return joined

    def moments(self, params: list[Params], data: Sequences) -> tuple[Array, Array]:
        """Put the families' moments side by side."""
        mean, variance = np.empty((2, self.n_states, *data.frames.shape))
        for family, part, columns in self._parts(params):
            own = family.moments(part, data.of_columns(columns))
            mean[..., columns], variance[..., columns] = own
        return mean, variance

    def tails(self, params: list[Params], data: Sequences, uniforms: Array) -> Array:
        """Put the families' tails side by side."""
        tails = np.empty((2, self.n_states, *data.frames.shape))
        for family, part, columns in self._parts(params):
            own = data.of_columns(columns), uniforms[:, columns]
            tails[..., columns] = family.tails(part, *own)
        return tails

    def draw(
        self,
        params: list[Params],
        states: Array,
        before: Before,
        rng: np.random.Generator,
    ) -> Array:
        """Let each family draw its columns."""
        frames = np.empty((len(states), self._n_features))
        for family, part, columns in self._parts(params):
            own = before._replace(frames=before.frames[:, columns])
            frames[:, columns] = family.draw(part, states, own, rng)
        return frames

    def to_attributes(self, params: list[Params]) -> list[Attributes]:
        """Join the families' attributes, state by state."""
        parts = [family.to_attributes(part) for family, part in self._each(params)]
        return [join_parts(state) for state in zip(*parts, strict=True)]

    def from_attributes(self, states: Sequence[Attributes]) -> list[Params]:
        """Invert `to_attributes`."""
        return [
            family.from_attributes([part_of(state, k) for state in states])
            for k, family in enumerate(self.families)
        ]

    @property
    def _n_features(self) -> int:
        return sum(map(len, self.columns))

    def _parts(
        self, params: list[Params]
    ) -> Iterator[tuple[Family[Params], Params, list[int]]]:
        return zip(self.families, params, self.columns, strict=True)


def join_parts(parts: Sequence[Attributes]) -> Attributes:
    """Put the attributes of all parts in one dictionary."""
    return {
        f"part{k}_{name}": values
        for k, part in enumerate(parts)
        for name, values in part.items()
    }


def part_of(attributes: Attributes, k: int) -> Attributes:
    """Take one part out of what `join_parts` gave."""
    prefix = f"part{k}_"
    return {
        name.removeprefix(prefix): values
        for name, values in attributes.items()
        if name.startswith(prefix)
    }
