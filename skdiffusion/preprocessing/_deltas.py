"""Rates of change as features."""

from __future__ import annotations

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.trajectories import METHODS, append_deltas
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.arguments import (
    check_dt,
    check_integer,
    check_option,
    timing,
)
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.layout import check_table
from skdiffusion._input.schema import DataSchema
from skdiffusion.preprocessing._base import SequenceOutput, TableOutput


class DeltaFeatures(SequenceOutput, TableOutput):
    """Append each feature's rate of change to the frames.

    A delta is the slope of the least-squares line through a window of frames. Missing
    entries and frames beyond the ends of the sequence are left out of the window.

    Parameters
    ----------
    method : {"regression", "backward"}, default="regression"
        The window. "regression" runs from ``t - width`` to ``t + width``, as is usual
        in speech recognition. "backward" gives ``(x[t] - x[t - 1]) / dt``, which
        never looks ahead.
    width : int, default=1
        Frames on each side in the regression window. One gives central differences.
        The backward difference ignores it.
    order : {1, 2}, default=1
        With 2, the deltas of the deltas are appended too.
    dt : float, "index" or "auto", default="auto"
        The time between frames, or "index" to read each sequence's times from its
        index, where datetimes and timedeltas give slopes per second. "auto" gives
        slopes per frame or, for unevenly spaced dates, per usual gap in `fit`.

    Attributes
    ----------
    n_features_in_ : int
        The number of features in a frame.
    feature_names_in_ : ndarray of shape (n_features,)
        Only when the sequences are DataFrames whose column names are strings.

    Notes
    -----
    A delta is NaN where its entry is missing, or where all the others in its window
    are. It is zero where the window holds no other frame: in a sequence of one frame,
    and at the first frame of a backward difference.

    Examples
    --------
    >>> import numpy as np
    >>> from skdiffusion.preprocessing import DeltaFeatures
    >>> DeltaFeatures().fit_transform([np.array([0.0, 1.0, 4.0, 9.0])])[0].T
    array([[0., 1., 4., 9.],
           [1., 2., 4., 5.]])
    """

    def __init__(
        self,
        method: str = "regression",
        *,
        width: int = 1,
        order: int = 1,
        dt: float | str = "auto",
    ) -> None:
        self.method = method
        self.width = width
        self.order = order
        self.dt = dt

    def fit(self, X: SequencesLike, y: object = None) -> Self:
        """Check the arguments and record the features; nothing is learned.

        Parameters
        ----------
        X : sequences
            Each of shape (n_frames, n_features).
        y : ignored
            Present for the sake of pipelines.

        Returns
        -------
        self
        """
        self._check_arguments()
        schema, data = DataSchema.learn(self, X, timed=timing(self.dt))
        check_table(X, data, y)
        self._schema = schema.describe(self)
        return self

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the input's names, then those names after `delta_` and `delta2_`.

        Parameters
        ----------
        input_features : array-like of str, default=None
            By default `feature_names_in_`, or else "x0", "x1" and so on.

        Returns
        -------
        ndarray of str objects
        """
        names = super().get_feature_names_out(input_features)
        prefixes = ("", "delta_", "delta2_")[: self.order + 1]
        return np.array([f"{p}{name}" for p in prefixes for name in names], object)

    def _check_arguments(self) -> None:
        check_option(self.method, "method", METHODS)
        check_integer(self.width, "width", minimum=1)
        check_integer(self.order, "order", minimum=1)
        if self.order > 2:
            raise ValueError(f"order must be 1 or 2, got {self.order}.")
        check_dt(self.dt)

    def _transform(self, X: SequencesLike) -> tuple[Sequences, Array]:
        self._check_arguments()
        self._schema.check_form(X, of_time=True)
        data = self._schema.read(X, timed=self.dt == "index")
        dt = 1.0 if isinstance(self.dt, str) else float(self.dt)
        return data, append_deltas(
            data, method=self.method, width=self.width, order=self.order, dt=dt
        )
