"""The front end of the default bank."""

from __future__ import annotations

from copy import copy
from dataclasses import fields
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaned, Cleaning
from skdiffusion._core.features.front_end import NARROW, FrontEnd
from skdiffusion._core.sequences import Sequences
from skdiffusion._input import bags
from skdiffusion._input.arguments import check_dt, timing
from skdiffusion._input.faults import clean, learn_cleaning
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.layout import check_table
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.targets import class_codes
from skdiffusion.preprocessing._base import SequenceOutput, TableOutput

_PRIVATE = ("speeds", "cleaning")
_ATTRIBUTES = {
    field.name: f"_{field.name}" if field.name in _PRIVATE else f"{field.name}_"
    for field in fields(FrontEnd)
}


class TrajectoryFeatures(SequenceOutput, TableOutput):
    """Describe each frame by its place on the path and by the motion around it.

    This is the front end of the default bank. It drops padding, glitches, clocks, the
    readings of broken sensors, and columns that are constant within each sequence. It
    then standardises the features, fills in missing entries, shortens long sequences,
    and appends velocities.
    Paths of up to three features also get accelerations and longer displacements, and
    sequences that follow a common outline get a clock. The manual gives the rules.

    The new frames are evenly spaced, and need not be as many as the old. So sequences
    come back as arrays, also if they were DataFrames.

    Parameters
    ----------
    dt : float, "index" or "auto", default="auto"
        "index" reads each sequence's times from its index, and resamples it at even
        times. "auto" does if that holds unevenly spaced dates, and counts in their
        usual gap. Any number means that frames are evenly spaced.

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
        Whether the sequences of a class follow a common outline, as words and strokes
        do and repeated movements do not.
    block_size_ : int
        About how many frames are averaged into one.
    n_features_in_ : int
        The number of features in a frame.
    feature_names_in_ : ndarray of shape (n_features,)
        Only when the sequences are DataFrames whose column names are strings.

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

    def __init__(self, *, dt: float | str = "auto") -> None:
        self.dt = dt

    def fit(
        self,
        X: SequencesLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Measure the sequences.

        Parameters
        ----------
        X : sequences
            Each of shape (n_frames, n_features).
        y : array-like of shape (n_sequences,), default=None
            Their classes. None, or a continuous target, puts all in one.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts.

        Returns
        -------
        self
        """
        check_dt(self.dt)
        schema, data = DataSchema.learn(
            self, X, timed=timing(self.dt), sample_weight=sample_weight
        )
        check_table(X, data, y)
        codes, data = class_codes(y, data), schema.counted(data, sample_weight)
        fit_front_end(self, schema, data, codes[data.ids])
        return self

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the names of the features in use, then of those made from them.

        Parameters
        ----------
        input_features : array-like of str, default=None
            By default `feature_names_in_`, or else "x0", "x1" and so on.

        Returns
        -------
        ndarray of str objects
        """
        names = super().get_feature_names_out(input_features)[self.support_]
        kinds = ["", "velocity_"]
        if len(names) <= NARROW:
            kinds += [f"{way}{n}_" for n in (1, 2) for way in ("back", "ahead")]
            kinds += ["acceleration_"]
        kinds += ["variance_", "roughness_"] * (self.block_size_ > 1)
        made = [kind + name for kind in kinds for name in names]
        return np.array(made + ["clock"] * self.aligned_, dtype=object)

    def _transform(self, X: SequencesLike) -> tuple[Sequences, Array]:
        check_dt(self.dt)
        front_end = front_end_of(self)
        self._schema.check_form(X, of_time=True)
        data = self._schema.read(X, timed=self.dt == "index")
        data = front_end.apply(clean(self._schema, front_end.cleaning, data))
        return data, data.frames

    def _sequences(
        self, X: SequencesLike, data: Sequences, frames: Array
    ) -> list[Array]:
        return data.split(frames)


def fit_front_end(
    features: TrajectoryFeatures, schema: DataSchema, data: Sequences, codes: Array
) -> Cleaned:
    """Fit the transformer to validated data, whose classes `codes` number.

    Returns the data as its cleaning leaves it.
    """
    sample, rows = bags.sample(data, codes)
    cleaning, cleaned = learn_cleaning(schema, sample, codes[rows])
    learned = vars(FrontEnd.learn(cleaning, cleaned, codes[rows]))
    features.__dict__.update(
        {attribute: learned[field] for field, attribute in _ATTRIBUTES.items()},
        _schema=schema.describe(features),
    )
    return cleaned if sample is data else bags.clean(cleaning, data)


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
