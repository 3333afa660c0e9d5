"""From the layouts of aeon, sktime and the UCR archive to ours."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags

from skdiffusion._core.arrays import Array
from skdiffusion._input.containers import (
    Labelled,
    as_sequence,
    column_labels,
    from_xarray,
    has_cases_in_index,
    is_nested,
    is_pandas,
    is_xarray,
    oriented,
    unnested,
    unwrapped,
)
from skdiffusion._input.forms import SequenceList, SequencesLike, require_sequences
from skdiffusion._persistence import StoredEstimator


class ChannelsFirst(  # type: ignore[call-arg]
    OneToOneFeatureMixin,
    TransformerMixin,
    StoredEstimator,
    auto_wrap_output_keys=None,
):
    """Read time series as aeon, sktime and the UCR archive hold them.

    It goes first in a pipeline, changes no value, and takes

    - an array of shape (n_cases, n_channels, n_frames);
    - a list of arrays of shape (n_channels, n_frames), which may differ in length;
    - a table of shape (n_cases, n_frames), or a list of series, for one channel;
    - a DataFrame with a series in each cell, or with a MultiIndex of cases and times.

    Attributes
    ----------
    n_features_in_ : int
        The number of channels.
    feature_names_in_ : ndarray of shape (n_features,)
        Only when the channels have names that are strings.

    Examples
    --------
    >>> import numpy as np
    >>> from skdiffusion.preprocessing import ChannelsFirst
    >>> X = [np.zeros((2, 50)), np.zeros((2, 70))]
    >>> [x.shape for x in ChannelsFirst().fit_transform(X)]
    [(50, 2), (70, 2)]
    """

    def fit(self, X: SequencesLike, y: object = None) -> Self:
        """Count the channels.

        Parameters
        ----------
        X : cases
            Each of shape (n_channels, n_frames).
        {ignored_y}

        {returns_self}
        """
        first = _sequences(X)[0]
        self.n_features_in_ = first.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        names = column_labels(first)
        if _are_text(names):
            self.feature_names_in_ = np.array(names, dtype=object)
        return self

    def transform(self, X: SequencesLike) -> SequenceList:
        """Put the frames of each case before its channels.

        Parameters
        ----------
        X : cases
            Each of shape (n_channels, n_frames).

        Returns
        -------
        list of ndarray or DataFrame
            Each of shape (n_frames, n_channels), and a view of X where that can be.
            Names of channels and times of frames are kept.
        """
        sequences = _sequences(X)
        n_channels = sequences[0].shape[1]
        if n_channels != getattr(self, "n_features_in_", n_channels):
            raise ValueError(
                f"X has {n_channels} channels, but ChannelsFirst is expecting "
                f"{self.n_features_in_}. A case has shape (n_channels, n_frames)."
            )
        return SequenceList(sequences)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Do nothing, since sequences are no table.

        Parameters
        ----------
        transform : ignored
            Present for the sake of pipelines.

        {returns_self}
        """
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags


def _sequences(X: Any) -> list[Labelled]:
    require_sequences(X)
    if issparse(X):
        raise TypeError("X is sparse; convert it with .toarray().")
    if is_nested(X):
        return unnested(X)
    if has_cases_in_index(X):
        levels = list(range(X.index.nlevels - 1))
        cases = X.groupby(X.index.droplevel(-1).factorize()[0])
        return [_two_d(case.droplevel(levels)) for _, case in cases]
    if is_xarray(X) and X.ndim == 3:
        return [from_xarray(case) for case in oriented(X, swap=True)]
    if not (isinstance(X, list | tuple) or is_xarray(X)):
        X = np.atleast_1d(np.asanyarray(unwrapped(X)))
    sequences = [_transposed(case, index) for index, case in enumerate(X)]
    if not sequences:
        raise ValueError("X holds no sequences; pass at least one.")
    widths = np.array([sequence.shape[1] for sequence in sequences])
    if index := int(np.argmax(widths != widths[0])):
        raise ValueError(
            f"Case {index} has {widths[index]} channels, but case 0 has {widths[0]}. "
            "If the cases have shape (n_frames, n_features), leave ChannelsFirst out."
        )
    return sequences


def _transposed(case: Labelled | Array, index: int) -> Labelled | Array:
    if is_xarray(case):
        return _two_d(as_sequence(case, swap=True))
    rows = case.index if is_pandas(case) else ()
    if _are_text(column_labels(case)) and not _are_text(rows):
        raise ValueError(
            f"Case {index} has named columns, so these seem to be its channels: leave "
            "ChannelsFirst out. If they are its frames, pass arrays."
        )
    case = case if is_pandas(case) else np.asanyarray(unwrapped(case))
    if case.ndim not in (1, 2):
        raise ValueError(
            f"Case {index} has shape {case.shape}; it must be (n_channels, n_frames) "
            "or (n_frames,). For one case, pass [X]."
        )
    return _two_d(case.T)


def _two_d(sequence: Labelled | Array) -> Labelled | Array:
    if sequence.ndim == 2:
        return sequence
    return sequence.to_frame(0) if is_pandas(sequence) else sequence[:, None]


def _are_text(labels: Collection[object]) -> bool:
    return len(labels) > 0 and all(isinstance(label, str) for label in labels)
