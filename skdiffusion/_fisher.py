"""From sequences to a table, by the gradient of a density's log-likelihood."""

from __future__ import annotations

import warnings
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaning
from skdiffusion._core.fisher.gradients import GradientScores
from skdiffusion._core.fisher.patches import PatchScores, with_static
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import (
    BaseDensity,
    fit_afresh,
    fitted,
    measure,
    traits_of,
)
from skdiffusion._densities.base.emission import check_inner, inherit_tags, is_of_frames
from skdiffusion._input import bags
from skdiffusion._input.arguments import Seed, check_dt, draw_seed
from skdiffusion._input.columns import Traits
from skdiffusion._input.faults import clean, learn_cleaning
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.targets import class_codes
from skdiffusion._persistence import StoredEstimator, stored_as
from skdiffusion._training import workers
from skdiffusion._training.progress import stage

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

stored_as("gradient scores")(GradientScores)


@dataclass(repr=False, eq=False)
class FisherScores(ClassNamePrefixFeaturesOutMixin, TransformerMixin, StoredEstimator):
    """Describe each sequence by how it would change a density of all sequences.

    The Fisher score of a sequence is the gradient of its log-likelihood. Its size does
    not depend on the sequence's length, so any estimator of tables can follow: a
    regression, a clustering, an embedding.

    Parameters
    ----------
    estimator : density, default=None
        One of this library's densities, of which a clone is fitted to all sequences.
        None means the recommended recipe, which takes raw sequences: Gaussian mixtures
        of short patches, at several scales of time. Features that never change within
        a sequence follow its scores, standardised.
    dt : float, "index" or "auto", default="auto"
        "index" makes the recipe read each sequence's times from its pandas index, and
        "auto" does if that holds unevenly spaced dates. Any number means that frames
        are evenly spaced.
    random_state : int, RandomState instance or None, default=None
        Overrides the seed of `estimator`, or that of the recipe, which is fixed.
    n_jobs : int, default=None
        The number of threads. It does not change any result.
    verbose : int, default=0
        Whether to show a progress bar for each stage of `fit` and `transform`.

    Attributes
    ----------
    estimator_ : density or None
        The fitted clone of `estimator`.
    {column_attributes}

    Examples
    --------
    >>> from skdiffusion import DiagonalGMMDensity, FisherScores
    >>> from skdiffusion.datasets import load_japanese_vowels
    >>> X, _ = load_japanese_vowels(return_X_y=True)
    >>> FisherScores(DiagonalGMMDensity(4), random_state=0).fit_transform(X).shape
    (640, 100)
    """

    estimator: BaseDensity | None = None
    _: KW_ONLY
    dt: float | str = "auto"
    random_state: Seed = None
    n_jobs: int | None = None
    verbose: int = 0

    estimator_: BaseDensity | None = field(init=False)
    _cleaning: Cleaning | None = field(init=False)
    _scores: GradientScores | PatchScores = field(init=False)

    def fit(
        self,
        X: SequencesLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Fit the density, and learn how to normalise its gradients.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences, or a Dask bag of them. NaN marks a missing entry.
        y : array-like of shape (n_sequences,), default=None
            Their classes, if any. The recipe's cleaning spares what marks a class, such
            as a spike; nothing else depends on them.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts.

        {returns_fitted}
        """
        check_dt(self.dt)
        check_inner(density := self.estimator, "gradients")
        if density is not None and self.dt not in ("auto", 1.0):
            raise ValueError(
                "dt belongs to the default recipe. With an estimator, set it on that."
            )
        traits = Traits.of_time(self.dt) if density is None else traits_of(density)
        schema, data = DataSchema.learn(
            self, X, traits, y=y, sample_weight=sample_weight, takes_bag=True
        )
        if self.estimator is None:
            codes, data = class_codes(y, data), schema.counted(data, sample_weight)
            self._fit_recipe(schema, data, codes[data.ids])
        else:
            data = schema.counted(data, sample_weight)
            self._fit_density(clone(self.estimator), schema, data)
        self._schema, self._is_timed = schema.describe(self), traits.is_timed
        return self

    def transform(self, X: SequencesLike) -> Array | DaskArray:
        """Return the normalised gradient of each sequence's log-likelihood.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences, or a Dask bag of them.

        Returns
        -------
        ndarray of shape (n_sequences, n_scores)
            Single precision from the recipe, whose scores are many; otherwise double.
            For a bag it is a Dask array, which is not yet computed.
        """
        check_is_fitted(self)
        traits = Traits(not is_of_frames(self.estimator_), self._is_timed)
        data = self._schema.read(X, traits, takes_bag=True)
        scores, n_scores = self._scores, self._n_features_out
        dtype = np.dtype(np.float32 if self.estimator_ is None else np.float64)
        # `table` does without `self`, so that a later fit does not reach a lazy one.
        if isinstance(scores, PatchScores):
            assert self._cleaning is not None
            cleaned = clean(self._schema, self._cleaning, data)
            data = cleaned.paths
            table = partial(_patch_table, scores, cleaned.static, n_jobs=self.n_jobs)
        else:
            assert self.estimator_ is not None
            handle = fitted(self.estimator_)
            data, core = handle.separate(data), (handle.model, handle.params)
            table = partial(scores.transform, *core, n_jobs=self.n_jobs)
        if isinstance(data, bags.Scattered):
            return data.table(table, n_scores, dtype)
        require_memory(
            len(data) * n_scores * dtype.itemsize / 8,
            f"The {n_scores} scores of {len(data)} sequences at once",
        )
        with stage(self.verbose, "scores"):
            return workers.by_rows(table, data, self.n_jobs)

    def __sklearn_tags__(self) -> Tags:
        tags = inherit_tags(super().__sklearn_tags__(), [self.estimator])
        if self.estimator is None:
            tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        n_static = 0 if self._cleaning is None else len(self._cleaning.static)
        return self._scores.n_scores + n_static

    def _fit_recipe(self, schema: DataSchema, data: Sequences, codes: Array) -> None:
        seed = draw_seed(0 if self.random_state is None else self.random_state)
        with stage(self.verbose, "mixtures of patches"):
            data, rows = bags.sample(data, np.zeros(len(data), dtype=int))
            cleaning, cleaned = learn_cleaning(schema, data, codes[rows])
            scores = PatchScores.learn(cleaned.paths, seed, self.n_jobs)
        self.estimator_, self._cleaning, self._scores = None, cleaning, scores

    def _fit_density(
        self, density: BaseDensity, schema: DataSchema, data: Sequences
    ) -> None:
        if self.random_state is not None:
            density.random_state = draw_seed(self.random_state)
        if self.n_jobs is not None:
            density.n_jobs = self.n_jobs
        density.verbose = density.verbose or self.verbose
        summary = measure(density, schema, data)
        density, exhausted = fit_afresh(density, schema, summary, data)
        if exhausted:
            warnings.warn(
                f"{type(density).__name__} did not converge. Raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=3,
            )
        handle = fitted(density)
        model, params, data = handle.model, handle.params, handle.separate(data)
        with stage(self.verbose, "scale of the scores"):
            scores = GradientScores.learn(model, params, data, self.n_jobs)
        self.estimator_, self._cleaning, self._scores = density, None, scores


def _patch_table(
    patches: PatchScores, static: Array, paths: Sequences, n_jobs: int | None
) -> Array:
    return with_static(patches.transform(paths, n_jobs), static[paths.ids])
