"""Classification by one density a class."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skdiffusion._bank import members, mmi
from skdiffusion._bank.recipe import default_member
from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import log, normalise
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import summarise
from skdiffusion._densities.base import BaseDensity, copy_features, draw_seed, read
from skdiffusion._input.arguments import (
    check_dt,
    check_integer,
    check_number,
    check_option,
    check_probabilities,
)
from skdiffusion._input.validation import check_labels, weighted
from skdiffusion._persistence import StoredEstimator, draft_of
from skdiffusion.preprocessing import TrajectoryFeatures

_SHARPNESS = 5.0


def _can_go_on(bank: LikelihoodBankClassifier) -> bool:
    return bank.estimator is None or hasattr(bank.estimator, "partial_fit")


class LikelihoodBankClassifier(ClassifierMixin, MetaEstimatorMixin, StoredEstimator):
    """Fit one density to each class, and classify by Bayes' rule.

    With no arguments this is the recommended recipe, and takes raw sequences: a
    front end of `TrajectoryFeatures`, switching diffusions that size themselves from
    the data, discriminative training, and calibrated probabilities.

    Parameters
    ----------
    estimator : density, default=None
        Cloned for each class: one of this library's densities, or any estimator with
        ``fit`` and ``score_samples``. Preprocessing then belongs before the bank, where
        all classes share it. None means the recommended recipe.
    n_states : int, default=None
        The number of diffusions that a member of the recipe switches between. None
        means up to 10 in a chain, or up to 6 in any order for repeated movements.
    dt : float or "index", default=1.0
        "index" makes the recipe read each sequence's times from its pandas index. Any
        number means that frames are evenly spaced.
    alpha : float, default=None
        Overrides the `alpha` of the members, which an HMM passes on to emissions that
        set none.
    discriminative : bool or "auto", default="auto"
        Whether `fit` goes on to move the members towards telling the classes apart.
        They stay proper densities, and must be this library's. "auto" does so for the
        recipe only.
    sharpness : float, None or "auto", default="auto"
        None takes the members' scores as they are, which nearly always gives
        probabilities of 0 or 1. A number multiplies each score, per frame and per
        square root of the number of features. "auto" is a calibrated value where
        training is discriminative or the recipe is used, and otherwise None.
    priors : "uniform" or array-like of shape (n_classes,), default=None
        The probabilities of the classes. None means their shares in training.
    random_state : int, RandomState instance or None, default=None
        Overrides the seed of the members. All get the same one, so that much of their
        Monte Carlo noise cancels when their scores are compared.
    n_jobs : int, default=None
        How many classes are fitted or scored at once. It does not change any result.
    verbose : int, default=0
        Whether to show a progress bar over the classes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    estimators_ : list of densities
        The fitted density of each class. While `partial_fit` has not seen a class,
        its entry is None.
    front_end_ : TrajectoryFeatures or None
        In the recipe, what turns X into the sequences that the members describe.
    sharpness_ : float or None
        The value in use.
    class_prior_ : ndarray of shape (n_classes,)
        The probability of each class.
    class_count_ : ndarray of shape (n_classes,)
        The summed weight of each class's training sequences.
    n_iter_ : ndarray of shape (n_classes,)
        The iterations that each member took, or zero if it does not say.
    n_features_in_ : int
        The number of columns of each sequence.
    feature_names_in_ : ndarray of shape (n_columns,)
        Their names, if the sequences were DataFrames.

    Examples
    --------
    >>> from skdiffusion import LikelihoodBankClassifier
    >>> up, down = [[0.0], [1.0], [2.0], [3.0]], [[3.0], [2.0], [0.0]]
    >>> bank = LikelihoodBankClassifier().fit([up, down], ["up", "down"])
    >>> bank.predict([[[0.5], [0.7], [2.5]]]).tolist()
    ['up']
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_states: int | None = None,
        dt: float | str = 1.0,
        alpha: float | None = None,
        discriminative: bool | str = "auto",
        sharpness: float | str | None = "auto",
        priors: Any = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_states = n_states
        self.dt = dt
        self.alpha = alpha
        self.discriminative = discriminative
        self.sharpness = sharpness
        self.priors = priors
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit a density to the sequences of each class.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.
        y : array-like of shape (n_sequences,)
            Their labels.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts, also against the prior. A class whose
            weights are all zero is left out.

        Returns
        -------
        self : estimator
            Fitted; or, if an error is raised, as it was before.
        """
        with draft_of(self) as draft:
            data, codes = draft._learn(X, y, None, sample_weight, None)
            if draft._is_discriminative:
                draft._discriminate(data, codes)
        return self

    @available_if(_can_go_on)
    def partial_fit(
        self,
        X: Any,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        past_weight: float = 1.0,
    ) -> Self:
        """Learn from more sequences, without the earlier ones.

        The first call fixes the front end, and the members' size and prior. Learning
        is generative; after a discriminative `fit`, the members keep its correction.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The new sequences.
        y : array-like of shape (n_sequences,)
            Their labels.
        classes : array-like of shape (n_classes,), default=None
            All labels that will ever come. Needed in the first call, unless the bank
            is already fitted.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts.
        past_weight : float, default=1.0
            Multiplies the weight of all that was seen before. A small value adapts the
            bank to a new subject. The classes' shares follow too, unless `priors`
            fixes them.

        Returns
        -------
        self : estimator
            Updated.
        """
        check_number(past_weight, "past_weight")
        is_first = not hasattr(self, "classes_")
        if is_first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if not (
            is_first
            or classes is None
            or np.array_equal(np.unique(classes), self.classes_)
        ):
            raise ValueError(f"classes differs from the first ones, {self.classes_}.")
        with draft_of(self) as draft:
            draft._learn(
                X, y, classes, sample_weight, None if is_first else past_weight
            )
        return self

    def score_classes(self, X: Any) -> Array:
        """Return the log density of each sequence under each class.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences, n_classes)
            The members' scores, without the priors. In the recipe they are of the
            front end's output.
        """
        return self._scores(X)[0]

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of each class's posterior probability.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences, n_classes)
            A sequence that no class can produce gets the priors, with a warning.
        """
        scores, data = self._scores(X)
        if self.sharpness_ is not None:
            scores = scores * (self.sharpness_ / self._units(data))[:, None]
        joint = scores + log(self.class_prior_)
        hopeless = np.isneginf(joint).all(axis=1)
        if hopeless.any():
            warnings.warn(
                f"Every class gives probability zero to {hopeless.sum()} sequences, "
                f"first to sequence {hopeless.argmax()}; they get the priors.",
                UserWarning,
                stacklevel=2,
            )
            joint[hopeless] = log(self.class_prior_)
        return np.asarray(log_softmax(joint, axis=1))

    def predict_proba(self, X: Any) -> Array:
        """Return each class's posterior probability.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences, n_classes)
            Each row sums to one.
        """
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: Any) -> Array:
        """Return the log posteriors or, for two classes, the log odds of the second.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences, n_classes) or (n_sequences,)
            The larger, the likelier.
        """
        log_proba = self.predict_log_proba(X)
        return np.diff(log_proba)[:, 0] if len(self.classes_) == 2 else log_proba

    def predict(self, X: Any) -> Array:
        """Return the likeliest class of each sequence (eq. 58).

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences,)
            Labels, as they were in `y`.
        """
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self.estimator is None
        if hasattr(self.estimator, "__sklearn_tags__"):
            inner = get_tags(self.estimator).input_tags
            for name in ("allow_nan", "categorical", "positive_only"):
                setattr(tags.input_tags, name, getattr(inner, name))
        return tags

    @property
    def _is_discriminative(self) -> bool:
        auto = self.discriminative == "auto"
        return self.estimator is None if auto else bool(self.discriminative)

    def _check_params(self) -> None:
        check_dt(self.dt)
        if self.n_states is not None:
            check_integer(self.n_states, "n_states", minimum=1)
        if self.alpha is not None:
            check_number(self.alpha, "alpha")
        if self.discriminative not in (True, False, "auto"):
            raise ValueError('discriminative must be True, False or "auto".')
        if self.sharpness not in (None, "auto"):
            check_number(self.sharpness, "sharpness", positive=True)
        density = self.estimator
        if density is None:
            return
        if not (hasattr(density, "fit") and hasattr(density, "score_samples")):
            raise TypeError(
                f"estimator must have fit and score_samples, and {density!r} does not."
            )
        if self.n_states is not None or self.dt != 1.0:
            raise ValueError(
                "n_states and dt belong to the default recipe. With an estimator, set "
                "them on that."
            )
        if self.alpha is not None and not hasattr(density, "alpha"):
            raise ValueError(f"alpha is set, but {density!r} has none to override.")
        if isinstance(density, BaseDensity):
            density._check_params()
        elif self._is_discriminative:
            raise ValueError(
                "Discriminative training needs members that are this library's "
                f"densities, and {density!r} is not."
            )

    def _read(self, X: Any, *, reset: bool) -> Sequences:
        density, timed, of_time = self.estimator, self.dt == "index", True
        if not reset:  # arguments that have changed since do not count
            density = None if self.front_end_ else self._template
            timed = self.front_end_ is not None and self.front_end_.dt == "index"
        if density is not None:
            own = isinstance(density, BaseDensity)
            timed, of_time = own and density._is_timed, own and density._is_of_time
        return read(self, X, reset=reset, timed=timed, of_time=of_time)

    def _scores(self, X: Any) -> tuple[Array, Sequences]:
        check_is_fitted(self)
        data = self._read(X, reset=False)
        if self.front_end_ is not None:
            data = self.front_end_._apply(data, self.n_jobs)
        return members.scores(self.estimators_, X, data, self.n_jobs), data

    def _units(self, data: Sequences) -> Array:
        """Return the scale of the differences between each sequence's scores."""
        n_frames = data.sum(np.where(np.isnan(data.frames).all(axis=1), 0.0, 1.0))
        return np.maximum(n_frames, 1) * np.sqrt(self._n_varying)

    def _start(self, data: Sequences, codes: Array) -> tuple[Sequences, Any]:
        """Fit any front end; return its output, and the density to clone."""
        self.front_end_: TrajectoryFeatures | None = None
        if self.estimator is None:
            self.front_end_ = TrajectoryFeatures(dt=self.dt)
            copy_features(self, self.front_end_)
            self.front_end_._fit(data, codes)
            data = self.front_end_._apply(data, self.n_jobs)
            template = default_member(data, self.front_end_.aligned_, self.n_states)
            template._check_params()
            template.n_features_in_ = data.frames.shape[1]
            template._fitted_on_table = self._fitted_on_table
        else:
            template = clone(self.estimator, safe=False)
            if isinstance(template, BaseDensity):
                copy_features(self, template)
        if self.alpha is not None:
            template.alpha = self.alpha
        if hasattr(template, "random_state"):
            own = template.random_state
            seed = own if self.random_state is None else self.random_state
            template.random_state = draw_seed(seed)
        if isinstance(template, BaseDensity):
            summary = template._summarise(data, codes)
            template._scale = summary._asdict()
        else:
            summary = summarise(data)
        self._n_varying = max(int(summary.varies.sum()), 1)
        return data, template

    def _learn(
        self,
        X: Any,
        y: ArrayLike,
        classes: ArrayLike | None,
        sample_weight: ArrayLike | None,
        past_weight: float | None,
    ) -> tuple[Sequences, Array]:
        """Fit afresh if `past_weight` is None, or go on; return the members' data."""
        self._check_params()
        data = self._read(X, reset=past_weight is None)
        labels = check_labels(y, data)
        data = weighted(data, sample_weight)
        labels = labels[data.ids]
        if past_weight is None:
            self.classes_: Array = np.unique(labels if classes is None else classes)
            self.estimators_: list[Any] = [None] * len(self.classes_)
            self.class_count_: Array = np.zeros(len(self.classes_))
            self._displacements: list[list[Array]] = []
        unknown = ~np.isin(labels, self.classes_)
        if unknown.any():
            raise ValueError(
                f"y holds {labels[unknown][0]!r}, which is not in classes."
            )
        codes = np.searchsorted(self.classes_, labels)
        self.class_count_ = (past_weight or 0.0) * self.class_count_ + np.bincount(
            codes, data.weights, len(self.classes_)
        )
        self.class_prior_, self.sharpness_ = self._priors(), self._sharpness()
        if past_weight is None:
            data, self._template = self._start(data, codes)
        elif self.front_end_ is not None:
            self.front_end_._check_still_constant(data)
            data = self.front_end_._apply(data, self.n_jobs)

        def task(code: int) -> Callable[[], tuple[Any, bool]]:
            template, member = self._template, self.estimators_[code]
            own = data.take(np.flatnonzero(codes == code))
            if isinstance(template, BaseDensity):
                steps = self._displacements[code] if self._displacements else None
                return partial(
                    members.learn_own, template, member, own, past_weight, steps
                )
            weights = None if sample_weight is None else own.weights
            args = (
                template,
                member,
                members.foreign_input(X, own),
                weights,
                past_weight,
            )
            return partial(members.learn_foreign, *args)

        results = members.run(task, len(self.classes_), self.n_jobs, self.verbose)
        self.estimators_ = [member for member, _ in results]
        self.n_iter_ = np.array(
            [getattr(own, "n_iter_", 0) for own in self.estimators_]
        )
        exhausted = self.classes_[[flag for _, flag in results]]
        if exhausted.size:
            warnings.warn(
                f"The densities of the classes {exhausted.tolist()} did not converge."
                + " Raise max_iter or tol." * (self.estimator is not None),
                ConvergenceWarning,
                stacklevel=3,
            )
        return data, codes

    def _discriminate(self, data: Sequences, codes: Array) -> None:
        self._displacements = mmi.displacements(
            self.estimators_,
            data,
            codes,
            self._units(data),
            log(self.class_prior_),
            self.n_jobs,
        )
        for member, steps in zip(self.estimators_, self._displacements, strict=True):
            mmi.displace(member, steps)

    def _sharpness(self) -> float | None:
        if self.sharpness != "auto":
            return None if self.sharpness is None else float(self.sharpness)
        if self.estimator is not None and not self._is_discriminative:
            return None
        return _SHARPNESS

    def _priors(self) -> Array:
        if self.priors is None:
            return normalise(self.class_count_)
        if isinstance(self.priors, str):
            check_option(self.priors, "priors", ("uniform",))
            return normalise(np.ones(len(self.classes_)))
        return check_probabilities(self.priors, "priors", self.classes_.shape)
