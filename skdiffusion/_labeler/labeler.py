"""The estimator that labels every frame."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.emission import inherit_tags
from skdiffusion._input.arguments import Seed, check_integer, draw_seed
from skdiffusion._input.columns import Traits
from skdiffusion._input.faults import Monitor
from skdiffusion._input.forms import SequencesLike, is_table
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.targets import (
    Unlabelled,
    check_weights,
    choose_unlabelled,
    read_frame_labels,
)
from skdiffusion._labeler.model import OnlineLabelFilter, evenly_spaced
from skdiffusion._labeler.training import Recording, learn
from skdiffusion._persistence import StoredEstimator
from skdiffusion._training.workers import each


@dataclass(repr=False, eq=False)
class SequenceLabeler(StoredEstimator):
    """Label every frame of long recordings, having seen some that are partly labelled.

    Windows of several lengths are classified, and held-out stretches decide the weight
    of each length. A hidden Markov model, which has learned which class follows which
    and for how long, then smooths the result.

    Parameters
    ----------
    estimator : classifier, default=None
        A classifier of sequences, such as a bank. Its clones get windows, as an array
        of shape (n_windows, n_frames, n_features). None means the recommended recipe:
        ridge regression on Fisher scores, and trees on plain levels. It takes the
        readings of a broken sensor as missing, with a warning.
    unlabelled : "auto", label or None, default="auto"
        The label that marks a frame as having none, as None and NaN always do. None
        makes every other label a class. "auto" means -1, but raises an error where that
        may be a class: beside only 0 and 1, or beside other negative labels.
    random_state : int, RandomState instance or None, default=None
        Overrides the seeds of `estimator`, or that of the recipe, which is fixed.
    n_jobs : int, default=None
        The number of threads. It does not change any result.
    verbose : int, default=0
        Whether to show a progress bar for each stage of training.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    unlabelled_ : label or None
        The label that meant none in `fit`.
    hop_ : int
        The number of frames from one window to the next.
    windows_ : ndarray of shape (n_windows,)
        The lengths of the windows that were kept, in frames.
    transmat_ : ndarray of shape (n_classes, n_classes)
        The probability that a segment of one class is followed by one of another.
    durations_ : ndarray of shape (n_classes,)
        The mean duration of each class's segments, in frames.
    n_features_in_ : int
        The number of columns of each recording.
    feature_names_in_ : ndarray of shape (n_columns,)
        Their names, if the recordings were DataFrames.

    Examples
    --------
    >>> import numpy as np
    >>> from skdiffusion import SequenceLabeler
    >>> y = np.tile(np.repeat(["rest", "shake"], 50), (4, 3))
    >>> X = np.random.default_rng(0).normal(0, np.where(y == "rest", 0.1, 1))[..., None]
    >>> labeler = SequenceLabeler().fit(X[:3], y[:3])
    >>> labeler.predict(X[3:])[0][25::50].tolist()
    ['rest', 'shake', 'rest', 'shake', 'rest', 'shake']
    """

    estimator: BaseEstimator | None = None
    _: KW_ONLY
    unlabelled: Unlabelled = "auto"
    random_state: Seed = None
    n_jobs: int | None = None
    verbose: int = 0

    def fit(self, X: SequencesLike, y: Iterable[ArrayLike]) -> Self:
        """Learn the classes, their order and their durations.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The recordings. NaN marks a missing entry. Frames are evenly spaced, unless
            they have an index of dates, which are then resampled to their usual gap.
        y : list of array-like of shape (n_frames,)
            A label for each frame: text or whole numbers, and None, NaN or `unlabelled`
            where there is none.

        {returns_fitted}
        """
        seed = 0 if self.random_state is None else draw_seed(self.random_state)
        template = self._template(seed)
        schema, data = DataSchema.learn(self, _refuse_table(X), Traits(timing=None))
        rows = _check_rows(y, data)
        unlabelled = choose_unlabelled(rows, self.unlabelled)
        classes, codes = read_frame_labels(rows, unlabelled)
        if len(classes) < 2:
            raise ValueError(
                f"y needs at least two classes, and has {len(classes)}. Frames without "
                "a label are no class; if they are a background, give them a label. If "
                "-1 is a class, pass unlabelled=None."
            )
        monitor = Monitor.learn(data, codes) if template is None else None
        data = monitor.checked(schema, data) if monitor else data
        pairs = zip(evenly_spaced(data), data.split(codes), strict=True)
        recordings = [Recording.of(*recording, own) for recording, own in pairs]
        model, successors, durations = learn(
            recordings, len(classes), template, seed, self.n_jobs, self.verbose
        )
        self._schema, self._model = schema.describe(self), model
        self.classes_, self.transmat_, self.durations_ = classes, successors, durations
        self.hop_, self.windows_ = model.hop, np.unique([n for n, _ in model.views])
        self.unlabelled_, self._monitor = unlabelled, monitor
        return self

    def predict_proba(self, X: SequencesLike, delay: int | None = None) -> list[Array]:
        """Return the probability of each class at each frame.

        {takes_recordings}
        delay : int, default=None
            The most frames after a frame that its answer may depend on. None means all.

        Returns
        -------
        list of ndarray of shape (n_frames, n_classes)
            Each row sums to one.
        """
        return self._probabilities(self._read(X), delay)

    def predict(self, X: SequencesLike, delay: int | None = None) -> list[Array]:
        """Return the likeliest class of each frame.

        {takes_recordings}
        delay : int, default=None
            The most frames after a frame that its answer may depend on. None means all.

        Returns
        -------
        list of ndarray of shape (n_frames,)
            Entries of `classes_`.
        """
        return [self.classes_[p.argmax(axis=1)] for p in self.predict_proba(X, delay)]

    def score(
        self,
        X: SequencesLike,
        y: Iterable[ArrayLike],
        sample_weight: ArrayLike | None = None,
        *,
        delay: int | None = None,
    ) -> float:
        """Return the share of the labelled frames that `predict` gets right.

        {takes_recordings}
        y : list of array-like of shape (n_frames,)
            Their labels, as in `fit`.
        sample_weight : array-like of shape (n_recordings,), default=None
            How often the frames of each recording count.
        delay : int, default=None
            As in `predict`.

        Returns
        -------
        float
            The accuracy.
        """
        data = self._read(X)
        rows = _check_rows(y, data)
        classes, codes = read_frame_labels(rows, self.unlabelled_)
        weights = data.per_frame(check_weights(sample_weight, len(data))) * (codes >= 0)
        if not weights.any():
            raise ValueError("y has no labelled frame to score.")
        if (classes.dtype.kind == "U") != (self.classes_.dtype.kind == "U"):
            raise ValueError(f"y has labels of another type than {self.classes_}.")
        if self.unlabelled_ is None and not np.isin(classes, self.classes_).all():
            choose_unlabelled([classes, self.classes_], self.unlabelled)  # on a new -1
        found = np.vstack(self._probabilities(data, delay)).argmax(axis=1)
        return float(
            np.average(self.classes_[found] == classes[codes], weights=weights)
        )

    def online_filter(self, delay: int = 0) -> OnlineLabelFilter:
        """Start to label one recording while it arrives.

        Parameters
        ----------
        delay : int, default=0
            How many frames each answer waits for.

        Returns
        -------
        OnlineLabelFilter
            Its ``update(frame)`` returns a Bunch of the `index`, the `label` and the
            `probabilities` of the frame `delay` frames back, or None while there is no
            such frame. ``extend(frames)`` lists those for a block, and ``pending()``
            those of the last `delay` frames. They are the answers of
            ``predict([recording], delay)``.
        """
        check_is_fitted(self)
        check_integer(delay, "delay", minimum=0)
        return OnlineLabelFilter(
            self._model, self._schema, self.classes_, int(delay), self._monitor
        )

    def __sklearn_tags__(self) -> Tags:
        # It is no classifier to scikit-learn, whose splitters would stratify on y.
        tags = inherit_tags(super().__sklearn_tags__(), [self.estimator])
        tags.target_tags.required, tags.input_tags.two_d_array = True, False
        return tags

    def _template(self, seed: int) -> BaseEstimator | None:
        """Return the checked `estimator`, with our seed."""
        estimator = self.estimator
        if estimator is None:
            return None
        if not hasattr(estimator, "predict") or hasattr(estimator, "sample"):
            raise TypeError(
                f"estimator must be a classifier of sequences, and {estimator!r} is "
                "not. Put a density in a LikelihoodBankClassifier."
            )
        if self.random_state is None:
            return estimator
        names = [n for n in estimator.get_params() if n.endswith("random_state")]
        return clone(estimator).set_params(**dict.fromkeys(names, seed))

    def _read(self, X: SequencesLike) -> Sequences:
        check_is_fitted(self)
        return self._schema.read(_refuse_table(X))

    def _probabilities(self, data: Sequences, delay: int | None) -> list[Array]:
        if delay is not None:
            check_integer(delay, "delay", minimum=0)
        if self._monitor is not None:
            data = self._monitor.checked(
                self._schema, data, is_causal=delay is not None
            )
        model, recordings = self._model, evenly_spaced(data)
        return list(
            each(lambda x: model.probabilities(*x, delay), recordings, self.n_jobs)
        )


def _refuse_table(X: SequencesLike) -> SequencesLike:
    if hasattr(X, "__len__") and is_table(X):
        raise ValueError(
            "X must be a list of recordings, each of shape (n_frames, n_features), and "
            "is a plain table. For one recording pass [X], and [y]."
        )
    return X


def _check_rows(y: Iterable[ArrayLike] | None, data: Sequences) -> list[ArrayLike]:
    """Return the labels of each recording, if there is one for each frame."""
    if y is None:
        raise ValueError(
            "SequenceLabeler requires y to be passed, but the target y is None."
        )
    rows = list(y)
    if any(np.ndim(row) == 0 for row in rows):
        raise ValueError(
            "y must hold an array for each recording, with a label for each frame. For "
            "one label a sequence, use LikelihoodBankClassifier."
        )
    if len(rows) != len(data):
        raise ValueError(f"X has {len(data)} recordings, but y has {len(rows)}.")
    for index, (row, length) in enumerate(zip(rows, data.lengths, strict=True)):
        if np.shape(row) != (length,):
            raise ValueError(
                f"Recording {index} has {length} frames, but its labels have shape "
                f"{np.shape(row)}. Give each frame a label, None or NaN."
            )
    return rows
