"""The exact step: a linear network integrated over gaps of any length.

In the internal units of `step`, and with the inputs held over each gap, the network is

    dx = drift @ z dt + N(0, diffusion dt),    z = (x, inputs, 1).

Over a gap, x grows by ``increment @ z`` plus Gaussian noise. Van Loan (1978) reads both
from one matrix exponential, but that holds ``exp(-drift * gap)``, which overflows for a
stable network and a long gap. So its series is summed over a short part of the gap
only, which is then doubled. The series' matrices are the same for all gaps.

It is learned from the sufficient statistics of `step`, on their fine lattice, under the
prior of `learner` on the exact reference step. The objective is no quadratic, so the
M-step climbs it: EM needs only a rise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes, Statistics
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.numerics.gaussian import diagonal, outer, transpose
from skdiffusion._core.numerics.optimise import quasi_newton
from skdiffusion._core.sde.learner import StepLearner
from skdiffusion._core.sde.step import (
    FINE_LATTICE,
    MAX_RATE,
    Grams,
    StepParams,
    retained,
)

_REACH = 0.25  # of a series, as time times the drift's norm
_N_TERMS = 14  # within that reach, the next term is lost in rounding
_MAX_CLIMBS = 10  # in one M-step; the next one goes on from there
_CLIMB_GAIN = 1e-6  # per step of the data; less does not pay for another climb
_RIDGE = 1e-9  # of the largest curvature: a direction that the data leaves open


class Generator(NamedTuple):
    """The coefficients of a linear network's differential equation.

    Attributes
    ----------
    drift : ndarray of shape (n_units, n_regressors)
        The leak is part of its diagonal.
    diffusion : ndarray of shape (n_units, n_units)
    """

    drift: Array
    diffusion: Array

    @classmethod
    def of(cls, params: StepParams) -> Generator:
        """Read the equation of a single network."""
        rates, drive, noise = (values[0] for values in params)
        drift = drive / retained(rates)[:, None] - _on_diagonal(rates, drive)
        std = np.sqrt(retained(2 * rates))
        return cls(drift, noise / outer(std, std))

    def as_step(self, rates: Array) -> StepParams:
        """Invert `of`; what the leak `rates` leave of the diagonal are self-weights."""
        weights = self.drift + _on_diagonal(rates, self.drift)
        drive = weights * retained(rates)[:, None]
        std = np.sqrt(retained(2 * rates))
        noise = self.diffusion * outer(std, std)
        return StepParams(rates[None], drive[None], noise[None])


class Flow:
    """The exact steps over some gaps. Those of an unstable network may overflow.

    Attributes
    ----------
    increments : ndarray of shape (n_gaps, n_units, n_regressors)
        From z to the mean of ``x' - x``, which keeps its digits over a tiny gap.
    covariances : ndarray of shape (n_gaps, n_units, n_units)
    """

    def __init__(
        self, generator: Generator, gaps: Array, *, differentiable: bool = False
    ) -> None:
        n = len(generator.drift)
        # Time is counted in units in which the coupling has a norm of at most one.
        self._pace = max(float(np.abs(generator.drift[:, :n]).sum(axis=1).max()), 1.0)
        self._drifts = [generator.drift / self._pace]
        self._diffusions = [generator.diffusion / self._pace]
        coupling = self._drifts[0][:, :n]
        for _ in range(_N_TERMS - 1):
            half = coupling @ self._diffusions[-1]
            self._drifts.append(coupling @ self._drifts[-1])
            self._diffusions.append(half + half.T)
        n_doublings = np.maximum(np.frexp(gaps * self._pace / _REACH)[1], 0)
        short = np.ldexp(gaps * self._pace, -n_doublings)
        self._factors = np.cumprod(short[:, None] / np.arange(1, _N_TERMS + 1), axis=1)
        # Unlike a matrix product, einsum rounds each gap alike in any company.
        self.increments = np.einsum("gk,kij->gij", self._factors, self._drifts)
        self.covariances = np.einsum("gk,kij->gij", self._factors, self._diffusions)
        self._halves: list[tuple[Array, Array, Array]] = []
        for level in range(n_doublings.max(initial=0)):
            longer = np.flatnonzero(n_doublings > level)
            increment, covariance = self.increments[longer], self.covariances[longer]
            if differentiable:
                self._halves.append((longer, increment, covariance))
            with np.errstate(over="ignore", invalid="ignore"):
                keep = np.eye(n) + increment[..., :n]
                carried = keep @ covariance @ transpose(keep)
                self.increments[longer] += keep @ increment
                self.covariances[longer] += (carried + transpose(carried)) / 2

    def back_propagate(self, by_increments: Array, by_covariances: Array) -> Generator:
        """Carry derivatives back to the generator, if the flow is `differentiable`."""
        n = by_covariances.shape[-1]
        by_increments, by_covariances = by_increments.copy(), by_covariances.copy()
        for longer, increment, covariance in reversed(self._halves):
            keep = np.eye(n) + increment[..., :n]
            by_increment = by_increments[longer]
            by_carried = by_covariances[longer] @ keep
            by_keep = by_increment @ transpose(increment) + 2 * by_carried @ covariance
            by_increments[longer] += transpose(keep) @ by_increment
            by_increments[longer, :, :n] += by_keep
            by_covariances[longer] += transpose(keep) @ by_carried
        by_drifts = np.tensordot(self._factors.T, by_increments, 1)
        by_diffusions = np.tensordot(self._factors.T, by_covariances, 1)
        coupling, by_coupling = self._drifts[0][:, :n], np.zeros((n, n))
        for k in range(_N_TERMS - 1, 0, -1):
            by_coupling += by_drifts[k] @ self._drifts[k - 1].T
            by_coupling += 2 * by_diffusions[k] @ self._diffusions[k - 1]
            half = by_diffusions[k] @ coupling
            by_drifts[k - 1] += coupling.T @ by_drifts[k]
            by_diffusions[k - 1] += half + half.T
        by_drifts[0, :, :n] += by_coupling
        return Generator(by_drifts[0] / self._pace, by_diffusions[0] / self._pace)


def _on_diagonal(rates: Array, like: Array) -> Array:
    return rates[:, None] * np.eye(*like.shape)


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
        by_drift, _ = flow.back_propagate(term.by_increments, term.by_covariances)
        by_rates = -diagonal(by_drift)[None]
        by_drive = by_drift / retained(params.rates)[..., None]
        return self.form.gradient_to_attributes(params, by_rates, by_drive)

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
            by_drift, by_diffusion = flow.back_propagate(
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
        weighted = prior.precision[:, None] * deviations
        # Only observable units learn their noise, and those have equal pseudo-counts.
        count = prior.n_steps[self.free.noise].max(initial=0)
        value, by_block = _gaussian(
            covariance[block], np.diag(prior.scatter[self.free.noise]), np.array(count)
        )
        by_covariance = np.zeros(covariance.shape)
        by_covariance[block] = by_block
        return _Term(
            value - (weighted * deviations).sum() / 2, -weighted, by_covariance
        )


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
