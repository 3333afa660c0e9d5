"""The display of a recording's segments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Bunch

from skdiffusion._input.frame_labels import Unlabelled, choose_unlabelled
from skdiffusion.plotting._base import Display, Drawn, alone, pattern, split_steps
from skdiffusion.preprocessing import labels_to_intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
        ax : matplotlib Axes, default=None
            Where to draw. None makes a new figure.

        Returns
        -------
        SegmentDisplay
        """
        (found,) = estimator.predict(alone(sequence))
        unlabelled = getattr(split_steps(estimator)[1], "unlabelled_", "auto")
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
        ax : matplotlib Axes, default=None
            Where to draw. None makes a new figure.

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
