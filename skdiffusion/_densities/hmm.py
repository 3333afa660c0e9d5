"""Hidden Markov models over any emission."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.composite import Heterogeneous
from skdiffusion._core.emissions.limits import measure_limits
from skdiffusion._core.hmm.covariates import Covariates, measure_covariates
from skdiffusion._core.hmm.model import HMM, HMMParams
from skdiffusion._core.hmm.outputs import sample_lengths
from skdiffusion._core.hmm.transitions import Topology, stationary
from skdiffusion._core.model import Statistics, branch
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.arguments import alpha_of, frozen_of
from skdiffusion._densities.base.density import (
    BaseDensity,
    check,
    copied,
    fitted,
    in_schema,
    state_of,
    traits_of,
)
from skdiffusion._densities.base.emission import (
    Emission,
    as_fitted_part,
    attributes_of,
    columns_of_states,
    family_of,
    in_alphabets,
    inherit_tags,
    is_of_frames,
    of_columns,
)
from skdiffusion._densities.base.fitted import FitState, Fitted
from skdiffusion._densities.base.labelled import labelled
from skdiffusion._densities.base.report import (
    Estimate,
    attribute_estimates,
    row_estimates,
)
from skdiffusion._densities.base.temporal import TemporalDensity, blank_sample
from skdiffusion._densities.hmm_tables import (
    FittedTables,
    fitted_tables,
    store_tables,
    table_estimates,
    table_rows,
    write_table,
)
from skdiffusion._densities.mixture import DiagonalGMMDensity
from skdiffusion._densities.network_arguments import NetworkArguments, check_as_emission
from skdiffusion._densities.topology import (
    build_topology,
    check_durations,
    states_recur,
)
from skdiffusion._input.arguments import (
    Seed,
    check_integer,
    check_option,
)
from skdiffusion._input.columns import Columns, ColumnsLike, Traits
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema

_DEFAULT_N_STATES = 5


@dataclass(repr=False, eq=False)
class HMMDensity(TemporalDensity, FittedTables):
    """A hidden Markov model whose states emit frames from any density.

    Parameters
    ----------
    n_states : int, default=None
        The number of emitting states. None means as many as a `topology` matrix, an
        `emission` list or the start values have, and otherwise 5.
    emission : density or list of densities, default=None
        What every state emits, or what each one does: a density of independent frames,
        such as a mixture, or a `DiffusionNetworkDensity` without hidden units. None
        means one diagonal Gaussian. The HMM runs the training, so an emission's own
        `solver`, `max_iter` and seed have no effect, and a fitted one is fitted anew;
        to keep its values, assign it to `emissions_` after `fit`.
    topology : {"auto", "left-to-right", "ergodic"} or array-like of shape (n_states, \
n_states), default="auto"
        "left-to-right" stays or moves to the next state, and "ergodic" allows every
        arc. "auto" is ergodic where states recur, as regimes do, and left to right for
        words, strokes and a series with change points; see `topology_`. A boolean
        matrix says which arcs exist; one of numbers holds start values for
        `transmat_`, which are otherwise counted in the first segmentation. Zeros stay
        zero, and the matrix may be sparse.
    startprob_init : "stationary" or array-like of shape (n_states,), default=None
        Start values; zeros stay zero. None enters a chain without backward arcs at the
        states that no other leads to, and any other chain anywhere. With "stationary"
        the start is no parameter, but the `stationary_distribution` that follows from
        `transmat_`; every state must then be able to reach every other.
    exitprob_init : "last", float or array-like of shape (n_states,), default=None
        Gives the chain an exit state, and so a distribution of lengths. The values
        start each state's probability of leaving, and zeros stay zero; "last" lets
        only the last state leave. With None, a sequence may end in any state.
    min_duration : int or array-like of shape (n_states,), default=1
        The fewest frames for which a state lasts; only then do `transmat_` and
        `exitprob_` apply. A sequence without an exit may end before its last state has
        lasted so long, and one with a stationary start may begin in the middle of it.
    init : {"auto", "linear", "kmeans", "random"}, default="auto"
        How frames are first assigned to states: by equal slices of time, or by
        clustering. For a chain without backward arcs, "auto" is the most promising of
        "linear" and of the change points of long sequences; for any other, of "kmeans"
        and of clusters by the local level, variance and correlation. "random" takes
        slices of random lengths for the one, and clusters around random frames for
        the other. All starts after the first of `n_init` are random.
    state_column : int or str, default=None
        A column of X with the known state of each frame, and NaN or -1 where it is
        unknown. Scores are then joint densities of the frames and those states. An
        emission's `input_columns` are counted without this column. After `fit`, an X
        that lacks it is read as if it were all NaN.
    transition_columns : int, str or list of them, default=None
        Columns of X that are covariates: those in row t govern the move into frame t,
        through a multinomial logit. They are conditioned on, not modelled, and an
        emission's columns are counted without them.
    tied : str or collection of str, default=()
        The parameters of `emission` that all states share, named as in its `frozen`.
        Each of `emissions_` holds a copy. A list of emissions cannot be tied.
    frozen : collection of {"startprob", "transmat", "exitprob", "transition_coef"}, \
