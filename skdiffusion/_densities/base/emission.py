"""Densities that can be the state of an HMM, or a part of a `ColumnDensity`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeGuard

import numpy as np
from sklearn.utils import InputTags, Tags, get_tags

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.model import HMM, HMMParams
from skdiffusion._core.hmm.transitions import Topology
from skdiffusion._core.model import Attributes, Family, Model
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.arguments import alpha_of, record
from skdiffusion._densities.base.density import (
    BaseDensity,
    check,
    copied,
    in_schema,
    state_of,
)
from skdiffusion._densities.base.fitted import FitState
from skdiffusion._densities.base.report import REAL, Bounds, Estimate, rows_of
from skdiffusion._densities.base.temporal import TemporalDensity
from skdiffusion._input.arguments import check_option
from skdiffusion._input.columns import (
    Columns,
    ColumnsLike,
    Names,
    Traits,
    column_indices,
)
from skdiffusion._input.schema import DataSchema


class Emission(BaseDensity):
    """A density that builds a `Family`, and keeps the parameters of one of its states.

    On its own, a density of independent frames is an HMM of one state.
    """

    _bounds: ClassVar[dict[str, Bounds]] = {}  # of the parameters that have some
    _optional: ClassVar[Collection[str]] = ()  # those that are absent where zero

    @abstractmethod
    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Family[Any]:
        """Build the core of `n_states` such densities that share the `tied` names."""

    def _check_parameter(self, name: str, value: object, label: str) -> Array:
        """Check a start value or a fitted attribute, which messages call `label`."""
        return np.asarray(value)

    def _start_values(self, names: Iterable[str]) -> Attributes:
        """Return the checked start values that are given for these parameters."""
        return {
            name: self._check_parameter(name, value, f"{name}_init")
            for name in names
            if (value := getattr(self, f"{name}_init")) is not None
        }

    def _get_parameters(self) -> Attributes:
        """Read the fitted attributes; a user may have set them."""
        return {
            name: self._check_parameter(name, getattr(self, f"{name}_"), f"{name}_")
            for name in self._state.parameter_names
        }

    def _set_parameters(self, attributes: Attributes) -> None:
        """Set the fitted attributes from those of one state of the family."""
        self._state = replace(self._state, parameter_names=list(attributes))
        for name, values in attributes.items():
            setattr(self, f"{name}_", np.array(values))

    def _estimates(self) -> Iterator[Estimate]:
        frozen = [self.frozen] if isinstance(self.frozen, str) else self.frozen or ()
        for name in self._state.parameter_names:
            values = getattr(self, f"{name}_")
            is_fixed = (name in frozen) | ((values == 0) & (name in self._optional))
            yield Estimate(
                (f"{name}_",), values, self._bounds.get(name, REAL), is_fixed
            )

    def _rows(self, names: list[str]) -> Iterator[Estimate]:
        """Name each entry by its attribute, and by its features or else its index."""
        for estimate in self._estimates():
            words, shape = str(estimate.path[0])[:-1], np.shape(estimate.values)
            axes = [names if size == len(names) else range(size) for size in shape]
            words += " of " * bool(axes) + ", ".join(["{}"] * len(axes))
            yield from rows_of(words.replace("_", " "), estimate, *axes)

    def _build_model(self) -> Model[Any]:
        return HMM(
            family=self._build_family(1, alpha_of(self), frozenset()),
            topology=Topology.single_state(),
            summary=self._state.summary,
            init="linear",
            hard=self.solver == "viterbi",
            seed=self._state.seed,
        )

    def _load(self, model: Any) -> object:
        emission = model.family.from_attributes([self._get_parameters()])
        return HMMParams(model.topology.initial, emission)

    def _store(self, model: Any, params: Any) -> None:
        self._set_parameters(*model.family.to_attributes(params.emission))


def family_of(
    emission: Emission, n_states: int, alpha: float, tied: frozenset[str] = frozenset()
) -> Family[Any]:
    """Build the family of an emission that has a `FitState`."""
    return emission._build_family(n_states, alpha, tied)


def attributes_of(emission: Emission) -> Attributes:
    """Return the checked parameters of a fitted emission, as its family names them."""
    return emission._get_parameters()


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
    result._set_parameters(attributes)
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
    state_column: int | str | None,
    transition_columns: ColumnsLike,
    n_states: int,
    templates: list[Traits],
    names: Names,
) -> Columns:
    """Give each column of X its role, from the traits of an HMM's emissions."""
    covariates = column_indices(transition_columns, "transition_columns", names)
    state = None
    if state_column is not None:
        (state,) = column_indices([state_column], "state_column", names)
    if state in covariates:
        raise ValueError("state_column cannot be one of the transition_columns.")
    rest = [i for i in range(len(names)) if i != state and i not in covariates]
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
    # A column holds symbols, or needs no scale, only if that is so in every state.
    every = [inner, *of_frames]
    symbols = {
        column: min(filter(None, (each.symbols[i] for each in every)), default=None)
        for i, column in enumerate(features)
        if all(i in each.symbols for each in every)
    }
    checks = [check for each in of_frames for check in each.checks]
    return replace(
        inner,
        features=features,
        inputs=inputs + covariates,
        n_covariates=len(covariates),
        state=state,
        symbols=symbols,
        checks=[*checks, partial(_check_known_states, n_states)],
        scale_free=[
            i for i in inner.scale_free if all(i in c.scale_free for c in of_frames)
        ],
    )


