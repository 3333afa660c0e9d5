"""What the training loop asks of a model, and what an HMM asks of its emission.

A model holds settings and no parameters. Its methods are pure functions of immutable
parameters, so a restart, a rejected step or a failed fit has nothing to undo.

*Sufficient statistics* are nested dictionaries of arrays. They are linear in the
weights of the sequences, which may be negative, and they add across sequences. By
Fisher's identity the gradient of the log-likelihood is that of EM's auxiliary function,
so the same statistics serve every solver.

*Gradients* are taken in local coordinates: `gradient` is the derivative of the
objective along the steps of `move`, at a step of zero. The steps are in units of the
model's own noise, so one learning rate suits every data set, and `move` keeps the
parameters legal, floors included.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences

Params = TypeVar("Params")
Statistics = dict[str | int, "Array | Statistics"]
"""Sufficient statistics: a tree of arrays, which `leaf` and `branch` read."""
FilterState = tuple[Any, ...]
"""What an online filter carries between frames: plain data, in its model's layout."""
Attributes = dict[str, Array]
"""Parameters in the data's units, under their public names less the underscore."""


def leaf(statistics: Statistics, key: str | int) -> Array:
    """Return an entry that is an array."""
    return cast(Array, statistics[key])


def branch(statistics: Statistics, key: str | int) -> Statistics:
    """Return an entry that holds the statistics of a part of the model."""
    return cast(Statistics, statistics[key])


def add(left: Statistics, right: Statistics) -> Statistics:
    """Add statistics; an entry that one side lacks counts as zero."""
    total = {**left, **right}
    for key in left.keys() & right.keys():
        if isinstance(left[key], dict):
            total[key] = add(branch(left, key), branch(right, key))
        else:
            total[key] = leaf(left, key) + leaf(right, key)
    return total


def scaled(statistics: Statistics, factor: float) -> Statistics:
    """Return the statistics of the same sequences with every weight times `factor`."""
    return {
        key: scaled(value, factor) if isinstance(value, dict) else factor * value
        for key, value in statistics.items()
    }


def unstack(attributes: Attributes) -> list[Attributes]:
    """Split arrays whose first axis is the state into one dictionary a state."""
    rows = zip(*attributes.values(), strict=True)
    return [dict(zip(attributes, row, strict=True)) for row in rows]


def stack(states: Sequence[Attributes], name: str) -> Array:
    """Gather one attribute of every state along a new first axis."""
    return np.array([state[name] for state in states], dtype=np.float64)


class Learnable(Protocol[Params]):
    """The part of training that needs no data, only statistics."""

    def maximise(self, params: Params, statistics: Statistics) -> Params:
        """Raise EM's auxiliary function plus the log prior, to its top if possible."""

    def log_prior(self, params: Params) -> float:
        """Return the log density of the prior, up to a constant."""

    def gradient(self, params: Params, statistics: Statistics) -> list[Array]:
        """Differentiate the log-likelihood plus the log prior along `move`."""

    def move(self, params: Params, steps: Iterator[Array]) -> Params:
        """Take one step from `steps` for each array of `gradient`."""

    def n_parameters(self, params: Params) -> int:
        """Count the parameters that are free to be learned."""


