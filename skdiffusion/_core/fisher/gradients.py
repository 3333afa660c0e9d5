"""Fisher scores of any model (Jaakkola and Haussler, 1999).

A sequence of ``n`` frames is described by

    g = gradient of log p(sequence) / n
    scores = (sign(g) sqrt(|g|) - mean) / scale

The gradient is in the local coordinates of `_core.model`. Those are in units of the
model's noise, which stands in for whitening by the Fisher information. The root
(Perronnin, Sánchez and Mensink, 2010) keeps a few large entries from drowning the rest.
All sequences share one `scale`: unit length for each would leave a model of one
parameter nothing but a sign.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.model import HMM, require_possible
from skdiffusion._core.model import Model, Params, Statistics, scaled
from skdiffusion._core.numerics.optimise import flatten
from skdiffusion._core.sequences import Sequences, map_chunks

_WITHOUT_PRIOR = 2.0**70  # statistics times this drown the prior's part of a gradient
_LINEAR_BELOW = 1e-6  # the root's infinite slope at zero would magnify rounding
_NEGLIGIBLE = 1e-6  # a score, or a spread of scores, that rounding can account for
_BLOCK = 32  # sequences whose gradients are held at once


@dataclass(frozen=True)
class GradientScores:
    """How the roots of a model's gradients are normalised.

    Attributes
    ----------
    columns : ndarray of shape (n_scores,)
        The entries of the gradient that training has not found to be always zero, as
        those of frozen parameters and forbidden arcs are.
    mean : ndarray of shape (n_scores,)
    scale : float
        Gives the training sequences a mean squared length of one.
    """

    columns: Array
    mean: Array
    scale: float

    @classmethod
    def learn(
        cls, model: Model[Params], params: Params, data: Sequences, n_jobs: int | None
    ) -> Self:
        """Measure the training sequences, a block at a time."""

        def sums(part: Sequences) -> Array:
            total = np.zeros(1)
            for rows, roots in _roots(model, params, part, n_jobs):
                total = total + part.weights[rows] @ np.array([roots, roots**2])
            return total

        moments = np.sum(data.map_parts(sums), axis=0) / data.weights.sum()
        columns = np.flatnonzero(moments[1] > _NEGLIGIBLE**2)
        mean, square = moments[:, columns]
        variance, least = (square - mean**2).sum(), _NEGLIGIBLE**2 * (1 + square.sum())
        return cls(columns, mean, float(np.sqrt(variance)) if variance > least else 1.0)

    @property
    def n_scores(self) -> int:
        """The number of columns that `transform` gives."""
        return len(self.columns)

    def transform(
        self, model: Model[Params], params: Params, data: Sequences, n_jobs: int | None
    ) -> Array:
        """Return the scores, of shape (n_sequences, n_scores)."""
        scores = np.empty((len(data), self.n_scores))
        for rows, roots in _roots(model, params, data, n_jobs):
            scores[rows] = (roots[:, self.columns] - self.mean) / self.scale
        return scores


def likelihood_gradient(
    model: Model[Params], params: Params, statistics: Statistics
) -> Array:
    """Return the model's gradient as one vector, without the prior's part."""
    gradient = model.gradient(params, scaled(statistics, _WITHOUT_PRIOR))
    return flatten(gradient) / _WITHOUT_PRIOR


def sequence_gradients(model: Model[Params], params: Params, data: Sequences) -> Array:
    """Differentiate each sequence's log-likelihood; one row a sequence."""
    if isinstance(model, HMM):
        model = replace(model, hard=False)  # whatever trained it, it scores all paths
    gradients = []
    for index in np.arange(len(data))[:, None]:
        (sequence,) = model.chunks(replace(data.take(index), weights=np.ones(1)))
        # Monte Carlo noise is keyed by a sequence's place in X, which must not matter.
        ids = sequence.ids * model.is_exact(sequence)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            score, statistics = model.expect(params, replace(sequence, ids=ids), 0)
            require_possible(score, sequence)
            gradients.append(likelihood_gradient(model, params, statistics))
        if not np.isfinite(gradients[-1]).all():
            raise ValueError(
                f"The gradient of sequence {sequence.ids[0]} is not finite. Is it in "
                "the units of the training data?"
            )
    return np.array(gradients)


def _roots(
    model: Model[Params], params: Params, data: Sequences, n_jobs: int | None
) -> Iterator[tuple[Array, Array]]:
    """Yield blocks of rows, with the signed roots of their gradients per frame."""
    rows = np.split(np.arange(len(data)), range(_BLOCK, len(data), _BLOCK))
    blocks = [data.take(block) for block in rows]
    results = map_chunks(partial(sequence_gradients, model, params), blocks, n_jobs)
    for block, gradients in zip(rows, results, strict=True):
        gradients /= data.lengths[block, None]
        yield block, gradients / np.sqrt(np.abs(gradients) + _LINEAR_BELOW)
