"""What a fit leaves in a density, and the handle through which the library uses it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import is_
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Model, Params, Statistics
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences, map_chunks
from skdiffusion._core.summary import Course, Summary
from skdiffusion._densities.base.arguments import Record, fingerprint, is_array
from skdiffusion._input.arguments import Seed, check_integer, draw_seed
from skdiffusion._input.columns import Columns, Traits
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import stored_as
from skdiffusion._training.solvers import Problem

CoreModel = TypeVar("CoreModel", bound=Model[Any])
Result = TypeVar("Result")

stored_as("summary")(Summary)
stored_as("course")(Course)


@stored_as("fit")
@dataclass(frozen=True, eq=False)
class FitState:
    """All that a fitted density holds beside its public attributes.

    Attributes
    ----------
    schema : DataSchema
        The columns of X.
    summary : Summary
        The scale of the data, which the first fit fixes.
    seed : int
        Of all Monte Carlo noise.
    statistics : dict
        The sufficient statistics of the training data, to which `partial_fit` adds.
    parameter_names : list of str
        The fitted attributes of an emission that are its parameters.
    holds_gaps : bool
        Whether switching diffusions smooth by the zero-order hold. Those stored in
        format 1 do, so that they answer as they did until they are fitted afresh.
    arguments : dict
        The record of the arguments that the parameters were fitted with.
    """

    schema: DataSchema
    summary: Summary
    seed: int
    statistics: Statistics = field(default_factory=dict)
    parameter_names: list[str] = field(default_factory=list)
    holds_gaps: bool = False
    arguments: Record = field(default_factory=dict)

    def with_n_frames(self, n_frames: float) -> FitState:
        """Return the state of a fit on this many frames, on the same scale."""
        return replace(self, summary=self.summary._replace(n_frames=n_frames))

    def require_same_scale(self, columns: Columns, data: Sequences) -> None:
        """Raise if a feature that was constant in `fit` varies in separated data."""
        center, is_constant = self.summary.center, ~self.summary.varies
        is_constant[columns.scale_free] = False
        if is_constant.any():
            slack = 1e-12 * np.abs(center)
            moves = data.map(lambda x: (np.abs(x.frames - center) > slack).any(axis=0))
            moved = np.any(list(moves), axis=0) & is_constant
            self.schema.require_constant(moved, columns.features)


@dataclass(frozen=True, eq=False)
class Fitted(Generic[CoreModel, Params]):
    """A core model, its parameters, and the way from X to its data.

    It never changes: a later fit of the density does not reach it.

    Attributes
    ----------
    model, params
        What the core computes with.
    columns : Columns
        The role of each column of X.
    state : FitState
        The schema, the scale, the seed and the sufficient statistics.
    traits, n_jobs, random_state
        Of the density.
    with_params : callable
        Returns a copy of the density that has other parameters.
    """

    model: CoreModel
    params: Params
    columns: Columns
    state: FitState
    traits: Traits
    n_jobs: int | None
    random_state: Seed
    with_params: Callable[[Params], BaseEstimator]

    def read(self, X: SequencesLike, *, takes_bag: bool = False) -> Sequences:
        """Validate X."""
        return self.state.schema.read(X, self.traits, takes_bag=takes_bag)

    def separate(self, data: Sequences) -> Sequences:
        """Turn validated X into what the model takes."""
        return self.columns.separate(data)

    def map(
        self, method: Callable[..., Result], data: Sequences, *args: object
    ) -> list[Result]:
        """Call a method of the model, with the parameters, on each chunk."""
        chunks = self.model.chunks(self.separate(data))
        n_jobs = self.n_jobs
        return list(map_chunks(lambda c: method(self.params, c, *args), chunks, n_jobs))

    def score(self, data: Sequences) -> Array:
        """Return the log density of each sequence."""
        return Problem(self.model, self.separate(data), self.n_jobs).score(self.params)

    def rng(self, random_state: Seed) -> np.random.Generator:
        """Return a generator; None means the density's own `random_state`."""
        if random_state is None:
            random_state = self.random_state
        return np.random.default_rng(draw_seed(random_state))

    def lengths(self, n_samples: int, n_frames: ArrayLike | None) -> Array:
        """Return the length of each sample; None means the mean in training."""
        check_integer(n_samples, "n_samples", minimum=1)
        lengths = np.asarray(
            round(self.state.summary.length) if n_frames is None else n_frames
        )
        if (
            lengths.dtype.kind not in "iu"
            or lengths.shape not in ((), (n_samples,))
            or (lengths < 1).any()
        ):
            raise ValueError(
                "n_frames must be a positive integer, or one for each sample; got "
                f"{n_frames!r}."
            )
        n_values = n_samples * lengths.mean() * self.state.schema.n_features
        require_memory(4 * n_values, "A sample of this size")
        return np.broadcast_to(lengths, n_samples)


Handle: TypeAlias = Fitted[Any, Any]
"""That of a density of any kind."""


class Snapshot:
    """All that a density holds, to tell whether anything has changed since.

    The density is searched once, for inner densities, containers and arrays. So
    `holds`, which runs at every prediction, only compares identities and bytes.
    """

    def __init__(self, density: BaseEstimator) -> None:
        self._inner: list[BaseEstimator] = []
        self._containers: list[Iterable[object]] = []
        self._arrays: list[Array] = []
        self._tables: list[object] = []
        self._search(vars(density).values(), {id(density)})
        self._objects, self._contents = self._read(density)

    def holds(self, density: BaseEstimator) -> bool:
        """Tell whether nothing in the density has been replaced, or edited in place."""
        objects, contents = self._read(density)
        is_same = contents == self._contents and len(objects) == len(self._objects)
        return is_same and all(map(is_, objects, self._objects))

    def _read(self, density: BaseEstimator) -> tuple[list[object], list[object]]:
        attributes = (vars(each).values() for each in (density, *self._inner))
        contents = *map(np.ndarray.tobytes, self._arrays), fingerprint(self._tables)
        return list(chain(*attributes, *self._containers)), list(contents)

    def _search(self, values: Iterable[object], seen: set[int]) -> None:
        for value in values:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, BaseEstimator):
                self._inner.append(value)
                self._search(vars(value).values(), seen)
            elif isinstance(value, list | tuple | set | dict):
                entries = value.values() if isinstance(value, dict) else value
                if not isinstance(value, tuple):
                    self._containers.append(entries)
                self._search(entries, seen)
            elif isinstance(value, np.ndarray) and value.dtype != object:
                self._arrays.append(value)
            elif is_array(value):
                self._tables.append(value)