class Model(Learnable[Params], Protocol[Params]):
    """A density over sequences."""

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces of a good size to work on."""

    def is_exact(self, data: Sequences) -> bool:
        """Tell whether `expect` is free of Monte Carlo error on this data."""

    def tolerance(self, params: Params) -> float | None:
        """Return a gain a frame that stands for ``tol="auto"`` from this start on."""

    def initialise(self, data: Sequences, rng: np.random.Generator) -> Params:
        """Return parameters to start from."""

    def restart(self, data: Sequences, rng: np.random.Generator) -> Params:
        """Return another start, drawn so that training may end somewhere else."""

    def expect(
        self, params: Params, data: Sequences, draw: int
    ) -> tuple[Array, Statistics]:
        """Return log-likelihoods and weighted statistics; `draw` picks the noise."""

    def score(self, params: Params, data: Sequences) -> Array:
        """Return the log density of each sequence."""

    def score_frames(self, params: Params, data: Sequences) -> Array:
        """Return the log density of each frame, given those before it."""

    def residuals(
        self, params: Params, data: Sequences, uniforms: Sequence[Array]
    ) -> Array:
        """Return each entry's quantile residual; `uniforms` are by the data's `ids`."""

    def filter(self, params: Params, data: Sequences) -> Attributes:
        """Return ``mean``, ``std`` and more of each frame, given it and its past."""

    def smooth(self, params: Params, data: Sequences) -> Attributes:
        """Return the same as `filter`, given the whole sequence."""

    def forecast(self, params: Params, data: Sequences, horizon: int) -> Attributes:
        """Return the same as `filter`, where each sequence ends in blank frames."""

    def impute(self, params: Params, data: Sequences) -> Array:
        """Return the frames with their missing entries filled in."""

    def advance(
        self, params: Params, state: FilterState | None, block: Sequences
    ) -> tuple[FilterState, Attributes]:
        """Filter the next frames of a sequence, and add each one's ``log_density``.

        Also return the new state, which is plain data, and at first None.
        """

    def sample(
        self, params: Params, blank: Sequences, rng: np.random.Generator
    ) -> Array:
        """Draw frames at the times, and under the inputs, of `blank`."""


class Evaluation(NamedTuple):
    """An emission's view of some frames.

    Attributes
    ----------
    log_density : ndarray of shape (n_states, n_frames)
        ``log p(frame | state, earlier frames)``, missing entries marginalised.
    accumulate : callable
        Turns weights of that same shape into statistics. It may use up the work that
        was done, so call it once.
    """

    log_density: Array
    accumulate: Callable[[Array], Statistics]


class Family(Learnable[Params], Protocol[Params]):
    """The frame densities of several states, stacked to share matrix products."""

    @property
    def n_states(self) -> int:
        """The number of densities."""

    @property
    def has_memory(self) -> bool:
        """Whether a frame depends on the one before it."""

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> Params:
        """Start each state from the frames labelled with it; -1 belongs to none."""

    def evaluate(self, params: Params, data: Sequences, hard: bool) -> Evaluation:
        """Score the frames; `hard` keeps only the best value of any latent variable."""

    def symbols(self, params: Params) -> Array | None:
        """Return the probabilities by state, feature and symbol.

        They are zero for a feature that is a number, and None if all features are.
        """

    def moments(self, params: Params, data: Sequences) -> tuple[Array, Array]:
        """Return the means and variances of missing entries, given the others.

        Both broadcast to ``(n_states, n_frames, n_features)``.
        """

    def tails(self, params: Params, data: Sequences, uniforms: Array) -> Array:
        """Return each entry's tails, given the state and the earlier frames.

        `emissions.residuals` defines them. Their shape is ``(2, n_states, n_frames,
        n_features)``; those of a missing entry mean nothing.
        """

    def draw(
        self, params: Params, states: Array, before: Before, rng: np.random.Generator
    ) -> Array:
        """Draw one frame from each of `states`."""

    def to_attributes(self, params: Params) -> list[Attributes]:
        """Express each state's parameters in the data's units."""

    def from_attributes(self, states: Sequence[Attributes]) -> Params:
        """Invert `to_attributes`."""


def angles_of(family: object) -> list[int]:
    """Return the features of a family that are angles, whose moments are circular."""
    return getattr(family, "angles", [])


class Before(NamedTuple):
    """What precedes each of some frames, for a family with memory.

    Attributes
    ----------
    frames : ndarray of shape (n, n_features)
        The frame before.
    inputs : ndarray of shape (n, n_inputs)
        The input currents at that frame; with lags, the earlier frames follow them.
    elapsed : ndarray of shape (n,)
        Time since that frame; in frames, where there are no times. It is zero where
        there is no frame before.
    opening : ndarray of shape (n, n_features)
        The frame from which the path was first simulated.
    """

    frames: Array
    inputs: Array
    elapsed: Array
    opening: Array
