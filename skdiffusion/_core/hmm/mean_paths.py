"""How frames scatter about the mean path of their class.

A *mean path* is a class's mean frame in each of `N_SLICES` equal slices of time. What
is left of consecutive frames is the centre of the pooled prior; see `sde.pooling`.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
from scipy.sparse import csr_array

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.starts import slices
from skdiffusion._core.model import Statistics, add, leaf
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary

N_SLICES = 10  # of time, in a mean path
# Stand for a count of zero, whose sum is zero too. The second one gets multiplied.
_NO_COUNT, _NO_PAIRS = 1e-300, 1e-150


def pair_covariance(data: Sequences, summary: Summary, codes: Array) -> Array:
    """Return the covariance of a standardised frame and the next, side by side.

    Both are measured from the mean of their class, which `codes` numbers, in their
    slice of time.
    """
    n_cells, ids = N_SLICES * (codes.max() + 1), data.ids

    def celled(chunk: Sequences) -> tuple[Array, Array, Array]:
        classes = chunk.per_frame(codes[np.searchsorted(ids, chunk.ids)])
        seen = ~np.isnan(chunk.frames) & summary.varies
        x = np.where(seen, (chunk.frames - summary.center) / summary.scale, 0.0)
        return slices(chunk, N_SLICES, None) + N_SLICES * classes, x, seen

    def first_moments(chunk: Sequences) -> Statistics:
        cells, x, seen = celled(chunk)
        entries = chunk.per_frame(chunk.weights), (cells, np.arange(len(x)))
        members = csr_array(entries, shape=(n_cells, len(x)))
        return {"sum": members @ x, "count": members @ seen}

    def second_moments(chunk: Sequences) -> Statistics:
        cells, x, seen = celled(chunk)
        weights = (chunk.per_frame(chunk.weights) * (chunk.positions > 0))[1:]
        residuals = (x - means[cells]) * seen
        pairs = np.hstack([residuals[:-1], residuals[1:]])
        count = np.concatenate([weights @ seen[:-1], weights @ seen[1:]])
        return {"sum": gaussian.grams(pairs, weights[None])[0], "count": count}

    first = reduce(add, data.map(first_moments))
    means = leaf(first, "sum") / np.maximum(leaf(first, "count"), _NO_COUNT)
    second = reduce(add, data.map(second_moments))
    # Dividing rows and columns alike keeps it a covariance, whatever is missing.
    root = np.sqrt(np.maximum(leaf(second, "count"), _NO_PAIRS))
    return leaf(second, "sum") / np.outer(root, root)
