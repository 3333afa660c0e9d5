"""Densities that can be the state of an HMM, or a part of a `ColumnDensity`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, get_tags

from skdiffusion._core.hmm.model import HMM, HMMParams
from skdiffusion._core.hmm.transitions import Topology
from skdiffusion._core.model import Attributes, Family
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fit_arguments import record
from skdiffusion._densities.base.hooks import (
    Core,
    FitState,
    Traits,
    alpha_of,
    copied,
    in_schema,
    state_of,
)
from skdiffusion._densities.base.temporal import TemporalDensity
from skdiffusion._input.arguments import check_option
from skdiffusion._input.columns import Columns, column_indices
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.symbols import Sizes, SymbolColumns


class Emission(BaseDensity):
    """A density that builds a `Family`, and keeps the parameters of one of its states.

    On its own, a density of independent frames is an HMM of one state.
    """

    @abstractmethod
    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Family[Any]:
        """Build the core of `n_states` such densities that share the `tied` names."""

    def _get_parameters(self) -> Attributes:
        """Read the fitted attributes; a user may have set them."""
        names = self._state.parameter_names
        return {name: np.asarray(getattr(self, f"{name}_")) for name in names}

    def _set_parameters(self, attributes: Attributes) -> None:
        """Set the fitted attributes from those of one state of the family."""
        self._state = replace(self._state, parameter_names=list(attributes))
        for name, values in attributes.items():
            setattr(self, f"{name}_", np.array(values))

    def _build_core(self) -> Core:
        model = HMM(
            family=self._build_family(1, alpha_of(self), frozenset()),
            topology=Topology.single_state(),
            summary=self._state.summary,
            init="linear",
            hard=self.solver == "viterbi",
            seed=self._state.seed,
        )
        return Core(model, _load_single_state, _store_single_state)

    def _get_sources(self) -> tuple[list[object], list[object]]:
        return [*vars(self).values()], [*self._state.parameters_of(self)]


def _load_single_state(density: Emission, model: HMM) -> HMMParams:
    emission = model.family.from_attributes([attributes_of(density)])
    return HMMParams(model.topology.initial, emission)


def _store_single_state(density: Emission, model: HMM, params: HMMParams) -> None:
    set_attributes(density, *model.family.to_attributes(params.emission))


def family_of(
    emission: Emission, n_states: int, alpha: float, tied: frozenset[str] = frozenset()
) -> Family[Any]:
    """Build the family of an emission that has a `FitState`."""
    return emission._build_family(n_states, alpha, tied)


def attributes_of(emission: Emission) -> Attributes:
    """Return the checked parameters of a fitted emission, as its family names them."""
    return emission._get_parameters()


def set_attributes(emission: Emission, attributes: Attributes) -> None:
    """Set the fitted attributes of an emission from one state of its family."""
    emission._set_parameters(attributes)


def is_of_frames(density: object) -> TypeGuard[Emission]:
    """Tell whether it is a density of independent frames."""
    return isinstance(density, Emission) and not isinstance(density, TemporalDensity)


def of_columns(
    emission: Emission, whole: FitState, columns: list[int], summary: Summary
) -> Emission:
    """Return a copy that describes some columns of a larger model's data."""
    schema, arguments = whole.schema.of_columns(columns), record(emission)
    if isinstance(emission, TemporalDensity):
        spacing, gap = whole.schema.spacing, whole.schema.date_gap
        schema = replace(schema, spacing=spacing, date_gap=gap)
    return copied(emission, FitState(schema, summary, whole.seed, arguments=arguments))


def as_fitted_part(
    emission: Emission, whole: BaseDensity, attributes: Attributes
) -> Emission:
    """Return a copy with these parameters, and the history of the `whole` model."""
    result = copied(emission)
    for name in "n_iter_", "converged_", "history_", "validation_history_":
        setattr(result, name, getattr(whole, name))
    set_attributes(result, attributes)
    return result


def in_alphabets(emission: Emission, schema: DataSchema) -> Emission:
    """Return a fitted density, or a copy, with the alphabets of a schema."""
    own, is_narrower = state_of(emission).schema.alphabets, False
    for column, alphabet in schema.alphabets.items():
        symbols = alphabet.symbols.tolist()
        if column not in own and symbols == list(range(len(symbols))):
            continue
        if column not in own or not set(own[column].symbols) <= set(symbols):
            raise ValueError(
                "emissions_ holds a density with other symbols than the HMM's in "
                f"column {schema.name(column)}. Fit the HMM on all of them."
            )
        is_narrower |= len(own[column]) < len(alphabet)
    return in_schema(emission, schema, {})[0] if is_narrower else emission


def columns_of_states(
    state_column: int | str | None, templates: list[Traits], names: list[str | None]
) -> Columns:
    """Give each column of X its role, from the traits of an HMM's emissions."""
    rest, state = list(range(len(names))), None
    if state_column is not None:
        (state,) = column_indices([state_column], "state_column", names)
        rest.remove(state)
    temporal = [each for each in templates if each.is_of_time] or templates
    inner, *others = (
        emission.columns([names[i] for i in rest]) for emission in temporal
    )
    if (
        any(other != inner for other in others)
        or len({t.is_timed for t in temporal}) > 1
    ):
        raise ValueError("All diffusions in emission must share dt and their inputs.")
    features, inputs = (
        [rest[i] for i in part] for part in (inner.features, inner.inputs)
    )
    of_frames = [
        emission.columns([names[i] for i in features])
        for emission in templates
        if not emission.is_of_time
    ]
    return replace(
        inner,
        features=features,
        inputs=inputs,
        state=state,
        checks=[check for each in of_frames for check in each.checks],
        scale_free=[
            i for i in inner.scale_free if all(i in c.scale_free for c in of_frames)
        ],
    )


def symbols_of_states(
    columns: Callable[[list[str | None]], Columns],
    pickers: list[SymbolColumns],
    names: list[str | None],
) -> Sizes:
    """Pick the columns that every state takes for symbols."""
    features = columns(names).features
    picks = [pick([names[i] for i in features]) for pick in pickers]
    return {
        column: min(filter(None, (each[i] for each in picks)), default=None)
        for i, column in enumerate(features)
        if all(i in each for each in picks)
    }


def inherit_tags(tags: Tags, parts: Iterable[object]) -> Tags:
    """Let a density take only the input that all its parts take."""
    inner = [get_tags(p).input_tags for p in parts if isinstance(p, BaseEstimator)]
    tags.input_tags.allow_nan = all(tag.allow_nan for tag in inner)
    tags.input_tags.categorical = any(tag.categorical for tag in inner)
    tags.input_tags.positive_only = any(tag.positive_only for tag in inner)
    return tags


def check_tied(tied: frozenset[str], names: tuple[str, ...]) -> None:
    """Refuse to tie anything but the parameters of these names."""
    for name in sorted(tied):
        check_option(name, "Each name in tied", names)
