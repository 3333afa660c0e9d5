"""The small matrices of the Kalman filter, compiled.

They have a row and a column for each unit; those that are written are `padded`.

A frame's *swept* matrix Z is its predicted
covariance P, with the measurement variances R added, after Gauss-Jordan elimination of
the seen units s. With u the others and ``S = P[s, s] + R``,

    Z[s, s] = -inv(S),    Z[s, u] = inv(S) @ P[s, u],    Z[u, u] = Cov(x[u] | frame).

It holds all that both passes need, and is symmetric by construction. With the *scales*
D, which are R on s and one on u, the filtered covariance is ``D Z D`` plus R on s. So
nothing cancels however small R is, and no covariance of the state is ever inverted.

A unit is *open* if its scale is not zero. The others have no variance, and products
skip their rows.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.gaussian import LOG_2PI
from skdiffusion._core.runtime.compiled import helper, routine
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    if_above,
    lane_sum,
    load,
    splat,
    store,
)

_SETTLED = 1e-13  # a recursion that changes by a smaller share has reached its limit
_LEAST_PIVOT = 1e-15  # of a variance; what is left below this is rounding
_MOST_ROUNDS = 30  # of Jacobi's method, which takes fewer than ten


def padded(n_units: int) -> int:
    """Return the length of a row of whole SIMD vectors; partial stores are slow."""
    return -(-n_units // WIDTH) * WIDTH


@routine
def multiply(
    left: Array, right: Array, result: Array, rows: Array, terms: Array
) -> None:
    """Write ``left[rows][:, terms] @ right[terms]`` to those rows of `result`."""
    last = len(rows) - 1
    for row in range(0, len(rows), 4):
        # Four rows share each load; those past the end repeat the last.
        i, j = rows[row], rows[min(row + 1, last)]
        k, m = rows[min(row + 2, last)], rows[min(row + 3, last)]
        for column in range(0, right.shape[1], WIDTH):
            a = b = c = d = splat(0.0)
            for place in range(len(terms)):
                term = terms[np.uint64(place)]
                x = load(right, (term, column))
                a += left[i, term] * x
                b += left[j, term] * x
                c += left[k, term] * x
                d += left[m, term] * x
            store(result, (i, column), a)
            store(result, (j, column), b)
            store(result, (k, column), c)
            store(result, (m, column), d)


@helper
def combine(vectors: Array, row: int, matrices: Array, k: int, column: int) -> Lanes:
    """Return the entries of ``vectors[row] @ matrices[k]`` from `column` on."""
    n, place = matrices.shape[1], np.uint64(row)
    even = odd = splat(0.0)
    for i in range(0, n - 1, 2):
        even += vectors[place, np.uint64(i)] * load(matrices, (k, i, column))
        odd += vectors[place, np.uint64(i + 1)] * load(matrices, (k, i + 1, column))
    if n % 2:
        even += vectors[place, np.uint64(n - 1)] * load(matrices, (k, n - 1, column))
    return even + odd


@helper
def if_seen(frame: Lanes, seen: Lanes | float, other: Lanes | float) -> Lanes:
    """Choose by whether the entries of a frame are numbers or NaN."""
    return if_above(frame * frame, -1.0, seen, other)


@routine
def add_rows(matrix: Array, factor: float, result: Array, rows: Array) -> None:
    """Add ``factor * matrix[rows]`` to those rows of `result`."""
    for i in rows:
        for j in range(0, matrix.shape[1], WIDTH):
            store(result, (i, j), factor * load(matrix, (i, j)) + load(result, (i, j)))


@routine
def open_units(frame: Array, noise: Array, scales: Array, units: Array) -> int:
    """Write a frame's scales, list its open `units`, and return their number."""
    count = 0
    for i in range(len(frame)):
        scales[i] = 1.0 if np.isnan(frame[i]) else noise[i]
        units[count] = i
        count += scales[i] > 0
    return count


