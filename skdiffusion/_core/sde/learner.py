"""Learning a network's drift and noise from the sufficient statistics of its steps.

Those are eq. 46-47, or with hidden units eq. 51-52, as `step` stores them: Gram
matrices of shape (n_states, n_nodes, row_size, row_size). It makes no difference here
whether their weights are those of particles or of an HMM's states. This module has the
objective, its prior and its gradient; `m_step` maximises it. The *decay* is
``exp(-rates)``, and ``by_x`` is a derivative with respect to x.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes, Statistics, add
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.numerics.gaussian import (
    diagonal,
    diagonal_matrix,
    outer,
    transpose,
)
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import (
    LATTICE,
    MAX_RATE,
    Grams,
    Lattice,
    StepParams,
    gap_factors,
    log_retained_slope,
    retained,
)

_LEAST_COUNT = 1e-12  # of steps; a state with fewer keeps the noise that it has


class Prior(NamedTuple):
    """The prior on one step, in internal units.

    Attributes
    ----------
    precision : ndarray of shape (n_units,)
        Of the Gaussian (eq. 57) on the coefficients that drive each unit.
    memory : float
        Its centre, for the share of a unit's own value that survives the step. All
        other coefficients are centred on zero.
    n_steps, scatter : ndarray of shape (n_units,)
        The number of pseudo-counts in the prior on the noise, and the squared
        residuals of those that `gram` does not hold.
    floor : ndarray of shape (n_units,)
        The least variance.
    gram : ndarray of shape (row_size, row_size) or None
        Of the pseudo-counts whose residuals depend on the drift; see `pooling`.
    """

    precision: Array
    memory: float
    n_steps: Array
    scatter: Array
    floor: Array
    gram: Array | None


class Freedom(NamedTuple):
    """Which parameters are learned.

    Attributes
    ----------
    rates, noise : ndarray of shape (n_units,)
    drive : ndarray of shape (n_units, n_regressors)
    correlated : ndarray of shape (n_units,)
        The units whose noise is learned as one full covariance.
    """

    rates: Array
    drive: Array
    noise: Array
    correlated: Array


@dataclass(frozen=True)
class StepLearner:
    """The learnable step of a network.

    What is held is held in the data's units: a held weight or dispersion keeps its
    value in eq. 1 and 4 while the leak, and with it the step, changes.

    A linear unit's leak and its weight onto itself are one quantity at regular times.
    The leak takes as much of it as it can, since only the leak is integrated exactly.
    """

    form: StandardForm
    prior: Prior
    free: Freedom
    lattice: ClassVar[Lattice] = LATTICE

    def log_prior(self, params: StepParams) -> float:
        """Return minus the penalty of eq. 57, plus the pseudo-counts' log density."""
        value = self._log_prior_without_gram(params)
        if self.prior.gram is None:
            return value
        maps = self.residual_maps(params, np.ones(1))[:, 0]
        white = gaussian.whitener(params.noise)[0] @ maps
        return value - float((white @ self.prior.gram * white).sum()) / 2

    def _log_prior_without_gram(self, params: StepParams) -> float:
        drive, decay = self.deviations(params)
        penalty = (self.prior.precision * ((drive**2).sum(-1) + decay**2)).sum() / 2
        whiten, _ = gaussian.whitener(params.noise)
        squares = (whiten**2).sum(axis=-2) * self.prior.scatter / 2
        noise = self.prior.n_steps * np.log(diagonal(whiten)) - squares
        return float((noise * self.free.noise).sum() - penalty)

    def gradient(self, params: StepParams, statistics: Statistics) -> list[Array]:
        """Differentiate (eq. 45, 50) for the decay, the drive and the noise."""
        grams = self.grams(statistics)
        by_decay, by_drive = self._drift_derivatives(params, grams)
        return [
            by_decay * self._std(params) * self._can_move(params, by_decay),
            transpose(np.linalg.cholesky(params.noise)) @ (by_drive * self.free.drive),
            self._by_noise(params, grams),
        ]

    def _drift_derivatives(
        self, params: StepParams, grams: Grams
    ) -> tuple[Array, Array]:
        """Differentiate the objective for the decay and the drive."""
        units, (in_drive, in_noise) = np.arange(self.form.n_units), self.follows_leak
        by_rates, by_drive, by_log_std = self.likelihood_gradient(params, grams)
        drive, decay = self.deviations(params)
        by_drive = by_drive - self.prior.precision[:, None] * drive
        by_rates = by_rates + self.through_held(
            params, by_drive * in_drive, by_log_std * in_noise
        )
        decay_off = diagonal(drive) if self.form.is_linear else decay
        by_decay = -by_rates * np.exp(np.minimum(params.rates, MAX_RATE))
        by_decay = by_decay - self.prior.precision * decay_off

        # While a merged self-weight is zero, it stands for the decay.
        by_self = by_drive[:, units, units]
        by_self = np.where(
            self.merged & (diagonal(params.drive) == 0), by_decay, by_self
        )
        by_drive[:, units, units] = by_self
        return by_decay, by_drive

    def _can_move(self, params: StepParams, by_decay: Array) -> Array:
        # A leak at a bound has no gradient that points beyond it.
        blocked = np.where(by_decay > 0, params.rates <= 0, params.rates >= MAX_RATE)
        return np.asarray(self.free.rates & ~self.merged & ~blocked)

    def _by_noise(self, params: StepParams, grams: Grams) -> Array:
        scatter, count = self._noise_statistics(params, grams)
        # Only the diagonal of the gradient holds the count, which differs by unit.
        by_noise = gaussian.covariance_gradient(params.noise, scatter, np.zeros(1))
        return (by_noise - diagonal_matrix(count)) * self._noise_pattern

    def move(self, params: StepParams, steps: Iterator[Array]) -> StepParams:
        """Step along the coordinates of `gradient`."""
        decay = next(steps) * self._std(params)
        drive = np.linalg.cholesky(params.noise) @ next(steps)
        return self._moved(params, decay, drive, next(steps))

    def _moved(
        self, params: StepParams, decay: Array, drive: Array, noise: Array
    ) -> StepParams:
        """Add changes to the decay and the drive, and take a step of the noise."""
        decay = np.clip(np.exp(-params.rates) + decay, np.exp(-MAX_RATE), 1.0)
        rates = np.where(self.free.rates & ~self.merged, -np.log(decay), params.rates)
        drive = params.drive + drive * self.free.drive
        noise = gaussian.move_covariance(params.noise, noise * self._noise_pattern)
        moved = StepParams(params.rates, drive, self._legal_noise(noise, params))
        return self.favour_leak(self.with_rates(moved, rates))

    def n_parameters(self, params: StepParams) -> int:
        """Count the free parameters of all the networks."""
        n_rates = (self.free.rates & ~self.merged).sum()
        each = n_rates + self.free.drive.sum() + np.tril(self._noise_pattern).sum()
        return len(params.rates) * int(each)

    @cached_property
    def follows_leak(self) -> tuple[Array, Array]:
        """Which entries of the drive, and which units' noise, a new leak rescales."""
        return ~self.free.drive, ~self.free.noise

    @cached_property
    def merged(self) -> Array:
        """The units whose leak and self-weight are learned as one."""
        return self.form.is_linear & self.free.rates & diagonal(self.free.drive)

    def favour_leak(self, params: StepParams) -> StepParams:
        """Move what can be moved from the self-weights of linear units to the leak."""
        if not self.merged.any():
            return params
        total = np.exp(-params.rates) + diagonal(params.drive)
        decay = np.clip(total, np.exp(-MAX_RATE), 1.0)
        params = self.with_rates(
            params, np.where(self.merged, -np.log(decay), params.rates)
        )
        units = np.flatnonzero(self.merged)
        params.drive[:, units, units] = (total - decay)[:, units]
        return params

    def with_rates(self, params: StepParams, rates: Array) -> StepParams:
        """Change the leak, and with it the share of what is held in one step."""
        gain = retained(rates) / retained(params.rates)
        std = np.sqrt(retained(2 * rates) / retained(2 * params.rates))
        in_drive, in_noise = self.follows_leak
        std = np.where(in_noise & ~self.form.noiseless, std, 1.0)
        drive = params.drive * np.where(in_drive, gain[..., None], 1.0)
        return StepParams(rates, drive, params.noise * outer(std, std))

    def through_held(
        self, params: StepParams, by_drive: Array, by_log_std: Array
    ) -> Array:
        """Return what held parameters add to the derivative for the rates."""
        drive = log_retained_slope(params.rates) * (by_drive * params.drive).sum(-1)
        return drive + log_retained_slope(2 * params.rates) * by_log_std

    def deviations(self, params: StepParams) -> tuple[Array, Array]:
        """Return how far the drive and the decay are from the centre of the prior."""
        decay = (np.exp(-params.rates) - self.prior.memory) * self.free.rates
        if not self.form.is_linear:
            return params.drive, decay
        on_diagonal = decay[..., None] * np.eye(*params.drive.shape[1:])
        return params.drive + on_diagonal, np.zeros(decay.shape)

    def grams(self, statistics: Statistics, *, pseudo_counts: bool = True) -> Grams:
        """Stack the statistics, by default with the prior's steps among them."""
        if pseudo_counts and self.prior.gram is not None:
            statistics = add(statistics, {0: self.prior.gram})
        return Grams.from_statistics(
            statistics, self.form.z_columns.stop - 1, self.lattice
        )

    def residual_maps(self, params: StepParams, gaps: Array) -> Array:
        """Return, by state and gap, the matrix from a row to its noise of one step."""
        gain, spread = gap_factors(params.rates[:, None], gaps[:, None])
        drift = self.form.drift_map(params)[:, None]
        return (np.eye(*drift.shape[2:]) - gain[..., None] * drift) / spread[..., None]

    def drift_gradient(self, params: StepParams, statistics: Statistics) -> Attributes:
        """Differentiate the log-likelihood for the drift, in the data's units."""
        grams = self.grams(statistics, pseudo_counts=False)
        by_rates, by_drive, by_log_std = self.likelihood_gradient(params, grams)
        by_rates = by_rates + self.through_held(params, by_drive, by_log_std)
        return self.form.gradient_to_attributes(params, by_rates, by_drive)

    def likelihood_gradient(
        self, params: StepParams, grams: Grams
    ) -> tuple[Array, Array, Array]:
        """Differentiate for the rates, the drive, and each unit's log noise level."""
        form, rates, gaps = self.form, params.rates[:, None], grams.gaps[:, None]
        gain, spread = gap_factors(rates, gaps)
        maps = self.residual_maps(params, grams.gaps)
        gradient = self._map_gradient(params, maps, grams)
        # First for each node's spread, gain and drift; then on to the rates, through
        # the first two and through the decay.
        by_log_spread = (gradient * maps).sum(axis=-1) - grams.counts[..., None]
        by_log_spread = by_log_spread * ~form.noiseless
        by_drift = (gain / spread)[..., None] * gradient
        by_log_gain = (by_drift * form.drift_map(params)[:, None]).sum(axis=-1)
        by_drift = by_drift.sum(axis=1)

        def slope(rates: Array) -> Array:
            return gaps * log_retained_slope(rates * gaps) - log_retained_slope(rates)

        by_rates = by_log_gain * slope(rates) + by_log_spread * slope(2 * rates)
        by_decay = by_drift[:, np.arange(form.n_units), form.x_columns]
        return (
            by_rates.sum(axis=1) - np.exp(-params.rates) * by_decay,
            by_drift[..., form.z_columns],
            by_log_spread.sum(axis=1),
        )

    @cached_property
    def _noise_pattern(self) -> Array:
        correlated = outer(self.free.correlated, self.free.correlated)
        return correlated | np.diag(self.free.noise)

    @cached_property
    def is_plain_regression(self) -> bool:
        """Whether each live unit is regressed on all that is live, and on no more."""
        return self.is_regression_but_for_hidden_noise and np.array_equal(
            self.free.noise, self.free.rates
        )

    @cached_property
    def is_regression_but_for_hidden_noise(self) -> bool:
        """Whether that is so, except that hidden units may hold their dispersion."""
        live, d = self.free.rates, self.form.n_observed
        columns = np.ones(self.form.n_regressors, dtype=bool)
        columns[: len(live)] = live
        columns[self.form.lag_columns] = np.tile(live[:d], self.form.n_lags - 1)
        return bool(
            self.form.is_linear
            and np.array_equal(self.free.drive, outer(live, columns))
            and np.array_equal(self.free.noise[:d], live[:d])
            and np.ptp(self.prior.precision) == 0
        )

    def _std(self, params: StepParams) -> Array:
        return np.sqrt(diagonal(params.noise))

    def matrices_of(self, unit: int) -> slice:
        """Return which of the Gram matrices weigh a unit's own residuals."""
        return slice(None)

    def weighted_products(
        self, weights: Array, maps: Array, grams: Grams, unit: int
    ) -> Array:
        """Sum the units' residuals, with each state's weights, times a unit's rows."""
        return np.asarray(weights[:, None, None] @ maps @ grams.matrices)[:, :, 0]

    def _map_gradient(self, params: StepParams, maps: Array, grams: Grams) -> Array:
        """Return minus the derivative of the log-likelihood for the residual maps."""
        return np.asarray(np.linalg.inv(params.noise)[:, None] @ maps @ grams.matrices)

    def _scatter(self, params: StepParams, grams: Grams) -> Array:
        maps = self.residual_maps(params, grams.gaps)
        return (maps @ grams.matrices @ transpose(maps)).sum(axis=1)

    def _noise_statistics(
        self, params: StepParams, grams: Grams
    ) -> tuple[Array, Array]:
        """Return the residuals' scatter and each unit's count, prior included."""
        scatter = self._scatter(params, grams)
        count = grams.counts.sum(axis=1, keepdims=True) + self.prior.n_steps
        return scatter + np.diag(self.prior.scatter), count

    def update_noise(self, params: StepParams, grams: Grams) -> StepParams:
        """Return the best noise, given the drift."""
        noise = self._best_noise(params, grams)
        return params._replace(noise=self._legal_noise(noise, params))

    def _best_noise(self, params: StepParams, grams: Grams) -> Array:
        scatter, count = self._noise_statistics(params, grams)
        count = count[..., None]
        return np.divide(
            scatter, count, out=params.noise.copy(), where=count > _LEAST_COUNT
        )

    def _legal_noise(self, noise: Array, params: StepParams) -> Array:
        return self._floored(noise, params.noise)

    def _floored(self, noise: Array, held: Array) -> Array:
        """Keep the learned entries of `noise`, above the floor, and the rest held."""
        noise = np.where(self._noise_pattern, noise, held)
        units = np.flatnonzero(self.free.noise)
        block = (slice(None), units[:, None], units)
        if units.size:
            noise[block] = gaussian.floored(noise[block], self.prior.floor[units])
        return np.where(self._noise_pattern, noise, held)

    def objective(self, params: StepParams, grams: Grams) -> float:
        """Return eq. 35 plus the log prior, up to a constant."""
        _, spread = gap_factors(params.rates[:, None], grams.gaps[:, None])
        steps = gaussian.expected_log_density(
            params.noise, self._scatter(params, grams), grams.counts.sum(axis=1)
        )
        stretch = (grams.counts * np.log(spread).sum(axis=-1)).sum()
        return steps - float(stretch) + self._log_prior_without_gram(params)
