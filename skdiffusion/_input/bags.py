"""Sequences that stay on Dask's workers, which return statistics."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.symbols import Findings, Sizes, SymbolColumns, find_symbols

if TYPE_CHECKING:
    from dask.bag import Bag
    from dask.delayed import Delayed

Part = TypeVar("Part")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Scattered(Sequences):
    """The lengths of some sequences, with no features, and where their frames are.

    Attributes
    ----------
    parts : list of Delayed
        Each stands for the `Sequences` of one partition. Dask computes a part again if
        its worker is lost.
    """

    parts: list[Delayed]

    def transformed(self, function: Callable[[Sequences], Sequences]) -> Scattered:
        """Pass each part through a function, whenever it is used."""
        return replace(self, parts=_lazily(function, self.parts))

    def map_parts(self, function: Callable[[Sequences], Result]) -> list[Result]:
        """Apply a function to each part, where that is."""
        import dask

        return list(dask.compute(*_lazily(function, self.parts)))

    def map(
        self, function: Callable[[Sequences], Result], n_jobs: int | None = 1
    ) -> Iterable[Result]:
        """Apply a function to each chunk of each part."""
        return chain(*self.map_parts(lambda part: list(part.map(function))))

    def thin(self, n_frames: int) -> Sequences:
        """Fetch the sequences that `Sequences.thin` would keep."""
        stride = max(len(self.frames) // n_frames, 1)
        return Sequences.joined(
            self.map_parts(
                lambda part: part.take(np.flatnonzero(part.ids % stride == 0))
            )
        )


def scatter(
    bag: Bag,
    schema_of: Callable[[list[ArrayLike]], DataSchema],
    *,
    timed: bool,
    symbols: SymbolColumns | None = None,
) -> tuple[DataSchema, Scattered]:
    """Validate each partition of a bag on a worker, and keep the result there.

    `schema_of` gets the first sequence, in a list, and says what all must look like.
    The columns that `symbols` picks get the symbols of the whole bag.
    """
    import dask

    partitions = bag.to_delayed()
    heads = dask.compute(*_lazily(_head, partitions))
    sizes = np.array([size for size, _ in heads])
    if not sizes.any():
        raise ValueError("X holds no sequences; pass at least one.")
    schema = schema_of(next(head for _, head in heads if head))
    firsts = (sizes.cumsum() - sizes).tolist()

    def each(function: Callable[[list[ArrayLike]], object]) -> list[Delayed]:
        task = dask.delayed(partial(_counting, function))
        return [task(partitions[i], firsts[i]) for i in np.flatnonzero(sizes)]

    if symbols is not None:
        columns = symbols(schema.column_names)
        findings = dask.compute(*each(partial(_find, schema, columns)))
        schema = schema.with_symbols(list(findings), columns)
    parts = dask.persist(*each(partial(schema.read, timed=timed)))
    lengths: Array = np.concatenate(dask.compute(*_lazily(_lengths, parts)))
    outline = Sequences.from_lengths(np.empty((lengths.sum(), 0)), lengths)
    return schema, Scattered(**vars(outline), parts=list(parts))


def _lazily(
    function: Callable[[Part], object], parts: Iterable[Delayed]
) -> list[Delayed]:
    import dask

    return list(map(dask.delayed(function), parts))


def _head(partition: Iterable[object]) -> tuple[int, list[object]]:
    items = list(partition)
    return len(items), items[:1]


def _find(schema: DataSchema, columns: Sizes, items: list[ArrayLike]) -> Findings:
    return find_symbols(schema.cells(items), columns)


def _counting(
    function: Callable[[list[ArrayLike]], object],
    items: Iterable[ArrayLike],
    first: int,
) -> object:
    """Apply a function to a partition, whose sequences are numbered from `first`."""
    try:
        part = function(list(items))
    except (TypeError, ValueError) as error:
        message = f"Counting from sequence {first} of the bag: {error}"
        raise type(error)(message) from error
    return replace(part, ids=first + part.ids) if isinstance(part, Sequences) else part


def _lengths(part: Sequences) -> Array:
    return part.lengths
