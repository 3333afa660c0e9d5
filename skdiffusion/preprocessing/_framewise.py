"""Transformers that treat every frame alike: the scaler, and any of scikit-learn."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    process_routing,
)
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments
from skdiffusion._input.forms import Items, SequencesLike
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.targets import check_weights, weighted
from skdiffusion.preprocessing._base import SequenceTransformer


class SequenceScaler(SequenceTransformer):
    """Standardise each feature over the frames of all sequences.

    All sequences get the same shift and scale, so differences of level and amplitude
    between them survive. Missing entries are left out of the moments and stay missing.

    Attributes
    ----------
    mean_ : ndarray of shape (n_features,)
        The mean of each feature; zero if it was never observed.
    scale_ : ndarray of shape (n_features,)
        The standard deviation of each feature; one if it is constant.
    {column_attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from skdiffusion.preprocessing import SequenceScaler
    >>> X = [np.array([1.0, 1.0, 5.0]), np.array([5.0])]
    >>> [x.ravel() for x in SequenceScaler().fit_transform(X)]
    [array([-1., -1.,  1.]), array([1.])]
    """

    _reach = 0, 0

    def fit(
        self, X: SequencesLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Measure the mean and the standard deviation of each feature.

        {takes_sequences_or_table}
        {ignored_y}
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts.

        {returns_self}
        """
        schema, data = DataSchema.learn(self, X)
        self.mean_, self.scale_, _, _ = column_moments(weighted(data, sample_weight))
        self._schema = schema.describe(self)
        return self

    def inverse_transform(self, X: SequencesLike) -> Items:
        """Bring standardised sequences back to the original units.

        {takes_sequences_or_table}

        Returns
        -------
        list of ndarray or DataFrame, or ndarray
            In the form of X, as for `transform`.
        """
        check_is_fitted(self)
        return self._inverse(
            X, self.n_features_in_, lambda frames: frames * self.scale_ + self.mean_
        )

    def _apply(self, data: Sequences) -> Sequences:
        return replace(data, frames=(data.frames - self.mean_) / self.scale_)


def _can_invert(framewise: Framewise) -> bool:
    transformer = getattr(framewise, "transformer_", framewise.transformer)
    return hasattr(transformer, "inverse_transform")


class Framewise(MetaEstimatorMixin, SequenceTransformer):
    """Apply a scikit-learn transformer to every frame.

    The transformer sees the frames of all sequences as the rows of one table: a
    DataFrame if the sequences have column names, so it can select columns by name.

    Parameters
    ----------
    transformer : transformer
        Any that gives one row of numbers for each row, such as `PCA`, a
        `ColumnTransformer` or a `Pipeline`. Sparse output is made dense.

    Attributes
    ----------
    transformer_ : transformer
        The fitted clone.
    {column_attributes}

    Notes
    -----
    Missing entries are handed to the transformer. If it refuses them, as `PCA` does,
    it gets the complete frames only, and the others come out wholly missing.

    Examples
    --------
    >>> from sklearn.decomposition import PCA
    >>> from skdiffusion.datasets import load_japanese_vowels
    >>> from skdiffusion.preprocessing import Framewise
    >>> X, _ = load_japanese_vowels(return_X_y=True)
    >>> [x.shape for x in Framewise(PCA(3)).fit_transform(X)[:2]]
    [(20, 3), (26, 3)]
    """

    _reach = 0, 0

    def __init__(self, transformer: BaseEstimator) -> None:
        self.transformer = transformer

    def fit(self, X: SequencesLike, y: object = None, **fit_params: object) -> Self:
        """Fit a clone of the transformer to the frames.

        {takes_sequences_or_table}
        y : array-like of shape (n_sequences,) or (n_sequences, n_outputs), default=None
            Each frame gets the target of its sequence.
        **fit_params : dict
            Passed to the transformer's `fit`; with metadata routing on, as it requests
            them. Those with one value a sequence, such as `sample_weight`, are
            repeated for each frame.

        {returns_self}
        """
        if not all(hasattr(self.transformer, name) for name in ("fit", "transform")):
            raise TypeError(
                f"transformer must have fit and transform, got {self.transformer!r}."
            )
        if get_config()["enable_metadata_routing"]:
            fit_params = process_routing(self, "fit", **fit_params).transformer.fit
        schema, data = DataSchema.learn(self, X)
        self.transformer_, self._n_features_out = self._fit(
            schema, data, y, dict(fit_params)
        )
        self._schema = schema.describe(self)
        return self

    @available_if(_can_invert)
    def inverse_transform(self, X: SequencesLike) -> Items:
        """Apply the transformer's inverse to every frame.

        Parameters
        ----------
        X : sequences
            Each of shape (n_frames, n_features_out).

        Returns
        -------
        list of ndarray or DataFrame, or ndarray
            In the form of X, as for `transform`.
        """
        check_is_fitted(self)
        inverse = self.transformer_.inverse_transform
        function = partial(_map_frames, inverse, self.n_features_in_)
        return self._inverse(X, self._n_features_out, function)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the transformer's names for its output, or "framewise0" and so on.

        {takes_names_and_returns_names}
        """
        names = super().get_feature_names_out(input_features)
        try:
            names = self.transformer_.get_feature_names_out(names)
        except AttributeError:  # A pipeline has the method even if a step lacks it.
            names = [f"framewise{index}" for index in range(self._n_features_out)]
        return np.asarray(names, dtype=object)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the router that takes the metadata of `fit` to the transformer."""
        mapping = (
            MethodMapping()
            .add(caller="fit", callee="fit")
            .add(caller="fit_transform", callee="fit")
        )
        return MetadataRouter(owner=type(self).__name__).add(
            transformer=self.transformer, method_mapping=mapping
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if hasattr(self.transformer, "__sklearn_tags__"):
            inner = get_tags(self.transformer)
            tags.input_tags.positive_only = inner.input_tags.positive_only
            tags.target_tags.required = inner.target_tags.required
            tags.non_deterministic = inner.non_deterministic
        return tags

    def _fit(
        self, schema: DataSchema, data: Sequences, y: object, params: dict[str, Any]
    ) -> tuple[BaseEstimator, int]:
        """Return the fitted clone, and the width of its output."""
        if y is not None and not _one_per_sequence(y, data):
            raise ValueError(
                f"y has shape {np.asarray(y).shape}; it needs one target for each of "
                f"the {len(data)} sequences."
            )
        if params.get("sample_weight") is not None:
            params["sample_weight"] = check_weights(params["sample_weight"], len(data))
        owners = data.per_frame(np.arange(len(data)))

        def fit(rows: Array) -> tuple[BaseEstimator, int]:
            def repeat(value: object) -> object:
                if _one_per_sequence(value, data):
                    return np.asarray(value)[owners[rows]]
                return value

            transformer = clone(self.transformer)
            transformer.fit(
                _named(schema, data.frames[rows]),
                repeat(y),
                **{name: repeat(value) for name, value in params.items()},
            )
            # Not every transformer can say how wide its output is.
            example = transformer.transform(_named(schema, data.frames[rows[:1]]))
            return transformer, _as_table(example, 1).shape[1]

        try:
            return fit(np.arange(len(data.frames)))
        except ValueError as error:
            rows = _rows_to_retry(data.frames, error)
            if not rows.size:
                raise
            return fit(rows)

    def _apply(self, data: Sequences) -> Sequences:
        frames = _map_frames(self._transform_frames, self._n_features_out, data.frames)
        return replace(data, frames=frames)

    def _transform_frames(self, frames: Array) -> ArrayLike:
        return self.transformer_.transform(_named(self._schema, frames))


def _named(schema: DataSchema, frames: Array) -> ArrayLike:
    if schema.names is None or find_spec("pandas") is None:
        return frames
    import pandas

    return pandas.DataFrame(frames, columns=schema.names, copy=False)


def _one_per_sequence(value: object, data: Sequences) -> bool:
    listed = isinstance(value, list | tuple) or hasattr(value, "__array__")
    return listed and np.asarray(value).shape[:1] == (len(data),)


def _map_frames(
    function: Callable[[Array], ArrayLike], n_features_out: int, frames: Array
) -> Array:
    """Apply a transformer's method to all frames, or else to the complete ones."""
    try:
        # The frames may be a view of X, and a transformer may work in place.
        return _as_table(function(frames.copy()), len(frames))
    except ValueError as error:
        rows = _rows_to_retry(frames, error)
    result = np.full((len(frames), n_features_out), np.nan)
    if rows.size:
        result[rows] = _as_table(function(frames[rows]), len(rows))
    return result


def _rows_to_retry(frames: Array, error: ValueError) -> Array:
    """Return the complete rows if missing entries caused the error, or raise it.

    The `allow_nan` tag cannot tell this in advance: it is false for a `Pipeline` or a
    `ColumnTransformer` even when they impute.
    """
    complete = ~np.isnan(frames).any(axis=1)
    if complete.all() or "NaN" not in str(error):
        raise error
    return np.flatnonzero(complete)


def _as_table(output: ArrayLike, n_frames: int) -> Array:
    table = np.asarray(
        csr_array(output).toarray() if issparse(output) else output, np.float64
    )
    if table.ndim != 2 or len(table) != n_frames:
        raise ValueError(
            f"transformer must give one row for each frame, but gave shape "
            f"{table.shape} for {n_frames} frames."
        )
    return table
