"""Multinomial logistic regression that can go on learning without its old data.

A row ``x`` of the design has the class probabilities ``softmax(x @ coef + log share)``,
where ``share`` is each class's part of the data. So ``x @ coef`` is a log-likelihood
ratio. Every coefficient has a standard normal prior: the design's scale sets the
strength of the fit. ``targets``, of shape (n_rows, n_classes), holds the weight with
which each row was seen in each class.

The loss of earlier rows is kept as a parabola (Laplace's approximation). All classes
share its curvature, which is a matrix of low rank plus a diagonal.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from skdiffusion._core.arrays import Array

_RANK = 128
_BLOCK_ROWS = 512  # join the curvature at a time; the cost is cubic in this
_PSEUDO_COUNT = 0.5  # gives a share to a class that has no row yet
_TOL = 1e-7  # the relative gain at which to stop: all that a float32 design resolves


@dataclass(frozen=True)
class Logistic:
    """The coefficients, and what is remembered of the rows behind them.

    Attributes
    ----------
    coef : ndarray of shape (n_columns, n_classes)
    counts : ndarray of shape (n_classes,)
    factor : ndarray of shape (rank, n_columns)
    diagonal : ndarray of shape (n_columns,)
        The curvature is ``factor.T @ factor + diag(diagonal)``.
    """

    coef: Array
    counts: Array
    factor: Array
    diagonal: Array

    @classmethod
    def blank(cls, n_columns: int, n_classes: int) -> Self:
        """Return the model that has seen nothing."""
        coef, factor = np.zeros((n_columns, n_classes)), np.zeros((0, n_columns))
        return cls(coef, np.zeros(n_classes), factor, np.zeros(n_columns))

    def log_proba(self, design: Array) -> Array:
        """Return the log probability of each class for each row."""
        logits = design @ self.coef.astype(design.dtype)
        return np.asarray(log_softmax(logits + log_shares(self.counts), axis=1))

    def curvatures(self, design: Array, targets: Array) -> Array:
        """Return the second derivative of each row's loss, averaged over directions."""
        impurity = 1 - np.exp(2 * self.log_proba(design)).sum(axis=1)
        n_directions = max(len(self.counts) - 1, 1)
        return np.asarray(targets.sum(axis=1) * impurity.clip(0) / n_directions)

    def fitted(self, design: Array, targets: Array, past_weight: float = 1.0) -> Self:
        """Return the posterior mode. It cannot learn further: see `updated`."""
        counts = past_weight * self.counts + targets.sum(axis=0)
        weights = targets.sum(axis=1, keepdims=True)

        def loss(flat: Array) -> tuple[float, Array]:
            coef = flat.reshape(self.coef.shape)
            log_proba = replace(self, coef=coef, counts=counts).log_proba(design)
            errors = (weights * np.exp(log_proba) - targets).astype(design.dtype)
            # At the old mode, the slope of the old loss cancelled that of the prior.
            step = coef - self.coef
            pull = self.factor.T @ (self.factor @ step) + self.diagonal[:, None] * step
            past = np.vdot(step, pull / 2 - self.coef)
            value = flat @ flat / 2 + past_weight * past - np.vdot(targets, log_proba)
            slope = coef + past_weight * (pull - self.coef) + design.T @ errors
            return float(value), slope.ravel()

        best = minimize(loss, self.coef.ravel(), jac=True, method="L-BFGS-B", tol=_TOL)
        return replace(self, coef=best.x.reshape(self.coef.shape), counts=counts)

    def updated(self, design: Array, targets: Array, past_weight: float = 1.0) -> Self:
        """Return the posterior mode, with the new rows added to the curvature."""
        model = self.fitted(design, targets, past_weight)
        roots = np.sqrt(model.curvatures(design, targets))[:, None]
        factor = np.sqrt(past_weight) * self.factor
        diagonal = past_weight * self.diagonal
        for start in range(0, len(design), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            rows = np.vstack([factor, roots[block] * design[block]])
            rows = np.linalg.eigh(rows @ rows.T)[1].T @ rows  # from weak to strong
            factor = rows[-_RANK:]
            diagonal = diagonal + (rows[:-_RANK] ** 2).sum(axis=0)
        return replace(model, factor=factor.astype(design.dtype), diagonal=diagonal)


def log_shares(counts: Array) -> Array:
    """Return the logarithm of each class's share, which is never zero."""
    counts = counts + _PSEUDO_COUNT
    return np.asarray(np.log(counts / counts.sum()))
