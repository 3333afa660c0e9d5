"""Classification by one density a class."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skdiffusion._bank import recipe
from skdiffusion._bank.ensemble import Ensemble, Settings
from skdiffusion._bank.explanation import ExplanationMixin
from skdiffusion._bank.growing import NewClassesMixin, with_new_symbols
from skdiffusion._bank.live.mixin import LiveMixin
from skdiffusion._bank.views import mmi
from skdiffusion._bank.views.base import Batch, check_groups, labelled
from skdiffusion._bank.views.members import Members
from skdiffusion._bank.weights import ClassWeight, ClassWeights
from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import log
from skdiffusion._densities.base.blueprint import blueprint_of
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._input import bags
from skdiffusion._input.arguments import (
    Seed,
    check_dt,
    check_integer,
    check_number,
    timing,
)
from skdiffusion._input.faults import warn_of_faults
from skdiffusion._input.forms import SequencesLike, computed, is_bag
from skdiffusion._input.layout import check_table
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import StoredEstimator
from skdiffusion.preprocessing._trajectory import front_end_of


def _can_go_on(bank: LikelihoodBankClassifier) -> bool:
    return bank.estimator is None or hasattr(bank.estimator, "partial_fit")


class LikelihoodBankClassifier(
    ExplanationMixin,
    LiveMixin,
    NewClassesMixin,
    ClassifierMixin,
    MetaEstimatorMixin,
    StoredEstimator,
):
    """Fit one density to each class, and classify by Bayes' rule.

    With no arguments this is the recommended recipe, and takes raw sequences: a
    front end of `TrajectoryFeatures`, HMMs that size themselves from the data and are
    trained discriminatively, and a linear model on Fisher scores. How far to trust
    each is learned from held-out predictions, which also calibrates the probabilities.

    Parameters
    ----------
    estimator : density, default=None
        Cloned for each class: one of this library's densities, or any estimator with
        ``fit`` and ``score_samples``. Preprocessing then belongs before the bank, where
        all classes share it. None means the recommended recipe.
    n_states : int, default=None
        The number of diffusions that a member of the recipe switches between. None
        means up to 10 in a chain, or up to 6 in any order for repeated movements.
    dt : float, "index" or "auto", default="auto"
        "index" makes the recipe read each sequence's times from its pandas index, and
        "auto" does if that holds unevenly spaced dates. Any number means that frames
        are evenly spaced.
    alpha : float, default=None
        Overrides the `alpha` of the members, which an HMM passes on to emissions that
        set none.
    discriminative : bool or "auto", default="auto"
        Whether `fit` goes on to move the members towards telling the classes apart.
        They stay proper densities, and must be this library's. "auto" does so for the
        recipe only.
    fisher : bool or "auto", default="auto"
        Whether a linear model on `FisherScores` joins the members, with a weight that
        is learned. "auto" means that it does in the recipe only.
    sharpness : float, None or "auto", default="auto"
        None takes the members' scores as they are, which nearly always gives
        probabilities of 0 or 1. A number multiplies each score, per frame and per
        square root of the number of features. "auto" learns it from held-out scores in
        the recipe, with `fisher`, or if `fit` is given `groups`. Otherwise it is 5
        where training is discriminative, and else None.
    priors : "uniform" or array-like of shape (n_classes,), default=None
        The probabilities of the classes. None means their shares in training.
    class_weight : "balanced" or dict, default=None
        Multiplies the probability of each class that a dict names. "balanced" makes
        all classes equally likely.
    random_state : int, RandomState instance or None, default=None
        Overrides the seed of the members. All get the same one, so that much of their
        Monte Carlo noise cancels when their scores are compared.
    n_jobs : int, default=None
        How many classes are fitted or scored at once. It does not change any result.
    verbose : int, default=0
        Whether to show a progress bar for each stage of training.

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

    _recipe: ClassVar[recipe.Recipe] = recipe.DEFAULT
    # Without this, routing `groups` to a splitter would be an error.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": False}

    def __init__(
        self,
        estimator: BaseEstimator | None = None,
        *,
        n_states: int | None = None,
        dt: float | str = "auto",
        alpha: float | None = None,
        discriminative: bool | str = "auto",
        fisher: bool | str = "auto",
        sharpness: float | str | None = "auto",
        priors: ArrayLike | None = None,
        class_weight: ClassWeight = None,
        random_state: Seed = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_states = n_states
        self.dt = dt
        self.alpha = alpha
        self.discriminative = discriminative
        self.fisher = fisher
        self.sharpness = sharpness
        self.priors = priors
        self.class_weight = class_weight
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(
        self,
        X: SequencesLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit a density to the sequences of each class.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences. Here and in predictions, they may be a Dask bag.
        y : array-like of shape (n_sequences,)
            Their labels, which may be a bag too.
        sample_weight : array-like of shape (n_sequences,), default=None
            How much each sequence counts. The total of a class sets its prior, and one
            whose weights are all zero is left out. Their scale does not matter, except
            that with an `estimator`, whole numbers count as so many copies.
        groups : array-like of shape (n_sequences,), default=None
            The subject, session or site of each sequence. Whole groups are then held
            out, so that the probabilities are calibrated for new ones. With metadata
            routing, ask for them by ``set_fit_request(groups=True)``.

        Returns
        -------
        self : estimator
            Fitted; or, if an error is raised, as it was before.
        """
        self._check_params()
        settings = self._settings(has_groups=groups is not None)
        self._start(settings, X, y, None, sample_weight, groups)
        return self

    @available_if(_can_go_on)
    def partial_fit(
        self,
        X: SequencesLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        past_weight: float = 1.0,
    ) -> Self:
        """Learn from more sequences, without the earlier ones.

        The first call fixes the front end, the members' size and prior, and the weight
        of each view, which few sequences leave near its default. The members learn
        generatively; after a discriminative `fit`, they keep its correction.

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
            How much each sequence counts, on the scale of the earlier weights.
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
        self._check_params()
        if is_first:
            settings = replace(self._settings(), discriminative=False)
            self._start(settings, X, y, classes, sample_weight, None)
        else:
            self._go_on(X, y, sample_weight, past_weight)
        return self

    def score_classes(self, X: SequencesLike) -> Array:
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
        batch = self._read(X)
        return self._ensemble.answers(Ensemble.log_densities, self._schema, batch)

    def predict_log_proba(self, X: SequencesLike) -> Array:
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
        batch, shares = self._read(X), self._class_weights.shares
        logits = partial(Ensemble.logits, priors=self.class_prior_, shares=shares)
        joint = self._ensemble.answers(logits, self._schema, batch)
        if (hopeless := joint.max(axis=1) == -np.inf).any():
            warnings.warn(
                f"Every class gives probability zero to {hopeless.sum()} sequences, "
                f"first to sequence {hopeless.argmax()}; they get the priors.",
                UserWarning,
                stacklevel=2,
            )
            joint[hopeless] = log(self.class_prior_)
        joint -= joint.max(axis=1, keepdims=True)
        return joint - np.logaddexp.reduce(joint, axis=1, keepdims=True)

    def predict_proba(self, X: SequencesLike) -> Array:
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

    def decision_function(self, X: SequencesLike) -> Array:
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

    def predict(self, X: SequencesLike) -> Array:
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

    def score(
        self, X: SequencesLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the share of the sequences that `predict` gets right.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.
        y : array-like of shape (n_sequences,)
            Their labels.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts.

        Returns
        -------
        float
            The accuracy.
        """
        return float(super().score(X, computed(y), sample_weight))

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
        if self.fisher not in (True, False, "auto"):
            raise ValueError('fisher must be True, False or "auto".')
        if self.sharpness not in (None, "auto"):
            check_number(self.sharpness, "sharpness", positive=True)
        density = self.estimator
        if density is None:
            return
        if not (hasattr(density, "fit") and hasattr(density, "score_samples")):
            raise TypeError(
                f"estimator must have fit and score_samples, and {density!r} does not."
            )
        if self.n_states is not None or self.dt not in ("auto", 1.0):
            raise ValueError(
                "n_states and dt belong to the default recipe. With an estimator, set "
                "them on that."
            )
        if self.alpha is not None and not hasattr(density, "alpha"):
            raise ValueError(f"alpha is set, but {density!r} has none to override.")
        if isinstance(density, BaseDensity):
            blueprint_of(density).check()
        elif self._is_discriminative:
            raise ValueError(
                "Discriminative training needs members that are this library's "
                f"densities, and {density!r} is not."
            )

    def _read(self, X: SequencesLike, schema: DataSchema | None = None) -> Batch:
        """Validate X as in `fit`; arguments that have changed since do not count."""
        if "_schema" not in vars(self):  # the check builds all tags, which takes long
            check_is_fitted(self)
        if self.front_end_ is None:
            timed = _timing(self._plan.template)
        else:
            timed = self.front_end_.dt == "index"
        _require_reachable(self._plan.template, X)
        data = bags.read(schema or self._schema, X, timed=bool(timed))
        self._schema.check_form(X, of_time=_is_of_time(self._plan.template))
        return Batch(X, data, self.n_jobs, self.verbose)

    @property
    def _ensemble(self) -> Ensemble:
        members = Members(
            self.front_end_, self.estimators_, self._plan, self.sharpness_
        )
        return Ensemble(
            members,
            self._views,
            self._calibrator,
            self._cleaning,
            self._companions,
            novelty=self._novelty,
        )

    @property
    def _class_weights(self) -> ClassWeights:
        return ClassWeights(self.class_count_, self._weight_units)

    def _settings(self, *, has_groups: bool = False) -> Settings:
        """Decide each "auto"."""
        is_recipe = self.estimator is None
        fisher = is_recipe if self.fisher == "auto" else bool(self.fisher)
        is_auto = self.sharpness == "auto"
        learns_sharpness = is_auto and (is_recipe or fisher or has_groups)
        if not is_auto:
            sharpness = None if self.sharpness is None else float(self.sharpness)
        elif learns_sharpness or self._is_discriminative:
            sharpness = mmi.SHARPNESS
        else:
            sharpness = None
        return Settings(
            estimator=self.estimator,
            recipe=self._recipe,
            sources={
                name: source
                for name, source in self._recipe.sources.items()
                if (fisher if name == recipe.FISHER else is_recipe)
            },
            n_states=self.n_states,
            dt=self.dt,
            alpha=self.alpha,
            discriminative=self._is_discriminative,
            sharpness=sharpness,
            learns_sharpness=learns_sharpness,
            random_state=self.random_state,
        )

    def _start(
        self,
        settings: Settings,
        X: SequencesLike,
        y: ArrayLike,
        classes: ArrayLike | None,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
    ) -> None:
        """Fit afresh."""
        density = self.estimator
        timed = timing(self.dt) if density is None else _timing(density)
        symbols = None
        if isinstance(density, BaseDensity):
            symbols = blueprint_of(density).symbol_columns
        _require_reachable(density, X)
        schema, data = bags.learn(
            self, X, timed=timed, symbols=symbols, sample_weight=sample_weight
        )
        if density is None or _is_of_time(density):
            check_table(X, data, y)
        batch = Batch(X, data, self.n_jobs, self.verbose)
        batch, classes, codes = labelled(batch, y, sample_weight, classes)
        if groups is not None:
            groups = check_groups(groups, data)[batch.data.ids]
        blank = ClassWeights(*np.zeros((2, len(classes))))
        weights, batch = blank.counted(batch, codes, is_recipe=density is None)
        priors = weights.priors(classes, self.priors, self.class_weight)
        ensemble = Ensemble.learn(settings, schema, batch, codes, groups, priors)
        self._warn_if_exhausted(classes[ensemble.members.exhausted])
        self._schema, self.classes_ = schema.describe(self), classes
        self._has_learned_sharpness = settings.learns_sharpness
        self._keep(ensemble, weights, priors)

    def _go_on(
        self,
        X: SequencesLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        past_weight: float,
    ) -> None:
        """Learn from one more batch."""
        ensemble, schema = with_new_symbols(
            self._ensemble, self._schema, X, sample_weight
        )
        batch, _, codes = labelled(
            self._read(X, schema), y, sample_weight, self.classes_
        )
        weights, batch = self._class_weights.counted(
            batch, codes, past_weight, is_recipe=self.front_end_ is not None
        )
        priors = weights.priors(self.classes_, self.priors, self.class_weight)
        ensemble = self._taught(ensemble, batch, codes, past_weight)
        if not (self.sharpness == "auto" and self._has_learned_sharpness):
            ensemble = ensemble.with_sharpness(self._settings().sharpness)
        self._warn_if_exhausted(self.classes_[ensemble.members.exhausted])
        self._schema = schema
        self._keep(ensemble, weights, priors)

    def _taught(
        self, ensemble: Ensemble, batch: Batch, codes: Array, past_weight: float
    ) -> Ensemble:
        """Learn from more data; raise if a column that was constant in `fit` varies."""
        if self.front_end_ is not None:
            has_moved = front_end_of(self.front_end_).has_moved
            moved = np.any(batch.data.map_parts(has_moved), axis=0)
            self._schema.require_constant(moved, range(len(moved)))
        ensemble = ensemble.allowing(batch, codes)
        warn_of_faults(self._schema, ensemble.cleaning, batch.data)
        return ensemble.updated(ensemble.cleaned(batch), codes, past_weight)

    def _keep(self, ensemble: Ensemble, weights: ClassWeights, priors: Array) -> None:
        members = ensemble.members
        self.front_end_, self.estimators_ = members.front_end, members.densities
        self._plan, self.sharpness_ = members.plan, members.sharpness
        self._views, self._calibrator = ensemble.views, ensemble.calibrator
        self._cleaning, self._companions = ensemble.cleaning, ensemble.companions
        self._novelty = ensemble.novelty
        self.n_iter_ = np.array([getattr(d, "n_iter_", 0) for d in members.densities])
        self.class_count_, self.class_prior_ = weights.totals, priors
        self._weight_units = weights.units

    def _warn_if_exhausted(self, labels: Array, stacklevel: int = 4) -> None:
        if labels.size:
            warnings.warn(
                f"The densities of the classes {labels.tolist()} did not converge."
                + " Raise max_iter or tol." * (self.estimator is not None),
                ConvergenceWarning,
                stacklevel=stacklevel,
            )


def _require_reachable(density: object, X: SequencesLike) -> None:
    if is_bag(X) and not isinstance(density, BaseDensity | None):
        raise TypeError(
            "A Dask bag needs members that are this library's densities, and "
            f"{density!r} is not. Pass X.compute()."
        )


def _timing(density: object) -> bool | None:
    return isinstance(density, BaseDensity) and blueprint_of(density).timing


def _is_of_time(density: object) -> bool:
    return isinstance(density, BaseDensity) and blueprint_of(density).is_of_time
