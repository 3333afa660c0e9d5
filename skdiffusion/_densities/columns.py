"""Frames whose columns are of different kinds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

from sklearn.base import BaseEstimator, clone
from sklearn.utils import Bunch, Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.composite import ColumnProduct, join_parts, part_of
from skdiffusion._core.model import Attributes, Statistics, branch
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.arguments import alpha_of
from skdiffusion._densities.base.density import (
    BaseDensity,
    check,
    in_schema,
    state_of,
    traits_of,
)
from skdiffusion._densities.base.emission import (
    Emission,
    as_fitted_part,
    attributes_of,
    family_of,
    inherit_tags,
    is_of_frames,
    of_columns,
)
from skdiffusion._densities.base.report import (
    Estimate,
    attribute_estimates,
    row_estimates,
)
from skdiffusion._input.columns import (
    Columns,
    ColumnsLike,
    Names,
    Traits,
    all_features,
    column_indices,
)
from skdiffusion._input.symbols import Sizes

_Part: TypeAlias = tuple[str, Emission, list[int]]
"""The name of one density of the product, that density, and its columns' positions."""


@dataclass(repr=False, eq=False)
class ColumnDensity(Emission):
    """Independent frames, as the product of densities of some columns each.

    It lets counts, symbols and real values share a frame. As an HMM's emission, the
    parts are independent given the state. A part's arguments are set and searched as
    ``name__argument``, and an HMM ties its parameters as ``name__parameter``.

    Parameters
    ----------
    densities : list of (str, density, columns)
        The parts: a name, a density of independent frames, and one column or a list of
        them, by position or by name. Every column of X belongs to exactly one part.
        The whole runs the training, so a part's own `solver`, `max_iter` and seed are
        ignored.
    frozen : empty collection, default=()
        The parts have their own `frozen`.
    alpha : float, default=None
        The `alpha` of parts that set none. None means an enclosing HMM's value, or 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        Of all the parts.
    {training_parameters}

    Attributes
    ----------
    densities_ : list of (str, density, list of int)
        Each part's name, its fitted density, and the positions of its columns.
    named_densities_ : Bunch
        The fitted densities by name.
    categories_ : list of ndarray
        The sorted symbols of each column that holds some, in the order of X.
    {training_attributes}

    Examples
    --------
    >>> from skdiffusion import ColumnDensity, DiagonalGMMDensity, PoissonDensity
    >>> parts = [("calls", PoissonDensity(), 0), ("load", DiagonalGMMDensity(), 1)]
    >>> model = ColumnDensity(parts, alpha=0).fit([[[1, 0.3], [4, 0.9]]])
    >>> model.named_densities_["calls"].rates_
    array([2.5])
    """

    densities: Sequence[tuple[str, BaseDensity, ColumnsLike]]

    @property
    def named_densities_(self) -> Bunch:
        """The fitted densities by name."""
        return Bunch(**{name: density for name, density, _ in self.densities_})

    @property
    def categories_(self) -> list[Array]:
        """The sorted symbols of each column that holds some, in the order of X."""
        check_is_fitted(self)
        found: dict[int, Array] = {}
        for _, part, columns in self.densities_:
            names = state_of(part).schema.column_names
            if own := sorted(traits_of(part).columns(names).symbols):
                places = (columns[i] for i in own)
                found |= dict(zip(places, part.categories_, strict=True))
        return [found[column] for column in sorted(found)]

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """Get the arguments.

        Parameters
        ----------
        deep : bool, default=True
            Whether to add each part under its name, and its own as ``name__argument``.

        Returns
        -------
        dict
            Their values by name.
        """
        params: dict[str, object] = super().get_params(deep)
        for name, density in self._named().items() if deep else ():
            inner = {f"{name}__{k}": v for k, v in density.get_params().items()}
            params = params | {name: density} | inner | params
        return params

    def set_params(self, **params: Any) -> Self:
        """Set arguments, a part under its name, or its own as ``name__argument``."""
        self.densities = params.pop("densities", self.densities)
        if names := params.keys() & self._named().keys() - vars(self).keys():
            self.densities = [
                (name, params.pop(name) if name in names else density, columns)
                for name, density, columns in self.densities
            ]
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Tags:
        return inherit_tags(super().__sklearn_tags__(), self._named().values())

    def _named(self) -> dict[str, BaseEstimator]:
        """Return the parts that are well formed; only `fit` may refuse the others."""
        parts = self.densities if isinstance(self.densities, list | tuple) else ()
        return {
            part[0]: part[1]
            for part in filter(_is_triple, parts)
            if isinstance(part[1], BaseEstimator)
        }

    def _check_arguments(self) -> None:
        super()._check_arguments()
        arguments = self.get_params(deep=False)
        for name, count in Counter(name for name, *_ in _triples(self)).items():
            if count > 1 or "__" in name or name in arguments:
                raise ValueError(
                    f"{name!r} cannot name a part. The names must differ from each "
                    "other and from ColumnDensity's arguments, and hold no '__'."
                )
        if self.frozen:
            raise ValueError(
                "A ColumnDensity has no parameters of its own. Set a part's frozen."
            )
        for name, part, _ in _triples(self):
            with _blaming(name):
                check(part)

    def _get_traits(self) -> Traits:
        inner = [traits_of(part) for _, part, _ in _triples(self)]
        return Traits(
            has_symbols=any(each.has_symbols for each in inner),
            is_pooled=any(each.is_pooled for each in inner),
            columns=self._columns,
        )

    def _columns(self, names: Names) -> Columns:
        symbols, checks, scale_free = Sizes(), [], []
        for name, part, places in _parts(self, names):
            own = traits_of(part).columns([names[i] for i in places])
            symbols |= {places[i]: size for i, size in own.symbols.items()}
            checks.append(partial(_check_part, name, places, own))
            scale_free += [places[i] for i in own.scale_free]
        whole = all_features(names)
        return replace(whole, symbols=symbols, checks=checks, scale_free=scale_free)

    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> ColumnProduct[Any]:
        parts, families = placed_parts(self), []
        shared: dict[str, set[str]] = {name: set() for name, _, _ in parts}
        for entry in sorted(tied):
            name, _, parameter = entry.partition("__")
            if name not in shared or not parameter:
                raise ValueError(
                    f"tied has {entry!r}. Name a parameter as 'part__parameter'; "
                    f"the parts are {list(shared)}."
                )
            shared[name].add(parameter)
        for name, part, _ in parts:
            with _blaming(name):
                own = alpha_of(part, alpha), frozenset(shared[name])
                families.append(family_of(part, n_states, *own))
        return ColumnProduct(families, [columns for _, _, columns in parts])

    def _get_parameters(self) -> Attributes:
        return join_parts([attributes_of(_as_part(d)) for _, d, _ in self.densities_])

    def _set_parameters(self, attributes: Attributes) -> None:
        self.densities_ = [
            (name, as_fitted_part(part, self, part_of(attributes, k)), columns)
            for k, (name, part, columns) in enumerate(placed_parts(self))
        ]

    def _estimates(self) -> Iterator[Estimate]:
        for name, part, _ in self.densities_:
            for estimate in attribute_estimates(part):
                yield estimate.under("named_densities_", name)

    def _rows(self, names: list[str]) -> Iterator[Estimate]:
        for _, part, columns in self.densities_:
            yield from row_estimates(part, [names[column] for column in columns])

    def _widen_alphabets(self, before: Self, statistics: Statistics) -> Statistics:
        densities, widened = [], Statistics()
        for k, (name, part, columns) in enumerate(before.densities_):
            schema = self._state.schema.of_columns(columns)
            own = branch(statistics, k) if statistics else {}
            density, widened[k] = in_schema(_as_part(part), schema, own)
            densities.append((name, density, columns))
        self.densities_ = densities
        return widened if statistics else {}