default=()
        The tables that keep their start values. Emissions have their own `frozen`.
    alpha : float, default=None
        The count that a Dirichlet prior adds to each allowed arc, and the `alpha` of
        emissions that set none. It is also the precision of a Gaussian prior on the
        coefficients of standardised covariates. None means 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        "em" is Baum-Welch. "viterbi" gives the best path all the credit, and its
        `history_` is of that path's score.
    {training_parameters}

    Attributes
    ----------
    topology_ : str or array-like of shape (n_states, n_states)
        `topology`, with "auto" replaced by what it chose.
    startprob_ : ndarray of shape (n_states,)
        The probability of each first state.
    transmat_ : ndarray of shape (n_states, n_states)
        The probability of the next state, given that the sequence goes on. With
        covariates, it holds at their means.
    transition_coef_ : ndarray of shape (n_states, n_states, n_covariates)
        Only with `transition_columns`: what a unit of each adds to the log-odds of a
        move against staying or, where a state cannot stay, against its first arc.
    covariate_means_ : ndarray of shape (n_covariates,)
        Only with `transition_columns`: their means in training. They are there to be
        read.
    exitprob_ : ndarray of shape (n_states,) or None
        The probability that the sequence ends after a frame in each state.
    emissions_ : list of densities
        The fitted density of each state. Where no argument tells the states apart,
        they are sorted by their mean in the first feature; ties go to the next
        features, and then to the variances. The mean of a diffusion is that which
        follows frames at the training mean.
    categories_ : list of ndarray
        The symbols of each column, sorted; only if the states emit symbols.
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
    topology: str | ArrayLike = "auto"
    startprob_init: str | ArrayLike | None = None
    exitprob_init: str | ArrayLike | None = None
    init: str = "auto"
    state_column: int | str | None = None
    transition_columns: ColumnsLike | None = None
    min_duration: int | ArrayLike = 1
    tied: str | Collection[str] = ()

    @property
    def topology_(self) -> str | ArrayLike:
        """`topology`, with "auto" replaced by what it chose."""
        fitted(self)  # which refuses changed arguments
        return _arcs(self)

    @property
    def categories_(self) -> list[Array]:
        """The symbols of each column, sorted, if the states emit symbols."""
        check_is_fitted(self)
        return list(self.emissions_[0].categories_)

    def decode(self, X: SequencesLike) -> list[Array]:
        """Find the likeliest path of states.

        {takes_sequences}

        Returns
        -------
        list of ndarray of shape (n_frames,)
            The state of each frame. The path of a pandas object also has its ``index``,
            and ``to_frame()``.
        """
        handle = fitted(self)
        data = handle.read(X)
        states = np.concatenate(handle.map(handle.model.decode, data))
        return labelled(handle, X, data.split(states), "state")

    def score_viterbi(self, X: SequencesLike) -> Array:
        """Return the log density of each sequence jointly with its likeliest path.

        {takes_sequences}

        Returns
        -------
        ndarray of shape (n_sequences,)
            Never above `score_samples`.
        """
        handle = fitted(self)
        chunks = handle.map(handle.model.best_paths, handle.read(X))
        return np.concatenate([scores for scores, _ in chunks])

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
            length of `inputs`, or else the mean one of the training sequences.
        times : array-like of shape (n_frames,), default=None
            The frames' times, for emissions that are diffusions.
        inputs : array-like of shape ([n_samples,] n_frames, n_columns), default=None
            The values of their `input_columns`, and then of the `transition_columns`.
            A DataFrame's are matched by name.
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
        is_open = n_frames is None and times is None and not columns.n_covariates
        if is_open and self.exitprob_ is not None:
            n_frames = sample_lengths(params.chain, n_samples, rng)
        blank = blank_sample(handle, n_samples, n_frames, times, inputs)
        frames, states = model.sample_with_states(params, columns.separate(blank), rng)
        blank.frames[:, columns.features] = frames
        if columns.state is not None:
            blank.frames[:, columns.state] = states
        X = blank.split(handle.state.schema.decode(blank.frames))
        return (X, blank.split(states)) if return_states else X

    def transition_probabilities(self, X: SequencesLike) -> list[Array]:
        """Return the transition matrix that the covariates give at each frame.

        {takes_sequences_with_gaps}

        Returns
        -------
        list of ndarray of shape (n_frames, n_states, n_states)
            Row t is the matrix of the move into frame t.
        """
        handle: Fitted[HMM, HMMParams] = fitted(self)
        data, topology = handle.separate(handle.read(X)), handle.model.topology
        matrices = topology.probabilities(handle.params.tables, data)
        return data.split(np.moveaxis(matrices, -1, 0).copy())

    def stationary_distribution(self) -> Array:
        """Return the long-run share of time in each state, if the chain never exits.

        Returns
        -------
        ndarray of shape (n_states,)
            Where `transmat_` has several such distributions, the one that is reached
            from `startprob_`. The frames of a `min_duration` count, and covariates are
            at their means.
        """
        start = _fitted_start(self)
        durations = check_durations(self.min_duration, _n_states(self))
        return stationary(start, np.asarray(self.transmat_), durations)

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
        return write_table(self, _fitted_start(self), decimals)

    def __sklearn_tags__(self) -> Tags:
        return inherit_tags(super().__sklearn_tags__(), _templates(self))

    def _check_arguments(self) -> None:
        super()._check_arguments()
        n_states = _n_states(self)
        check_integer(n_states, "n_states", minimum=1)
        require_memory(10.0 * n_states**2, f"n_states={n_states}")
        check_option(self.init, "init", ("auto", "linear", "kmeans", "random"))
        given = self.emission
        if isinstance(given, list | tuple) and len(given) != n_states:
            raise ValueError(
                f"emission lists {len(given)} densities for {n_states} states."
            )
        if _tied(self) and isinstance(given, list | tuple):
            raise ValueError(
                "tied needs one emission for all states, and emission is a list."
            )
        for template in _emissions(self):
            check(template)
            if isinstance(template, NetworkArguments):
                check_as_emission(template)
        self._warn_of_fitted_emissions()
        if np.isinf(_topology(self).shortest_length()):
            raise ValueError(
                "No path leads from the entry to the exit. Allow more arcs in "
                "topology, or more states in startprob_init or exitprob_init."
            )

    def _warn_of_fitted_emissions(self) -> None:
        # Keeping their values would make a clone, which drops them, another model.
        is_first_fit = not hasattr(self, "n_iter_")
        if is_first_fit and any(hasattr(each, "n_iter_") for each in _templates(self)):
            warnings.warn(
                "emission holds fitted densities, but only their arguments count: they "
                "are fitted anew. To keep their values, fit on their data with "
                "max_iter=0, and set `hmm.emissions_ = densities`; warm_start=True "
                "trains on from there. Or give start values, such as means_init.",
                UserWarning,
                stacklevel=4,
            )

    def _get_traits(self) -> Traits:
        inner = [traits_of(emission) for emission in _emissions(self)]
        covariates = () if self.transition_columns is None else self.transition_columns
        timings = {each.timing for each in inner if each.is_of_time}
        return Traits(
            is_of_time=True,
            timing=timings.pop() if len(timings) == 1 else True in timings,
            has_symbols=all(each.has_symbols for each in inner),
            is_pooled=any(each.is_pooled for each in inner),
            columns=partial(
                columns_of_states, self.state_column, covariates, _n_states(self), inner
            ),
        )

    def _check_training(self, data: Sequences, *, takes_em_steps: bool) -> None:
        shortest = _topology(self).shortest_length()
        if data.lengths.min() < shortest:
            raise ValueError(
                f"Sequence {data.ids[data.lengths.argmin()]} has {data.lengths.min()} "
                f"frames, too short to reach the exit, which takes {shortest:g}. Use "
                "fewer states or a lower min_duration, or let more states exit."
            )

    def _extend_summary(
        self, schema: DataSchema, summary: Summary, data: Sequences, codes: Array | None
    ) -> Summary:
        self._check_training(data, takes_em_steps=False)  # before the trial fits
        if traits_of(self).columns(schema.column_names).n_covariates:
            summary = summary._replace(covariates=measure_covariates(data))
        if not all(map(is_of_frames, _emissions(self))):
            summary = summary._replace(limits=measure_limits(data, summary))
        if _given_topology(self) is not None or _n_states(self) == 1:
            return summary
        summaries = (summary._replace(is_ergodic=flag) for flag in (False, True))
        ordered, ergodic = (
            _model(copied(self, FitState(schema, each, 0))) for each in summaries
        )
        return summary._replace(is_ergodic=states_recur(ordered, ergodic, data, codes))

    def _build_model(self) -> HMM:
        return _model(self)

    def _in_order(self, model: HMM, params: Any) -> Any:
        are_alike = self.state_column is None and len(_templates(self)) == 1
        if are_alike and model.topology.is_symmetric:
            with suppress(NotImplementedError):  # a user's density may lack moments
                return model.in_order(params)
        return params

    def _load(self, model: HMM) -> HMMParams:
        states = [attributes_of(each) for each in _fitted_emissions(self)]
        emission = model.family.from_attributes(states)
        return model.assemble(fitted_tables(self, model.topology), emission)

    def _store(self, model: HMM, params: HMMParams) -> None:
        store_tables(self, model.topology, params)
        templates = _placed(self, clone(_emissions(self)))
        states = model.family.to_attributes(params.emission)
        self.emissions_ = [
            as_fitted_part(templates[state % len(templates)], self, attributes)
            for state, attributes in enumerate(states)
        ]

    def _estimates(self) -> Iterator[Estimate]:
        yield from table_estimates(self, _structure(self))
        for state, emission in enumerate(self.emissions_):
            for estimate in attribute_estimates(emission):
                yield estimate.under("emissions_", state)

    def _rows(self, names: list[str]) -> Iterator[Estimate]:
        columns = traits_of(self).columns(self._state.schema.column_names)
        for state, emission in enumerate(self.emissions_):
            own = [names[column] for column in _columns_of(emission, columns)]
            for row in row_estimates(emission, own):
                yield row.under(f"state {state}")
        covariates = [names[k] for k in columns.inputs[len(columns.currents) :]]
        yield from table_rows(self, _structure(self), covariates)

    def _widen_alphabets(self, before: Self, statistics: Statistics) -> Statistics:
        schema, is_list = _schema_of_features(self), len(_templates(self)) > 1
        emissions, parts = [], []
        for state, emission in enumerate(_fitted_emissions(before)):
            own = branch(statistics, state) if is_list and statistics else statistics
            emission, own = in_schema(emission, schema, own)
            emissions.append(emission)
            parts.append(own)
        self.emissions_ = emissions
        return dict(enumerate(parts)) if is_list else parts[0]


