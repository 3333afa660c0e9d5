"""How an estimator reads X, and which columns are features, inputs or known states."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.arguments import timing
from skdiffusion._input.symbols import Sizes

ColumnsLike: TypeAlias = int | str | Iterable[int | str]
"""One column of X or several, by position or by name."""
Names: TypeAlias = list[str | None]
"""The name of each column of X, or None for each."""


def column_indices(columns: ColumnsLike, name: str, labels: Names) -> list[int]:
    """Return the positions in X of columns that are given by position or by name."""
    indices = []
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        columns = [columns]
    for column in columns:
        if isinstance(column, bool | np.bool_):
            raise TypeError(f"{name} takes positions or names of columns, not a mask.")
        if isinstance(column, str) and column in labels:
            indices.append(labels.index(column))
        elif isinstance(column, Integral) and -len(labels) <= int(column) < len(labels):
            indices.append(int(column) % len(labels))
        else:
            raise ValueError(
                f"{name} has {column!r}, which is no column of X. Give a position "
                f"below {len(labels)}, or a name if the sequences are DataFrames. An "
                "emission sees neither state_column nor transition_columns."
            )
    if len(set(indices)) < len(indices):
        raise ValueError(f"{name} has the same column twice.")
    return indices


@dataclass(frozen=True)
class Columns:
    """The roles of the columns of X. It is sent to Dask's workers, with its checks.

    Attributes
    ----------
    features, inputs : list of int
        The model describes the first, and is conditioned on the second.
    state : int or None
    input_function : callable or None
        Gives further input currents from the time since a sequence's first frame.
    dt : float
        The time of one tick of the sequences' `clock`.
    symbols : dict
        The columns that hold symbols, each with any fixed size of its alphabet.
    checks : list of callable
        Each raises if the density cannot describe some separated sequences.
    scale_free : list of int
        The places among the features of those whose scale the model does not use.
    n_covariates : int
        So many of the inputs, the last, are an HMM's covariates, and not currents.
    """

    features: list[int]
    inputs: list[int]
    state: int | None = None
    input_function: Callable[[Array], ArrayLike] | None = None
    dt: float = 1.0
    symbols: Sizes = field(default_factory=dict, compare=False)
    checks: Sequence[Callable[[Sequences], None]] = field(default=(), compare=False)
    scale_free: list[int] = field(default_factory=list, compare=False)
    n_covariates: int = 0

    @property
    def currents(self) -> list[int]:
        """The inputs that drive a network."""
        return self.inputs[: len(self.inputs) - self.n_covariates]

    def separate(self, data: Sequences) -> Sequences:
        """Move inputs and known states out of the frames, and check what is left."""
        return data.transformed(self._separate_part)

    def _separate_part(self, data: Sequences) -> Sequences:
        if not self.features:
            raise ValueError("No column of X is left to model.")
        inputs, covariates, states = self._currents(data), self._covariates(data), None
        if self.state is not None:
            states = np.nan_to_num(data.frames[:, self.state], nan=-1.0)
        if len(self.features) < data.n_features:
            data = data.of_columns(self.features)
        data = replace(data, inputs=inputs, states=states, covariates=covariates)
        for check in self.checks:
            check(data)
        return data

    def _covariates(self, data: Sequences) -> Array | None:
        if not self.n_covariates:
            return None
        covariates = data.frames[:, self.inputs[-self.n_covariates :]]
        unknown = np.isnan(covariates).any(axis=1) & (data.positions > 0)
        if unknown.any():
            raise ValueError(
                f"Sequence {data.id_of_frame(int(unknown.argmax()))} has NaN in its "
                "transition_columns. They must be known at every frame but the first."
            )
        return covariates

    def _currents(self, data: Sequences) -> Array | None:
        if not self.currents and self.input_function is None:
            return None
        inputs = data.frames[:, self.currents]
        if self.input_function is not None:
            currents = np.asarray(self.input_function(data.clock * self.dt), np.float64)
            if currents.ndim not in (1, 2) or len(currents) != len(inputs):
                raise ValueError(
                    "input_function must return one value or one row for each time, "
                    f"got shape {currents.shape} for {len(inputs)} times."
                )
            inputs = np.column_stack([inputs, currents])
        unknown = ~np.isfinite(inputs).all(axis=1)
        if unknown.any():
            sequence = data.id_of_frame(int(unknown.argmax()))
            raise ValueError(
                f"An input current of sequence {sequence} is missing or infinite. "
                "Inputs must be known at every frame."
            )
        return inputs


def all_features(names: Names) -> Columns:
    """Give every column the role of a feature."""
    return Columns(list(range(len(names))), [])


def unscaled(checks: Sequence[Callable[[Sequences], None]], names: Names) -> Columns:
    """Do the same for a model that takes its features as they are, if they pass."""
    features = list(range(len(names)))
    return Columns(features, [], checks=checks, scale_free=features)


class Traits(NamedTuple):
    """How an estimator reads X. Its arguments alone decide it, before any fit.

    Attributes
    ----------
    is_of_time : bool
        Whether a frame depends on the frames before it, so that X is no plain table.
    timing : bool or None
        Whether times are read from the index; None leaves that to its dates.
    has_symbols : bool
        Whether some column holds symbols, which need not be numbers.
    is_pooled : bool
        Whether a prior is centred on what the classes of X have in common.
    columns : callable
        From the names of the columns of X to their roles.
    """

    is_of_time: bool = False
    timing: bool | None = False
    has_symbols: bool = False
    is_pooled: bool = False
    columns: Callable[[Names], Columns] = all_features

    @classmethod
    def of_time(cls, dt: object) -> Traits:
        """Return the traits of an estimator of numbers in time, from its `dt`."""
        return cls(True, timing(dt))

    @property
    def is_timed(self) -> bool:
        """Whether times are read from any index, in its own unit."""
        return bool(self.timing)
