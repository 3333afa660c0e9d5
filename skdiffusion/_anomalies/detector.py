"""Finding odd recordings, and odd stretches of a stream."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._anomalies.model import Detector
from skdiffusion._anomalies.online import OnlineAnomalyFilter
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.ends import from_time_zero, measured_part
from skdiffusion._core.features.profiles import even_sample
from skdiffusion._core.features.trajectories import cut_evenly
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import (
    BaseDensity,
    fit_afresh,
    fitted,
    measure,
    traits_of,
)
from skdiffusion._densities.base.emission import check_inner, inherit_tags, is_of_frames
from skdiffusion._input.arguments import Seed, check_dt, check_number, draw_seed
from skdiffusion._input.columns import Traits
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.targets import check_groups
from skdiffusion._persistence import StoredEstimator

_MOST_VALUES, _KEPT_FRAMES = 1 << 19, (1 << 13, 1 << 17)  # of the training data
_LEAST_KEPT = 8  # recordings, where there are as many
_N_STRETCHES = 16  # are kept of recordings that are too long


@dataclass(repr=False, eq=False)
class SequenceAnomalyDetector(OutlierMixin, StoredEstimator):
    """Learn what is normal, and score whole recordings and single frames.

    It learns from many recordings or from one long one, which may hold a few anomalies.
    It finds spikes, new shapes and levels, broken relations between features, and
    frozen sensors. Low scores are odd. See :doc:`/anomalies`.

    Parameters
    ----------
    estimator : density, default=None
        One of this library's densities. A frame is then odd if a clone of it predicts
        the frame badly, or if a sensor is frozen. None means the recommended recipe,
        which compares patches at several scales of time with those seen in training.
    contamination : float, default=0.05
        The share of new, normal recordings, and of their frames, that are to be marked
        as odd. It is above 0 and at most 0.5.
    dt : float, "index" or "auto", default="auto"
        "index" makes the recipe read each sequence's times from its pandas index, and
        "auto" does if that holds unevenly spaced dates. Long gaps then count as missing
        frames. Any number means that frames are evenly spaced.
    random_state : int, RandomState instance or None, default=None
        Overrides the seed of `estimator`, or that of the recipe, which is fixed.
    n_jobs : int, default=None
        The number of threads. It does not change any result.

    Attributes
    ----------
    offset_, frame_offset_ : float
        A recording, and a frame, is odd if its score is below this.
    estimator_ : density or None
        The fitted clone of `estimator`.
    {column_attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from skdiffusion import SequenceAnomalyDetector
    >>> wave = np.random.default_rng(0).normal(np.sin(np.arange(3000) / 5), 0.1)
    >>> wave[2500] += 2
    >>> detector = SequenceAnomalyDetector().fit([wave[:2000]])
    >>> detector.predict_frames([wave])[0][[2300, 2500]].tolist()
    [1, -1]
    """

    # Without this, routing `groups` to a splitter would be an error.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": False}

    estimator: BaseDensity | None = None
    _: KW_ONLY
    contamination: float = 0.05
    dt: float | str = "auto"
    random_state: Seed = None
    n_jobs: int | None = None

    _model: Detector = field(init=False)
    _schema: DataSchema = field(init=False)

    def fit(
        self, X: SequencesLike, y: object = None, *, groups: ArrayLike | None = None
    ) -> Self:
        """Learn what is normal, and set the thresholds on held-out data.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The recordings, or a Dask bag of them. Of far more than 131,072 frames, or
            half a million values, an even sample of that size is kept.
        {ignored_y}
        groups : array-like of shape (n_sequences,), default=None
            The subject or machine of each recording. Whole groups are then held out, so
            that the thresholds hold for new ones.

        {returns_fitted}
        """
        self._check_arguments()
        density = self.estimator
        traits = Traits.of_time(self.dt) if density is None else traits_of(density)
        schema, data = DataSchema.learn(self, X, traits, y=y, takes_bag=True)
        codes = None if groups is None else check_groups(groups, data)
        data = _bounded(data, _most_frames(schema))
        codes = None if codes is None else codes[data.ids]
        self._learn(schema, traits.is_timed, data, codes)
        return self

    def partial_fit(
        self, X: SequencesLike, y: object = None, *, past_weight: float = 1.0
    ) -> Self:
        """Take more recordings as normal too, and set the thresholds anew.

        Where there is no room for all, the oldest frames are forgotten.

        {takes_recordings}
        {ignored_y}
        past_weight : float, default=1.0
            The share of the earlier frames that is kept: the latest. Below one, the
            detector follows a plant that drifts.

        {returns_fitted}
        """
        check_number(past_weight, "past_weight")
        if not hasattr(self, "offset_"):
            return self.fit(X, y)
        self._check_arguments()
        most, past = _most_frames(self._schema), self._model.data
        new, groups = _bounded(self._read(X), most), self._model.groups
        n_past, room = len(past.frames), max(most - len(new.frames), 0)
        rows = np.arange(n_past - min(int(past_weight * n_past), room, n_past), n_past)
        owners, lengths = np.unique(past.per_frame(past.ids)[rows], return_counts=True)
        data = Sequences.joined([past.gather(rows, lengths), new]) if rows.size else new
        if groups is not None:  # the batch is one more group
            groups = np.append(groups[owners], np.full(len(new), groups.max() + 1))
        self._learn(self._schema, self._is_timed, data, groups)
        return self

    def score_samples(self, X: SequencesLike) -> Array:
        """Return how normal each whole recording is.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The recordings, or a Dask bag of them. One that was trained on gets the
            score that it had while it was held out.

        Returns
        -------
        ndarray of shape (n_sequences,)
            Low scores are odd. Those of normal recordings are near zero.
        """
        oddness = self._read(X).map(self._model.of_recordings, self.n_jobs)
        return -np.concatenate(list(oddness))

    def decision_function(self, X: SequencesLike) -> Array:
        """Return `score_samples` less `offset_`.

        {takes_recordings}

        Returns
        -------
        ndarray of shape (n_sequences,)
            Negative for a recording that is odd.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: SequencesLike) -> Array:
        """Tell which recordings are odd.

        {takes_recordings}

        Returns
        -------
        ndarray of shape (n_sequences,)
            -1 for those, and 1 for the others.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def score_frames(self, X: SequencesLike) -> list[Array]:
        """Return how normal each frame is, amid the frames around it.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The recordings, or a Dask bag of them.

        Returns
        -------
        list of ndarray of shape (n_frames,)
            At most zero. Low scores are odd.
        """
        return [-oddness.sum(axis=1) for oddness in self._of_frames(X, explains=False)]

    def predict_frames(self, X: SequencesLike) -> list[Array]:
        """Tell which frames are odd.

        {takes_recordings}

        Returns
        -------
        list of ndarray of shape (n_frames,)
            -1 for those, and 1 for the others. ``labels_to_intervals(labels,
            unlabelled=1)`` turns them into events.
        """
        return [np.where(x < self.frame_offset_, -1, 1) for x in self.score_frames(X)]

    def explain(self, X: SequencesLike) -> list[Array]:
        """Return how odd each feature is at each frame.

        {takes_recordings}

        Returns
        -------
        list of ndarray of shape (n_frames, n_features)
            High where a feature is odd. A row adds up to minus its frame's score.
        """
        results, density = self._of_frames(X, explains=True), self.estimator_
        if density is None:
            return results
        columns = np.eye(self._schema.n_features)[fitted(density).columns.features]
        return [oddness @ columns for oddness in results]

    def online_filter(self) -> OnlineAnomalyFilter:
        """Start to score a stream while it arrives, in frames or in blocks of them.

        Returns
        -------
        OnlineAnomalyFilter
            It holds all the state; the detector does not change.
        """
        check_is_fitted(self)
        return OnlineAnomalyFilter(
            self._model, self._schema, self._is_timed, self.frame_offset_
        )

    def __sklearn_tags__(self) -> Tags:
        return inherit_tags(super().__sklearn_tags__(), [self.estimator])

    def _check_arguments(self) -> None:
        check_dt(self.dt)
        check_inner(self.estimator, "scores of frames")
        check_number(self.contamination, "contamination", positive=True)
        if self.contamination > 0.5:
            raise ValueError(
                f"contamination must be at most 0.5, got {self.contamination}."
            )
        if self.estimator is not None and self.dt not in ("auto", 1.0):
            raise ValueError(
                "dt belongs to the default recipe. With an estimator, set it on that."
            )

    def _read(self, X: SequencesLike) -> Sequences:
        check_is_fitted(self)
        traits = Traits(not is_of_frames(self.estimator_), self._is_timed)
        return self._schema.read(X, traits, takes_bag=True)

    def _of_frames(self, X: SequencesLike, *, explains: bool) -> list[Array]:
        data = self._read(X)
        of_frames = partial(self._model.of_frames, explains=explains)
        return data.split(np.vstack(list(data.map(of_frames, self.n_jobs))))

    def _learn(
        self, schema: DataSchema, is_timed: bool, data: Sequences, groups: Array | None
    ) -> None:
        data = from_time_zero(measured_part(data))
        columns = range(schema.n_features)
        schema.require_observed(np.fmax.reduce(data.frames), columns)
        seed = self.random_state
        if seed is None:
            seed = getattr(self.estimator, "random_state", None) or 0
        seed, template = draw_seed(seed), self.estimator

        def fit(some: Sequences) -> BaseDensity:
            density = clone(template).set_params(random_state=seed)
            own = replace(schema, owner=type(density).__name__)
            codes = np.zeros(len(some), dtype=np.intp)
            summary = measure(density, own, some, codes, is_shared=False)
            return fit_afresh(density, own, summary, some)[0]

        data = replace(data.take(np.arange(len(data))), ids=np.arange(len(data)))
        features = data
        if template is not None:
            features = traits_of(template).columns(schema.column_names).separate(data)
        model, frames, recordings = Detector.learn(
            data, features, groups, template and fit, seed, self.n_jobs
        )
        self._model, self._schema, self._is_timed = (
            model,
            schema.describe(self),
            is_timed,
        )
        self.estimator_: BaseDensity | None = model.judge.density
        self.offset_ = float(np.quantile(-recordings, self.contamination))
        self.frame_offset_ = float(np.quantile(-frames, self.contamination))


def _most_frames(schema: DataSchema) -> int:
    return int(np.clip(_MOST_VALUES // schema.n_features, *_KEPT_FRAMES))


def _bounded(data: Sequences, most: int) -> Sequences:
    """Return all the data or, if it has too many frames, evenly spaced parts of it."""
    n_wanted = -(-len(data) * most // len(data.frames))
    data = data.take(even_sample(len(data), max(n_wanted, _LEAST_KEPT))).fetched()
    if len(data.frames) <= 1.5 * most:
        return data
    pieces = cut_evenly(data, -(-data.lengths * _N_STRETCHES // most))
    return pieces.take(
        even_sample(len(pieces), len(pieces) * most // len(pieces.frames))
    )
