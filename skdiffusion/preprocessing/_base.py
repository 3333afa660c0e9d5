"""What the transformers share: giving back the form that they were given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sklearn.base import (
    OneToOneFeatureMixin,
    TransformerMixin,
)
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import is_pandas
from skdiffusion._input.forms import SequenceList, SequencesLike, is_table, sequences_in
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import StoredEstimator


class TableOutput(OneToOneFeatureMixin, TransformerMixin, StoredEstimator):
    """The path of a plain table, which scikit-learn wraps to honour `set_output`."""

    _schema: DataSchema

    def transform(self, X: SequencesLike) -> Array:
        return self._transform(X)[1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        return tags


class SequenceOutput:
    """The path of sequences, which `set_output` would try to make into one table.

    scikit-learn wraps the `transform` and `fit_transform` that a subclass of
    `TransformerMixin` defines, so this class is not one, and precedes `TableOutput`
    among the bases. An estimator defines `_transform`, which returns the validated X
    and its new frames.
    """

    def transform(self: Any, X: SequencesLike) -> Any:
        """Transform each sequence.

        Parameters
        ----------
        X : sequences
            Each of shape (n_frames, n_features).

        Returns
        -------
        list of ndarray or DataFrame, or ndarray
            One entry of shape (n_frames, n_features_out) a sequence; a DataFrame with
            the same index where the sequence is a DataFrame or a Series and its frames
            stay in place. A plain table gives a 2-D array, or what `set_output` asks.
        """
        check_is_fitted(self)
        if is_table(X):
            return TableOutput.transform(self, X)
        return SequenceList(self._sequences(X, *self._transform(X)))

    def fit_transform(
        self: Any, X: SequencesLike, y: object = None, **fit_params: object
    ) -> Any:
        """Fit to the sequences, then transform them.

        Parameters
        ----------
        X : sequences
            Each of shape (n_frames, n_features).
        y : array-like of shape (n_sequences,), default=None
            Passed to `fit`.
        **fit_params : dict
            Passed to `fit`.

        Returns
        -------
        list of ndarray or DataFrame, or ndarray
            As for `transform`.
        """
        return self.fit(X, y, **fit_params).transform(X)

    def _sequences(self: Any, X: SequencesLike, data: Sequences, frames: Array) -> Any:
        return like(X, data, frames, self.get_feature_names_out)


def like(
    X: SequencesLike, data: Sequences, frames: Array, names: Callable[[], Array]
) -> Any:
    """Give new frames the form that X has."""
    items = sequences_in(X)
    if items is None:
        return frames
    sequences = data.split(frames)
    if not any(map(is_pandas, items)):
        return sequences
    import pandas

    columns = pandas.Index(names())
    return [
        pandas.DataFrame(values, item.index, columns) if is_pandas(item) else values
        for item, values in zip(items, sequences, strict=True)
    ]


def check_transformed(X: SequencesLike, n_features: int) -> Sequences:
    """Validate the input of an inverse, whose columns need not be named as in `fit`."""
    _, data = DataSchema.learn(None, X)
    if data.frames.shape[1] != n_features:
        raise ValueError(
            f"X has {data.frames.shape[1]} features, but inverse_transform is "
            f"expecting the {n_features} that transform gives."
        )
    return data
