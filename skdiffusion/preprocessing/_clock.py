"""The passing of time as features."""

from __future__ import annotations

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.trajectories import progress
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.arguments import check_dt, check_integer, timing
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.layout import check_table
from skdiffusion._input.schema import DataSchema
from skdiffusion.preprocessing._base import SequenceOutput, TableOutput


class ClockFeatures(SequenceOutput, TableOutput):
    """Append bumps that rise and fall in turn over each sequence's own duration.

    As the `input_columns` of a diffusion network, they let its mean follow a path. The
    density is then conditional on the duration. A clock is of no use on periodic data.

    Parameters
    ----------
    n_bumps : int, default=10
        The number of new columns. They are Gaussian, evenly spaced, and sum to one.
    dt : float, "index" or "auto", default="auto"
        "index" reads each sequence's times from its index, and "auto" does if that
        holds unevenly spaced dates. Any number means that frames are evenly spaced.

    Attributes
    ----------
    n_features_in_ : int
        The number of features in a frame.
    feature_names_in_ : ndarray of shape (n_features,)
        Only when the sequences are DataFrames whose column names are strings.

    Examples
    --------
    >>> import numpy as np
    >>> from skdiffusion.preprocessing import ClockFeatures
    >>> ClockFeatures(2).fit_transform([np.array([5.0, 6.0, 7.0])])[0].round(2)
    array([[5.  , 0.88, 0.12],
           [6.  , 0.5 , 0.5 ],
           [7.  , 0.12, 0.88]])
    """

    def __init__(self, n_bumps: int = 10, *, dt: float | str = "auto") -> None:
        self.n_bumps = n_bumps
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
        self._require_room(data)
        self._schema = schema.describe(self)
        return self

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the input's names, then "clock0", "clock1" and so on.

        Parameters
        ----------
        input_features : array-like of str, default=None
            By default `feature_names_in_`, or else "x0", "x1" and so on.

        Returns
        -------
        ndarray of str objects
        """
        names = super().get_feature_names_out(input_features)
        return np.array([*names, *(f"clock{i}" for i in range(self.n_bumps))], object)

    def _check_arguments(self) -> None:
        check_integer(self.n_bumps, "n_bumps", minimum=2)
        check_dt(self.dt)

    def _require_room(self, data: Sequences) -> None:
        require_memory(3.0 * len(data.frames) * self.n_bumps, f"n_bumps={self.n_bumps}")

    def _transform(self, X: SequencesLike) -> tuple[Sequences, Array]:
        self._check_arguments()
        self._schema.check_form(X, of_time=True)
        data = self._schema.read(X, timed=self.dt == "index")
        self._require_room(data)
        place = progress(data)[:, None] * (self.n_bumps - 1)
        bumps = softmax(-2 * (place - np.arange(self.n_bumps)) ** 2, axis=1)
        return data, np.hstack([data.frames, bumps])
