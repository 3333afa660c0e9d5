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
from skdiffusion._core.numerics.products import four_rows
from skdiffusion._core.runtime.compiled import kernel, routine
from skdiffusion._core.runtime.simd import (
    empty,
    exp,
    lane_sum,
    load,
    log,
    maximum,
    reshaped,
    splat,
    sqrt,
    store,
    transpose,
    width,
)

SOFTNESS = 1e-6
"""Below this the signed root turns linear, and so does not magnify rounding errors."""


_LOG_NEGLIGIBLE = -50.0  # lesser odds would underflow in products, which is slow
_LEAST_POWER = 1e-6  # of a block of scores; less is rounding


class Grid(NamedTuple):
    """Where patches lie: one every `stride` frames, all or half of `dilation`."""

    n_taps: int
    dilation: int
    stride: int

    def counts(self, lengths: Array) -> Array:
        """Return the number of patches in sequences of some lengths."""
        return -(-lengths // self.stride)

    def origins(self, lengths: Array) -> Array:
        """Return where their first patches start, so that both ends are alike."""
        return (lengths - 1) % self.stride // 2 - self.n_taps * self.dilation // 2


class Terms(NamedTuple):
    """A mixture of patches, as `write_scores` takes it.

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
    slices : ndarray of shape (n_slices, n_segments)
        A sequence is summed in equal segments, which the slices then share out.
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
def write_scores(
    sums: Array,
    layout: Array,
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
    length of one together. `layout` has a row for each sequence: its first column in
    `sums`, its length, its grid's origin, and its number of patches.
    """
    n_lanes, kind = width(table), table.dtype
    (n_components, n_powers), n_sums = terms.densities.shape, terms.gradients.shape[1]
    n_scores, n_padded = n_components * n_powers, n_sums // n_components
    n_slices, n_segments = terms.slices.shape
    n_patches = most = 0
    for s in range(len(layout)):
        n_patches, most = n_patches + layout[s, 3], max(most, layout[s, 3])
    n_edges = len(sums) * (most + 2 * grid.n_taps)
    edges, means = empty(n_edges), _zeros(2, n_edges + n_lanes, kind)
    tile = _zeros(len(sums) * grid.n_taps + 1, n_lanes, kind)
    powers, by_patch = _zeros(n_padded, n_lanes, kind), _zeros(n_padded, n_lanes, kind)
    posteriors = _zeros(-(-n_components // 4) * 4, n_lanes, kind)
    segments = _zeros(n_segments, len(posteriors) * n_padded, kind)
    totals = _zeros(n_slices, (len(posteriors) + 1) * n_padded, kind)
    gradients = _zeros(1 + n_slices, n_scores, kind)
    whole, sliced = gradients[0], reshaped(gradients[1:], n_slices * n_scores)

    # The first patch of sequence `low` would lie in lane `first`, zero or before it.
    low, first = 0, 0
    for _ in range(0, n_patches, n_lanes):
        high, lane = low, first
        while high < len(layout) and lane < n_lanes:
            if lane >= 0:
                _write_means(sums, layout[high], grid, edges, means)
            _cut(means, layout[high, 3], lane, grid, tile)
            high, lane = high + 1, lane + layout[high, 3]
        _write_powers(tile, terms, powers)
        _write_posteriors(terms.densities, powers, posteriors)
        for row in range(0, n_padded, n_lanes):
            transpose(powers[row:], by_patch[row:])
        for s in range(low, high):
            _add_up(by_patch, posteriors, first, layout[s, 3], segments)
            if first + layout[s, 3] <= n_lanes:
                _write_gradients(segments, terms, totals, gradients)
                _write_block(whole, columns[0], center, n_blocks, table[s])
                _write_block(sliced, columns[1], center, n_blocks, table[s])
                low, first = low + 1, first + layout[s, 3]
        first -= n_lanes


@kernel
def _zeros(n_rows: int, n_columns: int, dtype: type) -> Array:
    result = empty((n_rows, n_columns), dtype)
    for i in range(n_rows):
        for j in range(0, n_columns, width(result)):
            store(result, (i, j), splat(0.0, result))
    return result


@routine
def _multiply(left: Array, right: Array, result: Array) -> None:
    """Write the product with as many rows of `right` as `left` has columns.

    `result` must have room for a multiple of four rows.
    """
    for j in range(0, right.shape[1], width(right)):
        for i in range(0, len(left), 4):
            rows = four_rows(left, i, 0, right, j, 0, left.shape[1])
            for r in range(4):
                store(result, (i + r, j), rows[r])


@routine
def _write_means(
    sums: Array, layout: Array, grid: Grid, edges: Array, means: Array
) -> None:
    """Write a row of all taps of a sequence, feature by feature, and one of rises."""
    first, n_frames, origin = layout[0], layout[1], layout[2]
    hop, unit = 1 + (grid.dilation > grid.stride), 1 / grid.dilation
    n_edges = layout[3] + grid.n_taps * hop
    for i in range(len(sums)):
        # The end frames go on for ever.
        row = sums[i, first:]
        before, after = row[1], row[n_frames] - row[n_frames - 1]
        for j in range(n_edges):
            t = origin + j * grid.stride
            if t < 0:
                edge = t * before
            elif t > n_frames:
                edge = row[n_frames] + (t - n_frames) * after
            else:
                edge = row[t]
            edges[np.uint64(i * n_edges + j)] = edge * unit
    middle, later = edges[hop:], edges[2 * hop :]
    for j in range(len(sums) * n_edges - 2 * hop):
        means[0, j] = middle[j] - edges[j]
        means[1, j] = (later[j] - middle[j]) - (middle[j] - edges[j])


@routine
def _cut(means: Array, n_patches: int, first: int, grid: Grid, tile: Array) -> None:
    """Write the patches of a sequence that starts in lane `first`, as far as they fit.

    The rows are the later taps less the first, the means, and the mean square shape.
    """
    n_taps, hop = grid.n_taps, 1 + (grid.dilation > grid.stride)
    n_features, lane = len(tile) // n_taps, max(first, 0)
    energy = splat(0.0, tile)
    for i in range(n_features):
        place = i * (n_patches + n_taps * hop) + lane - first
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
    _multiply(terms.axes, tile, powers)
    for i in range(n_dims):
        if i < n_axes:
            x = load(powers, (i, 0)) * inverse
        else:
            x = load(tile, (n_shape + i - n_axes, 0))
        x = x * terms.units[0, i] + terms.units[1, i]
        store(powers, (i, 0), x * x)
        store(powers, (n_dims + i, 0), x)
    store(powers, (2 * n_dims, 0), splat(1.0, powers))


@routine
def _write_posteriors(densities: Array, powers: Array, result: Array) -> None:
    _multiply(densities, powers, result)
    top, total = load(result, (0, 0)), splat(0.0, result)
    for k in range(len(densities)):
        top = maximum(load(result, (k, 0)), top)
    for k in range(len(densities)):
        odds = exp(maximum(load(result, (k, 0)) - top, _LOG_NEGLIGIBLE))
        store(result, (k, 0), odds)
        total += odds
    inverse = 1 / total
    for k in range(len(densities)):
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
    n_segments = len(segments)
    for g in range(n_segments):
        # A patch lies in the segment that holds the middle of its share of the time.
        start = stop
        stop = first + (2 * n_patches * (g + 1) + n_segments - 1) // (2 * n_segments)
        if stop < 0 or start > n_lanes:
            continue
        for k in range(0, len(posteriors), 4):
            for row in range(0, n_padded, n_lanes):
                j = k * n_padded + row
                a = b = c = d = splat(0.0, segments)
                if start < 0:
                    a, b = load(segments, (g, j)), load(segments, (g, j + n_padded))
                    c = load(segments, (g, j + 2 * n_padded))
                    d = load(segments, (g, j + 3 * n_padded))
                for lane in range(max(start, 0), min(stop, n_lanes)):
                    x, t = load(by_patch, (row + lane, 0)), np.uint64(lane)
                    a += posteriors[k, t] * x
                    b += posteriors[k + 1, t] * x
                    c += posteriors[k + 2, t] * x
                    d += posteriors[k + 3, t] * x
                for r in range(4):
                    store(segments, (g, j + r * n_padded), (a, b, c, d)[r])


@routine
def _write_gradients(
    segments: Array, terms: Terms, totals: Array, gradients: Array
) -> None:
    """Write the mean gradient of the whole sequence, and then that of each slice."""
    n_components, n_powers = terms.densities.shape
    weights, n_padded = terms.gradients, terms.gradients.shape[1] // n_components
    n_slices = len(terms.slices)
    _multiply(terms.slices, segments, totals)
    # The last column is spare, and takes one over the number of patches in each slice.
    n_patches = 0.0
    for i in range(n_slices):
        count = 0.0
        for k in range(n_components):
            count += totals[i, np.uint64(k * n_padded + n_powers - 1)]
        totals[i, -1], n_patches = 1 / count, n_patches + count
    for k in range(n_components):
        # What a vector writes past its component's end, the next overwrites.
        for power in range(0, n_padded, width(totals)):
            j, place = k * n_padded + power, k * n_powers + power
            own, further = load(weights, (0, j)), load(weights, (1, j))
            one, constant = load(weights, (2, j)), load(weights, (3, j))
            whole = splat(0.0, totals)
            for i in range(n_slices):
                total = one * totals[i, np.uint64(k * n_padded + n_powers - 1)]
                total += own * load(totals, (i, j))
                total += further * load(totals, (i, j + n_powers // 2))
                store(gradients, (1 + i, place), total * totals[i, -1] + constant)
                whole += total
            store(gradients, (0, place), whole * (1 / n_patches) + constant)


@routine
def _write_block(
    block: Array, column: int, center: Array, n_blocks: int, row: Array
) -> None:
    power = splat(0.0, row)
    center, row = (
        center[column : column + len(block)],
        row[column : column + len(block)],
    )
    for j in range(0, len(block), width(row)):
        x = load(block, j)
        x = x / sqrt(maximum(x, 0.0 - x) + SOFTNESS) - load(center, j)
        store(block, j, x)
        power += x * x
    scale = 1 / np.sqrt(n_blocks * lane_sum(power) + _LEAST_POWER) if n_blocks else 1.0
    for j in range(0, len(block), width(row)):
        store(row, j, load(block, j) * scale)
