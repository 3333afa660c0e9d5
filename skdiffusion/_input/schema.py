"""The one way from X to `Sequences`.

`DataSchema.learn` validates the X of a fit, and notes its columns, its symbols and its
unit of time. The schema's `read` validates every later X against those notes, and
`stream` does so for an online filter. An estimator's `Traits` say what it takes.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import usual_gap
from skdiffusion._input import containers, forms, times
from skdiffusion._input.bags import Partitions, Scattered, require_unweighted
from skdiffusion._input.columns import Names, Traits
from skdiffusion._input.forms import Items, SequencesLike, is_bag, sequences_in, stack
from skdiffusion._input.symbols import (
    Alphabet,
    Findings,
    Sizes,
    alphabets_of,
    decode,
    encode,
    find_symbols,
)
from skdiffusion._input.targets import weighted
from skdiffusion._persistence import stored_as

_PLAIN = Traits()
_FEWEST_GAPS = 10  # fewer say little about the unit of time
_CHECKED = 1 << 20  # entries that are searched for infinity at once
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
        traits: Traits = _PLAIN,
        *,
        y: object = None,
        needs_y: bool = False,
        sample_weight: ArrayLike | None = None,
        takes_bag: bool = False,
    ) -> tuple[Self, Sequences]:
        """Validate the X of a fit; return its schema, and all its sequences.

        They have weight one until they are `counted`, but one of weight zero adds no
        symbol to an alphabet. The frames may be a view of X, and must not be written
        to. `y` and `needs_y` are for `check_table`. Without an `estimator`, X is not
        being fitted, and its layout goes unquestioned.
        """
        if not (takes_bag and is_bag(X)):
            schema, data = cls._of_local(estimator, X, traits, sample_weight)
            if traits.is_of_time and schema.is_table:
                forms.check_table(X, data, y, needs_y=needs_y)
            return schema, data
        require_unweighted(sample_weight)
        bag = Partitions(X)
        schema, _ = cls._of_local(estimator, bag.head, traits, None)
        if schema.spacing is not None:
            schema = _with_spacing(schema, np.concatenate(bag.map(times.date_gaps)))
        if traits.has_symbols:
            sizes = traits.columns(schema.column_names).symbols
            found = bag.map(partial(_symbols_in, schema, sizes, None))
            schema = _with_symbols(schema, found, sizes)
        return schema, bag.read(partial(_read, schema, traits.is_timed))

    @classmethod
    def _of_local(
        cls,
        estimator: object,
        X: SequencesLike,
        traits: Traits,
        sample_weight: ArrayLike | None,
    ) -> tuple[Self, Sequences]:
        owner, items = type(estimator).__name__, sequences_in(X)
        features, labels, dimensions = _stand_in(owner)(), [], []
        if items is None:
            cells = _read_table(features, X, reset=True, symbols=traits.has_symbols)
        else:
            cells = stack(items, symbols=traits.has_symbols)
            labels = _check_columns(features, items, cells.frames, reset=True)
            dimensions = forms.dimensions_of(X, [])
        names = getattr(features, "feature_names_in_", None)
        schema = cls(
            owner, cells.n_features, names, labels, items is None, dimensions=dimensions
        )
        if traits.has_symbols:
            sizes = traits.columns(schema.column_names).symbols
            found = find_symbols(weighted(cells, sample_weight), sizes)
            schema = _with_symbols(schema, [found], sizes)
        if sample_weight is not None:
            mean = weighted(cells, sample_weight).weights.mean()
            schema = replace(schema, weight_unit=min(float(mean), 1.0))
        if traits.timing is None and items is not None:
            schema = _with_spacing(schema, times.date_gaps(items))
        data = _encoded(schema, cells, items, timed=traits.is_timed)
        if items is not None and (categorical := forms.categorical_columns(items[0])):
            inputs = traits.columns(schema.column_names).inputs
            _refuse_slopes(schema, data, [i for i in inputs if i in categorical])
        is_ours = isinstance(X, forms.SequenceList | forms.FramesFirst)
        if names is None and not (is_ours or items is None or estimator is None):
            forms.refuse_channels_first(data)
        return replace(schema, usual_gap=_usual_gap(data) or schema.usual_gap), data

    def read(
        self, X: SequencesLike, traits: Traits | None = None, *, takes_bag: bool = False
    ) -> Sequences:
        """Validate a later X, and compare it with that of the fit.

        A plain table after a fit on sequences gets a warning or, from a model of time,
        an error. Without `traits`, it is as good as sequences, and no times are read.
        """
        timed = traits is not None and traits.is_timed
        if takes_bag and is_bag(X):
            return Partitions(X).read(partial(_read, self, timed))
        data = _read(self, timed, X)
        if traits is not None and not self.is_table and forms.is_table(X):
            forms.refuse_or_warn(refuse=traits.is_of_time)
        return data

    def counted(self, data: Sequences, sample_weight: ArrayLike | None) -> Sequences:
        """Attach any weights, as counts; drop the sequences of weight zero."""
        if isinstance(data, Scattered):
            require_unweighted(sample_weight)
        if sample_weight is None:
            return data
        return weighted(data, sample_weight, self.weight_unit)

    def widened(self, X: SequencesLike, sample_weight: ArrayLike | None) -> Self:
        """Add the symbols of more training data; return this schema if none is new."""
        if is_bag(X):
            require_unweighted(sample_weight)
        if not self.alphabets:
            return self
        sizes = {column: each.size for column, each in self.alphabets.items()}
        find = partial(_symbols_in, self, sizes, sample_weight)
        found = Partitions(X).map(find) if is_bag(X) else [find(X)]
        return _with_symbols(self, found, sizes)

    def cells(self, X: SequencesLike) -> Sequences:
        """Stack X and compare its columns, but leave its symbols as they are."""
        return _cells(self, X, sequences_in(X), symbols=True)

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
        if self.alphabets:
            # A symbol from outside the alphabet has no code, so those of X are kept.
            is_given = ~np.isnan(data.frames)
            is_given &= [column in self.alphabets for column in range(self.n_features)]
            decoded = self.decode(np.where(is_given, 0, frames))
            frames = np.where(is_given, self.cells(X).frames, decoded)
            plain = frames.astype(decoded.dtype)
            frames = plain if (plain == frames).all() else frames
        return np.delete(frames, _absent(self, X, sequences_in(X)), axis=1)

    def absent(self, width: int) -> list[int]:
        """Return the optional column if frames of this width lack it, or nothing."""
        is_short = width == self.n_features - 1
        return [self.optional] if is_short and self.optional is not None else []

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
    def column_names(self) -> Names:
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


Schema = TypeVar("Schema", bound=DataSchema)


def _read(schema: DataSchema, timed: bool, X: SequencesLike) -> Sequences:
    """Validate sequences that are in this process."""
    items = sequences_in(X)
    cells = _cells(schema, X, items, symbols=bool(schema.alphabets))
    data = _encoded(schema, cells, items, timed=timed)
    gap, known = _usual_gap(data), schema.usual_gap
    if gap and known and max(gap / known, known / gap) > _SUSPICIOUS_RATIO:
        unit = schema.date_gap or 1.0
        warnings.warn(
            f"The frames of X are about {gap * unit:.3g} apart, and those in fit "
            f"were {known * unit:.3g}. Is the index in another unit, or was it "
            "reset? Datetimes and timedeltas count in seconds.",
            UserWarning,
            stacklevel=3,
        )
    return data


def _cells(
    schema: DataSchema, X: SequencesLike, items: Items | None, *, symbols: bool
) -> Sequences:
    """Stack X, and compare its columns with the fit's; a table has no `items`."""
    n_expected = schema.n_features
    if absent := _absent(schema, X, items):
        present = [i for i in range(n_expected) if i not in absent]
        labels = [schema.labels[i] for i in present] if schema.labels else []
        shorter = replace(schema.of_columns(present), labels=labels)
        cells = _cells(shorter, X, items, symbols=symbols)
        return replace(cells, frames=np.insert(cells.frames, absent, np.nan, axis=1))
    if items is None:
        width = np.prod(_shape(X)[1:], dtype=int)
        if width > 1 and n_expected == 1 and not schema.is_table:
            raise ValueError(
                f"X has {width} features, but {schema.owner} is expecting 1 features "
                "as input. Flat rows of equal length are read as a table; for "
                "sequences of one feature, pass np.asarray(X)[:, :, None]."
            )
        return _read_table(_features(schema), X, reset=False, symbols=symbols)
    forms.dimensions_of(X, schema.dimensions)
    cells = stack(items, symbols=symbols)
    if cells.n_features != n_expected == cells.offsets[1]:
        raise ValueError(
            f"X has {cells.n_features} features, but {schema.owner} is expecting "
            f"{n_expected} features as input. If it is channels-first, "
            f"{forms.TRANSPOSE}"
        )
    if cells.n_features == n_expected and schema.names is None and not _named(items):
        return cells  # `validate_data` would take as long as scoring a short sequence
    labels = _check_columns(_features(schema), items, cells.frames, reset=False)
    if labels and schema.labels and labels != schema.labels:
        raise ValueError(
            "The feature names should match those that were passed during fit, in "
            f"order: {schema.labels}, not {labels}."
        )
    return cells


