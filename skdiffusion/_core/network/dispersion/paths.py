"""Complete paths whose steps have noise of different sizes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics, leaf
from skdiffusion._core.network.dispersion.curves import Curves, curve_statistics
from skdiffusion._core.network.dispersion.step import unit_pairs
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.network.paths import Paths
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.sde.step import gap_grams


@dataclass(frozen=True)
class ScaledPaths(Paths):
    """`Paths` of a network whose dispersion depends on the state."""

    def log_joint(self, params: NetworkParams) -> Array:
        """Correct the density under constant noise for the factors."""
        d = self.form.n_observed
        log_factors = curves_of(params).log_factors(self._origins())
        residuals = self._residuals(params.step)[0][..., :d]
        whiten, _ = gaussian.whitener(params.step.noise[0, :d, :d])
        plain, scaled = residuals @ whiten.T, residuals / np.exp(log_factors) @ whiten.T
        steps = ((plain**2 - scaled**2) / 2 - log_factors).sum(axis=-1)
        total = super().log_joint(params)
        np.add.at(total, self.owners, steps)
        return total

    def step_statistics(
        self, params: NetworkParams, shares: Array, weights: Array
    ) -> Statistics:
        """Return the Gram matrices of the pairs, and the statistics of the curves."""
        d, curves, origins = self.form.n_observed, curves_of(params), self._origins()
        shares, weights = shares[self.owners], weights[self.owners]
        log_factors = curves.log_factors(origins)
        inverse, (first, second) = np.exp(-log_factors), unit_pairs(params.settings)
        precisions = np.ones((1 + len(first), *origins.shape[:2]))
        precisions[1:] = np.moveaxis(inverse[..., first] * inverse[..., second], -1, 0)
        return {
            "step": self._weighted_grams(shares, precisions * weights[:, None]),
            "curves": curve_statistics(
                curves.basis(origins),
                log_factors,
                self._residuals(params.step)[0][..., :d] * inverse,
                params.step.noise[0, :d, :d],
                shares,
                weights,
            ),
        }

    def _origins(self) -> Array:
        """Return where each step starts; once for all paths, if nothing is missing."""
        columns = self.form.x_columns[: self.form.n_observed]
        values = self.shared[:, None, columns]
        units, places = np.nonzero(columns[:, None] == self.columns)
        if units.size:
            values = np.repeat(values, self.latent.shape[1], axis=1)
            values[..., units] = self.latent[..., places]
        return values / np.sqrt(self.gaps)[:, None, None]

    def _weighted_grams(self, shares: Array, weights: Array) -> Statistics:
        """Return Gram matrices for `weights` of shape (n, n_steps, n_paths or 1)."""
        n_steps, n_paths, n_columns = self.latent.shape
        each = (weights * shares).reshape(len(weights), -1)
        gaps = np.repeat(self.gaps, n_paths)
        if weights.shape[-1] == n_paths:
            rows = np.repeat(self.shared, n_paths, axis=0)
            rows[:, self.columns] = self.latent.reshape(n_steps * n_paths, n_columns)
            return gap_grams(rows, each, gaps)
        # Paths that share their weights need only their mean row and their scatter.
        rows, mean = self.shared.copy(), shares[:, None] @ self.latent
        rows[:, self.columns] = mean[:, 0]
        grams = gap_grams(rows, weights[..., 0], self.gaps)
        centred = (self.latent - mean).reshape(n_steps * n_paths, n_columns)
        scatter = gap_grams(centred, each, gaps)
        block = np.s_[:, self.columns[:, None], self.columns]
        for node in scatter:
            leaf(grams, node)[block] += leaf(scatter, node)
        return grams


def curves_of(params: NetworkParams) -> Curves:
    """Return the curves of a network that has them."""
    assert params.curves is not None
    return params.curves
