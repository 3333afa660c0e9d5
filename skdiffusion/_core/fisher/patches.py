"""The multi-scale Fisher scores of a set of sequences.

A Fisher score is the gradient of a sequence's log-likelihood under a density that was
fitted to all sequences (Jaakkola and Haussler, 1999). Here the densities are diagonal
mixtures over patches, one for each `Reading` of the sequences and each dilation. The
gradient is averaged over the whole sequence, and over soft slices of its duration. Each
of these two *blocks* then gets a signed square root, is centred, and is scaled to unit
length (Perronnin, Sánchez and Mensink, 2010).

`doc/accuracy.md` says how the constants were chosen. Stored models depend on those that
`transform` uses.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import Mixtures
from skdiffusion._core.features.identity import distinct
from skdiffusion._core.fisher.kernels import Grid, sample_rows, write_scores
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

_N_SEQUENCES, _N_PATCHES = 256, 2000  # that a mixture is fitted on; more gain nothing
_MOST_FEATURES = 24  # more are replaced by their principal components
_WIDE = 6  # features; from here on a patch gets more dimensions, and fewer components
_N_COMPONENTS = 16
_N_ITERATIONS = 3  # of EM; the broad components of an early stop classify better
_VARIANCE_FLOOR = 0.05
_PSEUDO_COUNT = 0.1  # keeps a component alive that gets no patch
_REACH = 1.5  # the longest patch, over the median length
_LEAST_SIZE = 0.01  # of the mean size; the shape of a fainter patch is noise
_TINY = 1e-6  # a standard deviation below this, in standardised data, is rounding
_CHUNK_SEQUENCES, _CHUNK_FRAMES = 128, 1 << 15


def _slices(n_slices: int = 4, n_segments: int = 8) -> Array:
    """Weigh equal segments: all alike, then by Gaussian bumps that share them out."""
    places = (np.arange(n_segments) + 0.5) * n_slices / n_segments
    bumps = np.exp(-2 * (places - np.arange(n_slices)[:, None] - 0.5) ** 2)
    return np.vstack([np.ones(n_segments), bumps / bumps.sum(axis=0)])


SLICES = _slices()


def _levels(values: Sequences, compressed: Array) -> Array:
    return compressed


def _changes(values: Sequences, compressed: Array) -> Array:
    changes = np.diff(compressed, axis=0, prepend=0.0)
    # A first frame has the change of the second, if there is one.
    second = values.starts + (values.lengths > 1)
    changes[values.starts] = compressed[second] - compressed[values.starts]
    return changes


def _outline(values: Sequences, compressed: Array) -> Array:
    """Standardise each sequence on its own, with one scale for all features."""
    lengths = values.lengths[:, None]
    frames = values.frames - values.per_frame(values.sum(values.frames) / lengths)
    power = values.sum(frames**2).mean(axis=1, keepdims=True) / lengths
    return frames / values.per_frame(np.sqrt(power) + _TINY)


_SIGNALS: dict[str, Callable[[Sequences, Array], Array]] = {
    "levels": _levels,
    "changes": _changes,
    "outline": _outline,
}


class Reading(NamedTuple):
    """A kind of patch: its signal, its length, and the most dimensions of its shape."""

    signal: str
    n_taps: int
    n_dims: int


READINGS = (
    Reading("levels", 9, 20),
    Reading("outline", 9, 20),
    Reading("changes", 5, 20),
    Reading("levels", 33, 12),
    Reading("levels", 3, 20),
)


@dataclass(frozen=True, eq=False)
class PatchMixture:
    """The mixture over the patches of one reading at one dilation.

    Attributes
    ----------
    least_size : float
        Is added to each patch's size.
    projection : ndarray of shape (n_dims, n_row)
        From a row, as `kernels` describes it, to a standardised point.
    weights : ndarray of shape (n_components,)
    means, variances : ndarray of shape (n_components, n_dims)
    """

    n_taps: int
    dilation: int
    least_size: float
    projection: Array
    weights: Array
    means: Array
    variances: Array

    @classmethod
    def learn(
        cls,
        signal: Sequences,
        reading: Reading,
        dilation: int,
        rng: np.random.Generator,
    ) -> Self:
        """Fit it to a sample of the signal's patches."""
        is_wide, n_taps = signal.frames.shape[1] >= _WIDE, reading.n_taps
        rows, weights = _sample(signal, _grid(n_taps, dilation), rng)
        n_shape, size = signal.frames.shape[1] * n_taps, rows[:, -2]
        least_size = max(_LEAST_SIZE * float(weights @ size), _TINY)
        rows[:, :n_shape] /= (size + least_size)[:, None]
        rows[:, -2] = np.log(size + least_size)
        projection = _projection(rows, weights, n_shape, reading.n_dims * (1 + is_wide))
        n_components = _N_COMPONENTS // (1 + is_wide)
        mixture = _mixture(rows @ projection.T, weights, n_components, rng)
        return cls(n_taps, dilation, least_size, projection, *mixture)

    @property
    def n_scores(self) -> int:
        """The number of its parameters."""
        return 2 * self.means.size + len(self.weights)

    def roots(self, signal: Sequences) -> Array:
        """Return the gradients' signed roots, by sequence, slice and parameter."""
        result = np.empty((len(signal), len(SLICES), self.n_scores), dtype=np.float32)
        grid, arrays = _grid(self.n_taps, self.dilation), self._for_kernel
        frames, offsets = plain(signal.frames), np.array(signal.offsets)
        write_scores(frames, offsets, grid, self.least_size, *arrays, SLICES, result)
        return result

    @cached_property
    def _for_kernel(self) -> tuple[Array, Array, tuple[Array, Array, Array]]:
        means, variances = self.means, self.variances
        peaks = (
            np.log(self.weights) - (means**2 / variances + np.log(variances)).sum(1) / 2
        )
        coefficients = np.column_stack([means / variances, -0.5 / variances, peaks])
        mixture = np.sqrt(self.weights), means.T.copy(), (variances**-0.5).T.copy()
        return plain(self.projection), plain(coefficients), mixture


