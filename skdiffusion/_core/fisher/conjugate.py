"""The regression of `ridge` on any number of rows, by conjugate gradients.

With a column of ones in the scores X, whose weight is one, the coefficients solve

    (X.T @ diag(counts) @ X + diag(ridge / weights)) @ w = X.T @ diag(counts) @ targets

Products with X add over parts of the rows, so a step is one pass over the parts. The
same passes solve the system without each fold, for out-of-fold predictions. Vectors
have the shape (n_fits * n_targets, n_scores + 1), and the last fit has all rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.fisher.ridge import Ridge, Sample, whitener
from skdiffusion._core.runtime.threads import map_threads

N_FOLDS = 4
"""A row is in the fold ``block % N_FOLDS``."""

_TOLERANCE = 1e-3  # the last step's share of all that the objective has fallen by
_MOST_STEPS = 20  # keeps the time linear; an early stop acts as a larger ridge
_CHUNK_ROWS = 512  # of one product

Products = tuple[Array, Array]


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
    result = replace(start, coefficients=fit.copy(), intercepts=mean + constants[:, 0])
    return result, out_of_fold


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
