"""What each column of X is to a model: a feature, an input current or a known state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences

ColumnsLike: TypeAlias = int | str | Iterable[int | str]
"""One column of X or several, by position or by name."""


def column_indices(
    columns: ColumnsLike, name: str, labels: Sequence[str | None]
) -> list[int]:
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
                f"below {len(labels)}, or a name if the sequences are DataFrames."
            )
    if len(set(indices)) < len(indices):
        raise ValueError(f"{name} has the same column twice.")
    return indices


@dataclass(frozen=True)
class Columns:
    """The roles of the columns of X.

    Attributes
    ----------
    features, inputs : list of int
    state : int or None
    input_function : callable or None
        Gives further input currents from the time since a sequence's first frame.
    dt : float
        The time of one tick of the sequences' `clock`.
    checks : list of callable
        Each refuses separated frames that the density of some features cannot describe.
    scale_free : list of int
        The places among the features of those whose scale the model does not use.
    """

    features: list[int]
    inputs: list[int]
    state: int | None = None
    input_function: Callable[[Array], ArrayLike] | None = None
    dt: float = 1.0
    checks: Sequence[Callable[[Sequences], None]] = field(default=(), compare=False)
    scale_free: list[int] = field(default_factory=list, compare=False)

    def separate(self, data: Sequences) -> Sequences:
        """Move the inputs and the known states out of the frames."""
        if not self.features:
            raise ValueError("No column of X is left to model.")
        inputs, states = self._inputs(data), None
        if self.state is not None:
            states = np.nan_to_num(data.frames[:, self.state], nan=-1.0)
        frames = data.frames
        if len(self.features) < frames.shape[1]:
            frames = frames.take(self.features, axis=1)
        return replace(data, frames=frames, inputs=inputs, states=states)

    def _inputs(self, data: Sequences) -> Array | None:
        if not self.inputs and self.input_function is None:
            return None
        inputs = data.frames[:, self.inputs]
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
