"""Displays of a classifier."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._input.arguments import check_integer
from skdiffusion._input.containers import is_pandas
from skdiffusion._input.forms import stack
from skdiffusion._input.times import UNEVEN
from skdiffusion.plotting._base import Display, Drawn, alone, pattern, split_steps

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
        ax : matplotlib Axes, default=None
            Where to draw. None makes a new figure.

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
        steps, final = split_steps(estimator)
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


def _filtered(bank: BaseEstimator, sequence: Any) -> Array:
    """Return what the bank's online filter says after each frame."""
    bank.predict_proba([sequence])  # refuses what the bank cannot read
    frames = stack([sequence]).frames
    is_timed = bank.front_end_.dt == "index" or bank._schema.spacing == UNEVEN
    times = sequence.index if is_timed else [None] * len(frames)
    live = bank.online_filter()
    pairs = zip(frames, times, strict=True)
    return np.array([live.update(x, time=time).probabilities for x, time in pairs])
