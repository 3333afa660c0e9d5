"""Ridge regression on many more scores than there are sequences.

The scores come in groups, each with a weight. With a constant feature, the kernel of
two sequences is

    K[i, j] = 1 + sum_g weight[g] * scores[i, g] @ scores[j, g]

and the dual solution is ``H @ targets``, for ``H = inv(K + diag(ridge / counts))``. The
residuals of a block b of sequences, had it been left out, are
``inv(H[b, b]) @ dual[b]``. So held-out predictions are exact and free, and their
squared error chooses the weights and the ridge.

That takes a cubic time. For any number of rows, `solve` uses conjugate gradients. With
a column of ones in the scores X, whose weight is one, the coefficients solve

    (X.T @ diag(counts) @ X + diag(ridge / weights)) @ w = X.T @ diag(counts) @ targets

Products with X add over parts of the rows, so a step is one pass over the parts. The
same passes solve the system without each fold, for out-of-fold predictions. Vectors
have the shape (n_fits * n_targets, n_scores + 1), and the last fit has all rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.threads import map_threads, side_by_side

RIDGE = 0.03
"""Where the search starts, for group weights that sum to one."""
PRIOR_PRECISION = 1.0
"""The precision of the prior on each log weight, which few sequences hardly move."""

_N_EVALUATIONS = 6  # of the search; further ones gain nothing on new data
_FURTHEST = 5.0  # a log weight goes from its start
_LEAST_NOISE = 5e-5  # on a Gram matrix's diagonal; above the rounding of float32
_SPARE_ROWS = 32  # of memory, beside one for each target
_ENOUGH_ROWS = 50  # of a new target, for `Memory.rest` to hold them back in full
_N_POWERS = 4  # of a Gram matrix, that bring out its leading vectors

# The coefficients and the memory are most of a stored bank. Each has so many bytes, as
# far as its least and most bits allow. Twelve bits move a prediction by less than 1e-4.
# The memory only says in which directions an update must be careful, and what it
# leaves out is far more than two bits lose.
_COEFFICIENT_BITS = 1_000_000, 12, 24
_MEMORY_BITS = 750_000, 2, 8
_BLOCK_SIZE = 256  # columns that share a unit; the groups of scores differ in scale
_BYTE = 8

N_FOLDS = 4
"""A row is in the fold ``block % N_FOLDS``."""

_TOLERANCE = 1e-3  # the last step's share of all that the objective has fallen by
_MOST_STEPS = 20  # keeps the time linear; an early stop acts as a larger ridge
_CHUNK_ROWS = 512  # of one product

Products = tuple[Array, Array]


class Sample(NamedTuple):
    """Training rows.

    Attributes
    ----------
    scores : ndarray of shape (n, n_scores)
    targets : ndarray of shape (n, n_targets)
    counts : ndarray of shape (n,)
        How often each row counts.
    blocks : ndarray of shape (n,)
        Rows with the same number are held out together.
    """

    scores: Array
    targets: Array
    counts: Array
    blocks: Array


class Rows(NamedTuple):
    """Scores in float32, and the constant feature, which would cost them digits."""

    scores: Array
    constants: Array


class Coded(NamedTuple):
    """A table of floats, in a few bits an entry.

    An entry is ``(code - middle) * unit``, where the code is a whole number.

    Attributes
    ----------
    planes : ndarray of uint8, of shape (n_bits, n_rows, ceil(n_columns / 8))
        Each bit of the codes, from the lowest, packed along the rows.
    units : ndarray of shape (n_rows, n_blocks)
        Of each block of `block_size` consecutive columns.
    """

    planes: Array
    units: Array
    middle: float
    block_size: int
    n_columns: int

    @classmethod
    def of(cls, table: Array, n_bits: int, block_size: int = _BLOCK_SIZE) -> Self:
        """Round a table to evenly spaced levels."""
        n_rows, n_columns = table.shape
        starts = np.arange(0, n_columns, block_size)
        sizes, is_coarse = np.diff(starts, append=n_columns), n_bits < _BYTE
        # Few levels can spare none for zero, or for the largest entries.
        middle = 2.0 ** (n_bits - 1) - (0.5 if is_coarse else 1.0)
        planes = np.empty((n_bits, n_rows, -(-n_columns // _BYTE)), np.uint8)
        units = np.empty((n_rows, len(starts)), np.float32)

        def deviations(values: Array) -> Array:
            return np.sqrt(np.add.reduceat(values**2, starts) / sizes)

        for row, values in enumerate(each.astype(np.float64) for each in table):
            reach = np.maximum.reduceat(np.abs(values), starts)
            if is_coarse:  # about the best range for a Gaussian
                reach = np.minimum(reach, (1 + n_bits) / 2 * deviations(values))
            units[row] = reach / middle
            levels = values / np.where(units[row] > 0, units[row], 1).repeat(sizes)
            codes = np.rint(levels + middle).clip(0, 2 * middle).astype(np.int32)
            if is_coarse:  # or a table would shrink each time that it is coded again
                units[row] = deviations(values) / deviations(codes - middle)
            for bit in range(n_bits):
                planes[bit, row] = np.packbits(codes & (1 << bit) > 0)
        return cls(planes, units, middle, block_size, n_columns)

    def alike(self, table: Array) -> Self:
        """Round another table as finely as this one."""
        return self.of(table, len(self.planes), self.block_size)

    def table(self) -> Array:
        """Return the entries, in float32."""
        table = np.full((len(self.units), self.n_columns), -self.middle, np.float32)
        for bit, plane in enumerate(self.planes):
            table += np.unpackbits(plane, 1, self.n_columns) * np.float32(2**bit)
        return table * self.units.repeat(self.block_size, axis=1)[:, : self.n_columns]


class Memory(NamedTuple):
    """The curvature of the squared error on past rows, in little room.

    Attributes
    ----------
    scores, constants : Coded of shape (n_rows, n_scores), ndarray of shape (n_rows,)
        `Rows` that are the past's leading singular vectors times their values.
    rest : float
        The curvature that all other singular vectors give in a new row's direction.
    """

    scores: Coded
    constants: Array
    rest: float

    @classmethod
    def empty(cls, n_rows: int, n_scores: int) -> Self:
        """Return the memory of nothing, with the bits that so many rows can have."""
        n_bits = _n_bits(n_rows * n_scores, *_MEMORY_BITS)
        block_size = n_scores if n_bits == _BYTE else _BLOCK_SIZE
        return cls(
            Coded.of(np.zeros((0, n_scores)), n_bits, block_size), np.zeros(0), 0
        )

    def of(
        self, rows: Rows, kernel: Array, counts: Array, n_rows: int, rest: float
    ) -> Self:
        """Compress other rows to at most `n_rows`; `kernel` is their Gram matrix."""
        roots, n = np.sqrt(counts), len(counts)
        kernel = kernel * np.outer(roots, roots)
        values, vectors = _leading(kernel, n_rows)
        if n > n_rows:
            # Each row's Rayleigh quotient under the other rows, on average. It comes
            # from the matrix less these vectors, by its diagonal and its squared norm.
            diagonal = np.diag(kernel) - vectors**2 @ values
            overlap = np.vdot(kernel, kernel) - values @ values - diagonal @ diagonal
            rest += float(max(overlap, 0) / max(diagonal.sum(), _LEAST_NOISE))
        mixes = vectors.T * roots
        scores = self.scores.alike(mixes.astype(np.float32) @ rows.scores)
        return type(self)(scores, mixes @ rows.constants, rest)

    def rows(self, weight: float = 1.0) -> Rows:
        """Return rows that stand for the past, if that counts `weight` times."""
        root = weight**0.5
        return Rows(np.float32(root) * self.scores.table(), root * self.constants)


@dataclass(frozen=True, eq=False)
class Ridge:
    """A linear map, with enough memory of its data to learn from more.

    Attributes
    ----------
    sizes, weights : ndarray of shape (n_groups,)
        The number of scores in each group, and its weight in the kernel.
    coded : Coded of shape (n_targets, n_scores)
        The coefficients.
    intercepts : ndarray of shape (n_targets,)
    """

    sizes: Array
    weights: Array
    ridge: float
    coded: Coded
    intercepts: Array
    memory: Memory

    @classmethod
    def start(cls, sizes: Array, weights: Array, ridge: float, mean: Array) -> Self:
        """Return the map that has seen no data, and always gives `mean`."""
        zeros = np.zeros((len(mean), sizes.sum()), np.float32)
        coded = Coded.of(zeros, _n_bits(zeros.size, *_COEFFICIENT_BITS))
        memory = Memory.empty(len(mean) + _SPARE_ROWS, int(sizes.sum()))
        return cls(sizes, weights, ridge, coded, mean, memory)

    @property
    def coefficients(self) -> Array:
        """A row of float32 for each target."""
        return self.coded.table()

    def with_map(self, coefficients: Array, intercepts: Array) -> Self:
        """Return the ridge with other coefficients, which are rounded."""
        coded = self.coded.alike(coefficients)
        return replace(self, coded=coded, intercepts=intercepts)

    def predict(self, scores: Array) -> Array:
        """Return the targets; float64 keeps a row's place in the batch from showing."""
        return scores @ self._transposed + self.intercepts

    def updated(
        self,
        sample: Sample,
        past_weight: float = 1.0,
        n_jobs: int | None = 1,
        grams: Array | None = None,
    ) -> tuple[Self, Array]:
        """Learn from more rows; also predict each with its block held out.

        The change of the coefficients is a ridge regression of the new rows' residuals,
        and of zero for the rows of the memory. While that holds all past rows, the
        result is that of one fit on all. A first fit may be given the sample's `grams`.
        """
        n, past = len(sample.scores), self.memory.rows(past_weight)
        rows = _stacked(Rows(sample.scores, np.ones(n)), past)
        counts = np.append(sample.counts, np.ones(len(past.scores)))
        kernel, rest = self._kernel(rows, n_jobs, grams), past_weight * self.memory.rest

        def solved() -> tuple[Any, Array]:
            restraint = np.append(self._restraint(sample), np.ones(len(past.scores)))
            white = whitener(kernel, (self.ridge + rest * restraint) / counts)
            coefficients = self.coefficients
            predicted = sample.scores @ coefficients.T + self.intercepts
            dual = white.T @ (white[:, :n] @ (sample.targets - predicted))
            change = dual.T.astype(np.float32) @ rows.scores
            change *= np.repeat(self.weights, self.sizes)
            intercepts = self.intercepts + rows.constants @ dual
            errors = _block_inverse(white, sample.blocks) @ dual[:n]
            return self.with_map(coefficients + change, intercepts), errors

        remembered = partial(self.memory.of, rows, kernel, counts, self._n_rows, rest)
        solution, memory = side_by_side(solved, remembered, n_jobs)
        result, errors = solution
        return replace(result, memory=memory), sample.targets - errors

    def sketched(self, sample: Sample, total: float, n_jobs: int | None = 1) -> Self:
        """Estimate the memory of rows that count `total`, from a sample of them."""
        rows = Rows(sample.scores, np.ones(len(sample.scores)))
        counts = sample.counts * total / sample.counts.sum()
        kernel = self._kernel(rows, n_jobs)
        memory = self.memory.of(rows, kernel, counts, self._n_rows, 0.0)
        return replace(self, memory=memory)

    @property
    def _n_rows(self) -> int:
        return len(self.intercepts) + _SPARE_ROWS

    @cached_property
    def _transposed(self) -> Array:
        return self.coefficients.astype(np.float64).T

    def _restraint(self, sample: Sample) -> Array:
        """Return the share of `Memory.rest` that holds back each row.

        That curvature was measured on rows like the past ones. In full, it would keep
        the map from fitting a target that it first meets in a few rows.
        """
        is_new = ~self.coded.units.any(axis=1)
        sizes = sample.counts @ sample.targets
        relief = is_new * np.maximum(1 - sizes / _ENOUGH_ROWS, 0)
        return 1 - sample.targets @ relief

    def _kernel(
        self, rows: Rows, n_jobs: int | None, grams: Array | None = None
    ) -> Array:
        kernel = np.outer(rows.constants, rows.constants)
        each = grams_of(rows.scores, self.sizes, n_jobs) if grams is None else grams
        for weight, gram in zip(self.weights, each, strict=True):
            kernel += weight * gram
        return kernel


