"""The SIMD vectors and the products on them, against NumPy, at awkward sizes."""

import numba
import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal, norm

from skdiffusion._core.emissions.components import DiagonalComponents
from skdiffusion._core.numerics import algebra, gaussian, products
from skdiffusion._core.runtime import simd
from skdiffusion._core.runtime.simd import WIDTH

SIZES = [1, WIDTH - 1, WIDTH, 2 * WIDTH + 3]


@njit
def exponentials(x, result):
    for first in range(0, len(x), WIDTH):
        simd.store(result, first, simd.exp(simd.load(x, first)))


@njit
def square_root(covariance, work):
    algebra.square_root(covariance, work[0], work[1], work[2])


@njit
def there_and_back(source, starts, stops, tile, target):
    block = simd.zeros(np.int64(2 * WIDTH))
    simd.to_lanes(source, starts, stops[0] - starts[0], tile, np.int64(2), block)
    simd.from_lanes(tile, np.int64(2), target, starts, stops, block)


@pytest.mark.parametrize("n", [*SIZES, 1001])
def test_exp_has_14_digits_and_stores_stop_at_the_end(n):
    x, room = np.linspace(-700, 700, n), np.full(n + WIDTH, -1.0)
    exponentials(x, room[:n])
    assert_allclose(room[:n], np.exp(x), rtol=1e-13)
    assert (room[n:] == -1).all()


@njit
def elementary(x, results):
    for first in range(0, len(x), simd.width(x)):
        lanes = simd.load(x, first)
        simd.store(results, (0, first), simd.exp(lanes))
        simd.store(results, (1, first), simd.log(simd.load(results, (0, first))))
        simd.store(results, (2, first), simd.sqrt(simd.maximum(lanes, 0)))


@pytest.mark.parametrize(
    ("dtype", "limit", "error"), [(np.float64, 700, 1e-13), (np.float32, 80, 1e-6)]
)
def test_functions_in_each_precision(dtype, limit, error):
    x = (limit * np.linspace(-1, 1, 2001) ** 3).astype(dtype)
    results = np.empty((3, len(x)), dtype)
    elementary(x, results)
    assert_allclose(results[0], np.exp(x.astype(float)), rtol=error)
    assert_allclose(results[1], np.log(results[0].astype(float)), rtol=error)
    assert_array_equal(results[2], np.sqrt(x.clip(0)))


@njit
def in_single_precision(matrix, source, starts, rows, product, picked):
    n = simd.width(source)
    tile = simd.aligned(matrix.shape[1], n, np.float32)
    block = simd.zeros(2 * n, np.float32)
    simd.to_lanes(source, starts, len(tile), tile, np.int64(1), block)
    for i in range(len(matrix)):
        rows_from_i = products.four_rows(matrix, i, 0, tile, 0, 0, len(tile))
        simd.store(product, (i, 0), rows_from_i[0])
    simd.store(picked, 0, simd.pick(tile, simd.load(rows, 0)))
    return simd.lane_sum(simd.load(source, 0) + simd.splat(2, source))


def test_single_precision_has_twice_the_lanes():
    rng, n = np.random.default_rng(0), 2 * WIDTH
    matrix, source = rng.normal(size=(5, 37)), rng.random(n * 37, np.float32)
    rows, tile = rng.integers(37, size=n), source.reshape(n, 37).T
    product, picked = np.empty((5, n - 1), np.float32), np.empty(n, np.float32)
    total = in_single_precision(
        matrix, source, 37 * np.arange(n), rows.astype(np.float32), product, picked
    )
    assert_allclose(product, (matrix @ tile)[:, :-1], atol=1e-5)
    assert_array_equal(picked, tile[rows, np.arange(n)])
    assert_allclose(total, source[:n].sum() + 2 * n, rtol=1e-6)


@pytest.mark.parametrize("n_lanes", [1, 3, WIDTH])
@pytest.mark.parametrize("longest", SIZES)
def test_moving_into_lanes_and_back(n_lanes, longest):
    lengths = np.linspace(longest, 1, n_lanes).astype(np.int64)
    stops = (lengths + 1).cumsum() - 1  # one entry between runs belongs to no lane
    source, tile = np.arange(1.0, stops[-1] + 1), np.zeros((2 * longest, n_lanes))
    target, expected = np.zeros((2, len(source)))
    there_and_back(source, stops - lengths, stops, tile, target)
    for lane, (stop, length) in enumerate(zip(stops, lengths, strict=True)):
        own = slice(stop - length, stop)
        expected[own] = source[own]
        assert_array_equal(tile[: 2 * length : 2, lane], source[own])
    assert not tile[1::2].any()
    assert_array_equal(target, expected)


@pytest.mark.parametrize("n_rows", [1, 67, 130])
@pytest.mark.parametrize("width", SIZES)
def test_grams_and_gaussian_logs(n_rows, width):
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(n_rows, width)), rng.normal(size=(3, n_rows))
    expected = np.einsum("kt,ti,tj->kij", weights, rows, rows)
    assert_allclose(gaussian.grams(rows, weights), expected, atol=1e-12)

    n = (width + 1) // 2
    maps, peaks = rng.normal(size=(3, n, width)), rng.normal(size=3)
    maps[..., :n] = np.tril(maps[..., :n])
    result = np.empty((3, n_rows))
    products.gaussian_logs(maps, peaks, rows, result)
    assert_allclose(result, peaks[:, None] - ((maps @ rows.T) ** 2).sum(axis=1) / 2)


