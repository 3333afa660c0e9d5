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
    exp_in_range,
    if_above,
    lane_sum,
    load,
    log,
    maximum,
    prefetch,
    reshaped,
    splat,
    store,
    transpose,
    zeros,
)

_BLOCK = 64  # frames in a tile of a sum over frames
_AHEAD = 64  # frames; so far on, memory is fetched while the arithmetic runs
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
def _to_tile(
    frames: Array, first: int, center: Array, block: Array, tile: Array
) -> None:
    """Copy `WIDTH` frames, less the centre, into the lanes of a tile's first rows.

    The tile has `WIDTH` rows to spare, and `block` is room for that many.
    """
    n, flat = frames.shape[1], reshaped(frames, frames.size)
    if n == 1:
        store(tile, (0, 0), load(flat, first) - center[0])
        return
    for i in range(0, n, WIDTH):
        origin = load(center, i)
        for lane in range(WIDTH):
            place = min(first + lane, len(frames) - 1) * n + i
            store(block, (lane, 0), load(flat, place) - origin)
        transpose(block, tile[i:])


@helper
def _four_distances(
    slopes: Array, offsets: Array, row: int, tile: Array
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Sum the squares of ``slope * x - offset`` over a tile, for four Gaussians."""
    last = len(slopes) - 1
    i, j = np.uint64(row), np.uint64(min(row + 1, last))
    k, m = np.uint64(min(row + 2, last)), np.uint64(min(row + 3, last))
    a = b = c = d = splat(0.0)
    for feature in range(slopes.shape[1]):
        x, place = load(tile, (feature, 0)), np.uint64(feature)
        p = slopes[i, place] * x - offsets[i, place]
        q = slopes[j, place] * x - offsets[j, place]
        r = slopes[k, place] * x - offsets[k, place]
        s = slopes[m, place] * x - offsets[m, place]
        a, b, c, d = a + p * p, b + q * q, c + r * r, d + s * s
    return a, b, c, d


@kernel
def diagonal_logs(
    peaks: Array,
    slopes: Array,
    offsets: Array,
    center: Array,
    frames: Array,
    result: Array,
) -> bool:
    """Sum ``peak - (slope * (x - center) - offset)**2`` over the entries that are seen.

    The first three have a row for each Gaussian. Tells whether any entry is missing.
    """
    (n_gaussians, n), flat = peaks.shape, reshaped(frames, frames.size)
    tile, block = aligned(n + WIDTH, WIDTH), aligned(WIDTH, WIDTH)
    log_peak, has_missing = aligned(n_gaussians, 1), False
    for k in range(n_gaussians):
        log_peak[k, 0] = 0.0
        for i in range(n):
            log_peak[k, 0] += peaks[k, i]
    for t in range(0, len(frames), WIDTH):
        for i in range(n):
            prefetch(flat, min((t + _AHEAD) * n + i * WIDTH, len(flat) - 1))
        _to_tile(frames, t, center, block, tile)
        ahead, is_complete = min(t + _AHEAD, len(frames) - 1), True
        for k in range(0, n_gaussians, 4):
            sums = _four_distances(slopes, offsets, k, tile)
            if k == 0 and np.isnan(lane_sum(sums[0])):
                has_missing, is_complete = True, False
                break
            for r in range(4):
                if k + r < n_gaussians:
                    prefetch(result, (k + r, ahead))
                    store(result, (k + r, t), log_peak[k + r, 0] - sums[r])
        # A missing entry has shown as NaN. Do the tile again, term by term.
        for k in range(0 if is_complete else n_gaussians):
            total = splat(0.0)
            for i in range(n):
                x = load(tile, (i, 0))
                z = slopes[k, i] * x - offsets[k, i]
                total += _if_seen(x, peaks[k, i] - z * z)
            store(result, (k, t), total)
    return has_missing


@helper
def _if_seen(x: Lanes, value: Lanes) -> Lanes:
    """Return the value, or zero where x is NaN, which alone fails this comparison."""
    return if_above(x * x, -1.0, value, 0.0)


@kernel
def add_powers(
    shares: Array,
    weights: Array,
    center: Array,
    scale: Array,
    frames: Array,
    result: Array,
) -> None:
    """Add ``shares[k, t] * weights[t]`` times the powers of each standardised frame.

    `result` has shape (n_gaussians, n_powers, more than n_features): for the values,
    the squares and, if there is room, ones for the entries that are seen. After the
    values comes a one for every frame.
    """
    (n_frames, n), (n_gaussians, n_powers, stride) = frames.shape, result.shape
    sums = reshaped(result, (n_gaussians, n_powers * stride))
    n_vectors = sums.shape[1] // WIDTH + 2
    tile = reshaped(zeros(_BLOCK * n_vectors), (_BLOCK, n_vectors * WIDTH))
    flat = reshaped(frames, frames.size)
    for t in range(0, n_frames, _BLOCK):
        size = min(_BLOCK, n_frames - t)
        # Lanes past the last feature spill over, and the next power overwrites them.
        for i in range((n - 1) // WIDTH * WIDTH, -1, -WIDTH):
            origin, inverse = load(center, i), 1.0 / load(scale, i)
            for row in range(size):
                prefetch(flat, min((t + row + _AHEAD) * n + i, len(flat) - 1))
                x = (load(frames, (t + row, i)) - origin) * inverse
                weight = weights[np.uint64(t + row)]
                store(tile, (row, i), _if_seen(x, weight * x))
                store(tile, (row, stride + i), _if_seen(x, weight * x * x))
                if n_powers > 2:
                    store(tile, (row, 2 * stride + i), _if_seen(x, splat(weight)))
                tile[row, n] = weight
        # Sum over the frames of the tile: shares @ powers.
        for k in range(0, n_gaussians, 4):
            for column in range(0, sums.shape[1], WIDTH):
                part = four_rows(shares, k, t, tile, column, 0, size)
                add_rows(sums, k, column, part)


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
    flat = reshaped(maps, (n_gaussians * n, width))
    tile, block = aligned(width + WIDTH, WIDTH), aligned(WIDTH, WIDTH)
    origin = reshaped(zeros(width), width * WIDTH)
    for t in range(0, len(rows), WIDTH):
        _to_tile(rows, t, origin, block, tile)
        for k in range(n_gaussians):
            total = splat(0.0)
            for i in range(0, n, 4):
                # Whiten four entries: by the triangle, and by the columns after it.
                near = four_rows(flat, k * n + i, 0, tile, 0, 0, min(i + 4, n))
                far = four_rows(flat, k * n + i, 0, tile, 0, n, width)
                for r in range(4):
                    if i + r < n:
                        total += (near[r] + far[r]) * (near[r] + far[r])
            store(result, (k, t), log_peak[k] - 0.5 * total)


@kernel
def add_grams(rows: Array, weights: Array, result: Array) -> None:
    """Add each row's outer product, weighted, to symmetric matrices."""
    n_rows, width = rows.shape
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
                        sums = four_rows(weighted.T, i, 0, tile, j, 0, size)
                        add_rows(gram, i, j, sums)
                size = 0
        # Mirror the triangle.
        for i in range(width):
            for j in range(i):
                gram[j, i] = gram[i, j]


@kernel
def to_odds(logs: Array, shifts: Array, log_sum: Array, total: Array) -> None:
    """Replace `logs` by ``exp(logs + shifts)``, over the largest of its group.

    `logs` has shape (n_groups, n_rows, n_frames), and `shifts` one value for each row.
    `total` gets the sum of the odds, and `log_sum` that of the exponentials, in logs.
    """
    n_groups, n_rows, n_frames = logs.shape
    for group in range(n_groups):
        coming = splat(_LOG_NOTHING)
        for row in range(n_rows):
            coming = maximum(load(logs, (group, row, 0)) + shifts[group, row], coming)
        for t in range(0, n_frames, WIDTH):
            # The next tile's largest is found while this one's exponentials are busy.
            high, coming, both = coming, splat(_LOG_NOTHING), splat(0.0)
            after, ahead = min(t + WIDTH, n_frames - 1), min(t + _AHEAD, n_frames - 1)
            for row in range(n_rows):
                prefetch(logs, (group, row, ahead))
                shift = shifts[group, row]
                coming = maximum(load(logs, (group, row, after)) + shift, coming)
                exponent = load(logs, (group, row, t)) + shift - high
                odds = exp_in_range(maximum(exponent, _LOG_NEGLIGIBLE))
                store(logs, (group, row, t), odds)
                both += odds
            store(log_sum, (group, t), high + log(both))
            store(total, (group, t), both)