def choose(sample: Sample, kernels: Array) -> tuple[Array, float]:
    """Return the weights, which sum to one, and the ridge that predict best."""
    start = np.append(np.full(len(kernels), 1 / len(kernels)), RIDGE)
    steps = minimize(
        lambda steps: search_objective(steps, start, kernels, sample),
        np.zeros(len(start)),
        jac=True,
        method="L-BFGS-B",
        bounds=[(-_FURTHEST, None)] * len(kernels) + [(-_FURTHEST, _FURTHEST)],
        options={"maxfun": _N_EVALUATIONS, "maxiter": _N_EVALUATIONS},
    ).x
    # Rounded, the choice does not follow the last digits of the scores.
    best = start * np.exp(np.round(steps, 1))
    return best[:-1] / best[:-1].sum(), float(best[-1] / best[:-1].sum())


def search_objective(
    steps: Array, start: Array, kernels: Array, sample: Sample
) -> tuple[float, Array]:
    """Return ``n/2 log(held-out squared error) + p/2 |steps|^2``, and its gradient.

    The groups' weights and then the ridge are ``start * exp(steps)``, and p is
    `PRIOR_PRECISION`.
    """
    values, counts = start * np.exp(steps), sample.counts
    white = whitener(np.tensordot(values[:-1], kernels, 1) + 1, values[-1] / counts)
    inverse = white.T @ white
    dual = inverse @ (sample.targets - counts @ sample.targets / counts.sum())
    solver = _block_inverse(white, sample.blocks)
    errors = solver @ dual
    weighted = counts[:, None] * errors
    total, n = float((weighted * errors).sum()) + 1e-12, len(counts)
    # A change dK of the kernel changes H by -H dK H, in `dual` and in each H[b, b].
    back = solver @ weighted
    i, j = np.repeat(np.arange(n), np.diff(solver.indptr)), solver.indices
    products = np.einsum("ij,ij->i", back[i], errors[j])
    within = sparse.csr_array((products, j, solver.indptr), shape=(n, n))
    slope = inverse @ (within @ inverse - back @ dual.T) * (n / total)
    gradient = np.append(np.tensordot(kernels, slope, 2), np.diag(slope) @ (1 / counts))
    value = n / 2 * np.log(total) + PRIOR_PRECISION / 2 * steps @ steps
    return value, gradient * values + PRIOR_PRECISION * steps


