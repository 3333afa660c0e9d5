"""Spectral clusters of Fisher scores, which extend to new sequences.

1. A sequence's *point* is the direction of its principal scores, followed by its
   *levels*: its mean in each feature, and its static values.
2. Each point is linked to the nearest of some *landmarks*, by a row of ``links`` that
   sums to one. A walk from sequence to landmark and back has the transitions
   ``links @ diag(1 / degrees) @ links.T @ diag(weights)``.
3. The walk's leading eigenvectors, shrunk by their eigenvalues, are a diffusion map
   (Coifman and Lafon, 2006), in which k-means runs twice. With one eigenvector for each
   cluster it finds separate groups of any sizes (Shi and Malik, 2000). With twice as
   many, and rows of unit length (Ng, Jordan and Weiss, 2002), it favours equal sizes,
   which is better where groups overlap. The normalised cuts of the two decide.

The constants serve `learn` and `score` alone: a record holds all that its other answers
depend on. `doc/accuracy.md` says how they were chosen.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import eigh, qr
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaned
from skdiffusion._core.features.profiles import even_sample, ranks
from skdiffusion._core.fisher.patches import PatchScores, with_static
from skdiffusion._core.numerics.kmeans import nearest, refined
from skdiffusion._core.numerics.tables import indicators, normalise
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.threads import map_threads

_N_SAMPLED = 600  # sequences whose scores are held at once, for the principal axes
_N_AXES = 64
_LEVEL_SCALE = 0.4  # with more, random offsets would hide groups that differ in shape
_GAP_SCALE = 3.0  # so that several groups of levels lie further apart than neighbours
_CHANCE_GAPS = 10.0  # gaps make up about this over n of the variance of n normal draws
_N_LANDMARKS = 1500  # the eigenvectors take a time that is cubic in them
_PER_CLUSTER = 3  # landmarks, if that makes more; with fewer, many clusters get none
_N_NEIGHBOURS = 10
_N_TIED = 2  # so that an outlier cannot keep its links to itself
_SPARSE_BONUS = 0.6  # of a landmark's mean squared distance from its neighbours
_FAR_SHARE, _FAR_DECAY = 0.002, 2.0
_N_STEPS = 2  # of the walk; the power of the eigenvalues
_MOST_SPARE = 64  # eigenvectors beyond one for each cluster; more only cost time
_CLEAR_CUT = 0.6  # separate groups have at most this share of the even partition's cut
_SCORE_POWER = 2.4  # less lets a search split groups, and more join small ones
_CHUNK_SEQUENCES = 64  # whose scores are held at once after the sample
_LEAST_VARIANCE = 0.01  # keeps the probabilities finite where a cluster is one point
_TINY = 1e-5  # less is the rounding of scores in single precision


@dataclass(frozen=True, eq=False)
class PrincipalScores:
    """From cleaned sequences to points.

    Attributes
    ----------
    center : ndarray of shape (n_scores,)
    axes : ndarray of shape (n_scores, n_axes)
    level_scales : ndarray of shape (n_levels,)
        The Fisher scores alone would not tell more than a few levels apart.
    """

    patches: PatchScores
    center: Array
    axes: Array
    level_scales: Array

    @classmethod
    def learn(cls, cleaned: Cleaned, seed: int, n_jobs: int | None) -> Self:
        """Fit the mixtures of patches, and the axes of a sample of their scores."""
        patches = PatchScores.learn(cleaned.paths, seed, n_jobs)
        sample = cleaned.take(even_sample(len(cleaned.paths), _N_SAMPLED))
        scores = with_static(patches.transform(sample.paths, n_jobs), sample.static)
        shares = normalise(sample.paths.weights).astype(scores.dtype)
        center = shares @ scores
        scores -= center
        scores *= np.sqrt(shares)[:, None]
        variances, vectors = _leading(scores @ scores.T, _N_AXES + 1)
        # The variance of the first axis that is left out counts as noise in the others.
        noise, variances = variances[_N_AXES:].sum(), variances[:_N_AXES]
        vectors = vectors[:, :_N_AXES] * np.sqrt(variances - noise) / variances
        axes = scores.T @ vectors.astype(scores.dtype)
        scales = _level_scales(_levels(cleaned), cleaned.paths.weights)
        return cls(patches, center, axes, scales)

    def transform(self, cleaned: Cleaned, n_jobs: int | None) -> Array:
        """Return a point for each sequence."""
        # In single precision, a point would depend on the others in its chunk.
        axes = self.axes.astype(np.float64)

        def project(rows: Array) -> Array:
            scores = self.patches.transform(cleaned.paths.take(rows), n_jobs=1)
            scores = with_static(scores, cleaned.static[rows])
            return np.asarray((scores - self.center) @ axes)

        chunks = _chunks(np.arange(len(cleaned.paths)))
        directions = _unit(np.vstack(list(map_threads(project, chunks, n_jobs))))
        return np.hstack([directions, _levels(cleaned) * self.level_scales])


@dataclass(frozen=True, eq=False)
class Links:
    """From points to their weights on the landmarks.

    Attributes
    ----------
    landmarks : ndarray of shape (n_landmarks, n_coordinates)
    bonuses : ndarray of shape (n_landmarks,)
        Are taken off the squared distances. They grow with the distance from a landmark
        to its own neighbours, or a small, sparse group would link to a dense one.
    n_neighbours, n_tied : int
        How many landmarks are near, and how many of the nearest share the same weight.
    slack : float
        Lets landmarks that tie for the last place all be near.
    far_share, far_decay : float
        Weak links to all landmarks decide how groups join that share no neighbours.
    """

    landmarks: Array
    bonuses: Array
    n_neighbours: int
    n_tied: int
    slack: float
    far_share: float
    far_decay: float

    @classmethod
    def learn(cls, landmarks: Array, n_clusters: int) -> Self:
        """Measure how sparse each landmark's neighbourhood is."""
        squares = np.sort(cdist(landmarks, landmarks, "sqeuclidean"), axis=1)
        sparsity = squares[:, 1 : _N_NEIGHBOURS + 1].sum(axis=1) / _N_NEIGHBOURS
        n_tied = min(_N_TIED, max(len(landmarks) // n_clusters, 1))
        far = _FAR_SHARE, _FAR_DECAY
        return cls(
            landmarks, _SPARSE_BONUS * sparsity, _N_NEIGHBOURS, n_tied, _TINY, *far
        )

    def transform(self, points: Array) -> Array:
        """Return a row that sums to one for each point."""
        squares = cdist(points, self.landmarks, "sqeuclidean")
        far = softmax(-self.far_decay * squares, axis=1)
        return (1 - self.far_share) * self.near(squares) + self.far_share * far

    def near(self, squares: Array) -> Array:
        """Weigh the nearest landmarks by how much nearer they are than the next one."""
        costs = squares - self.bonuses
        kth = [self.n_tied - 1, min(self.n_neighbours, len(self.landmarks) - 1)]
        least, reach = np.partition(costs, kth, axis=1)[:, kth].T[..., None]
        return normalise(np.maximum(reach + self.slack - np.maximum(costs, least), 0))


@dataclass(frozen=True, eq=False)
class DiffusionMap:
    """From points to places, where those that a walk connects lie together.

    Attributes
    ----------
    coordinates : ndarray of shape (n_landmarks, n_dims)
        What a link to each landmark adds.
    is_spherical : bool
        Whether places are scaled to unit length.
    """

    links: Links
    coordinates: Array
    is_spherical: bool = False

    @classmethod
    def learn(cls, landmarks: Array, weights: Array, n_clusters: int) -> Self:
        """Find the walk's eigenvectors, less the constant one."""
        links, shares = Links.learn(landmarks, n_clusters), normalise(weights)
        table = links.transform(landmarks)
        scale = (shares @ table) ** -0.5
        root = np.sqrt(shares)[:, None] * table * scale
        n_vectors = n_clusters + min(n_clusters, _MOST_SPARE)
        values, vectors = _leading(root.T @ root, n_vectors)
        coordinates = scale[:, None] * vectors * values ** (_N_STEPS - 0.5)
        return cls(links, coordinates[:, 1:])

    def transform(self, points: Array) -> Array:
        """Return the place of each point."""
        return np.vstack([self.place(self.links.transform(x)) for x in _chunks(points)])

    def place(self, table: Array) -> Array:
        """Return the place of each row of links."""
        places = table @ self.coordinates
        return _unit(places) if self.is_spherical else places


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
        rows = even_sample(len(points), max(_N_LANDMARKS, _PER_CLUSTER * n_clusters))
        require_memory(5 * len(rows) ** 2, f"n_components={n_clusters}")
        diffusion_map, centers = _partition(points[rows], weights[rows], n_clusters)
        places = diffusion_map.transform(points)
        labels = nearest(places, centers)
        totals = np.bincount(labels, weights)
        order = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]
        squares = ((places - centers[labels]) ** 2).sum(axis=1)
        variance = max(float(np.average(squares, weights=weights)), _LEAST_VARIANCE)
        result = cls(scores, diffusion_map, centers[order], variance, n_clusters)
        return result, result.log_proba_at(places)[rank]

    def log_proba(self, cleaned: Cleaned, n_jobs: int | None) -> Array:
        """Return the log probability of each cluster for each sequence."""
        points = self.scores.transform(cleaned, n_jobs)
        return self.log_proba_at(self.diffusion_map.transform(points))

    def score(self, cleaned: Cleaned, n_jobs: int | None) -> float:
        """Return ``n_found * inside**power``.

        `inside` is the share of near links that stay in their cluster. A cut between
        groups leaves it at one, and a cut through a group lowers it. The landmarks' own
        links count half, or a group that the sequences lack could be cut for nothing.
        More landmarks narrow the strip where links cross a cut, so the power grows.
        """
        links = self.diffusion_map.links
        labels = self._labels(links.landmarks)

        def inside(points: Array, own: Array) -> float:
            total = 0.0
            for chunk, clusters in zip(_chunks(points), _chunks(own), strict=True):
                near = links.near(cdist(chunk, links.landmarks, "sqeuclidean"))
                total += near[clusters[:, None] == labels].sum()
            return total / len(points)

        new = self.scores.transform(cleaned, n_jobs)
        share = (inside(new, self._labels(new)) + inside(links.landmarks, labels)) / 2
        return float(len(self.centers) * share ** (_SCORE_POWER * np.sqrt(len(labels))))

    def _labels(self, points: Array) -> Array:
        return self.log_proba_at(self.diffusion_map.transform(points)).argmax(axis=1)

    def log_proba_at(self, places: Array) -> Array:
        """Return the log probability of each cluster at places in the diffusion map."""
        logits = np.full((len(places), self.n_clusters), -np.inf)
        squares = cdist(places, self.centers, "sqeuclidean")
        logits[:, : len(self.centers)] = -squares / (2 * self.variance)
        return np.asarray(log_softmax(logits, axis=1))


def _distinct(cleaned: Cleaned) -> tuple[Cleaned, Array]:
    """Merge copies and sort by content, static values included; also give the ranks."""
    paths = cleaned.paths
    frames = np.hstack([paths.frames, paths.per_frame(cleaned.static)])
    rank = ranks(replace(paths, frames=frames))
    kept = cleaned.take(np.unique(rank, return_index=True)[1])
    weights = np.bincount(rank, paths.weights)
    return replace(kept, paths=replace(kept.paths, weights=weights)), rank


def _chunks(rows: Array) -> list[Array]:
    return np.array_split(rows, -(-len(rows) // _CHUNK_SEQUENCES))


def _levels(cleaned: Cleaned) -> Array:
    """Return each sequence's means and static values; an unknown one is the average."""
    paths = cleaned.paths
    means = paths.sum(paths.frames) / paths.lengths[:, None]
    return np.nan_to_num(np.hstack([means, cleaned.static]))


def _level_scales(levels: Array, weights: Array) -> Array:
    """Weigh a column more, the more of its variance is due to gaps, beyond chance.

    A gap ``g`` above a share ``p`` of the weight adds ``g**2 * p * (1 - p)``. That is
    all the variance of two tight groups, and almost none of offsets that vary smoothly.
    """
    shares = normalise(weights)
    below = shares[np.argsort(levels, axis=0)].cumsum(axis=0)[:-1]
    gaps = np.diff(np.sort(levels, axis=0), axis=0)
    chance = _CHANCE_GAPS / len(levels) * shares @ (levels - shares @ levels) ** 2
    excess = (gaps**2 * below * (1 - below)).sum(axis=0) - chance
    return _LEVEL_SCALE / np.sqrt(len(excess)) + _GAP_SCALE * np.sqrt(excess.clip(0))


def _leading(matrix: Array, most: int) -> tuple[Array, Array]:
    """Return the greatest eigenvalues that are not rounding, and their vectors."""
    size = len(matrix)
    wanted = max(size - most, 0), size - 1
    values, vectors = eigh(matrix.astype(np.float64), subset_by_index=wanted)
    kept = np.flatnonzero(values > _TINY)[::-1]
    return values[kept], vectors[:, kept]


def _unit(points: Array) -> Array:
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), _TINY)


def _partition(
    landmarks: Array, weights: Array, n_clusters: int
) -> tuple[DiffusionMap, Array]:
    """Return the better form of the diffusion map, and the centres in it."""
    full = DiffusionMap.learn(landmarks, weights, n_clusters)
    table = full.links.transform(landmarks)
    free = replace(full, coordinates=full.coordinates[:, : n_clusters - 1])
    even = replace(full, is_spherical=True)
    (free_centers, free_cut), (even_centers, even_cut) = (
        _k_means(form, table, weights, n_clusters) for form in (free, even)
    )
    is_clear = free_cut < _CLEAR_CUT * even_cut
    return (free, free_centers) if is_clear else (even, even_centers)


def _k_means(
    diffusion_map: DiffusionMap, table: Array, weights: Array, n_clusters: int
) -> tuple[Array, float]:
    """Return the centres, and the mean chance that the walk leaves a cluster.

    With the constant eigenvector, the places of separate groups are orthogonal,
    whatever their sizes. So the start needs no luck: a pivoted QR picks a place from
    each (Damle, Minden and Ying, 2019).
    """
    vectors = np.column_stack([np.ones(len(table)), table @ diffusion_map.coordinates])
    lengths = np.linspace(1, 0.999, len(table))  # or rounding would pick the first
    pivots = qr(_unit(vectors).T * lengths, mode="r", pivoting=True)[1]
    places = diffusion_map.place(table)
    centers = places[pivots[: min(n_clusters, vectors.shape[1])]]
    members = indicators(refined(places, weights, centers), len(centers)) * weights
    flows = members[members.any(axis=1)] @ table
    staying = (flows**2 / flows.sum(axis=0)).sum(axis=1) / flows.sum(axis=1)
    # An empty cluster counts as one that the walk always leaves.
    return centers, float(1 - staying.sum() / len(centers))
