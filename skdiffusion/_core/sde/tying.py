"""Learning the steps of several states that share some of their parameters.

What is tied is tied in the data's units. Where each state has a leak of its own, a tied
weight or dispersion therefore *follows* that leak in the step, as a held one does. The
objective is unchanged, so each state brings its prior to what it shares.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.numerics.gaussian import diagonal, outer, transpose
from skdiffusion._core.sde.learner import StepLearner
from skdiffusion._core.sde.step import (
    MAX_RATE,
    Grams,
    StepParams,
    log_retained_slope,
    retained,
)


class Ties(NamedTuple):
    """Which parameters all states share.

    Attributes
    ----------
    rates : ndarray of shape (n_units,)
    drive : ndarray of shape (n_units, n_regressors)
    noise : bool
    """

    rates: Array
    drive: Array
    noise: bool


@dataclass(frozen=True)
class TiedLearner(StepLearner):
    """The learnable steps of networks with `ties`."""

    ties: Ties

    def tie(self, params: StepParams) -> StepParams:
        """Replace whatever is tied by its mean over the states."""
        rates = np.where(self.ties.rates, params.rates.mean(axis=0), params.rates)
        _, drive, noise = self.with_rates(params, rates)
        gain = retained(rates)[..., None]
        drive = np.where(self.ties.drive, gain * (drive / gain).mean(axis=0), drive)
        if self.ties.noise:
            noise = _noise_gains(rates) * (noise / _noise_gains(rates)).mean(axis=0)
        return StepParams(rates, drive, noise)

    def gradient(self, params: StepParams, statistics: Statistics) -> list[Array]:
        """Differentiate for the decay and the drive, own then tied, and the noise."""
        grams, ties = self.grams(statistics), self.ties
        by_decay, by_drive = self._drift_derivatives(params, grams)
        # The prior on the noise counts where a learned noise follows the leak.
        precision = diagonal(np.linalg.inv(params.noise))
        by_log_std = precision * self.prior.scatter - self.prior.n_steps
        by_log_std *= self.free.noise & self.follows_leak[1]
        slope = log_retained_slope(2 * params.rates)
        by_decay -= by_log_std * slope * np.exp(np.minimum(params.rates, MAX_RATE))
        by_decay = np.where(ties.rates, by_decay.sum(axis=0), by_decay)
        by_decay = by_decay * self._can_move(params, by_decay)
        by_drive, by_noise = by_drive * self.free.drive, self._by_noise(params, grams)
        std, sizes = self._tied_units(params)
        return [
            by_decay * self._std(params) * ~ties.rates,
            transpose(np.linalg.cholesky(params.noise)) @ (by_drive * ~ties.drive),
            by_decay[0] * std * ties.rates,
            (by_drive * sizes).sum(axis=0) * ties.drive,
            by_noise.sum(axis=0, keepdims=True) if ties.noise else by_noise,
        ]

    def move(self, params: StepParams, steps: Iterator[Array]) -> StepParams:
        """Step along the coordinates of `gradient`."""
        params, ties = self.tie(params), self.ties
        std, sizes = self._tied_units(params)
        decay = next(steps) * self._std(params)
        drive = np.linalg.cholesky(params.noise) @ next(steps)
        decay = np.where(ties.rates, next(steps) * std, decay)
        drive = np.where(ties.drive, next(steps) * sizes, drive)
        return self._moved(params, decay, drive, next(steps))

    def n_parameters(self, params: StepParams) -> int:
        """Count the free parameters of all the networks; tied ones count once."""
        rates = self.free.rates & ~self.merged & ~self.has_spare_leak
        drive, noise = self.free.drive, np.tril(self._noise_pattern)
        ties, n_states = self.ties, len(params.rates)
        return int(
            np.where(ties.rates, 1, n_states) @ rates
            + (np.where(ties.drive, 1, n_states) * drive).sum()
            + (1 if ties.noise else n_states) * noise.sum()
        )

    @cached_property
    def merged(self) -> Array:
        """The units whose leak and self-weight are learned, and tied, as one."""
        return self._has_both & diagonal(self.ties.drive)

    @cached_property
    def has_spare_leak(self) -> Array:
        """The linear units that share a leak, and differ by their self-weights."""
        return self._has_both & ~diagonal(self.ties.drive)

    @cached_property
    def follows_leak(self) -> tuple[Array, Array]:
        """Which entries of the drive, and which units' noise, a new leak rescales."""
        apart = ~self.ties.rates
        return (
            ~self.free.drive | (self.ties.drive & apart[:, None]),
            ~self.free.noise | (self.ties.noise & apart),
        )

    @property
    def _has_both(self) -> Array:
        return self.form.is_linear & self.free.rates & diagonal(self.free.drive)

    def _tied_units(self, params: StepParams) -> tuple[Array, Array]:
        """Return the size of a tied step of the decay, and of each state's drive."""
        std, gain = self._std(params).mean(axis=0), retained(params.rates)
        return std, (std * gain / gain.mean(axis=0))[..., None]

    def _best_noise(self, params: StepParams, grams: Grams) -> Array:
        if not self.ties.noise:
            return super()._best_noise(params, grams)
        scatter, count = self._noise_statistics(params, grams)
        gains, count = _noise_gains(params.rates), count.sum(axis=0)[:, None]
        if not (count > 0).all():
            return params.noise
        return np.asarray(gains * (scatter / gains).sum(axis=0) / count)

    def _legal_noise(self, noise: Array, params: StepParams) -> Array:
        gains = _noise_gains(params.rates) if self.ties.noise else 1.0
        return gains * self._floored(noise / gains, params.noise / gains)


def solve_tied(
    quadratic: Array,
    gradient: Array,
    ridge: Array,
    own: Array,
    tied: Array,
    gain: Array,
) -> Array:
    """Return the changes that maximise the states' quadratic forms together.

    This is generalised least squares. The state is the first axis; each changes its
    `own` coefficients freely, and the `tied` ones by `gain` times a common amount.
    """
    cross = quadratic * outer(own, tied)
    system = quadratic * outer(own, own) + gaussian.diagonal_matrix(ridge + ~own)
    solved = np.linalg.solve(
        system, np.concatenate([cross, (gradient * own)[..., None]], -1)
    )
    # With each state's own coefficients eliminated, the tied ones' equations add up.
    left = np.concatenate(
        [quadratic * outer(tied, tied), (gradient * tied)[..., None]], -1
    )
    left -= transpose(cross) @ solved
    system = left[..., :-1] + gaussian.diagonal_matrix(ridge + ~tied)
    gain = gain[..., None, None]
    common = gain * np.linalg.solve(
        (gain**2 * system).sum(axis=0), (gain * left[..., -1:]).sum(axis=0)
    )
    return np.asarray((common + solved[..., -1:] - solved[..., :-1] @ common)[..., 0])


def _noise_gains(rates: Array) -> Array:
    """Return what each state's leak makes of a common noise; one at the least."""
    variance = retained(2 * rates)
    std = np.sqrt(variance / variance.min(axis=0))
    return outer(std, std)
