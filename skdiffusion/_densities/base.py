"""What all densities share: the way from X to a core model and back."""

from __future__ import annotations

import copy
import warnings
from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.mean_paths import pair_covariance
from skdiffusion._core.model import Attributes, Model, Statistics, add, scaled
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.threads import map_chunks
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary, summarise
from skdiffusion._input.arguments import check_integer, check_number, check_option
from skdiffusion._input.bags import Scattered, portable, scatter
from skdiffusion._input.columns import Columns
from skdiffusion._input.validation import (
    check_constant,
    check_observed,
    check_sequences,
    is_bag,
    is_pandas,
    is_table,
    weighted,
)
from skdiffusion._persistence import StoredEstimator, draft_of
from skdiffusion._training.loop import Run, TrainingSettings, check_settings, train
from skdiffusion._training.solvers import Iterate, Problem

DEFAULT_ALPHA = 0.1
_SEEN_IN_FIT = (
    "n_features_in_",
    "feature_names_in_",
    "_column_labels",
    "_usual_gap",
    "_fitted_on_table",
)


def draw_seed(random_state: Any) -> int:
    """Turn any `random_state` into one integer."""
    return int(check_random_state(random_state).randint(2**31 - 1))


def read(
    estimator: Any, X: Any, *, reset: bool, timed: bool, of_time: bool
) -> Sequences:
    """Validate X, and warn if a plain table may have been meant as one sequence."""
    data = check_sequences(estimator, X, reset=reset, timed=timed)
    table = is_table(X)
    if reset:
        estimator._fitted_on_table = table
    if table and (of_time if reset else not estimator._fitted_on_table):
        warnings.warn(
            f"X is a plain table, so its {len(data)} rows are taken as sequences of "
            "one frame each; for one sequence pass `[X]`.",
            UserWarning,
            stacklevel=4,
        )
    return data


def copy_features(source: Any, target: Any) -> None:
    """Let an inner estimator expect the columns that an outer one has seen."""
    for name in _SEEN_IN_FIT:
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


