"""Hidden Markov models over any emission."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import clone
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.heterogeneous import Heterogeneous
from skdiffusion._core.hmm.model import HMM, HMMParams
from skdiffusion._core.hmm.topology import (
    Topology,
    entry_probabilities,
    is_ordered,
    stationary,
)
from skdiffusion._core.model import Family
from skdiffusion._core.numerics.tables import normalise
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.blueprint import Blueprint, FitState, blueprint_of
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.docstrings import with_training_docs
from skdiffusion._densities.base.emission import EmissionBlueprint
from skdiffusion._densities.base.fitted import Fitted, fitted
from skdiffusion._densities.base.temporal import TemporalDensity, blank_sample
from skdiffusion._densities.categorical import CategoricalDensity
from skdiffusion._densities.mixture import DiagonalGMMDensity
from skdiffusion._input.arguments import (
    Seed,
    check_integer,
    check_option,
    check_probabilities,
    check_values,
)
from skdiffusion._input.columns import Columns, column_indices
from skdiffusion._input.forms import SequencesLike

_DEFAULT_N_STATES = 5
_FIRST_EXIT_PROBABILITY = 0.1  # only a frozen table keeps it


@with_training_docs
@dataclass(repr=False, eq=False)
class HMMDensity(TemporalDensity):
    """A hidden Markov model whose states emit frames from any density.

    Parameters
    ----------
    n_states : int, default=None
        The number of emitting states. None means as many as a `topology` matrix, an
        `emission` list or the start values have, and otherwise 5.
    emission : density or list of densities, default=None
        What every state emits, or what each one does: a mixture, a
        `CategoricalDensity`, a `DiffusionNetworkDensity` without hidden units, or a
        `FrameDensity`. None means one diagonal Gaussian. The HMM runs the training, so
        an emission's own `solver`, `max_iter` and seed are ignored.
    topology : {"left-to-right", "ergodic"} or array-like of shape (n_states, \
n_states), default="left-to-right"
        "left-to-right" stays or moves to the next state, and "ergodic" allows every
        arc. A boolean matrix says which arcs exist; one of numbers holds start values
        for `transmat_`, which are otherwise counted in the first segmentation. Zeros
        stay zero, and the matrix may be sparse.
    startprob_init : array-like of shape (n_states,), default=None
        Start values; zeros stay zero. None enters a chain without backward arcs at the
        states that no other leads to, and any other chain anywhere.
    exitprob_init : "last", float or array-like of shape (n_states,), default=None
        Gives the chain an exit state, and so a distribution of lengths. The values
        start each state's probability of leaving, and zeros stay zero; "last" lets
        only the last state leave. With None, a sequence may end in any state.
    init : {"auto", "linear", "kmeans", "random"}, default="auto"
        How frames are first assigned to states: by equal slices of time, or by
        clustering. "auto" is "linear" for a chain without backward arcs, and otherwise
        "kmeans". "random" makes the same choice, but with slices of random lengths, or
        clusters around random frames.
    state_column : int or str, default=None
        A column of X with the known state of each frame, and NaN or -1 where it is
        unknown. Scores are then joint densities of the frames and those states. An
        emission's `input_columns` are counted without this column.
    frozen : collection of {"startprob", "transmat", "exitprob"}, default=()
        The tables that keep their start values. Emissions have their own `frozen`.
    alpha : float, default=None
        The count that a Dirichlet prior adds to each allowed arc, and the `alpha` of
        emissions that set none. None means 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        "em" is Baum-Welch. "viterbi" gives the best path all the credit, and its
        `history_` is of that path's score.
    {training_parameters}

    Attributes
    ----------
    startprob_ : ndarray of shape (n_states,)
        The probability of each first state.
    transmat_ : ndarray of shape (n_states, n_states)
        The probability of the next state, given that the sequence goes on.
    exitprob_ : ndarray of shape (n_states,) or None
        The probability that the sequence ends after a frame in each state.
    emissions_ : list of densities
        The fitted density of each state.
    {training_attributes}

    Examples
    --------
    >>> from skdiffusion import HMMDensity
    >>> X = [[[0.1], [0.0], [5.1]], [[0.2], [4.9], [5.0], [5.2]]]
    >>> HMMDensity(2).fit(X).decode(X)
    [array([0, 0, 1]), array([0, 1, 1, 1])]
    """

    n_states: int | None = None
    _: KW_ONLY
    emission: BaseDensity | Sequence[BaseDensity] | None = None
    topology: str | ArrayLike = "left-to-right"
    startprob_init: ArrayLike | None = None
    exitprob_init: str | ArrayLike | None = None
    init: str = "auto"
    state_column: int | str | None = None

    def decode(self, X: SequencesLike) -> list[Array]:
        """Find the likeliest path of states.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        list of ndarray of shape (n_frames,)
            The state of each frame.
        """
        handle = fitted(self)
        data = handle.read(X)
        return data.split(np.concatenate(handle.map(handle.model.decode, data)))

    def score_viterbi(self, X: SequencesLike) -> Array:
        """Return the log density of each sequence jointly with its likeliest path.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences,)
            Never above `score_samples`.
        """
        handle = fitted(self)
        return np.concatenate(handle.map(handle.model.score_viterbi, handle.read(X)))

    def sample(
        self,
        n_samples: int = 1,
        *,
        n_frames: ArrayLike | None = None,
        times: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        return_states: bool = False,
        random_state: Seed = None,
    ) -> Any:
        """Draw sequences.

        Parameters
        ----------
        n_samples : int, default=1
            The number of sequences.
        n_frames : int or array-like of shape (n_samples,), default=None
            Their lengths. None lets the exit state decide or, without one, means the
            mean length of the training sequences.
        times : array-like of shape (n_frames,), default=None
            The frames' times, for emissions that are diffusions.
        inputs : array-like of shape ([n_samples,] n_frames, n_columns), default=None
            The values of their `input_columns`.
        return_states : bool, default=False
            Whether to return the states too.
        random_state : int, RandomState instance or None, default=None
            Fixes the draw. None means the estimator's own `random_state`.

        Returns
        -------
        X : list of ndarray of shape (n_frames, n_features)
            The sequences, with all the columns that `fit` saw.
        states : list of ndarray of shape (n_frames,)
            Only with `return_states`.
        """
        handle: Fitted[HMM, HMMParams] = fitted(self)
        handle.lengths(n_samples, n_frames)
        model, params, columns = handle.model, handle.params, handle.columns
        rng = handle.rng(random_state)
        if n_frames is None and times is None and self.exitprob_ is not None:
            n_frames = model.sample_lengths(params, n_samples, rng)
        blank = blank_sample(handle, n_samples, n_frames, times, inputs)
        frames, states = model.sample_with_states(params, columns.separate(blank), rng)
        blank.frames[:, columns.features] = frames
        if columns.state is not None:
            blank.frames[:, columns.state] = states
        X = blank.split(blank.frames)
        return (X, blank.split(states)) if return_states else X

    def stationary_distribution(self) -> Array:
        """Return the long-run share of time in each state, if the chain never exits.

        Returns
        -------
        ndarray of shape (n_states,)
            Where `transmat_` has several such distributions, the one that is reached
            from `startprob_`.
        """
        check_is_fitted(self)
        return stationary(np.asarray(self.startprob_), np.asarray(self.transmat_))

    def transition_table(self, *, decimals: int = 3) -> str:
        """Write the probabilities of all arcs as a table, entry and exit included.

        Parameters
        ----------
        decimals : int, default=3
            The number of digits after the point.

        Returns
        -------
        str
            One row for each source, which sums to one. A dot marks an absent arc.
        """
        check_is_fitted(self)
        names = [str(state) for state in range(len(self.startprob_))]
        table, targets = np.vstack([self.startprob_, self.transmat_]), names
        if self.exitprob_ is not None:
            leave = np.append(0.0, self.exitprob_)[:, None]
            table, targets = np.hstack([table * (1 - leave), leave]), [*names, "exit"]
        rows = [["", *targets]] + [
            [name, *(f"{value:.{decimals}f}" if value else "." for value in row)]
            for name, row in zip(["entry", *names], table, strict=True)
        ]
        width = max(len(cell) for row in rows for cell in row)
        return "\n".join(" ".join(cell.rjust(width) for cell in row) for row in rows)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inner = [
            get_tags(template).input_tags
            for template in self._blueprint().templates
            if isinstance(template, BaseDensity)
        ]
        tags.input_tags.allow_nan = all(tag.allow_nan for tag in inner)
        tags.input_tags.categorical = any(tag.categorical for tag in inner)
        tags.input_tags.positive_only = any(tag.positive_only for tag in inner)
        return tags

    def _blueprint(self) -> _Blueprint:
        return _Blueprint(self)


class _Blueprint(Blueprint[HMMDensity, HMMParams]):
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
        )
        for value in self.density.emission, *starts:
            if isinstance(value, list | tuple):
                return len(value)
            if shape := getattr(value, "shape", None):
                return int(shape[0])
        return _DEFAULT_N_STATES

    @property
    def is_timed(self) -> bool:
        return any(emission.is_timed for emission in self._emissions)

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
        for template in self._emissions:
            template.check_as_emission()
        if np.isinf(self._topology().shortest_length()):
            raise ValueError(
                "No path leads from the entry to the exit. Allow more arcs in "
                "topology, or more states in startprob_init or exitprob_init."
            )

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
        return replace(inner, features=features, inputs=inputs, state=state)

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
                "fewer states, or let more of them exit."
            )

    @property
    def has_scale(self) -> bool:
        return any(emission.has_scale for emission in self._emissions)

    def _topology(self) -> Topology:
        n_states, transitions = self._n_states, self._transitions()
        start = entry_probabilities(transitions)
        if self.density.startprob_init is not None:
            start = check_probabilities(
                self.density.startprob_init, "startprob_init", (n_states,)
            )
        tables = {"startprob": start, "transmat": transitions}
        is_mask = (
            isinstance(self.density.topology, str)
            or _dense(self.density.topology).dtype == bool
        )
        masks = {"transmat"} if is_mask else set()
        if self.density.exitprob_init is not None:
            leave = self.density.exitprob_init
            if isinstance(leave, str):
                check_option(leave, "exitprob_init", ("last",))
                leave = _FIRST_EXIT_PROBABILITY * np.eye(n_states)[-1]
                masks.add("exitprob")
            tables["exitprob"] = _exit_table(leave, "exitprob_init", n_states)
        frozen = self.frozen(("startprob", "transmat", "exitprob"))
        return Topology(tables, self.alpha(), frozen, frozenset(masks))

    def _transitions(self) -> Array:
        n = self._n_states
        if isinstance(self.density.topology, str):
            check_option(
                self.density.topology, "topology", ("left-to-right", "ergodic")
            )
            ergodic = self.density.topology == "ergodic"
            return normalise(np.ones((n, n)) if ergodic else np.eye(n) + np.eye(n, k=1))
        matrix = _dense(self.density.topology)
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

    def model(self) -> HMM:
        summary, topology, templates = (
            self.state.summary,
            self._topology(),
            self._emissions,
        )
        families = [
            emission.family(
                summary,
                self._n_states // len(templates),
                emission.alpha(topology.alpha),
            )
            for emission in templates
        ]
        family: Family = families[0] if len(families) == 1 else Heterogeneous(families)
        init = self.density.init
        if init == "auto":
            init = "linear" if is_ordered(topology.initial["transmat"]) else "kmeans"
        hard = self.density.solver == "viterbi"
        is_symbolic = all(
            isinstance(emission.density, CategoricalDensity) for emission in templates
        )
        seed, holds_gaps = self.state.seed, self.state.holds_gaps
        return HMM(family, topology, summary, init, hard, seed, is_symbolic, holds_gaps)

    def store(self, model: HMM, params: HMMParams) -> None:
        hmm, state = self.density, self.state
        hmm.startprob_ = params.tables["startprob"].copy()
        hmm.transmat_ = params.tables["transmat"].copy()
        exits = params.tables.get("exitprob")
        hmm.exitprob_ = None if exits is None else exits[:, 1].copy()
        columns, templates = self.columns(state.schema.column_names), []
        for template in map(_as_emission, clone(self.templates)):
            seen = sorted(columns.features + columns.inputs * template.is_of_time)
            schema = state.schema.of_columns(seen)
            templates.append(
                template.copied(FitState(schema, state.summary, state.seed))
            )
        hmm.emissions_ = []
        for index, attributes in enumerate(model.family.to_attributes(params.emission)):
            emission = templates[index % len(templates)].copied()
            for name in "n_iter_", "converged_", "history_", "validation_history_":
                setattr(emission.density, name, getattr(hmm, name))
            emission.store_state(attributes)
            hmm.emissions_.append(emission.density)

    def load(self, model: HMM) -> HMMParams:
        n = model.family.n_states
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
        states = [
            _as_emission(emission).load_state() for emission in self.density.emissions_
        ]
        return HMMParams(tables, model.family.from_attributes(states))

    def sources(self) -> tuple[list[object], list[object]]:
        hmm = self.density
        settings: list[object] = [*vars(hmm).values()]
        for template in [] if hmm.emission is None else self.templates:
            settings += vars(template).values()
        values: list[object] = [
            getattr(emission, name + "_")
            for emission in hmm.emissions_
            for name in emission._state.parameter_names  # a blueprint each is too slow
        ]
        return settings, [*values, hmm.startprob_, hmm.transmat_, hmm.exitprob_]


def _as_emission(density: object) -> EmissionBlueprint[BaseDensity]:
    blueprint = blueprint_of(density) if isinstance(density, BaseDensity) else None
    if not isinstance(blueprint, EmissionBlueprint):
        raise TypeError(
            f"{type(density).__name__} cannot be an emission. Use one of this "
            "library's frame densities, or derive one from FrameDensity."
        )
    return blueprint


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
