"""Standardising the features."""

from __future__ import annotations

from typing import Any, Self

from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.targets import weighted
from skdiffusion.preprocessing._base import (
    SequenceOutput,
    TableOutput,
    check_transformed,
    like,
)


class SequenceScaler(SequenceOutput, TableOutput):
    """Standardise each feature over the frames of all sequences.

    All sequences get the same shift and scale, so differences of level and amplitude
    between them survive. Missing entries are left out of the moments and stay missing.

    Attributes
    ----------
    mean_ : ndarray of shape (n_features,)
        The mean of each feature; zero if it was never observed.
    scale_ : ndarray of shape (n_features,)
        The standard deviation of each feature; one if it is constant.
    n_features_in_ : int
        The number of features in a frame.
    feature_names_in_ : ndarray of shape (n_features,)
        Only when the sequences are DataFrames whose column names are strings.

    Examples
    --------
    >>> import numpy as np
    >>> from skdiffusion.preprocessing import SequenceScaler
    >>> X = [np.array([1.0, 1.0, 5.0]), np.array([5.0])]
    >>> [x.ravel() for x in SequenceScaler().fit_transform(X)]
    [array([-1., -1.,  1.]), array([1.])]
    """

    def fit(
        self, X: SequencesLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Measure the mean and the standard deviation of each feature.

        Parameters
        ----------
        X : sequences
            Each of shape (n_frames, n_features).
        y : ignored
            Present for the sake of pipelines.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts.

        Returns
        -------
        self
        """
        schema, data = DataSchema.learn(self, X)
        self.mean_, self.scale_, _, _ = column_moments(weighted(data, sample_weight))
        self._schema = schema.describe(self)
        return self

    def inverse_transform(self, X: SequencesLike) -> Any:
        """Bring standardised sequences back to the original units.

        Parameters
        ----------
        X : sequences
            Each of shape (n_frames, n_features).

        Returns
        -------
        list of ndarray or DataFrame, or ndarray
            In the form of X, as for `transform`.
        """
        check_is_fitted(self)
        data = check_transformed(X, self.n_features_in_)
        frames = data.frames * self.scale_ + self.mean_
        return like(X, data, frames, self.get_feature_names_out)

    def _transform(self, X: SequencesLike) -> tuple[Sequences, Array]:
        data = self._schema.read(X)
        return data, (data.frames - self.mean_) / self.scale_