@dataclass(frozen=True, eq=False)
class PatchScores:
    """From standardised, evenly spaced sequences to their scores.

    Attributes
    ----------
    axes : ndarray of shape (n_features, n_used) or None
        The principal components of many features.
    median, spread : ndarray of shape (n_used,)
        Values are compressed by ``arcsinh((x - median) / spread)``, so that heavy tails
        do not decide the mixtures.
    units : dict of ndarray of shape (n_used,)
        The standard deviation of each signal.
    mixtures : list of tuple
        For each reading, its signal and its mixture at each dilation.
    center : ndarray of shape (n_scores,)
        The mean of the signed roots.
    """

    axes: Array | None
    median: Array
    spread: Array
    units: dict[str, Array]
    mixtures: list[tuple[str, list[PatchMixture]]]
    center: Array

    @classmethod
    def learn(
        cls,
        paths: Sequences,
        seed: int,
        n_jobs: int | None = None,
        readings: tuple[Reading, ...] = READINGS,
    ) -> Self:
        """Fit the mixtures. The order of the sequences does not matter."""
        paths, _ = distinct(paths)
        n_kept = min(len(paths), _N_SEQUENCES)
        paths = paths.take(np.arange(n_kept) * len(paths) // n_kept).fetched()
        frames, weights = np.nan_to_num(paths.frames), paths.per_frame(paths.weights)
        axes = None
        if frames.shape[1] > _MOST_FEATURES:
            axes = _principal_axes(frames, weights / weights.sum(), _MOST_FEATURES)
            frames = frames @ axes
        low, median, high = (
            np.array([weighted_quantile(x, weights, share) for x in frames.T])
            # An exact share could fall between two frames, and rounding pick either.
            for share in (0.25 - 1e-9, 0.5 - 1e-9, 0.75 - 1e-9)
        )
        # A feature that mostly rests has no spread, and is compressed a thousandfold.
        units = {reading.signal: np.ones(len(median)) for reading in readings}
        draft = cls(axes, median, high - low + 1e-3, units, [], np.zeros(0))
        units = {
            name: np.maximum(_std(signal.frames, weights), _TINY)
            for name, signal in draft.signals(paths).items()
        }
        signals = replace(draft, units=units).signals(paths)
        reach = _REACH * weighted_quantile(paths.lengths, paths.weights, 0.5 - 1e-9)

        def fit(reading: Reading) -> tuple[str, list[PatchMixture]]:
            rng = np.random.default_rng([seed, readings.index(reading)])
            n_dilations = 1 + int(np.log2(max(reach / reading.n_taps, 1)))
            return reading.signal, [
                PatchMixture.learn(signals[reading.signal], reading, 2**power, rng)
                for power in range(n_dilations)
            ]

        mixtures = list(map_threads(fit, readings, n_jobs))
        draft = replace(draft, units=units, mixtures=mixtures)
        sums = map_threads(
            lambda chunk: chunk.weights @ draft.roots(chunk), _chunks(paths), n_jobs
        )
        center = np.sum(list(sums), axis=0) / paths.weights.sum()
        return replace(draft, center=center.astype(np.float32))

    @property
    def n_scores(self) -> int:
        """The number of scores of a sequence."""
        return int(self.group_sizes.sum())

    @property
    def group_sizes(self) -> Array:
        """How many scores each reading has in whole blocks, and in sliced ones."""
        return np.array([sum(sizes) for sizes in self._block_sizes])

    def signals(self, paths: Sequences) -> dict[str, Sequences]:
        """Return what patches are cut from. An absent feature rests at its mean."""
        frames = np.where(np.isnan(paths.frames), 0.0, paths.frames)
        values = replace(
            paths, frames=frames if self.axes is None else frames @ self.axes
        )
        compressed = np.arcsinh((values.frames - self.median) / self.spread)
        return {
            name: replace(values, frames=_SIGNALS[name](values, compressed) / unit)
            for name, unit in self.units.items()
        }

    def roots(self, paths: Sequences) -> Array:
        """Return the scores before they are centred and scaled."""
        signals, blocks = self.signals(paths), []
        for name, mixtures in self.mixtures:
            roots = [mixture.roots(signals[name]) for mixture in mixtures]
            blocks += [scores[:, 0] for scores in roots]
            blocks += [scores[:, 1:].reshape(len(paths), -1) for scores in roots]
        return np.hstack(blocks)

    def transform(self, paths: Sequences, n_jobs: int | None = None) -> Array:
        """Return a row of float32 for each sequence; each group has unit length."""
        result = np.empty((len(paths), self.n_scores), dtype=np.float32)
        chunks = _chunks(paths)
        rows = np.split(result, np.cumsum([len(chunk) for chunk in chunks])[:-1])

        def write(index: int) -> None:
            scores = np.subtract(
                self.roots(chunks[index]), self.center, out=rows[index]
            )
            start = 0
            for sizes in self._block_sizes:
                for size in sizes:
                    block = scores[:, start : start + size]
                    power = np.einsum("ij,ij->i", block, block)[:, None]
                    block /= np.sqrt(len(sizes) * power + _TINY)
                    start += size

        list(map_threads(write, range(len(chunks)), n_jobs))
        return result

    @property
    def _block_sizes(self) -> list[list[int]]:
        return [
            [n_slices * mixture.n_scores for mixture in mixtures]
            for _, mixtures in self.mixtures
            for n_slices in (1, len(SLICES) - 1)
        ]


def _chunks(paths: Sequences) -> list[Sequences]:
    mean_length = len(paths.frames) // len(paths)
    return paths.chunks(min(_CHUNK_SEQUENCES * mean_length, _CHUNK_FRAMES))


def _grid(n_taps: int, dilation: int) -> Grid:
    return Grid(n_taps, dilation, max(dilation // 2, 1))


def _std(values: Array, weights: Array) -> Array:
    deviations = values - np.average(values, axis=0, weights=weights)
    return np.sqrt(np.average(deviations**2, axis=0, weights=weights))


def _sample(
    signal: Sequences, grid: Grid, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the rows of all patches or of a stratified sample, and their shares."""
    patches = signal.with_lengths(-(-signal.lengths // grid.stride))
    weights = patches.per_frame(patches.weights)
    chosen = np.arange(len(weights))
    if len(chosen) > _N_PATCHES:
        marks = (np.arange(_N_PATCHES) + rng.random(_N_PATCHES)) / _N_PATCHES
        cumulated = np.cumsum(weights)
        chosen, weights = (
            np.searchsorted(cumulated, marks * cumulated[-1]),
            np.ones(len(marks)),
        )
    sequences = np.searchsorted(patches.offsets, chosen, side="right") - 1
    places = chosen - patches.starts[sequences]
    rows = sample_rows(plain(signal.frames), signal.offsets, grid, sequences, places)
    return rows, weights / weights.sum()


def _principal_axes(points: Array, shares: Array, most: int) -> Array:
    """Return the directions in which weighted points vary most, as columns."""
    deviations = (points - shares @ points) * np.sqrt(shares)[:, None]
    variances, axes = np.linalg.eigh(deviations.T @ deviations)
    kept = axes[:, variances > _TINY * max(variances[-1], _TINY)][:, ::-1][:, :most]
    # An eigenvector has no sign of its own.
    return kept * np.where(np.cos(np.arange(len(kept))) @ kept < 0, -1, 1)


def _projection(rows: Array, shares: Array, n_shape: int, n_dims: int) -> Array:
    """Whiten the shape; keep and standardise the mean and the log size."""
    axes = _principal_axes(rows[:, :n_shape], shares, n_dims)
    n_kept, n_rest = axes.shape[1], rows.shape[1] - n_shape - 1
    projection = np.zeros((n_kept + n_rest, rows.shape[1]))
    projection[:n_kept, :n_shape], projection[n_kept:, n_shape:-1] = (
        axes.T,
        np.eye(n_rest),
    )
    points = rows @ projection.T
    projection[:, -1], std = -shares @ points, _std(points, shares)
    # What never varies says nothing.
    return projection / np.where(std > _TINY, std, np.inf)[:, None]


def _mixture(
    points: Array, shares: Array, n_components: int, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return the weights, means and variances after a few steps from random points."""
    n_points, n_dims = points.shape
    first = rng.choice(
        n_points, n_components, replace=n_points < n_components, p=shares
    )
    family = Mixtures(
        n_states=1,
        n_components=n_components,
        center=np.zeros(n_dims),
        scale=np.ones(n_dims),
        varies=np.ones(n_dims, dtype=bool),
        covariance_type="diag",
        alpha=_PSEUDO_COUNT,
        floor=np.full(n_dims, _VARIANCE_FLOOR),
        given={"means": points[first]},
    )
    params = family.start()
    for _ in range(_N_ITERATIONS):
        accumulate = family.evaluate_frames(params, points).accumulate
        params = family.maximise(params, accumulate(n_points * shares[None]))
    (fitted,) = family.to_attributes(params)
    return fitted["weights"], fitted["means"], fitted["variances"]
