"""Spectral clusters of Fisher scores, which extend to new sequences.

1. The scores are reduced to the directions of their principal components.
2. Each sequence is linked to the nearest of some *landmarks*, by a row of ``links``
   that sums to one. A walk from sequence to landmark and back has the transitions
   ``links @ diag(1 / degrees) @ links.T @ diag(weights)``.
3. The walk's leading eigenvectors, shrunk by their eigenvalues, are a diffusion map
   (Coifman and Lafon, 2006). Its rows are scaled to unit length and given to k-means
   (Ng, Jordan and Weiss, 2002).

`doc/clustering.md` says how the constants were chosen. Stored models depend on those
that `log_proba` uses.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaned
from skdiffusion._core.features.identity import ranks
from skdiffusion._core.fisher.patches import PatchScores
from skdiffusion._core.numerics.kmeans import kmeans
from skdiffusion._core.numerics.tables import indicators, normalise
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._persistence import stored_as

_N_SAMPLED = 600  # sequences whose scores are held at once, for the principal axes
_N_AXES = 64
_N_LANDMARKS = 1500  # the eigenvectors take a time that is cubic in them
_N_NEIGHBOURS = 10
# Weak links to all landmarks decide how groups join that share no neighbours.
_FAR_SHARE, _FAR_DECAY = 0.02, 2.0
_N_STEPS = 2  # of the walk; the power of the eigenvalues
_N_RESTARTS = 20
_CHUNK_SEQUENCES = 64  # whose scores are held at once after that
_LEAST_VARIANCE = 0.01  # keeps the probabilities finite where a cluster is one point
_TINY = 1e-5  # less is the rounding of scores in single precision


@stored_as("principal scores")
@dataclass(frozen=True, eq=False)
class PrincipalScores:
    """From cleaned sequences to points on a sphere.

    Attributes
    ----------
    center : ndarray of shape (n_scores,)
    axes : ndarray of shape (n_scores, n_axes)
    """

    patches: PatchScores
    center: Array
    axes: Array

    @classmethod
    def learn(cls, cleaned: Cleaned, seed: int, n_jobs: int | None) -> Self:
        """Fit the mixtures of patches, and the axes of a sample of their scores."""
        patches = PatchScores.learn(cleaned.paths, seed, n_jobs)
        sample = _take(cleaned, _spread(len(cleaned.paths), _N_SAMPLED))
        scores = _scores(patches, sample, n_jobs)
        shares = normalise(sample.paths.weights).astype(scores.dtype)
        center = shares @ scores
        scores -= center
        scores *= np.sqrt(shares)[:, None]
        variances, vectors = _leading(scores @ scores.T, _N_AXES)
        axes = scores.T @ (vectors / np.sqrt(variances)).astype(scores.dtype)
        return cls(patches, center, axes)

    def transform(self, cleaned: Cleaned, n_jobs: int | None) -> Array:
        """Return a point for each sequence."""
        # In single precision, a point would depend on the others in its chunk.
        axes = self.axes.astype(np.float64)

        def project(rows: Array) -> Array:
            scores = _scores(self.patches, _take(cleaned, rows), n_jobs=1)
            return np.asarray((scores - self.center) @ axes)

        chunks = _chunks(np.arange(len(cleaned.paths)))
        return _unit(np.vstack(list(map_threads(project, chunks, n_jobs))))


@stored_as("diffusion map")
@dataclass(frozen=True, eq=False)
class DiffusionMap:
    """From points to a sphere on which those that a walk connects lie together.

    Attributes
    ----------
    landmarks : ndarray of shape (n_landmarks, n_axes)
    coordinates : ndarray of shape (n_landmarks, n_dims)
        What a link to each landmark adds.
    """

    landmarks: Array
    coordinates: Array

    @classmethod
    def learn(cls, points: Array, weights: Array, n_dims: int) -> Self:
        """Find the walk's eigenvectors, less the constant one."""
        rows = _spread(len(points), _N_LANDMARKS)
        landmarks, shares = points[rows], normalise(weights[rows])
        links = _links(landmarks, landmarks)
        scale = (shares @ links) ** -0.5
        root = np.sqrt(shares)[:, None] * links * scale
        values, vectors = _leading(root.T @ root, n_dims + 1)
        coordinates = scale[:, None] * vectors * values ** (_N_STEPS - 0.5)
        return cls(landmarks, coordinates[:, 1:])

    def transform(self, points: Array) -> Array:
        """Return the place of each point."""
        places = [_links(x, self.landmarks) @ self.coordinates for x in _chunks(points)]
        return _unit(np.vstack(places))


