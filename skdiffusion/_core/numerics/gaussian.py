"""Stacks of Gaussians: densities, missing entries, floors and local coordinates.

Covariances have shape ``(..., n, n)``; whatever stands before those axes is a batch.
Nothing here knows how the residuals came about, so mixtures and diffusions share it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics import products
from skdiffusion._core.runtime.compiled import plain

LOG_2PI = float(np.log(2 * np.pi))
_LARGE = 12  # rows; inverting such triangles one by one beats NumPy's general stacks


def outer(left: Array, right: Array) -> Array:
    """Return the outer products along the last axis."""
    return left[..., :, None] * right[..., None, :]


def diagonal(matrices: Array) -> Array:
    """Return the diagonal of each matrix."""
    return matrices.diagonal(0, -2, -1)


def diagonal_matrix(values: Array) -> Array:
    """Return matrices that have the last axis on their diagonal."""
    return values[..., None] * np.eye(values.shape[-1])


def transpose(matrices: Array) -> Array:
    """Swap the last two axes."""
    return matrices.swapaxes(-1, -2)


def whitener(covariances: Array) -> tuple[Array, Array]:
    """Return the inverse Cholesky factor, and the log density at the mean."""
    factor, n = np.linalg.cholesky(covariances), covariances.shape[-1]
    log_peak = -np.log(diagonal(factor)).sum(axis=-1) - n * LOG_2PI / 2
    if n < _LARGE:
        return np.linalg.inv(factor), log_peak
    inverses = [dtrtri(each.T)[0].T for each in factor.reshape(-1, n, n)]
    return np.reshape(inverses, factor.shape), log_peak


class Whitened(NamedTuple):
    """Gaussians on linear maps of a row, ready to score.

    The first columns of each map must be lower triangular, as an identity is.
    """

    maps: Array
    log_peak: Array

    @classmethod
    def of(cls, maps: Array, covariances: Array, log_unit: float) -> Whitened:
        """Stand for ``N(maps[k] @ row; 0, covariances[k]) / exp(log_unit)``."""
        whiten, log_peak = whitener(covariances)
        return cls(whiten @ maps, log_peak - log_unit)

    def log_density(self, rows: Array) -> Array:
        """Return the log density of every row, under each Gaussian."""
        result = np.empty((len(self.maps), len(rows)))
        products.gaussian_logs(*self, plain(rows), result)
        return result


def grams(rows: Array, weights: Array) -> Array:
    """Return the sum over t of ``weights[k, t] * outer(rows[t], rows[t])``, for all k.

    Most posteriors are lost in rounding beside the largest, and those cost nothing.
    """
    result = np.zeros((len(weights), rows.shape[1], rows.shape[1]))
    if result.size:
        products.add_grams(plain(rows), plain(weights), result)
    return result


def expected_log_density(covariances: Array, scatter: Array, count: Array) -> float:
    """Sum the log density of `count` residuals whose outer products are `scatter`."""
    if covariances.shape[-1] == 1:
        variances = covariances[..., 0, 0]
        terms = count * np.log(2 * np.pi * variances) + scatter[..., 0, 0] / variances
        return -float(terms.sum()) / 2
    whiten, log_peak = whitener(covariances)
    return float((count * log_peak).sum() - np.vdot(whiten @ scatter, whiten) / 2)


def floored(covariances: Array, floor: Array) -> Array:
    """Return the likeliest covariances that exceed ``diag(floor)`` in every direction.

    This is the constrained maximum for a sample covariance, so EM stays monotone.
    """
    if covariances.shape[-1] == 1:
        return np.maximum(covariances, floor[..., None])
    covariances = (covariances + transpose(covariances)) / 2
    try:
        np.linalg.cholesky(covariances - diagonal_matrix(floor))
    except np.linalg.LinAlgError:
        # In units of the floor, raise every eigenvalue to at least one.
        units = outer(np.sqrt(floor), np.sqrt(floor))
        values, vectors = np.linalg.eigh(covariances / units)
        lack = (vectors * np.maximum(1 - values, 0)[..., None, :]) @ transpose(vectors)
        return covariances + lack * units
    return covariances


def covariance_gradient(covariances: Array, scatter: Array, count: Array) -> Array:
    """Differentiate `expected_log_density` along `move_covariance`."""
    whiten, _ = whitener(covariances)
    expected = count[..., None, None] * np.eye(covariances.shape[-1])
    return np.tril(whiten @ scatter @ transpose(whiten) - expected)


def move_covariance(covariances: Array, step: Array) -> Array:
    """Multiply the Cholesky factor by a triangle whose diagonal is in logarithms."""
    triangle = np.tril(step, -1) + diagonal_matrix(np.exp(diagonal(step)))
    factor = np.linalg.cholesky(covariances) @ triangle
    return factor @ transpose(factor)


class Completion(NamedTuple):
    """Residuals with missing entries, seen through each of several Gaussians.

    Attributes
    ----------
    log_density : ndarray of shape (n_gaussians, n_rows)
        The marginal density of the observed entries.
    residuals : ndarray of shape (n_gaussians, n_rows, n_features)
        With each missing entry at its conditional mean.
    groups : list of (rows, columns, covariances)
        For the rows that miss m entries: which those are, ``(n, m)``, and their
        conditional covariances, ``(n_gaussians, n, m, m)``.
    """

    log_density: Array
    residuals: Array
    groups: list[tuple[Array, Array, Array]]

    def variances(self) -> Array:
        """Return the conditional variance of every entry."""
        variances = np.zeros(self.residuals.shape)
        for rows, columns, covariances in self.groups:
            variances[:, rows[:, None], columns] = diagonal(covariances)
        return variances

    def covariance(self, weights: Array, scales: Array | float = 1.0) -> Array:
        """Sum the conditional covariances of ``scales * residuals`` over the rows."""
        n_gaussians, _, n = self.residuals.shape
        scales = np.broadcast_to(scales, self.residuals.shape)
        total = np.zeros(n_gaussians * n * n)
        for rows, columns, covariances in self.groups:
            chosen = scales[:, rows[:, None], columns]
            terms = covariances * outer(chosen, chosen) * weights[:, rows, None, None]
            # Scatter each row's block into the cells of the full matrix.
            cells = columns[:, :, None] * n + columns[:, None, :]
            cells = np.arange(n_gaussians)[:, None] * n * n + cells.ravel()
            total += np.bincount(cells.ravel(), terms.ravel(), total.size)
        return total.reshape(n_gaussians, n, n)


def complete(residuals: Array, missing: Array, covariances: Array) -> Completion:
    """Condition zero-mean Gaussians on the observed entries of each row.

    With precision P and missing entries m, the conditional covariance is the inverse
    of ``P[m, m]``. Rows that miss equally many entries are handled as one batch.
    """
    whiten, log_peak = whitener(covariances)
    precision = transpose(whiten) @ whiten
    # First take the joint density with the missing entries at zero.
    residuals = np.where(missing, 0.0, residuals)
    slope = residuals @ precision
    log_density = log_peak[:, None] - (slope * residuals).sum(axis=-1) / 2
    n_missing = missing.sum(axis=1)
    groups = []
    for size in np.unique(n_missing[n_missing > 0]):
        rows = np.flatnonzero(n_missing == size)
        columns = np.nonzero(missing[rows])[1].reshape(-1, size)
        # A lost sensor leaves the same gap in many rows, which share one inverse.
        is_new = np.append(True, (columns[1:] != columns[:-1]).any(axis=1))
        gaps, which = columns[is_new], np.cumsum(is_new) - 1
        block = precision[:, gaps[:, :, None], gaps[:, None, :]]
        covariance = np.linalg.inv(block)[:, which]
        # Their conditional mean is -inv(P[m, m]) @ P[m, observed] @ residuals.
        missing_slope = slope[:, rows[:, None], columns]
        mean = -(covariance @ missing_slope[..., None])[..., 0]
        residuals[:, rows[:, None], columns] = mean
        # Integrating them out completes the square, and adds their volume.
        log_volume = size * LOG_2PI - np.linalg.slogdet(block)[1][:, which]
        log_density[:, rows] += (log_volume - (mean * missing_slope).sum(axis=-1)) / 2
        groups.append((rows, columns, covariance))
    return Completion(log_density, residuals, groups)
