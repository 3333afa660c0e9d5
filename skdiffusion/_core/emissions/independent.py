"""What families share whose features are independent, each of an exponential family.

    log p(x | state) = sum_i sum_name coefficients[name][state, i] terms[name](x[i])

The sufficient statistics are the weighted sums of the *terms*. They, the coefficients
and the parameters are dictionaries of arrays of shape ``(n_states, n_features)``, and
the parameters are the attributes themselves.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes, Evaluation, Statistics, stack, unstack
from skdiffusion._core.numerics.tables import indicators
from skdiffusion._core.numerics.ties import Tie
from skdiffusion._core.sequences import Sequences

_N_HALVINGS = 50  # which take a range of 1e12 down to a ratio of 1 + 3e-14


@dataclass(frozen=True)
class Independent(ABC):
    """The part of a `Family` that does not depend on the distribution.

    Attributes
    ----------
    names : tuple of str
        Of the parameters.
    given : dict
        One state's start values.
    frozen, tied : frozenset
        The parameters that are not learned, and those that all states share.
    """

    n_states: int
    n_features: int
    alpha: float
    given: Attributes
    frozen: frozenset[str]
    tied: frozenset[str]
    names: ClassVar[tuple[str, ...]]
    has_memory = False

    @abstractmethod
    def neutral(self, frames: Array) -> Attributes:
        """Return one state's parameters, before it has any frames of its own."""

    @abstractmethod
    def terms(self, frames: Array) -> Attributes:
        """Return the terms of each entry; those of a missing one are ignored."""

    @abstractmethod
    def coefficients(self, params: Attributes) -> Attributes:
        """Return what multiplies each term in the log density."""

    @abstractmethod
    def best(self, name: str, params: Attributes, sums: Attributes) -> Array:
        """Return one copy of a parameter's posterior mode, given the others."""

    @abstractmethod
    def slopes(self, params: Attributes, sums: Attributes) -> Attributes:
        """Differentiate each state's log-likelihood and log prior along `stepped`."""

    @abstractmethod
    def stepped(self, name: str, params: Attributes, step: Array) -> Array:
        """Return a parameter after a step."""

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return self.n_states + 6 * self.n_features

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> Attributes:
        """Fit what is not given to each state's frames."""
        state = self.neutral(data.frames) | self.given
        start = self.from_attributes([state] * self.n_states)
        weights = indicators(labels, self.n_states) * data.per_frame(data.weights)
        statistics = self.evaluate(start, data, False).accumulate(weights)
        return replace(self, frozen=frozenset(self.given)).maximise(start, statistics)

    def evaluate(self, params: Attributes, data: Sequences, hard: bool) -> Evaluation:
        """Score the frames; a missing entry has probability one."""
        missing, factors = np.isnan(data.frames), self.coefficients(params)
        terms = self.terms(data.frames)
        terms = {name: np.where(missing, 0.0, term) for name, term in terms.items()}
        return Evaluation(
            np.sum([factors[name] @ term.T for name, term in terms.items()], axis=0),
            lambda weights: {name: weights @ term for name, term in terms.items()},
        )

    def maximise(self, params: Attributes, statistics: Statistics) -> Attributes:
        """Take each parameter in turn to its posterior mode."""
        for name in self._free:
            best = self.best(name, params, cast(Attributes, statistics))
            params = params | {name: self.tie(name).repeated(best)}
        return params

    def gradient(self, params: Attributes, statistics: Statistics) -> list[Array]:
        """Differentiate along `move`, for the parameters that are learned."""
        slopes = self.slopes(params, cast(Attributes, statistics))
        return [self.tie(name).total(slopes[name]) for name in self._free]

    def move(self, params: Attributes, steps: Iterator[Array]) -> Attributes:
        """Step along the coordinates of `gradient`."""
        return params | {
            name: self.stepped(name, params, next(steps)) for name in self._free
        }

    def n_parameters(self, params: Attributes) -> int:
        """Count the parameters that are learned; copies count once."""
        return sum(self.tie(name).first(params[name]).size for name in self._free)

    def symbols(self, params: Attributes) -> None:
        """Tell that frames are numbers."""
        return

    def to_attributes(self, params: Attributes) -> list[Attributes]:
        """Name each state's rows."""
        return unstack(params)

    def from_attributes(self, states: Sequence[Attributes]) -> Attributes:
        """Stack the states' rows."""
        return {
            name: self.tie(name).checked(stack(states, name), name)
            for name in self.names
        }

    def tie(self, name: str) -> Tie:
        """Return how many copies a parameter has."""
        return Tie(self.n_states if name in self.tied else 1)

    @property
    def _free(self) -> list[str]:
        return [name for name in self.names if name not in self.frozen]


def peak(slope: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Return where functions of a positive number stop rising, by bisection."""
    step = np.sqrt(high / low)
    middle = low * step
    for _ in range(_N_HALVINGS):
        step = np.sqrt(step)
        middle = middle * step ** np.sign(slope(middle))
    return np.asarray(middle)
