"""Sequences that stay on Dask's workers, which return statistics."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.validation import check_sequences


@dataclass(frozen=True, kw_only=True)
class Scattered(Sequences):
    """The lengths of some sequences, with no features, and where their frames are.

    Attributes
    ----------
    parts : list of Delayed
        Each stands for the `Sequences` of one partition. Dask computes a part again if
        its worker is lost.
    """

    parts: list[Any]

    def transformed(self, function: Callable[[Sequences], Sequences]) -> Scattered:
        """Pass each part through a function, whenever it is used."""
        return replace(self, parts=_lazily(function, self.parts))

    def map_parts(self, function: Callable[[Sequences], Any]) -> list[Any]:
        """Apply a function to each part, where that is."""
        import dask

        return list(dask.compute(*_lazily(function, self.parts)))

    def map(
        self, function: Callable[[Sequences], Any], n_jobs: int | None = 1
    ) -> Iterable[Any]:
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


def portable(estimator: Any) -> Any:
    """Copy an estimator without its callback, which may not travel."""
    result = copy.copy(estimator)
    result.callback = None
    return result


def scatter(estimator: Any, bag: Any, *, reset: bool, timed: bool) -> Scattered:
    """Validate each partition of a bag on a worker, and keep the result there."""
    import dask

    partitions = bag.to_delayed()
    heads = dask.compute(*_lazily(_head, partitions))
    sizes = np.array([size for size, _ in heads])
    first: list[Any] = next((own for _, own in heads if own), [])
    check_sequences(estimator, first, reset=reset, timed=timed)
    check = dask.delayed(partial(_check, portable(estimator), timed))
    parts = dask.persist(
        *(
            check(partition, int(stop - size))
            for partition, size, stop in zip(
                partitions, sizes, sizes.cumsum(), strict=True
            )
            if size
        )
    )
    lengths: Array = np.concatenate(dask.compute(*_lazily(_lengths, parts)))
    outline = Sequences.from_lengths(np.empty((lengths.sum(), 0)), lengths)
    return Scattered(**vars(outline), parts=list(parts))


def _lazily(function: Callable[[Any], Any], parts: Iterable[Any]) -> list[Any]:
    import dask

    return list(map(dask.delayed(function), parts))


def _head(partition: Iterable[Any]) -> tuple[int, list[Any]]:
    items = list(partition)
    return len(items), items[:1]


def _lengths(part: Sequences) -> Array:
    return part.lengths


def _check(estimator: Any, timed: bool, items: Iterable[Any], first: int) -> Sequences:
    try:
        part = check_sequences(estimator, list(items), reset=False, timed=timed)
    except (TypeError, ValueError) as error:
        message = f"Counting from sequence {first} of the bag: {error}"
        raise type(error)(message) from error
    return replace(part, ids=first + part.ids)