def solve(
    start: Ridge,
    map_parts: Callable[[Callable[[Sample], Products]], Iterable[Products]],
    n_jobs: int | None = 1,
) -> tuple[Ridge, Array]:
    """Fit a `sketched` ridge; also predict each row out of fold.

    `map_parts` applies a function to each part, in the order of the predictions.
    """
    mean = start.intercepts
    weights = np.append(np.repeat(start.weights, start.sizes), 1).astype(np.float32)
    past = start.memory.rows()
    rows = np.hstack([past.scores, past.constants[:, None]], dtype=np.float32)
    kernel = (rows * weights @ rows.T).astype(np.float64)
    # The memory is the preconditioner, inverted by Woodbury's identity, and all other
    # directions get its least eigenvalue. A larger memory would save steps, but damp
    # the directions of a held-out subject, whose fold then converges slowly.
    white = whitener(kernel, start.ridge + np.diag(kernel).min()).astype(np.float32)
    rows = white @ rows

    def one_pass(direction: Array | None) -> Products:
        return _total(map_parts(partial(_products, direction, mean, n_jobs)))

    residual, targets = one_pass(None)
    solution, direction = np.zeros_like(residual), np.zeros_like(residual)
    out_of_fold, last, fallen = mean + np.zeros(targets.shape), np.inf, 0.0
    for _ in range(_MOST_STEPS):
        descent = weights * (residual - residual * weights @ rows.T @ rows)
        size = float(np.vdot(residual, descent))
        if size <= 0:
            break
        direction = descent + size / last * direction
        product, predicted = one_pass(direction)
        product += start.ridge / weights * direction
        step = size / float(np.vdot(direction, product))
        solution += step * direction
        residual -= step * product
        out_of_fold, last = out_of_fold + step * predicted, size
        fallen += step * size
        if step * size <= _TOLERANCE * fallen:
            break
    fit, constants = np.hsplit(solution[-len(mean) :], [-1])
    return start.with_map(fit, mean + constants[:, 0]), out_of_fold


