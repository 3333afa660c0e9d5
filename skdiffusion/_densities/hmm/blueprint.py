"""Between the arguments and attributes of an HMM and its core model."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.heterogeneous import Heterogeneous
from skdiffusion._core.emissions.limits import measure_limits
from skdiffusion._core.hmm.model import HMM, HMMParams
from skdiffusion._core.hmm.rules.durations import MinimumDurations
from skdiffusion._core.hmm.rules.stationary import StationaryStart
from skdiffusion._core.hmm.topology import Topology, entry_probabilities, is_connected
from skdiffusion._core.model import Attributes, Family, Statistics, branch
from skdiffusion._core.numerics.tables import normalise
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.blueprint import Blueprint, FitState, blueprint_of
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.emission import EmissionBlueprint
from skdiffusion._densities.hmm.recurrence import states_recur
from skdiffusion._densities.mixture import DiagonalGMMDensity
from skdiffusion._input.arguments import (
    check_integer,
    check_option,
    check_probabilities,
    check_values,
)
from skdiffusion._input.columns import Columns, column_indices
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.symbols import Sizes, SymbolColumns

if TYPE_CHECKING:
    from skdiffusion._densities.hmm.estimator import HMMDensity  # noqa: F401

_DEFAULT_N_STATES = 5
_VALUES_A_WAIT = 100.0  # in the arcs and tables of each frame of a `min_duration`
_FIRST_EXIT_PROBABILITY = 0.1  # only a frozen table keeps it


class HMMBlueprint(Blueprint["HMMDensity", HMMParams]):
    """Builds the chain, and leaves the states to the blueprints of the emissions."""

    is_of_time = True

    @property
    def templates(self) -> list[object]:
        """The one emission of all states, or that of each."""
        emission = self.density.emission
        if isinstance(emission, list | tuple):
            return list(emission)
        return [DiagonalGMMDensity() if emission is None else emission]

    @cached_property
    def _emissions(self) -> list[EmissionBlueprint[BaseDensity]]:
        return [_as_emission(template) for template in self.templates]

    @property
    def _n_states(self) -> int:
        if self.density.n_states is not None:
            return self.density.n_states
        starts = (
            self.density.topology,
            self.density.startprob_init,
            self.density.exitprob_init,
            self.density.min_duration,
        )
        for value in self.density.emission, *starts:
            if isinstance(value, list | tuple):
                return len(value)
            if shape := getattr(value, "shape", None):
                return int(shape[0])
        return _DEFAULT_N_STATES

    @property
    def timing(self) -> bool | None:
        is_given = self.density.emission is not None
        emissions = self._emissions if is_given else []
        timings = {emission.timing for emission in emissions if emission.is_of_time}
        return timings.pop() if len(timings) == 1 else True in timings

    @property
    def is_pooled(self) -> bool:
        return any(emission.is_pooled for emission in self._emissions)

    def check_arguments(self) -> None:
        n_states = self._n_states
        check_integer(n_states, "n_states", minimum=1)
        require_memory(10.0 * n_states**2, f"n_states={n_states}")
        check_option(self.density.init, "init", ("auto", "linear", "kmeans", "random"))
        given = self.density.emission
        if isinstance(given, list | tuple) and len(given) != n_states:
            raise ValueError(
                f"emission lists {len(given)} densities for {n_states} states."
            )
        if self._tied and isinstance(given, list | tuple):
            raise ValueError(
                "tied needs one emission for all states, and emission is a list."
            )
        for template in self._emissions:
            template.check_as_emission()
        self._warn_of_fitted_emissions()
        if np.isinf(self._topology().shortest_length()):
            raise ValueError(
                "No path leads from the entry to the exit. Allow more arcs in "
                "topology, or more states in startprob_init or exitprob_init."
            )

    def _warn_of_fitted_emissions(self) -> None:
        # Keeping their values would make a clone, which drops them, another model.
        is_first_fit = not hasattr(self.density, "n_iter_")
        if is_first_fit and any(hasattr(each, "n_iter_") for each in self.templates):
            warnings.warn(
                "emission holds fitted densities, but only their arguments count: they "
                "are fitted anew. To keep their values, fit on their data with "
                "max_iter=0, and set `hmm.emissions_ = densities`; warm_start=True "
                "trains on from there. Or give start values, such as means_init.",
                UserWarning,
                stacklevel=5,
            )

    def measured(
        self, schema: DataSchema, summary: Summary, data: Sequences, codes: Array | None
    ) -> Summary:
        if any(emission.is_of_time for emission in self._emissions):
            summary = summary._replace(limits=measure_limits(data, summary))
        if self._given_topology is not None or self._n_states == 1:
            return summary
        ordered, ergodic = (
            self.copied(FitState(schema, summary._replace(is_ergodic=flag), 0)).model()
            for flag in (False, True)
        )
        return summary._replace(is_ergodic=states_recur(ordered, ergodic, data, codes))

    def columns(self, names: list[str | None]) -> Columns:
        rest, state = list(range(len(names))), None
        if self.density.state_column is not None:
            (state,) = column_indices(
                [self.density.state_column], "state_column", names
            )
            rest.remove(state)
        templates = self._emissions
        temporal = [
            emission for emission in templates if emission.is_of_time
        ] or templates
        inner, *others = (
            emission.columns([names[i] for i in rest]) for emission in temporal
        )
        if (
            any(other != inner for other in others)
            or len({t.is_timed for t in temporal}) > 1
        ):
            raise ValueError(
                "All diffusions in emission must share dt and their inputs."
            )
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

    @property
    def symbol_columns(self) -> SymbolColumns | None:
        pickers = [pick for each in self._emissions if (pick := each.symbol_columns)]

        def shared(names: list[str | None]) -> Sizes:
            """Pick the columns that every state takes for symbols."""
            features = self.columns(names).features
            picks = [pick([names[i] for i in features]) for pick in pickers]
            return {
                column: min(filter(None, (each[i] for each in picks)), default=None)
                for i, column in enumerate(features)
                if all(i in each for each in picks)
            }

        return shared if len(pickers) == len(self._emissions) else None

    def widen(self, before: HMMBlueprint, statistics: Statistics) -> Statistics:
        schema = self.state.schema
        schema = schema.of_columns(self.columns(schema.column_names).features)
        inner = branch(statistics, "emission") if statistics else {}
        is_list = len(self._emissions) > 1
        emissions, parts = zip(
            *(
                _as_emission(emission).widened_part(
                    schema, branch(inner, state) if is_list and inner else inner
                )
                for state, emission in enumerate(before._fitted_emissions())
            ),
            strict=True,
        )
        self.density.emissions_ = list(emissions)
        inner = dict(enumerate(parts)) if is_list else parts[0]
        return {**statistics, "emission": inner} if statistics else {}

    def check_frames(self, data: Sequences, *, training: bool) -> None:
        for template in self._emissions:
            template.check_frames(data, training=training)
        if data.states is not None:
            wrong = ~np.isin(data.states, np.arange(-1, self._n_states))
            if wrong.any():
                raise ValueError(
                    f"Sequence {data.id_of_frame(int(wrong.argmax()))} has the known "
                    f"state {data.states[wrong][0]:g}. Number states from 0 to "
                    f"{self._n_states - 1}, and mark unknown ones with NaN or -1."
                )
        shortest = self._topology().shortest_length() if training else 1
        if data.lengths.min() < shortest:
            raise ValueError(
                f"Sequence {data.ids[data.lengths.argmin()]} has {data.lengths.min()} "
                f"frames, too short to reach the exit, which takes {shortest:g}. Use "
                "fewer states or a lower min_duration, or let more states exit."
            )

    @property
    def has_scale(self) -> bool:
        return any(emission.has_scale for emission in self._emissions)

    @property
    def topology(self) -> Any:
        """The name or the matrix of the arcs; before a fit, "auto" has the fewest."""
        if self._given_topology is not None:
            return self._given_topology
        is_ergodic = hasattr(self.density, "_state") and self.state.summary.is_ergodic
        return "ergodic" if is_ergodic else "left-to-right"

    @property
    def _given_topology(self) -> Any:
        """What the arguments say or imply; None where they leave it to the data."""
        hmm, exits = self.density, self.density.exitprob_init
        if not (isinstance(hmm.topology, str) and hmm.topology == "auto"):
            return np.empty(0) if hmm.topology is None else hmm.topology
        if self._is_stationary:
            return "ergodic"
        has_an_end = isinstance(exits, str) or not (exits is None or np.all(exits))
        return "left-to-right" if has_an_end or hmm.init == "linear" else None

    def _topology(self) -> Topology:
        n_states, transitions = self._n_states, self._transitions()
        frozen = self.frozen(("startprob", "transmat", "exitprob"))
        tables, start = {}, self.density.startprob_init
        if self._is_stationary:
            check_option(start, "startprob_init", ("stationary",))
            _check_stationary(transitions, frozen)
        elif start is None:
            tables["startprob"] = entry_probabilities(transitions)
        else:
            tables["startprob"] = check_probabilities(
                start, "startprob_init", (n_states,)
            )
        tables["transmat"] = transitions
        is_mask = isinstance(self.topology, str) or _dense(self.topology).dtype == bool
        masks = {"transmat"} if is_mask else set()
        if self.density.exitprob_init is not None:
            leave = self.density.exitprob_init
            if isinstance(leave, str):
                check_option(leave, "exitprob_init", ("last",))
                leave = _FIRST_EXIT_PROBABILITY * np.eye(n_states)[-1]
                masks.add("exitprob")
            tables["exitprob"] = _exit_table(leave, "exitprob_init", n_states)
        settings = tables, self.alpha(), frozen, frozenset(masks)
        if self._is_stationary:
            return StationaryStart(*settings, durations=self.durations)
        if self.durations.max() > 1:
            return MinimumDurations(*settings, durations=self.durations)
        return Topology(*settings)

    @property
    def _is_stationary(self) -> bool:
        return isinstance(self.density.startprob_init, str)

    @cached_property
    def durations(self) -> Array:
        """The minimum duration of each state."""
        given, n_states = self.density.min_duration, self._n_states
        values = np.asarray(given, dtype=object)
        if values.shape not in ((), (n_states,)) or not all(
            isinstance(value, int | np.integer) and value >= 1 for value in values.flat
        ):
            raise ValueError(
                "min_duration must be a positive whole number of frames, or one for "
                f"each of the {n_states} states; got {given!r}."
            )
        values = np.broadcast_to(values, n_states)
        total = sum(map(int, values))
        require_memory(_VALUES_A_WAIT * total, f"A min_duration of {total} in all")
        return values.astype(np.intp)

    def start(self) -> Array:
        """Return the fitted start; a stationary one follows `transmat_` as it is."""
        if not self._is_stationary:
            return np.asarray(self.density.startprob_)
        chain = self._topology().chain(self._fitted_tables())
        return chain.collapse(chain.start)

    def _transitions(self) -> Array:
        n, topology = self._n_states, self.topology
        if isinstance(topology, str):
            check_option(topology, "topology", ("auto", "left-to-right", "ergodic"))
            ergodic = topology == "ergodic"
            return normalise(np.ones((n, n)) if ergodic else np.eye(n) + np.eye(n, k=1))
        matrix = _dense(topology)
        if matrix.shape != (n, n):
            raise ValueError(f"topology has shape {matrix.shape}, for {n} states.")
        if matrix.dtype != bool:
            return check_probabilities(matrix, "topology", (n, n))
        if not matrix.any(axis=1).all():
            raise ValueError(
                f"topology has no arc from state {matrix.any(axis=1).argmin()}. Give "
                "it one to itself; an exitprob_init of one makes it always leave."
            )
        return normalise(matrix)

    @property
    def _tied(self) -> frozenset[str]:
        given = self.density.tied
        names = () if given is None else given
        if isinstance(names, str) or not isinstance(names, Collection):
            names = [names]
        if not all(isinstance(name, str) for name in names):
            raise ValueError(
                f"tied must name parameters of the emission, got {given!r}."
            )
        return frozenset(names)

    def _placed(
        self, emissions: Iterable[EmissionBlueprint[BaseDensity]]
    ) -> list[EmissionBlueprint[BaseDensity]]:
        """Return copies of the emissions that know their columns."""
        state = self.state
        columns = self.columns(state.schema.column_names)
        return [
            each.of_columns(
                state,
                sorted(columns.features + columns.inputs * each.is_of_time),
                state.summary,
            )
            for each in emissions
        ]

    def _fitted_emissions(self) -> list[BaseDensity]:
        """Return `emissions_`; those that a user has set get the HMM's alphabets."""
        schema, emissions = self.state.schema, self.density.emissions_
        if not schema.alphabets:
            return emissions
        schema = schema.of_columns(self.columns(schema.column_names).features)
        return [_as_emission(each).in_alphabets(schema) for each in emissions]

    def _family(self) -> Family[Any]:
        summary, alpha = self.state.summary, self.alpha()
        emissions = self._placed(self._emissions)
        if len(emissions) > 1:
            return Heterogeneous(
                [each.family(summary, 1, each.alpha(alpha)) for each in emissions]
            )
        (emission,) = emissions
        settings = summary, self._n_states, emission.alpha(alpha)
        if self._tied:
            return emission.tied_family(*settings, self._tied)
        return emission.family(*settings)

    def model(self) -> HMM:
        summary, topology = self.state.summary, self._topology()
        family = self._family()
        init = self.density.init
        hard = self.density.solver == "viterbi"
        names, pick = self.state.schema.column_names, self.symbol_columns
        symbols, features = pick(names) if pick else {}, self.columns(names).features
        symbolic = [place for place, column in enumerate(features) if column in symbols]
        seed, holds_gaps = self.state.seed, self.state.holds_gaps
        return HMM(family, topology, summary, init, hard, seed, symbolic, holds_gaps)

    def store(self, model: HMM, params: HMMParams) -> None:
        hmm = self.density
        hmm.startprob_ = params.chain.collapse(params.chain.start).copy()
        hmm.transmat_ = params.tables["transmat"].copy()
        exits = params.tables.get("exitprob")
        hmm.exitprob_ = None if exits is None else exits[:, 1].copy()
        templates = self._placed(map(_as_emission, clone(self.templates)))
        hmm.emissions_ = []
        for index, attributes in enumerate(model.family.to_attributes(params.emission)):
            emission = templates[index % len(templates)].copied()
            for name in "n_iter_", "converged_", "history_", "validation_history_":
                setattr(emission.density, name, getattr(hmm, name))
            emission.store_state(attributes)
            hmm.emissions_.append(emission.density)

    def _fitted_tables(self) -> Attributes:
        n = self._n_states
        tables = {
            "startprob": check_probabilities(
                self.density.startprob_, "startprob_", (n,)
            ),
            "transmat": check_probabilities(
                self.density.transmat_, "transmat_", (n, n)
            ),
        }
        if self.density.exitprob_ is not None:
            tables["exitprob"] = _exit_table(self.density.exitprob_, "exitprob_", n)
        return tables

    def load(self, model: HMM) -> HMMParams:
        states = [_as_emission(each).load_state() for each in self._fitted_emissions()]
        emission = model.family.from_attributes(states)
        return model.assemble(self._fitted_tables(), emission)

    def sources(self) -> tuple[list[object], list[object]]:
        hmm = self.density
        settings: list[object] = [*vars(hmm).values()]
        for template in [] if hmm.emission is None else self._emissions:
            settings += template.settings()
        values: list[object] = []
        for emission in hmm.emissions_:
            # A blueprint each is too slow, so only an emission of parts gets one.
            state = emission._state
            if state.parameter_names:
                values += state.parameters_of(emission)
            else:
                values += _as_emission(emission).parameters()
        return settings, [*values, hmm.startprob_, hmm.transmat_, hmm.exitprob_]


