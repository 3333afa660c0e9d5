"""Classification by one density a class."""

from __future__ import annotations

import warnings
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, MetaEstimatorMixin
from sklearn.utils import Bunch, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skdiffusion._bank import decoding, explanation, fitting
from skdiffusion._bank.fitted import FittedBank
from skdiffusion._bank.online import OnlineBankFilter
from skdiffusion._bank.recipe import Arguments, check_arguments, resolve
from skdiffusion._bank.views.members import Members
from skdiffusion._core.arrays import Array
from skdiffusion._densities.base.emission import inherit_tags
from skdiffusion._input.arguments import check_number
from skdiffusion._input.forms import SequencesLike, computed, require_sequences


def _can_go_on(bank: LikelihoodBankClassifier) -> bool:
    return bank.estimator is None or hasattr(bank.estimator, "partial_fit")


class LikelihoodBankClassifier(ClassifierMixin, MetaEstimatorMixin, Arguments):
    """Fit one density to each class, and classify by Bayes' rule.

    With no arguments this is the recommended recipe, and takes raw sequences: a
    front end of `TrajectoryFeatures`, diffusion networks with a clock, and a linear
    model on Fisher scores. How far to trust each is learned from held-out predictions,
    which also calibrates the probabilities.

    Parameters
    ----------
    estimator : density, default=None
        Cloned for each class: one of this library's densities, or any estimator with
        ``fit`` and ``score_samples``. Preprocessing then belongs before the bank, where
        all classes share it. None means the recommended recipe.
    n_states : int, default=None
        Makes the recipe's members Gaussian HMMs with this many states: in a chain or,
        for repeated movements, in any order. None means networks with a clock.
    dt : float, "index" or "auto", default="auto"
        "index" makes the recipe read each sequence's times from its pandas index, and
        "auto" does if that holds unevenly spaced dates. Any number means that frames
        are evenly spaced.
    alpha : float, default=None
        Overrides the `alpha` of the members, which an HMM passes on to emissions that
        set none.
    discriminative : bool or "auto", default="auto"
        Whether `fit` goes on to move the members towards telling the classes apart.
        They stay proper densities, and must be this library's. "auto" means that it
        does not.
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
    {column_attributes}

    Examples
    --------
    >>> from skdiffusion import LikelihoodBankClassifier
    >>> up, down = [[0.0], [1.0], [2.0], [3.0]], [[3.0], [2.0], [0.0]]
    >>> bank = LikelihoodBankClassifier().fit([up, down], ["up", "down"])
    >>> bank.predict([[[0.5], [0.7], [2.5]]]).tolist()
    ['up']
    """

    # Without this, routing `groups` to a splitter would be an error.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": False}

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

        {returns_fitted}
        """
        check_arguments(self)
        choices = resolve(self, has_groups=groups is not None)
        self._keep(fitting.start(self, choices, X, y, sample_weight, groups=groups))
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
        check_arguments(self)
        if is_first:
            choices = resolve(self)._replace(discriminative=False)
            bank = fitting.start(self, choices, X, y, sample_weight, classes=classes)
        else:
            bank = fitting.go_on(self._fitted(), self, X, y, sample_weight, past_weight)
        self._keep(bank)
        return self

    def add_classes(
        self, X: SequencesLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn new classes, without the sequences of the known ones.

        Each gets a member, which is fitted generatively, and a place in every view. The
        known members, the front end and the views' weights stay. `class_prior_` follows
        `priors`; if that is an array, first set it to one for all classes, sorted.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            Sequences of new classes only. `partial_fit` takes those of known ones.
        y : array-like of shape (n_sequences,)
            Their labels, of the same type as `classes_`.
        sample_weight : array-like of shape (n_sequences,), default=None
            How much each sequence counts, on the scale of the earlier weights. A class
            whose weights are all zero is left out.

        Returns
        -------
        self : estimator
            With the new labels sorted into `classes_`; or, if an error is raised, as it
            was before.
        """
        self._keep(fitting.add_classes(self._fitted(), self, X, y, sample_weight))
        return self

    def score_classes(self, X: SequencesLike) -> Array:
        """Return the log density of each sequence under each class.

        {takes_sequences}

        Returns
        -------
        ndarray of shape (n_sequences, n_classes)
            The members' scores, without the priors. In the recipe they are of the
            front end's output.
        """
        return self._fitted().answers(FittedBank.log_densities, X, self.n_jobs)

    def predict_log_proba(self, X: SequencesLike) -> Array:
        """Return the logarithm of each class's posterior probability.

        {takes_sequences}

        Returns
        -------
        ndarray of shape (n_sequences, n_classes)
            A sequence that no class can produce gets the priors, with a warning.
        """
        bank = self._fitted()
        joint = bank.answers(FittedBank.logits, X, self.n_jobs)
        if (hopeless := joint.max(axis=1) == -np.inf).any():
            warnings.warn(
                f"Every class gives probability zero to {hopeless.sum()} sequences, "
                f"first to sequence {hopeless.argmax()}; they get the priors.",
                UserWarning,
                stacklevel=2,
            )
        return bank.log_posteriors(joint)

    def predict_proba(self, X: SequencesLike) -> Array:
        """Return each class's posterior probability.

        {takes_sequences}

        Returns
        -------
        ndarray of shape (n_sequences, n_classes)
            Each row sums to one.
        """
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: SequencesLike) -> Array:
        """Return the log posteriors or, for two classes, the log odds of the second.

        {takes_sequences}

        Returns
        -------
        ndarray of shape (n_sequences, n_classes) or (n_sequences,)
            The larger, the likelier.
        """
        log_proba = self.predict_log_proba(X)
        return np.diff(log_proba)[:, 0] if len(self.classes_) == 2 else log_proba

    def predict(self, X: SequencesLike) -> Array:
        """Return the likeliest class of each sequence (eq. 58).

        {takes_sequences}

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

        {takes_sequences}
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

    def score_novelty(self, X: SequencesLike) -> Array:
        """Return how unlike every known class each sequence is.

        {takes_sequences}

        Returns
        -------
        ndarray of shape (n_sequences,)
            Higher where a sequence is like no class, and infinite if none can produce
            it. If `fit` held sequences out, as it does in the recipe, with `fisher` or
            with `groups`, half of those scored above 0 and one in twenty above 1.
            Otherwise, take a threshold from sequences of your own.
        """
        return self._fitted().answers(FittedBank.score_novelty, X, self.n_jobs)[:, 0]

    def explain(self, X: SequencesLike) -> list[Array]:
        """Return the evidence for the predicted class in each frame and feature.

        Windows of one feature are removed in turn, and the drop in the log odds of the
        predicted class is shared among their entries. That takes a few hundred
        predictions for each sequence.

        {takes_sequences}

        Returns
        -------
        list of ndarray of shape (n_frames, n_features)
            Log odds: positive for the predicted class, and negative against it. Missing
            entries, padding, input currents and known states get zero.
        """
        require_sequences(X)
        bank = self._fitted()
        codes = self.predict_log_proba(X).argmax(axis=1)
        return explanation.explain(bank, bank.read(X, self.n_jobs), codes)

    def decode(
        self, X: SequencesLike, word_penalty: float | str = "auto"
    ) -> list[Bunch]:
        """Cut recordings of several classes in a row into labelled segments.

        This is connected-word decoding. Pauses need not have been seen in training.

        {takes_recordings}
        word_penalty : float or "auto", default="auto"
            What each word costs, in nats; more gives fewer words. "auto" is learned by
            the recipe, from strings of held-out training sequences. For a given
            `estimator`, it follows from the usual length and the number of features.

        Returns
        -------
        list of Bunch
            For each recording, the arrays ``labels``, ``starts`` and ``stops``:
            ``labels[i]`` is the class of the frames ``starts[i]:stops[i]``. Frames in
            no segment are pauses.
        """
        require_sequences(X)
        penalty = None
        if not (isinstance(word_penalty, str) and word_penalty == "auto"):
            check_number(
                word_penalty, 'word_penalty, unless it is "auto",', below=1e300
            )
            penalty = float(word_penalty)
        bank = self._fitted()
        return [
            Bunch(labels=self.classes_[codes], starts=starts, stops=stops)
            for codes, starts, stops, _ in decoding.decode(
                bank, bank.read(X, self.n_jobs), penalty
            )
        ]

    def online_filter(self) -> OnlineBankFilter:
        """Start to classify a sequence that arrives one frame at a time.

        Returns
        -------
        OnlineBankFilter
            It holds all the state; the bank does not change.
        """
        return OnlineBankFilter(self._fitted().snapshot())

    def __sklearn_tags__(self) -> Tags:
        return inherit_tags(super().__sklearn_tags__(), [self.estimator])

    def _fitted(self) -> FittedBank:
        """Gather the fitted attributes, which a user may have changed."""
        if "_schema" not in vars(self):  # the check builds all tags, which takes long
            check_is_fitted(self)
        return FittedBank(
            self._schema,
            self.classes_,
            self.class_prior_,
            self.class_count_,
            self._weight_units,
            Members(self.front_end_, self.estimators_, self._plan, self.sharpness_),
            self._cleaning,
            self._has_learned_sharpness,
            self._views,
            self._calibrator,
            self._novelty,
            self._pacing,
        )

    def _keep(self, bank: FittedBank) -> None:
        """Set the fitted attributes."""
        members = bank.members
        self._schema, self.classes_ = bank.schema.describe(self), bank.classes
        self.class_count_, self._weight_units = bank.totals, bank.units
        self.class_prior_, self._novelty = bank.priors, bank.novelty
        self.front_end_, self.estimators_ = members.front_end, members.densities
        self._plan, self.sharpness_ = members.plan, members.sharpness
        self._views, self._calibrator = bank.views, bank.calibrator
        self._cleaning, self._pacing = bank.cleaning, bank.pacing
        self._has_learned_sharpness = bank.has_learned_sharpness
        self.n_iter_ = np.array([getattr(d, "n_iter_", 0) for d in members.densities])