def _products(
    direction: Array | None, mean: Array, n_jobs: int | None, part: Sample
) -> Products:
    """Return ``X.T @ diag(counts) @ values`` for each fit, and the held-out values.

    The values are ``X @ direction.T`` or, without a direction, the centred targets.
    """

    def of_chunk(first: int) -> Products:
        scores, targets, counts, blocks = (x[first:][:_CHUNK_ROWS] for x in part)
        if direction is None:
            values = np.tile(targets - mean, N_FOLDS + 1)
        else:
            values = scores @ direction[:, :-1].T + direction[:, -1]
        values = values.reshape(len(scores), N_FOLDS + 1, -1)
        is_out = blocks[:, None] % N_FOLDS == np.arange(N_FOLDS + 1)
        seen = (values * (counts[:, None] * ~is_out)[..., None]).astype(np.float32)
        seen = seen.reshape(len(scores), -1).T
        return np.column_stack([seen @ scores, seen.sum(axis=1)]), values[is_out]

    return _total(
        map_threads(of_chunk, range(0, len(part.scores), _CHUNK_ROWS), n_jobs)
    )


def _total(parts: Iterable[Products]) -> Products:
    """Add up the products as they come, and stack the values."""
    total, values = np.zeros((), np.float32), []
    for product, own in parts:
        total = total + product
        values.append(own)
    return total, np.vstack(values)


