"""The matrix products that touch every frame, compiled.

They are thin, which BLAS does poorly, and each is fused here with the work before and
after it, so that a tile of frames stays in the first-level cache. Results have one row
a Gaussian and one column a frame.

Rows are multiplied four at a time, so that each SIMD vector that is loaded feeds four
independent sums, which stay in registers.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import helper, kernel
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    aligned,
    exp,
    if_above,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    to_lanes,
    zeros,
)

_BLOCK = 64  # frames in a tile of a sum over frames
_LOG_NEGLIGIBLE = -200.0  # lesser odds would underflow in products, which is slow
_LOG_NOTHING = -1e300  # minus infinity would give NaN when it is subtracted
_ROUNDING = 1e-17  # a weight below this share of the largest is lost in a sum


@helper
def four_rows(
    left: Array, row: int, skip: int, right: Array, column: int, start: int, stop: int
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Multiply four rows of `left`, from `skip` on, by `right`, over start:stop.

    Rows past the end repeat the last.
    """
    last = len(left) - 1
    i, j = np.uint64(row), np.uint64(min(row + 1, last))
    k, m = np.uint64(min(row + 2, last)), np.uint64(min(row + 3, last))
    a = b = c = d = splat(0.0, right)
    for term in range(start, stop):
        x, place = load(right, (term, column)), np.uint64(skip + term)
        a += left[i, place] * x
        b += left[j, place] * x
        c += left[k, place] * x
        d += left[m, place] * x
    return a, b, c, d


@helper
def multiply(matrix: Array, tile: Array, result: Array) -> None:
    """Write ``matrix @ tile``, for a tile that is one vector wide."""
    zero = np.int64(0)
    for i in range(0, len(matrix), 4):
        sums = four_rows(matrix, i, zero, tile, zero, zero, len(tile))
        for r in range(4):
            if i + r < len(matrix):
                store(result, (i + r, 0), sums[r])


@helper
def _transpose(
    frames: Array, first: int, tile: Array, scratch: tuple[Array, Array, Array]
) -> None:
    """Copy `WIDTH` frames into the columns of a tile; the last one fills it up."""
    flat, starts, block = scratch
    for lane in range(WIDTH):
        starts[lane] = min(first + lane, len(frames) - 1) * frames.shape[1]
    to_lanes(flat, starts, frames.shape[1], tile, np.int64(1), block)


