"""What `fit` saw of X, against which every later X is read."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import usual_gap
from skdiffusion._input.containers import (
    column_labels,
    foreign_frame,
    from_xarray,
    is_pandas,
    is_xarray,
    unwrapped,
    without_na,
)
from skdiffusion._input.forms import (
    TRANSPOSE,
    SequenceList,
    SequencesLike,
    dimensions_of,
    is_table,
    sequences_in,
    stack,
)
from skdiffusion._input.layout import FramesFirst, refuse_channels_first, refuse_or_warn
from skdiffusion._input.symbols import (
    Alphabet,
    Findings,
    Sizes,
    SymbolColumns,
    alphabets_of,
    decode,
    encode,
    find_symbols,
)
from skdiffusion._input.targets import weighted
from skdiffusion._input.times import (
    EVEN,
    UNEVEN,
    date_gaps,
    spacing_of,
    with_dates,
    with_times,
)
from skdiffusion._persistence import stored_as

_FEWEST_GAPS = 10  # fewer say little about the unit of time
_SUSPICIOUS_RATIO = 8.0  # units of time differ by 24 or more, and most rates by less


@stored_as("schema")
@dataclass(frozen=True, eq=False)
class DataSchema:
    """The columns and the unit of time of the X that an estimator was fitted on.

    Attributes
    ----------
    owner : str
        The estimator's name, for messages.
    n_features : int
        The number of columns.
    names : ndarray of str or None
        Their names, if all are text.
    labels : list of str
        Their labels as text, whatever their type; empty for arrays.
    is_table : bool
        Whether X was a plain table.
    usual_gap : float or None
        The median time between frames, if there were times.
    alphabets : dict
        The `Alphabet` of each column whose symbols are replaced by codes.
    optional : int or None
        A column that a later X may lack, and that is then all NaN.
    dimensions : list of str
        The names that xarray had for the frames and the features.
    spacing : {"even", "uneven", "business"} or None
        That of the dates in the index, if ``dt="auto"`` found any.
    date_gap : float or None
        The usual seconds between those dates, which is then the unit of time.
    weight_unit : float
        The weight that counts as one sequence. Priors are pseudo-counts, which would
        swamp weights that add up to one; so it is their mean, if that is below one.
    """

    owner: str
    n_features: int
    names: Array | None
    labels: list[str]
    is_table: bool = False
    usual_gap: float | None = None
    alphabets: dict[int, Alphabet] = field(default_factory=dict)
    optional: int | None = None
    dimensions: list[str] = field(default_factory=list)
    spacing: str | None = None
    date_gap: float | None = None
    weight_unit: float = 1.0

    @classmethod
    def learn(
        cls,
        estimator: object,
        X: SequencesLike,
        *,
        timed: bool | None = False,
        symbols: SymbolColumns | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> tuple[Self, Sequences]:
        """Validate the X of a fit; with `timed`, read its times from its index.

        With None, any dates in the index decide, for this X and for later ones.
        The columns that `symbols` picks get alphabets, to which a sequence of weight
        zero adds nothing. The frames may be a view of X, and must not be written to.
        Without an `estimator`, X is not being fitted, and its layout goes unquestioned.
        """
        owner, has_symbols = type(estimator).__name__, symbols is not None
        features, items, labels = _stand_in(owner)(), sequences_in(X), []
        if items is None:
            cells = _read_table(features, X, reset=True, symbols=has_symbols)
        else:
            cells = stack(items, symbols=has_symbols)
            labels = _check_columns(features, items, cells.frames, reset=True)
        names = getattr(features, "feature_names_in_", None)
        schema = cls(owner, cells.frames.shape[1], names, labels, items is None)
        if items is not None:
            schema = replace(schema, dimensions=dimensions_of(X, []))
        if symbols is not None:
            sizes = symbols(schema.column_names)
            found = find_symbols(weighted(cells, sample_weight), sizes)
            schema = schema.with_symbols([found], sizes)
        if sample_weight is not None:
            mean = weighted(cells, sample_weight).weights.mean()
            schema = replace(schema, weight_unit=min(float(mean), 1.0))
        if timed is None and items is not None:
            schema = schema.with_spacing(date_gaps(items))
        data = schema._checked(cells, items, timed=bool(timed))
        is_in_doubt = names is None and not isinstance(X, SequenceList | FramesFirst)
        if is_in_doubt and items is not None and estimator is not None:
            refuse_channels_first(data)
        return replace(schema, usual_gap=_usual_gap(data) or schema.usual_gap), data

    def read(self, X: SequencesLike, *, timed: bool | None = False) -> Sequences:
        """Validate a later X as `learn` does, and compare it with the first."""
        items = sequences_in(X)
        cells = self._cells(X, items, symbols=bool(self.alphabets))
        data = self._checked(cells, items, timed=bool(timed))
        self._compare_unit_of_time(data)
        return data

    def counted(self, data: Sequences, sample_weight: ArrayLike | None) -> Sequences:
        """Attach any weights, as counts; drop the sequences of weight zero."""
        return (
            data
            if sample_weight is None
            else weighted(data, sample_weight, self.weight_unit)
        )

    def check_form(self, X: SequencesLike, *, of_time: bool) -> None:
        """Warn of a plain table after a fit on sequences; a model of time raises."""
        if not self.is_table and is_table(X):
            refuse_or_warn(refuse=of_time)

    def with_spacing(self, gaps: Array) -> Self:
        """Take the unit of time from the `date_gaps` of the training sequences."""
        spacing, gap = spacing_of(gaps)
        return replace(self, spacing=spacing, date_gap=gap, usual_gap=gap and 1.0)

    def cells(self, X: SequencesLike) -> Sequences:
        """Stack X and compare its columns, but leave its symbols as they are."""
        return self._cells(X, sequences_in(X), symbols=True)

    def with_symbols(self, findings: list[Findings], sizes: Sizes) -> Self:
        """Add symbols to the alphabets; return this very schema if none is new."""
        known = {
            column: each.symbols.tolist() for column, each in self.alphabets.items()
        }
        alphabets = alphabets_of([known, *findings], sizes)
        if {column: len(each) for column, each in alphabets.items()} == {
            column: len(each) for column, each in known.items()
        }:
            return self
        return replace(self, alphabets=alphabets)

    def widened(self, X: SequencesLike, sample_weight: ArrayLike | None) -> Self:
        """Add the symbols of more training data."""
        if not self.alphabets:
            return self
        found = find_symbols(weighted(self.cells(X), sample_weight), self.alphabets)
        return self.with_symbols([found], self.alphabet_sizes)

    @property
    def alphabet_sizes(self) -> Sizes:
        """Any fixed size of each alphabet."""
        return {column: each.size for column, each in self.alphabets.items()}

    def decode(self, codes: Array, columns: Sequence[int] | None = None) -> Array:
        """Give back the symbols of frames that hold all columns, or these."""
        columns = range(self.n_features) if columns is None else columns
        return decode(codes, [self.alphabets.get(column) for column in columns])

    def numbers(self, frames: Array) -> Array:
        """Return frames of symbols as numbers to draw: text as its codes."""
        texts = {i: each for i, each in self.alphabets.items() if not each.is_numeric}
        return encode(Sequences.from_lengths(frames, [len(frames)]), texts).frames

    def fill(self, X: SequencesLike, data: Sequences, frames: Array) -> Array:
        """Decode `frames` into the columns of X, which was read as `data`."""
        filled = self._with_symbols(X, data, frames) if self.alphabets else frames
        return np.delete(filled, self._absent(X, sequences_in(X)), axis=1)

    def absent(self, width: int) -> list[int]:
        """Return the optional column if frames of this width lack it, or nothing."""
        is_short = width == self.n_features - 1
        return [self.optional] if is_short and self.optional is not None else []

    def _absent(self, X: Any, items: Any) -> list[int]:
        if self.optional is None:
            return []
        shape = np.shape(X if items is None else items[0])
        return self.absent(shape[1] if len(shape) > 1 else 1)

    def _with_symbols(self, X: SequencesLike, data: Sequences, frames: Array) -> Array:
        """Decode `frames`, but keep each symbol of X."""
        # A symbol from outside the alphabet has no code of its own.
        is_given = ~np.isnan(data.frames)
        is_given &= [column in self.alphabets for column in range(self.n_features)]
        filled, given = self.decode(np.where(is_given, 0, frames)), self.cells(X).frames
        result = np.where(is_given, given, filled)
        plain = result.astype(filled.dtype)
        return plain if (plain == result).all() else result

    def of_columns(self, columns: Sequence[int]) -> DataSchema:
        """Return the schema of sequences that hold only some of the columns."""
        names = None if self.names is None else self.names[list(columns)]
        alphabets = {
            place: self.alphabets[column]
            for place, column in enumerate(columns)
            if column in self.alphabets
        }
        return DataSchema(self.owner, len(columns), names, [], alphabets=alphabets)

    def describe(self, estimator: object) -> DataSchema:
        """Set an estimator's `n_features_in_` and `feature_names_in_`.

        Returns the schema that names this estimator in its messages.
        """
        attributes = vars(estimator)
        attributes["n_features_in_"] = self.n_features
        attributes.pop("feature_names_in_", None)
        if self.names is not None:
            attributes["feature_names_in_"] = self.names
        return replace(self, owner=type(estimator).__name__)

    @property
    def column_names(self) -> list[str | None]:
        """The name of each column, or None for each."""
        return [None] * self.n_features if self.names is None else list(self.names)

    def name(self, column: int) -> str:
        """Return a column's name, in quotes, or else its position."""
        return str(column) if self.names is None else repr(self.names[column])

    def require_observed(self, maxima: Array, columns: Sequence[int]) -> None:
        """Refuse a feature that is never seen; `columns` are their places in X."""
        unseen = np.isnan(maxima)
        if unseen.any():
            raise ValueError(
                f"Column {self.name(columns[int(unseen.argmax())])} of X is NaN in "
                "every frame, so nothing can be learned about it. Drop it."
            )

    def require_constant(self, moved: Array, columns: Sequence[int]) -> None:
        """Refuse further training if a feature that was constant has `moved`."""
        if moved.any():
            raise ValueError(
                f"Column {self.name(columns[int(moved.argmax())])} of X was constant "
                "in the first fit, which fixed the model's scale, and now is not. "
                "Fit afresh on data in which it varies."
            )

    def _cells(self, X: SequencesLike, items: Any, *, symbols: bool) -> Sequences:
        if absent := self._absent(X, items):
            present = [i for i in range(self.n_features) if i not in absent]
            labels = [self.labels[i] for i in present] if self.labels else []
            shorter = replace(self.of_columns(present), labels=labels)
            cells = shorter._cells(X, items, symbols=symbols)
            return replace(
                cells, frames=np.insert(cells.frames, absent, np.nan, axis=1)
            )
        if items is None:
            self._refuse_rows_of_frames(X)
            return _read_table(self._features(), X, reset=False, symbols=symbols)
        dimensions_of(X, self.dimensions)
        cells = stack(items, symbols=symbols)
        self._compare_columns(items, cells)
        return cells

    def _checked(self, cells: Sequences, items: Any, *, timed: bool) -> Sequences:
        """Encode, refuse infinity, and attach any times; a table has no `items`."""
        data = encode(cells, self.alphabets)
        if any(data.map(lambda chunk: np.isinf(chunk.frames).any())):
            row = int(np.isinf(data.frames).any(axis=1).argmax())
            raise ValueError(
                f"Sequence {data.id_of_frame(row)} contains infinity. Replace it, with "
                "NaN if the value is unknown."
            )
        if items is None:
            return replace(data, times=np.zeros(len(data))) if timed else data
        if timed:
            return with_times(data, items)
        if self.date_gap and self.spacing in (EVEN, UNEVEN):
            return with_dates(data, items, self.spacing, self.date_gap)
        return data

    def _features(self) -> BaseEstimator:
        features = _stand_in(self.owner)()
        self.describe(features)
        return features

    def _refuse_rows_of_frames(self, X: Any) -> None:
        width = np.prod(_shape(X)[1:], dtype=int)
        if width > 1 and self.n_features == 1 and not self.is_table:
            raise ValueError(
                f"X has {width} features, but {self.owner} is expecting 1 features as "
                "input. Flat rows of equal length are read as a table; for sequences "
                "of one feature, pass np.asarray(X)[:, :, None]."
            )

    def _compare_columns(self, items: Sequence[object], data: Sequences) -> None:
        length, n_features = data.offsets[1], data.frames.shape[1]
        if n_features != self.n_features == length:
            raise ValueError(
                f"X has {n_features} features, but {self.owner} is expecting {length} "
                f"features as input. If it is channels-first, {TRANSPOSE}"
            )
        if n_features == self.n_features and self.names is None and not _named(items):
            return  # `validate_data` would take as long as scoring a short sequence
        labels = _check_columns(self._features(), items, data.frames, reset=False)
        if labels and self.labels and labels != self.labels:
            raise ValueError(
                "The feature names should match those that were passed during fit, in "
                f"order: {self.labels}, not {labels}."
            )

    def _compare_unit_of_time(self, data: Sequences) -> None:
        gap, known = _usual_gap(data), self.usual_gap
        if gap and known and max(gap / known, known / gap) > _SUSPICIOUS_RATIO:
            unit = self.date_gap or 1.0
            warnings.warn(
                f"The frames of X are about {gap * unit:.3g} apart, and those in fit "
                f"were {known * unit:.3g}. Is the index in another unit, or was it "
                "reset? Datetimes and timedeltas count in seconds.",
                UserWarning,
                stacklevel=3,
            )