def _model(hmm: HMMDensity) -> HMM:
    state, topology, alpha = state_of(hmm), _structure(hmm), alpha_of(hmm)
    emissions = _placed(hmm, _emissions(hmm))
    if len(emissions) == 1:
        alpha = alpha_of(emissions[0], alpha)
        family = family_of(emissions[0], _n_states(hmm), alpha, _tied(hmm))
    else:
        family = Heterogeneous([family_of(e, 1, alpha_of(e, alpha)) for e in emissions])
    columns = traits_of(hmm).columns(state.schema.column_names)
    symbolic = [columns.features.index(column) for column in columns.symbols]
    settings = hmm.init, hmm.solver == "viterbi", state.seed, symbolic
    return HMM(family, topology, state.summary, *settings, state.holds_gaps)


def _tied(hmm: HMMDensity) -> frozenset[str]:
    names = () if hmm.tied is None else hmm.tied
    if isinstance(names, str) or not isinstance(names, Collection):
        names = [names]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"tied must name parameters of the emission, got {hmm.tied!r}."
        )
    return frozenset(names)


def _templates(hmm: HMMDensity) -> list[object]:
    """Return the one emission of all states, or that of each."""
    emission = hmm.emission
    if isinstance(emission, list | tuple):
        return list(emission)
    return [DiagonalGMMDensity() if emission is None else emission]


