"""Results that keep the index of the pandas objects that they describe.

They stay arrays and Bunches of arrays, since ``path[-1]`` and ``mean[:, 0]`` would mean
something else in pandas. They only gain ``index`` and ``to_frame``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._densities.base.fitted import Handle
from skdiffusion._input.containers import Labelled, is_pandas
from skdiffusion._input.forms import SequencesLike, sequences_in

if TYPE_CHECKING:
    from pandas import DataFrame, Index


@dataclass
class Labels:
    """The names of the rows and the columns of one result.

    Attributes
    ----------
    rows : Index or callable
        A callable makes the index when it is first asked for, so that a forecast
        neither waits nor fails for dates that nobody reads.
    features, symbols : list of str
        The names of the features, and of those among them that hold symbols.
    name : str
        What a lone array holds.
    levels : sequence of float
        Those of any quantiles.
    """

    rows: Index | Callable[[], Index]
    features: list[str]
    symbols: list[str]
    name: str
    levels: Sequence[float]

    @cached_property
    def index(self) -> Index:
        """The label of each frame."""
        return self.rows() if callable(self.rows) else self.rows

    def table(self, arrays: Mapping[str, Array]) -> DataFrame:
        """Put arrays side by side, under names that differ from the features' own."""
        import pandas

        columns = (self._columns(name, values) for name, values in arrays.items())
        cells = {name: values for each in columns for name, values in each}
        return pandas.DataFrame(cells, index=self.index).infer_objects()

    def _columns(self, name: str, values: Array) -> Iterator[tuple[str, Array]]:
        if name == "quantiles":
            for level, own in zip(self.levels, values, strict=True):
                yield from self._columns(f"q{level}", own)
        elif values.ndim == 1:
            yield name, values
        elif name == "probabilities":
            yield from ((f"state_{k}", own) for k, own in enumerate(values.T))
        elif name.startswith("hidden_"):
            yield from ((f"{name}_{k}", own) for k, own in enumerate(values.T))
        elif name not in ("samples", "symbol_probabilities"):
            features = self.symbols if name == "symbols" else self.features
            names = (f"{feature}_{name}" for feature in features)
            yield from zip(names, values.T, strict=True)


class IndexedArray(np.ndarray):
    """An array with one row a frame, and the index of those frames.

    What is derived from it has no index, since its rows may be other ones.
    """

    _labels: Labels

    @property
    def index(self) -> Index:
        """The label of each frame."""
        if not hasattr(self, "_labels"):
            raise AttributeError("An array that is derived from a result has no index.")
        return self._labels.index

    def to_frame(self) -> DataFrame:
        """Return a copy as a DataFrame, which can be joined to the sequence."""
        _ = self.index  # which refuses a derived array
        return self._labels.table({self._labels.name: np.asarray(self)})

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __array_wrap__(self, array: Any, *_: Any, **__: Any) -> Any:
        # NumPy would give a subclass's sum or maximum as an array of no dimensions.
        if array is self:  # as by `+=`, which keeps the rows
            return self
        return np.asarray(array) if array.ndim else np.asarray(array)[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _attached, (np.asarray(self), vars(self).get("_labels"))


class IndexedBunch(Bunch):
    """A Bunch of arrays with one row a frame. Their index is none of its keys."""

    @property
    def index(self) -> Index:
        """The label of each frame."""
        return self._labels.index

    def to_frame(self) -> DataFrame:
        """Return a copy as a DataFrame, without samples and symbols' probabilities."""
        return self._labels.table(self)

    def __dir__(self) -> list[str]:
        return [*self, "index", "to_frame"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _attached, (Bunch(**self), self._labels)


def labelled(
    handle: Handle,
    X: SequencesLike,
    results: list[Any],
    name: str = "",
    *,
    levels: Sequence[float] = (),
    following: Callable[[int, Index], Callable[[], Index]] | None = None,
) -> list[Any]:
    """Give the result of each pandas object in X an index; leave others as they are.

    A flat array's column is called `name`, and those of an array with one column a
    feature "{feature}_{name}". For a forecast, `following` takes a sequence's place and
    its index, and says how to make that of the new frames.
    """
    results, columns = list(results), handle.columns
    for place, item in _pandas_in(X):
        given = list(item.columns) if item.ndim == 2 else [item.name]
        for column in handle.state.schema.absent(len(given)):
            given.insert(column, None)
        names = {i: str(f"x{i}" if x is None else x) for i, x in enumerate(given)}
        features = [names[i] for i in columns.features]
        symbols = [names[i] for i in columns.features if i in columns.symbols]
        rows = item.index if following is None else following(place, item.index)
        labels = Labels(rows, features, symbols, name, levels)
        results[place] = _attached(results[place], labels)
    return results


def like(X: SequencesLike, frames: list[Array]) -> list[Array | Labelled]:
    """Turn the new frames of each pandas object in X into an object of its kind."""
    results: list[Array | Labelled] = list(frames)
    for place, item in _pandas_in(X):
        own = frames[place]
        if item.ndim == 1:
            result = type(item)(own[:, 0], index=item.index, name=item.name)
        else:
            result = type(item)(own, index=item.index, columns=item.columns)
        results[place] = result.infer_objects() if own.dtype == object else result
    return results


def _pandas_in(X: SequencesLike) -> list[tuple[int, Labelled]]:
    """Return the sequences that are pandas objects, with their places."""
    items = sequences_in(X)
    if items is None or getattr(items, "ndim", 1) > 1:
        return []
    return [
        (place, item)
        for place, item in enumerate(items)
        if type(item) is not np.ndarray and is_pandas(item)
    ]


def _attached(result: Any, labels: Labels | None) -> Any:
    if labels is None:
        return result
    is_bunch = isinstance(result, Bunch)
    result = IndexedBunch(**result) if is_bunch else result.view(IndexedArray)
    vars(result)["_labels"] = labels  # a Bunch would make a key of an attribute
    return result
