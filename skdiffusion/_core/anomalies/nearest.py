"""The distance from patches of one feature to the nearest that training has shown."""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import kernel
from skdiffusion._core.runtime.simd import if_above, load, splat, store, width, zeros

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
    # Single precision would lose a faint shape beside a high level, so those go apart.
    own, others = (
        np.c_[x - (m := x.mean(1, keepdims=True)), m] for x in (patches, known)
    )
    totals = weights.sum(axis=1, keepdims=True)
    shares = weights / np.where(totals > 0, totals, 1.0)
    excluded = np.zeros((len(own), 2)) if excluded is None else excluded
    arrays = own, shares, others.T, np.arange(len(known)), excluded - 0.5
    squares = np.empty((2, len(own)))
    _search(*(np.ascontiguousarray(x, np.float32) for x in arrays), squares)
    is_found = (squares < _FAR / 2) & (totals.T > 0)
    return np.sqrt(np.where(is_found, np.maximum(squares, 0), np.nan))


@kernel
def _search(
    patches: Array,
    shares: Array,
    known: Array,
    places: Array,
    excluded: Array,
    squares: Array,
) -> None:
    """Each lane holds a known patch. Its level follows its taps."""
    n_taps, n_known, least = len(known) - 1, len(places), zeros(2, np.float32)
    for i in range(len(patches)):
        shapes = wholes = splat(_FAR, known)
        for j in range(0, n_known, width(known)):
            mean = square = splat(0.0, known)
            for k in range(n_taps):
                error = patches[i, k] - load(known, (k, j))
                part = shares[i, k] * error
                mean, square = mean + part, square + part * error
            level = mean + (patches[i, n_taps] - load(known, (n_taps, j)))
            place = load(places, 0) + j
            far = if_above(place, excluded[i, 1], 0.0, _FAR)
            far = if_above(place, excluded[i, 0], far, 0.0)
            shape = square - mean * mean + if_above(place, n_known - 0.5, _FAR, far)
            whole = shape + level * level
            shapes = if_above(shapes, shape, shape, shapes)
            wholes = if_above(wholes, whole, whole, wholes)
        store(least, (0, 0), shapes)
        store(least, (1, 0), wholes)
        for row in range(2):
            best = _FAR
            for lane in range(min(width(known), n_known)):
                best = min(best, least[row, lane])
            squares[row, i] = best
