"""Clustering whole sequences: spectral clusters, and a mixture that starts from them.

The mixture is ``p(x) = sum_k weights[k] * p_k(x)``. Its E-step gives each sequence's
responsibilities. In the M-step each component takes one step of its own EM, on the
sequences weighted by them.
"""

from __future__ import annotations

import warnings
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp, softmax
from sklearn.base import ClusterMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaned, Cleaning
from skdiffusion._core.fisher import spectral
from skdiffusion._core.fisher.spectral import SpectralClusters
from skdiffusion._core.numerics.tables import indicators, log, normalise
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import (
    BaseDensity,
    fit_afresh,
    fitted,
    measure,
    traits_of,
    update,
)
from skdiffusion._densities.base.emission import check_inner, inherit_tags
from skdiffusion._densities.base.temporal import TemporalDensity
from skdiffusion._input.arguments import Seed, check_integer, draw_seed
from skdiffusion._input.columns import Traits
from skdiffusion._input.faults import clean, learn_cleaning
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import StoredEstimator, stored_as
from skdiffusion._training.loop import StoppingRule, TrainingSettings
from skdiffusion._training.progress import collect, progress, stage

stored_as("principal scores")(spectral.PrincipalScores)
stored_as("links")(spectral.Links)
stored_as("diffusion map")(spectral.DiffusionMap)
stored_as("spectral clusters")(spectral.SpectralClusters)

_NEGLIGIBLE = 1e-10  # a responsibility whose sequence is not worth an E-step


def _has_density(mixture: SequenceMixture) -> bool:
    if mixture.estimator is None:
        raise AttributeError("Only a mixture with an estimator has a likelihood.")
    return True


