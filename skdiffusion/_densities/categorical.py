"""Frames that are symbols."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.categorical import Categoricals
from skdiffusion._core.model import Attributes, Statistics, leaf
from skdiffusion._core.numerics.tables import Table, normalise
from skdiffusion._core.numerics.ties import Tie
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._densities.base.arguments import frozen_of
from skdiffusion._densities.base.density import state_of
from skdiffusion._densities.base.emission import (
    Emission,
    attributes_of,
    check_tied,
    check_whole_numbers,
)
from skdiffusion._densities.base.report import PROBABILITY, Estimate
from skdiffusion._input.arguments import check_integer, check_probabilities
from skdiffusion._input.columns import Columns, Names, Traits, unscaled
from skdiffusion._input.symbols import Alphabet, Sizes

_LARGEST_INDEX = 2**21  # covers Unicode; a table that long takes 16 MB a state


@dataclass(repr=False, eq=False)
class CategoricalDensity(Emission):
    """Independent frames of symbols: whole numbers, booleans or text.

    A symbol is a name, so the size of a code has no effect. Several columns are
    independent of each other, and each has its own alphabet.

    Parameters
    ----------
    n_categories : int, default=None
        None means the symbols of training, and one more category that stands for all
        others. A number fixes the size of every alphabet: codes then run from 0, and a
        symbol outside the alphabet is an error, but for new text where training left
        a category to spare.
    probabilities_init : array-like of shape ([n_features,] n_categories), default=None
        Start values. They fix the size of the alphabet, and their zeros stay zero. They
        go by code or, for text, in sorted order.
    frozen : collection of {"probabilities"}, default=()
        Whether the probabilities keep their start values.
    alpha : float, default=None
        The count that a Dirichlet prior adds to each category. None means an
        enclosing HMM's value, or 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        The first two both count.
    {training_parameters}

    Attributes
    ----------
    categories_ : list of ndarray
        The symbols of each column, sorted.
    probabilities_ : ndarray of shape (n_features, n_categories)
        Each row sums to one. If all symbols are codes from 0 to ``2**21``, a code's
        probability is at that index, and the last entry is that of all unseen ones.
        Otherwise a row follows `categories_`, and the entry after those is for the
        unseen.
    {training_attributes}

    Examples
    --------
    >>> from skdiffusion import CategoricalDensity
    >>> X = [[[0], [1], [1]], [[1]]]
    >>> CategoricalDensity(2, alpha=0).fit(X).probabilities_
    array([[0.25, 0.75]])
    """

    n_categories: int | None = None
    _: KW_ONLY
    probabilities_init: ArrayLike | None = None

    _bounds: ClassVar = {"probabilities": PROBABILITY}

    @property
    def categories_(self) -> list[Array]:
        """The symbols of each column, sorted."""
        check_is_fitted(self, "_state")
        n_codes = self._n_symbols - (self._fixed_size is None)
        return [
            self._alphabets[column].symbols.copy()
            if column in self._alphabets
            else np.arange(n_codes)
            for column in range(self._state.schema.n_features)
        ]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        tags.input_tags.positive_only = True
        return tags

    @property
    def _fixed_size(self) -> int | None:
        """The size of the alphabet, if an argument gives it."""
        if self.n_categories is None and self.probabilities_init is not None:
            return np.atleast_1d(self.probabilities_init).shape[-1]
        return self.n_categories

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.n_categories is not None:
            check_integer(self.n_categories, "n_categories", minimum=1)

    def _get_traits(self) -> Traits:
        return Traits(has_symbols=True, columns=partial(_columns, self._fixed_size))

    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Categoricals:
        check_tied(tied, ("probabilities",))
        tie = Tie(n_states if tied else 1)
        shape = self.n_features_in_, self._n_symbols
        require_memory(
            8.0 * n_states * shape[0] * shape[1], f"An alphabet of {shape[1]} symbols"
        )
        allowed, given = np.ones((n_states // tie.n_copies, *shape), dtype=bool), None
        if self.probabilities_init is not None:
            given = check_probabilities(
                self.probabilities_init, "probabilities_init", shape
            )
            allowed &= given > 0
            self._require_complete()
        named, numbers = self._names(shape)
        if self._is_open:
            allowed &= np.arange(shape[1]) <= self._sizes[:, None]
        table = Table(allowed, alpha, bool(frozen_of(self, ("probabilities",))), tie)
        return Categoricals(table, self._fixed_size is None, given, named, numbers)

    def _set_parameters(self, attributes: Attributes) -> None:
        table = attributes["probabilities"]
        if width := self._width_by_code:
            rows, table = table, np.zeros((len(table), width))
            for column, alphabet in self._alphabets.items():
                places = np.append(alphabet.symbols.astype(np.intp), -1)
                table[column, places] = rows[column, : len(places)]
        super()._set_parameters({"probabilities": table})

    def _get_parameters(self) -> Attributes:
        shape = self.n_features_in_, self._n_symbols
        width = self._width_by_code
        table = super()._get_parameters()["probabilities"]
        table = check_probabilities(
            table, "probabilities_", (shape[0], width or shape[1])
        )
        if width:
            rows, table = table, np.zeros(shape)
            for column, alphabet in self._alphabets.items():
                codes = alphabet.symbols.astype(np.intp)
                unseen = np.delete(rows[column], codes).sum()
                table[column, : len(codes) + 1] = *rows[column, codes], unseen
        return {"probabilities": table}

    def _rows(self, names: list[str]) -> Iterator[Estimate]:
        table = self._get_parameters()["probabilities"]
        for name, symbols, row in zip(names, self.categories_, table, strict=True):
            for symbol, value in zip(symbols, row, strict=False):  # and the unseen
                yield Estimate((f"P({name} = {symbol})",), value, PROBABILITY)

    def _widen_alphabets(self, before: Self, statistics: Statistics) -> Statistics:
        """Keep what is known; a new symbol starts as likely as an unseen one."""
        old = attributes_of(before)["probabilities"]
        n_symbols = self._n_symbols
        table = np.zeros((len(old), n_symbols))
        past = leaf(statistics, "count") if statistics else old[None]
        counts = np.zeros((len(past), *table.shape))
        for column, row in enumerate(old):
            places, size = np.arange(len(row)), n_symbols
            if alphabet := self._alphabets.get(column):
                places = state_of(before).schema.alphabets[column].places_in(alphabet)
                size = self._fixed_size or len(alphabet) + 1
            known = len(places)
            table[column, :size] = row[known : known + 1].sum()
            table[column, places] = row[:known]
            counts[:, column, places] = past[:, column, :known]
        self._set_parameters({"probabilities": normalise(table)})
        return {"count": counts} if statistics else {}

    @property
    def _alphabets(self) -> dict[int, Alphabet]:
        return self._state.schema.alphabets

    @property
    def _is_open(self) -> bool:
        """Whether each column has its own alphabet, and a category for the unseen."""
        is_named = len(self._alphabets) == self._state.schema.n_features
        return is_named and self._fixed_size is None

    @property
    def _sizes(self) -> Array:
        return np.array([len(symbols) for symbols in self.categories_])

    @property
    def _width_by_code(self) -> int | None:
        """The length of a row of `probabilities_`, if codes index it."""
        alphabets = self._alphabets.values()
        if not (self._is_open and all(each.is_numeric for each in alphabets)):
            return None
        low = min(int(each.symbols[0]) for each in alphabets)
        high = max(int(each.symbols[-1]) for each in alphabets)
        return high + 2 if low >= 0 and high <= _LARGEST_INDEX else None

    def _names(self, shape: tuple[int, int]) -> tuple[Array | None, Array | None]:
        """Return which categories have a symbol, and the number that each counts as."""
        if not self._alphabets:
            return None, None
        numbers = np.tile(np.arange(float(shape[1])), (shape[0], 1))
        numeric = {i: a.symbols for i, a in self._alphabets.items() if a.is_numeric}
        for column, symbols in numeric.items():
            numbers[column] = max(float(each[-1]) for each in numeric.values()) + 1
            numbers[column, : len(symbols)] = symbols
        return np.arange(shape[1]) < self._sizes[:, None], numbers

    def _require_complete(self) -> None:
        for column, alphabet in self._alphabets.items():
            if len(alphabet) != self._fixed_size:
                name = self._state.schema.name(column)
                raise ValueError(
                    f"probabilities_init is for {self._fixed_size} symbols, but column "
                    f"{name} holds {len(alphabet)}, so it is not clear which are "
                    "meant. Code the symbols as 0, 1, 2 and so on."
                )

    @property
    def _n_symbols(self) -> int:
        if self._is_open:
            return max(map(len, self._alphabets.values())) + 1
        return self._fixed_size or int(self._state.summary.maxima.max()) + 2


def _columns(fixed_size: int | None, names: Names) -> Columns:
    check = partial(
        check_whole_numbers,
        (fixed_size or np.inf) - 1,
        f"Codes beyond the {fixed_size} categories",
        "Code the symbols as 0, 1, 2 and so on, and a missing one as NaN.",
    )
    symbols: Sizes = dict.fromkeys(range(len(names)), fixed_size)
    return replace(unscaled([check], names), symbols=symbols)
