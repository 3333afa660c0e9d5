"""Local slopes of each feature over time.

The delta of an entry is the slope of the least-squares line through the observed
entries of its feature in a window of frames: from ``t - width`` to ``t + width`` for
the regression, and from ``t - 1`` to ``t`` for the backward difference. In a full,
regular window the former is the usual formula of speech recognition,

    sum_k k (x[t + k] - x[t - k]) / (2 sum_k k^2),    k = 1, ..., width.

Frames beyond either end of a sequence are left out, just as missing entries are.
Replicating the end frames instead would halve the slope of a straight line there, and
would have to invent times for the copies.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences

# From a width to the number of frames before and after each entry.
_WINDOWS: dict[str, Callable[[int], tuple[int, int]]] = {
    "regression": lambda width: (width, width),
    "backward": lambda width: (1, 0),
}
METHODS = tuple(_WINDOWS)
_CHUNK_FRAMES = 1 << 11  # so that the running sums stay in the cache


def append_deltas(
    data: Sequences,
    *,
    method: str = "regression",
    width: int = 1,
    order: int = 1,
    dt: float = 1.0,
) -> Array:
    """Return the frames, followed by their deltas up to the given order.

    A delta is NaN where its entry is missing, or where all the others in its window
    are. It is zero where the window holds no other frame, so that complete sequences
    stay complete.

    Parameters
    ----------
    data : Sequences
        With or without times.
    method : {"regression", "backward"}, default="regression"
        Which window to use.
    width : int, default=1
        Frames on each side in the regression window.
    order : int, default=1
        Each further order is the delta of the one before.
    dt : float, default=1.0
        The time between frames, where `data` carries no times.

    Returns
    -------
    ndarray of shape (n_frames, (order + 1) * n_features)
        Contiguous, in the rows of ``data.frames``.
    """
    before, after = _WINDOWS[method](width)
    unit = dt if data.times is None else 1.0
    parts = []
    for chunk in data.chunks(_CHUNK_FRAMES):
        blocks = [chunk.frames]
        for _ in range(order):
            blocks.append(_slopes(chunk, blocks[-1], before, after) / unit)
        parts.append(np.hstack(blocks))
    return np.concatenate(parts)


def _slopes(data: Sequences, values: Array, before: int, after: int) -> Array:
    """Return least-squares slopes over the frames from t - before to t + after."""
    rows, positions = np.arange(len(values)), data.positions
    times = positions.astype(np.float64) if data.times is None else data.times
    lengths = data.per_frame(data.lengths)
    missing = np.isnan(values)
    complete = not missing.any()

    # Times and values are measured from the entry itself, so an offset in either
    # costs no digits. Without missing entries all features share the sums over time.
    count = np.ones((len(values), 1))
    sum_t = sum_tt = sum_x = sum_tx = np.zeros((len(values), 1))
    alone = np.ones(len(values), dtype=bool)
    reach = int(lengths.max()) - 1
    for lag in (*range(-min(before, reach), 0), *range(1, min(after, reach) + 1)):
        inside = (positions + lag >= 0) & (positions + lag < lengths)
        alone &= ~inside
        # A frame stands in for the neighbour that it lacks, and so adds zeros.
        neighbours = np.where(inside, rows + lag, rows)
        t = (times[neighbours] - times)[:, None]
        x = values[neighbours] - values
        seen = inside[:, None]
        if not complete:
            seen = seen & ~np.isnan(x)
            t, x = np.where(seen, t, 0.0), np.where(seen, x, 0.0)
        count = count + seen
        sum_t, sum_tt = sum_t + t, sum_tt + t * t
        sum_x, sum_tx = sum_x + x, sum_tx + t * x

    spread = np.where(count > 1, count * sum_tt - sum_t**2, np.nan)
    slopes = (count * sum_tx - sum_t * sum_x) / spread
    return np.where(alone[:, None] & ~missing, 0.0, slopes)