@dataclass(repr=False, eq=False)
class SequenceMixture(ClusterMixin, StoredEstimator):
    """Cluster whole sequences, without labels.

    With no estimator it takes raw sequences, and finds spectral clusters of their
    `FisherScores`. With one it is a mixture of that density, which EM trains from those
    clusters on.

    Parameters
    ----------
    estimator : density, default=None
        One of this library's densities, cloned for each component. Its `max_iter` and
        `tol` also end the mixture's EM. None means the recommended recipe.
    n_components : int, default=2
        The number of clusters.
    random_state : int, RandomState instance or None, default=None
        Overrides the seed of `estimator`, and that of the recipe, which is fixed.
    n_jobs : int, default=None
        The number of threads. It does not change any result.
    verbose : int, default=0
        Whether to show a progress bar for each stage of training.

    Attributes
    ----------
    labels_ : ndarray of shape (n_sequences,)
        The cluster of each training sequence.
    weights_ : ndarray of shape (n_components,)
        The share of each cluster.
    estimators_ : list of densities
        The fitted density of each component; empty in the recipe.
    n_iter_ : int
        The iterations of the mixture's EM; zero in the recipe.
    {column_attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from skdiffusion import SequenceMixture
    >>> X = [np.sin(pace * np.arange(n)) for pace in (0.2, 2) for n in range(40, 52)]
    >>> labels = SequenceMixture(n_components=2).fit_predict(X)
    >>> len(set(labels[:12])), len(set(labels[12:])), len(set(labels))
    (1, 1, 2)
    """

    estimator: BaseDensity | None = None
    _: KW_ONLY
    n_components: int = 2
    random_state: Seed = None
    n_jobs: int | None = None
    verbose: int = 0

    estimators_: list[BaseDensity] = field(init=False)
    _cleaning: Cleaning | None = field(init=False)
    _clusters: SpectralClusters | None = field(init=False)

    def fit(
        self, X: SequencesLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Find the clusters.

        {takes_sequences_with_gaps}
        {ignored_y}
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts. One of weight zero still gets a label.

        {returns_fitted}
        """
        check_integer(self.n_components, "n_components", minimum=1)
        check_inner(density := self.estimator, "sufficient statistics")
        if density is not None and density.criterion is not None:
            raise ValueError("A mixture is trained by EM, which follows no criterion.")
        traits = Traits.of_time("auto") if density is None else traits_of(density)
        schema, everything = DataSchema.learn(
            self, X, traits, y=y, sample_weight=sample_weight
        )
        data = schema.counted(everything, sample_weight)
        if len(data) < self.n_components:
            raise ValueError(
                f"n_components={self.n_components} needs as many sequences of positive "
                f"weight, and X has {len(data)}."
            )
        if self.estimator is None:
            self._fit_recipe(schema, data, everything)
        else:
            self._fit_density(clone(self.estimator), schema, data, everything)
        self._schema, self._is_timed = schema.describe(self), traits.is_timed
        return self

    def predict_proba(self, X: SequencesLike) -> Array:
        """Return the probability of each cluster.

        {takes_sequences}

        Returns
        -------
        ndarray of shape (n_sequences, n_components)
            Each row sums to one. A sequence that no component can produce gets
            `weights_`.
        """
        data = self._read(X)
        if self._clusters is None or self._cleaning is None:
            return self._mixture().posteriors(data)
        cleaned = clean(self._schema, self._cleaning, data)
        return np.exp(self._clusters.log_proba(cleaned, self.n_jobs))

    def predict(self, X: SequencesLike) -> Array:
        """Return the likeliest cluster of each sequence.

        {takes_sequences}

        Returns
        -------
        ndarray of shape (n_sequences,)
            Numbers below `n_components`.
        """
        return np.asarray(self.predict_proba(X).argmax(axis=1))

    @available_if(_has_density)
    def score_samples(self, X: SequencesLike) -> Array:
        """Return the log density of each sequence under the mixture of `estimator`.

        {takes_sequences}

        Returns
        -------
        ndarray of shape (n_sequences,)
            The log densities.
        """
        data = self._read(X)
        return np.asarray(logsumexp(self._mixture().log_joint(data), axis=1))

    def score(self, X: SequencesLike, y: object = None) -> float:
        """Return how well the clusters suit X, by which a search can choose how many.

        {takes_sequences}
        {ignored_y}

        Returns
        -------
        float
            With an `estimator`, the mean of `score_samples`. With none, the number of
            clusters if each sequence's nearest training sequences are all in its own
            cluster, and less the more of them are in others.
        """
        data = self._read(X)
        if self._clusters is None or self._cleaning is None:
            return float(logsumexp(self._mixture().log_joint(data), axis=1).mean())
        cleaned = clean(self._schema, self._cleaning, data)
        return self._clusters.score(cleaned, self.n_jobs)

    def __sklearn_tags__(self) -> Tags:
        return inherit_tags(super().__sklearn_tags__(), [self.estimator])

    def _mixture(self) -> Mixture:
        if not self.estimators_:
            raise ValueError("This was fitted without an estimator. Fit it again.")
        return Mixture(self.estimators_, self.weights_)

    def _read(self, X: SequencesLike) -> Sequences:
        check_is_fitted(self)
        of_time = all(isinstance(each, TemporalDensity) for each in self.estimators_)
        return self._schema.read(X, Traits(of_time, self._is_timed))

    def _cluster(self, cleaned: Cleaned) -> tuple[SpectralClusters, Array]:
        """Return the recipe's clusters, and that of each sequence."""
        seed = draw_seed(0 if self.random_state is None else self.random_state)
        with stage(self.verbose, "spectral clusters"):
            clusters, log_proba = SpectralClusters.learn(
                cleaned, self.n_components, seed, self.n_jobs
            )
        if len(clusters.centers) < self.n_components:
            warnings.warn(
                f"X has only {len(clusters.centers)} distinct clusters, so the others "
                "stay empty. Lower n_components.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return clusters, log_proba.argmax(axis=1)

    def _fit_recipe(
        self, schema: DataSchema, data: Sequences, everything: Sequences
    ) -> None:
        cleaning, cleaned = learn_cleaning(schema, data)
        clusters, labels = self._cluster(cleaned)
        weights = normalise(np.bincount(labels, data.weights, self.n_components))
        if len(data) < len(everything):
            log_proba = clusters.log_proba(cleaning.apply(everything), self.n_jobs)
            labels = log_proba.argmax(axis=1)
        self._cleaning, self._clusters, self.labels_ = cleaning, clusters, labels
        self.estimators_, self.weights_, self.n_iter_ = [], weights, 0

    def _fit_density(
        self,
        template: BaseDensity,
        schema: DataSchema,
        data: Sequences,
        everything: Sequences,
    ) -> None:
        # With one seed for all, much of any Monte Carlo noise cancels between them.
        seed = template.random_state if self.random_state is None else self.random_state
        template.random_state = draw_seed(0 if seed is None else seed)
        if self.n_jobs is not None:
            template.n_jobs = self.n_jobs
        schema = replace(schema, owner=type(template).__name__)
        summary = measure(template, schema, data)
        columns = traits_of(template).columns(schema.column_names)
        features = data.of_columns(columns.features)
        _, labels = self._cluster(Cleaning.learn(features).apply(features))
        # The density of an empty cluster describes all sequences, at a weight of zero.
        members = indicators(labels, self.n_components)
        parts = (data.take(np.flatnonzero(m)) if m.any() else data for m in members)
        fits = (fit_afresh(template, schema, summary, part)[0] for part in parts)
        densities = collect(fits, self.verbose, "components", len(members))
        start = Mixture(densities, normalise(members @ data.weights))
        mixture, n_iter, has_converged = start.trained(data, template, self.verbose)
        if template.tol and n_iter and not has_converged:
            warnings.warn(
                "The mixture did not converge. Raise the estimator's max_iter or tol.",
                ConvergenceWarning,
                stacklevel=3,
            )
        self.labels_ = mixture.posteriors(everything).argmax(axis=1)
        self._cleaning, self._clusters, self.n_iter_ = None, None, n_iter
        self.estimators_, self.weights_ = mixture


class Mixture(NamedTuple):
    """Fitted densities, and the probability of each."""

    densities: list[BaseDensity]
    weights: Array

    def log_joint(self, data: Sequences) -> Array:
        """Return ``log(weights[k] * p_k(x))`` by sequence and component."""
        scores = [fitted(density).score(data) for density in self.densities]
        return np.column_stack(scores) + log(self.weights)

    def posteriors(self, data: Sequences) -> Array:
        """Return the responsibilities; the weights where no component is possible."""
        joint = self.log_joint(data)
        joint[np.isneginf(joint).all(axis=1)] = log(self.weights)
        return np.asarray(softmax(joint, axis=1))

    def trained(
        self, data: Sequences, settings: TrainingSettings, verbose: int
    ) -> tuple[Mixture, int, bool]:
        """Iterate until the log-likelihood meets the stopping rule of `settings`.

        Also returns the number of iterations, and whether that ended them.
        """
        parts = map(fitted, self.densities)
        n_parameters = sum(part.model.n_parameters(part.params) for part in parts)
        rule = StoppingRule(
            settings.tol, settings.n_iter_no_change, True, data.n_frames, n_parameters
        )
        mixture, joint = self, self.log_joint(data)
        objectives = [data.weights @ logsumexp(joint, axis=1)]
        with progress(verbose, "mixture", settings.max_iter) as advance:
            for n_iter in range(1, settings.max_iter + 1):
                mixture = mixture.maximised(data, softmax(joint, axis=1))
                joint = mixture.log_joint(data)
                objectives.append(data.weights @ logsumexp(joint, axis=1))
                advance(objective=objectives[-1] / data.weights.sum())
                if rule.is_met(objectives):
                    return mixture, n_iter, True
        return mixture, settings.max_iter, False

    def maximised(self, data: Sequences, responsibilities: Array) -> Mixture:
        """Take one M-step. A component that no sequence belongs to stays as it is."""
        densities = []
        for density, shares in zip(self.densities, responsibilities.T, strict=True):
            rows = np.flatnonzero(shares > _NEGLIGIBLE)
            part = replace(data, weights=data.weights * shares).take(rows)
            densities.append(update(density, part, 0.0) if rows.size else density)
        return Mixture(densities, normalise(data.weights @ responsibilities))
