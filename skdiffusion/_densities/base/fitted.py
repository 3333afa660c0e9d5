"""A fitted density as the rest of the library uses it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import is_
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Model, Params
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.threads import map_chunks
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.blueprint import Blueprint, FitState, blueprint_of
from skdiffusion._densities.base.fit_arguments import (
    editable,
    fingerprint,
    require_unchanged,
)
from skdiffusion._input.arguments import Seed, check_integer, draw_seed
from skdiffusion._input.columns import Columns
from skdiffusion._input.forms import SequencesLike
from skdiffusion._training.solvers import Problem

if TYPE_CHECKING:
    from skdiffusion._densities.base.density import BaseDensity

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
    blueprint : Blueprint
        Of a copy of the density, so that a later fit does not reach this handle.
    """

    model: CoreModel
    params: Params
    columns: Columns
    blueprint: Blueprint[BaseDensity, Params]

    @property
    def state(self) -> FitState:
        """The schema, the scale, the seed and the sufficient statistics."""
        return self.blueprint.state

    def read(self, X: SequencesLike) -> Sequences:
        """Validate X."""
        schema = self.state.schema
        data = schema.read(X, timed=self.blueprint.is_timed)
        schema.check_form(X, of_time=self.blueprint.is_of_time)
        return data

    def separate(self, data: Sequences) -> Sequences:
        """Turn validated X into what the model takes."""
        return self.blueprint.separate(self.columns, data)

    def map(
        self, method: Callable[..., Result], data: Sequences, *args: object
    ) -> list[Result]:
        """Call a method of the model, with the parameters, on each chunk."""
        chunks = self.model.chunks(self.separate(data))
        n_jobs = self.blueprint.density.n_jobs
        return list(map_chunks(lambda c: method(self.params, c, *args), chunks, n_jobs))

    def score(self, data: Sequences) -> Array:
        """Return the log density of each sequence."""
        n_jobs = self.blueprint.density.n_jobs
        return Problem(self.model, self.separate(data), n_jobs).score(self.params)

    def with_params(self, params: Params) -> BaseDensity:
        """Return a copy of the density that has other parameters."""
        result = self.blueprint.copied()
        result.store(self.model, params)
        return result.density

    def rng(self, random_state: Seed) -> np.random.Generator:
        """Return a generator; None means the density's own `random_state`."""
        if random_state is None:
            random_state = self.blueprint.density.random_state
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


class Memo(NamedTuple):
    """A handle, with all that it was built from."""

    objects: list[object]
    contents: list[bytes]
    editable: list[object]
    fingerprints: object
    handle: Fitted[Any, Any]

    def holds(self, objects: list[object], contents: list[bytes]) -> bool:
        """Tell whether nothing has been replaced, or edited in place."""
        return (
            self.contents == contents
            and len(self.objects) == len(objects)
            and all(map(is_, self.objects, objects))
            and (not self.editable or fingerprint(self.editable) == self.fingerprints)
        )


def fitted(density: BaseDensity) -> Fitted[Any, Any]:
    """Return the handle of a fitted density.

    Building one takes longer than scoring a short sequence, so the latest is kept for
    as long as no argument and no fitted attribute has changed, in place or otherwise.
    """
    if "n_iter_" not in vars(density):
        check_is_fitted(density, "n_iter_")
    blueprint = blueprint_of(density)
    settings, values = blueprint.sources()
    objects = settings + values
    contents = list(map(np.ndarray.tobytes, map(np.asarray, values)))
    memo: Memo | None = getattr(density, "_memo", None)
    if memo and memo.holds(objects, contents):
        return memo.handle
    require_unchanged(density, blueprint.state.arguments)
    blueprint, watched = blueprint.copied(), editable(density)
    model = blueprint.model()
    columns = blueprint.columns(blueprint.state.schema.column_names)
    handle = Fitted(model, blueprint.load(model), columns, blueprint)
    density._memo = Memo(objects, contents, watched, fingerprint(watched), handle)
    return handle