@cache
def _stand_in(owner: str) -> type[BaseEstimator]:
    """Return a class for `validate_data` to keep features on, and name in messages."""
    return type(owner, (BaseEstimator,), {})


def _read_table(
    features: BaseEstimator, X: Any, *, reset: bool, symbols: bool
) -> Sequences:
    X = from_xarray(X) if is_xarray(X) else X
    if symbols and isinstance(X, list | tuple) and isinstance(X[0], str):
        raise ValueError(
            "X is a flat list of text. Pass [X] for one sequence of words, or "
            "[list(x) for x in X] for sequences of characters."
        )
    if len(_shape(X)) == 1:
        raise ValueError(
            "Expected 2D arrays in a list, and X is one flat array. Reshape your data: "
            "for one sequence x, pass [x]."
        )
    if isinstance(X, list | tuple) or type(X) is np.ndarray:
        cells = np.asarray(X)
        X = without_na(cells) if cells.dtype == object else X
    elif is_pandas(X) and (X.dtypes == np.dtype(object)).any():
        X = X.mask(X.isna())
    is_foreign = foreign_frame(X) is not None
    array = np.asarray(unwrapped(X) if symbols or is_foreign else ())
    if array.ndim == 2 and array.size and array.dtype.kind != "c":
        # Any other table gets scikit-learn's own refusal, below.
        validate_data(features, X, reset=reset, skip_check_array=True)
        frames = stack([X], symbols=symbols).frames
        return Sequences.from_lengths(frames, np.ones(len(frames), np.int64))
    frames = validate_data(
        features, X, reset=reset, order="C", ensure_all_finite=False
    ).astype(np.float64, copy=False)
    if isinstance(X, np.ma.MaskedArray):
        frames = np.ascontiguousarray(np.where(X.mask, np.nan, frames))
    return Sequences.from_lengths(frames, np.ones(len(frames), np.int64))


