"""Cutting patches from a sequence, and summing their gradients, compiled.

A *patch* is `n_taps` consecutive means of `dilation` frames. It becomes a *row*:

    n_features * n_taps   its shape: those means, less their own mean, over their size
    n_features            that mean
    1                     the logarithm of the size, a root mean square
    1                     a one

Each SIMD lane holds one patch. The means of a sequence's blocks are computed first,
so that a tap of `WIDTH` neighbouring patches is one load.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.products import add_rows, four_rows, multiply
from skdiffusion._core.runtime.compiled import kernel, routine
from skdiffusion._core.runtime.simd import (
    WIDTH,
    aligned,
    exp,
    load,
    maximum,
    splat,
    store,
    zeros,
)

SOFTNESS = 1e-6
"""Below this the signed root turns linear, and so does not magnify rounding errors."""

_LOG_NEGLIGIBLE = -100.0  # lesser odds would underflow in products, which is slow


class Grid(NamedTuple):
    """Where patches lie: one every `stride` frames, which divides `dilation`."""

    n_taps: int
    dilation: int
    stride: int


@kernel
def sample_rows(
    frames: Array, offsets: Array, grid: Grid, sequences: Array, places: Array
) -> Array:
    """Return the rows of chosen patches, as `_cut` leaves them."""
    n_features = frames.shape[1]
    tile = zeros(n_features * (grid.n_taps + 1) + 2)
    result, means = np.empty((len(places), len(tile))), np.empty((0, 0))
    for i in range(len(places)):
        s = sequences[i]
        if i == 0 or s != sequences[i - 1]:
            means = _block_means(frames[offsets[s] : offsets[s + 1]], grid)
        _cut(means, places[i], grid, tile)
        for r in range(len(tile)):
            result[i, r] = tile[r, 0]
    return result


@kernel
def write_scores(
    frames: Array,
    offsets: Array,
    grid: Grid,
    least_size: float,
    projection: Array,
    coefficients: Array,
    mixture: tuple[Array, Array, Array],
    slices: Array,
    result: Array,
) -> None:
    """Write the signed roots of each sequence's mean gradients, slice by slice.

    `projection` turns a row into a point. `coefficients`, of shape (n_components,
    2 * n_dims + 1), turn its values, its squares and a one into log densities. `slices`
    weighs the equal segments of a sequence, and `result` has the shape (n_sequences,
    n_slices, 2 * n_dims + 1, n_components).
    """
    (n_components, n_powers), n_segments = coefficients.shape, slices.shape[1]
    n_dims, zero = len(projection), np.int64(0)
    tile, powers, odds = (
        zeros(projection.shape[1]),
        zeros(n_powers),
        zeros(n_components),
    )
    posteriors = aligned(WIDTH, n_components)
    sums = aligned(n_segments, n_powers * n_components)
    segments = sums.reshape(n_segments, n_powers, n_components)
    totals = aligned(len(slices), sums.shape[1])
    by_slice = totals.reshape(len(slices), n_powers, n_components)
    store(powers, (n_powers - 1, 0), splat(1.0))
    for s in range(len(offsets) - 1):
        means = _block_means(frames[offsets[s] : offsets[s + 1]], grid)
        n_patches = -(-(offsets[s + 1] - offsets[s]) // grid.stride)
        _clear(sums)
        for first in range(0, n_patches, WIDTH):
            _cut(means, first, grid, tile)
            _divide_by_size(tile, len(means) * grid.n_taps, least_size)
            multiply(projection, tile, powers[:n_dims])
            for i in range(n_dims):
                x = load(powers, (i, 0))
                store(powers, (n_dims + i, 0), x * x)
            multiply(coefficients, powers, odds)
            _write_posteriors(odds, posteriors)
            # Add powers @ posteriors to each segment that these patches lie in.
            start, stop = zero, min(WIDTH, n_patches - first)
            while start < stop:
                segment, end = _segment(first + start, n_patches, n_segments), start + 1
                while (
                    end < stop
                    and _segment(first + end, n_patches, n_segments) == segment
                ):
                    end += 1
                for k in range(0, n_components, WIDTH):
                    for i in range(0, n_powers, 4):
                        part = four_rows(powers, i, zero, posteriors, k, start, end)
                        add_rows(segments[segment], i, k, part)
                start = end
        # totals = slices @ sums
        _clear(totals)
        for i in range(0, len(slices), 4):
            for j in range(0, sums.shape[1], WIDTH):
                add_rows(
                    totals, i, j, four_rows(slices, i, zero, sums, j, zero, n_segments)
                )
        for i in range(len(slices)):
            _to_gradient(by_slice[i], mixture)
        flat, gradients = result[s].ravel(), totals.ravel()
        for j in range(len(flat)):
            gradient = np.float32(gradients[j])
            flat[j] = gradient / np.sqrt(abs(gradient) + np.float32(SOFTNESS))


@routine
def _clear(matrix: Array) -> None:
    for i in range(len(matrix)):
        for j in range(0, matrix.shape[1], WIDTH):
            store(matrix, (i, j), splat(0.0))


@routine
def _segment(patch: int, n_patches: int, n_segments: int) -> int:
    """Return the segment that holds the middle of a patch's share of the sequence."""
    return int((2 * patch + 1) * n_segments / (2 * n_patches))