def _as_emission(density: object) -> EmissionBlueprint[BaseDensity]:
    blueprint = blueprint_of(density) if isinstance(density, BaseDensity) else None
    if not isinstance(blueprint, EmissionBlueprint):
        raise TypeError(
            f"{type(density).__name__} cannot be an emission. Use one of this "
            "library's frame densities, or derive one from FrameDensity."
        )
    return blueprint


def _check_stationary(transitions: Array, frozen: frozenset[str]) -> None:
    if not is_connected(transitions):
        raise ValueError(
            'startprob_init="stationary" needs a chain in which every state can reach '
            'every other, which a left-to-right one is not. Use topology="ergodic", or '
            "allow arcs that lead back."
        )
    if "startprob" in frozen and "transmat" not in frozen:
        raise ValueError(
            'With startprob_init="stationary" the start follows from transmat_, so it '
            'cannot be frozen on its own. Freeze "transmat", or give the start values.'
        )


def _dense(matrix: Any) -> Array:
    try:
        return np.asarray(matrix.toarray() if issparse(matrix) else matrix)
    except ValueError as error:
        raise ValueError("The rows of topology differ in length.") from error


def _exit_table(value: object, name: str, n_states: int) -> Array:
    """Return each state's probabilities of going on and of leaving."""
    leave = check_values(value, name, (n_states,), sign="non-negative")
    if not 0 < leave.max() <= 1:
        raise ValueError(f"{name} must be probabilities, not all zero.")
    return np.column_stack([1 - leave, leave])