def _encoded(
    schema: DataSchema, cells: Sequences, items: Items | None, *, timed: bool
) -> Sequences:
    """Put codes in place of symbols, refuse infinity, and attach any times."""
    data = encode(cells, schema.alphabets)
    chunks = data.chunks(_CHECKED // (data.n_features + 1) + 1)
    if any(np.isinf(chunk.frames).any() for chunk in chunks):
        row = int(np.isinf(data.frames).any(axis=1).argmax())
        raise ValueError(
            f"Sequence {data.id_of_frame(row)} contains infinity. Replace it, with "
            "NaN if the value is unknown."
        )
    if items is None:
        return replace(data, times=np.zeros(len(data))) if timed else data
    if timed:
        return times.with_times(data, items)
    if schema.date_gap and schema.spacing in (times.EVEN, times.UNEVEN):
        return times.with_dates(data, items, schema.spacing, schema.date_gap)
    return data


def _refuse_slopes(schema: DataSchema, data: Sequences, columns: list[int]) -> None:
    """Refuse categorical inputs, unless one slope can tell their categories apart."""
    for column in columns:
        values = data.frames[:, column]
        if len(np.unique(values[~np.isnan(values)])) > 2:
            raise ValueError(
                f"Column {schema.name(column)} is categorical, but inputs and "
                "covariates are taken as amounts. Encode it with "
                "pd.get_dummies(drop_first=True), or convert it with .astype(float)."
            )


def _absent(schema: DataSchema, X: SequencesLike, items: Items | None) -> list[int]:
    if schema.optional is None:
        return []
    shape = _shape(X if items is None else items[0])
    return schema.absent(shape[1] if len(shape) > 1 else 1)


def _with_spacing(schema: Schema, gaps: Array) -> Schema:
    """Take the unit of time from the `date_gaps` of the training sequences."""
    spacing, gap = times.spacing_of(gaps)
    return replace(schema, spacing=spacing, date_gap=gap, usual_gap=gap and 1.0)


def _symbols_in(
    schema: DataSchema, sizes: Sizes, sample_weight: ArrayLike | None, X: SequencesLike
) -> Findings:
    return find_symbols(weighted(schema.cells(X), sample_weight), sizes)


def _with_symbols(schema: Schema, findings: list[Findings], sizes: Sizes) -> Schema:
    """Add symbols to the alphabets; return the very same schema if none is new."""
    known = {column: each.symbols.tolist() for column, each in schema.alphabets.items()}
    alphabets = alphabets_of([known, *findings], sizes)
    if sum(map(len, alphabets.values())) == sum(map(len, known.values())):
        return schema
    return replace(schema, alphabets=alphabets)


def _features(schema: DataSchema) -> BaseEstimator:
    features = _stand_in(schema.owner)()
    schema.describe(features)
    return features


@cache
def _stand_in(owner: str) -> type[BaseEstimator]:
    """Return a class for `validate_data` to keep features on, and name in messages."""
    return type(owner, (BaseEstimator,), {})


def _read_table(
    features: BaseEstimator, X: Any, *, reset: bool, symbols: bool
) -> Sequences:
    X = containers.from_xarray(X) if containers.is_xarray(X) else X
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
        X = containers.without_na(cells) if cells.dtype == object else X
    elif containers.is_pandas(X) and (X.dtypes == np.dtype(object)).any():
        X = X.mask(X.isna())
    is_foreign = containers.foreign_frame(X) is not None
    array = np.asarray(containers.unwrapped(X) if symbols or is_foreign else ())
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


def _shape(table: object) -> tuple[int, ...]:
    return tuple((table if hasattr(table, "shape") else np.asarray(table)).shape)


def _named(items: Items) -> list[tuple[int, object]]:
    """Return the sequences that have column labels, with their places."""
    if isinstance(items, np.ndarray) and items.ndim == 3:
        return []
    return [pair for pair in enumerate(items) if hasattr(pair[1], "columns")]


def _check_columns(
    features: BaseEstimator, items: Items, frames: Array, *, reset: bool
) -> list[str]:
    """Check the names that scikit-learn knows; return all labels, as text."""
    if frames.shape[1] == 0:
        raise ValueError("The sequences have no features; each needs at least one.")
    named = _named(items)
    first, example = named[0] if named else (0, frames)
    validate_data(features, example, reset=reset, skip_check_array=True)
    columns = containers.column_labels(example)
    for index, item in named:
        if (own := containers.column_labels(item)) != columns:
            raise ValueError(
                f"Sequence {index} has the columns {own}, but sequence "
                f"{first} has {columns}. The feature names should match, in order."
            )
    return list(map(str, columns))


def _usual_gap(data: Sequences) -> float | None:
    if data.times is None or len(data.frames) - len(data) < _FEWEST_GAPS:
        return None
    return usual_gap(data)
