"""Learning a linear network whose coupling is integrated over each gap.

The sufficient statistics are those of `step`, on its fine lattice, and `exact_step`
gives the step at each node. The prior is that of `learner`, on the exact reference
step. The objective is no quadratic, so the M-step climbs it: EM needs only a rise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes, Statistics
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.numerics.gaussian import diagonal, transpose
from skdiffusion._core.numerics.optimise import quasi_newton
from skdiffusion._core.sde.exact_step import Flow, Generator
from skdiffusion._core.sde.learner import StepLearner
from skdiffusion._core.sde.step import (
    FINE_LATTICE,
    MAX_RATE,
    Grams,
    StepParams,
    retained,
)

_MAX_CLIMBS = 10  # in one M-step; the next one goes on from there
_CLIMB_GAIN = 1e-6  # per step of the data; less does not pay for another climb
_RIDGE = 1e-9  # of the largest curvature: a direction that the data leaves open


class _Term(NamedTuple):
    """A part of the objective, and its derivatives for the steps of a `Flow`."""

    value: float
    by_increments: Array
    by_covariances: Array


class ExactLearner(StepLearner):
    """The learnable step of a single linear network, exact over any gap.

    Here a unit's leak and its weight onto itself are one quantity at all times.
    """

    lattice = FINE_LATTICE

    def maximise(self, params: StepParams, statistics: Statistics) -> StepParams:
        """Raise EM's auxiliary function plus the log prior."""
        grams = self.grams(statistics)
        return quasi_newton(
            partial(self._climb, grams),
            self.move,
            params,
            _MAX_CLIMBS,
            least_gain=_CLIMB_GAIN * grams.counts.sum(),
            precondition=self.preconditioner(statistics),
        )

    def preconditioner(
        self, statistics: Statistics
    ) -> Callable[[list[Array]], list[Array]]:
        """Return the map from a gradient to Newton's step, were all gaps short."""
        grams, z = self.grams(statistics), self.form.z_columns
        # A gap that is longer than the network's memory tells no more than a short one.
        gram = np.tensordot(1 / np.maximum(grams.gaps, 1), grams.matrices[0], 1)[z, z]
        inverse = np.linalg.inv(gram + (1 + _RIDGE * gram.max()) * np.eye(len(gram)))
        count = 1 + abs(grams.counts.sum())
        return lambda by: [by[0] @ inverse, by[1] / (2 * count)]

    def log_prior(self, params: StepParams) -> float:
        """Return the objective of no data."""
        nothing = np.zeros((1, self.form.row_size, self.form.row_size))
        return self.objective(params, self.grams({0: nothing}))

    def objective(self, params: StepParams, grams: Grams) -> float:
        """Return eq. 35 plus the log prior, up to a constant."""
        return self._climb(grams, params)[0]

    def gradient(self, params: StepParams, statistics: Statistics) -> list[Array]:
        """Differentiate for the drift and the diffusion."""
        return self._climb(self.grams(statistics), params)[1]()

    def move(self, params: StepParams, steps: Iterator[Array]) -> StepParams:
        """Step along the coordinates of `gradient`."""
        generator = Generator.of(params)
        factor = np.linalg.cholesky(Flow(generator, np.ones(1)).covariances[0])
        change = factor @ next(steps) * self._drift_pattern
        diffusion = gaussian.move_covariance(
            generator.diffusion, next(steps) * self._noise_pattern
        )
        (diffusion,) = self._floored(diffusion[None], generator.diffusion[None])
        return self.settled(params, Generator(generator.drift + change, diffusion))

    def settled(self, params: StepParams, wanted: Generator) -> StepParams:
        """Return the network that is `wanted`, but for what is held in `params`."""
        held = Generator.of(params)
        drift = np.where(self._drift_pattern, wanted.drift, held.drift)
        diffusion = np.where(self._noise_pattern, wanted.diffusion, held.diffusion)
        self_weights = (diagonal(held.drift) + params.rates[0]) * ~self.merged
        rates = np.clip(self_weights - diagonal(drift), 0.0, MAX_RATE)
        rates = np.where(self.free.rates, rates, params.rates[0])
        result = Generator(drift, diffusion).as_step(rates)
        units = np.flatnonzero(~diagonal(self.free.drive))
        kept = diagonal(params.drive[0]) * retained(rates) / retained(params.rates[0])
        result.drive[0, units, units] = kept[units]
        return result

    def favour_leak(self, params: StepParams) -> StepParams:
        """Move what can be moved from the self-weights to the leak."""
        return self.settled(params, Generator.of(params))

    def n_parameters(self, params: StepParams) -> int:
        """Count the free entries of the generator."""
        return int(self._drift_pattern.sum() + np.tril(self._noise_pattern).sum())

    def drift_gradient(self, params: StepParams, statistics: Statistics) -> Attributes:
        """Differentiate the log-likelihood for the drift, in the data's units."""
        grams = self.grams(statistics, pseudo_counts=False)
        flow = Flow(Generator.of(params), grams.gaps, differentiable=True)
        term = _expected_log_density(flow.increments, flow.covariances, grams)
        by_drift = flow.pull_back(term.by_increments, term.by_covariances).drift[None]
        by_drive = by_drift / retained(params.rates)[..., None]
        return self.form.gradient_to_attributes(params, -diagonal(by_drift), by_drive)

    @property
    def _drift_pattern(self) -> Array:
        leaks = (np.eye(*self.free.drive.shape) > 0) & self.free.rates[:, None]
        return self.free.drive | leaks

    def _climb(
        self, grams: Grams, params: StepParams
    ) -> tuple[float, Callable[[], list[Array]]]:
        """Return the objective, with a way to get its gradient."""
        generator = Generator.of(params)
        flow = Flow(generator, np.append(grams.gaps, 1.0), differentiable=True)
        data = _expected_log_density(flow.increments[:-1], flow.covariances[:-1], grams)
        prior = self._prior_term(flow.increments[-1], flow.covariances[-1])

        def gradient() -> list[Array]:
            by_drift, by_diffusion = flow.pull_back(
                np.vstack([data.by_increments, prior.by_increments[None]]),
                np.vstack([data.by_covariances, prior.by_covariances[None]]),
            )
            # A leak at a bound, with no self-weight to go on, cannot follow beyond it.
            rates, up = params.rates[0], diagonal(by_drift) > 0
            at_bound = np.where(up, rates <= 0, rates >= MAX_RATE)
            blocked = np.flatnonzero(at_bound & ~diagonal(self.free.drive))
            by_drift[blocked, blocked] = 0.0
            step = np.linalg.cholesky(flow.covariances[-1])
            noise = np.linalg.cholesky(generator.diffusion)
            return [
                step.T @ (by_drift * self._drift_pattern),
                np.tril(2 * noise.T @ by_diffusion @ noise) * self._noise_pattern,
            ]

        return data.value + prior.value, gradient

    def _prior_term(self, increment: Array, covariance: Array) -> _Term:
        """Return the prior on one reference step, apart from its `gram`."""
        prior, block = self.prior, np.ix_(self.free.noise, self.free.noise)
        forgotten = (1 - prior.memory) * self.free.rates[:, None]
        deviations = increment + forgotten * np.eye(*increment.shape)
        pull = prior.precision[:, None] * deviations
        # Only observable units learn their noise, and those have equal pseudo-counts.
        count = prior.n_steps[self.free.noise].max(initial=0)
        value, by_block = _gaussian(
            covariance[block], np.diag(prior.scatter[self.free.noise]), np.array(count)
        )
        by_covariance = np.zeros(covariance.shape)
        by_covariance[block] = by_block
        return _Term(value - (pull * deviations).sum() / 2, -pull, by_covariance)


def _expected_log_density(increments: Array, covariances: Array, grams: Grams) -> _Term:
    """Return eq. 35, from the step at each node."""
    n, gaps = covariances.shape[-1], grams.gaps[:, None, None]
    identity = np.broadcast_to(np.eye(n), covariances.shape)
    maps, covariances = np.dstack([identity, -increments / gaps]), covariances / gaps
    products = maps @ grams.matrices[0]
    value, by_covariances = _gaussian(
        covariances, products @ transpose(maps), grams.counts[0]
    )
    by_increments = np.linalg.solve(covariances, products[..., n:])
    return _Term(value, by_increments / gaps, by_covariances / gaps)


def _gaussian(covariances: Array, scatter: Array, count: Array) -> tuple[float, Array]:
    """Return the residuals' log density, and its derivative for the covariances."""
    whiten, log_peak = gaussian.whitener(covariances)
    white = whiten @ scatter @ transpose(whiten)
    excess = white - count[..., None, None] * np.eye(covariances.shape[-1])
    value = (count * log_peak).sum() - diagonal(white).sum() / 2
    return float(value), transpose(whiten) @ excess @ whiten / 2
