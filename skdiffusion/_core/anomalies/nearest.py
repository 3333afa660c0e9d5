"""The distance from patches of one feature to the nearest that training has shown."""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import kernel
from skdiffusion._core.runtime.simd import if_above, lane_sum, load, splat, store, width

_FAR = 1e30  # the squared distance to a patch that does not count


def nearest(
    patches: Array, weights: Array, known: Array, excluded: Array | None = None
) -> Array:
    """Return the root mean square distances to `known` patches: in shape, and in all.

    Parameters
    ----------
    patches, weights : ndarray of shape (n_patches, n_taps)
        A tap counts with its weight. A shape is a patch less its mean.
    known : ndarray of shape (n_known, n_taps)
    excluded : ndarray of shape (n_patches, 2), default=None
        For each patch, a range of the known ones that does not count.

    Returns
    -------
    ndarray of shape (2, n_patches)
        NaN where no tap or no known patch counts.
    """
    totals = weights.sum(axis=1)
    shares = weights.T / np.where(totals > 0, totals, 1.0)
    # Single precision would lose a faint shape beside a high level, so those go apart.
    levels, known_levels = (shares * patches.T).sum(axis=0), known.mean(axis=1)
    shapes, known = patches.T - levels, known - known_levels[:, None]
    is_partial = weights.min(axis=1) < weights.max(axis=1)
    excluded = np.zeros((len(patches), 2)) if excluded is None else excluded
    own = [levels, (shares * shapes**2).sum(axis=0), is_partial, *(excluded.T - 0.5)]
    others = np.column_stack([known_levels, (known**2).mean(axis=1)])
    arrays = 2 * shares * shapes, shares, own, known, others
    squares = np.empty((2, len(patches)), np.float32)
    _search(*(np.ascontiguousarray(x, np.float32) for x in arrays), squares)
    is_found = (squares < _FAR / 2) & (totals > 0)
    return np.sqrt(np.where(is_found, np.maximum(squares, 0), np.nan))


@kernel
def _search(
    shapes: Array,
    shares: Array,
    own: Array,
    known: Array,
    others: Array,
    squares: Array,
) -> None:
    """Each lane holds a new patch. Both kinds are centred, and squares are expanded."""
    for i in range(0, shapes.shape[1], width(shapes)):
        level, power = load(own, (0, i)), load(own, (1, i))
        is_partial = lane_sum(load(own, (2, i))) > 0
        first, stop = load(own, (3, i)), load(own, (4, i))
        least_shape = least_whole = splat(_FAR, shapes)
        for j in range(len(known)):
            mean, square = splat(0.0, shapes), splat(others[j, 1], shapes)
            if is_partial:
                square = mean
                for k in range(known.shape[1]):
                    part = load(shares, (k, i)) * known[j, k]
                    mean, square = mean + part, square + part * known[j, k]
            shape = power + square - mean * mean
            for k in range(known.shape[1]):
                shape -= load(shapes, (k, i)) * known[j, k]
            shape += if_above(first, j, 0.0, if_above(stop, j, _FAR, 0.0))
            rise = level - others[j, 0] - mean
            whole = shape + rise * rise
            least_shape = if_above(least_shape, shape, shape, least_shape)
            least_whole = if_above(least_whole, whole, whole, least_whole)
        store(squares, (0, i), least_shape)
        store(squares, (1, i), least_whole)
