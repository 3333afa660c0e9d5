"""A fitted density as the rest of the library uses it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Model, Params
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences, map_chunks
from skdiffusion._densities.base.fit_arguments import require_unchanged
from skdiffusion._densities.base.hooks import (
    FitState,
    Trainable,
    Traits,
    copied,
    core_of,
    state_of,
    traits_of,
)
from skdiffusion._input.arguments import Seed, check_integer, draw_seed
from skdiffusion._input.columns import Columns
from skdiffusion._input.forms import SequencesLike
from skdiffusion._training.solvers import Problem

CoreModel = TypeVar("CoreModel", bound=Model[Any])
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Fitted(Generic[CoreModel, Params]):
    """A core model, its parameters, and the way from X to its data.

    Attributes
    ----------
    model, params
        What the core computes with.
    columns : Columns
        The role of each column of X.
    density : density
        A copy, so that a later fit does not reach this handle.
    state : FitState
        The schema, the scale, the seed and the sufficient statistics.
    traits : Traits
        Of the density.
    store : callable
        That of its `Core`.
    """

    model: CoreModel
    params: Params
    columns: Columns
    density: Trainable
    state: FitState
    traits: Traits
    store: Callable[..., None]

    def read(self, X: SequencesLike) -> Sequences:
        """Validate X."""
        schema = self.state.schema
        data = schema.read(X, timed=self.traits.is_timed)
        schema.check_form(X, of_time=self.traits.is_of_time)
        return data

    def separate(self, data: Sequences) -> Sequences:
        """Turn validated X into what the model takes."""
        return self.traits.separate(self.columns, data)

    def map(
        self, method: Callable[..., Result], data: Sequences, *args: object
    ) -> list[Result]:
        """Call a method of the model, with the parameters, on each chunk."""
        chunks = self.model.chunks(self.separate(data))
        n_jobs = self.density.n_jobs
        return list(map_chunks(lambda c: method(self.params, c, *args), chunks, n_jobs))

    def score(self, data: Sequences) -> Array:
        """Return the log density of each sequence."""
        n_jobs = self.density.n_jobs
        return Problem(self.model, self.separate(data), n_jobs).score(self.params)

    def with_params(self, params: Params) -> Trainable:
        """Return a copy of the density that has other parameters."""
        result = copied(self.density)
        self.store(result, self.model, params)
        return result

    def rng(self, random_state: Seed) -> np.random.Generator:
        """Return a generator; None means the density's own `random_state`."""
        if random_state is None:
            random_state = self.density.random_state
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


def fitted(density: Trainable) -> Fitted[Any, Any]:
    """Return the handle of a fitted density.

    Building one takes longer than scoring a short sequence, so the latest is kept for
    as long as no argument and no fitted attribute has changed, in place or otherwise.
    """
    if "n_iter_" not in vars(density):
        check_is_fitted(density, "n_iter_")
    return density._memoised(_build_handle)


def _build_handle(density: Trainable) -> Fitted[Any, Any]:
    state = state_of(density)
    require_unchanged(density, state.arguments)
    density = copied(density)
    (model, load, store), traits = core_of(density), traits_of(density)
    columns = traits.columns(state.schema.column_names)
    return Fitted(model, load(density, model), columns, density, state, traits, store)
