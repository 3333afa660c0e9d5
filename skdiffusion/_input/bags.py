"""Sequences that stay on Dask's workers, which return statistics."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaned, Cleaning
from skdiffusion._core.sequences import Sequences

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from dask.bag import Bag
    from dask.delayed import Delayed

Part = TypeVar("Part")
Result = TypeVar("Result")

_SAMPLE_SEQUENCES, _SAMPLE_VALUES = 5000, 4_000_000  # about the most in a `sample`
_LEAST_OF_CLASS = 10  # sequences in it
_BLOCK_BYTES = 1 << 26  # of a lazy table


@dataclass(frozen=True, kw_only=True)
class Scattered(Sequences):
    """The lengths and weights of some sequences, and where their frames are.

    `frames` has no columns. Choosing sequences or changing their weights moves nothing.

    Attributes
    ----------
    parts : list of Delayed
        Each stands for the `Sequences` of one partition. Dask computes a part again if
        its worker is lost.
    edges : ndarray of shape (n_parts + 1,)
        How many sequences come before each part, and how many there are in all.
    places : ndarray of shape (n_sequences,)
        Which of those each sequence is.
    """

    parts: list[Delayed]
    edges: Array
    places: Array

    @classmethod
    def of(cls, parts: Iterable[Delayed]) -> Scattered:
        """Compute some `Sequences`, and keep them on the workers."""
        import dask

        parts = list(dask.persist(*parts))
        empty = list(dask.compute(*_lazily(_without_features, parts)))
        return cls._whole(Sequences.joined(empty), parts, list(map(len, empty)))

    @property
    def n_features(self) -> int:
        """Those of the first sequence."""
        return self.take(np.arange(1)).fetched().n_features

    def take(self, indices: Array) -> Scattered:
        """Choose sequences. Only `fetched` and `lazily` take them out of order."""
        chosen = replace(self, weights=self.weights[indices], ids=self.ids[indices])
        fields = vars(chosen.with_lengths(self.lengths[indices]))
        return replace(self, **fields, places=self.places[indices])

    def thin(self, n_frames: int) -> Sequences:
        """Fetch the sequences that `Sequences.thin` would keep."""
        return super().thin(n_frames).fetched()

    def map(
        self, function: Callable[[Sequences], Result], n_jobs: int | None = 1
    ) -> Iterable[Result]:
        """Apply a function to each chunk of each part."""
        return chain(*self.map_parts(lambda part: list(part.map(function))))

    def rebuilt(
        self, function: Callable[[Sequences], Sequences], n_jobs: int | None = 1
    ) -> Scattered:
        """Make new sequences of each chunk, and keep them on the workers."""
        return self.of(self.delayed_parts(lambda part: part.rebuilt(function)))

    def map_parts(self, function: Callable[[Sequences], Result]) -> list[Result]:
        """Apply a function to each part, where that is."""
        import dask

        return list(dask.compute(*self.delayed_parts(function)))

    def transformed(self, function: Callable[[Sequences], Sequences]) -> Scattered:
        """Pass each part through a function, whenever it is used."""
        sizes = [len(rows) for _, rows in self._by_part()]
        return self._whole(self, self.delayed_parts(function), sizes)

    def fetched(self) -> Sequences:
        """Bring the frames to this process."""
        result: Sequences = self.lazily(lambda data: data).compute()
        return result

    def lazily(self, function: Callable[[Sequences], object]) -> Delayed:
        """Return the task that gathers the sequences on a worker, for a function."""
        import dask

        order = np.argsort(self.places, kind="stable")
        pieces = self.take(order).delayed_parts(lambda piece: piece)
        return dask.delayed(partial(_gathered, function, np.argsort(order)))(*pieces)

    def table(
        self,
        function: Callable[[Sequences], Array],
        width: int,
        dtype: np.dtype,
    ) -> DaskArray:
        """Return the rows that a function gives for the sequences, not yet computed."""
        import dask.array

        size = max(_BLOCK_BYTES // max(width * dtype.itemsize, 1), 1)
        blocks = [
            dask.array.from_delayed(
                self._task(function, part, rows), (len(rows), width), dtype
            )
            for part, own in self._by_part()
            for rows in np.array_split(own, -(-len(own) // size))
        ]
        return dask.array.concatenate(blocks)

    @classmethod
    def _whole(
        cls, data: Sequences, parts: list[Delayed], sizes: list[int]
    ) -> Scattered:
        edges, places = np.cumsum([0, *sizes]), np.arange(len(data))
        fields = vars(_without_features(data))
        return cls(**fields, parts=parts, edges=edges, places=places)

    def _by_part(self) -> Iterator[tuple[int, Array]]:
        """Yield the number of each part that holds some of the sequences, and those."""
        assert (np.diff(self.places) >= 0).all()
        cuts = np.searchsorted(self.places, self.edges)
        for part in np.flatnonzero(np.diff(cuts)).tolist():
            yield part, np.arange(cuts[part], cuts[part + 1])

    def delayed_parts(self, function: Callable[[Sequences], object]) -> list[Delayed]:
        """Return what a function gives for each part, not yet computed."""
        return [self._task(function, part, rows) for part, rows in self._by_part()]

    def _task(
        self, function: Callable[[Sequences], object], part: int, rows: Array
    ) -> Delayed:
        import dask

        own, weights = self.places[rows] - self.edges[part], self.weights[rows]
        is_whole = np.array_equal(own, np.arange(np.diff(self.edges)[part]))
        # Every step of training sends this, so what is usual is left out.
        task = partial(
            _on_some,
            function,
            None if is_whole else own,
            None if (weights == 1).all() else weights,
        )
        return dask.delayed(task)(self.parts[part])


class Partitions:
    """The partitions of a Dask bag, before they are read.

    Attributes
    ----------
    head : list
        Holds the first sequence, which says what all must look like.
    """

    def __init__(self, bag: Bag) -> None:
        import dask

        parts = bag.to_delayed()
        heads = dask.compute(*_lazily(_head, parts))
        sizes = np.array([size for size, _ in heads])
        if not sizes.any():
            raise ValueError("X holds no sequences; pass at least one.")
        self.head: list[ArrayLike] = next(head for _, head in heads if head)
        firsts = (sizes.cumsum() - sizes).tolist()
        self._parts = [(parts[i], firsts[i]) for i in np.flatnonzero(sizes)]

    def map(self, function: Callable[[list[ArrayLike]], Result]) -> list[Result]:
        """Apply a function to the sequences of each partition, on a worker."""
        import dask

        return list(dask.compute(*self._tasks(function)))

    def read(self, function: Callable[[list[ArrayLike]], Sequences]) -> Scattered:
        """Validate each partition on a worker, and keep the result there."""
        return Scattered.of(self._tasks(function))

    def _tasks(self, function: Callable[[list[ArrayLike]], object]) -> list[Delayed]:
        import dask

        task = dask.delayed(partial(_counting, function))
        return [task(part, first) for part, first in self._parts]


def require_unweighted(sample_weight: ArrayLike | None) -> None:
    """Refuse weights for a bag."""
    if sample_weight is not None:
        raise ValueError("A Dask bag takes no sample_weight.")


def clean(cleaning: Cleaning, data: Sequences) -> Cleaned:
    """Do as `Cleaning.apply`; the paths of a bag stay on the workers."""
    if not isinstance(data, Scattered):
        return cleaning.apply(data)
    import dask

    parts = dask.persist(*data.delayed_parts(cleaning.apply))
    tables = dask.compute(*_lazily(attrgetter("static", "facts", "faults"), parts))
    paths = Scattered.of(_lazily(attrgetter("paths"), parts))
    return Cleaned(paths, *map(np.concatenate, zip(*tables, strict=True)))


def regrouped(data: Sequences, groups: list[Array]) -> Sequences:
    """Put groups of the sequences in a row; each of a bag's becomes one part."""
    if not isinstance(data, Scattered):
        return data.take(np.concatenate(groups))
    return Scattered.of(data.take(rows).lazily(lambda x: x) for rows in groups)