def _check_known_states(n_states: int, data: Sequences) -> None:
    if data.states is None:
        return
    wrong = ~np.isin(data.states, np.arange(-1, n_states))
    if wrong.any():
        raise ValueError(
            f"Sequence {data.id_of_frame(int(wrong.argmax()))} has the known state "
            f"{data.states[wrong][0]:g}. Number states from 0 to {n_states - 1}, and "
            "mark unknown ones with NaN or -1."
        )


def check_whole_numbers(
    largest: float, excess: str, advice: str, data: Sequences
) -> None:
    """Refuse all but 0, 1, 2 and so on; `excess` names what is above `largest`."""

    def check_chunk(chunk: Sequences) -> None:
        values = chunk.frames
        for wrong, problem in (
            (values < 0, "Negative values in data"),
            (values > np.floor(values), "Fractional values in data"),
            (values > largest, excess),
        ):
            if wrong.any():
                row = int(wrong.any(axis=1).argmax())
                raise ValueError(
                    f"{problem}: sequence {chunk.id_of_frame(row)} holds "
                    f"{values[wrong][0]:.16g}. {advice}"
                )

    list(data.map(check_chunk))


def inherit_tags(tags: Tags, parts: Iterable[object]) -> Tags:
    """Let an estimator of sequences take only the input that all its parts take.

    None stands for a recipe, which takes any numbers.
    """
    inner = [
        get_tags(part).input_tags if hasattr(part, "__sklearn_tags__") else InputTags()
        for part in parts
        if not isinstance(part, type | None)
    ]
    tags.input_tags.three_d_array = True
    tags.input_tags.allow_nan = all(tag.allow_nan for tag in inner)
    tags.input_tags.categorical = any(tag.categorical for tag in inner)
    tags.input_tags.positive_only = any(tag.positive_only for tag in inner)
    return tags


def check_inner(estimator: object, needs: str) -> None:
    """Check a meta-estimator's density, which must be ours, or None for its recipe."""
    if isinstance(estimator, BaseDensity):
        check(estimator)
    elif estimator is not None:
        raise TypeError(
            "estimator must be one of this library's densities, which give their "
            f"{needs}, and {estimator!r} is not."
        )


def check_tied(tied: frozenset[str], names: tuple[str, ...]) -> None:
    """Refuse to tie anything but the parameters of these names."""
    for name in sorted(tied):
        check_option(name, "Each name in tied", names)
