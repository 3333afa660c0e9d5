"""Displays of a classifier."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._input.arguments import check_integer
from skdiffusion._input.forms import is_pandas
from skdiffusion.plotting._base import Display, Drawn, alone, pattern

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
        What the classifier says of the sequence, were it to end there.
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

        On words and strokes, the default bank reads a beginning as a whole one, and
        this warns. A bank of HMMs can decide early.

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
        final = getattr(estimator, "best_estimator_", estimator)
        final = final[-1] if isinstance(final, Pipeline) else final
        if getattr(getattr(final, "front_end_", None), "aligned_", False):
            warnings.warn(
                "This bank lays its clock over each beginning as if that were whole, "
                "so its early probabilities mislead. Use a bank of HMMs for those.",
                UserWarning,
                stacklevel=2,
            )
        (whole,) = alone(sequence)
        rows = whole.iloc if is_pandas(whole) else whole
        stops = np.unique(-(-len(whole) * np.arange(1, n_points + 1) // n_points))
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
