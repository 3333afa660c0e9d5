"""The public methods that all densities share, and the docs of their arguments."""

from __future__ import annotations

import warnings
from dataclasses import replace
from textwrap import indent
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.fit_arguments import (
    matter_to_partial_fit,
    matter_to_warm_start,
    record,
    require_unchanged,
)
from skdiffusion._densities.base.fitted import fitted
from skdiffusion._densities.base.fitting import (
    fit_afresh,
    fit_further,
    measure,
    update,
    widened,
)
from skdiffusion._densities.base.hooks import Trainable, Traits, check
from skdiffusion._input.arguments import Seed, check_number
from skdiffusion._input.bags import require_unweighted, scatter
from skdiffusion._input.containers import is_pandas
from skdiffusion._input.forms import SequencesLike, is_bag, is_table, sequences_in
from skdiffusion._input.layout import check_table
from skdiffusion._input.schema import DataSchema

Class = TypeVar("Class", bound=type)

_PARAMETERS = """\
max_iter : int, default=1000
    The most iterations. With 0, the model stays at its start values.
tol : float or "auto", default="auto"
    With "auto", training stops when the rate at which the gains shrink shows that
    little is left to gain, and slow EM is accelerated. With a number, it stops when
    an iteration gains less than this in the objective, per frame. With 0 it runs
    exactly `max_iter` iterations.
n_iter_no_change : int, default=5
    How many iterations are judged together, with ``tol="auto"`` or a noisy
    objective, and how many `early_stopping` waits for a better held-out score.
n_init : int, default=1
    The number of restarts, of which the best is kept.
warm_start : bool, default=False
    Whether `fit` goes on from the fitted parameters.
learning_rate : float, default=0.05
    The first step size of ``solver="gradient"``, in units of the model's noise.
batch_size : int, default=32
    The number of sequences in one step of ``solver="gradient"``.
criterion : callable, default=None
    What a gradient solver maximises in place of the summed log-likelihood.
    ``criterion(log_likelihoods, sample_weight)`` gets one entry for each training
    sequence, and returns a number and its derivative for each log-likelihood.
early_stopping : bool, default=False
    Whether to keep the parameters that score best on held-out sequences.
validation_fraction : float, default=None
    The share of the sequences that is held out and scored after each iteration.
    None means none, or 0.1 with `early_stopping`.
callback : callable, default=None
    Called after each iteration with a copy of the estimator as fitted so far.
    Training ends if it returns true.
random_state : int, RandomState instance or None, default=None
    Fixes the start, the batches and all Monte Carlo noise.
n_jobs : int, default=None
    The number of threads. It does not change any result.
verbose : int, default=0
    Whether to show a progress bar over the iterations of each start."""

_ATTRIBUTES = """\
history_ : ndarray of shape (n_iter,)
    The objective after each iteration: the log-likelihood plus the log prior,
    divided by the total weight of the sequences.
validation_history_ : ndarray of shape (n_iter,) or (0,)
    The `score` of the held-out sequences after each iteration.
n_iter_ : int
    The number of iterations of the best restart.
converged_ : bool
    Whether `tol` or `early_stopping` ended it.
n_features_in_ : int
    The number of columns of each sequence.
feature_names_in_ : ndarray of shape (n_columns,)
    Their names, if the sequences were DataFrames."""


def with_training_docs(cls: Class) -> Class:
    """Fill in ``{training_parameters}`` and ``{training_attributes}``."""
    doc = cls.__doc__ or ""
    for name, text in ("parameters", _PARAMETERS), ("attributes", _ATTRIBUTES):
        mark = f"{{training_{name}}}"
        margin = doc.partition(mark)[0].rpartition("\n")[2]
        doc = doc.replace(margin + mark, indent(text, margin))
    cls.__doc__ = doc
    return cls