def _shape(table: Any) -> tuple[int, ...]:
    return tuple((table if hasattr(table, "shape") else np.asarray(table)).shape)


def _named(items: Sequence[object]) -> list[tuple[int, Any]]:
    """Return the sequences that have column labels, with their places."""
    if isinstance(items, np.ndarray) and items.ndim == 3:
        return []
    return [pair for pair in enumerate(items) if hasattr(pair[1], "columns")]


def _check_columns(
    features: BaseEstimator, items: Sequence[object], frames: Array, *, reset: bool
) -> list[str]:
    """Check the names that scikit-learn knows; return all labels, as text."""
    if frames.shape[1] == 0:
        raise ValueError("The sequences have no features; each needs at least one.")
    named = _named(items)
    first, example = named[0] if named else (0, frames)
    validate_data(features, example, reset=reset, skip_check_array=True)
    columns = column_labels(example)
    for index, item in named:
        if (own := column_labels(item)) != columns:
            raise ValueError(
                f"Sequence {index} has the columns {own}, but sequence "
                f"{first} has {columns}. The feature names should match, in order."
            )
    return list(map(str, columns))


def _usual_gap(data: Sequences) -> float | None:
    if data.times is None or len(data.frames) - len(data) < _FEWEST_GAPS:
        return None
    return usual_gap(data)
