"""Weighted k-means whose result ignores the order and the duplication of points.

It lowers ``sum_i weights[i] * |points[i] - centers[labels[i]]|**2``, for points of
shape ``(n_points, n_features)`` that lie about the origin.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import indicators
from skdiffusion._core.summary import weighted_quantile

_N_CANDIDATES = 8  # for each centre; the best of several seldom splits a true cluster
_MAX_ITER = 10  # this is only a start, which EM refines
_TIE = 1e-6  # costs that are closer than this count as equal
_SAME_POINT = 1e-10  # a lesser squared distance is rounding
_ROUNDING = 1e-14  # and so is this share of a point's squared norm
_BULK = 0.9  # the share of the weight that is surely no outlier
_FAR = 100.0  # an outlier's squared norm, over the largest in the bulk
_LEAST_VARIANCE = 1e-3  # of that largest; no cluster counts as narrower


def kmeans(
    points: Array, weights: Array, n_clusters: int, rng: np.random.Generator
) -> Array:
    """Return each point's cluster. Clusters stay empty if there are too few points.

    Each outlier would claim a cluster, so they share the last if that is likelier.
    """
    labels = _lloyd(points, weights, n_clusters, rng)
    if n_clusters == 1 or len(points) == 0:
        return labels
    norms = np.einsum("ti,ti->t", points, points)
    bulk = weighted_quantile(norms, weights, _BULK)
    near = norms <= _FAR * bulk
    if near.all() or bulk < _SAME_POINT:
        return labels
    shared = np.full(len(points), n_clusters - 1)
    shared[near] = _lloyd(points[near], weights[near], n_clusters - 1, rng)
    floor = _LEAST_VARIANCE * bulk / points.shape[1]
    costs = [_entropy(points, weights, each, floor) for each in (labels, shared)]
    return shared if _lowest(np.array(costs)) else labels


def _entropy(points: Array, weights: Array, labels: Array, floor: float) -> float:
    """Return minus the mean log density under a diagonal Gaussian for each cluster."""
    total = 0.0
    for cluster in np.unique(labels[weights > 0]):
        own, shares = points[labels == cluster], weights[labels == cluster]
        squares = (own - np.average(own, axis=0, weights=shares)) ** 2
        variances = np.average(squares, axis=0, weights=shares) + floor
        share = shares.sum() / weights.sum()
        total += share * (np.log(variances).sum() / 2 - np.log(share))
    return total


def _lloyd(
    points: Array, weights: Array, n_clusters: int, rng: np.random.Generator
) -> Array:
    if n_clusters == 1 or len(points) == 0:
        return np.zeros(len(points), dtype=np.intp)
    centers = _seed(points, weights, n_clusters, _N_CANDIDATES, rng)
    return refined(points, weights, centers)


def refined(points: Array, weights: Array, centers: Array) -> Array:
    """Return each point's cluster after Lloyd's iterations, which move `centers`."""
    labels = nearest(points, centers)
    for _ in range(_MAX_ITER):
        members = indicators(labels, len(centers)) * weights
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
    costs = -2 * centers @ points.T
    costs += (centers**2).sum(axis=1, keepdims=True)
    return _lowest(costs)


def _lowest(costs: Array) -> Array:
    """Find the first of the lowest rows, so that rounding never breaks a tie."""
    lowest = costs.min(axis=0)
    return (costs <= lowest + _TIE * (1 + np.abs(lowest))).argmax(axis=0)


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
    norms = np.einsum("ti,ti->t", points, points)
    columns, rounding = points.T.copy(), _SAME_POINT + _ROUNDING * norms
    centers = np.empty((n_clusters, points.shape[1]))
    distances, mass = np.full(len(points), np.inf), weights
    for cluster in range(n_clusters):
        # Draw candidates by weight times squared distance to the nearest centre.
        cumulated = mass.cumsum()
        thresholds = rng.random(n_candidates if cluster else 1) * cumulated[-1]
        picks = np.searchsorted(cumulated, thresholds)
        trials = -2 * points[picks] @ columns
        trials += norms
        trials += norms[picks, None]
        trials[trials <= rounding] = 0.0
        np.minimum(trials, distances, out=trials)
        # Keep the one that leaves the least total.
        best = _lowest(trials @ weights)
        centers[cluster], distances = points[picks[best]], trials[best]
        mass = weights * distances
    return centers
