"""Hidden Markov models over any emission."""

from __future__ import annotations

import copy
from dataclasses import KW_ONLY, dataclass, replace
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
from skdiffusion._densities.categorical import CategoricalDensity
from skdiffusion._densities.docstrings import with_training_docs
from skdiffusion._densities.emission import BaseEmission
from skdiffusion._densities.mixture import DiagonalGMMDensity
from skdiffusion._densities.temporal import TemporalDensity
from skdiffusion._input.arguments import (
    check_integer,
    check_option,
    check_probabilities,
    check_values,
)
from skdiffusion._input.columns import Columns, column_indices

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
    emission: Any = None
    topology: Any = "left-to-right"
    startprob_init: ArrayLike | None = None
    exitprob_init: Any = None
    init: str = "auto"
    state_column: int | str | None = None

    def decode(self, X: Any) -> list[Array]:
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
        data = self._read(X)
        return data.split(np.concatenate(self._map("decode", data)))

    def score_viterbi(self, X: Any) -> Array:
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
        return np.concatenate(self._map("score_viterbi", self._read(X)))

    def sample(
        self,
        n_samples: int = 1,
        *,
        n_frames: ArrayLike | None = None,
        times: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        return_states: bool = False,
        random_state: Any = None,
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
        self._lengths(n_samples, n_frames)
        model, columns, rng = self._model(), self._columns(), self._rng(random_state)
        params = self._load(model)
        if n_frames is None and times is None and self.exitprob_ is not None:
            n_frames = model.sample_lengths(params, n_samples, rng)
        blank = self._blank_sample(n_samples, n_frames, times, inputs)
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
            get_tags(own).input_tags
            for own in self._templates()
            if isinstance(own, BaseEmission)
        ]
        tags.input_tags.allow_nan = all(own.allow_nan for own in inner)
        tags.input_tags.categorical = any(own.categorical for own in inner)
        tags.input_tags.positive_only = any(own.positive_only for own in inner)
        return tags

    def _templates(self) -> list[Any]:
        """Return the one emission of all states, or that of each."""
        if isinstance(self.emission, list | tuple):
            return list(self.emission)
        return [DiagonalGMMDensity() if self.emission is None else self.emission]

    @property
    def _n_states(self) -> int:
        if self.n_states is not None:
            return self.n_states
        starts = self.topology, self.startprob_init, self.exitprob_init
        for value in self.emission, *starts:
            if isinstance(value, list | tuple):
                return len(value)
            if shape := getattr(value, "shape", None):
                return int(shape[0])
        return _DEFAULT_N_STATES

    @property
    def _is_timed(self) -> bool:
        return any(own._is_timed for own in self._templates())

    @property
    def _is_pooled(self) -> bool:
        return any(own._is_pooled for own in self._templates())

    def _check_model_params(self) -> None:
        n_states = self._n_states
        check_integer(n_states, "n_states", minimum=1)
        require_memory(10.0 * n_states**2, f"n_states={n_states}")
        check_option(self.init, "init", ("auto", "linear", "kmeans", "random"))
        if isinstance(self.emission, list | tuple) and len(self.emission) != n_states:
            raise ValueError(
                f"emission lists {len(self.emission)} densities for {n_states} states."
            )
        for template in self._templates():
            if not isinstance(template, BaseEmission):
                raise TypeError(
                    f"{type(template).__name__} cannot be an emission. Use one of this "
                    "library's frame densities, or derive one from FrameDensity."
                )
            template._check_as_emission()
        if np.isinf(self._topology().shortest_length()):
            raise ValueError(
                "No path leads from the entry to the exit. Allow more arcs in "
                "topology, or more states in startprob_init or exitprob_init."
            )

    def _columns_of(self, labels: list[str | None]) -> Columns:
        rest, state = list(range(len(labels))), None
        if self.state_column is not None:
            (state,) = column_indices([self.state_column], "state_column", labels)
            rest.remove(state)
        templates = self._templates()
        temporal = [own for own in templates if own._is_of_time] or templates
        inner, *others = (
            own._columns_of([labels[i] for i in rest]) for own in temporal
        )
        if (
            any(own != inner for own in others)
            or len({t._is_timed for t in temporal}) > 1
        ):
            raise ValueError(
                "All diffusions in emission must share dt and their inputs."
            )
        features, inputs = (
            [rest[i] for i in own] for own in (inner.features, inner.inputs)
        )
        return replace(inner, features=features, inputs=inputs, state=state)

    def _check_frames(self, data: Sequences, *, training: bool) -> None:
        for template in self._templates():
            template._check_frames(data, training=training)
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

    def _has_scale(self) -> bool:
        return any(own._has_scale() for own in self._templates())

    def _topology(self) -> Topology:
        n_states, transitions = self._n_states, self._transitions()
        start = entry_probabilities(transitions)
        if self.startprob_init is not None:
            start = check_probabilities(
                self.startprob_init, "startprob_init", (n_states,)
            )
        tables = {"startprob": start, "transmat": transitions}
        is_mask = isinstance(self.topology, str) or _dense(self.topology).dtype == bool
        masks = {"transmat"} if is_mask else set()
        if self.exitprob_init is not None:
            leave = self.exitprob_init
            if isinstance(leave, str):
                check_option(leave, "exitprob_init", ("last",))
                leave = _FIRST_EXIT_PROBABILITY * np.eye(n_states)[-1]
                masks.add("exitprob")
            tables["exitprob"] = _exit_table(leave, "exitprob_init", n_states)
        frozen = self._frozen(("startprob", "transmat", "exitprob"))
        return Topology(tables, self._alpha(), frozen, frozenset(masks))

    def _transitions(self) -> Array:
        n = self._n_states
        if isinstance(self.topology, str):
            check_option(self.topology, "topology", ("left-to-right", "ergodic"))
            ergodic = self.topology == "ergodic"
            return normalise(np.ones((n, n)) if ergodic else np.eye(n) + np.eye(n, k=1))
        matrix = _dense(self.topology)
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

    def _model(self) -> HMM:
        summary, topology, templates = (
            self._summary,
            self._topology(),
            self._templates(),
        )
        families = [
            own._family(
                summary, self._n_states // len(templates), own._alpha(topology.alpha)
            )
            for own in templates
        ]
        family: Family = families[0] if len(families) == 1 else Heterogeneous(families)
        init = self.init
        if init == "auto":
            init = "linear" if is_ordered(topology.initial["transmat"]) else "kmeans"
        hard = self.solver == "viterbi"
        is_symbolic = all(isinstance(own, CategoricalDensity) for own in templates)
        return HMM(family, topology, summary, init, hard, self._seed, is_symbolic)

    def _store(self, model: HMM, params: HMMParams) -> None:
        self.startprob_ = params.tables["startprob"].copy()
        self.transmat_ = params.tables["transmat"].copy()
        exits = params.tables.get("exitprob")
        self.exitprob_ = None if exits is None else exits[:, 1].copy()
        templates, columns = clone(self._templates()), self._columns()
        self.emissions_ = []
        for index, state in enumerate(model.family.to_attributes(params.emission)):
            emission = copy.copy(templates[index % len(templates)])
            own = columns.features + columns.inputs * emission._is_of_time
            emission._adopt(self, sorted(own), state)
            self.emissions_.append(emission)

    def _load(self, model: HMM) -> HMMParams:
        n = model.family.n_states
        tables = {
            "startprob": check_probabilities(self.startprob_, "startprob_", (n,)),
            "transmat": check_probabilities(self.transmat_, "transmat_", (n, n)),
        }
        if self.exitprob_ is not None:
            tables["exitprob"] = _exit_table(self.exitprob_, "exitprob_", n)
        states = [emission._load_state() for emission in self.emissions_]
        return HMMParams(tables, model.family.from_attributes(states))

    def _sources(self) -> tuple[list[Any], list[Any]]:
        settings = [*vars(self).values()]
        for template in [] if self.emission is None else self._templates():
            settings += vars(template).values()
        values = [
            getattr(emission, name + "_")
            for emission in self.emissions_
            for name in emission._parameter_names
        ]
        return settings, [*values, self.startprob_, self.transmat_, self.exitprob_]


def _dense(matrix: Any) -> Array:
    try:
        return np.asarray(matrix.toarray() if issparse(matrix) else matrix)
    except ValueError as error:
        raise ValueError("The rows of topology differ in length.") from error


def _exit_table(value: Any, name: str, n_states: int) -> Array:
    """Return each state's probabilities of going on and of leaving."""
    leave = check_values(value, name, (n_states,), sign="non-negative")
    if not 0 < leave.max() <= 1:
        raise ValueError(f"{name} must be probabilities, not all zero.")
    return np.column_stack([1 - leave, leave])
