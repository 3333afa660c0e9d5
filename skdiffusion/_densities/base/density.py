"""The base class of all densities: an estimator around a core model.

A subclass adds arguments. Its `_build_model` makes a core `Model` of them, and `_load`
and `_store` convert that model's parameters from and to the fitted attributes. Those
are the only copy of the parameters, so every method sees a change that is made to them.

Other code, such as a bank or an enclosing HMM, calls the functions at the end of this
file and of `emission`, and never a private method. None of them changes a density.
"""

from __future__ import annotations

import copy
import warnings
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.mean_paths import pair_covariance
from skdiffusion._core.model import Model, Params, Statistics, add, branch, scaled
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary, summarise, summarise_robustly
from skdiffusion._densities.base import arguments
from skdiffusion._densities.base.fitted import FitState, Fitted, Handle, Snapshot
from skdiffusion._densities.base.labelled import labelled, like
from skdiffusion._densities.base.report import Reporting
from skdiffusion._input.arguments import Seed, check_number, check_option, draw_seed
from skdiffusion._input.columns import Traits
from skdiffusion._input.containers import Labelled
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema
from skdiffusion._migrations import State
from skdiffusion._persistence import StoredEstimator
from skdiffusion._training.loop import Run, TrainingSettings, check_settings, train
from skdiffusion._training.solvers import Iterate, Problem

Density = TypeVar("Density", bound="BaseDensity")


