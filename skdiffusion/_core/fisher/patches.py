"""The multi-scale Fisher scores of a set of sequences.

A Fisher score is the gradient of a sequence's log-likelihood under a density that was
fitted to all sequences (Jaakkola and Haussler, 1999). Here the densities are diagonal
mixtures over patches, one for each `PatchKind` and each dilation. The
gradient is averaged over the whole sequence, and over soft slices of its duration. Each
of these two *blocks* then gets a signed square root, is centred, and is scaled to unit
length (Perronnin, Sánchez and Mensink, 2010).

`doc/accuracy.md` says how the constants were chosen. Those that `transform` needs
are fields of the fitted records, so that stored models outlast a change of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import Mixtures
from skdiffusion._core.features.profiles import distinct, even_sample, quantiles
from skdiffusion._core.fisher import kernels
from skdiffusion._core.fisher.kernels import Grid, Terms
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

_N_SEQUENCES, _N_PATCHES = 256, 2000  # that a mixture is fitted on; more gain nothing
_MOST_FEATURES = 24  # more are replaced by their principal components
_WIDE = 6  # features; from here on a patch gets more dimensions, and fewer components
_N_COMPONENTS = 16
_N_SLICES, _MOST_SLICES = 4, 12  # of a sequence's duration, in steps of four
_SLICE_FRAMES = 3  # the fewest in one of the finer slices
_N_ITERATIONS = 3  # of EM; the broad components of an early stop classify better
_VARIANCE_FLOOR = 0.05
_PSEUDO_COUNT = 0.1  # keeps a component alive that gets no patch
_REACH = 1.5  # the longest patch, over the median length
_LEAST_SIZE = 0.01  # of the mean size; the shape of a fainter patch is noise
_TINY = 1e-6  # a standard deviation below this, in standardised data, is rounding
_CHUNK_SEQUENCES, _CHUNK_FRAMES = 128, 1 << 15
_PRECISION: type = np.float32


def _slices(n_slices: int) -> Array:
    """Share out twice as many equal segments by Gaussian bumps."""
    places = (np.arange(2 * n_slices) + 0.5) / 2
    bumps = np.exp(-2 * (places - np.arange(n_slices)[:, None] - 0.5) ** 2)
    return np.asarray(bumps / bumps.sum(axis=0))


SLICES = _slices(_N_SLICES)


class Signal(NamedTuple):
    """What patches are cut from: sequences, and the running sums of their frames."""

    data: Sequences
    sums: Array

    @classmethod
    def of(cls, data: Sequences) -> Self:
        """Sum the frames, once for all kinds and dilations."""
        offsets = np.array(data.offsets)
        return cls(data, kernels.running_sums(plain(data.frames), offsets))

    def layout(self, grid: Grid) -> Array:
        """Describe each sequence, as `kernels.write_scores` asks."""
        lengths = self.data.lengths
        columns = self.data.starts + np.arange(len(self.data))
        return np.array(
            [columns, lengths, grid.origins(lengths), grid.counts(lengths)]
        ).T.copy()

    def rows(self, grid: Grid, sequences: Array, places: Array) -> Array:
        """Return the rows of patches, with the plain size and a shape not divided."""
        columns, lengths, origins, _ = self.layout(grid)[sequences].T[..., None]
        firsts = origins + grid.stride * places[:, None]
        edges = firsts + grid.dilation * np.arange(grid.n_taps + 1)
        inside = np.minimum(np.maximum(edges, 0), lengths)
        # The end frames go on for ever.
        ends = self.data.starts[sequences, None] + (edges > 0) * (lengths - 1)
        beyond = (edges - inside)[..., None] * self.data.frames.take(ends, axis=0)
        sums = self.sums.T[columns + inside] + beyond
        taps = np.diff(sums, axis=1) / grid.dilation
        means = (sums[:, -1] - sums[:, 0]) / (grid.dilation * grid.n_taps)
        shapes = (taps - means[:, None]).swapaxes(1, 2).reshape(len(taps), -1)
        sizes = np.sqrt(np.einsum("ij,ij->i", shapes, shapes) / shapes.shape[1])
        return np.column_stack([shapes, means, sizes, np.ones(len(sizes))])


class PatchKind(NamedTuple):
    """A kind of patch: its signal, its length, and the most dimensions of its shape.

    The signal is the compressed "levels", their "changes", or the "outline": the values
    standardised within each sequence, with one scale for all features.
    """

    signal: str
    n_taps: int
    n_dims: int


KINDS = (
    PatchKind("levels", 9, 20),
    PatchKind("outline", 9, 20),
    PatchKind("changes", 5, 20),
    PatchKind("levels", 33, 12),
    PatchKind("levels", 3, 20),
)


@dataclass(frozen=True, eq=False)
class PatchMixture:
    """The mixture over the patches of one kind at one dilation.

    Attributes
    ----------
    grid : Grid
        Where the patches lie.
    slices : ndarray of shape (n_slices, n_segments)
        The share of each equal segment of a sequence that goes to each slice.
    least_size : float
        Is added to each patch's size.
    projection : ndarray of shape (n_dims, n_row)
        From a row, as `kernels` describes it, to a standardised point.
    weights : ndarray of shape (n_components,)
    means, variances : ndarray of shape (n_components, n_dims)
    """

    grid: Grid
    slices: Array
    least_size: float
    projection: Array
    weights: Array
    means: Array
    variances: Array

    @classmethod
    def learn(
        cls,
        signal: Signal,
        kind: PatchKind,
        dilation: int,
        rng: np.random.Generator,
    ) -> Self:
        """Fit it to a sample of the signal's patches."""
        is_wide, n_taps = len(signal.sums) >= _WIDE, kind.n_taps
        grid = Grid(n_taps, dilation, stride=max(dilation // 2, 1))
        rows, weights = _sample(signal, grid, rng)
        n_shape, size = len(signal.sums) * n_taps, rows[:, -2]
        least_size = max(_LEAST_SIZE * float(weights @ size), _TINY)
        rows[:, :n_shape] /= (size + least_size)[:, None]
        rows[:, -2] = np.log(size + least_size)
        projection = _projection(rows, weights, n_shape, kind.n_dims * (1 + is_wide))
        n_components = _N_COMPONENTS // (1 + is_wide)
        mixture = _mixture(rows @ projection.T, weights, n_components, rng)
        return cls(grid, SLICES, least_size, projection, *mixture)

    @property
    def n_scores(self) -> int:
        """The number of its parameters."""
        return 2 * self.means.size + len(self.weights)

    @cached_property
    def terms(self) -> Terms:
        """The mixture, as `kernels.write_scores` takes it."""
        means, variances, n_taps = self.means, self.variances, self.grid.n_taps
        projection = self.projection.astype(np.float64)
        n_features = (projection.shape[1] - 2) // (n_taps + 1)
        n_axes, n_shape = len(projection) - n_features - 1, n_features * n_taps
        axes = projection[:n_axes, :n_shape].reshape(n_axes, n_features, n_taps)
        axes = (axes - axes.mean(axis=2, keepdims=True))[..., 1:]
        scales = np.append(np.ones(n_axes), np.diag(projection[n_axes:, n_shape:]))
        peaks = (
            np.log(self.weights) - (means**2 / variances + np.log(variances)).sum(1) / 2
        )
        arrays = (
            axes.reshape(n_axes, n_shape - n_features),
            [scales, projection[:, -1]],
            np.column_stack([-0.5 / variances, means / variances, peaks]),
            self._gradients(),
            self.slices,
        )
        return Terms(
            self.least_size, *(np.array(a, _PRECISION, order="C") for a in arrays)
        )

    def _gradients(self) -> Array:
        """Differentiate for each component's log deviations, means and logit.

        This is in the Fisher metric, and in the form of `Terms.gradients`.
        """
        means, variances = self.means, self.variances
        n_components, n = self.means.shape
        n_lanes = 8 * WIDTH // np.dtype(_PRECISION).itemsize
        result = np.zeros((4, n_components, -(-(2 * n + 1) // n_lanes) * n_lanes))
        own, further, one, constant = result
        # (z**2 - 1) / sqrt(2) and z, where z = (x - mean) / deviation.
        own[:, :n], further[:, :n] = 1 / variances, -2 * means / variances
        one[:, :n] = means**2 / variances - 1
        result[..., :n] /= np.sqrt(2)
        own[:, n : 2 * n], one[:, n : 2 * n] = variances**-0.5, -means * variances**-0.5
        own[:, 2 * n], constant[:, 2 * n] = 1.0, -self.weights
        return (result / np.sqrt(self.weights)[:, None]).reshape(4, -1)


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
        For each kind, its signal and its mixture at each dilation.
    center : ndarray of shape (n_scores,)
        The mean of the signed roots.
    least_std : float
        Is added to a sequence's own deviation, where that scales it.
    """

    axes: Array | None
    median: Array
    spread: Array
    units: dict[str, Array]
    mixtures: list[tuple[str, list[PatchMixture]]]
    center: Array
    least_std: float = _TINY

    @classmethod
    def learn(
        cls,
        paths: Sequences,
        seed: int,
        n_jobs: int | None = None,
        kinds: tuple[PatchKind, ...] = KINDS,
        room: int = 0,
    ) -> Self:
        """Fit the mixtures. The order of the sequences does not matter.

        Slices are finer than usual as far as a sequence has `room` for their scores.
        """
        paths, _ = distinct(paths)
        paths = paths.take(even_sample(len(paths), _N_SEQUENCES)).fetched()
        frames, weights = np.nan_to_num(paths.frames), paths.per_frame(paths.weights)
        axes = None
        if frames.shape[1] > _MOST_FEATURES:
            axes = _principal_axes(frames, weights / weights.sum(), _MOST_FEATURES)
            frames = frames @ axes
        low, median, high = (
            quantiles(frames, weights, share)
            # An exact share could fall between two frames, and rounding pick either.
            for share in (0.25 - 1e-9, 0.5 - 1e-9, 0.75 - 1e-9)
        )
        # A feature that mostly rests has no spread, and is compressed a thousandfold.
        units = {kind.signal: np.ones(len(median)) for kind in kinds}
        draft = cls(axes, median, high - low + 1e-3, units, [], np.zeros(0))
        units = {
            name: np.maximum(_std(signal.data.frames, weights), _TINY)
            for name, signal in draft.signals(paths).items()
        }
        signals = replace(draft, units=units).signals(paths)
        length = weighted_quantile(paths.lengths, paths.weights, 0.5 - 1e-9)

        def fit(kind: PatchKind) -> tuple[str, list[PatchMixture]]:
            rng = np.random.default_rng([seed, kinds.index(kind)])
            n_dilations = 1 + int(np.log2(max(_REACH * length / kind.n_taps, 1)))
            return kind.signal, [
                PatchMixture.learn(signals[kind.signal], kind, 2**power, rng)
                for power in range(n_dilations)
            ]

        mixtures = list(map_threads(fit, kinds, n_jobs))
        n_whole = sum(mixture.n_scores for _, own in mixtures for mixture in own)
        most = min(room // n_whole - 1, int(length) // _SLICE_FRAMES, _MOST_SLICES)
        slices = _slices(max(most // 4 * 4, _N_SLICES))
        for _, own in mixtures:
            # The projections are large, and the kernel reads them no more finely.
            own[:] = [
                replace(m, slices=slices, projection=m.projection.astype(_PRECISION))
                for m in own
            ]
        draft = replace(draft, units=units, mixtures=mixtures)
        sums: Iterator[Array] = map_threads(
            lambda x: x.weights.astype(_PRECISION) @ draft.roots(x),
            _chunks(paths),
            n_jobs,
        )
        center = np.sum(list(sums), axis=0) / paths.weights.sum()
        return replace(draft, center=center.astype(_PRECISION))

    @property
    def n_scores(self) -> int:
        """The number of scores of a sequence."""
        return int(self.group_sizes.sum())

    @property
    def group_sizes(self) -> Array:
        """How many scores each kind has in whole blocks, and in sliced ones."""
        sizes = [sum(m.n_scores for m in mixtures) for _, mixtures in self.mixtures]
        n_slices = [len(mixtures[0].slices) for _, mixtures in self.mixtures]
        return np.column_stack([sizes, np.multiply(sizes, n_slices)]).ravel()

    def signals(self, paths: Sequences) -> dict[str, Signal]:
        """Return what patches are cut from. An absent feature rests at its mean."""
        frames = np.where(np.isnan(paths.frames), 0.0, paths.frames)
        values = replace(
            paths, frames=frames if self.axes is None else frames @ self.axes
        )
        compressed = np.arcsinh((values.frames - self.median) / self.spread)

        def signal(name: str) -> Array:
            if name == "levels":
                return np.asarray(compressed)
            if name == "changes":
                changes = np.diff(compressed, axis=0, prepend=0.0)
                # A first frame has the change of the second, if there is one.
                second = values.starts + (values.lengths > 1)
                changes[values.starts] = compressed[second] - compressed[values.starts]
                return changes
            lengths = values.lengths[:, None]
            centred = values.frames - values.per_frame(
                values.sum(values.frames) / lengths
            )
            power = values.sum(centred**2).mean(axis=1, keepdims=True) / lengths
            return centred / values.per_frame(np.sqrt(power) + self.least_std)

        return {
            name: Signal.of(replace(values, frames=signal(name) / unit))
            for name, unit in self.units.items()
        }

    def roots(self, paths: Sequences) -> Array:
        """Return the scores before they are centred and scaled."""
        table: Array = np.empty((len(paths), self.n_scores), _PRECISION)
        self._write(paths, table, is_raw=True)
        return table

    def transform(self, paths: Sequences, n_jobs: int | None = None) -> Array:
        """Return a row of float32 for each sequence; each group has unit length."""
        table: Array = np.empty((len(paths), self.n_scores), _PRECISION)
        chunks = _chunks(paths)
        rows = np.split(table, np.cumsum([len(chunk) for chunk in chunks])[:-1])
        pairs = list(zip(chunks, rows, strict=True))
        list(map_threads(lambda pair: self._write(*pair), pairs, n_jobs))
        return table

    def _write(self, paths: Sequences, table: Array, *, is_raw: bool = False) -> None:
        signals, whole = self.signals(paths), 0
        center = np.zeros_like(table[0]) if is_raw else np.array(self.center)
        for name, mixtures in self.mixtures:
            sliced = whole + sum(mixture.n_scores for mixture in mixtures)
            signal, n_blocks = signals[name], 0 if is_raw else len(mixtures)
            for mixture in mixtures:
                patches = signal.sums, signal.layout(mixture.grid), mixture.grid
                blocks = (whole, sliced), center, n_blocks
                kernels.write_scores(*patches, mixture.terms, *blocks, table)
                whole += mixture.n_scores
                sliced += len(mixture.slices) * mixture.n_scores
            whole = sliced


def with_static(table: Array, static: Array) -> Array:
    """Append standardised static values to scores; an unknown one is the mean."""
    static = np.nan_to_num(static).astype(table.dtype)
    return np.hstack([table, static]) if static.size else table


def _chunks(paths: Sequences) -> list[Sequences]:
    mean_length = len(paths.frames) // len(paths)
    return paths.chunks(min(_CHUNK_SEQUENCES * mean_length, _CHUNK_FRAMES))


def _std(values: Array, weights: Array) -> Array:
    deviations = values - np.average(values, axis=0, weights=weights)
    return np.sqrt(np.average(deviations**2, axis=0, weights=weights))


def _sample(
    signal: Signal, grid: Grid, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the rows of all patches or of a stratified sample, and their shares."""
    patches = signal.data.with_lengths(grid.counts(signal.data.lengths))
    weights = patches.per_frame(patches.weights)
    chosen = np.arange(len(weights))
    if len(chosen) > _N_PATCHES:
        marks = (np.arange(_N_PATCHES) + rng.random(_N_PATCHES)) / _N_PATCHES
        cumulated = np.cumsum(weights)
        chosen = np.searchsorted(cumulated, marks * cumulated[-1])
        weights = np.ones(len(marks))
    sequences = np.searchsorted(patches.offsets, chosen, side="right") - 1
    places = chosen - patches.starts[sequences]
    return signal.rows(grid, sequences, places), weights / weights.sum()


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
    projection[:n_kept, :n_shape] = axes.T
    projection[n_kept:, n_shape:-1] = np.eye(n_rest)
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
