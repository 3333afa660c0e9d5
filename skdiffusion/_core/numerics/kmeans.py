"""Weighted k-means whose result ignores the order and the duplication of points.

It lowers ``sum_i weights[i] * |points[i] - centers[labels[i]]|**2``, for points of
shape ``(n_points, n_features)``.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import indicators

_N_CANDIDATES = 8  # for each centre; the best of several seldom splits a true cluster
_MAX_ITER = 10  # this is only a start, which EM refines
_TIE = 1e-6  # costs that are closer than this count as equal
_SAME_POINT = 1e-10  # a lesser squared distance is rounding


def kmeans(
    points: Array, weights: Array, n_clusters: int, rng: np.random.Generator
) -> Array:
    """Return each point's cluster. Clusters stay empty if there are too few points."""
    if n_clusters == 1 or len(points) == 0:
        return np.zeros(len(points), dtype=np.intp)
    centers = _seed(points, weights, n_clusters, _N_CANDIDATES, rng)
    labels = nearest(points, centers)
    for _ in range(_MAX_ITER):
        members = indicators(labels, n_clusters) * weights
        totals = members.sum(axis=1, keepdims=True)
        np.divide(members @ points, totals, out=centers, where=totals > 0)
        labels, previous = nearest(points, centers), labels
        if np.array_equal(labels, previous):
            break
    return labels


def random_cells(
    points: Array, weights: Array, n_clusters: int, rng: np.random.Generator
) -> Array:
    """Return which of a few points, drawn at random, is closest to each point."""
    if len(points) == 0:
        return np.zeros(0, dtype=np.intp)
    return nearest(points, _seed(points, weights, n_clusters, 1, rng))


def nearest(points: Array, centers: Array) -> Array:
    """Return the index of the centre that is closest to each point."""
    return _lowest((centers**2).sum(axis=1) - 2 * points @ centers.T)


def _lowest(costs: Array) -> Array:
    """Find the first of the lowest costs, so that rounding never breaks a tie."""
    lowest = costs.min(axis=-1, keepdims=True)
    return (costs <= lowest + _TIE * (1 + np.abs(lowest))).argmax(axis=-1)


def _seed(
    points: Array,
    weights: Array,
    n_clusters: int,
    n_candidates: int,
    rng: np.random.Generator,
) -> Array:
    """Choose centres by k-means++, each as the best of some candidates.

    The points are first sorted along a random direction. A draw from their cumulated
    weights then picks the same point however they were ordered or repeated.
    """
    order = np.argsort(points @ rng.standard_normal(points.shape[1]))
    points, weights = points[order], weights[order] / weights.sum()
    norms = (points**2).sum(axis=1)
    centers = np.empty((n_clusters, points.shape[1]))
    distances, mass = np.full(len(points), np.inf), weights
    for cluster in range(n_clusters):
        # Draw candidates by weight times squared distance to the nearest centre.
        cumulated = mass.cumsum()
        thresholds = rng.random(n_candidates if cluster else 1) * cumulated[-1]
        picks = np.searchsorted(cumulated, thresholds)
        squares = norms - 2 * points[picks] @ points.T + norms[picks, None]
        trials = np.minimum(distances, np.where(squares > _SAME_POINT, squares, 0.0))
        # Keep the one that leaves the least total.
        best = _lowest(trials @ weights)
        centers[cluster], distances = points[picks[best]], trials[best]
        mass = weights * distances
    return centers