@dataclass(kw_only=True, repr=False, eq=False)
class BaseDensity(TrainingSettings, Reporting, DensityMixin, StoredEstimator):
    """A density over sequences."""

    __slots__ = ("_memo",)  # a slot is neither copied nor stored
    _solvers: ClassVar[tuple[str, ...]] = ("em", "viterbi", "gradient")

    if TYPE_CHECKING:  # fitted, and so not fields of the dataclass
        _memo: tuple[Snapshot, Handle] = field(init=False)
        _state: FitState = field(init=False)

    def fit(
        self, X: SequencesLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn the density.

        {takes_sequences_with_gaps}
        {ignored_y}
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts. Weights whose mean is below one are scaled
            up to a mean of one, so that the prior does not swamp them.

        {returns_fitted}
        """
        self._check_arguments()
        if self.warm_start and hasattr(self, "n_iter_"):
            self._check_warm_start()
            draft, data = self._read_more(X, sample_weight)
            state = state_of(draft).with_n_frames(data.n_frames)
            result, exhausted = _trained(draft, state, data, resume=True)
        else:
            schema, data = DataSchema.learn(
                self,
                X,
                self._get_traits(),
                y=y,
                needs_y=True,
                sample_weight=sample_weight,
                takes_bag=True,
            )
            data = schema.counted(data, sample_weight)
            codes = np.zeros(len(data), dtype=np.intp)
            summary = measure(self, schema, data, codes, is_shared=False)
            result, exhausted = fit_afresh(self, schema, summary, data)
        if exhausted:
            warnings.warn(
                f"{type(self).__name__} did not converge in {self.max_iter} "
                "iterations. Raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=2,
            )
        self.__dict__ = result.__dict__
        return self

    def partial_fit(
        self,
        X: SequencesLike,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        *,
        past_weight: float = 1.0,
    ) -> Self:
        """Learn from more sequences, without the earlier ones.

        The first call is `fit`, and fixes the scale of the priors. Each later one adds
        the statistics of X to those of the past, and takes one step of EM. New
        symbols join their alphabets.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The new sequences.
        {ignored_y}
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts, on the scale of the first call's weights.
        past_weight : float, default=1.0
            Multiplies the weight of all that was seen before. Below one it forgets,
            which follows a drifting stream or adapts to a new subject.

        Returns
        -------
        self : estimator
            Updated.
        """
        check_number(past_weight, "past_weight")
        if not hasattr(self, "n_iter_"):
            return self.fit(X, y, sample_weight)
        self._check_arguments()
        changed = arguments.changes(self, self._state.arguments)
        changed = [name for name in changed if not arguments.is_constraint(name)]
        arguments.refuse_changes(self, changed)
        self.__dict__ = update(*self._read_more(X, sample_weight), past_weight).__dict__
        return self

    def score_samples(self, X: SequencesLike) -> Array:
        """Return the log density of each whole sequence, in the units of X.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences. Missing entries are marginalised.

        Returns
        -------
        ndarray of shape (n_sequences,)
            The log densities.
        """
        handle = fitted(self)
        return handle.score(handle.read(X, takes_bag=True))

    def score(
        self, X: SequencesLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the mean log density of the sequences.

        {takes_sequences}
        {ignored_y}
        sample_weight : array-like of shape (n_sequences,), default=None
            The weights of the mean.

        Returns
        -------
        float
            The mean of `score_samples`.
        """
        handle = fitted(self)
        data = self._state.schema.counted(handle.read(X, takes_bag=True), sample_weight)
        return float(np.average(handle.score(data), weights=data.weights))

    def score_frames(self, X: SequencesLike) -> list[Array]:
        """Return the log density of each frame, given the frames before it.

        {takes_sequences}

        Returns
        -------
        list of ndarray of shape (n_frames,)
            One for each sequence. It sums to its score, within any Monte Carlo error.
            That of a pandas object also has its ``index``, and ``to_frame()``.
        """
        handle = fitted(self)
        data = handle.read(X)
        scores = np.concatenate(handle.map(handle.model.score_frames, data))
        return labelled(handle, X, data.split(scores), "log_density")

    def impute(self, X: SequencesLike) -> list[Array | Labelled]:
        """Fill in each missing entry from the rest of its sequence.

        {takes_sequences_with_gaps}

        Returns
        -------
        list of ndarray or DataFrame
            Copies with the posterior mean, or the likeliest symbol, in place of NaN.
            pandas objects keep their labels.
        """
        handle = fitted(self)
        data = handle.read(X)
        frames = data.frames.copy()
        frames[:, handle.columns.features] = np.vstack(
            handle.map(handle.model.impute, data)
        )
        return like(X, data.split(handle.state.schema.fill(X, data, frames)))

    def sample(
        self,
        n_samples: int = 1,
        *,
        n_frames: ArrayLike | None = None,
        random_state: Seed = None,
    ) -> list[Array]:
        """Draw sequences.

        Parameters
        ----------
        n_samples : int, default=1
            The number of sequences.
        n_frames : int or array-like of shape (n_samples,), default=None
            Their lengths. None means the mean length of the training sequences.
        random_state : int, RandomState instance or None, default=None
            Fixes the draw. None means the estimator's own `random_state`.

        Returns
        -------
        list of ndarray of shape (n_frames, n_features)
            The sequences.
        """
        handle = fitted(self)
        lengths = handle.lengths(n_samples, n_frames)
        blank = Sequences.from_lengths(
            np.full((lengths.sum(), self.n_features_in_), np.nan), lengths
        )
        frames = handle.model.sample(handle.params, blank, handle.rng(random_state))
        return blank.split(handle.state.schema.decode(frames))

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        if "_state" in state and not self._state.arguments:  # formats 1 and 2 have none
            self._state = replace(self._state, arguments=arguments.record(self))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags

    # What a subclass defines, or may extend.

    @abstractmethod
    def _build_model(self) -> Model[Any]:
        """Build the core model, from the arguments and the `FitState`."""

    @abstractmethod
    def _load(self, model: Any) -> Any:
        """Return that model's parameters, from attributes that a user may have set."""

    @abstractmethod
    def _store(self, model: Any, params: Any) -> None:
        """Set the fitted attributes from that model's parameters."""

    def _get_traits(self) -> Traits:
        return Traits()

    def _check_arguments(self) -> None:
        check_option(self.solver, "solver", self._solvers)
        check_settings(self)

    def _check_training(self, data: Sequences, *, takes_em_steps: bool) -> None:
        """Refuse a training that cannot work, on data that could be scored."""

    def _extend_summary(
        self, schema: DataSchema, summary: Summary, data: Sequences, codes: Array | None
    ) -> Summary:
        """Add what is chosen once, for all the classes of the data; see `measure`."""
        return summary

    def _in_order(self, model: Any, params: Params) -> Params:
        """Return the same density, with any interchangeable parts in a fixed order."""
        return params

    def _resume(
        self, model: Any, data: Sequences, past: Statistics | None
    ) -> tuple[Any, Statistics | None]:
        """Return the parameters and any past statistics that training goes on from."""
        return self._load(model), past

    def _widen_alphabets(self, before: Self, statistics: Statistics) -> Statistics:
        """Take over the attributes of a density whose alphabets are narrower.

        Returns the statistics of its family, which may be empty, in the new codes.
        """
        return statistics

    # What all densities do alike.

    def _handle(self) -> Handle:
        """Keep the latest handle: to build one takes longer than a short score."""
        memo: tuple[Snapshot, Handle] | None = getattr(self, "_memo", None)
        if memo and memo[0].holds(self):
            return memo[1]
        check_is_fitted(self, "n_iter_")
        state = self._state
        arguments.refuse_changes(self, arguments.changes(self, state.arguments))
        own = copied(self)  # which a later fit does not reach
        model, traits = self._build_model(), traits_of(own)
        handle = Fitted(
            model,
            self._load(model),
            traits.columns(state.schema.column_names),
            state,
            traits,
            self.n_jobs,
            self.random_state,
            partial(_with_params, own, model),
        )
        self._memo = Snapshot(self), handle
        return handle

    def _check_warm_start(self) -> None:
        """Name the changed arguments under which the fitted attributes are no start."""
        changed = arguments.changes(self, self._state.arguments)
        arguments.refuse_changes(self, list(filter(arguments.is_structure, changed)))
        if changed:
            model = self._build_model()
            try:
                # Arrays of the wrong shape may load, but do not come back.
                _with_params(self, model, self._load(model))
            except ValueError:
                arguments.refuse_changes(self, changed)

    def _read_more(
        self, X: SequencesLike, sample_weight: ArrayLike | None
    ) -> tuple[Self, Sequences]:
        """Read more training data; also return the density with any new symbols."""
        schema = self._state.schema.widened(X, sample_weight)
        data = schema.read(X, self._get_traits(), takes_bag=True)
        return widened(self, schema), schema.counted(data, sample_weight)

    def _train(self, data: Sequences, resume: bool, past: Statistics | None) -> bool:
        """Train this copy in place, and tell whether `max_iter` ended the training.

        With `past` statistics, it takes one step of EM on those and the data's.
        """
        is_em = past is not None or (self.solver == "em" and self.max_iter > 0)
        self._check_training(data, takes_em_steps=is_em)
        columns = self._get_traits().columns(self._state.schema.column_names)
        data = columns.separate(data)
        if resume:
            self._state.require_same_scale(columns, data)
        model, seed = self._build_model(), self._state.seed
        start, past = self._resume(model, data, past) if resume else (None, past)
        if past is None:
            run = train(self, model, data, seed, start, partial(self._report, model))
            params = run.kept.params
            if not resume and (ordered := self._in_order(model, params)) is not params:
                run.kept = Problem(model, data, self.n_jobs).visit(ordered, 0)
        else:
            problem = Problem(model, data, self.n_jobs)
            draw = draw_seed(seed) + self.n_iter_
            statistics = add(past, problem.visit(start, draw).statistics)
            params = model.maximise(start, statistics)
            objective = problem.visit(params, draw).objective
            history = [*self.history_, objective / data.weights.sum()]
            run = Run(Iterate(params, objective, statistics), history)
        self._store_run(model, run)
        return run.exhausted

    def _report(self, model: Model[Params], run: Run[Params]) -> bool | None:
        """Hand the density, as trained so far, to any callback."""
        if self.callback is None:
            return None
        self._store_run(model, run)
        # As it would be stored, and so without what a pipeline has hung on it for now.
        checkpoint = object.__new__(type(self))
        checkpoint.__setstate__(self.__getstate__())
        return self.callback(checkpoint)

    def _store_run(self, model: Model[Params], run: Run[Params]) -> None:
        statistics, record = run.kept.statistics, arguments.record(self)
        self._state = replace(self._state, statistics=statistics, arguments=record)
        self.history_: Array = np.array(run.history)
        self.validation_history_: Array = np.array(run.validation_history)
        self.n_iter_: int = len(run.history)
        self.converged_: bool = run.converged
        self._store(model, run.kept.params)


def check(density: BaseDensity) -> None:
    """Refuse any argument that is wrong whatever the data."""
    density._check_arguments()


def traits_of(density: BaseDensity) -> Traits:
    """Return the traits of a density whose arguments have been checked."""
    return density._get_traits()


def state_of(density: BaseDensity) -> FitState:
    """Return the private state of a fitted density."""
    return density._state


def fitted(density: BaseDensity) -> Handle:
    """Return the handle of a fitted density, as its attributes are now."""
    return density._handle()


def copied(density: Density, state: FitState | None = None) -> Density:
    """Return a shallow copy, with any new state."""
    result = copy.copy(density)
    if state is not None:
        result._state = replace(state, schema=state.schema.describe(result))
    return result


def measure(
    density: BaseDensity,
    schema: DataSchema,
    data: Sequences,
    codes: Array | None = None,
    *,
    is_shared: bool = True,
) -> Summary:
    """Return the scale of the data, and the choices that all its classes share.

    `codes` number those classes; None means that they are not known.
    """
    traits = traits_of(density)
    columns = traits.columns(schema.column_names)
    data = columns.separate(data)
    # The pooled prior is meant to be as wide as all the data.
    summary = summarise(data) if traits.is_pooled else summarise_robustly(data)
    schema.require_observed(summary.maxima, columns.features)
    if traits.is_pooled:
        classes = np.zeros(len(data), dtype=np.intp) if codes is None else codes
        summary = summary._replace(pairs=pair_covariance(data, summary, classes))
    n_sequences = np.inf if is_shared else float(data.weights.sum())
    summary = summary._replace(is_shared=is_shared, n_sequences=n_sequences)
    return density._extend_summary(schema, summary, data, codes)


def fit_afresh(
    density: Density, schema: DataSchema, summary: Summary, data: Sequences
) -> tuple[Density, bool]:
    """Train a copy from the start; also tell whether `max_iter` ended the training."""
    columns = traits_of(density).columns(schema.column_names)
    schema = replace(schema, optional=columns.state)
    state = FitState(schema, summary, draw_seed(density.random_state))
    return _trained(density, state.with_n_frames(data.n_frames), data, resume=False)


def update(density: Density, data: Sequences, past_weight: float) -> Density:
    """Return a copy that has added the statistics of more data, and maximised once."""
    if density.criterion is not None:
        raise ValueError("partial_fit takes steps of EM, which follow no criterion.")
    state = state_of(density)
    state = state.with_n_frames(past_weight * state.summary.n_frames + data.n_frames)
    past = scaled(state.statistics, past_weight)
    if len(data) == 0:  # a bank's batch need not hold every class
        return copied(density, replace(state, statistics=past))
    return _trained(density, state, data, resume=True, past=past)[0]


def widened(density: Density, schema: DataSchema) -> Density:
    """Return a fitted density with the wider alphabets of another schema."""
    state = state_of(density)
    if schema is state.schema:
        return density
    past = state.statistics
    draft, inner = in_schema(density, schema, branch(past, "emission") if past else {})
    statistics: Statistics = {**past, "emission": inner} if past else {}
    summary = widened_summary(density, schema, state.summary)
    state = replace(state_of(draft), summary=summary, statistics=statistics)
    return copied(draft, state)


def widened_summary(density: Density, schema: DataSchema, summary: Summary) -> Summary:
    """Let the largest code of each feature follow its alphabet."""
    maxima = summary.maxima.copy()
    features = traits_of(density).columns(schema.column_names).features
    for place, column in enumerate(features):
        if column in schema.alphabets:
            maxima[place] = len(schema.alphabets[column]) - 1
    return summary._replace(maxima=maxima)


def in_schema(
    density: Density, schema: DataSchema, statistics: Statistics
) -> tuple[Density, Statistics]:
    """Return a fitted density and its family's statistics, in wider alphabets."""
    result = copied(density, replace(state_of(density), schema=schema))
    return result, result._widen_alphabets(density, statistics)


def _trained(
    density: Density,
    state: FitState,
    data: Sequences,
    *,
    resume: bool,
    past: Statistics | None = None,
) -> tuple[Density, bool]:
    """Train a copy, so that an error or an interrupt leaves nothing to undo."""
    draft = copied(density, state)
    return draft, draft._train(data, resume, past)


def _with_params(density: Density, model: Model[Params], params: Params) -> Density:
    result = copied(density)
    result._store(model, params)
    return result