@stored_as("spectral clusters")
@dataclass(frozen=True, eq=False)
class SpectralClusters:
    """Round Gaussians of one size in the diffusion map.

    Attributes
    ----------
    centers : ndarray of shape (n_found, n_dims)
        The heaviest cluster comes first. Few distinct sequences give fewer than
        `n_clusters`.
    variance : float
        The mean squared distance of a sequence from its centre.
    """

    scores: PrincipalScores
    diffusion_map: DiffusionMap
    centers: Array
    variance: float
    n_clusters: int

    @classmethod
    def learn(
        cls, cleaned: Cleaned, n_clusters: int, seed: int, n_jobs: int | None
    ) -> tuple[Self, Array]:
        """Also return `log_proba` of the sequences, whose order does not matter."""
        cleaned, rank = _distinct(cleaned)
        scores = PrincipalScores.learn(cleaned, seed, n_jobs)
        points, weights = scores.transform(cleaned, n_jobs), cleaned.paths.weights
        diffusion_map = DiffusionMap.learn(points, weights, 2 * n_clusters - 1)
        places, rng = diffusion_map.transform(points), np.random.default_rng(seed)
        centers, variance = min(
            (_partition(places, weights, n_clusters, rng) for _ in range(_N_RESTARTS)),
            key=lambda partition: round(partition[1] / _TINY),
        )
        variance = max(variance, _LEAST_VARIANCE)
        result = cls(scores, diffusion_map, centers, variance, n_clusters)
        return result, result._log_proba_at(places)[rank]

    def log_proba(self, cleaned: Cleaned, n_jobs: int | None) -> Array:
        """Return the log probability of each cluster for each sequence."""
        points = self.scores.transform(cleaned, n_jobs)
        return self._log_proba_at(self.diffusion_map.transform(points))

    def _log_proba_at(self, places: Array) -> Array:
        logits = np.full((len(places), self.n_clusters), -np.inf)
        squares = cdist(places, self.centers, "sqeuclidean")
        logits[:, : len(self.centers)] = -squares / (2 * self.variance)
        return np.asarray(log_softmax(logits, axis=1))


def _distinct(cleaned: Cleaned) -> tuple[Cleaned, Array]:
    """Merge copies and sort by content, static values included; also give the ranks."""
    paths = cleaned.paths
    frames = np.hstack([paths.frames, paths.per_frame(cleaned.static)])
    rank = ranks(replace(paths, frames=frames))
    kept = _take(cleaned, np.unique(rank, return_index=True)[1])
    weights = np.bincount(rank, paths.weights)
    return replace(kept, paths=replace(kept.paths, weights=weights)), rank


def _take(cleaned: Cleaned, rows: Array) -> Cleaned:
    return cleaned.take(rows)


def _spread(n_items: int, most: int) -> Array:
    n_kept = min(n_items, most)
    return np.arange(n_kept) * n_items // n_kept


def _chunks(rows: Array) -> list[Array]:
    return np.array_split(rows, -(-len(rows) // _CHUNK_SEQUENCES))


def _scores(patches: PatchScores, cleaned: Cleaned, n_jobs: int | None) -> Array:
    table = patches.transform(cleaned.paths, n_jobs)
    static = np.nan_to_num(cleaned.static).astype(table.dtype)
    return np.hstack([table, static]) if static.size else table


def _leading(matrix: Array, most: int) -> tuple[Array, Array]:
    """Return the greatest eigenvalues that are not rounding, and their vectors."""
    size = len(matrix)
    wanted = max(size - most, 0), size - 1
    values, vectors = eigh(matrix.astype(np.float64), subset_by_index=wanted)
    kept = np.flatnonzero(values > _TINY)[::-1]
    vectors = vectors[:, kept]
    # An eigenvector has no sign of its own, and the seeds of k-means depend on it.
    return values[kept], vectors * np.sign(np.cos(np.arange(size)) @ vectors)


def _unit(points: Array) -> Array:
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), _TINY)


def _links(points: Array, landmarks: Array) -> Array:
    """Weigh the nearest landmarks by how much nearer they are than the next one."""
    squares = cdist(points, landmarks, "sqeuclidean")
    n_near = min(_N_NEIGHBOURS, len(landmarks) - 1)
    reach = np.partition(squares, n_near, axis=1)[:, [n_near]]
    near = normalise(np.maximum(reach + _TINY - squares, 0))
    return (1 - _FAR_SHARE) * near + _FAR_SHARE * softmax(-_FAR_DECAY * squares, axis=1)


def _partition(
    places: Array, weights: Array, n_clusters: int, rng: np.random.Generator
) -> tuple[Array, float]:
    """Run k-means once; return its centres and the mean squared distance from them."""
    members = indicators(kmeans(places, weights, n_clusters, rng), n_clusters) * weights
    totals = members.sum(axis=1)
    order = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]
    centers = normalise(members[order]) @ places
    squares = cdist(places, centers, "sqeuclidean").min(axis=1)
    return centers, float(np.average(squares, weights=weights))
