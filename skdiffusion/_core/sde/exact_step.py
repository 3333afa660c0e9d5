"""A linear network integrated over gaps of any length, coupling and noise included.

In the internal units of `step`, and with the inputs held over each gap, the network is

    dx = drift @ z dt + N(0, diffusion dt),    z = (x, inputs, 1).

Over a gap, x grows by ``increment @ z`` plus Gaussian noise. Van Loan (1978) reads both
from one matrix exponential, but that holds ``exp(-drift * gap)``, which overflows for a
stable network and a long gap. So its series is summed over a short part of the gap
only, which is then doubled. The series' matrices are the same for all gaps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.gaussian import outer, transpose
from skdiffusion._core.sde.step import StepParams, retained

_REACH = 0.25  # of a series, as time times the drift's norm
_N_TERMS = 14  # within that reach, the next term is lost in rounding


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
        drive = (self.drift + _on_diagonal(rates, self.drift)) * retained(rates)[
            :, None
        ]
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

    def pull_back(self, by_increments: Array, by_covariances: Array) -> Generator:
        """Carry derivatives back to the generator, if the flow is `differentiable`."""
        n = by_covariances.shape[-1]
        by_increments, by_covariances = by_increments.copy(), by_covariances.copy()
        for longer, increment, covariance in reversed(self._halves):
            keep = np.eye(n) + increment[..., :n]
            by_increment, by_carried = (
                by_increments[longer],
                by_covariances[longer] @ keep,
            )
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