def placed_parts(whole: ColumnDensity) -> list[_Part]:
    """Return copies of the parts with the schema and scale of their columns."""
    state, placed = state_of(whole), []
    for name, part, columns in _parts(whole, state.schema.column_names):
        summary = state.summary.of_features(columns)
        part = of_columns(clone(part), state, columns, summary)
        placed.append((name, part, columns))
    return placed


def _parts(whole: ColumnDensity, names: Names) -> list[_Part]:
    """Find each part's columns; refuse one that no part, or two parts, claim."""
    parts = [
        (name, density, column_indices(own, f"Part {name!r}", names))
        for name, density, own in _triples(whole)
    ]
    for name, _, columns in parts:
        if not columns:
            raise ValueError(f"Part {name!r} has no columns.")
    for column, label in enumerate(names):
        owners = [name for name, _, columns in parts if column in columns]
        if len(owners) != 1:
            whose = f"the parts {owners}" if owners else "no part"
            raise ValueError(
                f"Column {label or column!r} of X belongs to {whose}. Give each "
                "column to exactly one part of the ColumnDensity, or drop it."
            )
    return parts


def _triples(whole: ColumnDensity) -> list[tuple[str, Emission, ColumnsLike]]:
    parts = whole.densities
    if not (isinstance(parts, list | tuple) and parts and all(map(_is_triple, parts))):
        raise ValueError(
            f"densities must be a list of (name, density, columns), got {parts!r}."
        )
    return [(name, _as_part(density), columns) for name, density, columns in parts]


def _is_triple(part: object) -> bool:
    return (
        isinstance(part, list | tuple) and len(part) == 3 and isinstance(part[0], str)
    )


def _as_part(density: object) -> Emission:
    if not is_of_frames(density):
        raise TypeError(
            f"{density!r} cannot be part of a ColumnDensity, which takes densities of "
            "independent frames. For frames in time, make it an HMM's emission."
        )
    return density


def _check_part(name: str, places: list[int], own: Columns, data: Sequences) -> None:
    with _blaming(name):
        own.separate(data.of_columns(places))


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Say which part an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In part {name!r}: {error}") from error