@routine
def filtered_covariance(
    swept: Array, frame: Array, scales: Array, units: Array, result: Array
) -> None:
    """Write the rows of the open `units`."""
    for i in units:
        for j in range(0, len(scales), WIDTH):
            store(result, (i, j), scales[i] * load(scales, (j,)) * load(swept, (i, j)))
        if not np.isnan(frame[i]):
            result[i, i] += scales[i]


@routine
def sweep(matrix: Array, frame: Array, noise: Array, scratch: Array) -> float:
    """Turn the lower triangle of P into Z; return the log density at the mean."""
    n, log_peak = len(frame), 0.0
    row, least = scratch[0], scratch[1]
    for i in range(n):
        for j in range(i):
            matrix[j, i] = matrix[i, j]
        least[i] = _LEAST_PIVOT * matrix[i, i]
    for k in range(n):
        if np.isnan(frame[k]):
            continue
        pivot = max(matrix[k, k], least[k]) + noise[k]
        root = 1 / np.sqrt(pivot)
        log_peak += np.log(root) - LOG_2PI / 2
        for j in range(0, n, WIDTH):
            store(row, (j,), root * load(matrix, (k, j)))
        for j in range(0, n, WIDTH):
            x = load(row, (j,))
            for i in range(n):
                store(matrix, (i, j), load(matrix, (i, j)) - row[np.uint64(i)] * x)
        for i in range(n):
            matrix[k, i] = matrix[i, k] = root * row[i]
        matrix[k, k] = -1 / pivot
    return log_peak


@routine
def square_root(covariance: Array, result: Array, matrix: Array, axes: Array) -> None:
    """Write the symmetric square root, which a singular matrix has too.

    Jacobi's rotations make a copy, in `matrix`, diagonal, and `axes` its eigenvectors.
    """
    n = len(covariance)
    for i in range(n):
        for j in range(n):
            matrix[i, j], axes[i, j], result[i, j] = covariance[i, j], i == j, 0.0
    for _ in range(_MOST_ROUNDS):
        is_diagonal = True
        for i in range(n):
            for j in range(i):
                a, b, both = matrix[i, i], matrix[j, j], matrix[i, j]
                if both**2 > _LEAST_PIVOT**2 * abs(a * b):
                    # The tangent of the smaller angle that leaves a zero at (i, j).
                    half, is_diagonal = (a - b) / 2, False
                    length = np.sqrt(half**2 + both**2)
                    tangent = both / (half + (length if half > 0 else -length))
                    cosine = 1 / np.sqrt(1 + tangent**2)
                    _rotate(axes, i, j, cosine, tangent * cosine)
                    _rotate(matrix, i, j, cosine, tangent * cosine)
                    for k in range(n):
                        matrix[k, i], matrix[k, j] = matrix[i, k], matrix[j, k]
                    matrix[i, i], matrix[j, j] = a + tangent * both, b - tangent * both
                    matrix[i, j] = matrix[j, i] = 0.0
        if is_diagonal:
            break
    for k in range(n):
        root = np.sqrt(max(matrix[k, k], 0.0))
        for i in range(n if root else 0):
            for j in range(n):
                result[i, j] += root * axes[k, i] * axes[k, j]


@helper
def _rotate(matrix: Array, i: int, j: int, cosine: float, sine: float) -> None:
    """Turn two rows in their plane."""
    for k in range(0, matrix.shape[1], WIDTH):
        x, y = load(matrix, (i, k)), load(matrix, (j, k))
        store(matrix, (i, k), cosine * x + sine * y)
        store(matrix, (j, k), cosine * y - sine * x)


@routine
def has_settled(new: Array, old: Array, units: Array) -> bool:
    """Tell whether two symmetric matrices agree but for rounding, on some units."""
    for i in units:
        for j in units:
            size = _SETTLED**2 * abs(new[i, i] * new[j, j])
            if not (new[i, j] - old[i, j]) ** 2 <= size:
                return False
    return True


@helper
def dot(left: Array, right: Array) -> float:
    """Return the inner product of two vectors."""
    total = splat(0.0)
    for j in range(0, len(left), WIDTH):
        total += load(left, (j,)) * load(right, (j,))
    return lane_sum(total)
