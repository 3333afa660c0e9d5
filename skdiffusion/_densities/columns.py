"""Frames whose columns are of different kinds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from sklearn.base import BaseEstimator, clone
from sklearn.utils import Bunch, Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.columns import (
    ColumnProduct,
    join_parts,
    part_of,
    select,
)
from skdiffusion._core.model import Attributes, Statistics, branch
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.blueprint import blueprint_of
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.docstrings import with_training_docs
from skdiffusion._densities.base.emission import FrameBlueprint, inherit_tags
from skdiffusion._input.columns import Columns, ColumnsLike, column_indices
from skdiffusion._input.symbols import Sizes, SymbolColumns


@with_training_docs
@dataclass(repr=False, eq=False)
class ColumnDensity(BaseDensity):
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
        found = self._blueprint().categories()
        return [found[column] for column in sorted(found)]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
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
        params: dict[str, Any] = super().get_params(deep)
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

    def _blueprint(self) -> ColumnBlueprint:
        return ColumnBlueprint(self)


class _Part(NamedTuple):
    """One density of the product, with the positions of its columns."""

    name: str
    blueprint: FrameBlueprint[BaseDensity]
    columns: list[int]

    def names(self, whole: list[str | None]) -> list[str | None]:
        """Pick its own from the names of all columns."""
        return [whole[column] for column in self.columns]


class ColumnBlueprint(FrameBlueprint[ColumnDensity]):
    """Deals out the columns, and leaves the rest to the blueprints of the parts."""

    def check_arguments(self) -> None:
        arguments = self.density.get_params(deep=False)
        for name, count in Counter(name for name, *_ in self._triples).items():
            if count > 1 or "__" in name or name in arguments:
                raise ValueError(
                    f"{name!r} cannot name a part. The names must differ from each "
                    "other and from ColumnDensity's arguments, and hold no '__'."
                )
        if self.density.frozen:
            raise ValueError(
                "A ColumnDensity has no parameters of its own. Set a part's frozen."
            )
        for (name, *_), template in zip(self._triples, self._templates, strict=True):
            with _blaming(name):
                template.check_as_emission()

    def columns(self, names: list[str | None]) -> Columns:
        checks, scale_free = [], []
        for part in self._parts(names):
            own = part.blueprint.columns(part.names(names))
            checks.append(partial(_check_frames, part, own))
            free = own.scale_free if part.blueprint.has_scale else own.features
            scale_free += [part.columns[i] for i in free]
        features = list(range(len(names)))
        return Columns(features, [], checks=checks, scale_free=scale_free)

    @property
    def symbol_columns(self) -> SymbolColumns | None:
        def gathered(names: list[str | None]) -> Sizes:
            return {
                part.columns[i]: size
                for part in self._parts(names)
                if (pick := part.blueprint.symbol_columns)
                for i, size in pick(part.names(names)).items()
            }

        return gathered if any(t.symbol_columns for t in self._templates) else None

    @property
    def has_scale(self) -> bool:
        return any(template.has_scale for template in self._templates)

    @property
    def is_pooled(self) -> bool:
        return any(template.is_pooled for template in self._templates)

    def family(
        self, summary: Summary, n_states: int, alpha: float
    ) -> ColumnProduct[Any]:
        return self.tied_family(summary, n_states, alpha, frozenset())

    def tied_family(
        self, summary: Summary, n_states: int, alpha: float, tied: frozenset[str]
    ) -> ColumnProduct[Any]:
        parts, families = self.placed(summary), []
        shared: dict[str, set[str]] = {part.name: set() for part in parts}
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
                settings = part.state.summary, n_states, part.alpha(alpha)
                families.append(
                    part.tied_family(*settings, frozenset(shared[name]))
                    if shared[name]
                    else part.family(*settings)
                )
        return ColumnProduct(families, [part.columns for part in parts])

    def store_state(self, attributes: Attributes) -> None:
        parts = self.placed(self.state.summary)
        for k, (_, part, _) in enumerate(parts):
            for name in "n_iter_", "converged_", "history_", "validation_history_":
                setattr(part.density, name, getattr(self.density, name))
            part.store_state(part_of(attributes, k))
        self.density.densities_ = [(n, part.density, own) for n, part, own in parts]

    def load_state(self) -> Attributes:
        return join_parts([part.load_state() for part in self._fitted_parts])

    def widen_state(
        self, before: ColumnBlueprint, statistics: Statistics
    ) -> Statistics:
        densities, widened = [], Statistics()
        for k, (name, part, columns) in enumerate(before.density.densities_):
            density, widened[k] = _as_part(part).widened_part(
                self.state.schema.of_columns(columns),
                branch(statistics, k) if statistics else {},
            )
            densities.append((name, density, columns))
        self.density.densities_ = densities
        return widened if statistics else {}

    def categories(self) -> dict[int, Array]:
        """Return the symbols of each column that holds some."""
        found: dict[int, Array] = {}
        for _, part, columns in self.density.densities_:
            if pick := _as_part(part).symbol_columns:
                own = sorted(pick(_as_part(part).state.schema.column_names))
                found |= dict(
                    zip((columns[i] for i in own), part.categories_, strict=True)
                )
        return found

    def settings(self) -> list[object]:
        inner = [value for part in self._templates for value in part.settings()]
        return super().settings() + inner

    def parameters(self) -> list[object]:
        return [value for part in self._fitted_parts for value in part.parameters()]

    @property
    def _triples(self) -> Sequence[tuple[str, BaseDensity, ColumnsLike]]:
        parts = self.density.densities
        if not (
            isinstance(parts, list | tuple) and parts and all(map(_is_triple, parts))
        ):
            raise ValueError(
                f"densities must be a list of (name, density, columns), got {parts!r}."
            )
        return parts

    @property
    def _templates(self) -> list[FrameBlueprint[BaseDensity]]:
        return [_as_part(density) for _, density, _ in self._triples]

    @property
    def _fitted_parts(self) -> list[FrameBlueprint[BaseDensity]]:
        return [_as_part(density) for _, density, _ in self.density.densities_]

    def _parts(self, names: list[str | None]) -> list[_Part]:
        """Find each part's columns; refuse one that no part, or two parts, claim."""
        parts = [
            _Part(name, _as_part(density), column_indices(own, f"Part {name!r}", names))
            for name, density, own in self._triples
        ]
        for part in parts:
            if not part.columns:
                raise ValueError(f"Part {part.name!r} has no columns.")
        for column, label in enumerate(names):
            owners = [part.name for part in parts if column in part.columns]
            if len(owners) != 1:
                whose = f"the parts {owners}" if owners else "no part"
                raise ValueError(
                    f"Column {label or column!r} of X belongs to {whose}. Give each "
                    "column to exactly one part of the ColumnDensity, or drop it."
                )
        return parts

    def placed(self, summary: Summary) -> list[_Part]:
        """Return copies of the parts with the schema and scale of their columns."""
        state = self.state
        return [
            _Part(
                name,
                _as_part(clone(part.density)).of_columns(
                    state, columns, summary.of_features(columns)
                ),
                columns,
            )
            for name, part, columns in self._parts(state.schema.column_names)
        ]


def _is_triple(part: object) -> bool:
    return (
        isinstance(part, list | tuple) and len(part) == 3 and isinstance(part[0], str)
    )


def _as_part(density: object) -> FrameBlueprint[BaseDensity]:
    blueprint = blueprint_of(density) if isinstance(density, BaseDensity) else None
    if not isinstance(blueprint, FrameBlueprint):
        raise TypeError(
            f"{density!r} cannot be part of a ColumnDensity, which takes densities of "
            "independent frames. For frames in time, make it an HMM's emission."
        )
    return blueprint


def _check_frames(part: _Part, columns: Columns, data: Sequences) -> None:
    with _blaming(part.name):
        part.blueprint.separate(columns, select(data, part.columns))


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Say which part an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In part {name!r}: {error}") from error