@dataclass(kw_only=True, repr=False, eq=False)
class BaseDensity(TrainingSettings, DensityMixin, StoredEstimator, metaclass=ABCMeta):
    """A density over sequences.

    A subclass builds a core `Model` from its arguments, and translates between that
    model's parameters and its own fitted attributes. Those attributes are the only
    copy of the parameters, so every method sees a change that is made to them.
    """

    __slots__ = ("_latest",)  # for `_loaded`; a slot is neither copied nor stored

    _solvers: ClassVar[tuple[str, ...]] = ("em", "viterbi", "gradient")
    _is_of_time: ClassVar[bool] = False

    def fit(
        self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn the density.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences. NaN marks a missing entry.
        y : ignored
            There for pipelines.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts.

        Returns
        -------
        self : estimator
            Fitted; or, if an error is raised, as it was before.
        """
        with draft_of(self) as draft:
            draft._check_params()
            resume = self.warm_start and self._is_fitted
            data = draft._read_weighted(X, sample_weight, reset=not resume)
            if draft._fit(data, resume=resume):
                warnings.warn(
                    f"{type(self).__name__} did not converge in {self.max_iter} "
                    "iterations. Raise max_iter or tol.",
                    ConvergenceWarning,
                    stacklevel=2,
                )
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        past_weight: float = 1.0,
    ) -> Self:
        """Learn from more sequences, without the earlier ones.

        The first call is `fit`, and fixes the scale of the priors. Each later one adds
        the statistics of X to those of the past, and takes one step of EM.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The new sequences.
        y : ignored
            There for pipelines.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts.
        past_weight : float, default=1.0
            Multiplies the weight of all that was seen before. Below one it forgets,
            which follows a drifting stream or adapts to a new subject.

        Returns
        -------
        self : estimator
            Updated.
        """
        check_number(past_weight, "past_weight")
        if not self._is_fitted:
            return self.fit(X, sample_weight=sample_weight)
        with draft_of(self) as draft:
            draft._check_params()
            draft._update(draft._read_weighted(X, sample_weight), past_weight)
        return self

    def score_samples(self, X: Any) -> Array:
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
        return self._score(self._read_weighted(X) if is_bag(X) else self._read(X))

    def score(
        self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the mean log density of the sequences.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.
        y : ignored
            There for pipelines.
        sample_weight : array-like of shape (n_sequences,), default=None
            The weights of the mean.

        Returns
        -------
        float
            The mean of `score_samples`.
        """
        data = self._read_weighted(X, sample_weight)
        return float(np.average(self._score(data), weights=data.weights))

    def score_frames(self, X: Any) -> list[Array]:
        """Return the log density of each frame, given the frames before it.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        list of ndarray of shape (n_frames,)
            One for each sequence, which sums to its score.
        """
        data = self._read(X)
        return data.split(np.concatenate(self._map("score_frames", data)))

    def impute(self, X: Any) -> list[Any]:
        """Fill in each missing entry from the rest of its sequence.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences, with NaN where an entry is missing.

        Returns
        -------
        list of ndarray or DataFrame
            Copies with the posterior mean, or the likeliest symbol, in place of NaN.
            pandas objects keep their labels.
        """
        data = self._read(X)
        frames = data.frames.copy()
        frames[:, self._columns().features] = np.vstack(self._map("impute", data))
        filled = data.split(frames)
        if is_table(X):
            return filled
        return [_like(item, own) for item, own in zip(X, filled, strict=True)]

    def sample(
        self,
        n_samples: int = 1,
        *,
        n_frames: ArrayLike | None = None,
        random_state: Any = None,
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
        lengths = self._lengths(n_samples, n_frames)
        blank = Sequences.from_lengths(
            np.full((lengths.sum(), self.n_features_in_), np.nan), lengths
        )
        model, params = self._loaded()
        frames = model.sample(params, blank, self._rng(random_state))
        return blank.split(frames)

    def aic(self, X: Any) -> float:
        """Return Akaike's information criterion; lower is better.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        float
            Twice the number of free parameters, less twice the log-likelihood.
        """
        return float(2 * (-self.score_samples(X).sum() + self._n_parameters()))

    def bic(self, X: Any) -> float:
        """Return the Bayesian information criterion; lower is better.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        float
            The number of free parameters times the logarithm of the number of
            frames, less twice the log-likelihood.
        """
        data = self._read(X)
        penalty = self._n_parameters() * np.log(len(data.frames))
        return float(penalty - 2 * self._score(data).sum())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags

    # What a subclass provides.

    @abstractmethod
    def _model(self) -> Any:
        """Build the core model, from the arguments and the summary of the data."""

    @abstractmethod
    def _store(self, model: Any, params: Any) -> None:
        """Set the fitted attributes."""

    @abstractmethod
    def _load(self, model: Any) -> Any:
        """Read the parameters from the fitted attributes."""

    @abstractmethod
    def _sources(self) -> tuple[list[Any], list[Any]]:
        """Return all that `_model` reads, and the arrays that `_load` reads."""

    def _check_model_params(self) -> None:
        """Refuse arguments that are wrong whatever the data."""

    def _check_frames(self, data: Sequences, *, training: bool) -> None:
        """Refuse data that this density cannot describe."""

    def _columns_of(self, labels: list[str | None]) -> Columns:
        """Give each column of X its role."""
        return Columns(list(range(len(labels))), [])

    def _has_scale(self) -> bool:
        """Tell whether the model works in units that the first fit has fixed."""
        return True

    @property
    def _is_timed(self) -> bool:
        """Whether times are read from the sequences' index."""
        return False

    @property
    def _is_pooled(self) -> bool:
        """Whether a prior is centred on what the classes have in common."""
        return False

    # The steps of the public methods. A bank calls them with data that it validated.

    @property
    def _is_fitted(self) -> bool:
        return hasattr(self, "n_iter_")

    def _check_params(self) -> None:
        check_option(self.solver, "solver", self._solvers)
        check_settings(self)
        self._check_model_params()

    def _read(self, X: Any, *, reset: bool = False) -> Sequences:
        if not reset:
            check_is_fitted(self)
        return read(
            self, X, reset=reset, timed=self._is_timed, of_time=self._is_of_time
        )

    def _read_weighted(
        self, X: Any, sample_weight: ArrayLike | None = None, *, reset: bool = False
    ) -> Sequences:
        """Read X, which may be a Dask bag."""
        if not is_bag(X):
            return weighted(self._read(X, reset=reset), sample_weight)
        if sample_weight is not None:
            raise ValueError("A Dask bag takes no sample_weight.")
        if reset:
            self._fitted_on_table = False
        else:
            check_is_fitted(self)
        return scatter(self, X, reset=reset, timed=self._is_timed)

    def _labels(self) -> list[str | None]:
        return list(getattr(self, "feature_names_in_", [None] * self.n_features_in_))

    def _columns(self) -> Columns:
        return self._columns_of(self._labels())

    def _separate(self, data: Sequences, *, training: bool = False) -> Sequences:
        if isinstance(data, Scattered):
            return data.transformed(
                partial(portable(self)._separate, training=training)
            )
        data = self._columns().separate(data)
        self._check_frames(data, training=training)
        return data

    def _summarise(self, data: Sequences, codes: Array | None = None) -> Summary:
        """Measure the data; `codes` number the classes of a bank's sequences."""
        data = self._separate(data, training=True)
        summary = summarise(data)
        check_observed(self, summary.maxima, self._columns().features)
        if not self._is_pooled:
            return summary
        codes = np.zeros(len(data), dtype=np.intp) if codes is None else codes
        return summary._replace(pairs=pair_covariance(data, summary, codes))

    def _fit(
        self, data: Sequences, *, summary: Summary | None = None, resume: bool = False
    ) -> bool:
        """Train in place, on any pooled `summary`; tell if `max_iter` ended it."""
        if not resume:
            self._scale: dict[str, Any] = (summary or self._summarise(data))._asdict()
            self._seed = draw_seed(self.random_state)
        self._scale = self._scale | {"n_frames": data.n_frames}
        data, model = self._separate(data, training=True), self._model()
        if resume:
            self._check_still_constant(data)

        def report(run: Run) -> bool | None:
            if self.callback is None:
                return False
            return self.callback(copy.copy(self)._keep(model, run))

        start = self._load(model) if resume else None
        run = train(self, model, data, self._seed, start, report)
        self._keep(model, run)
        return run.exhausted

    def _update(self, data: Sequences, past_weight: float) -> None:
        """Add the statistics of more data, and maximise once."""
        if self.criterion is not None:
            raise ValueError(
                "partial_fit takes steps of EM, which follow no criterion."
            )
        past = scaled(self._statistics, past_weight)
        n_frames = past_weight * self._scale["n_frames"] + data.n_frames
        self._scale = self._scale | {"n_frames": n_frames}
        if len(data) == 0:  # a bank's batch need not hold every class
            self._statistics: Statistics = past
            return
        data, model = self._separate(data, training=True), self._model()
        self._check_still_constant(data)
        draw = draw_seed(self._seed) + self.n_iter_
        new = Problem(model, data, self.n_jobs).visit(self._load(model), draw)
        statistics = add(past, new.statistics)
        params = model.maximise(new.params, statistics)
        objective = Problem(model, data, self.n_jobs).visit(params, draw).objective
        history = [*self.history_, objective / data.weights.sum()]
        self._keep(model, Run(Iterate(params, objective, statistics), history))

    def _keep(self, model: Model, run: Run) -> Self:
        self.history_ = np.array(run.history)
        self.validation_history_ = np.array(run.validation_history)
        self.n_iter_, self.converged_ = len(run.history), run.converged
        self._statistics = run.kept.statistics
        self._store(model, run.kept.params)
        return self

    def _check_still_constant(self, data: Sequences) -> None:
        summary = self._summary
        if summary.varies.all() or not self._has_scale():
            return
        center, slack = summary.center, 1e-12 * np.abs(summary.center)
        moves = data.map(lambda chunk: (np.abs(chunk.frames - center) > slack).any(0))
        moved = np.any(list(moves), axis=0) & ~summary.varies
        check_constant(self, moved, self._columns().features)

    @property
    def _summary(self) -> Summary:
        return Summary(**self._scale)

    def _alpha(self, inherited: float = DEFAULT_ALPHA) -> float:
        if self.alpha is None:
            return inherited
        check_number(self.alpha, "alpha")
        return float(self.alpha)

    def _frozen(self, names: tuple[str, ...]) -> frozenset[str]:
        frozen = [self.frozen] if isinstance(self.frozen, str) else self.frozen or ()
        for name in frozen:
            check_option(name, "Each name in frozen", names)
        return frozenset(frozen)

    def _set_attributes(self, attributes: Attributes) -> None:
        for name, values in attributes.items():
            setattr(self, f"{name}_", np.array(values))

    def _get_attributes(self, names: Any) -> Attributes:
        return {name: np.asarray(getattr(self, f"{name}_")) for name in names}

    def _loaded(self) -> tuple[Any, Any]:
        """Return the model and its parameters, built anew if any attribute changed."""
        settings, values = self._sources()
        contents = [np.asarray(value).tobytes() for value in values]
        sources, latest = settings + values, getattr(self, "_latest", None)
        if not (latest and latest[0] == contents and _are_same(latest[1], sources)):
            model = self._model()
            self._latest = latest = contents, sources, (model, self._load(model))
        return latest[2]

    def _map(self, method: str, data: Sequences, *args: Any) -> list[Any]:
        """Call a method of the core model on each chunk."""
        model, params = self._loaded()
        function: Callable[..., Any] = getattr(model, method)
        chunks = model.chunks(self._separate(data))
        return list(
            map_chunks(lambda own: function(params, own, *args), chunks, self.n_jobs)
        )

    def _score(self, data: Sequences) -> Array:
        if isinstance(data, Scattered):
            return np.concatenate(data.map_parts(portable(self)._score))
        return np.concatenate(self._map("score", data))

    def _n_parameters(self) -> int:
        model, params = self._loaded()
        return int(model.n_parameters(params))

    def _rng(self, random_state: Any) -> np.random.Generator:
        own = self.random_state if random_state is None else random_state
        return np.random.default_rng(draw_seed(own))

    def _lengths(self, n_samples: int, n_frames: ArrayLike | None) -> Array:
        check_is_fitted(self)
        check_integer(n_samples, "n_samples", minimum=1)
        lengths = np.asarray(
            round(self._summary.length) if n_frames is None else n_frames
        )
        if (
            lengths.dtype.kind not in "iu"
            or lengths.shape not in ((), (n_samples,))
            or (lengths < 1).any()
        ):
            raise ValueError(
                "n_frames must be a positive integer, or one for each sample; got "
                f"{n_frames!r}."
            )
        n_values = n_samples * lengths.mean() * self.n_features_in_
        require_memory(4 * n_values, "A sample of this size")
        return np.broadcast_to(lengths, n_samples)


def _are_same(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


def _like(item: Any, frames: Array) -> Any:
    """Give frames the labels of the pandas object that they came from."""
    if not is_pandas(item):
        return frames
    if item.ndim == 1:
        return type(item)(frames[:, 0], index=item.index, name=item.name)
    return type(item)(frames, index=item.index, columns=item.columns)