@pytest.mark.parametrize("n", [1, 3, 20])
def test_whiteners_and_expected_log_densities(n):
    rng = np.random.default_rng(0)
    roots, rows = rng.normal(size=(2, 3, n, 2 * n)), rng.normal(size=(7, n))
    covariances = roots @ roots.swapaxes(-1, -2)
    whiten, log_peak = gaussian.whitener(covariances)
    assert_allclose(whiten.swapaxes(-1, -2) @ whiten, np.linalg.inv(covariances))
    assert_allclose(np.triu(whiten, 1), 0, atol=1e-14)
    laws = [multivariate_normal(cov=each) for each in covariances.reshape(6, n, n)]
    assert_allclose(log_peak.ravel(), [law.logpdf(np.zeros(n)) for law in laws])
    total = gaussian.expected_log_density(covariances, rows.T @ rows, np.array(7.0))
    assert_allclose(total, sum(law.logpdf(rows).sum() for law in laws))


@pytest.mark.parametrize("missing", [0, 0.02, 0.5])
@pytest.mark.parametrize("n_frames", [1, WIDTH, 131])
@pytest.mark.parametrize("n", [*SIZES, 4, WIDTH // 2, WIDTH + 1])
def test_diagonal_gaussians_and_their_moments(n, n_frames, missing):
    rng = np.random.default_rng(0)
    center, scale = 1e3 * rng.normal(size=n), rng.uniform(0.1, 10, n)
    means, variances = rng.normal(size=(5, 1, n)), rng.uniform(0.5, 2, (5, 1, n))
    frames = center + scale * rng.normal(size=(n_frames, n))
    frames[rng.random(frames.shape) < missing] = np.nan
    x, is_missing = (frames - center) / scale, np.isnan(frames)
    blocks = means[:, 0, :, None], variances[:, 0, :, None, None]
    scored = DiagonalComponents(*blocks, center, scale)(frames)
    terms = norm.logpdf(x, means, np.sqrt(variances)) - np.log(scale)
    assert_allclose(scored.log_density, np.nansum(terms, axis=2), atol=1e-12)
    assert scored.has_missing == is_missing.any()

    shares, weights = rng.random((5, n_frames)), rng.normal(size=n_frames)
    values = np.where(is_missing, means, x)
    squares = values**2 + is_missing * variances
    powers = np.array([[squares, values], [values, np.ones(values.shape)]])
    expected = np.einsum("kt,t,abkti->kiab", shares, weights, powers)
    assert_allclose(scored.accumulate(shares, weights), expected, atol=1e-11)


@pytest.mark.parametrize("n_frames", SIZES)
def test_odds_are_relative_to_the_largest(n_frames):
    rng = np.random.default_rng(0)
    logs, shifts = rng.normal(size=(2, 3, n_frames)), rng.normal(size=(2, 3))
    sums, (log_sum, total) = logs + shifts[..., None], np.empty((2, 2, n_frames))
    products.to_odds(logs, shifts, log_sum, total)
    assert_allclose(log_sum, np.logaddexp.reduce(sums, axis=1), rtol=0, atol=1e-13)
    assert_allclose(logs, np.exp(sums - sums.max(axis=1)[:, None]), rtol=1e-12)
    assert_allclose(total, logs.sum(axis=1), rtol=1e-12)


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="`make test-bounds` runs it")
def test_the_bounds_checks_see_the_lanes():
    with pytest.raises(IndexError):
        exponentials(np.zeros(3 * WIDTH), np.zeros(WIDTH))


@njit
def numbered(n_rows, n_columns, dtype):
    """Return a view, of an array that nothing else keeps alive."""
    numbers = simd.empty(12, dtype)
    for i in range(12):
        numbers[i] = i
    return simd.reshaped(numbers, (n_rows, 2, n_columns))


def test_a_kernel_makes_and_reshapes_arrays_as_numpy_does():
    views = [numbered(n, 6 // n, np.float32) for n in (1, 2, 3, 6)]
    for n, view in zip((1, 2, 3, 6), views, strict=True):
        expected = np.arange(12, dtype=np.float32).reshape(n, 2, -1)
        np.testing.assert_array_equal(view, expected)
        assert (view.dtype, view.strides) == (expected.dtype, expected.strides)
        assert view.ctypes.data % 64 == 0
    with pytest.raises(ValueError, match="number of entries"):
        numbered(2, 4, np.float32)


def test_an_array_that_no_memory_holds_is_an_error():
    with pytest.raises(MemoryError):
        simd.aligned(2**29, 2**29)


@pytest.mark.parametrize("n", SIZES)
def test_square_roots_of_regular_and_singular_matrices(n):
    rng = np.random.default_rng(n)
    for rank in 0, n // 2, n:
        factor, work = rng.normal(size=(n, rank)), np.zeros((3, n, algebra.padded(n)))
        root = factor @ factor.T
        square_root(root @ root, work)
        # Rounding leaves a singular matrix eigenvalues of 1e-16, whose roots are 1e-8.
        assert_allclose(work[0, :, :n], root, atol=1e-7 * np.abs(root).max())
