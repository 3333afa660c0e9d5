"""Columns of symbols, which are names: the core sees only their places in an alphabet.

*Cells* are sequences whose frames still hold the user's own values.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from datetime import date, timedelta
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import LARGEST_EXACT, is_missing
from skdiffusion._input.forms import as_numbers
from skdiffusion._persistence import stored_as

Sizes: TypeAlias = dict[int, int | None]
"""The columns that hold symbols, each with any size that is fixed for its alphabet."""
Findings: TypeAlias = dict[int, list[Hashable]]
"""The distinct symbols that were found in some columns."""

_NO_NAMES = date, timedelta, np.datetime64, np.timedelta64, complex
_ONE_TYPE = "Give a column's symbols one type, and mark a missing one with None or NaN."


@stored_as("alphabet")
@dataclass(frozen=True, eq=False)
class Alphabet:
    """The symbols that training saw in one column.

    Attributes
    ----------
    symbols : ndarray of shape (n_symbols,)
        Sorted integers, booleans or objects. The code of each is its place, and that of
        any other symbol is ``n_symbols``.
    size : int or None
        The number of codes that the model has room for, if its arguments fix that.
    """

    symbols: Array
    size: int | None = None

    def __len__(self) -> int:
        return len(self.symbols)

    @property
    def is_numeric(self) -> bool:
        """Whether the symbols are numbers or booleans."""
        return self.symbols.dtype != object or isinstance(self.symbols[0], Real)

    @property
    def dtype(self) -> type:
        """The type of array in which the symbols are given back."""
        if self.symbols.dtype == bool:
            return bool
        is_exact = self.symbols.dtype != object and all(
            abs(end) < LARGEST_EXACT for end in self.symbols[[0, -1]].tolist()
        )
        return float if is_exact else object

    def places_in(self, wider: Alphabet) -> Array:
        """Return the code that each of these symbols has in a wider alphabet."""
        codes = {symbol: code for code, symbol in enumerate(wider.symbols.tolist())}
        return np.array([codes[symbol] for symbol in self.symbols.tolist()])

    def encode(self, cells: Sequences, column: int) -> Array:
        """Return the codes of a column, with NaN for a missing symbol."""
        if not (self.is_numeric and self.symbols[0] < 0):
            _refuse_negative_codes(cells, [column])
        found, places = _factorise(cells, column)
        known = {symbol: code for code, symbol in enumerate(self.symbols.tolist())}
        for place, symbol in enumerate(found):
            if symbol in known:
                continue
            if isinstance(symbol, Real) != self.is_numeric:
                raise TypeError(
                    f"Sequence {_first(cells, places == place)} holds {symbol!r}, but "
                    f"training had symbols such as {self.symbols.tolist()[0]!r}. A "
                    "column holds either numbers or text."
                )
            if len(self) == self.size:
                raise ValueError(
                    f"Symbols beyond the {self.size} categories: sequence "
                    f"{_first(cells, places == place)} holds {symbol!r}."
                )
        codes = [known.get(symbol, len(self)) for symbol in found]
        return np.asarray(np.array([*codes, np.nan])[places])


def find_symbols(cells: Sequences, columns: Collection[int]) -> Findings:
    """Return the distinct symbols of each of the columns."""
    _refuse_negative_codes(cells, list(columns))
    return {column: _factorise(cells, column)[0] for column in columns}


def alphabets_of(findings: list[Findings], sizes: Sizes) -> dict[int, Alphabet]:
    """Join the symbols that were found in several parts of the data.

    Under a fixed size, numbers are codes already, and their column gets no alphabet.
    """
    alphabets = {}
    for column, size in sizes.items():
        symbols = list({each for found in findings for each in found.get(column, ())})
        n_numbers = sum(isinstance(symbol, Real) for symbol in symbols)
        if 0 < n_numbers < len(symbols):
            raise TypeError(f"Column {column} mixes numbers and text. {_ONE_TYPE}")
        if not symbols or (n_numbers and size is not None):
            continue
        if size is not None and len(symbols) > size:
            raise ValueError(
                f"Symbols beyond the {size} categories: column {column} holds "
                f"{len(symbols)} different ones."
            )
        alphabets[column] = Alphabet(_sorted(symbols), size)
    return alphabets


def encode(cells: Sequences, alphabets: Mapping[int, Alphabet]) -> Sequences:
    """Put codes in place of symbols, and require numbers of the other columns."""
    if not alphabets and cells.frames.dtype != object:
        return cells
    frames = np.empty(cells.frames.shape)
    for column, values in enumerate(cells.frames.T):
        if column in alphabets:
            frames[:, column] = alphabets[column].encode(cells, column)
        elif values.dtype == object:
            known = np.where([is_missing(value) for value in values], np.nan, values)
            frames[:, column] = as_numbers(known, f"Column {column} of X")
        else:
            frames[:, column] = values
    return replace(cells, frames=frames)


def decode(codes: Array, alphabets: list[Alphabet | None]) -> Array:
    """Put symbols in place of codes; the last axis has one entry an alphabet."""
    if not any(alphabets):
        return codes
    types = {float if alphabet is None else alphabet.dtype for alphabet in alphabets}
    dtype = types.pop() if len(types) == 1 else object if object in types else float
    result: Array = np.empty(codes.shape, dtype)
    for column, alphabet in enumerate(alphabets):
        values = codes[..., column]
        if alphabet is not None:
            values = alphabet.symbols.take(values.astype(np.intp), mode="clip")
        result[..., column] = values
    return result


def _refuse_negative_codes(cells: Sequences, columns: list[int]) -> None:
    """Refuse what may be a name, or the mark for a missing one that pandas uses."""
    codes = cells.frames[:, columns]
    if codes.dtype != object and (wrong := (codes < 0) & (codes > -np.inf)).any():
        rows = np.asarray(wrong.any(axis=1))
        raise ValueError(
            f"Negative values in data: sequence {_first(cells, rows)} holds "
            f"{codes[wrong][0]:g}. If that marks a missing symbol, pass NaN; if it "
            "is a symbol, pass text or a pandas categorical."
        )


def _factorise(cells: Sequences, column: int) -> tuple[list[Hashable], Array]:
    """Return a column's distinct symbols, and each frame's place among them or -1."""
    values = cells.frames[:, column]
    if values.dtype == object:
        seen: dict[Hashable, int] = {}
        try:
            places = np.array([seen.setdefault(value, len(seen)) for value in values])
        except TypeError as error:
            raise TypeError(
                f"Column {column} holds a value that cannot be a symbol: each argument "
                f"must be a string, a whole number or the like ({error})."
            ) from error
        distinct = list(seen)
    else:
        unique, places = _unique(values)
        distinct = unique.tolist()
    symbols: list[Hashable] = []
    renumbered = np.full(len(distinct), -1)
    problems = [None if is_missing(value) else _problem(value) for value in distinct]
    if any(problems):
        row = int(np.array(list(map(bool, problems)))[places].argmax())
        message = str(problems[places[row]])
        raise ValueError(message.format(cells.id_of_frame(row), distinct[places[row]]))
    for place, value in enumerate(distinct):
        if is_missing(value):
            continue
        renumbered[place] = len(symbols)
        value = value.item() if isinstance(value, np.generic) else value
        symbols.append(int(value) if isinstance(value, float) else value)
    places = renumbered[places]
    texts = [place for place, each in enumerate(symbols) if not isinstance(each, Real)]
    if 0 < len(texts) < len(symbols):
        raise TypeError(
            f"Sequence {_first(cells, places == texts[0])} holds text, "
            f"{symbols[texts[0]]!r}, in a column with numbers. {_ONE_TYPE}"
        )
    return symbols, places


def _unique(values: Array) -> tuple[Array, Array]:
    """Do as `np.unique` with its inverse; codes in a short span need no sort."""
    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    if high - low < len(values) and not (values > np.floor(values)).any():
        numbers = np.append(low + np.arange(high - low + 1), np.nan)
        offsets = np.fmin(values - low, len(numbers) - 1).astype(np.intp)
        is_seen = np.bincount(offsets, minlength=len(numbers)) > 0
        return numbers[is_seen], (is_seen.cumsum() - 1)[offsets]
    return np.unique(values, return_inverse=True)


def _problem(value: object) -> str | None:
    """Return the template of a message, if this is no symbol."""
    if isinstance(value, _NO_NAMES):
        return "Sequence {} holds {!r}, which is no symbol; times belong in the index."
    if not isinstance(value, float | np.floating) or value.is_integer():
        return None
    if np.isinf(value):
        return "Sequence {} contains infinity. Replace it, with NaN if it is unknown."
    return (
        "Fractional values in data: sequence {} holds {:g}. Symbols are whole numbers "
        "or text, and a missing one is NaN."
    )


def _first(cells: Sequences, marked: Array) -> int:
    return cells.id_of_frame(int(marked.argmax()))


def _sorted(symbols: list[Any]) -> Array:
    try:
        symbols = sorted(symbols)
    except TypeError:
        symbols = sorted(symbols, key=repr)
    if all(isinstance(symbol, bool) for symbol in symbols):
        return np.array(symbols)
    if all(isinstance(symbol, int) and abs(symbol) < 2**63 for symbol in symbols):
        return np.array(symbols, np.int64)
    return np.fromiter(symbols, object)