@kernel
def _block_means(frames: Array, grid: Grid) -> Array:
    """Average the blocks of all patches; the end frames go on for ever."""
    (n_frames, n_features), (n_taps, dilation, stride) = frames.shape, grid
    n_blocks = -(-n_frames // stride) + (n_taps - 1) * (dilation // stride)
    means, sums = np.empty((n_features, n_blocks)), np.empty(n_frames + 1)
    # The patches are centred on frames, and as far from one end as from the other.
    origin = (n_frames - 1) % stride // 2 - n_taps * dilation // 2
    for i in range(n_features):
        sums[0] = 0.0
        for t in range(n_frames):
            sums[t + 1] = sums[t] + frames[t, i]
        for block in range(n_blocks):
            start = origin + block * stride
            stop = start + dilation
            inside = (
                sums[min(max(stop, 0), n_frames)] - sums[min(max(start, 0), n_frames)]
            )
            before = (min(stop, 0) - min(start, 0)) * frames[0, i]
            after = (max(stop, n_frames) - max(start, n_frames)) * frames[-1, i]
            means[i, block] = (inside + before + after) * (1 / dilation)
    return means


@routine
def _cut(means: Array, first: int, grid: Grid, tile: Array) -> None:
    """Write `WIDTH` rows as columns, with the plain size and a shape not divided."""
    n_features, n_taps, hop = len(means), grid.n_taps, grid.dilation // grid.stride
    n_shape, energy = n_features * n_taps, splat(0.0)
    for i in range(n_features):
        mean = splat(0.0)
        for tap in range(n_taps):
            mean += load(means, (i, first + tap * hop))
        mean *= 1 / n_taps
        store(tile, (n_shape + i, 0), mean)
        for tap in range(n_taps):
            deviation = load(means, (i, first + tap * hop)) - mean
            store(tile, (i * n_taps + tap, 0), deviation)
            energy += deviation * deviation
    size = len(tile) - 2
    store(tile, (size, 0), energy * (1 / n_shape))
    for lane in range(WIDTH):
        tile[size, lane] = np.sqrt(tile[size, lane])
    store(tile, (size + 1, 0), splat(1.0))


@routine
def _divide_by_size(tile: Array, n_shape: int, least_size: float) -> None:
    size = len(tile) - 2
    inverse = 1 / (load(tile, (size, 0)) + least_size)
    for r in range(n_shape):
        store(tile, (r, 0), load(tile, (r, 0)) * inverse)
    for lane in range(WIDTH):
        tile[size, lane] = np.log(tile[size, lane] + least_size)


@routine
def _write_posteriors(logs: Array, posteriors: Array) -> None:
    """Take the softmax over the rows of `logs`, and write its transpose."""
    top, total = load(logs, (0, 0)), splat(0.0)
    for k in range(len(logs)):
        top = maximum(load(logs, (k, 0)), top)
    for k in range(len(logs)):
        odds = exp(maximum(load(logs, (k, 0)) - top, _LOG_NEGLIGIBLE))
        store(logs, (k, 0), odds)
        total += odds
    inverse = 1 / total
    for k in range(len(logs)):
        store(logs, (k, 0), load(logs, (k, 0)) * inverse)
        for lane in range(WIDTH):
            posteriors[lane, k] = logs[k, lane]


@routine
def _to_gradient(sums: Array, mixture: tuple[Array, Array, Array]) -> None:
    """Turn sufficient statistics into the mean gradient, in the Fisher metric.

    `mixture` has the weights' roots, the means and the inverse standard deviations. The
    gradient is for means, log standard deviations and logits, in that order.
    """
    roots, means, precisions = mixture
    n_dims, n_patches = len(means), 0.0
    for k in range(len(roots)):
        n_patches += sums[2 * n_dims, k]
    for k in range(0, len(roots), WIDTH):
        root, count = load(roots, k), load(sums, (2 * n_dims, k))
        unit = 1 / (n_patches * root)
        for i in range(n_dims):
            mean, precision = load(means, (i, k)), load(precisions, (i, k))
            values, squares = load(sums, (i, k)), load(sums, (n_dims + i, k))
            first = values - count * mean
            second = (squares - mean * (values + first)) * precision * precision - count
            store(sums, (i, k), first * precision * unit)
            store(sums, (n_dims + i, k), second * unit * 0.5**0.5)
        store(sums, (2 * n_dims, k), count * unit - root)