def sample(data: Sequences, codes: Array) -> tuple[Sequences, Array]:
    """Return what one process can learn from, and which of the sequences those are.

    That is all of them, unless they are a large bag's. Its sample has some of each
    class that `codes` number, with weights that restore the classes' shares.
    """
    rows, share = np.arange(len(data)), 1.0
    if isinstance(data, Scattered):
        n_values = len(data.frames) * data.n_features
        share = min(_SAMPLE_SEQUENCES / len(data), _SAMPLE_VALUES / n_values)
    if share >= 1:
        return data.fetched(), rows
    rng, counts = np.random.default_rng(0), np.bincount(codes)
    sizes = np.minimum(np.maximum(share * counts, _LEAST_OF_CLASS), counts).astype(int)
    drawn = [rng.permutation(rows[codes == c])[:size] for c, size in enumerate(sizes)]
    rows = np.sort(np.concatenate(drawn))
    weights = counts[codes[rows]] / sizes[codes[rows]] * len(rows) / len(data)
    return replace(data.take(rows), weights=weights).fetched(), rows


def _lazily(
    function: Callable[[Part], object], parts: Iterable[Delayed]
) -> list[Delayed]:
    import dask

    return list(map(dask.delayed(function), parts))


def _head(partition: Iterable[object]) -> tuple[int, list[object]]:
    items = list(partition)
    return len(items), items[:1]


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


def _without_features(data: Sequences) -> Sequences:
    return data.with_lengths(data.lengths)


def _on_some(
    function: Callable[[Sequences], Result],
    rows: Array | None,
    weights: Array | None,
    part: Sequences,
) -> Result:
    part = part if rows is None else part.take(rows)
    weights = np.ones(len(part)) if weights is None else weights
    return function(replace(part, weights=weights))


def _gathered(
    function: Callable[[Sequences], Result], order: Array, *pieces: Sequences
) -> Result:
    return function(Sequences.joined(list(pieces)).take(order))
