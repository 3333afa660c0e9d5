"""Features of the course of a sequence: deltas, a clock, and the bank's front end."""

from __future__ import annotations

from copy import copy
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaned, Cleaning
from skdiffusion._core.features.front_end import NARROW, FrontEnd
from skdiffusion._core.features.trajectories import append_deltas, progress
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.arguments import check_dt, check_integer, check_option
from skdiffusion._input.columns import Traits
from skdiffusion._input.faults import clean, learn_cleaning
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.targets import class_codes
from skdiffusion.preprocessing._base import SequenceTransformer

_PRIVATE = ("speeds", "cleaning")
_ATTRIBUTES = {
    field.name: f"_{field.name}" if field.name in _PRIVATE else f"{field.name}_"
    for field in fields(FrontEnd)
}


class _TimeFeatures(SequenceTransformer):
    """A transformer that reads the times of frames as its `dt` says."""

    dt: float | str

    def fit(self, X: SequencesLike, y: ArrayLike | None = None) -> Self:
        """Check the arguments and record the features; nothing is learned.

        {takes_sequences_or_table}
        {ignored_y}

        {returns_self}
        """
        schema, data = DataSchema.learn(self, X, self._checked_traits(), y=y)
        self._check_data(data)
        self._schema = schema.describe(self)
        return self

    def _check_arguments(self) -> None:
        """Refuse any wrong argument besides `dt`."""

    def _check_data(self, data: Sequences) -> None:
        """Refuse validated data that could not be transformed."""

    def _checked_traits(self) -> Traits:
        self._check_arguments()
        check_dt(self.dt)
        return Traits.of_time(self.dt)

    @property
    def _is_timed(self) -> bool:
        return self._checked_traits().is_timed

    def _transform(self, X: SequencesLike) -> Sequences:
        data = self._schema.read(X, self._checked_traits())
        self._check_data(data)
        return self._apply(data)


