"""Tables of probabilities, and how they are learned under a Dirichlet prior.

A table is any array whose last axis sums to one: an HMM's transitions, a mixture's
weights, the probabilities of symbols. Its sufficient statistics are expected counts of
the same shape.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.ties import UNTIED, Tie
from skdiffusion._core.runtime.compiled import kernel

_LEAST = 1e-300  # a warm start may bring zeros from a fit without a prior


def log(probabilities: Array) -> Array:
    """Take logarithms, where minus infinity is the right answer for zero."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def normalise(counts: Array) -> Array:
    """Scale the last axis to sum to one."""
    return counts / counts.sum(axis=-1, keepdims=True)


def choose(probabilities: Array, rng: np.random.Generator) -> Array:
    """Draw one index from each row."""
    cumulated = probabilities.cumsum(axis=1)
    thresholds = rng.random((len(cumulated), 1)) * cumulated[:, -1:]
    return (cumulated <= thresholds).sum(axis=1)


def indicators(labels: Array, n_labels: int) -> Array:
    """Return the boolean matrix with one row a label and one column an item."""
    return labels == np.arange(n_labels)[:, None]


@dataclass(frozen=True)
class Table:
    """How a table is learned: each allowed entry gets `alpha` pseudo-counts.

    Where the table's rows are copies under a `tie`, `allowed`, the counts and the steps
    are those of one copy.
    """

    allowed: Array
    alpha: float
    frozen: bool = False
    tie: Tie = UNTIED

    def maximise(self, table: Array, counts: Array) -> Array:
        """Return the posterior mode. A row without any count stays as it is."""
        if self._is_fixed:
            return self.tie.equalised(table)
        counts, mode = (counts + self.alpha) * self._mask, self.tie.first(table).copy()
        totals = counts.sum(axis=-1, keepdims=True)
        return self.tie.repeated(np.divide(counts, totals, out=mode, where=totals > 0))

    def log_prior(self, table: Array) -> float:
        """Return the log probability of the pseudo-counts."""
        if self._is_fixed:
            return 0.0
        logs = np.log(np.maximum(self.tie.first(table), _LEAST))
        return self.alpha * float(np.vdot(self._mask, logs))

    def gradient(self, table: Array, counts: Array) -> Array:
        """Differentiate with respect to the logits."""
        counts = (counts + self.alpha) * (self.allowed & (not self.frozen))
        return counts - self.tie.first(table) * counts.sum(axis=-1, keepdims=True)

    def move(self, table: Array, step: Array) -> Array:
        """Add a step to the logits."""
        own = self.tie.first(table)
        return self.tie.repeated(own if self.frozen else normalise(own * np.exp(step)))

    def n_parameters(self) -> int:
        """Count the allowed entries, less one a row."""
        return 0 if self.frozen else int((self.allowed.sum(axis=-1) - 1).sum())

    @cached_property
    def _is_fixed(self) -> bool:
        return self.frozen or self.allowed.shape[-1] == 1

    @cached_property
    def _mask(self) -> Array:
        return self.allowed.astype(np.float64)


@kernel
def add_leaves(
    points: Array,
    roots: Array,
    feature: Array,
    threshold: Array,
    children: Array,
    values: Array,
    columns: Array,
    starts: Array,
    totals: Array,
) -> None:
    """Add to each point's `totals` the rows of a sparse table that some trees choose.

    The table has a row for each node, in CSR form. A leaf is its own child.
    """
    for root in roots:
        for i in range(len(points)):
            node = root
            while children[node, 0] != node:
                node = children[node, int(points[i, feature[node]] > threshold[node])]
            for k in range(starts[node], starts[node + 1]):
                totals[i, columns[k]] += values[k]
