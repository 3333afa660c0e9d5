"""Cutting patches from sequences, and summing their gradients, compiled.

A *patch* is `n_taps` consecutive means of `dilation` frames. It becomes a *row*:

    n_features * n_taps   its shape: those means, less their own mean, over their size
    n_features            that mean
    1                     the logarithm of the size, a root mean square
    1                     a one

A row is projected to a *point*, whose *powers* are its squares, its values and a one.
Log densities are linear in the powers, and gradients in their sums.

`write_scores` works in the precision of its table. Each lane of a *tile* holds a patch,
and short sequences share a tile. Float32 would lose a faint shape beside a high level,
so a shape is built from the *rises* between means, which are taken in float64.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.products import four_rows, multiply
from skdiffusion._core.runtime.compiled import helper, kernel, routine
from skdiffusion._core.runtime.simd import (
    aligned,
    empty,
    exp,
    lane_sum,
    load,
    log,
    maximum,
    splat,
    sqrt,
    store,
    transpose,
    width,
)

SOFTNESS = 1e-6
"""Below this the signed root turns linear, and so does not magnify rounding errors."""
N_SEGMENTS, N_SLICES = 8, 4
"""A sequence is summed in equal segments, which the slices then share out."""

_LOG_NEGLIGIBLE = -50.0  # lesser odds would underflow in products, which is slow
_LEAST_POWER = 1e-6  # of a block of scores; less is rounding


class Grid(NamedTuple):
    """Where patches lie: one every `stride` frames, which divides `dilation`."""

    n_taps: int
    dilation: int
    stride: int


class Terms(NamedTuple):
    """A mixture of patches, as `write_scores` takes it. Components come in fours.

    Attributes
    ----------
    least_size : float
    axes : ndarray of shape (n_axes, n_features * (n_taps - 1))
        Project the later taps of a patch, less the first.
    units : ndarray of shape (2, n_dims)
        The scale and the offset of each dimension of a point.
    densities : ndarray of shape (n_components, n_powers)
        From the powers to the log densities.
    gradients : ndarray of shape (4, n_components * n_powers)
        The gradient at the place of a power weighs the mean of that power, that of
        the power `n_dims` further on, that of the one, and a constant. Here `n_powers`
        is rounded up to whole vectors.
    slices : ndarray of shape (N_SLICES, N_SEGMENTS)
        The share of each segment that goes to each slice.
    """

    least_size: float
    axes: Array
    units: Array
    densities: Array
    gradients: Array
    slices: Array


@kernel
def running_sums(frames: Array, offsets: Array) -> Array:
    """Sum each feature of sequence s: from zero, in the column ``offsets[s] + s``."""
    sums = empty((frames.shape[1], len(frames) + len(offsets) - 1))
    for s in range(len(offsets) - 1):
        for i in range(len(sums)):
            total = sums[i, offsets[s] + s] = 0.0
            for t in range(offsets[s], offsets[s + 1]):
                total += frames[t, i]
                sums[i, t + s + 1] = total
    return sums


@kernel
def write_rows(
    sums: Array,
    offsets: Array,
    grid: Grid,
    sequences: Array,
    places: Array,
    rows: Array,
) -> None:
    """Write the rows of chosen patches, with the plain size and a shape not divided."""
    n_taps, dilation, stride = grid
    n_shape = len(sums) * n_taps
    for r in range(len(rows)):
        s, energy = sequences[r], 0.0
        first, n = offsets[s] + s, offsets[s + 1] - offsets[s]
        start = _origin(n, grid) + places[r] * stride
        for i in range(len(sums)):
            low = _sum_before(sums[i], first, n, start)
            total = _sum_before(sums[i], first, n, start + n_taps * dilation) - low
            mean = rows[r, n_shape + i] = total / (n_taps * dilation)
            for tap in range(n_taps):
                high = _sum_before(sums[i], first, n, start + (tap + 1) * dilation)
                deviation = rows[r, i * n_taps + tap] = (high - low) / dilation - mean
                low, energy = high, energy + deviation * deviation
        rows[r, -2], rows[r, -1] = np.sqrt(energy / n_shape), 1.0


@kernel
def write_scores(
    sums: Array,
    offsets: Array,
    grid: Grid,
    terms: Terms,
    columns: tuple[int, int],
    center: Array,
    n_blocks: int,
    table: Array,
) -> None:
    """Write two blocks of each sequence's scores, from two `columns` of a table on.

    They are the signed roots of the mean gradient, less `center`: over the whole
    sequence, and over each slice. Unless `n_blocks` is zero, that many blocks have a
    length of one together.
    """
    n_lanes, kind, n_sequences = width(table), table.dtype, len(table)
    (n_components, n_powers), n_sums = terms.densities.shape, terms.gradients.shape[1]
    n_scores, n_padded = n_components * n_powers, n_sums // n_components

    # Number the patches of all sequences in one run.
    bounds, most = empty(n_sequences + 1, np.int64), 0
    bounds[0] = 0
    for s in range(n_sequences):
        n_patches = -((offsets[s] - offsets[s + 1]) // grid.stride)
        bounds[s + 1], most = bounds[s] + n_patches, max(most, n_patches)

    n_edges = len(sums) * (most + 2 * grid.n_taps)
    edges, means = empty(n_edges), aligned(2, n_edges + n_lanes, kind)
    tile = aligned(len(sums) * grid.n_taps + 1, 2 * n_lanes, kind)
    powers, by_patch = (
        aligned(n_padded, n_lanes, kind),
        aligned(n_padded, n_lanes, kind),
    )
    posteriors = aligned(n_components, n_lanes, kind)
    segments = aligned(N_SEGMENTS, n_sums, kind)
    totals = aligned(1 + N_SLICES, n_sums + n_padded, kind)
    gradients = aligned(1, len(totals) * n_scores + n_lanes, kind)[0]
    for scratch in means, tile, powers, totals:
        _clear(scratch)
    store(powers, (n_powers - 1, 0), splat(1.0, table))

    # The sequences from `low` to `high` have patches in the tile.
    low = high = 0
    for first in range(0, bounds[-1], n_lanes):
        while high < n_sequences and bounds[high] < first + n_lanes:
            high += 1
        for s in range(low, high):
            if bounds[s] >= first:
                n_frames = offsets[s + 1] - offsets[s]
                _write_means(sums, offsets[s] + s, n_frames, grid, edges, means)
            _cut(means, bounds[s + 1] - bounds[s], first - bounds[s], grid, tile)
        _write_powers(tile, terms, powers)
        _write_posteriors(terms.densities, powers[:n_powers], posteriors)
        for row in range(0, n_padded, n_lanes):
            transpose(powers[row:], by_patch[row:])
        for s in range(low, high):
            n_patches = bounds[s + 1] - bounds[s]
            _add_up(by_patch, posteriors, bounds[s] - first, n_patches, segments)
            if bounds[s + 1] <= first + n_lanes:
                _write_gradients(segments, terms, totals, gradients)
                start = 0
                for column, stop in zip(columns, (1, len(totals))):  # noqa: B905
                    block = gradients[start * n_scores : stop * n_scores]
                    _write_block(block, center[column:], n_blocks, table[s, column:])
                    start = stop
                low += 1


@routine
def _clear(matrix: Array) -> None:
    for i in range(len(matrix)):
        for j in range(0, matrix.shape[1], width(matrix)):
            store(matrix, (i, j), splat(0.0, matrix))


@helper
def _origin(n_frames: int, grid: Grid) -> int:
    """Centre the patches on frames, and as far from one end as from the other."""
    return (n_frames - 1) % grid.stride // 2 - grid.n_taps * grid.dilation // 2


@helper
def _sum_before(sums: Array, first: int, n_frames: int, t: int) -> float:
    """Continue the running sums of a sequence whose end frames go on for ever."""
    if t < 0:
        return float(t * sums[np.uint64(first + 1)])
    if t <= n_frames:
        return float(sums[np.uint64(first + t)])
    total = sums[np.uint64(first + n_frames)]
    return float(
        total + (t - n_frames) * (total - sums[np.uint64(first + n_frames - 1)])
    )


@routine
def _write_means(
    sums: Array, first: int, n_frames: int, grid: Grid, edges: Array, means: Array
) -> None:
    """Write a row of all taps of a sequence, feature by feature, and one of rises."""
    n_taps, dilation, stride = grid
    hop, origin = dilation // stride, _origin(n_frames, grid)
    n_edges = -(-n_frames // stride) + n_taps * hop
    for i in range(len(sums)):
        for j in range(n_edges):
            edge = _sum_before(sums[i], first, n_frames, origin + j * stride)
            edges[np.uint64(i * n_edges + j)] = edge * (1 / dilation)
    middle, later = edges[hop:], edges[2 * hop :]
    for j in range(len(sums) * n_edges - 2 * hop):
        means[0, j] = middle[j] - edges[j]
        means[1, j] = (later[j] - middle[j]) - (middle[j] - edges[j])


@routine
def _cut(means: Array, n_patches: int, first: int, grid: Grid, tile: Array) -> None:
    """Write a sequence's patches so that lane 0 has number `first`, if there is one.

    The rows are the later taps less the first, the means, and the mean square shape.
    """
    n_taps, hop = grid.n_taps, grid.dilation // grid.stride
    n_features, lane = len(tile) // n_taps, max(-first, 0)
    energy = splat(0.0, tile)
    for i in range(n_features):
        place = i * (n_patches + n_taps * hop) + first + lane
        height = total = squares = splat(0.0, tile)
        for tap in range(n_taps - 1):
            height += load(means, (1, place + tap * hop))
            store(tile, (i * (n_taps - 1) + tap, lane), height)
            total += height
            squares += height * height
        mean = total * (1 / n_taps)
        energy += squares - total * mean
        store(
            tile, (n_features * (n_taps - 1) + i, lane), load(means, (0, place)) + mean
        )
    store(tile, (len(tile) - 1, lane), energy * (1 / (n_features * n_taps)))


@routine
def _write_powers(tile: Array, terms: Terms, powers: Array) -> None:
    (n_axes, n_shape), n_dims = terms.axes.shape, terms.units.shape[1]
    size = sqrt(maximum(load(tile, (len(tile) - 1, 0)), 0.0)) + terms.least_size
    store(tile, (len(tile) - 1, 0), log(size))
    inverse = 1 / size
    multiply(terms.axes, tile[:n_shape], powers)
    for i in range(n_dims):
        if i < n_axes:
            x = load(powers, (i, 0)) * inverse
        else:
            x = load(tile, (n_shape + i - n_axes, 0))
        x = x * terms.units[0, i] + terms.units[1, i]
        store(powers, (i, 0), x * x)
        store(powers, (n_dims + i, 0), x)


@routine
def _write_posteriors(densities: Array, powers: Array, result: Array) -> None:
    multiply(densities, powers, result)
    top, total = load(result, (0, 0)), splat(0.0, result)
    for k in range(len(result)):
        top = maximum(load(result, (k, 0)), top)
    for k in range(len(result)):
        odds = exp(maximum(load(result, (k, 0)) - top, _LOG_NEGLIGIBLE))
        store(result, (k, 0), odds)
        total += odds
    inverse = 1 / total
    for k in range(len(result)):
        store(result, (k, 0), load(result, (k, 0)) * inverse)


@routine
def _add_up(
    by_patch: Array, posteriors: Array, first: int, n_patches: int, segments: Array
) -> None:
    """Add ``posteriors @ powers`` to the segments of a sequence that starts in `first`.

    Here a lane holds a power. Patches are added one after the other, so that where the
    tiles divide a sequence changes no digit.
    """
    n_lanes, n_padded, stop = width(segments), len(by_patch), first
    for g in range(N_SEGMENTS):
        # A patch lies in the segment that holds the middle of its share of the time.
        start = stop
        stop = first + (2 * n_patches * (g + 1) + N_SEGMENTS - 1) // (2 * N_SEGMENTS)
        if stop < 0 or start > n_lanes:
            continue
        for k in range(0, len(posteriors), 4):
            p, q, r, s = (
                posteriors[k],
                posteriors[k + 1],
                posteriors[k + 2],
                posteriors[k + 3],
            )
            for row in range(0, n_padded, n_lanes):
                j = k * n_padded + row
                a = b = c = d = splat(0.0, segments)
                if start < 0:
                    a, b = load(segments, (g, j)), load(segments, (g, j + n_padded))
                    c = load(segments, (g, j + 2 * n_padded))
                    d = load(segments, (g, j + 3 * n_padded))
                for lane in range(max(start, 0), min(stop, n_lanes)):
                    x, t = load(by_patch, (row + lane, 0)), np.uint64(lane)
                    a, b, c, d = a + p[t] * x, b + q[t] * x, c + r[t] * x, d + s[t] * x
                store(segments, (g, j), a)
                store(segments, (g, j + n_padded), b)
                store(segments, (g, j + 2 * n_padded), c)
                store(segments, (g, j + 3 * n_padded), d)


@routine
def _write_gradients(
    segments: Array, terms: Terms, totals: Array, gradients: Array
) -> None:
    """Write the mean gradient of the whole sequence, and then that of each slice."""
    n_components, n_powers = terms.densities.shape
    n_lanes, n_sums, zero = width(totals), segments.shape[1], np.int64(0)
    n_padded, weights = n_sums // n_components, terms.gradients
    for j in range(0, n_sums, n_lanes):
        parts = four_rows(terms.slices, zero, zero, segments, j, zero, len(segments))
        store(totals, (0, j), (parts[0] + parts[1]) + (parts[2] + parts[3]))
        for i in range(N_SLICES):
            store(totals, (1 + i, j), parts[i])
    for i in range(len(totals)):
        n_patches = 0.0
        for k in range(n_components):
            n_patches += totals[i, np.uint64(k * n_padded + n_powers - 1)]
        unit = splat(1 / n_patches, totals)
        for k in range(n_components):
            count = totals[i, np.uint64(k * n_padded + n_powers - 1)]
            # What a vector writes past its component's end, the next overwrites.
            for power in range(0, n_padded, n_lanes):
                j = k * n_padded + power
                total = load(weights, (0, j)) * load(totals, (i, j))
                total += load(weights, (1, j)) * load(totals, (i, j + n_powers // 2))
                total += load(weights, (2, j)) * count
                place = (i * n_components + k) * n_powers + power
                store(gradients, place, total * unit + load(weights, (3, j)))


@routine
def _write_block(gradients: Array, center: Array, n_blocks: int, row: Array) -> None:
    n = len(gradients)
    center, row, power = center[:n], row[:n], splat(0.0, row)
    for j in range(0, n, width(row)):
        x = load(gradients, j)
        x = x / sqrt(maximum(x, 0.0 - x) + SOFTNESS) - load(center, j)
        store(gradients, j, x)
        power += x * x
    scale = 1 / np.sqrt(n_blocks * lane_sum(power) + _LEAST_POWER) if n_blocks else 1.0
    for j in range(0, n, width(row)):
        store(row, j, load(gradients, j) * scale)
