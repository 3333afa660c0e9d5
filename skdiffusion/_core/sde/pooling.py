"""What the classes have in common, as the centre of a prior on a network's step.

The prior is a Gram matrix of imagined steps, which is added to the real ones. Some are
steps of all classes about their own mean paths, and lend a class with few sequences
the dynamics and the noise of the others. The rest are independent noise on the frames,
as a ridge is. There is much of it on the frame that a step leaves, so only strong
dynamics survive, and a little on the frame that it reaches, so no covariance collapses.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
from scipy.sparse import csr_array

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.segmentation import slices
from skdiffusion._core.model import Statistics, add
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.sde.circuit import Circuit
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary

N_SLICES = 10  # of time, in a mean path

# For each unit of alpha:
_SEQUENCES = 60.0  # imagined sequences of pooled steps
_NOISE_BEFORE = 30.0  # variance on the earlier frame, over that of the data
_NOISE_AFTER = 0.5  # and on the later one
FIRST_FRAMES = 100.0  # imagined first frames


def pair_covariance(data: Sequences, summary: Summary, codes: Array) -> Array:
    """Return the covariance of a standardised frame and the next, side by side.

    Both are measured from the mean of their class, which `codes` numbers, in their
    slice of time.
    """
    n_cells, ids = N_SLICES * (codes.max() + 1), data.ids

    def celled(chunk: Sequences) -> tuple[Array, Array, Array]:
        own = chunk.per_frame(codes[np.searchsorted(ids, chunk.ids)])
        seen = ~np.isnan(chunk.frames) & summary.varies
        x = np.where(seen, (chunk.frames - summary.center) / summary.scale, 0.0)
        return slices(chunk, N_SLICES, None) + N_SLICES * own, x, seen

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
    means = first["sum"] / np.maximum(first["count"], 1e-300)
    second = reduce(add, data.map(second_moments))
    # Dividing rows and columns alike keeps it a covariance, whatever is missing.
    root = np.sqrt(np.maximum(second["count"], 1e-150))
    return second["sum"] / np.outer(root, root)


def imagined_steps(
    summary: Summary, circuit: Circuit, alpha: float
) -> tuple[Array, float]:
    """Return the Gram matrix of the imagined rows, and how many steps they count as."""
    assert summary.pairs is not None
    d, n = circuit.n_observed, circuit.n_units
    n_steps = alpha * _SEQUENCES * (summary.length - 1)
    noise = np.outer([_NOISE_BEFORE, _NOISE_AFTER], summary.varies).ravel()
    pairs = n_steps * summary.pairs + np.diag(alpha * summary.n_frames * noise)
    units = np.eye(d, n) * (summary.scale / circuit.scale[:d])[:, None]
    # From a pair of frames to a row; the activation is taken as its tangent at zero.
    rows = np.zeros((2 * d, circuit.row_size))
    rows[:, :n] = np.vstack([-units, units])
    rows[:d, n : 2 * n] = units * circuit.slope(np.zeros(n))
    rows[:d, circuit.x_columns] = units
    return rows.T @ pairs @ rows, n_steps
