"""Frames that are counts: a Poisson distribution for each state and feature.

    p(x | state) = prod_i exp(-rates[state, i]) rates[state, i] ** x[i] / x[i]!

The parameters are those rates, of shape ``(n_states, n_features)``. The sufficient
statistics, of the same shape, are the weighted numbers of ``events`` and of the
``frames`` in which they were counted. The prior is a gamma distribution.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.residuals import gamma_tails, randomised
from skdiffusion._core.model import (
    Attributes,
    Before,
    Evaluation,
    Statistics,
    leaf,
    stack,
    unstack,
)
from skdiffusion._core.numerics.tables import indicators
from skdiffusion._core.numerics.ties import UNTIED, Tie
from skdiffusion._core.sequences import Sequences

_START_EVENTS = 0.5  # added to each state's at the start, since EM cannot leave a zero
_LEAST_RATE = 1e-300  # a warm start may bring zeros from a fit without a prior


@dataclass(frozen=True)
class Poissons:
    """The family of independent Poisson counts.

    Attributes
    ----------
    mean : ndarray of shape (n_features,)
        The mean count in all the data.
    alpha : float
        The number of events that the prior adds to each rate.
    given : ndarray of shape (n_features,) or None
        Start values.
    frozen : bool
        Whether the rates keep them.
    tie : Tie
        Of the rates. The statistics and the steps are those of one copy.
    """

    n_states: int
    mean: Array
    alpha: float
    given: Array | None = None
    frozen: bool = False
    tie: Tie = UNTIED
    has_memory = False

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return self.n_states + 3 * len(self.mean)

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> Array:
        """Take each state's mean count."""
        if self.given is not None:
            return np.tile(self.given, (self.n_states, 1))
        weights = indicators(labels, self.n_states) * data.per_frame(data.weights)
        unit = np.ones((self.n_states, len(self.mean)))
        statistics = self.evaluate(unit, data, False).accumulate(weights)
        events, frames = self._with_prior(statistics, _START_EVENTS)
        return self.tie.repeated(events / frames)

    def evaluate(self, params: Array, data: Sequences, hard: bool) -> Evaluation:
        """Score the counts; a missing one has probability one."""
        seen, counts = 1.0 * ~np.isnan(data.frames), np.nan_to_num(data.frames)
        is_silent = params == 0
        log_density = np.log(params + is_silent) @ counts.T - params @ seen.T
        log_density -= gammaln(counts + 1).sum(axis=1)
        if is_silent.any():
            log_density[is_silent @ counts.T > 0] = -np.inf

        def accumulate(weights: Array) -> Statistics:
            weights = self.tie.total(weights)
            return {"events": weights @ counts, "frames": weights @ seen}

        return Evaluation(log_density, accumulate)

    def maximise(self, params: Array, statistics: Statistics) -> Array:
        """Return the posterior mode. A rate without any frame stays as it is."""
        if self.frozen:
            return params
        events, frames = self._with_prior(statistics, self.alpha)
        return np.divide(events, frames, out=params.copy(), where=frames > 0)

    def log_prior(self, params: Array) -> float:
        """Return the log probability of the prior's events."""
        if self.frozen:
            return 0.0
        expected = np.maximum(self.tie.first(params), _LEAST_RATE) * self._wait
        return self.alpha * float((np.log(expected) - expected).sum())

    def gradient(self, params: Array, statistics: Statistics) -> list[Array]:
        """Differentiate along `move`."""
        events, frames = self._with_prior(statistics, self.alpha)
        rates = self.tie.first(params)
        return [(events - frames * rates) * _noise(rates) * (not self.frozen)]

    def move(self, params: Array, steps: Iterator[Array]) -> Array:
        """Step in the logarithm of the rates, in units of the counts' noise."""
        step = next(steps)
        return params if self.frozen else params * np.exp(step * _noise(params))

    def n_parameters(self, params: Array) -> int:
        """Count the rates that are learned."""
        return 0 if self.frozen else self.tie.first(params).size

    def symbols(self, params: Array) -> None:
        """Tell that frames are numbers."""

    def moments(self, params: Array, data: Sequences) -> tuple[Array, Array]:
        """Return the rates, which are both the means and the variances."""
        return params[:, None], params[:, None]

    def tails(self, params: Array, data: Sequences, uniforms: Array) -> Array:
        """Return each count's tails: fewer events come if the next one is late."""
        rates, counts = np.maximum(params, _LEAST_RATE)[:, None], data.frames
        before, after = (gamma_tails(rates, counts + n)[::-1] for n in (0, 1))
        return randomised(before, after, uniforms)

    def draw(
        self, params: Array, states: Array, before: Before, rng: np.random.Generator
    ) -> Array:
        """Draw one frame of counts from each of `states`."""
        return rng.poisson(params[states]).astype(np.float64)

    def to_attributes(self, params: Array) -> list[Attributes]:
        """Name each state's row."""
        return unstack({"rates": params})

    def from_attributes(self, states: Sequence[Attributes]) -> Array:
        """Stack the states' rows."""
        return self.tie.checked(stack(states, "rates"), "rates")

    @property
    def _wait(self) -> Array:
        """The frames that one of the prior's events takes.

        It is at most one, or a prior from rare events would outweigh a short burst.
        """
        return 1 / np.maximum(self.mean, 1.0)

    def _with_prior(self, statistics: Statistics, events: float) -> tuple[Array, Array]:
        return (
            leaf(statistics, "events") + events,
            leaf(statistics, "frames") + events * self._wait,
        )


def _noise(rates: Array) -> Array:
    """Return a count's standard deviation as a share of its mean, at most one."""
    return 1 / np.sqrt(np.maximum(rates, 1.0))