@dataclass(repr=False, eq=False)
class DeltaFeatures(_TimeFeatures):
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
    {column_attributes}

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

    method: str = "regression"
    _: KW_ONLY
    width: int = 1
    order: int = 1
    dt: float | str = "auto"

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the input's names, then those names after `delta_` and `delta2_`.

        {takes_names_and_returns_names}
        """
        names = super().get_feature_names_out(input_features)
        prefixes = ("", "delta_", "delta2_")[: self.order + 1]
        return np.array([f"{p}{name}" for p in prefixes for name in names], object)

    def _check_arguments(self) -> None:
        check_option(self.method, "method", ("regression", "backward"))
        check_integer(self.width, "width", minimum=1)
        check_integer(self.order, "order", minimum=1)
        if self.order > 2:
            raise ValueError(f"order must be 1 or 2, got {self.order}.")

    @property
    def _window(self) -> tuple[int, int]:
        return (self.width, self.width) if self.method == "regression" else (1, 0)

    @property
    def _reach(self) -> tuple[int, int]:
        before, after = self._window
        return self.order * before, self.order * after

    def _apply(self, data: Sequences) -> Sequences:
        dt = 1.0 if isinstance(self.dt, str) else float(self.dt)
        return replace(data, frames=append_deltas(data, self._window, self.order, dt))


@dataclass(repr=False, eq=False)
class ClockFeatures(_TimeFeatures):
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
    {column_attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from skdiffusion.preprocessing import ClockFeatures
    >>> ClockFeatures(2).fit_transform([np.array([5.0, 6.0, 7.0])])[0].round(2)
    array([[5.  , 0.88, 0.12],
           [6.  , 0.5 , 0.5 ],
           [7.  , 0.12, 0.88]])
    """

    n_bumps: int = 10
    _: KW_ONLY
    dt: float | str = "auto"

    _live_advice = (
        "Leave it out, and let DiffusionNetworkDensity(clock=True) infer how far the "
        "sequence has come."
    )

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the input's names, then "clock0", "clock1" and so on.

        {takes_names_and_returns_names}
        """
        names = super().get_feature_names_out(input_features)
        return np.array([*names, *(f"clock{i}" for i in range(self.n_bumps))], object)

    def _check_arguments(self) -> None:
        check_integer(self.n_bumps, "n_bumps", minimum=2)

    def _check_data(self, data: Sequences) -> None:
        require_memory(3.0 * len(data.frames) * self.n_bumps, f"n_bumps={self.n_bumps}")

    def _apply(self, data: Sequences) -> Sequences:
        place = progress(data)[:, None] * (self.n_bumps - 1)
        bumps = softmax(-2 * (place - np.arange(self.n_bumps)) ** 2, axis=1)
        return replace(data, frames=np.hstack([data.frames, bumps]))


class TrajectoryFeatures(_TimeFeatures):
    """Describe each frame by its place on the path and by the motion around it.

    This is the front end of the default bank. It drops padding, glitches, clocks, the
    readings of broken sensors, and columns that are constant within each sequence. It
    then standardises the features, fills in missing entries, shortens long sequences,
    and appends velocities.
    Paths of up to three features also get accelerations and longer displacements, and
    sequences that follow a common course get a clock. The manual gives the rules.

    The new frames are evenly spaced, and need not be as many as the old. So sequences
    come back as arrays, also if they were DataFrames.

    Parameters
    ----------
    dt : float, "index" or "auto", default="auto"
        "index" reads each sequence's times from its index, and resamples it at even
        times. "auto" does if that holds unevenly spaced dates, and counts in their
        usual gap. Any number means that frames are evenly spaced.
    causal : bool, default=False
        Whether all motion is the change since an earlier frame, and there is no
        clock, as in the default bank. Nothing then looks ahead but the cleaning.

    Attributes
    ----------
    limits_ : ndarray of shape (2, n_features)
        The least and the greatest value of each feature; others are clipped.
    mean_, scale_ : ndarray of shape (n_features,)
        The mean and the standard deviation of each feature that is used.
    support_ : ndarray of bool of shape (n_features,)
        The features that are used: those that vary within a sequence and their limits.
    step_ : float
        The time between resampled frames, or one if there are no times.
    aligned_ : bool
        Whether the sequences of a class follow a common course, as words and strokes
        do and repeated movements do not.
    block_size_ : int
        About how many frames are averaged into one.
    {column_attributes}

    Examples
    --------
    >>> from skdiffusion.datasets import load_japanese_vowels
    >>> from skdiffusion.preprocessing import TrajectoryFeatures
    >>> X, y = load_japanese_vowels(return_X_y=True)
    >>> X[0].shape, TrajectoryFeatures().fit_transform(X, y)[0].shape
    ((20, 12), (20, 25))
    """

    support_: Array
    aligned_: bool
    block_size_: int

    _live_advice = (
        "Its cleaning does so even with causal=True. Leave it out and use the default "
        "LikelihoodBankClassifier(), whose filter makes such features live, or use "
        "SequenceScaler and DeltaFeatures."
    )

    def __init__(self, *, dt: float | str = "auto", causal: bool = False) -> None:
        self.dt, self.causal = dt, causal

    def fit(
        self,
        X: SequencesLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Measure the sequences.

        {takes_sequences_or_table}
        y : array-like of shape (n_sequences,), default=None
            Their classes. None, or a continuous target, puts all in one.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts.

        {returns_self}
        """
        schema, data = DataSchema.learn(
            self, X, self._checked_traits(), y=y, sample_weight=sample_weight
        )
        codes, data = class_codes(y, data), schema.counted(data, sample_weight)
        codes = codes[data.ids]
        fit_front_end(self, schema, *learn_cleaning(schema, data, codes), codes)
        return self

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the names of the features in use, then of those made from them.

        {takes_names_and_returns_names}
        """
        names = super().get_feature_names_out(input_features)[self.support_]
        kinds = ["", "change_" if self.causal else "velocity_"]
        if self.causal:
            kinds += [f"change{lag}_" for lag in front_end_of(self).causal.lags]
        elif len(names) <= NARROW:
            kinds += [f"{way}{n}_" for n in (1, 2) for way in ("back", "ahead")]
            kinds += ["acceleration_"]
        kinds += ["variance_", "roughness_"] * (self.block_size_ > 1 + self.causal)
        made = [kind + name for kind in kinds for name in names]
        has_clock = self.aligned_ and not self.causal
        return np.array(made + ["clock"] * has_clock, dtype=object)

    def _apply(self, data: Sequences) -> Sequences:
        front_end = front_end_of(self)
        cleaned = clean(self._schema, front_end.cleaning, data)
        return front_end.apply(cleaned, is_causal=self.causal)

    def _sequences(self, X: SequencesLike, data: Sequences) -> list[Array]:
        return data.split(data.frames)


def fit_front_end(
    features: TrajectoryFeatures,
    schema: DataSchema,
    cleaning: Cleaning,
    cleaned: Cleaned,
    codes: Array,
) -> None:
    """Fit the transformer to cleaned data, whose classes `codes` number."""
    learned = vars(FrontEnd.learn(cleaning, cleaned, codes))
    features.__dict__.update(
        {attribute: learned[field] for field, attribute in _ATTRIBUTES.items()},
        _schema=schema.describe(features),
    )


def front_end_of(features: TrajectoryFeatures) -> FrontEnd:
    """Return what a fitted transformer computes with, from its attributes."""
    attributes = vars(features)
    return FrontEnd(**{field: attributes[name] for field, name in _ATTRIBUTES.items()})


def with_cleaning(
    features: TrajectoryFeatures, cleaning: Cleaning
) -> TrajectoryFeatures:
    """Return a copy of a fitted transformer that cleans by other limits."""
    features = copy(features)
    setattr(features, _ATTRIBUTES["cleaning"], cleaning)
    return features
