"""Displays of the bank and of the labeler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._densities.base.density import BaseDensity, state_of
from skdiffusion._input.arguments import check_integer
from skdiffusion._input.columns import column_indices
from skdiffusion._input.containers import Labelled, is_pandas
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.targets import Unlabelled, choose_unlabelled
from skdiffusion.plotting._base import Display, Drawn, alone, pattern
from skdiffusion.preprocessing import labels_to_intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CURVE_HEIGHT = 0.8  # of a feature's band
_SHADE = 1.4  # the colours end this far beyond the evidence, so curves stay visible


@dataclass(kw_only=True, eq=False, repr=False)
class EvidenceDisplay(Display):
    """The probability of each class, as the frames of a sequence arrive.

    Parameters
    ----------
    lengths : ndarray of shape (n_points,)
        How many frames have been seen.
    probabilities : ndarray of shape (n_points, n_classes)
        What the classifier says of the sequence so far.
    display_labels : array-like of shape (n_classes,)
        The names of the classes.
    """

    lengths: Array
    probabilities: Array
    display_labels: Array

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        sequence: ArrayLike,
        *,
        n_points: int = 100,
        display_labels: ArrayLike | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Classify ever longer beginnings of one sequence.

        On words and strokes, the default bank's `predict_proba` reads a beginning as a
        whole one, so its `online_filter` answers instead.

        Parameters
        ----------
        estimator : classifier
            A fitted bank, or a pipeline or search that ends in one.
        sequence : array-like of shape (n_frames, n_features)
            One sequence.
        n_points : int, default=100
            The most beginnings to classify.
        display_labels : array-like of shape (n_classes,), default=None
            None means the estimator's `classes_`.
        {ax}

        Returns
        -------
        EvidenceDisplay
        """
        check_integer(n_points, "n_points", minimum=1)
        if not hasattr(estimator, "predict_proba"):
            raise TypeError(f"This needs a classifier, got {type(estimator).__name__}.")
        check_is_fitted(estimator)
        names = np.asarray(
            estimator.classes_ if display_labels is None else display_labels
        )
        if names.shape != estimator.classes_.shape:
            raise ValueError(f"display_labels needs {len(estimator.classes_)} names.")
        (whole,) = alone(sequence)
        stops = np.unique(-(-len(whole) * np.arange(1, n_points + 1) // n_points))
        steps, final = _split_steps(estimator)
        if getattr(getattr(final, "front_end_", None), "aligned_", False):
            (seen,) = [whole] if steps is None else steps.transform([whole])
            # A transformer may have changed the number of frames.
            places = -(-stops * len(seen) // len(whole)) - 1
            probabilities = _filtered(final, seen)[places]
        else:
            rows = whole.iloc if is_pandas(whole) else whole
            probabilities = estimator.predict_proba([rows[:stop] for stop in stops])
        display = cls(lengths=stops, probabilities=probabilities, display_labels=names)
        return display.plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        lines = ax.plot(self.lengths, self.probabilities)
        for index, line in enumerate(lines):
            line.set_linestyle(pattern(index, ["-", "--", ":", "-."]))
        ax.set_ylim(-0.03, 1.03)
        entries = zip(lines, map(str, self.display_labels), strict=True)
        return "frames seen", "probability", list(entries)


@dataclass(kw_only=True, eq=False, repr=False)
class ExplanationDisplay(Display):
    """Each feature of a sequence, on a band coloured by its evidence for a class.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
        The sequence. Each feature is scaled to fill its band.
    evidence : ndarray of shape (n_frames, n_features)
        Red where it speaks for the class, and blue where it speaks against it.
    label : str
        The name of the class.
    feature_names : list of str
        The name of each band.
    """

    frames: Array
    evidence: Array
    label: str
    feature_names: list[str]

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        sequence: ArrayLike,
        *,
        feature_names: ArrayLike | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Explain the prediction for one sequence.

        Parameters
        ----------
        estimator : classifier
            A fitted bank, or a pipeline or search that ends in one. Of a pipeline, the
            picture shows the frames and features that reach the bank.
        sequence : array-like of shape (n_frames, n_features)
            One sequence.
        feature_names : array-like of shape (n_features,), default=None
            None means the names of the columns, or else their positions.
        {ax}

        Returns
        -------
        ExplanationDisplay
        """
        steps, bank = _split_steps(estimator)
        X = alone(sequence) if steps is None else steps.transform(alone(sequence))
        if not hasattr(bank, "explain"):
            raise TypeError(f"This needs a bank, got {type(bank).__name__}.")
        (evidence,), n_features = bank.explain(X), bank.n_features_in_
        if feature_names is None:
            feature_names = getattr(bank, "feature_names_in_", range(n_features))
        if np.shape(feature_names) != (n_features,):
            raise ValueError(f"feature_names needs {n_features} names.")
        member = bank.estimators_[0] if bank.front_end_ is None else None
        if isinstance(member, BaseDensity):
            schema = state_of(member).schema
            frames = schema.numbers(schema.cells(X).frames)
        else:
            frames = DataSchema.learn(None, X)[1].frames
        display = cls(
            frames=frames,
            evidence=evidence,
            label=str(bank.predict(X)[0]),
            feature_names=[str(name) for name in np.asarray(feature_names)],
        )
        return display.plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        limit = _SHADE * (np.abs(self.evidence).max() or 1.0)
        image = ax.imshow(
            self.evidence.T,
            cmap="RdBu_r",
            vmin=-limit,
            vmax=limit,
            aspect="auto",
            interpolation="nearest",
        )
        low, high = np.fmin.reduce(self.frames), np.fmax.reduce(self.frames)
        heights = (self.frames - (low + high) / 2) / np.where(high > low, high - low, 1)
        bands = np.arange(len(self.feature_names))
        # An image's vertical axis points down.
        ax.plot(bands - _CURVE_HEIGHT * heights, color="black", linewidth=1)
        ax.set_yticks(bands, self.feature_names, parse_math=False)
        entries = [  # of empty patches, which only the legend shows
            (ax.fill([], [], color=image.cmap(shade))[0], f"{side} {self.label}")
            for side, shade in (("for", 0.8), ("against", 0.2))
        ]
        return "frame", "", entries


@dataclass(kw_only=True, eq=False, repr=False)
class SegmentDisplay(Display):
    """The true segments of a recording, above those that were found.

    Parameters
    ----------
    true, found : Bunch
        The `starts`, `stops` and `labels` of segments, as from
        `preprocessing.labels_to_intervals` or a bank's ``decode``.
    """

    true: Bunch
    found: Bunch

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        sequence: ArrayLike,
        y: ArrayLike,
        *,
        ax: Axes | None = None,
    ) -> Self:
        """Label one recording, and draw the result.

        Parameters
        ----------
        estimator : SequenceLabeler
            Fitted; or a pipeline or search that ends in one.
        sequence : array-like of shape (n_frames, n_features)
            One recording.
        y : array-like of shape (n_frames,)
            Its true labels, as in ``fit``. Frames without one stay blank.
        {ax}

        Returns
        -------
        SegmentDisplay
        """
        (found,) = estimator.predict(alone(sequence))
        unlabelled = getattr(_split_steps(estimator)[1], "unlabelled_", "auto")
        return cls.from_predictions(y, found, unlabelled=unlabelled, ax=ax)

    @classmethod
    def from_predictions(
        cls,
        y_true: ArrayLike,
        y_pred: ArrayLike,
        *,
        unlabelled: Unlabelled = "auto",
        ax: Axes | None = None,
    ) -> Self:
        """Draw two labellings of one recording.

        Parameters
        ----------
        y_true, y_pred : array-like of shape (n_frames,)
            A label for each frame. Frames with None, NaN or `unlabelled` stay blank.
        unlabelled : "auto", label or None, default="auto"
            As in `SequenceLabeler`.
        {ax}

        Returns
        -------
        SegmentDisplay
        """
        if np.shape(y_true) != np.shape(y_pred):
            raise ValueError(
                f"The true labels have shape {np.shape(y_true)} and the found ones "
                f"{np.shape(y_pred)}; both need a label for each frame."
            )
        rows = y_true, y_pred
        unlabelled = choose_unlabelled(rows, unlabelled)
        true, found = (labels_to_intervals(row, unlabelled=unlabelled) for row in rows)
        return cls(true=true, found=found).plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        entries = []
        for index, name in enumerate(sorted({*self.true.labels, *self.found.labels})):
            for height, row in enumerate([self.found, self.true]):
                spans = np.column_stack([row.starts, row.stops - row.starts])
                bars = ax.broken_barh(
                    spans[row.labels == name].tolist(),
                    (height - 0.4, 0.8),
                    facecolor=f"C{index}",
                    hatch=pattern(index, ["", "//", "..", "xx"]),
                )
            entries.append((bars, str(name)))
        ax.set_yticks([0, 1], ["found", "true"])
        ax.set_xlim(0, 1.25 * ax.get_xlim()[1])  # room for the legend
        return "frame", "", entries


def _split_steps(estimator: BaseEstimator) -> tuple[Pipeline | None, BaseEstimator]:
    """Return any transformers of a pipeline or a search, and the last step."""
    best = getattr(estimator, "best_estimator_", estimator)
    if not isinstance(best, Pipeline):
        return None, best
    return best[:-1] if len(best) > 1 else None, best[-1]


def _filtered(bank: BaseEstimator, sequence: Labelled) -> Array:
    """Return what the bank's online filter says after each frame."""
    bank.predict_proba([sequence])  # refuses what the bank cannot read
    answers = bank.online_filter().extend(sequence)
    return np.array([answer.probabilities for answer in answers])


@dataclass(kw_only=True, eq=False, repr=False)
class AnomalyDisplay(Display):
    """One feature of a recording, with its scores below it, and the alarms behind both.

    Parameters
    ----------
    values, scores : ndarray of shape (n_frames,)
        The feature, and the score of each frame.
    offset : float
        A lower score is an alarm.
    y_label : str
        The name of the feature.

    Attributes
    ----------
    score_ax_ : matplotlib Axes
        That of the scores.
    """

    values: Array
    scores: Array
    offset: float
    y_label: str

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        sequence: ArrayLike,
        *,
        feature: int | str | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Score the frames of one recording.

        Parameters
        ----------
        estimator : SequenceAnomalyDetector
            Fitted; or a pipeline or search that ends in one.
        sequence : array-like of shape (n_frames, n_features)
            One recording.
        feature : int or str, default=None
            The column to show, as the detector gets it. None means the oddest.
        {ax}

        Returns
        -------
        AnomalyDisplay
        """
        steps, detector = _split_steps(estimator)
        if not hasattr(detector, "predict_frames"):
            raise TypeError(f"This needs a detector, got {type(detector).__name__}.")
        X = alone(sequence) if steps is None else steps.transform(alone(sequence))
        (oddness,) = detector.explain(X)
        names = list(getattr(detector, "feature_names_in_", [None] * oddness.shape[1]))
        oddest = int(oddness.max(axis=0).argmax())
        (column,) = column_indices(
            [oddest if feature is None else feature], "feature", names
        )
        values = np.reshape(X[0], oddness.shape)[:, column]
        return cls(
            values=np.asarray(values, float),
            scores=-oddness.sum(axis=1),
            offset=detector.frame_offset_,
            y_label=names[column] or f"feature {column}",
        ).plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        self.score_ax_ = below = ax.twinx()
        (signal,) = ax.plot(self.values, color="black", linewidth=1)
        (score,) = below.plot(self.scores, color="C0")
        limit = below.axhline(self.offset, color="C3", linestyle=":")
        # The signal takes the upper part, and the score the lower.
        (low, high), (least, most) = ax.get_ylim(), below.get_ylim()
        ax.set_ylim(low - (high - low) / 2, high)
        below.set(ylim=(least, most + 2 * (most - least)), ylabel="score")
        below.set_yticks([tick for tick in below.get_yticks() if least <= tick <= 0])
        edges = np.flatnonzero(np.diff(self.scores < self.offset, prepend=0, append=0))
        alarms = ax.broken_barh(
            np.column_stack([edges[::2] - 0.5, edges[1::2] - edges[::2]]).tolist(),
            (0, 1),
            transform=ax.get_xaxis_transform(),
            facecolor="C3",
            alpha=0.25,
        )
        names = "data", "score", "threshold", "alarm"
        entries = zip((signal, score, limit, alarms), names, strict=True)
        return "frame", self.y_label, list(entries)