def _emissions(hmm: HMMDensity) -> list[Emission]:
    return [_as_emission(template) for template in _templates(hmm)]


def _n_states(hmm: HMMDensity) -> int:
    if hmm.n_states is not None:
        return hmm.n_states
    starts = hmm.topology, hmm.startprob_init, hmm.exitprob_init, hmm.min_duration
    for value in hmm.emission, *starts:
        if isinstance(value, list | tuple):
            return len(value)
        if shape := getattr(value, "shape", None):
            return int(shape[0])
    return _DEFAULT_N_STATES


def _given_topology(hmm: HMMDensity) -> str | ArrayLike | None:
    """Return what the arguments say or imply; None where they leave it to the data."""
    exits = hmm.exitprob_init
    if not (isinstance(hmm.topology, str) and hmm.topology == "auto"):
        return np.empty(0) if hmm.topology is None else hmm.topology
    if isinstance(hmm.startprob_init, str):
        return "ergodic"
    has_an_end = isinstance(exits, str) or not (exits is None or np.all(exits))
    return "left-to-right" if has_an_end or hmm.init == "linear" else None


def _arcs(hmm: HMMDensity) -> str | ArrayLike:
    """Return the name or the matrix of the arcs; unfitted, "auto" has the fewest."""
    if (given := _given_topology(hmm)) is not None:
        return given
    is_ergodic = hasattr(hmm, "_state") and state_of(hmm).summary.is_ergodic
    return "ergodic" if is_ergodic else "left-to-right"


