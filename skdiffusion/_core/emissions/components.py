"""Centres and scatter matrices, diagonal or full, in standardised units.

They are the means and covariances of a mixture's Gaussians, or the locations and shapes
of Student's t. A diagonal matrix is stored as ``n_features`` independent blocks of size
one, and a full one as a single block. Centres have shape ``(n, n_blocks, size)``, and
their *noise* ``(n, n_blocks, size, size)``. `Ellipsoids` learns both.

Only the two kinds of `Components`, which score frames under Gaussians, need to tell the
cases apart. They take frames, and give densities, in the units of the data. Their
sufficient statistics are ``moments``: the weighted outer products of each block of a
frame with a one appended, of shape ``(n, n_blocks, size + 1, size + 1)``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics import gaussian, products
from skdiffusion._core.numerics.gaussian import outer, transpose, whitener
from skdiffusion._core.numerics.ties import Tie
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.runtime.simd import WIDTH

LEAST_COUNT = 1e-12  # a parameter with less weight than this keeps its value

# How often an M-step alternates between a tied centre and the states' own noises. Each
# round gains, so EM reaches the same top with any number.
_N_ROUNDS = 5
_ROOT_OF_PI = np.sqrt(np.pi)


class Weighted(NamedTuple):
    """What weighted frames, and a prior, say of some centres and their noise.

    Attributes
    ----------
    mass, sums, squares : ndarray
        The weighted sums of 1, x and x x'. `mass` broadcasts to `sums`.
    n_frames : ndarray
        The number that divides the scatter; it broadcasts to ``sums[..., 0]``.
    has_frames : ndarray
        Like `mass`: whether there is enough weight to place the centre.
    """

    mass: Array
    sums: Array
    squares: Array
    n_frames: Array
    has_frames: Array

    def scatter(self, centres: Array) -> Array:
        """Return the weighted sum of outer products about the centres."""
        cross = outer(self.sums - self.mass * centres / 2, centres)
        return np.asarray(self.squares - cross - transpose(cross))


@dataclass(frozen=True)
class Ellipsoids:
    """The form of some centres and their noise, and how they are learned.

    A gradient has one coordinate for all copies of a tied parameter. A tied centre
    steps in units of the copies' mean precision, since their own noises may differ.

    Attributes
    ----------
    center, scale, varies : ndarray of shape (n_features,)
        As in `Summary`.
    floor : callable
        From the centres to the least variances of their noise.
    """

    center: Array
    scale: Array
    varies: Array
    is_diagonal: bool
    floor: Callable[[Array], Array]
    learns_centres: bool
    learns_noise: bool
    centre_tie: Tie
    noise_tie: Tie

    @cached_property
    def blocks(self) -> tuple[int, int]:
        """The number of blocks, and their size."""
        n = len(self.scale)
        return (n, 1) if self.is_diagonal else (1, n)

    def by_block(self, values: Array | float) -> Array:
        """Lay one value a feature out in blocks."""
        return np.broadcast_to(values, self.scale.shape).reshape(self.blocks)

    def standardise(self, frames: Array) -> Array:
        """Return frames in standardised units."""
        return (frames - self.center) / self.scale

    def floored(self, centres: Array, noise: Array) -> Array:
        """Raise the noise to its floor."""
        return gaussian.floored(noise, self.floor(centres))

    def maximise(
        self, centres: Array, noise: Array, frames: Weighted
    ) -> tuple[Array, Array]:
        """Return the likeliest centres and noise; a tied centre takes a few rounds."""
        tie, centres = self.noise_tie, self.centre_tie.equalised(centres)
        in_turn = self.learns_centres and self.centre_tie.n_copies > 1
        for _ in range(_N_ROUNDS if in_turn else 1):
            if in_turn:
                centres = self._common_centres(centres, noise, frames)
            elif self.learns_centres:
                centres = _ratio(frames.sums, frames.mass, frames.has_frames, centres)
            if self.learns_noise:
                scatter = tie.total(frames.scatter(centres))
                count = tie.total(frames.n_frames)[..., None, None]
                noise = _ratio(scatter, count, count > LEAST_COUNT, tie.first(noise))
                noise = self.floored(centres, tie.repeated(noise))
            noise = tie.equalised(noise)
        return centres, noise

    def gradient(self, centres: Array, noise: Array, frames: Weighted) -> list[Array]:
        """Differentiate for the whitened centres, and for the noise."""
        (free_centres, free_noise), tie = self._free, self.noise_tie
        offsets = frames.sums - frames.mass * centres
        by_centres = _apply(whitener(noise)[0], offsets) * free_centres
        if self.centre_tie.n_copies > 1:
            by_centres = _apply(transpose(self._to_own_units(noise)), by_centres)
        by_noise = gaussian.covariance_gradient(
            tie.first(noise),
            tie.total(frames.scatter(centres)),
            tie.total(frames.n_frames),
        )
        return [self.centre_tie.total(by_centres), by_noise * free_noise]

    def move(
        self, centres: Array, noise: Array, steps: Iterator[Array]
    ) -> tuple[Array, Array]:
        """Step along the coordinates of `gradient`."""
        (free_centres, free_noise), tie = self._free, self.centre_tie
        shift, stretch = tie.repeated(next(steps)), self.noise_tie.repeated(next(steps))
        if tie.n_copies > 1:
            shift = _apply(self._to_own_units(noise), shift)
        centres = centres + _apply(np.linalg.cholesky(noise), shift * free_centres)
        if free_noise.any():
            noise = gaussian.move_covariance(noise, stretch * free_noise)
            noise = self.floored(centres, noise)
        return tie.equalised(centres), self.noise_tie.equalised(noise)

    def n_parameters(self, n: int) -> int:
        """Count what is learned of `n` centres and their noise; copies count once."""
        free_centres, free_noise = self._free
        return int(
            n // self.centre_tie.n_copies * free_centres.sum()
            + n // self.noise_tie.n_copies * np.tril(free_noise).sum()
        )

    def place(self, centres: Array, noise: Array, chosen: Array, white: Array) -> Array:
        """Turn white noise, in blocks, into frames about the chosen centres."""
        for index, factor in enumerate(np.linalg.cholesky(noise)):
            rows = chosen == index
            white[rows] = centres[index] + np.einsum(
                "bij,tbj->tbi", factor, white[rows]
            )
        return self.center + self.scale * white.reshape(len(white), len(self.scale))

    def to_units(
        self, centres: Array, noise: Array, shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        """Return both in the data's units, without blocks, after axes of `shape`."""
        n = len(self.scale)
        noise = (noise * self._units).reshape(*shape, *[n] * (2 - self.is_diagonal))
        return self.center + self.scale * centres.reshape(*shape, n), noise

    def from_units(self, centres: Array, noise: Array, n: int) -> tuple[Array, Array]:
        """Invert `to_units`, for `n` centres."""
        noise = noise.reshape(n, *self._units.shape) / self._units
        centres = self.standardise(centres.reshape(n, len(self.scale)))
        return centres.reshape(n, *self.blocks), noise

    @cached_property
    def _units(self) -> Array:
        return outer(self.by_block(self.scale), self.by_block(self.scale))

    @cached_property
    def _free(self) -> tuple[Array, Array]:
        """Which entries a gradient may move. A constant feature must stay neutral."""
        varies = self.by_block(self.varies)
        return varies & self.learns_centres, outer(varies, varies) & self.learns_noise

    def _common_centres(self, centres: Array, noise: Array, frames: Weighted) -> Array:
        """Return the mean of all copies' frames, each weighted by its precision."""
        tie, precisions = self.centre_tie, np.linalg.inv(noise)
        slope = tie.total(_apply(precisions, frames.sums - frames.mass * centres))
        curvature = tie.total(frames.mass[..., None] * precisions)
        has_frames = tie.total(frames.mass)[..., None] > LEAST_COUNT
        curvature = np.where(has_frames, curvature, np.eye(noise.shape[-1]))
        shift = np.linalg.solve(curvature, slope[..., None] * has_frames)[..., 0]
        return np.asarray(centres + tie.repeated(shift))

    def _to_own_units(self, noise: Array) -> Array:
        """Return the maps from a tied centre's step to each copy's whitened one."""
        whiten, _ = whitener(noise)
        common, _ = whitener(self.centre_tie.averaged(transpose(whiten) @ whiten))
        return whiten @ transpose(common)


def _apply(matrices: Array, vectors: Array) -> Array:
    return np.asarray(matrices @ vectors[..., None])[..., 0]


def _ratio(total: Array, count: Array, is_known: Array, otherwise: Array) -> Array:
    return np.divide(total, count, out=otherwise.copy(), where=is_known)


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
            moments += transpose(filled * shares[..., None]) @ filled
            moments[:, :n, :n] += completion.covariance(shares)
            return moments[:, None]

        return Scored(log_density, accumulate, has_missing=True)


Components = DiagonalComponents | FullComponents
