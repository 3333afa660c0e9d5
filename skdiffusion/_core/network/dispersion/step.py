"""Learning the drift and the noise from steps of unequal precision.

The product of the residuals of units i and j enters the log-likelihood divided by their
two factors. So each *pair* of units whose noise is correlated, and each observable unit
with itself, has a Gram matrix with those weights. They lie along the axis that an HMM
uses for its states, after the unweighted matrix, which serves the hidden units.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics
from skdiffusion._core.network.dispersion.curves import LevelPrior
from skdiffusion._core.numerics.gaussian import outer
from skdiffusion._core.sde.learner import StepLearner
from skdiffusion._core.sde.m_step import UnitProblem
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.step import Grams, StepParams


def unit_pairs(settings: NetworkSettings) -> tuple[Array, Array]:
    """Return the first and the second unit of each pair."""
    d = settings.form.n_observed
    first, second = np.triu_indices(d) if settings.is_correlated else np.diag_indices(d)
    return first, second


@dataclass(frozen=True)
class WeightedStepLearner(StepLearner):
    """The learnable step, with a Gram matrix for each pair.

    Attributes
    ----------
    places : ndarray of shape (n_units, n_units)
        Which matrix belongs to two units; zero where they are no pair.
    """

    places: Array

    @classmethod
    def of(cls, settings: NetworkSettings) -> WeightedStepLearner:
        """Build the step of one network."""
        plain, (first, second) = settings.learner, unit_pairs(settings)
        places = np.zeros((settings.form.n_units,) * 2, dtype=np.intp)
        places[first, second] = places[second, first] = 1 + np.arange(len(first))
        return cls(plain.form, plain.prior, plain.free, places)

    def grams(self, statistics: Statistics, *, pseudo_counts: bool = True) -> Grams:
        """Stack the statistics; the unweighted matrix counts the steps."""
        grams = super().grams(statistics, pseudo_counts=pseudo_counts)
        return grams._replace(counts=grams.counts[:1])

    def maximise(self, params: StepParams, statistics: Statistics) -> StepParams:
        """Update the drift of one unit after another, then the noise."""
        grams, z = self.grams(statistics), self.form.z_columns
        precision = np.linalg.inv(params.noise)[0]
        for unit in np.flatnonzero(self.free.rates | self.free.drive.any(axis=1)):
            others = precision[unit] * (np.arange(len(precision)) != unit)
            maps = self.residual_maps(params, grams.gaps)
            own = grams._replace(matrices=grams.matrices[[self.places[unit, unit]]])
            rates = params.rates.copy()
            rates[:, unit], drive = UnitProblem(
                self,
                params,
                own,
                int(unit),
                precision[[unit], unit],
                (others @ self._products(maps, grams, int(unit)))[None],
                own.matrices[..., z, z].reshape(*grams.counts.shape, -1),
            ).solve()
            params = self.with_rates(params, rates)
            params.drive[:, unit] = drive
        return self.update_noise(params, grams)

    def level_prior(self, params: StepParams) -> LevelPrior:
        """Expand the log prior in the log noise levels of the observable units."""
        scatter = np.diag(self.prior.scatter)
        if self.prior.gram is not None:
            maps = self.residual_maps(params, np.ones(1))[0, 0]
            scatter = scatter + maps @ self.prior.gram @ maps.T
        d = self.form.n_observed
        squares = (np.linalg.inv(params.noise[0]) * scatter).sum(axis=-1)[:d]
        n_steps = self.prior.n_steps[:d]
        return LevelPrior(squares - n_steps, float((squares + n_steps).mean()) / 2)

    def raised(self, params: StepParams, log_levels: Array) -> StepParams:
        """Add to the log noise levels of the observable units."""
        std = np.exp(np.append(log_levels, np.zeros(self.form.n_hidden)))
        noise = self._floored(params.noise * outer(std, std), params.noise)
        return params._replace(noise=noise)

    def _products(self, maps: Array, grams: Grams, unit: int) -> Array:
        """Return, by node, the sums of residuals times rows, as `unit` weighs them."""
        products = np.zeros(maps.shape[1:])
        for other, place in enumerate(self.places[unit]):
            if place or other == unit:
                rows = maps[0, :, other, None] @ grams.matrices[place]
                products[:, other] = rows[:, 0]
        return products

    def _pull(self, params: StepParams, maps: Array, grams: Grams) -> Array:
        precision = np.linalg.inv(params.noise[0])
        pulls = [
            row @ self._products(maps, grams, i) for i, row in enumerate(precision)
        ]
        return np.stack(pulls, axis=1)[None]

    def _scatter(self, params: StepParams, grams: Grams) -> Array:
        maps = self.residual_maps(params, grams.gaps)
        rows = [
            np.einsum("gjr,gr->j", self._products(maps, grams, i), maps[0, :, i])
            for i in range(self.form.n_units)
        ]
        return np.array([rows])