@helper
def _powers(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return the second, first and zeroth power, or three zeros for NaN."""
    square = x * x
    return (
        maximum(square, 0.0),
        if_above(square, -1.0, x, 0.0),
        if_above(square, -1.0, 1.0, 0.0),
    )


@kernel
def diagonal_logs(
    coefficients: Array, totals: Array, units: Array, frames: Array, result: Array
) -> bool:
    """Weigh the powers of standardised frames; tell whether any entry is missing.

    `coefficients` hold those of all squares, then values, then ones. `totals` sum the
    last part, and stand for it in complete tiles. `units` are the centre and the
    inverse scale.
    """
    n, n_gaussians = frames.shape[1], len(result)
    tile, has_missing, zero = aligned(3 * n, WIDTH), False, np.int64(0)
    scratch = frames.ravel(), np.empty(WIDTH, np.int64), zeros(2 * WIDTH)
    for t in range(0, len(frames), WIDTH):
        _transpose(frames, t, tile, scratch)
        # Standardise the tile, and stack its squares, values and ones.
        n_seen = splat(0.0)
        for i in range(n):
            square, x, one = _powers((load(tile, (i, 0)) - units[0, i]) * units[1, i])
            store(tile, (i, 0), square)
            store(tile, (n + i, 0), x)
            store(tile, (2 * n + i, 0), one)
            n_seen += one
        # Where nothing is missing, the last third of the product is a constant.
        is_complete = lane_sum(n_seen) == n * WIDTH
        has_missing |= not is_complete
        n_terms = 2 * n if is_complete else 3 * n
        for k in range(0, n_gaussians, 4):
            sums = four_rows(coefficients, k, zero, tile, zero, zero, n_terms)
            for r in range(4):
                if k + r < n_gaussians:
                    store(result, (k + r, t), sums[r] + is_complete * totals[k + r])
    return has_missing


@kernel
def add_powers(weights: Array, units: Array, frames: Array, result: Array) -> None:
    """Add the weighted powers of `diagonal_logs`, as far as `result` has columns."""
    (n_frames, n), (n_gaussians, n_columns) = frames.shape, result.shape
    tile, zero = aligned(_BLOCK, (3 * n // WIDTH + 2) * WIDTH), np.int64(0)
    for t in range(0, n_frames, _BLOCK):
        size = min(_BLOCK, n_frames - t)
        # Lanes past the last feature spill over, and the next power overwrites them.
        for power in range(3):
            for i in range(0, n, WIDTH):
                center, inverse = load(units, (0, i)), load(units, (1, i))
                for row in range(size):
                    x = (load(frames, (t + row, i)) - center) * inverse
                    store(tile, (row, power * n + i), _powers(x)[power])
        # Sum over the frames of the tile: weights @ powers.
        for column in range(0, n_columns, WIDTH):
            for k in range(0, n_gaussians, 4):
                sums = four_rows(weights, k, t, tile, column, zero, size)
                add_rows(result, k, column, sums)


@helper
def add_rows(result: Array, row: int, column: int, sums: tuple[Lanes, ...]) -> None:
    """Add the result of `four_rows` to a matrix, as far as that has rows."""
    for r in range(4):
        if row + r < len(result):
            store(result, (row + r, column), load(result, (row + r, column)) + sums[r])


@kernel
def gaussian_logs(maps: Array, log_peak: Array, rows: Array, result: Array) -> None:
    """Write ``log_peak[k] - |maps[k] @ rows[t]|**2 / 2``.

    The first columns of a map are lower triangular, and the zeros are skipped.
    """
    n_gaussians, n, width = maps.shape
    flat = maps.reshape(n_gaussians * n, width)
    tile, zero = aligned(width, WIDTH), np.int64(0)
    scratch = rows.ravel(), np.empty(WIDTH, np.int64), zeros(2 * WIDTH)
    for t in range(0, len(rows), WIDTH):
        _transpose(rows, t, tile, scratch)
        for k in range(n_gaussians):
            total = splat(0.0)
            for i in range(0, n, 4):
                # Whiten four entries: by the triangle, and by the columns after it.
                near = four_rows(flat, k * n + i, zero, tile, zero, zero, min(i + 4, n))
                far = four_rows(flat, k * n + i, zero, tile, zero, n, width)
                for r in range(4):
                    if i + r < n:
                        total += (near[r] + far[r]) * (near[r] + far[r])
            store(result, (k, t), log_peak[k] - 0.5 * total)


@kernel
def add_grams(rows: Array, weights: Array, result: Array) -> None:
    """Add each row's outer product, weighted, to symmetric matrices."""
    (n_rows, width), zero = rows.shape, np.int64(0)
    tile = aligned(_BLOCK, -(-width // WIDTH) * WIDTH)
    weighted = aligned(_BLOCK, tile.shape[1])
    for k in range(len(result)):
        # Find the weight below which a row changes nothing.
        gram, largest, size = result[k], splat(0.0), 0
        for t in range(0, n_rows, WIDTH):
            weight = load(weights, (k, t))
            largest = maximum(maximum(weight, 0.0 - weight), largest)
        least = _ROUNDING * lane_sum(largest)
        for t in range(n_rows):
            # Pack the rows that count, NaN included, plain and weighted.
            if not abs(weights[k, t]) <= least:
                for i in range(0, width, WIDTH):
                    x = load(rows, (t, i))
                    store(tile, (size, i), x)
                    store(weighted, (size, i), weights[k, t] * x)
                size += 1
            # Multiply a full tile into the lower triangle.
            if size == _BLOCK or t == n_rows - 1:
                for i in range(0, width, 4):
                    for j in range(0, i + 1, WIDTH):
                        sums = four_rows(weighted.T, i, zero, tile, j, zero, size)
                        add_rows(gram, i, j, sums)
                size = 0
        # Mirror the triangle.
        for i in range(width):
            for j in range(i):
                gram[j, i] = gram[i, j]


@kernel
def to_odds(logs: Array, shifts: Array, top: Array, total: Array) -> None:
    """Replace `logs` by ``exp(logs + shifts - top)``, and write `top` and their total.

    `logs` has shape (n_groups, n_rows, n_frames), `shifts` one value for each row, and
    `top` is the largest sum of each group and frame.
    """
    n_groups, n_rows, n_frames = logs.shape
    for group in range(n_groups):
        for t in range(0, n_frames, WIDTH):
            high, both = splat(_LOG_NOTHING), splat(0.0)
            for row in range(n_rows):
                high = maximum(load(logs, (group, row, t)) + shifts[group, row], high)
            for row in range(n_rows):
                exponent = load(logs, (group, row, t)) + shifts[group, row] - high
                odds = exp(maximum(exponent, _LOG_NEGLIGIBLE))
                store(logs, (group, row, t), odds)
                both += odds
            store(top, (group, t), high)
            store(total, (group, t), both)
