"""What the transformers share: giving back the form that they were given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import is_pandas
from skdiffusion._input.forms import (
    Items,
    SequenceList,
    SequencesLike,
    is_table,
    sequences_in,
)
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import StoredEstimator


class Live(NamedTuple):
    """What an online filter needs of a fitted transformer.

    Attributes
    ----------
    reach : (int, int) or None
        How many frames before and after a frame it reads; None for the whole sequence.
    advice : str
        What to use in its place, in that case.
    reading : (DataSchema, bool)
        The schema of the fit, and whether any index holds times.
    apply : callable
        Transforms validated sequences.
    """

    reach: tuple[int, int] | None
    advice: str
    reading: tuple[DataSchema, bool]
    apply: Callable[[Sequences], Sequences]


class _TableTransformer(OneToOneFeatureMixin, TransformerMixin, StoredEstimator):
    """The path of a plain table, which scikit-learn wraps to honour `set_output`."""

    def transform(self, X: SequencesLike) -> Items:
        return self._transform(X).frames

    def _transform(self, X: SequencesLike) -> Sequences:
        """Validate X, and return its sequences with their new frames."""
        raise NotImplementedError


class SequenceTransformer(  # type: ignore[call-arg]
    _TableTransformer, auto_wrap_output_keys=None
):
    """Adds the path of sequences, unwrapped: `set_output` would make them one table."""

    _schema: DataSchema
    _live_advice = ""  # what to use in its place, if it needs the whole sequence

    def transform(self, X: SequencesLike) -> Items:
        """Transform each sequence.

        {takes_sequences_or_table}

        Returns
        -------
        list of ndarray or DataFrame, or ndarray
            One entry of shape (n_frames, n_features_out) a sequence; a DataFrame with
            the same index where the sequence is a DataFrame or a Series and its frames
            stay in place. A plain table gives a 2-D array, or what `set_output` asks.
        """
        check_is_fitted(self)
        if is_table(X):
            return super().transform(X)
        return SequenceList(self._sequences(X, self._transform(X)))

    def fit_transform(
        self, X: SequencesLike, y: object = None, **fit_params: object
    ) -> Items:
        """Fit to the sequences, then transform them.

        {takes_sequences_or_table}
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags

    @property
    def _reach(self) -> tuple[int, int] | None:
        """How many frames before and after a frame it reads; None for all of them."""
        return None

    @property
    def _is_timed(self) -> bool:
        """Whether it reads times from any index."""
        return False

    def _transform(self, X: SequencesLike) -> Sequences:
        return self._apply(self._schema.read(X))

    def _live(self) -> Live:
        reading = self._schema, self._is_timed
        return Live(self._reach, self._live_advice, reading, self._apply)

    def _apply(self, data: Sequences) -> Sequences:
        """Return validated sequences with their new frames."""
        raise NotImplementedError

    def _sequences(self, X: SequencesLike, data: Sequences) -> Items:
        return _like(X, data, self.get_feature_names_out)

    def _inverse(
        self, X: SequencesLike, n_features: int, function: Callable[[Array], Array]
    ) -> Items:
        """Map the frames of an output back; its columns may have any names."""
        _, data = DataSchema.learn(None, X)
        if data.n_features != n_features:
            raise ValueError(
                f"X has {data.n_features} features, but inverse_transform is "
                f"expecting the {n_features} that transform gives."
            )
        data = replace(data, frames=function(data.frames))
        return _like(X, data, super().get_feature_names_out)


def live_form(transformer: SequenceTransformer) -> Live:
    """Return what an online filter needs of a fitted transformer."""
    return transformer._live()


def _like(X: SequencesLike, data: Sequences, names: Callable[[], Array]) -> Items:
    """Give new frames the form that X has."""
    items = sequences_in(X)
    if items is None:
        return data.frames
    sequences = data.split(data.frames)
    if not any(map(is_pandas, items)):
        return sequences
    import pandas

    columns = pandas.Index(names())
    return [
        pandas.DataFrame(values, item.index, columns) if is_pandas(item) else values
        for item, values in zip(items, sequences, strict=True)
    ]