def _topology(hmm: HMMDensity) -> Topology:
    starts = hmm.startprob_init, hmm.exitprob_init, hmm.min_duration
    frozen = frozen_of(hmm, ("startprob", "transmat", "exitprob", "transition_coef"))
    return build_topology(_n_states(hmm), _arcs(hmm), *starts, alpha_of(hmm), frozen)


def _structure(hmm: HMMDensity) -> Topology:
    """Return the topology, with any covariates; these need the state of a fit."""
    plain, scales = _topology(hmm), state_of(hmm).summary.covariates
    return plain if scales is None else Covariates.on(plain, scales)


def _columns_of(emission: Emission, columns: Columns) -> list[int]:
    return sorted(columns.features + columns.currents * (not is_of_frames(emission)))


def _placed(hmm: HMMDensity, emissions: list[Emission]) -> list[Emission]:
    """Return copies of the emissions that know their columns."""
    state = state_of(hmm)
    columns = traits_of(hmm).columns(state.schema.column_names)
    return [
        of_columns(each, state, _columns_of(each, columns), state.summary)
        for each in emissions
    ]


def _schema_of_features(hmm: HMMDensity) -> DataSchema:
    schema = state_of(hmm).schema
    return schema.of_columns(traits_of(hmm).columns(schema.column_names).features)


def _fitted_emissions(hmm: HMMDensity) -> list[Emission]:
    """Return `emissions_`; those that a user has set get the HMM's alphabets."""
    emissions = [_as_emission(each) for each in hmm.emissions_]
    if not state_of(hmm).schema.alphabets:
        return emissions
    schema = _schema_of_features(hmm)
    return [in_alphabets(each, schema) for each in emissions]


def _fitted_start(hmm: HMMDensity) -> Array:
    """Return the fitted start; a stationary one follows `transmat_` as it is."""
    chain = fitted(hmm).params.chain
    return chain.collapse(chain.start)


def _as_emission(density: object) -> Emission:
    if not isinstance(density, Emission):
        raise TypeError(
            f"{type(density).__name__} cannot be an emission. Use one of this "
            "library's frame densities, or derive one from FrameDensity."
        )
    return density
