"""The components of a mixture in standardised units, with diagonal or full noise.

A diagonal Gaussian is stored as ``n_features`` independent blocks of size one, and a
full one as a single block. Means have shape ``(n_gaussians, n_blocks, size)`` and
covariances ``(n_gaussians, n_blocks, size, size)``. Only the two classes here, which
touch the frames, need to tell the cases apart. They take frames, and give densities, in
the units of the data.

The sufficient statistics are ``moments``: the weighted outer products of each block of
a frame with a one appended, of shape ``(n_gaussians, n_blocks, size + 1, size + 1)``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics import gaussian, products
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.runtime.simd import WIDTH

_ROOT_OF_PI = np.sqrt(np.pi)


class Scored(NamedTuple):
    """Some frames, as the components see them.

    Attributes
    ----------
    log_density : ndarray of shape (n_gaussians, n_frames)
    accumulate : callable
        Turns shares of that shape, and a weight for each frame, into moments.
    has_missing : bool
    """

    log_density: Array
    accumulate: Callable[[Array, Array], Array]
    has_missing: bool


class DiagonalComponents:
    """Scores each entry by its distance from the mean, in units of the noise."""

    def __init__(
        self, means: Array, covariances: Array, center: Array, scale: Array
    ) -> None:
        self.means, self.variances = means[..., 0], covariances[..., 0, 0]
        self.center, self.scale = plain(center), plain(scale)
        sharpness = np.sqrt(0.5 / self.variances)
        slopes = sharpness / scale
        terms = np.log(slopes / _ROOT_OF_PI), slopes, sharpness * self.means
        self.terms = tuple(map(plain, terms))

    def __call__(self, frames: Array) -> Scored:
        """Score the frames."""
        (n_gaussians, n), frames = self.means.shape, plain(frames)
        log_density = np.empty((n_gaussians, len(frames)))
        has_missing = products.diagonal_logs(
            *self.terms, self.center, frames, log_density
        )

        def accumulate(shares: Array, weights: Array) -> Array:
            # Each power takes whole halves of SIMD vectors, so that two fill them.
            stride = (2 * n // WIDTH + 1) * WIDTH // 2
            sums = np.zeros((n_gaussians, 2 + has_missing, stride))
            shares, weights = plain(shares), plain(weights)
            products.add_powers(shares, weights, self.center, self.scale, frames, sums)
            values, squares, count = sums[:, 0, :n], sums[:, 1, :n], sums[:, 0, n, None]
            if has_missing:  # such an entry enters with its expected value and square
                absent = count - sums[:, 2, :n]
                squares += absent * (self.means**2 + self.variances)
                values += absent * self.means
            moments = np.empty((n_gaussians, n, 2, 2))
            moments[..., 0, 0], moments[..., 1, 1] = squares, count
            moments[..., 0, 1] = moments[..., 1, 0] = values
            return moments

        return Scored(log_density, accumulate, has_missing)


class FullComponents:
    """Scores by one product with the whitening maps; incomplete frames go apart."""

    def __init__(
        self, means: Array, covariances: Array, center: Array, scale: Array
    ) -> None:
        self.means, self.covariances = means[:, 0], covariances[:, 0]
        self.center, self.scale = center, scale
        identity = np.broadcast_to(np.eye(len(scale)), self.covariances.shape)
        self.whitened = gaussian.Whitened.of(
            np.dstack([identity, -self.means]), self.covariances, np.log(scale).sum()
        )

    def __call__(self, frames: Array) -> Scored:
        """Score the frames."""
        means, n = self.means, len(self.scale)
        frames, missing = (frames - self.center) / self.scale, np.isnan(frames)
        rows = np.column_stack([frames, np.ones(len(frames))])
        if not missing.any():
            return Scored(
                self.whitened.log_density(rows),
                lambda shares, weights: gaussian.grams(rows, shares * weights)[:, None],
                has_missing=False,
            )
        partial = missing.any(axis=1)
        rows[partial] = 0.0
        residuals = frames[partial] - means[:, None]
        completion = gaussian.complete(residuals, missing[partial], self.covariances)
        log_density = self.whitened.log_density(rows)
        log_units = ~missing[partial] @ np.log(self.scale)
        log_density[:, partial] = completion.log_density - log_units

        def accumulate(shares: Array, weights: Array) -> Array:
            weights = shares * weights
            shares = weights[:, partial]
            filled = completion.residuals + means[:, None]
            filled = np.dstack([filled, np.ones(shares.shape)])
            moments = gaussian.grams(rows, weights)
            moments += gaussian.transpose(filled * shares[..., None]) @ filled
            moments[:, :n, :n] += completion.covariance(shares)
            return moments[:, None]

        return Scored(log_density, accumulate, has_missing=True)


Components = DiagonalComponents | FullComponents