def _n_bits(n_entries: int, n_bytes: int, least: int, most: int) -> int:
    return min(max(_BYTE * n_bytes // n_entries, least), most)


def _stacked(first: Rows, second: Rows) -> Rows:
    if len(second.scores) == 0:  # the scores may be too large to copy
        return first
    return Rows(*map(np.concatenate, zip(first, second, strict=True)))


def grams_of(scores: Array, sizes: Array, n_jobs: int | None) -> Iterator[Array]:
    """Yield the Gram matrix of each group of columns."""
    groups = np.split(scores, np.cumsum(sizes)[:-1], axis=1)
    return map_threads(lambda group: group @ group.T, groups, n_jobs)


def _leading(matrix: Array, n_vectors: int) -> tuple[Array, Array]:
    """Return the largest eigenvalues and their vectors, by subspace iteration."""
    shape = len(matrix), min(n_vectors + _SPARE_ROWS, len(matrix))
    basis = np.random.default_rng(0).standard_normal(shape)
    for _ in range(_N_POWERS):
        basis = np.linalg.qr(matrix @ basis)[0]
    values, vectors = np.linalg.eigh(basis.T @ matrix @ basis)
    return values[-n_vectors:], basis @ vectors[:, -n_vectors:]


def whitener(kernel: Array, noise: Array | float) -> Array:
    """Return the triangle W for which ``W.T @ W`` inverts a kernel plus a diagonal."""
    matrix = kernel.copy()
    matrix.flat[:: len(matrix) + 1] += np.maximum(noise, _LEAST_NOISE * np.diag(kernel))
    # The transposes give LAPACK its order of the entries, and so save two copies.
    factor = cholesky(matrix.T, overwrite_a=True)
    invert = lapack.get_lapack_funcs("trtri", (factor,))
    return np.asarray(invert(factor, overwrite_c=True)[0].T)


def dual_without(white: Array, dual: Array, block: Array) -> Array:
    """Return the dual solution had some rows been left out, given the `whitener`."""
    columns = white[:, block]
    residuals = np.linalg.solve(columns.T @ columns, dual[block])
    return np.asarray(dual - white.T @ (columns @ residuals))


def _block_inverse(white: Array, blocks: Array) -> sparse.csr_array:
    """Invert each block's square of ``white.T @ white``, and drop all between them."""
    _, which, sizes = np.unique(blocks, return_inverse=True, return_counts=True)
    order, rows, columns, values = np.argsort(which, kind="stable"), [], [], []
    for size in np.unique(sizes):
        members = order[sizes[which[order]] == size].reshape(-1, size)
        i, j = np.broadcast_arrays(members[:, :, None], members[:, None, :])
        rows.append(i.ravel())
        columns.append(j.ravel())
        vectors = white.T[members]
        values.append(np.linalg.inv(vectors @ vectors.swapaxes(1, 2)).ravel())
    places = np.concatenate(rows), np.concatenate(columns)
    return sparse.csr_array((np.concatenate(values), places), shape=2 * blocks.shape)
