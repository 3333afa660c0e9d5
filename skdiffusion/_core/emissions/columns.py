"""An emission whose columns are of different families.

    p(x | state) = prod_k families[k].p(x[columns[k]] | state)

Its attributes are those of the parts, each with its part's number before its name.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.heterogeneous import Composite
from skdiffusion._core.model import Attributes, Before, Evaluation, Family, Params
from skdiffusion._core.sequences import Sequences


@dataclass(frozen=True)
class ColumnProduct(Composite[Params]):
    """Families without memory; each has all the states, and some of the columns."""

    columns: Sequence[list[int]]
    has_memory = False

    @property
    def n_states(self) -> int:
        """The number of densities."""
        return self.families[0].n_states

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> list[Params]:
        """Start each family from its columns."""
        return [
            family.initialise(select(data, columns), labels, rng)
            for family, columns in zip(self.families, self.columns, strict=True)
        ]

    def evaluate(self, params: list[Params], data: Sequences, hard: bool) -> Evaluation:
        """Add the families' log densities."""
        views = [
            family.evaluate(part, select(data, columns), hard)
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
            own = family.moments(part, select(data, columns))
            mean[..., columns], variance[..., columns] = own
        return mean, variance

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


def select(data: Sequences, columns: list[int]) -> Sequences:
    """Return the sequences with only some of their columns."""
    return replace(data, frames=data.frames.take(columns, axis=1))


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