class BaseDensity(Trainable):
    """A density over sequences. A subclass adds arguments, and builds a core model."""

    def fit(
        self, X: SequencesLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn the density.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences. NaN marks a missing entry.
        y : ignored
            There for pipelines.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts. Weights whose mean is below one are scaled
            up to a mean of one, so that the prior does not swamp them.

        Returns
        -------
        self : estimator
            Fitted; or, if an error is raised, as it was before.
        """
        check(self)
        if resume := self.warm_start and hasattr(self, "n_iter_"):
            require_unchanged(self, self._state.arguments, matter_to_warm_start)
        traits = self._get_traits()
        schema, data = self._read(
            X, sample_weight, traits, reset=not resume, training=True
        )
        if not resume and traits.is_of_time:
            check_table(X, data, y, needs_y=True)
        if resume:
            result, exhausted = fit_further(widened(self, schema), data)
        else:
            summary = measure(self, schema, data, np.zeros(len(data), dtype=np.intp))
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
        y : ignored
            There for pipelines.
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
        check(self)
        require_unchanged(self, self._state.arguments, matter_to_partial_fit)
        schema, data = self._read(X, sample_weight, self._get_traits(), training=True)
        self.__dict__ = update(widened(self, schema), data, past_weight).__dict__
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
        return handle.score(self._read(X, None, handle.traits)[1])

    def score(
        self, X: SequencesLike, y: object = None, sample_weight: ArrayLike | None = None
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
        handle = fitted(self)
        _, data = self._read(X, sample_weight, handle.traits)
        return float(np.average(handle.score(data), weights=data.weights))

    def score_frames(self, X: SequencesLike) -> list[Array]:
        """Return the log density of each frame, given the frames before it.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        list of ndarray of shape (n_frames,)
            One for each sequence. It sums to its score, within any Monte Carlo error.
        """
        handle = fitted(self)
        data = handle.read(X)
        return data.split(np.concatenate(handle.map(handle.model.score_frames, data)))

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
        handle = fitted(self)
        data = handle.read(X)
        frames = data.frames.copy()
        frames[:, handle.columns.features] = np.vstack(
            handle.map(handle.model.impute, data)
        )
        filled = data.split(handle.state.schema.fill(X, data, frames))
        if is_table(X):
            return filled
        return [_like(*pair) for pair in zip(sequences_in(X), filled, strict=True)]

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

    def aic(self, X: SequencesLike) -> float:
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
        handle = fitted(self)
        n_parameters = handle.model.n_parameters(handle.params)
        return float(2 * (n_parameters - self.score_samples(X).sum()))

    def bic(self, X: SequencesLike) -> float:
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
        handle = fitted(self)
        data = handle.read(X)
        penalty = handle.model.n_parameters(handle.params) * np.log(len(data.frames))
        return float(penalty - 2 * handle.score(data).sum())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_state" in state and not self._state.arguments:  # formats 1 and 2 have none
            self._state = replace(self._state, arguments=record(self))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags

    def _read(
        self,
        X: SequencesLike,
        sample_weight: ArrayLike | None,
        traits: Traits,
        *,
        reset: bool = False,
        training: bool = False,
    ) -> tuple[DataSchema, Sequences]:
        """Read X, which may be a Dask bag.

        With `reset` the schema is new; in other `training`, it takes in new symbols.
        """
        timed = traits.timing if reset else traits.is_timed
        symbols = traits.symbol_columns
        if not reset:
            check_is_fitted(self)
            if not (training and self._state.schema.alphabets):
                symbols = None

        def read(X: SequencesLike) -> tuple[DataSchema, Sequences]:
            if reset:
                return DataSchema.learn(
                    self, X, timed=timed, symbols=symbols, sample_weight=sample_weight
                )
            schema = self._state.schema
            schema = schema.widened(X, sample_weight) if training else schema
            return schema, schema.read(X, timed=timed)

        if is_bag(X):
            require_unweighted(sample_weight)
            return scatter(X, lambda x: read(x)[0], timed=timed, symbols=symbols)
        schema, data = read(X)
        schema.check_form(X, of_time=traits.is_of_time)
        return schema, schema.counted(data, sample_weight)


def _like(item: Any, frames: Array) -> ArrayLike:
    """Give frames the labels of the pandas object that they came from."""
    if not is_pandas(item):
        return frames
    if item.ndim == 1:
        result = type(item)(frames[:, 0], index=item.index, name=item.name)
    else:
        result = type(item)(frames, index=item.index, columns=item.columns)
    return result.infer_objects() if frames.dtype == object else result
